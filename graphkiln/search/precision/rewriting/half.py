"""float16 layers. The operators between two of them follow, so that few Casts remain."""

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes.site import Undecided
from graphkiln.ir import walk
from graphkiln.ir.operators import VIEWS, constant
from graphkiln.rewrite import Builder, any_op, rule
from graphkiln.search.precision.rewriting.layers import Calibration, Scheme

_MARK = "graphkiln.half"
# Sums over an axis, powers and exponentials overflow or lose too much, and stay in float32.
_FOLLOWING = VIEWS | {"Add", "Concat", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "MaxPool"}
_FOLLOWING |= {"Mul", "Relu", "Sigmoid", "Slice", "Sub", "Tanh", "Transpose"}


def _as_half(value: ir.Value | None) -> ir.Value | None:
    node = walk.producer(value)
    return node.inputs[0] if node is not None and _MARK in node.meta else None


def _narrowed(value: ir.Value | None, g: Builder) -> ir.Value | None:
    if value is None or g.dtype(value) != ir.DataType.FLOAT:
        return value
    if constant(value) is None:
        return _as_half(value) or g.Cast(value, to=ir.DataType.FLOAT16)
    if np.abs(g.array(value)).max(initial=0) > np.finfo(np.float16).max:
        raise Undecided
    return g.constant(g.array(value).astype(np.float16))


def _in_half(node: ir.Node, x: ir.Value | None, g: Builder) -> ir.Value:
    result = g.like(node, *(_narrowed(value, g) for value in (x, *node.inputs[1:])))
    cast = g.node("Cast", [result], {"to": ir.DataType.FLOAT})
    cast.meta[_MARK] = True
    return cast.outputs[0]


def in_half(node: ir.Node, x: ir.Value, known: Calibration, g: Builder) -> ir.Value:
    """The same operator on float16 operands."""
    return _in_half(node, x, g)


@rule(any_op(_FOLLOWING)())
def follow_in_half(node: ir.Node, g: Builder) -> ir.Value | None:
    """An operator whose activations all come from float16 runs in float16."""
    floats = [value for value in node.inputs if g.fact(value).dtype == ir.DataType.FLOAT]
    computed = [value for value in floats if constant(value) is None]
    return _in_half(node, node.inputs[0], g) if computed and all(map(_as_half, computed)) else None


SCHEMES: dict[str, Scheme] = {"fp16": in_half}
