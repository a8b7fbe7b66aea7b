"""Block functions over images, whose rows are pixels and whose columns are channels."""

import math
from collections.abc import Callable

import onnx_ir as ir

from graphkiln.backend.native import loops, vectors
from graphkiln.backend.native.builder import Position
from graphkiln.backend.native.elements import Elements
from graphkiln.backend.native.filters import FEW_CHANNELS
from graphkiln.backend.native.index import Index, Indices, Type, Variable, flatten, product
from graphkiln.backend.native.layouts import channels_last
from graphkiln.backend.native.loops import Argument, Function
from graphkiln.backend.native.nests import over_columns, slow_loads
from graphkiln.backend.native.prefetching import prefetcher
from graphkiln.backend.native.vectors import Vector

Compute = Callable[[Indices], Vector]


class Pixels:
    """Writes those of one kernel."""

    def __init__(self, elements: Elements) -> None:
        self._elements, self._tensors, self._builder = elements, elements.tensors, elements.builder
        self._rows: set[Variable] = set()
        """The numbers of the image rows that blocks lie in."""

    def needs_rows(self, *functions: Argument | None) -> bool:
        """Whether one of them is right only for a block that lies within one row of the image."""
        for function in (each for each in functions if isinstance(each, Function)):
            loops.prune(function.body)
            made = (s.result for s in function.body if isinstance(s, loops.Instruction))
            if not self._rows.isdisjoint(made):
                return True
        return False

    def _index(self, at: Position, shape: Indices, first: str = "row") -> Indices:
        if len(shape) == 3:
            return at.batch, at.column, at.row
        if shape[3].constant == 1:
            return at.batch, at.column, at.row, Index.of(0)
        y = self._builder.index("divide_index", self._builder.of_block(first), shape[3])
        self._rows |= y.variables
        return at.batch, at.column, y, at.row - y * shape[3]

    def prologue(self, value: ir.Value) -> dict[str, Argument | None]:
        """The fields of an `Operand` that gives `value`."""
        builder, shape = self._builder, self._tensors.shape(value)
        channels, pixels = shape[1], product(shape[2:])

        def fetch(at: Position, _: Index) -> None:
            vectors.store(*builder.in_tile(at), self._elements.at(value, self._index(at, shape)))

        straight = over_columns(builder, "prologue", pixels, channels, fetch)
        with builder.function("prologue") as turned, builder.block(channels, pixels) as at:
            index = self._index(Position(at.batch, at.column, at.row), shape, "column")
            vectors.store(*builder.in_tile(at), self._elements.at(value, index))
        is_few = (channels.constant or math.inf) <= FEW_CHANNELS
        is_turned = slow_loads(turned) < slow_loads(straight) or (
            is_few and not slow_loads(turned)[0]
        )
        if is_turned:
            return {"prologue": turned, "is_transposed": True}
        return {"prologue": straight, "prefetch": prefetcher(straight)}

    def epilogue(
        self,
        own: ir.Value,
        result: ir.Value,
        finish: Callable[[Vector, Indices], Vector] | None = None,
    ) -> Function:
        """Computes `result` from a tile of `own`, and stores it.

        If another operand turns out to be larger at run time, each element of `own` is repeated.
        """
        builder, tensors = self._builder, self._tensors
        shape, whole, output = tensors.shape(own), tensors.shape(result), tensors.output(result)
        repeats = tuple(
            Index.of(1) if a == b else builder.index("if_equal", a, b, 1, b)
            for a, b in zip(shape, whole, strict=True)
        )

        def store(at: Position, copy: Index) -> None:
            index = tuple(
                map(Index.__add__, self._index(at, shape), builder.unflatten(copy, repeats))
            )
            offset = flatten(channels_last(index), channels_last(whole))
            vectors.store(output, offset, self._from_tile(own, result, at, index, finish))

        return over_columns(
            builder, "epilogue", product(shape[2:]), shape[1], store, product(repeats)
        )

    def in_tile(self, own: ir.Value, result: ir.Value) -> Function:
        """Turns a tile of `own` into one of `result`, which has the same shape."""
        shape = self._tensors.shape(own)

        def change(at: Position, _: Index) -> None:
            x = self._from_tile(own, result, at, self._index(at, shape), None)
            vectors.store(*self._builder.in_tile(at), x)

        return over_columns(self._builder, "between", product(shape[2:]), shape[1], change)

    def _from_tile(
        self,
        own: ir.Value,
        result: ir.Value,
        at: Position,
        index: Indices,
        finish: Callable[[Vector, Indices], Vector] | None,
    ) -> Vector:
        def load(place: Indices) -> Vector:
            x = vectors.load(self._builder, *self._builder.in_tile(at), Type.F32)
            return finish(x, place) if finish else x

        self._elements.given[own] = load
        return self._elements.at(result, index)
