"""int8 schemes for matmuls with constant matrices, from the fastest to the most exact.

Weights get one scale for each output. Activations are quantised as the model runs, so no input is
ever clipped. What costs accuracy is a few huge activations, which leave the others few steps. The
schemes differ in how they keep those apart.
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
from graphkiln.search.precision.layers import Calibration, Scheme, matrix

_TINY = np.float32(1e-30)
_BLOCK = 128
_BIAS_POSITION = {"MatMulIntegerToFloat": 6, "MatMulNBits": 5}


def quantised(weights: Array, axis: int | tuple[int, ...], largest: int) -> tuple[Array, Array]:
    """Symmetric int8 weights, and their scales, each of which is shared along `axis`."""
    scales = np.maximum(np.abs(weights).max(axis, keepdims=True) / np.float32(largest), _TINY)
    return np.rint(weights / scales).astype(np.int8), scales.squeeze(axis)


def _result(x: ir.Value, weights: Array, g: Builder) -> Fact:
    shape = g.fact(x).shape
    return Fact(ir.DataType.FLOAT, shape and (*shape[:-1], weights.shape[1]))


def _matmul(x: ir.Value, weights: Array, known: Calibration, g: Builder) -> ir.Value:
    steps, scale, zero = g.node("DynamicQuantizeLinear", [x], {}, outputs=3).outputs
    integers, scales = quantised(weights, 0, known.largest_weight)
    operands: list[Operand] = [steps, integers, scale, scales, zero]
    return g.extension(MICROSOFT, "MatMulIntegerToFloat", operands, _result(x, weights, g))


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


def by_tensor(node: ir.Node, x: ir.Value, known: Calibration, g: Builder) -> ir.Value:
    """One scale for all activations."""
    return _with_bias(node, _matmul(x, matrix(node), known, g), g)


def balanced(node: ir.Node, x: ir.Value, known: Calibration, g: Builder) -> ir.Value:
    """One scale, after the channels are balanced."""
    return _with_bias(node, _matmul(*_balanced(node, x, known, g), known, g), g)


def by_row(node: ir.Node, x: ir.Value, known: Calibration, g: Builder) -> ir.Value:
    """Balanced, with a scale for each row."""
    x, weights = _balanced(node, x, known, g)
    peaks = g.Max(g.ReduceMax(x, axes=[-1]), g.Neg(g.ReduceMin(x, axes=[-1])), _TINY)
    return _with_bias(node, g.Mul(_matmul(g.Div(x, peaks), weights, known, g), peaks), g)


def by_block(node: ir.Node, x: ir.Value, known: Calibration, g: Builder) -> ir.Value:
    """Balanced, with scales for each block of channels, in each row and in the weights."""
    x, weights = _balanced(node, x, known, g)
    inputs, outputs = weights.shape
    blocks = np.pad(weights.T, [(0, 0), (0, -inputs % _BLOCK)]).reshape(outputs, -1, _BLOCK)
    integers, scales = quantised(blocks, 2, 127)
    operands: list[Operand] = [x, integers.view(np.uint8) ^ np.uint8(128), scales]
    layout = {"K": inputs, "N": outputs, "bits": 8, "block_size": _BLOCK}
    matmul = g.extension(
        MICROSOFT, "MatMulNBits", operands, _result(x, weights, g), accuracy_level=4, **layout
    )
    return _with_bias(node, matmul, g)


@rule(op.Add(Var("matmul"), Const("bias")))
def bias_into_int8_product(matmul: ir.Value, bias: ir.Value, g: Builder) -> ir.Value | None:
    """The int8 kernels add a bias on their way."""
    node = matmul.producer()
    if node is None or node.domain != MICROSOFT or node.op_type not in _BIAS_POSITION:
        return None
    position = _BIAS_POSITION[node.op_type]
    if walk.sole_consumer(matmul) is None or operand(node, position):
        return None
    if g.shape(bias) != g.shape(matmul)[-1:]:
        return None
    operands = [*(operand(node, index) for index in range(position)), bias]
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    return g.extension(MICROSOFT, node.op_type, operands, g.fact(matmul), **attributes)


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


SCHEMES: dict[str, Scheme] = {
    "int8 by tensor": by_tensor,
    "int8 balanced": balanced,
    "int8 by row": by_row,
    "int8 by block": by_block,
}
