"""Operators that move elements: the shape of each result, and where its elements come from."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from graphkiln.backend.native.builder import DeclinedError
from graphkiln.backend.native.index import (
    ONE,
    ZERO,
    Index,
    Indices,
    Type,
    Variable,
    flatten,
    product,
)
from graphkiln.backend.native.tensors import Tensors
from graphkiln.backend.native.vectors import Vector
from graphkiln.ir.operators import RUNTIME, operand

At = Callable[[ir.Value | None, Indices], Vector]
Result = tuple[Sequence[Index], Callable[[Indices], Vector]]
Movement = Callable[[ir.Node, Tensors, At, str], list[Result]]

_PADDED_PLACES = {"reflect": "mirrored_place", "edge": "edge_place"}

MOVEMENTS: dict[str, Movement] = {}
"""Each takes a node, the kernel's tensors, a way to get elements, and the error for bad shapes."""


def movement(*op_types: str) -> Callable[[Movement], Movement]:
    """Enter a function into `MOVEMENTS`."""

    def register(movement: Movement) -> Movement:
        MOVEMENTS.update(dict.fromkeys(op_types, movement))
        return movement

    return register


def fixed(node: ir.Node, tensors: Tensors, name: str) -> Any:
    """An attribute, or a constant input, of `node`."""
    if (value := tensors.facts.opset.attribute(node, name)) is RUNTIME:
        raise DeclinedError(f"its `{name}` is computed at run time")
    return value


def axis_of(axis: int, rank: int) -> int:
    """An axis, counted from the front."""
    if not -rank <= axis < rank:
        raise DeclinedError("it names an axis that its input lacks")
    return axis % rank


def permutation(node: ir.Node, tensors: Tensors) -> list[int]:
    """That of a Transpose."""
    axes = list(range(len(tensors.shape(node.inputs[0]))))
    perm: list[int] = fixed(node, tensors, "perm") or axes[::-1]
    if sorted(perm) != axes:
        raise DeclinedError("its `perm` is no permutation")
    return perm


def before_view(node: ir.Node, tensors: Tensors, index: Indices) -> Indices:
    """Where in its input a view has the element at `index`."""
    source, shape = tensors.shape(node.inputs[0]), tensors.shape(node.outputs[0])
    kept = [(at, size) for at, size in zip(index, shape, strict=True) if size != ONE]
    places: list[Index] = []
    # Last axes that the view leaves alone keep their indices, whatever those are.
    while source and (source[-1] == ONE or (kept and kept[-1][1] == source[-1])):
        places.insert(0, ZERO if source[-1] == ONE else kept.pop()[0])
        source = source[:-1]
    offset = flatten(tuple(at for at, _ in kept), tuple(size for _, size in kept))
    return *tensors.builder.unflatten(offset, source), *places


def _with(index: Sequence[Index], axis: int, *places: Index) -> Indices:
    return *index[:axis], *places, *index[axis + 1 :]


@movement("Flatten", "Reshape", "Squeeze", "Unsqueeze")
def _view(node: ir.Node, tensors: Tensors, at: At, error: str) -> list[Result]:
    shape = list(tensors.shape(node.inputs[0]))
    if node.op_type == "Reshape":
        shape = _reshaped(node, tensors, error)
    elif node.op_type == "Flatten":
        axis = fixed(node, tensors, "axis")
        shape = [product(shape[:axis]), product(shape[axis:])]
    elif node.op_type == "Unsqueeze":
        axes = fixed(node, tensors, "axes")
        for axis in sorted(axis_of(axis, len(shape) + len(axes)) for axis in axes):
            shape.insert(axis, ONE)
    else:
        axes = fixed(node, tensors, "axes")
        if not axes and any(size.constant is None for size in shape):
            raise DeclinedError("which axes it drops is decided at run time")
        axes = axes or [n for n, size in enumerate(shape) if size == ONE]
        for axis in sorted({axis_of(axis, len(shape)) for axis in axes}, reverse=True):
            tensors.builder.check_equal(shape.pop(axis), ONE, error)
    return [(shape, lambda index: at(node.inputs[0], before_view(node, tensors, index)))]


