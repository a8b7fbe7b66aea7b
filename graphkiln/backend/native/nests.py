"""Kernels that are one loop nest: a fusion group without a matmul."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphkiln.backend.native import loops, vectors
from graphkiln.backend.native.builder import FIRST_LANE, Builder, DeclinedError, Position
from graphkiln.backend.native.elements import Elements, misfit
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
from graphkiln.backend.native.layouts import channels_last
from graphkiln.backend.native.loops import Function, Instruction, Operand
from graphkiln.backend.native.movement import axis_of, fixed
from graphkiln.backend.native.vectors import Vector
from graphkiln.ir import walk

_CYCLES = {"gather": 40, "load_strided": 16, "divide": 8, "sqrt": 8, "quotient": 100}
_CYCLES_BY_PREFIX = {"vector": 16, "libm": 200}


class Reduction(NamedTuple):
    """How an operator combines its elements."""

    combine: str
    total: str
    """The function that combines the lanes."""
    start: float
    before: Callable[[Vector], Vector] = lambda x: x
    after: Callable[[Vector], Vector] = lambda x: x


_SUM = "add", "total_of_sum", 0

REDUCTIONS = {
    "ReduceSum": Reduction(*_SUM),
    "ReduceMean": Reduction(*_SUM),
    "ReduceL1": Reduction(*_SUM, lambda x: x.apply("magnitude")),
    "ReduceL2": Reduction(*_SUM, lambda x: x * x, lambda x: x.apply("sqrt")),
    "ReduceSumSquare": Reduction(*_SUM, lambda x: x * x),
    "ReduceLogSum": Reduction(*_SUM, after=lambda x: x.apply("vector_log")),
    "ReduceProd": Reduction("multiply", "total_of_product", 1),
    "ReduceMax": Reduction("maximum", "total_of_maximum", -math.inf),
    "ReduceMin": Reduction("minimum", "total_of_minimum", math.inf),
}
GLOBAL_POOLS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
REDUCTIONS |= {pool: REDUCTIONS[reduction] for pool, reduction in GLOBAL_POOLS.items()}
_MAX_SPANS = 40


def write_nest(elements: Elements, nodes: Sequence[ir.Node]) -> None:
    """Write the kernel of a group, whose last node alone has consumers outside it."""
    *inner, last = nodes
    for node in inner:
        elements.add(node)
    if last.op_type in REDUCTIONS:
        _write_reduction(elements, last)
        return
    elements.add(last)
    for value in filter(walk.is_read, last.outputs):
        _write_map(elements, value)


def slow_loads(function: Function) -> tuple[int, int]:
    """How many of a function's loads go lane by lane: at any places, and at a fixed distance."""
    instructions = _instructions(function)
    strides = (i.operands[2] for i in instructions if i.operation == "load_strided")
    apart = sum(not _is_flag(stride) for stride in strides)
    return sum(i.operation == "gather" or _divides_lanes(i) for i in instructions), apart


def over_columns(
    builder: Builder,
    name: str,
    rows: Index,
    columns: Index,
    write: Callable[[Position, Index], None],
    copies: Index = ONE,
) -> Function:
    """A function for blocks that start at a whole panel.

    Where the columns come from several operands of a Concat, each gets a loop of its own.
    The block is gone through `copies` times, and `write` is told which time it is.
    """

    def function_of(spans: Sequence[range | None]) -> Function:
        with builder.function(name) as function, contextlib.ExitStack() as outer:
            copy = ZERO
            if copies != ONE:
                outer.enter_context(builder.guard(copies))
                copy = outer.enter_context(builder.loop(ZERO, copies, copies))
            batch = Index.of(builder.of_block("batch"))
            for span in spans:
                with builder.rows(rows) as row, builder.columns(columns, span) as column:
                    write(Position(batch, row, column), copy)
        return function

    if not (count := columns.constant):
        return function_of([None])
    builder.cuts.clear()
    whole = function_of([range(count)])
    if not 0 < len(builder.cuts) < _MAX_SPANS:
        return whole
    return function_of(
        [range(*ends) for ends in itertools.pairwise([0, *sorted(builder.cuts), count])]
    )


