"""Run a strided ConvTranspose as a Conv, which has far better kernels, and a shuffle.

Output position `stride * i + phase` only depends on a few inputs round `i`, with weights that
depend on the phase alone. So a Conv computes all phases as channels, which are then interleaved.
"""

import numpy as np
import onnx_ir as ir

from graphkiln.backend.lowering.fused import is_float
from graphkiln.ir.operators import UNARY
from graphkiln.rewrite import (
    Builder,
    Change,
    Const,
    Maybe,
    Var,
    any_op,
    exact,
    op,
    optional,
    rule,
)

x = Var("x")
TRANSPOSED = op.ConvTranspose(
    x, Const("w"), Maybe(Const("bias")), group=1, auto_pad="NOTSET", output_shape=None
)


def is_dense(node: ir.Node, g: Builder) -> bool:
    """Whether a ConvTranspose has no dilation and no further output."""
    is_dilated = not set(g.attribute(node, "dilations") or ()) <= {1}
    return not is_dilated and not any(g.attribute(node, "output_padding") or ())


@rule(TRANSPOSED, changes=Change.ROUNDING)
def tiling_conv_transpose_to_conv(
    node: ir.Node, x: ir.Value, w: ir.Value, bias: ir.Value | None, g: Builder
) -> ir.Value | None:
    """A 2-D ConvTranspose whose square windows tile the output is a 1x1 Conv and DepthToSpace."""
    if g.rank(w) != 4 or not is_float(w, g) or not is_dense(node, g):
        return None
    inputs, _, size, width = g.array(w).shape
    if [size, size] != g.attribute(node, "strides") or size != width or size < 2:
        return None
    if any(g.attribute(node, "pads") or ()):
        return None
    weights = g.array(w).transpose(2, 3, 1, 0).reshape(-1, inputs, 1, 1)
    biases = None if bias is None else np.tile(g.array(bias), size * size)
    return g.DepthToSpace(g.Conv(x, weights, biases), blocksize=size)


_shuffle = op.DepthToSpace(x, blocksize=Var("size")).named("shuffle")


@exact(any_op(UNARY)(_shuffle))
def activate_before_shuffle(node: ir.Node, shuffle: ir.Node, x: ir.Value, g: Builder) -> ir.Value:
    """An activation before DepthToSpace can be fused into the Conv."""
    return g.like(shuffle, g.like(node, x))


_spread = op.Conv(x, Const("first_w"), Maybe(Const("first_bias")), group=1).named("first")
_phases = op.DepthToSpace(
    optional(any_op(UNARY)(_spread).named("activation")), blocksize=Var("size")
)


@rule(op.Conv(_phases.named("shuffle"), Const("w"), group=1), changes=Change.ROUNDING)
def convolve_before_shuffle(
    node: ir.Node,
    shuffle: ir.Node,
    first: ir.Node,
    activation: ir.Node | None,
    size: int,
    w: ir.Value,
    first_w: ir.Value,
    first_bias: ir.Value | None,
    g: Builder,
) -> ir.Value | None:
    """A 1x1 Conv to a few channels goes before DepthToSpace, which then has less to move."""
    outputs, inputs, *kernel = g.array(w).shape
    phases = size * size
    if kernel != [1, 1] or outputs * phases > 16 or outputs >= inputs or not is_float(w, g):
        return None
    if g.attribute(shuffle, "mode") == "CRD" or set(g.attribute(node, "strides") or ()) - {1}:
        return None
    if any(g.attribute(node, "pads") or ()):
        return None
    # One Conv for all phases would need weights of zero, which carry a NaN from one to another.
    parts = []
    for start in range(0, phases * inputs, inputs):
        own = (c and g.array(c)[start : start + inputs] for c in (first_w, first_bias))
        part = g.like(first, first.inputs[0], *own)
        part = part if activation is None else g.like(activation, part)
        parts.append(g.like(node, part, *node.inputs[1:]))
    return g.like(shuffle, g.Concat(*parts, axis=1))