def _reshaped(node: ir.Node, tensors: Tensors, error: str) -> list[Index]:
    builder, source = tensors.builder, tensors.shape(node.inputs[0])

    def replace(size: Index, number: int, other: Index) -> Index:
        if size.constant is not None:
            return other if size == number else size
        return builder.index("if_equal", size, number, other, size)

    given = tensors.integers(node, "shape") or []
    sizes = list(given)
    if not fixed(node, tensors, "allowzero"):
        sizes[: len(source)] = (replace(a, 0, b) for a, b in zip(given, source, strict=False))
    # Only what the model asks for can be -1, not a size that was copied.
    is_open = [each.constant in (None, -1) for each in given]
    others = [replace(s, -1, ONE) if o else s for s, o in zip(sizes, is_open, strict=True)]
    builder.check(builder.index("is_shape", ONE, *others), error)
    inferred, rest = product(source).split(product(others))
    if rest != ZERO or product(others).constant is None:
        nonzero = (product(replace(size, 0, ONE) for size in each) for each in (source, others))
        inferred = builder.index("infer_size", product(source), product(others), *nonzero)
    sizes = [replace(s, -1, inferred) if o else s for s, o in zip(sizes, is_open, strict=True)]
    builder.check(builder.index("is_shape", ONE, *sizes), error)
    builder.check_equal(product(sizes), product(source), error)
    return sizes


@movement("Transpose")
def _transpose(node: ir.Node, tensors: Tensors, at: At, error: str) -> list[Result]:
    source, perm = tensors.shape(node.inputs[0]), permutation(node, tensors)

    def element(index: Indices) -> Vector:
        return at(node.inputs[0], tuple(index[perm.index(axis)] for axis in range(len(perm))))

    return [([source[axis] for axis in perm], element)]


@movement("Expand")
def _expand(node: ir.Node, tensors: Tensors, at: At, error: str) -> list[Result]:
    source, target = tensors.shape(node.inputs[0]), tuple(tensors.integers(node, "shape") or ())

    def element(index: Indices) -> Vector:
        return at(node.inputs[0], tensors.repeated(index, tensors.shape(node.outputs[0]), source))

    return [(tensors.broadcast([source, target], error), element)]


@movement("Tile")
def _tile(node: ir.Node, tensors: Tensors, at: At, error: str) -> list[Result]:
    source, repeats = tensors.shape(node.inputs[0]), fixed(node, tensors, "repeats")
    if len(tensors.shape(node.inputs[1])) != 1:
        raise DeclinedError("its `repeats` are not a list")
    if len(repeats) != len(source) or not all(0 <= each < 2**31 for each in repeats):
        raise DeclinedError("its `repeats` do not fit its input")
    tensors.builder.check(tensors.builder.index("is_shape", ONE, *source, *repeats), error)

    def element(index: Indices) -> Vector:
        places = (
            place if count == 1 else place - tensors.builder.divide(place, size) * size
            for place, size, count in zip(index, source, repeats, strict=True)
        )
        return at(node.inputs[0], tuple(places))

    return [([size * count for size, count in zip(source, repeats, strict=True)], element)]


@movement("Slice")
def _slice(node: ir.Node, tensors: Tensors, at: At, error: str) -> list[Result]:
    builder, shape = tensors.builder, list(tensors.shape(node.inputs[0]))
    starts, ends = (tensors.integers(node, name) or [] for name in ("starts", "ends"))
    axes = [axis_of(a, len(shape)) for a in fixed(node, tensors, "axes") or range(len(starts))]
    steps = fixed(node, tensors, "steps") or [1] * len(starts)
    is_whole = len(starts) == len(ends) == len(set(axes)) == len(axes) == len(steps)
    if not is_whole or not all(0 < abs(step) < 2**31 for step in steps):
        raise DeclinedError("its bounds do not fit together")

    def bound(given: Index, size: Index, least: int, most: Index) -> Index:
        if given.constant is None or size.constant is None or most.constant is None:
            is_front = given == ZERO and most == size
            return ZERO if is_front else builder.index("slice_bound", given, size, least, most)
        place = given.constant + size.constant * (given.constant < 0)
        return Index.of(min(max(place, least), most.constant))

    cuts = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis]
        if step < 0 and (end.constant is None or end.constant >= 2**31 - 1):
            raise DeclinedError("ONNX Runtime may read the end of this backward Slice its own way")
        most = size if step > 0 else size - 1
        first, last = bound(start, size, 0, most), bound(end, size, min(step, 0) and -1, most)
        distance = last - first if step > 0 else first - last
        if distance.constant is None:
            shape[axis] = builder.index("slice_length", distance, abs(step))
        else:
            shape[axis] = Index.of(len(range(0, distance.constant, abs(step))))
        cuts[axis] = first, step

    def element(index: Indices) -> Vector:
        places = (cuts[n][0] + i * cuts[n][1] if n in cuts else i for n, i in enumerate(index))
        return at(node.inputs[0], tuple(places))

    return [(shape, element)]


