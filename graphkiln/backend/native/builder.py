"""Write loop IR. Each instruction is made once, in the outermost scope that has its operands."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from graphkiln.backend.native.index import ONE, ZERO, Index, Indices, Type, Variable
from graphkiln.backend.native.loops import (
    Argument,
    Check,
    Function,
    Guard,
    Instruction,
    Literal,
    Loop,
    Operand,
    Run,
    Statement,
    variables_of,
)

# A diamond of views doubles the instructions, so a few of them could make millions.
_MAX_VARIABLES = 4000

PANEL = 16
"""As in `c/library.h`."""
FIRST_LANE = Literal("1", Type.LANES)
_ALL_LANES = Literal("ALL_LANES", Type.LANES)


class DeclinedError(Exception):
    """Why some nodes cannot become a kernel, as a clause for the report."""


@dataclass(eq=False)
class Scope:
    """The body of the entry, a function, a loop or a guard."""

    parent: Scope | None
    body: list[Statement] = field(default_factory=list)
    active: Operand = _ALL_LANES
    is_barrier: bool = False
    """Whether loads and checks must stay inside, because they may fail outside."""
    made: dict[Hashable, Variable | None] = field(default_factory=dict)

    def outwards(self) -> Iterator[Scope]:
        """This scope and those round it."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


class Position(NamedTuple):
    """Where a block function is, within its loops."""

    batch: Index
    row: Index
    column: Index


