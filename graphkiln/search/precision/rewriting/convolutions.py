"""int8 convolutions, with the ranges that the samples gave. Values far beyond those are clipped.

A Conv becomes QuantizeLinear, QLinearConv and DequantizeLinear. The operators between two such
Convs then move in front of the DequantizeLinear, so that a whole region stays in int8.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes.site import Undecided
from graphkiln.backend.lowering.fused import MICROSOFT
from graphkiln.ir import walk
from graphkiln.ir.operators import operand
from graphkiln.rewrite import Builder, Rule, Var, op, rule
from graphkiln.search.precision.rewriting.layers import Calibration, Scheme, after_relu
from graphkiln.search.precision.rewriting.matmuls import quantised

_MARK = "graphkiln.steps"
# Other inputs reach further than a few samples did.
_HEADROOM = 1.1


class _Steps(NamedTuple):
    """A tensor as `(integers - zero) * scale`."""

    integers: ir.Value
    scale: ir.Value
    zero: ir.Value


def _grid(value: ir.Value | None, known: Calibration, g: Builder) -> tuple[ir.Value, ir.Value]:
    """The scale and the zero point that cover the range of `value`."""
    if value is None or not value.name or value.name not in known.ranges:
        raise Undecided
    low, high = known.ranges[value.name]
    least, most = _HEADROOM * float(low.min()), _HEADROOM * float(high.max())
    scale = max((most - least) / 255, 1e-30)
    return g.constant(np.float32(scale)), g.constant(np.uint8(round(-least / scale)))


def _as_steps(value: ir.Value | None) -> _Steps | None:
    node = walk.producer(value)
    return _Steps(*filter(None, node.inputs)) if node and _MARK in node.meta else None


def _restored(steps: _Steps, g: Builder) -> ir.Value:
    node = g.node("DequantizeLinear", steps, {})
    node.meta[_MARK] = True
    return node.outputs[0]


def static(node: ir.Node, x: ir.Value, known: Calibration, g: Builder) -> ir.Value:
    """Fixed scales for the input and the output. A Relu after it leaves no need for negatives."""
    steps = _as_steps(x)
    if steps is None:
        grid = _grid(node.inputs[0], known, g)
        steps = _Steps(g.QuantizeLinear(x, *grid), *grid)
    weights = g.array(node.inputs[1])
    integers, scales = quantised(weights, tuple(range(1, weights.ndim)), known.largest_weight)
    biases = None
    if (bias := operand(node, 2)) is not None:
        # The bias is counted in steps of the products, so tiny weights get coarser steps.
        least = np.abs(g.array(bias)).astype(np.float64) / g.array(steps.scale) / 2**30
        coarser = np.maximum(scales, least).astype(np.float32)
        integers = np.rint(integers.T * (scales / coarser)).T.astype(np.int8)
        scales = coarser
        biases = np.rint(g.array(bias) / scales.astype(np.float64) / g.array(steps.scale))
        biases = biases.astype(np.int32)
    grid = _grid(after_relu(node.outputs[0]), known, g)
    operands = [*steps, integers, scales, np.zeros(len(scales), np.int8), *grid, biases]
    conv = g.node("QLinearConv", operands, {}, kept=list(node.attributes.values()))
    return _restored(_Steps(conv.outputs[0], *grid), g)


@rule(op.Relu(Var("x")))
def relu_in_int8(x: ir.Value, g: Builder) -> ir.Value | None:
    """Steps that start at zero have no negatives."""
    steps = _as_steps(x)
    return _restored(steps, g) if steps is not None and not g.array(steps.zero) else None


@rule(op.MaxPool(Var("x")))
def pool_in_int8(node: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
    """The greatest step is that of the greatest value."""
    steps = _as_steps(x)
    return steps and _restored(steps._replace(integers=g.like(node, steps.integers)), g)


def rules(known: Calibration) -> list[Rule]:
    """The rules that join int8 convolutions into regions."""

    @rule(op.Add(Var("a"), Var("b")))
    def add_in_int8(node: ir.Node, a: ir.Value, b: ir.Value, g: Builder) -> ir.Value | None:
        """Add two int8 tensors as they are."""
        first, second = _as_steps(a), _as_steps(b)
        if first is None or second is None:
            return None
        grid = _grid(after_relu(node.outputs[0]), known, g)
        result = g.fact(node.outputs[0])._replace(dtype=ir.DataType.UINT8)
        total = g.extension(MICROSOFT, "QLinearAdd", [*first, *second, *grid], result)
        return _restored(_Steps(total, *grid), g)

    return [relu_in_int8, pool_in_int8, add_in_int8]


SCHEMES: dict[str, Scheme] = {"int8 static": static}
