"""Transfer functions for operators that read or change a shape and leave the elements alone."""

import onnx_ir as ir

from graphkiln.analysis.shapes import dims
from graphkiln.analysis.shapes.dims import Dim, at_least
from graphkiln.analysis.shapes.fact import Fact, Shape, is_static
from graphkiln.analysis.shapes.site import Site, Undecided, from_front, transfer

_INT64 = ir.DataType.INT64


def _viewed(site: Site, shape: Shape) -> Fact:
    source = site.inputs[0]
    result = Fact(source.dtype, shape)
    fits = source.content is not None and dims.product(shape) == len(source.content)
    return result.holding(source.content) if fits else result


@transfer("Identity")
def _identity(site: Site) -> Fact:
    return site.inputs[0]


@transfer("Shape")
def _shape(site: Site) -> Fact:
    shape = site.inputs[0].shape
    if shape is None:
        return Fact(_INT64, site.unknown_shape(1))
    sizes = shape[site.attribute("start") : site.attribute("end")]
    return Fact(_INT64, (len(sizes),)).holding(sizes)


@transfer("Size")
def _size(site: Site) -> Fact:
    shape = site.inputs[0].shape
    return Fact(_INT64, ()).holding(None if shape is None else [dims.product(shape)])


def _zero_is_harmless(axis: int, source: Shape, target: Shape) -> bool:
    """Whether, when a computed target is 0 at `axis`, Reshape copies a 0 there or fails."""
    if axis >= len(source) or dims.is_zero_only_with(target[axis], [source[axis]]):
        return True
    return dims.is_zero_only_with(target[axis], source) and is_only_zero(axis, source, target)


def is_only_zero(axis: int, source: Shape, target: Shape) -> bool:
    """Whether a Reshape of an empty tensor relies on a 0 at `axis` for an empty result.

    This takes it that two unrelated sizes in a computed target are not both zero.
    """
    others = (source[i] if size == 0 else size for i, size in enumerate(target) if i != axis)
    return all(at_least(each, 0) and dims.are_unrelated(each, target[axis]) for each in others)


@transfer("Reshape")
def _reshape(site: Site) -> Fact:
    source, target = site.inputs[0].shape, site.sizes("shape")
    if target is None:
        raise Undecided
    zero_copies = not site.attribute("allowzero")

    def resolve(axis: int, size: Dim) -> Dim | None:
        if size == 0 and zero_copies:
            return None if source is None else source[axis]
        if at_least(size, 1 if zero_copies else 0):
            return size
        if source is None or isinstance(size, int):
            return None
        if source[axis : axis + 1] == (size,):
            return size
        # A computed size may turn out as -1 or 0, which mean something else.
        is_size = at_least(size, 0) or size in source
        is_literal = not zero_copies or _zero_is_harmless(axis, source, target)
        return size if is_size and is_literal else None

    sizes = [resolve(axis, size) for axis, size in enumerate(target)]
    if source is not None and sizes.count(None) == 1:
        rest = dims.product(size for size in sizes if size is not None)
        # Where the rest may be zero, only -1 is tied to the quotient.
        if at_least(rest, 1) or (rest != 0 and target[sizes.index(None)] == -1):
            sizes[sizes.index(None)] = dims.quotient(dims.product(source), rest)
    shape = (site.unknown(axis) if size is None else size for axis, size in enumerate(sizes))
    return _viewed(site, tuple(shape))


@transfer("Flatten")
def _flatten(site: Site) -> Fact:
    shape, axis = site.shape(), site.attribute("axis")
    return _viewed(site, (dims.product(shape[:axis]), dims.product(shape[axis:])))


@transfer("Squeeze")
def _squeeze(site: Site) -> Fact:
    source, listed = site.inputs[0], site.attribute("axes")
    if source.shape is None:
        floor = max(source.rank_floor - len(listed), 0) if listed else 0
        return Fact(site.dtype, rank_floor=floor)
    shape = source.shape
    if listed:
        axes = {from_front(axis, len(shape)) for axis in listed}
    elif listed is None and is_static(shape):  # Runtimes disagree on an empty list.
        axes = {axis for axis, size in enumerate(shape) if size == 1}
    else:
        return Fact(site.dtype)
    return _viewed(site, tuple(size for axis, size in enumerate(shape) if axis not in axes))


@transfer("Unsqueeze")
def _unsqueeze(site: Site) -> Fact:
    source, listed = site.inputs[0], site.attribute("axes")
    if source.shape is None:
        return Fact(site.dtype, rank_floor=source.rank_floor + len(listed))
    shape = list(source.shape)
    for axis in sorted(from_front(axis, len(source.shape) + len(listed)) for axis in listed):
        shape.insert(axis, 1)
    return _viewed(site, tuple(shape))