class Builder:
    """Builds one kernel."""

    def __init__(self) -> None:
        self.entry = self.scope = Scope(None, is_barrier=True)
        self.divisors_of_lanes: list[int] = []
        """Constants by which an index that varies among the lanes had to be divided."""
        self._homes: dict[Variable, Scope] = {}
        self._limits: dict[Variable, Index] = {}
        """For indices that are never negative: a size that they stay below."""
        self._lane: Variable | None = None
        self.cuts: set[int] = set()
        """The columns at which the lanes went from one operand of a Concat to the next."""
        self._spans: dict[Variable, range] = {}
        """For a lane: constant columns that it stays within."""

    @property
    def active(self) -> Operand:
        """The lanes that take part here."""
        return self.scope.active

    def let(
        self, operation: str, type: str, *operands: Operand, can_fail: bool = False
    ) -> Variable:
        """The result of an operation with no effects. One that `can_fail` stays in its guard."""
        key = operation, type, operands
        if (found := self._find(key)) is None:
            home = self._home(operands, can_fail or type not in (Type.INDEX, Type.FLAG), can_fail)
            is_varying = any(v.is_varying for each in operands for v in variables_of(each))
            found = home.made[key] = self._variable(type, home, is_varying)
            home.body.append(Instruction(operation, operands, found))
        return found

    def index(self, operation: str, *operands: Operand | int) -> Index:
        """The result of an operation on indices that are the same in all lanes."""
        given = (Index.of(each) if isinstance(each, int) else each for each in operands)
        return Index.of(self.let(operation, Type.INDEX, *given))

    def do(self, operation: str, *operands: Operand) -> None:
        """An operation with an effect, such as a store."""
        self.scope.body.append(Instruction(operation, operands))

    def declare(self, operation: str, type: str, *operands: Operand) -> Variable:
        """A variable of the current scope that is not shared with its like: an accumulator."""
        variable = self._variable(type, self.scope, is_varying=self.scope is not self.entry)
        self.scope.body.append(Instruction(operation, operands, variable))
        return variable

    def update(self, accumulator: Variable, operation: str, *operands: Operand) -> None:
        """Set an accumulator. Nothing else may use it until its last update."""
        self.scope.body.append(Instruction(operation, operands, accumulator, is_update=True))

    def check(self, condition: Operand, error: str) -> None:
        """End the call with `error` unless `condition` holds."""
        if not any(condition in scope.made for scope in self.scope.outwards()):
            home = self._home((condition,), True, True)
            home.made[condition] = None
            home.body.append(Check(condition, error))

    def check_equal(self, a: Index, b: Index, error: str) -> None:
        """End the call with `error` unless two sizes are equal."""
        if a != b:
            self.check(self.index("is_equal", a, b), error)

    def run(self, kernel: str, **arguments: Argument | None) -> None:
        """Call the library."""
        self.entry.body.append(Run(kernel, {k: v for k, v in arguments.items() if v is not None}))

    @contextlib.contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        """Write into `scope` for a while."""
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer

    @contextlib.contextmanager
    def function(self, name: str) -> Iterator[Function]:
        """Write a block function."""
        function = Function(name)
        with self.within(Scope(self.entry, function.body, is_barrier=True)):
            yield function

    def of_block(self, member: str, type: str = Type.INDEX) -> Variable:
        """A member of the block that the function is called for."""
        with self.within(next(s for s in self.scope.outwards() if s.parent is self.entry)):
            return self.let("block", type, Literal(member, type), can_fail=True)

    @contextlib.contextmanager
    def loop(
        self, start: Index, stop: Index, limit: Index, *, lanes: bool = False
    ) -> Iterator[Index]:
        """A loop whose `stop` is at most `limit`. It must have at least one iteration."""
        outer = self.scope
        scope = Scope(outer, active=outer.active)
        variable, active = self._variable(Type.INDEX, scope, lanes), None
        self._limits[variable] = limit
        if lanes:
            self._lane = variable
            scope.active = active = self._variable(Type.LANES, scope, True)
        with self.within(scope):
            yield Index.of(variable)
        outer.body.append(Loop(variable, start, stop, scope.body, active))

    def rows(self, count: Index) -> contextlib.AbstractContextManager[Index]:
        """The loop over the block's rows, of `count` in all."""
        start, stop = (Index.of(self.of_block(member)) for member in ("row", "row_end"))
        return self.loop(start, stop, count)

    @contextlib.contextmanager
    def columns(self, count: Index, span: range | None = None) -> Iterator[Index]:
        """The loop over the block's columns, of `count` in all.

        With a `span`, it is over those in it, and each block must start at a whole panel.
        """
        start, stop = (Index.of(self.of_block(member)) for member in ("column", "column_end"))
        if span is not None and len(span) != count:
            start, stop = (
                self.index("larger", start, span.start),
                self.index("smaller", stop, span.stop),
            )
        with self.loop(start, stop, count, lanes=True) as column:
            if span is not None and self._lane is not None:
                self._spans[self._lane] = span
                unit = Index.of(math.gcd(span.start, span.stop, PANEL))
                self.scope.active = self.let("lanes_in_units", Type.LANES, self.active, unit)
            yield column

    def lies_between(self, index: Index, start: Index, stop: Index) -> bool | None:
        """Whether `start <= index < stop` in all lanes or in none, if the loop's bounds say."""
        if self._lane not in self._spans or self._lane is None:
            return None
        span, shift = self._spans[self._lane], index - Index.of(self._lane)
        first, last = (start - shift).constant, (stop - shift).constant
        if first is None or last is None:
            return None
        self.cuts.update(cut for cut in (first, last) if cut in span[1:])
        if first <= span.start and span.stop <= last:
            return True
        return False if last <= span.start or span.stop <= first else None

    @contextlib.contextmanager
    def block(self, rows: Index, columns: Index) -> Iterator[Position]:
        """The loops over a block of a matrix of that size."""
        batch = Index.of(self.of_block("batch"))
        with self.rows(rows) as row, self.columns(columns) as column:
            yield Position(batch, row, column)

    def in_tile(self, at: Position) -> tuple[Variable, Index]:
        """The block's tile, and the offset of `at` in it."""
        row, column, stride = (
            Index.of(self.of_block(member)) for member in ("row", "column", "tile_stride")
        )
        return self.of_block("tile", "float *"), (at.row - row) * stride + at.column - column

    @contextlib.contextmanager
    def guard(self, condition: Variable | Index) -> Iterator[None]:
        """What runs only if `condition` is not 0. If that is some lanes, only they take part."""
        outer = self.scope
        active = condition if isinstance(condition, Variable) else outer.active
        scope = Scope(outer, active=active, is_barrier=True)
        with self.within(scope):
            yield
        outer.body.append(Guard(condition, scope.body))

    def stride(self, index: Index) -> Index | None:
        """By how much `index` grows from lane to lane, if that is always the same."""
        if not index.is_varying or self._lane is None:
            return ZERO
        stride, rest = index.split(Index.of(self._lane))
        return None if stride.is_varying or rest.is_varying else stride

    def in_lanes(self, index: Index) -> Variable:
        """The vector of the values that `index` has in each lane."""
        if self._lane in index.variables:
            assert self._lane is not None
            lanes = self.let("consecutive", Type.I64, self._lane)
            index = index.substitute({self._lane: Index.of(lanes)})
        return self.let("splat", Type.I64, index)

    def lanes_between(self, index: Index, start: Index, stop: Index) -> Variable:
        """Those of the active lanes in which `start <= index < stop`."""

        def below(limit: Index) -> Variable:
            distance = limit - index
            if self.stride(index) == ZERO:
                return self.let("all_lanes_if_positive", Type.LANES, distance)
            if self.stride(index) == ONE:
                return self.let("lanes_below", Type.LANES, distance)
            return self.let("positive_lanes", Type.LANES, self.in_lanes(distance))

        return self.let("lanes_between", Type.LANES, self.active, below(start), below(stop))

    def divide(self, index: Index, size: Index) -> Index:
        """`index // size`, with no division at run time where the loops' limits decide it."""
        if index.constant is not None and size.constant:
            return Index.of(index.constant // size.constant)
        quotient, rest = index.split(size)
        if rest == ZERO or self._is_below(rest, size):
            return quotient
        if self._lane is not None and self.stride(rest) == ONE:
            # The lanes count within a row. If a whole number of rows make `size`, they share one.
            width = self._limits[self._lane]
            rows, within = rest.split(width)
            rows_in_size, spare = size.split(width)
            if within == Index.of(self._lane) and spare == ZERO:
                return quotient + self.divide(rows, rows_in_size)
        if not rest.is_varying:
            return quotient + self.index("divide_index", rest, size)
        self.divisors_of_lanes += filter(None, [size.constant])
        operands = self.in_lanes(rest), self.in_lanes(size)
        return quotient + Index.of(self.let("divide_index", Type.I64, *operands))

    def unflatten(self, offset: Index, shape: Indices) -> Indices:
        """The place in `shape` of the element at `offset`."""
        places = []
        for axis in range(len(shape) - 1, -1, -1):
            is_first = all(size == ONE for size in shape[:axis])
            outer = ZERO if is_first else self.divide(offset, shape[axis])
            places.append(ZERO if shape[axis] == ONE else offset - outer * shape[axis])
            offset = outer
        return tuple(reversed(places))

    def _is_below(self, index: Index, size: Index) -> bool:
        inner = [each for each in index.variables if self._homes[each] is not self.entry]
        if not index.is_natural or any(each not in self._limits for each in inner):
            return False
        # An index of the entry, such as where a Slice starts, could be anything.
        if not index.variables <= {*inner, *size.variables}:
            return False
        greatest = index.substitute({each: self._limits[each] - 1 for each in inner})
        return (size - 1 - greatest).is_natural

    def _find(self, key: Hashable) -> Variable | None:
        return next((s.made[key] for s in self.scope.outwards() if key in s.made), None)

    def _home(self, operands: tuple[Operand, ...], in_function: bool, in_barrier: bool) -> Scope:
        homes = {self._homes[v] for operand in operands for v in variables_of(operand)}
        return next(
            scope
            for scope in self.scope.outwards()
            if scope in homes
            or scope is self.entry
            or (in_barrier and scope.is_barrier)
            or (in_function and scope.parent is self.entry)
        )

    def _variable(self, type: str, home: Scope, is_varying: bool) -> Variable:
        if len(self._homes) > _MAX_VARIABLES:
            raise DeclinedError("its loop nest would be too long")
        variable = Variable(len(self._homes), type, is_varying)
        self._homes[variable] = home
        return variable
