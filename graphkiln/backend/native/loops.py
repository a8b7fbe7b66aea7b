"""The loop IR: what lies between a group of operators and its C.

A kernel has an entry, which reads the inputs' shapes, computes the other sizes and calls the
library, and block functions, which the library calls back (see `c/library.h`). Both are lists of
statements in which each variable is set once, except for accumulators.

The innermost loop of a block function goes a vector at a time, so every tensor element is a vector.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from graphkiln.backend.native.index import Index, Variable


@dataclass(frozen=True)
class Literal:
    """A number in each lane of a vector. It is kept as text, so that 0.0 and -0.0 differ."""

    text: str
    type: str


Operand = Variable | Index | Literal


@dataclass(frozen=True)
class Instruction:
    """`result = operation(operands)`. `printer.py` and the vector layer define the operations."""

    operation: str
    operands: tuple[Operand, ...]
    result: Variable | None = None
    is_update: bool = False
    """Whether it sets an accumulator that was declared before."""


@dataclass(frozen=True)
class Check:
    """End the call with `error` unless `condition` is other than 0."""

    condition: Operand
    error: str


@dataclass(frozen=True)
class Loop:
    """Count from `start` up to `stop`. With `active`, go a vector at a time."""

    variable: Variable
    start: Index
    stop: Index
    body: list[Statement]
    active: Variable | None = None
    """The lanes that are below `stop`."""


@dataclass(frozen=True)
class Guard:
    """Run `body` only if `condition` is other than 0."""

    condition: Operand
    body: list[Statement]


@dataclass(frozen=True, eq=False)
class Function:
    """A block function."""

    name: str
    body: list[Statement] = field(default_factory=list)


Argument = Operand | Function | bool | float


@dataclass(frozen=True)
class Run:
    """Call the library's kernel that takes the struct `kernel`."""

    kernel: str
    arguments: Mapping[str, Argument]


Statement = Instruction | Check | Loop | Guard | Run


def statements(body: list[Statement]) -> Iterator[Statement]:
    """Every statement in `body`, at any depth, but not those of functions."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop | Guard):
            yield from statements(statement.body)


def functions(entry: list[Statement]) -> list[Function]:
    """The block functions that an entry hands to the library."""
    runs = (each for each in statements(entry) if isinstance(each, Run))
    return [a for run in runs for a in run.arguments.values() if isinstance(a, Function)]


def variables_of(operand: Argument) -> set[Variable]:
    """The variables that `operand` uses, and does not itself define."""
    if isinstance(operand, Function):
        return prune(operand.body)
    if isinstance(operand, Index):
        return operand.variables
    return {operand} if isinstance(operand, Variable) else set()


def prune(body: list[Statement]) -> set[Variable]:
    """Drop the instructions whose results are unused, and return what `body` needs from outside."""
    needed: set[Variable] = set()
    kept = []
    for statement in reversed(body):
        operands: tuple[Argument, ...]
        match statement:
            case Instruction(_, operands, result, False) if result is not None:
                if result not in needed:
                    continue
                needed.remove(result)
            case Instruction(_, operands, _, _):
                pass
            case Check(condition):
                operands = (condition,)
            case Guard(condition, inner):
                needed |= prune(inner)
                operands = (condition,)
            case Loop(variable, start, stop, inner, active):
                needed |= prune(inner) - {variable, active}
                operands = start, stop
            case Run(_, arguments):
                operands = tuple(arguments.values())
        needed.update(*map(variables_of, operands))
        kept.append(statement)
    body[:] = reversed(kept)
    return needed
