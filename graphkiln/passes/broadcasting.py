"""Leave broadcasting to the operators that do it anyway."""

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes.fact import broadcast_shapes
from graphkiln.ir.operators import BROADCASTING, constant
from graphkiln.rewrite import Builder, Var, any_op, exact, op

# These only broadcast from opset 8.
_LATE = frozenset({"Max", "Mean", "Min", "Sum"})
# Each operand is checked against all the others.
_MAX_OPERANDS = 16


@exact(op.Expand(Var("x"), Var("target")))
def make_expand_target_constant(
    node: ir.Node, x: ir.Value, target: ir.Value, g: Builder
) -> ir.Value | None:
    """A dynamic size that Expand only keeps can be spelled as 1."""
    if constant(target) is not None:
        return None
    shape = g.shape(node.outputs[0])
    source = (1,) * (len(shape) - g.rank(x)) + g.shape(x)
    sizes = [1 if new == old else new for new, old in zip(shape, source, strict=True)]
    return g.Expand(x, shape=sizes) if all(isinstance(size, int) for size in sizes) else None


@exact(any_op(BROADCASTING)())
def absorb_broadcast(node: ir.Node, g: Builder) -> ir.Value | None:
    """Drop an Expand or ConstantOfShape before an operator that broadcasts to the same shape."""
    for index, value in enumerate(node.inputs if len(node.inputs) <= _MAX_OPERANDS else ()):
        producer = g.made_by(value, "ConstantOfShape", "Expand")
        if producer is None or (node.op_type in _LATE and g.opset.version < 8):
            continue
        is_fill = producer.op_type == "ConstantOfShape"
        shapes = [g.shape(each) for each in node.inputs]
        shapes[index] = () if is_fill else g.shape(producer.inputs[0])
        if broadcast_shapes(shapes) != g.shape(node.outputs[0]):
            continue
        operands = list(node.inputs)
        operands[index] = _filler(producer, g) if is_fill else producer.inputs[0]
        return g.like(node, *operands)
    return None


@exact(any_op("Expand", "Reshape")(op.ConstantOfShape().named("fill"), Var("target")))
def merge_fills(node: ir.Node, fill: ir.Node, target: ir.Value, g: Builder) -> ir.Value | None:
    """A filled tensor that is expanded or reshaped can be made in its final shape."""
    if g.fact(target).content != g.shape(node.outputs[0]):
        return None
    return g.like(fill, target)


def _filler(fill: ir.Node, g: Builder) -> ir.Value:
    value = g.attribute(fill, "value")
    return g.constant(np.float32(0) if value is None else value.numpy().reshape(()))
