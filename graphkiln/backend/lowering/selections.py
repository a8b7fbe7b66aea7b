"""Compute only the position that a model goes on to use.

A classifier takes one token from its last layer, as `Gather(x, 0, axis=1)`. Every layer after the
last attention works on each position by itself, so the Gather can move up in front of them all.
"""

import onnx_ir as ir

from graphkiln.analysis.shapes.site import Undecided, from_front
from graphkiln.backend.lowering.fused import is_float
from graphkiln.ir import walk
from graphkiln.ir.operators import UNARY
from graphkiln.rewrite import Builder, Change, Const, any_op, exact, op

_ARITHMETIC = ("Add", "Div", "Mul", "Sub")
_OVER_LAST_AXIS = ("LayerNormalization", "MatMul", "RMSNormalization")


@exact(op.Gather(any_op(UNARY, *_ARITHMETIC, *_OVER_LAST_AXIS)().named("layer"), Const("position")))
def select_before_layer(
    node: ir.Node, layer: ir.Node, position: ir.Value, g: Builder
) -> ir.Value | None:
    """Pick one position from a layer's inputs, and not from its result."""
    result = layer.outputs[0]
    if g.rank(position) or not is_float(result, g) or node.inputs[0] is not result:
        return None
    shape = g.shape(result)
    back = from_front(g.attribute(node, "axis"), len(shape)) - len(shape)
    if back == -1 or any(map(walk.is_read, layer.outputs[1:])):
        return None

    def selected(value: ir.Value | None) -> ir.Value | None:
        if g.rank(value) < -back:
            return value
        size = g.shape(value)[back]
        if size not in (1, shape[back]):  # It may or may not be broadcast.
            raise Undecided
        index = position if size == shape[back] else g.constant(0, like=position)
        return g.Gather(value, index, axis=g.rank(value) + back)

    if layer.op_type not in _OVER_LAST_AXIS:
        return g.like(layer, *map(selected, layer.inputs))
    x, *weights = layer.inputs
    g.changes |= Change.ROUNDING  # Fewer rows may get a kernel that adds in another order.
    if layer.op_type == "MatMul":
        return g.MatMul(selected(x), *weights) if g.rank(weights[0]) == 2 else None
    is_by_rows = g.attribute(layer, "axis") in (-1, len(shape) - 1)
    if not is_by_rows or any(each is not None and g.rank(each) != 1 for each in weights):
        return None
    return g.like(layer, selected(x), *weights, axis=-1)
