"""Collapse chains of operators that change only the shape, and make their targets constant."""

import onnx_ir as ir

from graphkiln.analysis.shapes import Shape, dims
from graphkiln.analysis.shapes.site import Undecided
from graphkiln.ir.operators import VIEWS, constant
from graphkiln.rewrite import Builder, Var, any_op, exact, one_of, op

x = Var("x")
_view = any_op(VIEWS, "Transpose")


def constant_target(source: Shape, shape: Shape) -> list[int]:
    """A Reshape target that turns `source` into `shape` whatever the dynamic sizes are."""
    if 0 in shape:
        raise Undecided
    target = [
        size if isinstance(size, int) else 0 if source[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(shape)
    ]
    # -1 divides by the other sizes, which fails on an empty tensor if one of them may be zero.
    others = (size for size, entry in zip(shape, target, strict=True) if entry != -1)
    if -1 in target and (target.count(-1) > 1 or not dims.at_least(dims.product(others), 1)):
        raise Undecided
    return target


def view_as(g: Builder, value: ir.Value, shape: Shape) -> ir.Value:
    """Give `value` the shape `shape`, with at most one node and no computed operand."""
    source = g.shape(value)
    if shape == source:
        return value
    if axes := _extra_ones(shape, source):
        return g.Unsqueeze(value, axes=axes)
    if axes := _extra_ones(source, shape):
        return g.Squeeze(value, axes=axes)
    return g.Reshape(value, shape=constant_target(source, shape))


def _extra_ones(longer: Shape, shorter: Shape) -> list[int] | None:
    """The axes of length one by which `longer` exceeds `shorter`, if that is all they differ by."""
    axes: list[int] = []
    for axis, size in enumerate(longer):
        position = axis - len(axes)
        if shorter[position : position + 1] != (size,):
            if size != 1:
                return None
            axes.append(axis)
    return axes if len(longer) - len(axes) == len(shorter) else None


def _is_view(node: ir.Node, g: Builder) -> bool:
    """A Transpose is one too if it only moves axes of length one."""
    if node.op_type != "Transpose":
        return True
    shape = g.shape(node.inputs[0])
    moved = [i for i in g.attribute(node, "perm") or range(len(shape))[::-1] if shape[i] != 1]
    return moved == sorted(moved)


@exact(
    one_of(
        op.Squeeze(op.Unsqueeze(x, axes=Var("axes")), axes=Var("axes")),
        op.Unsqueeze(op.Squeeze(x, axes=Var("axes")), axes=Var("axes")),
    ),
    shared=True,
)
def cancel_squeeze(x: ir.Value, axes: list[int] | None) -> ir.Value | None:
    """Squeeze and Unsqueeze of the same axes cancel, whatever the rank is."""
    return x if axes else None


@exact(_view(_view(x).named("inner")), shared=True)
def merge_views(node: ir.Node, inner: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
    """Two changes of shape are one."""
    if not _is_view(node, g) or not _is_view(inner, g):
        return None
    return view_as(g, x, g.shape(node.outputs[0]))


@exact(op.Reshape(any_op(VIEWS)(x), Var("target")), shared=True)
def skip_view_before_reshape(
    node: ir.Node, x: ir.Value, target: ir.Value, g: Builder
) -> ir.Value | None:
    """A Reshape needs no view before it, unless its target copies a size with 0."""
    sizes = g.fact(target).content
    never_zero = sizes is not None and all(s == -1 or dims.at_least(s, 1) for s in sizes)
    return g.like(node, x, target) if never_zero or g.attribute(node, "allowzero") else None


@exact(op.Reshape(x, Var("target")))
def make_reshape_target_constant(
    node: ir.Node, x: ir.Value, target: ir.Value, g: Builder
) -> ir.Value | None:
    """Spell a computed target with 0 and -1, so that dynamic sizes need no arithmetic."""
    if constant(target) is not None:
        return None
    source = g.fact(x).shape or ()
    try:
        sizes = constant_target(source, g.shape(node.outputs[0]))
    except Undecided:
        # The original's own -1 may stay: without `allowzero` it fails on the same empty tensors.
        given = g.fact(target).content
        if given is None or g.attribute(node, "allowzero"):
            raise
        if any(not isinstance(s, int) and source[i : i + 1] != (s,) for i, s in enumerate(given)):
            raise
        sizes = [size if isinstance(size, int) else 0 for size in given]
    return g.Reshape(x, shape=sizes)
