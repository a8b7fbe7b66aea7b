"""Remove operators that provably return their input."""

import math

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import layout
from graphkiln.analysis.shapes.site import from_front
from graphkiln.ir import walk
from graphkiln.ir.operators import VIEWS, is_random
from graphkiln.rewrite import (
    Builder,
    Change,
    Const,
    Var,
    any_op,
    exact,
    one_of,
    op,
)

x, k = Var("x"), Const("k")
T = ir.DataType

# For each type, the others that hold all of its values exactly.
_FLOATS = {T.FLOAT, T.DOUBLE}
_WIDER = {
    T.BOOL: {T.UINT8, T.INT8, T.INT16, T.INT32, T.INT64, T.FLOAT16, *_FLOATS},
    T.UINT8: {T.UINT16, T.INT16, T.UINT32, T.INT32, T.INT64, T.FLOAT16, *_FLOATS},
    T.INT8: {T.INT16, T.INT32, T.INT64, T.FLOAT16, *_FLOATS},
    T.UINT16: {T.UINT32, T.INT32, T.INT64, *_FLOATS},
    T.INT16: {T.INT32, T.INT64, *_FLOATS},
    T.UINT32: {T.UINT64, T.INT64, T.DOUBLE},
    T.INT32: {T.INT64, T.DOUBLE},
    T.FLOAT16: _FLOATS,
    T.BFLOAT16: _FLOATS,
    T.FLOAT: {T.DOUBLE},
}
_NEUTRAL = {
    **dict.fromkeys(("Add", "Sub", "Or", "Xor", "BitwiseOr", "BitwiseXor"), 0),
    **dict.fromkeys(("Mul", "Div", "Pow", "And"), 1),
    "Max": -math.inf,
    "Min": math.inf,
}


def keeps_shape(g: Builder, node: ir.Node, x: ir.Value) -> bool:
    """Whether the result of `node` has the shape of `x`."""
    return g.shape(node.outputs[0]) == g.shape(x)


def does_not_widen(g: Builder, node: ir.Node, x: ir.Value, other: ir.Value) -> bool:
    """Whether `node`, which broadcasts `x` against `other`, gives the shape of `x`."""
    shape = g.shape(other)
    is_scalar = all(size == 1 for size in shape) and len(shape) <= g.fact(x).least_rank
    return is_scalar or keeps_shape(g, node, x)


def _goes_through_double(node: ir.Node, x: ir.Value, g: Builder) -> bool:
    """ONNX Runtime computes these in double, which rounds a 64-bit integer."""
    is_lossy = node.op_type in ("Pow", "ReduceMean", "ReduceProd", "ReduceSum")
    return is_lossy and g.fact(x).dtype in (T.INT64, T.UINT64)


@exact(op.Identity(x))
def remove_identity(x: ir.Value) -> ir.Value:
    """Remove Identity, except where an output needs it for its name."""
    return x


@exact(op.Dropout(x))
def remove_dropout(node: ir.Node, x: ir.Value, g: Builder) -> list[ir.Value] | None:
    """Outside training, Dropout passes its data through, and its mask is all true."""
    if is_random(node):
        return None
    if len(node.outputs) == 1 or not walk.is_read(node.outputs[1]):
        return [x]
    # Before opset 12, runtimes disagree on the mask.
    return [x, g.Expand(np.array(True), g.Shape(x))] if g.opset.version >= 12 else None


