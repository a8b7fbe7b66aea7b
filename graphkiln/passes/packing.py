"""Cancel and merge Concat, Split and Slice."""

import itertools

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Dim, layout
from graphkiln.analysis.shapes.fact import is_static
from graphkiln.analysis.shapes.site import Undecided, from_front
from graphkiln.ir import walk
from graphkiln.passes.views import view_as
from graphkiln.rewrite import Builder, Editor, Scalar, Var, exact, op

x = Var("x")
_concat = op.Concat().named("concat")


def _axis(node: ir.Node, g: Builder) -> int:
    """The node's axis, counted from the front if the rank is known."""
    axis: int = g.attribute(node, "axis")
    rank = g.fact(node.inputs[0]).rank
    return axis if rank is None else from_front(axis, rank)


def _fixed_cuts(node: ir.Node, g: Builder) -> list[layout.Cut]:
    cuts = layout.cuts(g.site(node))
    if not all(is_static((cut.start, cut.end)) for cut in cuts):
        raise Undecided
    return cuts


def _slice(x: ir.Value, cuts: list[layout.Cut], g: Builder) -> ir.Value:
    axes, starts, ends, steps = map(list, zip(*cuts, strict=True))
    strided = steps if any(step != 1 for step in steps) else None
    return g.Slice(x, starts=starts, ends=ends, axes=axes, steps=strided)


@exact(op.Concat())
def flatten_concat(node: ir.Node, g: Builder) -> ir.Value | None:
    """Splice inner Concats into the outer one, rejoin a whole Split, and drop empty parts."""
    if _is_inner_concat(node, g):
        return None  # The outermost takes them all in at once, so a chain is not copied each step.
    axis, pending = _axis(node, g), list(reversed(node.inputs))
    joined: list[ir.Value | None] = []
    while pending:
        part = pending.pop()
        inner = g.made_by(part, "Concat")
        if inner is not None and _is_inner_concat(inner, g):
            pending += reversed(inner.inputs)
            continue
        joined.append(part)
        split = g.made_by(part, "Split")
        if split and split.outputs[-1] is part and _axis(split, g) == axis:
            count = len(split.outputs)
            if joined[-count:] == list(split.outputs):
                joined[-count:] = split.inputs[:1]
    kept = [part for part in joined if not _is_empty_along(axis, part, g)] or joined[:1]
    return g.like(node, *kept) if kept != list(node.inputs) else None


def _is_inner_concat(node: ir.Node, g: Builder) -> bool:
    """Whether the result is only one part of one Concat along the same axis."""
    consumer = walk.sole_consumer(node.outputs[0])
    if consumer is None or consumer.op_type != "Concat" or not g.opset.is_plain(consumer):
        return False
    apart = abs(g.attribute(node, "axis") - g.attribute(consumer, "axis"))
    return apart in (0, g.fact(node.outputs[0]).rank)


def _is_empty_along(axis: int, value: ir.Value | None, g: Builder) -> bool:
    shape = g.fact(value).shape
    return shape is not None and shape[axis] == 0


@exact(op.Split(_concat), shared=True)
def cancel_concat_split(node: ir.Node, concat: ir.Node, g: Builder) -> list[ir.Value | None] | None:
    """Splitting at the seams of a Concat gives its parts back."""
    axis = _axis(concat, g)
    sizes = tuple(g.shape(part)[axis] for part in concat.inputs)
    is_inverse = _axis(node, g) == axis and layout.split_sizes(g.site(node)) == sizes
    return list(concat.inputs) if is_inverse else None


def _part_at(concat: ir.Node, axis: int, start: int, length: int, g: Builder) -> ir.Value | None:
    if _axis(concat, g) != axis:
        return None
    # A stack may have thousands of parts and as many consumers, so its seams are found only once.
    known = g.editor.analysis(_seams)
    if concat not in known:
        sizes = [g.shape(part)[axis] for part in concat.inputs]
        spans = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
        known[concat] = {span: index for index, span in enumerate(spans)}
    index = known[concat].get((start, length))
    return None if index is None else concat.inputs[index]


def _seams(editor: Editor) -> dict[ir.Node, dict[tuple[Dim, Dim], int]]:
    """For each Concat that was asked about: which part has a given start and length."""
    return {}


@exact(op.Slice(_concat), shared=True)
def slice_part_of_concat(node: ir.Node, concat: ir.Node, g: Builder) -> ir.Value | None:
    """A Slice of exactly one part of a Concat is that part."""
    cuts = _fixed_cuts(node, g)
    size = g.shape(concat.outputs[0])[cuts[0].axis] if len(cuts) == 1 else None
    if not isinstance(size, int) or cuts[0].step != 1:
        return None
    taken = cuts[0].indices(size)
    return _part_at(concat, cuts[0].axis, taken.start, len(taken), g)


@exact(op.Gather(_concat, Scalar("index")), shared=True)
def gather_part_of_concat(
    node: ir.Node, concat: ir.Node, index: int, g: Builder
) -> ir.Value | None:
    """Indexing a stack gives the tensor that was stacked there."""
    axis = _axis(node, g)
    size = g.shape(concat.outputs[0])[axis]
    part = _part_at(concat, axis, from_front(index, size), 1, g) if isinstance(size, int) else None
    return None if part is None else view_as(g, part, g.shape(node.outputs[0]))


@exact(op.Slice(op.Slice(x).named("inner")))
def merge_slices(node: ir.Node, inner: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
    """Two Slices are one if they cut different axes, or go forwards along one of known length."""
    cuts = {cut.axis: cut for cut in _fixed_cuts(inner, g)}
    for cut in _fixed_cuts(node, g):
        if (first := cuts.get(cut.axis)) is not None:
            size = g.shape(x)[cut.axis]
            if not isinstance(size, int) or min(first.step, cut.step) < 1:
                return None
            outer = first.indices(size)
            within = cut.indices(len(outer))
            taken = outer[within.start : within.stop : within.step]
            cut = layout.Cut(cut.axis, taken.start, taken.stop, min(taken.step, size + 1))
        cuts[cut.axis] = cut
    return _slice(x, list(cuts.values()), g) if cuts else None


@exact(op.Squeeze(op.Slice(x).named("inner"), axes=Var("axes")))
def slice_and_squeeze_to_gather(
    inner: ir.Node, x: ir.Value, axes: list[int] | None, g: Builder
) -> ir.Value | None:
    """Slicing one index from an axis and squeezing that axis is a Gather."""
    cuts, shape = _fixed_cuts(inner, g), g.shape(x)
    if len(cuts) != 1 or [from_front(axis, len(shape)) for axis in axes or ()] != [cuts[0].axis]:
        return None
    size = shape[cuts[0].axis]
    taken = cuts[0].indices(size) if isinstance(size, int) else ()
    return g.Gather(x, np.array(taken[0], np.int64), axis=cuts[0].axis) if len(taken) == 1 else None