@movement("Split")
def _split(node: ir.Node, tensors: Tensors, at: At, error: str) -> list[Result]:
    builder, source, count = tensors.builder, tensors.shape(node.inputs[0]), len(node.outputs)
    axis = axis_of(fixed(node, tensors, "axis"), len(source))
    total, sizes = source[axis], tensors.integers(node, "split")
    if not sizes:  # The last part may be the shorter one.
        part = builder.index("divide_upwards", total, count)
        part = part if total.constant is None else Index.of(-(-total.constant // count))
        is_even = fixed(node, tensors, "num_outputs") is None
        sizes = [*[part] * (count - 1), part if is_even else total - part * (count - 1)]
    if len(sizes) != count:
        raise DeclinedError("its `split` does not fit its outputs")
    for size in sizes:
        builder.check(builder.index("is_shape", size), error)
    builder.check_equal(sum(sizes, ZERO), total, error)

    def part_from(start: Index) -> Callable[[Indices], Vector]:
        return lambda index: at(node.inputs[0], _with(index, axis, index[axis] + start))

    return [
        (_with(source, axis, size), part_from(sum(sizes[:number], ZERO)))
        for number, size in enumerate(sizes)
    ]


def _where_inside(
    tensors: Tensors,
    result: Variable,
    ranges: Sequence[tuple[Index, Index, Index]],
    get: Callable[[], Vector],
) -> None:
    """Set the lanes of `result` in which each index lies within its range."""
    builder = tensors.builder
    if ranges:
        with builder.guard(builder.lanes_between(*ranges[0])):
            _where_inside(tensors, result, ranges[1:], get)
    else:
        inside = builder.let("is_among", Type.BOOL, builder.active)
        builder.update(result, "choose", inside, get().operand, result)


@movement("Concat")
def _concat(node: ir.Node, tensors: Tensors, at: At, error: str) -> list[Result]:
    builder, shapes = tensors.builder, [tensors.shape(value) for value in node.inputs]
    if len(set(map(len, shapes))) > 1:
        raise DeclinedError("its inputs differ in rank")
    axis = axis_of(fixed(node, tensors, "axis"), len(shapes[0]))
    starts = [sum((shape[axis] for shape in shapes[:n]), ZERO) for n in range(len(shapes) + 1)]
    # ONNX Runtime lets an empty input have any other sizes, and people feed an empty past so.
    may_be_empty = any(not shape[axis].constant for shape in shapes)
    if may_be_empty and len({_with(shape, axis) for shape in shapes}) > 1:
        raise DeclinedError("one of its inputs may be empty, and then need not fit the others")
    for shape in shapes:
        for own, first in zip(_with(shape, axis), _with(shapes[0], axis), strict=True):
            builder.check_equal(own, first, error)

    def element(index: Indices) -> Vector:
        parts = []
        for value, start, stop in zip(node.inputs, starts, starts[1:], strict=False):
            get = functools.partial(at, value, _with(index, axis, index[axis] - start))
            if is_inside := builder.lies_between(index[axis], start, stop):
                return get()
            if is_inside is None:
                parts.append((get, start, stop))
        zero = Vector.literal(builder, 0, tensors.type(node.outputs[0]))
        result = builder.declare("copy", zero.type, zero.operand)
        for get, start, stop in parts:
            _where_inside(tensors, result, [(index[axis], start, stop)], get)
        return Vector(builder, result)

    return [(_with(shapes[0], axis, starts[-1]), element)]


@movement("Pad")
def _pad(node: ir.Node, tensors: Tensors, at: At, error: str) -> list[Result]:
    builder, source = tensors.builder, tensors.shape(node.inputs[0])
    axes = [axis_of(a, len(source)) for a in fixed(node, tensors, "axes") or range(len(source))]
    pads, filling = fixed(node, tensors, "pads"), fixed(node, tensors, "constant_value")
    mode = fixed(node, tensors, "mode")
    if mode not in ("constant", *_PADDED_PLACES) or len(pads) != 2 * len(set(axes)):
        raise DeclinedError("it wraps round, or its `pads` do not fit its input")
    if not all(0 <= each < 2**31 for each in pads) or isinstance(filling, list):
        raise DeclinedError("it crops, or its filling is no scalar")
    number = 0 if filling is None else filling
    before, after = [ZERO] * len(source), [ZERO] * len(source)
    for axis, first, last in zip(axes, pads, pads[len(axes) :], strict=False):
        before[axis], after[axis] = Index.of(first), Index.of(last)

    padded = [axis for axis in axes if before[axis] + after[axis] != ZERO]
    for axis in padded if mode != "constant" else ():
        least = max(before[axis].constant or 0, after[axis].constant or 0) * (mode == "reflect")
        room = builder.index("if_equal", product(source[:axis]), 0, 0, source[axis] - least - 1)
        builder.check(builder.index("is_natural", room), error)

    def from_inside(index: Indices) -> Vector:
        places = list(index)
        for axis in padded:
            inner = index[axis] - before[axis]
            place, type = (
                (builder.in_lanes(inner), Type.I64) if inner.is_varying else (inner, Type.INDEX)
            )
            places[axis] = Index.of(builder.let(_PADDED_PLACES[mode], type, place, source[axis]))
        return at(node.inputs[0], tuple(places))

    def element(index: Indices) -> Vector:
        outside = Vector.literal(builder, number, tensors.type(node.outputs[0]))
        result = builder.declare("copy", outside.type, outside.operand)
        inner = tuple(place - start for place, start in zip(index, before, strict=True))
        ranges = [(inner[a], ZERO, source[a]) for a in padded]
        _where_inside(tensors, result, ranges, lambda: at(node.inputs[0], inner))
        return Vector(builder, result)

    shape = [sum(sizes, ZERO) for sizes in zip(before, source, after, strict=True)]
    return [(shape, element if mode == "constant" else from_inside)]


@movement("Trilu")
def _trilu(node: ir.Node, tensors: Tensors, at: At, error: str) -> list[Result]:
    builder, source = tensors.builder, tensors.shape(node.inputs[0])
    axis_of(-2, len(source))

    def element(index: Indices) -> Vector:
        diagonal = Vector(builder, builder.in_lanes(index[-1] - index[-2]))
        given = operand(node, 1)
        k = diagonal.like(0) if given is None else at(given, (ZERO,) * len(tensors.shape(given)))
        low, high = (k, diagonal) if fixed(node, tensors, "upper") else (diagonal, k)
        return low.compare("at_most", high).choose(at(node.inputs[0], index), 0)

    if operand(node, 1) is not None:
        builder.check_equal(product(tensors.shape(node.inputs[1])), ONE, error)
    return [(source, element)]


def _looked_up(given: Vector, size: Index, op_type: str) -> Index:
    """An index that is data, checked, and counted from the front."""
    builder, given = given.builder, given.to(Type.I64)
    count = Vector(builder, builder.in_lanes(size))
    place = (given < 0).choose(given + count, given)
    ((place > -1) & (place < count)).check(f"{op_type}: an index is out of bounds")
    assert isinstance(place.operand, Variable)
    if place.operand.is_varying:
        return Index.of(place.operand)
    return builder.index("first_lane", place.operand)


@movement("Gather")
def _gather(node: ir.Node, tensors: Tensors, at: At, error: str) -> list[Result]:
    (data, indices), (source, listed) = node.inputs, map(tensors.shape, node.inputs)
    axis = axis_of(fixed(node, tensors, "axis"), len(source))

    def element(index: Indices) -> Vector:
        place = _looked_up(at(indices, index[axis : axis + len(listed)]), source[axis], "Gather")
        return at(data, (*index[:axis], place, *index[axis + len(listed) :]))

    return [(_with(source, axis, *listed), element)]


@movement("GatherElements")
def _gather_elements(node: ir.Node, tensors: Tensors, at: At, error: str) -> list[Result]:
    (data, indices), (source, listed) = node.inputs, map(tensors.shape, node.inputs)
    axis = axis_of(fixed(node, tensors, "axis"), len(source))
    if len(source) != len(listed):
        raise DeclinedError("its inputs differ in rank")
    for size, used in zip(_with(source, axis), _with(listed, axis), strict=True):
        tensors.builder.check(tensors.builder.index("is_natural", size - used), error)

    def element(index: Indices) -> Vector:
        place = _looked_up(at(indices, index), source[axis], "GatherElements")
        return at(data, _with(index, axis, place))

    return [(listed, element)]


@movement("GatherND")
def _gather_nd(node: ir.Node, tensors: Tensors, at: At, error: str) -> list[Result]:
    (data, indices), (source, listed) = node.inputs, map(tensors.shape, node.inputs)
    depth, front = listed[-1].constant if listed else None, len(listed) - 1
    if fixed(node, tensors, "batch_dims") or depth is None or depth > len(source):
        raise DeclinedError("it has batch axes, or its indices' length is not known")

    def element(index: Indices) -> Vector:
        places = (
            _looked_up(at(indices, (*index[:front], Index.of(axis))), source[axis], "GatherND")
            for axis in range(depth)
        )
        return at(data, (*places, *index[front:]))

    return [((*listed[:-1], *source[depth:]), element)]
