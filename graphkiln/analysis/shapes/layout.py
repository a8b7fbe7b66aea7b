"""Transfer functions for operators that select, repeat or rearrange elements."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import dims
from graphkiln.analysis.shapes.dims import Dim, at_least
from graphkiln.analysis.shapes.fact import Fact, Shape, broadcast_shapes, is_static, of_tensor
from graphkiln.analysis.shapes.site import Site, Undecided, from_front, transfer

# Exporters spell "to the end" with a large number. No axis is longer than the first of these, and
# no tensor has more elements than the second.
_MAX_AXIS = 2**31 - 1
_MAX_ELEMENTS = 2**44


@transfer("Transpose")
def _transpose(site: Site) -> Fact:
    source, perm = site.inputs[0], site.attribute("perm")
    if source.shape is None:
        return Fact(site.dtype, site.unknown_shape(len(perm)) if perm else None)
    perm = perm or range(len(source.shape))[::-1]
    result = Fact(site.dtype, tuple(source.shape[axis] for axis in perm))
    return result if source.content is None else result.holding(source.array().transpose(perm))


@transfer("Concat")
def _concat(site: Site) -> Fact:
    dtype = next((fact.dtype for fact in site.inputs if fact.dtype), None)
    shapes = [site.shape(index) for index in range(len(site.inputs))]
    axis = from_front(site.attribute("axis"), len(shapes[0]))
    shape: list[Dim] = []
    for index, sizes in enumerate(zip(*shapes, strict=True)):
        if index == axis:
            shape.append(sum(sizes))
        else:
            shape.append(next((size for size in sizes if isinstance(size, int)), sizes[0]))
    result = Fact(dtype, tuple(shape))
    if not site.has_content(result):
        return result
    parts = [site.elements(index).array() for index in range(len(shapes))]
    return result.holding(np.concatenate(parts, axis))


def split_sizes(site: Site) -> Shape:
    """The length of each part of a Split."""
    sizes, count = site.sizes("split"), len(site.node.outputs)
    if sizes:
        return sizes
    total = site.shape()[site.attribute("axis")]
    if isinstance(total, int):
        part = -(-total // count)
        return (part,) * (count - 1) + (total - part * (count - 1),)
    part_size = dims.quotient(total, count)
    if site.attribute("num_outputs") is None or part_size * count == total:
        return (part_size,) * count
    return tuple(dims.atom("part", total, count, index == count - 1) for index in range(count))


@transfer("Split")
def _split(site: Site) -> list[Fact]:
    shape = site.shape()
    axis = from_front(site.attribute("axis"), len(shape))
    sizes = split_sizes(site)
    parts = [Fact(site.dtype, (*shape[:axis], size, *shape[axis + 1 :])) for size in sizes]
    if site.inputs[0].content is None or not is_static(sizes) or sum(sizes) != shape[axis]:
        return parts
    pieces = np.split(site.inputs[0].array(), np.cumsum(sizes)[:-1], axis)
    return [part.holding(piece) for part, piece in zip(parts, pieces, strict=True)]


class Cut(NamedTuple):
    """What a Slice takes from one axis."""

    axis: int
    start: Dim
    end: Dim
    step: int

    def indices(self, size: int) -> range:
        """The indices taken from an axis of known `size`, by constant bounds."""
        assert isinstance(self.start, int)
        assert isinstance(self.end, int)
        start, end = (i + size if i < 0 else i for i in (self.start, self.end))
        if self.step > 0:
            return range(min(max(start, 0), size), min(max(end, 0), size), self.step)
        if self.end in (_MAX_AXIS, 2**63 - 1):  # ONNX Runtime reads these as "to the far end".
            raise Undecided
        return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), self.step)

    def length(self, shape: Shape) -> Dim:
        """How many elements are taken from a tensor of `shape`."""
        size = shape[self.axis]
        if isinstance(size, int) and is_static((self.start, self.end)):
            return len(self.indices(size))
        others = math.prod(each for each in shape if isinstance(each, int))
        longest = min(_MAX_AXIS, _MAX_ELEMENTS // max(others, 1))
        if isinstance(size, int):
            longest = max(size, 1)

        def clamp(bound: Dim) -> Dim | None:
            if at_least(bound, longest):
                return size
            if at_least(bound, 0):
                return dims.minimum(bound, size)
            if at_least(-bound, longest):
                return 0
            return dims.maximum(bound + size, 0) if at_least(-bound, 1) else None

        start, end = clamp(self.start), clamp(self.end)
        if self.step == 1 and start is not None and end is not None:
            return end if start == 0 else dims.maximum(end - start, 0)
        if self.step == -1 and self.start == -1 and at_least(-self.end, longest + 1):
            return size
        return dims.atom("slice", size, self.start, self.end, self.step)


def cuts(site: Site) -> list[Cut]:
    """What a Slice takes from each axis that it names."""
    starts, ends = site.sizes("starts") or (), site.sizes("ends") or ()
    axes = site.attribute("axes") or range(len(starts))
    steps = site.attribute("steps") or [1] * len(starts)
    rank = len(site.shape())
    found = [
        Cut(from_front(axis, rank), start, end, step)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    ]
    if len({cut.axis for cut in found}) < len(found) or 0 in steps:
        raise Undecided
    return found


@transfer("Slice")
def _slice(site: Site) -> Fact:
    source, taken = site.shape(), cuts(site)
    shape = list(source)
    for cut in taken:
        shape[cut.axis] = cut.length(source)
    result = Fact(site.dtype, tuple(shape))
    if site.inputs[0].content is None or not all(is_static((c.start, c.end)) for c in taken):
        return result
    array = site.inputs[0].array()
    for cut in taken:
        array = array.take(np.array(cut.indices(array.shape[cut.axis]), int), cut.axis)
    return result.holding(array)


@transfer("Gather")
def _gather(site: Site) -> Fact:
    shape, indices = site.shape(), site.inputs[1]
    axis = from_front(site.attribute("axis"), len(shape))
    result = Fact(site.dtype, (*shape[:axis], *site.shape(1), *shape[axis + 1 :]))
    if site.inputs[0].content is None or not is_static(indices.content):
        return result
    taken = site.inputs[0].array().take(indices.array().astype(np.int64), axis)
    return result.holding(np.asarray(taken, dtype=object))


@transfer("Expand")
def _expand(site: Site) -> Fact:
    source, target = site.inputs[0], site.sizes("shape") or ()
    # ONNX Runtime lets a target of 0 or less through in places, so it must be ruled out.
    offset = max(len(site.shape()) - len(target), 0)
    sizes = tuple(
        size if at_least(size, 0) or size in site.shape() else site.unknown(offset + axis)
        for axis, size in enumerate(target)
    )
    result = Fact(site.dtype, broadcast_shapes([site.shape(), sizes]))
    if source.content is None or not result.can_hold_content or not is_static(result.shape):
        return result
    return result.holding(np.broadcast_to(source.array(), result.shape))


@transfer("ConstantOfShape")
def _constant_of_shape(site: Site) -> Fact:
    value = site.attribute("value")
    filler = Fact(ir.DataType.FLOAT) if value is None else of_tensor(value)
    result = Fact(filler.dtype, site.sizes("input"))
    if filler.content is None or not result.can_hold_content or not is_static(result.shape):
        return result
    return result.holding(filler.content * math.prod(result.shape))


@transfer("Tile")
def _tile(site: Site) -> Fact:
    repeats = site.sizes("repeats") or ()
    return Fact(site.dtype, tuple(a * b for a, b in zip(site.shape(), repeats, strict=True)))


def pad_amounts(site: Site) -> list[tuple[Dim, Dim]]:
    """What a Pad adds before and after each axis of its input."""
    rank, pads = len(site.shape()), site.sizes("pads") or ()
    axes = site.attribute("axes")
    axes = range(rank) if axes is None else axes
    amounts: list[tuple[Dim, Dim]] = [(0, 0)] * rank
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        amounts[axis] = before, after
    return amounts


@transfer("Pad")
def _pad(site: Site) -> Fact:
    amounts = zip(site.shape(), pad_amounts(site), strict=True)
    return Fact(site.dtype, tuple(size + before + after for size, (before, after) in amounts))


@transfer("SequenceConstruct", "SequenceErase", "SequenceInsert", "SplitToSequence")
def _sequence(site: Site) -> Fact:
    return Fact(site.dtype, is_tensor=False)


@transfer("ConcatFromSequence", "SequenceAt")
def _from_sequence(site: Site) -> Fact:
    return Fact(site.dtype)