def _is_flag(stride: Operand) -> bool:
    """Whether a stride is that of a broadcast which is decided at run time: 0 or 1."""
    assert isinstance(stride, Index)
    return stride == product(map(Index.of, {v for v in stride.variables if v.type == Type.FLAG}))


def _instructions(function: Function) -> list[Instruction]:
    loops.prune(function.body)
    return [each for each in loops.statements(function.body) if isinstance(each, Instruction)]


def _divides_lanes(instruction: Instruction) -> bool:
    result = instruction.result
    return instruction.operation == "divide_index" and result is not None and result.is_varying


def _cycles(function: Function) -> int:
    names = (each.operation for each in _instructions(function))
    return (
        sum(_CYCLES.get(n) or _CYCLES_BY_PREFIX.get(n.partition("_")[0], 1) for n in names) // 2 + 1
    )


def _widest(
    elements: Elements, shape: Indices, write: Callable[[Index], Function]
) -> tuple[Index, Function]:
    """Choose how many of the last elements of `shape` the lanes run along.

    Short rows waste lanes, so the most are best, as long as every load stays a simple one.
    """
    builder = elements.builder
    widths = list(dict.fromkeys(product(shape[axis:]) for axis in range(len(shape) + 1)))
    widths = [width for width in widths if width != ONE] or [ONE]
    tried: list[tuple[int, int, Index, Function]] = []
    for width in widths:
        builder.divisors_of_lanes.clear()
        function = write(width)
        tried.append((slow_loads(function)[0], len(tried), width, function))
        if not tried[-1][0]:
            break
        if width == widths[-1] and width.constant and len(tried) <= len(shape) + 1:
            # A Reshape has joined axes that lie apart in its input.
            parts = (d for d in builder.divisors_of_lanes if 4 <= d < width.constant)
            widths += [Index.of(d) for d in parts if width.constant % d == 0][:1]
    _, _, width, function = min(tried)
    return width, function


def _write_map(elements: Elements, value: ir.Value) -> None:
    builder, tensors = elements.builder, elements.tensors
    shape, output = tensors.as_stored(value, tensors.shape(value)), tensors.output(value)

    def write(width: Index) -> Function:
        def store(at: Position, _: Index) -> None:
            offset = at.row * width + at.column
            index = tensors.as_declared(value, builder.unflatten(offset, shape))
            vectors.store(output, offset, elements.at(value, index))

        rows, _ = product(shape).split(width)
        return over_columns(builder, f"nest_{len(tensors.outputs)}", rows, width, store)

    width, nest = _widest(elements, shape, write)
    rows, cost = product(shape).split(width)[0], Index.of(_cycles(nest))
    builder.run(
        "Nest", nest=nest, rows=rows, columns=width, cost=cost, is_strided=any(slow_loads(nest))
    )


