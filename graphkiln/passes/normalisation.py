"""Recognise layer and RMS normalisation, where the opset has an operator."""

import math

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes.fact import is_static
from graphkiln.analysis.shapes.site import Undecided, from_front
from graphkiln.ir.operators import operand
from graphkiln.rewrite import (
    Builder,
    Change,
    Const,
    Scalar,
    Var,
    any_op,
    one_of,
    op,
    rule,
)
from graphkiln.rewrite.pattern import OneOf, Pattern

x, axes, epsilon = Var("x"), Var("axes"), Scalar("epsilon")

# The operators need a gain, which the model may not have had to store.
_MAX_GAIN = 2**15


def _over_root_mean_square(value: Pattern) -> OneOf:
    """`value / sqrt(mean(value ** 2) + epsilon)`, as exporters spell it."""
    square = one_of(op.Pow(value, 2), op.Mul(value, value))
    mean = op.ReduceMean(square, axes=Var("square_axes"), keepdims=1)
    guarded = op.Add(mean, epsilon)
    root = one_of(op.Sqrt(guarded), op.Pow(guarded, 0.5))
    inverse = one_of(op.Reciprocal(root), op.Div(1, root), op.Pow(guarded, -0.5))
    return one_of(op.Div(value, root), op.Mul(value, inverse))


def _unit_gain(x: ir.Value, axes: list[int] | None, g: Builder) -> tuple[ir.Value, int]:
    """Ones over `axes`, which must be the last ones of `x`, and the first of them from the back."""
    shape, count = g.shape(x), len(axes or ())
    listed = sorted(from_front(axis, len(shape)) for axis in axes or ())
    sizes = shape[len(shape) - count :]
    if not count or listed != list(range(len(shape) - count, len(shape))) or not is_static(sizes):
        raise Undecided
    # The operators keep their statistics in float, which would cost a double its precision.
    if (
        g.dtype(x) not in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
        or not 0 < math.prod(sizes) <= _MAX_GAIN
    ):
        raise Undecided
    return g.constant(np.ones(sizes), like=x), -count


@rule(
    _over_root_mean_square(op.Sub(x, op.ReduceMean(x, axes=axes, keepdims=1))),
    changes=Change.ARITHMETIC,
)
def fuse_layer_norm(
    x: ir.Value, axes: list[int] | None, square_axes: list[int] | None, epsilon: float, g: Builder
) -> ir.Value | None:
    """Standardising over the last axes is LayerNormalization, from opset 17."""
    if not g.has("LayerNormalization") or axes != square_axes:
        return None
    gain, axis = _unit_gain(x, axes, g)
    return g.LayerNormalization(x, gain, axis=axis, epsilon=epsilon)


@rule(_over_root_mean_square(x), changes=Change.ARITHMETIC)
def fuse_rms_norm(
    x: ir.Value, square_axes: list[int] | None, epsilon: float, g: Builder
) -> ir.Value | None:
    """Dividing by the root mean square of the last axes is RMSNormalization, from opset 23."""
    if not g.has("RMSNormalization"):
        return None
    gain, axis = _unit_gain(x, square_axes, g)
    return g.RMSNormalization(x, gain, axis=axis, epsilon=epsilon)


_norm = any_op("LayerNormalization", "RMSNormalization")(x, Const("gain")).named("norm")


@rule(any_op("Add", "Mul")(_norm, Var("k")), changes=Change.ROUNDING)
def fuse_norm_scale_shift(
    node: ir.Node, norm: ir.Node, x: ir.Value, gain: ir.Value, k: ir.Value, g: Builder
) -> ir.Value | None:
    """Give a normalisation the gain or bias that follows it, if it has none yet."""
    shape, sizes = g.shape(k), g.shape(gain)
    padding = shape[: max(len(shape) - len(sizes), 0)]
    if operand(norm, 2) is not None or len(shape) > g.rank(x) or g.dtype(k) != g.dtype(x):
        return None
    if shape[len(padding) :] != sizes or set(padding) - {1} or k is norm.outputs[0]:
        return None
    if sizes != g.shape(x)[from_front(g.attribute(norm, "axis"), g.rank(x)) :]:
        return None
    if padding:
        k = g.constant(g.array(k).reshape(g.array(gain).shape))
    if node.op_type == "Mul":
        return g.like(norm, x, k) if (g.array(gain) == 1).all() else None
    return g.like(norm, x, gain, k) if norm.op_type == "LayerNormalization" else None
