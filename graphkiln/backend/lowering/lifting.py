"""Lift 1-D convolutions, and the operators between them, to 2-D.

Only 2-D convolutions have kernels for the blocked layout. Each Conv gets a height of one, between
an Unsqueeze and a Squeeze. The Squeezes then sink until they cancel the next Conv's Unsqueeze, so
that a whole region keeps the layout.
"""

import numpy as np
import onnx_ir as ir

from graphkiln.backend.lowering import upsampling
from graphkiln.backend.lowering.blocked import BLOCK, as_depthwise, can_block
from graphkiln.backend.lowering.fused import is_float
from graphkiln.ir.operators import UNARY, constant
from graphkiln.rewrite import Builder, Change, Const, Var, any_op, exact, op, rule

_HEIGHT = 2


@rule(op.Conv(Var("x"), Const("w")), changes=Change.ROUNDING)
def lift_conv(node: ir.Node, x: ir.Value, w: ir.Value, g: Builder) -> ir.Value | None:
    """A 1-D Conv is a 2-D one over a single row."""
    if g.rank(w) != 3 or not is_float(w, g) or not can_block(node, g):
        return None
    attributes = {
        name: [1, *values]
        for name in ("dilations", "kernel_shape", "strides")
        if (values := g.attribute(node, name))
    }
    if pads := g.attribute(node, "pads"):
        attributes["pads"] = [0, pads[0], 0, pads[1]]
    row, weights = g.Unsqueeze(x, axes=[_HEIGHT]), np.expand_dims(g.array(w), _HEIGHT)
    return g.Squeeze(g.like(node, row, weights, *node.inputs[2:], **attributes), axes=[_HEIGHT])


@rule(upsampling.TRANSPOSED, changes=Change.ROUNDING)
def lift_conv_transpose(
    node: ir.Node, x: ir.Value, w: ir.Value, bias: ir.Value | None, g: Builder
) -> ir.Value | None:
    """A strided 1-D ConvTranspose is a Conv that makes each phase of the output as channels."""
    if g.rank(w) != 3 or not is_float(w, g) or not upsampling.is_dense(node, g):
        return None
    (inputs, outputs, size), (stride,) = g.array(w).shape, g.attribute(node, "strides") or [1]
    before, after = g.attribute(node, "pads") or (0, 0)
    if stride < 2 or size % stride or inputs % BLOCK or outputs % BLOCK or min(before, after) < 0:
        return None
    taps = size // stride
    phases = g.array(w).reshape(inputs, outputs, taps, stride)[:, :, ::-1].transpose(3, 1, 0, 2)
    made = g.Conv(
        g.Unsqueeze(x, axes=[_HEIGHT]),
        phases.reshape(stride * outputs, inputs, 1, taps),
        None if bias is None else np.tile(g.array(bias), stride),
        pads=[0, taps - 1, 0, taps - 1],
    )
    # With channels last, the phases of one position are already its consecutive samples.
    last = g.Transpose(made, perm=[0, 2, 3, 1])
    # Given a Concat of sizes, ONNX Runtime would put in a -1, which fails on an empty batch.
    longer = g.Mul(g.Shape(last), np.array([1, 1, stride, 1]))
    samples = g.Reshape(last, g.Div(longer, np.array([1, 1, 1, stride])))
    cropped = g.Slice(samples, starts=[before], ends=[-after or 2**63 - 1], axes=[2])
    return g.Squeeze(as_depthwise(g.Transpose(cropped, perm=[0, 3, 1, 2]), g), axes=[_HEIGHT])


def _lifted(value: ir.Value | None, g: Builder) -> ir.Value | None:
    """The 2-D tensor of which `value` is the only row, if there is one."""
    if (node := g.made_by(value, "Squeeze")) is None:
        return None
    is_row = g.opset.attribute(node, "axes") == [_HEIGHT] and g.fact(node.inputs[0]).rank == 4
    return node.inputs[0] if is_row else None


@exact(any_op(UNARY, "Add", "Div", "Mul", "Sub", "Sum")())
def lift_elementwise(node: ir.Node, g: Builder) -> ir.Value | None:
    """Do an elementwise operator before the Squeeze that ends a lifted region."""
    lifted = [_lifted(value, g) for value in node.inputs]
    if not any(lifted) or g.rank(node.outputs[0]) != 3:
        return None
    operands = []
    for value, whole in zip(node.inputs, lifted, strict=True):
        if whole is None and constant(value) is not None and g.rank(value) < 3:
            array = g.array(value)
            whole = value if array.size == 1 else g.constant(np.expand_dims(array, -2))
        elif whole is None and g.rank(value) != 3:
            return None
        operands.append(whole or g.Unsqueeze(value, axes=[_HEIGHT]))
    return g.Squeeze(g.like(node, *operands), axes=[_HEIGHT])