def _write_reduction(elements: Elements, node: ir.Node) -> None:
    """The lanes run along the last axes. If those are kept, each lane has a total of its own."""
    builder, tensors, reduction = elements.builder, elements.tensors, REDUCTIONS[node.op_type]
    source, listed = tensors.shape(node.inputs[0]), fixed(node, tensors, "axes")
    if node.op_type in GLOBAL_POOLS:
        listed = list(range(2, max(len(source), 3)))
    if not listed and fixed(node, tensors, "noop_with_empty_axes"):
        raise DeclinedError("it reduces no axis")
    reduced = {axis_of(axis, len(source)) for axis in listed or range(len(source))}
    keeps = node.op_type in GLOBAL_POOLS or fixed(node, tensors, "keepdims")
    shape = [ONE if n in reduced else s for n, s in enumerate(source) if keeps or n not in reduced]
    tensors.set_shape(node.outputs[0], shape, misfit(node))
    output = tensors.output(node.outputs[0])

    # From here on, axes are in the order in which the operands are stored.
    order = list(range(len(source)))
    if tensors.reads_channels_last(len(source)):
        order = list(channels_last(order))
    places_in_result = [axis for axis in order if axis not in reduced]
    declared, source = source, tuple(source[axis] for axis in order)
    reduced = {order.index(axis) for axis in reduced}

    def offset_of(kept: Index) -> Index:
        places = dict(zip(places_in_result, builder.unflatten(kept, kept_sizes), strict=True))
        index = [places.get(n, ZERO) for n in range(len(declared)) if keeps or n in places]
        result = node.outputs[0]
        return flatten(
            *(tensors.as_stored(result, each) for each in (tuple(index), tensors.shape(result)))
        )

    axes = [axis for axis, size in enumerate(source) if size != ONE]
    lanes_reduce = not axes or axes[-1] in reduced
    unlike = [axis for axis in axes if (axis in reduced) != lanes_reduce]
    last_sizes = source[unlike[-1] + 1 if unlike else 0 :]
    kept_sizes, reduced_sizes = (
        tuple(size for axis, size in enumerate(source) if (axis in reduced) == is_reduced)
        for is_reduced in (False, True)
    )
    count = product(reduced_sizes)
    type = Type.F32 if reduction.combine in ("maximum", "minimum") else Type.F64
    start = Vector.literal(builder, reduction.start, type)

    def accumulate(total: Variable, kept: Index, term: Index) -> None:
        places = (
            iter(builder.unflatten(kept, kept_sizes)),
            iter(builder.unflatten(term, reduced_sizes)),
        )
        stored = [next(places[axis in reduced]) for axis in range(len(source))]
        index = tuple(stored[order.index(axis)] for axis in range(len(source)))
        x = reduction.before(elements.at(node.inputs[0], index))
        if lanes_reduce:
            is_active = Vector(builder, builder.let("is_among", Type.BOOL, builder.active))
            x = is_active.choose(x, reduction.start)
        builder.update(total, reduction.combine, total, x.to(type).operand)

    def finish(total: Vector) -> Vector:
        if (
            GLOBAL_POOLS.get(node.op_type, node.op_type) == "ReduceMean"
        ):  # ONNX Runtime's mean of nothing is 0.
            total /= Vector(
                builder, builder.let("splat", type, builder.index("if_equal", count, 0, 1, count))
            )
        return reduction.after(total.to(Type.F32))

    def across_lanes(width: Index) -> Function:
        steps = count.split(width)[0]
        with builder.function("nest") as function, builder.rows(product(kept_sizes)) as row:
            total = builder.declare("copy", type, start.operand)
            with (
                builder.guard(count),
                builder.loop(ZERO, steps, steps) as step,
                builder.loop(ZERO, width, width, lanes=True) as lane,
            ):
                accumulate(total, row, step * width + lane)
            result = finish(Vector(builder, total).apply(reduction.total))
            vectors.store(output, offset_of(row), result, FIRST_LANE)
        return function

    def in_each_lane(width: Index) -> Function:
        rows = product(kept_sizes).split(width)[0]
        with builder.function("nest") as function, builder.block(rows, width) as at:
            total, offset = builder.declare("copy", type, start.operand), at.row * width + at.column
            with builder.guard(count), builder.loop(ZERO, count, count) as step:
                accumulate(total, offset, step)
            place, result = offset_of(offset), finish(Vector(builder, total))
            if builder.stride(place) != ONE and width != ONE:
                raise DeclinedError("its result has another layout than its operand")
            vectors.store(output, place, result)
        return function

    width, nest = _widest(elements, last_sizes, across_lanes if lanes_reduce else in_each_lane)
    columns = ONE if lanes_reduce else width
    steps = builder.index("divide_index", count, 8) if lanes_reduce else count
    rows, cost = product(kept_sizes).split(columns)[0], builder.index("smaller", steps, 2**20) + 1
    builder.run("Nest", nest=nest, rows=rows, columns=columns, cost=cost * _cycles(nest))
