"""Keep convolutions in ONNX Runtime's blocked layout.

Its fastest kernels hold channels in blocks as wide as a vector. Any operator that it cannot run on
blocks costs two more passes over the data, to reorder it out and back in. It can run a depthwise
1x1 Conv with an activation fused in, which can express most of what sits between two Convs.
"""

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes.dims import Dim
from graphkiln.backend.lowering.fused import is_float
from graphkiln.ir import walk
from graphkiln.ir.operators import constant
from graphkiln.ir.tensors import Array
from graphkiln.rewrite import (
    Builder,
    Change,
    Const,
    Maybe,
    Var,
    any_op,
    op,
    optional,
    rule,
)

x = Var("x")

BLOCK = 16
"""The widest block. Narrower ones divide it."""

# What ONNX Runtime runs on blocks, and what it fuses into the Conv before it.
_KEEPING = frozenset(
    {"Add", "AveragePool", "Gelu", "GlobalAveragePool", "HardSigmoid", "HardSwish", "MaxPool"}
    | {"Mul", "Relu", "Sigmoid", "Sum", "Tanh"}
)
_ONLY_FUSED = frozenset({"Clip", "LeakyRelu"})
_PASSABLE = _KEEPING | _ONLY_FUSED | {"BatchNormalization", "Div", "Sub"}
_MAX_STEPS = 12


def can_block(conv: ir.Node, g: Builder) -> bool:
    """Whether a Conv's channels suit the blocked kernels."""
    outputs, inputs = g.shape(conv.inputs[1])[:2]
    if not isinstance(outputs, int) or not isinstance(inputs, int):
        return False
    if constant(conv.inputs[1]) is None:
        return False
    groups = g.attribute(conv, "group")
    if groups == 1:
        return inputs < BLOCK or inputs % 4 == 0
    if inputs == 1 and outputs == groups:
        return outputs % 4 == 0
    return inputs % BLOCK == 0 and outputs // groups % BLOCK == 0


def _is_blocked_conv(node: ir.Node, g: Builder) -> bool:
    if node.op_type != "Conv" or not g.opset.is_plain(node):
        return False
    return g.fact(node.inputs[1]).rank == 4 and can_block(node, g)


def _lies_between_convs(node: ir.Node, source: ir.Value, g: Builder) -> bool:
    """Whether a blocked Conv makes `source` and one reads `node`, with only such steps between."""
    channels = g.shape(source)[1] if g.rank(source) == 4 and is_float(source, g) else None
    if not isinstance(channels, int) or channels % 4:
        return False
    above = [walk.producer(source)]
    for each in above:
        if each is not None and each.op_type in _PASSABLE and len(above) < _MAX_STEPS:
            above += map(walk.producer, each.inputs)
    below = list(node.outputs[0].consumers())
    for each in below:
        if each.op_type in _PASSABLE and len(below) < _MAX_STEPS:
            below += each.outputs[0].consumers()
    return all(
        any(n is not None and _is_blocked_conv(n, g) for n in side) for side in (above, below)
    )


def as_depthwise(x: ir.Value, g: Builder, scale: Array | float = 1, channels: Dim = 0) -> ir.Value:
    """`x * scale`, as the result of a Conv into which the rules of `affine` can fold."""
    channels = channels or g.shape(x)[1]
    assert isinstance(channels, int)
    return g.Conv(x, np.full((channels, 1, 1, 1), scale, np.float32), group=channels)


def _is_own_conv(x: ir.Value) -> bool:
    producer = x.producer()
    return producer is not None and producer.op_type == "Conv" and walk.consumer_count(x) == 1


@rule(any_op("Add", "Div", "Mul", "Sub")(x, Const("k")), changes=Change.SIGN_OF_ZERO)
def scale_shift_on_blocks(node: ir.Node, x: ir.Value, k: ir.Value, g: Builder) -> ir.Value | None:
    """A scale or shift of whole channels between two Convs is a depthwise Conv."""
    shape = (1,) * (4 - g.rank(k)) + g.shape(k)
    if _is_own_conv(x) or not _lies_between_convs(node, x, g):
        return None
    if shape not in ((1, 1, 1, 1), (1, g.shape(x)[1], 1, 1)) or not np.isfinite(g.array(k)).all():
        return None
    if node.op_type in ("Add", "Sub"):
        return g.like(node, as_depthwise(x, g), k)
    # A product in the Conv rounds as the Mul did, but one with a reciprocal may not.
    if node.op_type == "Div":
        g.changes |= Change.ARITHMETIC
    with np.errstate(all="ignore"):
        scale = g.array(k) if node.op_type == "Mul" else 1 / g.array(k)
    return as_depthwise(x, g, scale.reshape(-1, 1, 1, 1)) if np.isfinite(scale).all() else None


@rule(any_op(_ONLY_FUSED)(x), changes=Change.SIGN_OF_ZERO)
def activation_on_blocks(node: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
    """Give Clip or LeakyRelu a Conv to be fused into, since alone they cannot run on blocks."""
    if _is_own_conv(x) or any(v is not None and constant(v) is None for v in node.inputs[1:]):
        return None
    if not _lies_between_convs(node, x, g):
        return None
    return g.like(node, as_depthwise(x, g), *node.inputs[1:])


_first = op.Conv(x, Const("w"), Maybe(Const("bias")), group=1).named("first")


@rule(
    op.Conv(
        optional(any_op("Relu", "LeakyRelu", "HardSwish")(_first).named("activation")),
        Const("next_w"),
        group=1,
    ),
    changes=Change.ROUNDING,
)
def pad_channels(
    node: ir.Node,
    first: ir.Node,
    activation: ir.Node | None,
    x: ir.Value,
    w: ir.Value,
    bias: ir.Value | None,
    next_w: ir.Value,
    g: Builder,
) -> ir.Value | None:
    """Repeat channels between two Convs, where their number would break the blocks."""
    if g.rank(w) != 4 or not is_float(w, g):
        return None
    channels = len(g.array(w))
    if not channels or (channels >= BLOCK and channels % 4 == 0):
        return None
    # Channels of zeros would turn an infinity into NaN. Copies share the weights of their source.
    sources = np.arange(channels + -channels % BLOCK) % channels
    middle = g.like(first, x, g.array(w)[sources], None if bias is None else g.array(bias)[sources])
    middle = middle if activation is None else g.like(activation, middle)
    copies = np.bincount(sources)[sources].astype(np.float32)
    weights = g.array(next_w)[:, sources] / copies[:, None, None]
    return g.like(node, middle, weights, *node.inputs[2:])


@rule(op.Add(x, op.Mul(x, Var("gate"))), changes=Change.ARITHMETIC)
def factor_gated_residual(x: ir.Value, gate: ir.Value, g: Builder) -> ir.Value | None:
    """`x + x * gate` is one pass over `x`, not two, if the gate has one value for each channel."""
    if not is_float(x, g) or g.rank(gate) < 3 or set(g.shape(gate)[2:]) != {1}:
        return None
    if g.made_by(gate, "HardSigmoid", "Sigmoid") is None:
        return None  # With a negative gate, an infinite `x` would no longer give NaN.
    return None if g.shape(x) == g.shape(gate) else g.Mul(x, g.Add(gate, np.float32(1)))