@exact(any_op("Cast", "CastLike")(x))
def remove_cast(node: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
    """Remove a cast to the type that the value has."""
    to = g.dtype(node.outputs[0])
    # Saturation changes the infinities of the 8-bit floats.
    return x if to == g.dtype(x) and not to.name.startswith("FLOAT8") else None


@exact(op.CastLike(x))
def resolve_cast_like(node: ir.Node, x: ir.Value, g: Builder) -> ir.Value:
    """CastLike is Cast once the type is known."""
    to = {"to": int(g.dtype(node.outputs[0]))}
    return g.node("Cast", [x], to, kept=list(node.attributes.values())).outputs[0]


@exact(op.Cast(op.Cast(x, to=Var("middle")), to=Var("to")), shared=True)
def merge_casts(node: ir.Node, x: ir.Value, middle: int, to: int, g: Builder) -> ir.Value | None:
    """Skip a cast through a type that holds every value exactly."""
    source = g.dtype(x)
    if middle not in _WIDER.get(source, ()):
        return None
    # A value that the last type cannot hold wraps as an integer, but not as a float.
    is_exact = to == source or to in _WIDER[source] or to == T.BOOL
    same_kind = source.is_floating_point() == T(middle).is_floating_point()
    return g.like(node, x) if is_exact or (same_kind and to in (*_WIDER, T.INT64)) else None


@exact(op.Cast(op.Cast(x).named("inner"), to=T.BOOL), shared=True)
def part_narrowing_casts(node: ir.Node, inner: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
    """Put an Abs between a lossy cast and one to bool, which ONNX Runtime 1.24 would merge."""
    source, middle = g.dtype(x), g.dtype(inner.outputs[0])
    sizes = g.fact(x).content
    if not middle.is_integer() or (sizes and sizes == g.fact(inner.outputs[0]).content):
        return None
    is_lossy = source.is_floating_point() or (
        source.is_integer() and middle.bitwidth < source.bitwidth
    )
    return g.like(node, g.Abs(inner.outputs[0])) if is_lossy else None


@exact(any_op(VIEWS, "Expand", "Tile")(x))
def remove_reshape(node: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
    """Remove a view, Expand or Tile that gives the shape it got."""
    return x if keeps_shape(g, node, x) else None


@exact(one_of(op.Expand(x, k), op.Tile(x, k)))
def remove_repeat_once(x: ir.Value, k: ir.Value, g: Builder) -> ir.Value | None:
    """Remove an Expand or Tile by ones, whatever the sizes are."""
    ones = g.array(k)
    return x if (ones == 1).all() and ones.size <= g.fact(x).least_rank else None


@exact(op.Transpose(x, perm=Var("perm")))
def remove_transpose(x: ir.Value, perm: list[int] | None, g: Builder) -> ir.Value | None:
    """Remove a Transpose that leaves the axes in order."""
    return x if (perm == sorted(perm) if perm else g.rank(x) < 2) else None


@exact(op.Slice(x))
def remove_slice(node: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
    """Remove a Slice that takes everything, forwards."""
    if g.fact(x).shape is None:
        starts, ends, steps = (g.attribute(node, name) for name in ("starts", "ends", "steps"))
        is_whole = not any(starts) and all(end >= 2**31 - 1 for end in ends)
        return x if is_whole and set(steps or ()) <= {1} else None
    shape = g.shape(x)
    forwards = all(cut.step == 1 or shape[cut.axis] == 1 for cut in layout.cuts(g.site(node)))
    return x if forwards and keeps_shape(g, node, x) else None


@exact(op.Gather(x, k, axis=Var("axis")))
def remove_gather(x: ir.Value, k: ir.Value, axis: int, g: Builder) -> ir.Value | None:
    """Remove a Gather of every index in order."""
    if g.shape(k) != (g.shape(x)[from_front(axis, g.rank(x))],):
        return None
    indices = g.array(k)
    return x if np.array_equal(indices, np.arange(indices.size)) else None


@exact(op.Pad(x, pads=Var("pads")))
def remove_pad(x: ir.Value, pads: list[int]) -> ir.Value | None:
    """Remove a Pad that adds and crops nothing."""
    return None if any(pads) else x


@exact(one_of(any_op("Concat", "Max", "Mean", "Min", "Sum")(x), op.Split(x)))
def remove_single_part(node: ir.Node, x: ir.Value) -> ir.Value | None:
    """Remove a Concat, Max, Mean, Min or Sum of one input, or a Split into one output."""
    return x if len(node.outputs) == 1 else None


@exact(any_op("AveragePool", "MaxPool")(x))
def remove_pool(node: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
    """Remove a pool over windows of one element, with no stride or padding."""
    sizes = (*g.attribute(node, "kernel_shape"), *(g.attribute(node, "strides") or ()))
    return x if set(sizes) == {1} and not any(g.attribute(node, "pads") or ()) else None


@exact(any_op("GlobalAveragePool", "GlobalMaxPool")(x))
def remove_global_pool(node: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
    """Remove a global pool over one element."""
    return x if keeps_shape(g, node, x) else None


@exact(any_op("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")(x))
def remove_reduction(node: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
    """Remove a reduction over no axes, or over axes of length one that it keeps."""
    return x if keeps_shape(g, node, x) and not _goes_through_double(node, x, g) else None


@exact(op.Resize(x))
def remove_resize(node: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
    """Remove a Resize by a scale of one."""
    if "tf_" in (g.attribute(node, "coordinate_transformation_mode") or ""):
        return None
    scales = g.attribute(node, "scales")
    return x if (set(scales) == {1} if scales else keeps_shape(g, node, x)) else None


@exact(any_op(_NEUTRAL)(x, k))
def remove_neutral_operand(node: ir.Node, x: ir.Value, k: ir.Value, g: Builder) -> ir.Value | None:
    """Remove adding 0, multiplying by 1 and the like, unless the constant widens the result."""
    if not does_not_widen(g, node, x, k):
        return None
    if _goes_through_double(node, x, g):
        return None
    operand, neutral = g.array(k), _NEUTRAL[node.op_type]
    if not operand.size or operand.flat[0] != neutral or not (operand == neutral).all():
        return None
    # x + -0.0 and x - 0.0 are x. The other two turn -0.0 into 0.0.
    is_sum = node.op_type in ("Add", "Sub") and g.dtype(k).is_floating_point()
    if is_sum and (np.signbit(operand) != (node.op_type == "Add")).any():
        g.changes |= Change.SIGN_OF_ZERO
    return x


@exact(op.Clip(x, min=Var("low"), max=Var("high")))
def remove_clip(x: ir.Value, low: float | None, high: float | None) -> ir.Value | None:
    """Remove a Clip between infinite bounds. One left out is the largest finite number."""
    return x if low == -math.inf and high == math.inf else None


@exact(op.Where(Var("condition"), Var("a"), Var("b")))
def remove_where(
    node: ir.Node, condition: ir.Value, a: ir.Value, b: ir.Value, g: Builder
) -> ir.Value | None:
    """Remove a Where that always picks the same side."""
    if a is not b:
        picks = g.array(condition)
        if picks.any() != picks.all():
            return None
        a = a if picks.all() else b
    return a if keeps_shape(g, node, a) else None


@exact(one_of(op.Neg(op.Neg(x)), op.Not(op.Not(x))), shared=True)
def remove_double_negation(x: ir.Value) -> ir.Value:
    """Two negations cancel."""
    return x


@exact(
    one_of(*(any_op(kind)(any_op(kind)()) for kind in ("Abs", "Ceil", "Floor", "Relu", "Round"))),
    shared=True,
)
def remove_repeated_operator(node: ir.Node) -> ir.Value | None:
    """Abs, Ceil, Floor, Relu and Round change nothing the second time."""
    return node.inputs[0]
