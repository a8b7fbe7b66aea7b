"""int8 schemes for matmuls with constant matrices, from the fastest to the most exact.

Weights get one scale for each output. Activations are quantised as the model runs, so no input is
ever clipped, and no scale is shared between rows, so a row's result does not depend on its batch.
What costs accuracy is a few huge activations, which leave the others in their row few steps.
"""

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Fact
from graphkiln.backend.lowering.fused import MICROSOFT
from graphkiln.ir import walk
from graphkiln.ir.operators import operand
from graphkiln.ir.tensors import Array
from graphkiln.rewrite import Builder, Const, Var, op, rule
from graphkiln.rewrite.builder import Operand
from graphkiln.search.precision.rewriting.layers import Calibration, Scheme, matrix

_TINY = np.float32(1e-30)


def quantised(weights: Array, axis: int | tuple[int, ...], largest: int) -> tuple[Array, Array]:
    """Symmetric int8 weights, and their scales, each of which is shared along `axis`."""
    scales = np.maximum(np.abs(weights).max(axis, keepdims=True) / np.float32(largest), _TINY)
    return np.rint(weights / scales).astype(np.int8), scales.squeeze(axis)


def _result(x: ir.Value, weights: Array, g: Builder) -> Fact:
    shape = g.fact(x).shape
    return Fact(ir.DataType.FLOAT, shape and (*shape[:-1], weights.shape[1]))


def _with_bias(node: ir.Node, matmul: ir.Value, g: Builder) -> ir.Value:
    bias, beta = operand(node, 2), node.attributes.get_float("beta", 1.0)
    if bias is None or not beta:
        return matmul
    return g.Add(matmul, bias if beta == 1 else g.Mul(bias, np.float32(beta)))


def _balanced(node: ir.Node, x: ir.Value, known: Calibration, g: Builder) -> tuple[ir.Value, Array]:
    """Shrink channels with large activations and grow their weights, half-way to equal sizes.

    This is SmoothQuant (Xiao et al., 2022). A channel that was quiet in the samples may not always
    be, so none is taken for smaller than the median.
    """
    name = (node.inputs[0] and node.inputs[0].name) or ""
    low, high = known.ranges[name]
    peaks, sizes = np.maximum(high, -low).astype(np.float64), known.weight_sizes[name]
    peaks = np.maximum(peaks, np.median(peaks) or peaks.max() or 1)
    ratios = peaks / np.maximum(sizes, sizes.max() / 1000 or 1)
    factors = np.sqrt(np.median(ratios) / ratios).astype(np.float32)
    return g.Mul(x, factors), matrix(node) / factors[:, None]


def _by_row(node: ir.Node, x: ir.Value, known: Calibration, g: Builder, terms: int) -> ir.Value:
    """Balance, scale each row to at most 1, and multiply it as a sum of `terms` int8 rows."""
    is_signed = (producer := walk.producer(node.inputs[0])) is None or producer.op_type != "Relu"
    x, weights = _balanced(node, x, known, g)
    integers, scales = quantised(weights, 0, known.largest_weight)
    result = _result(x, weights, g)

    def times_weights(rows: ir.Value, step: np.float32, zero: np.uint8) -> ir.Value:
        operands: list[Operand] = [g.QuantizeLinear(rows, step, zero), integers, step, scales, zero]
        return g.extension(MICROSOFT, "MatMulIntegerToFloat", operands, result)

    peaks = g.Max(g.ReduceMax(g.Abs(x), axes=[-1]), _TINY)
    rows = g.Div(x, peaks)
    # After a Relu no steps are spent on negatives.
    step, zero = np.float32(1 / (127 if is_signed else 255)), np.uint8(128 * is_signed)
    matmul = times_weights(rows, step, zero)
    if terms == 2:
        kept = g.DequantizeLinear(g.QuantizeLinear(rows, step, zero), step, zero)
        rest = times_weights(g.Sub(rows, kept), step / np.float32(254), np.uint8(128))
        matmul = g.Add(matmul, rest)
    return _with_bias(node, g.Mul(matmul, peaks), g)


def by_row(node: ir.Node, x: ir.Value, known: Calibration, g: Builder) -> ir.Value:
    """A scale for each row."""
    return _by_row(node, x, known, g, terms=1)


def in_two_terms(node: ir.Node, x: ir.Value, known: Calibration, g: Builder) -> ir.Value:
    """The same, and a second matmul for what the first one's rounding has left out."""
    return _by_row(node, x, known, g, terms=2)


@rule(
    op.Mul(op.LayerNormalization(Var("x"), Const("gain"), Const("bias")).named("norm"), Const("k"))
)
def balance_in_layer_norm(
    norm: ir.Node, x: ir.Value, gain: ir.Value, bias: ir.Value, k: ir.Value, g: Builder
) -> ir.Value | None:
    """A layer norm that only feeds balanced matmuls does the balancing itself."""
    if not g.shape(gain) == g.shape(bias) == g.shape(k):
        return None
    return g.like(norm, x, g.array(gain) * g.array(k), g.array(bias) * g.array(k))


SCHEMES: dict[str, Scheme] = {"int8 by row": by_row, "int8 in two terms": in_two_terms}
