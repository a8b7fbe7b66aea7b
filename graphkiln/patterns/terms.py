"""Write patterns as Python expressions. A term that is used twice is the same tensor both times."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphkiln.errors import invalid_options
from graphkiln.pattern_format.check import PatternFault, parse
from graphkiln.pattern_format.data import Pattern

Sizes = Sequence[int | str | None]
Types = str | Sequence[str]


@dataclass(frozen=True, eq=False)
class Term:
    """A part of a pattern. `+`, `-`, `*`, `/` and `@` make Add, Sub, Mul, Div and MatMul."""

    _stem: str
    _fields: dict[str, Any] = field(default_factory=dict)

    def where(self, *, dtype: Types | None = None, shape: Sizes | None = None) -> Term:
        """This term, if its result has one of these element types, and this shape."""
        return Term("where", {"one_of": [self], "dtype": dtype, "shape": shape})

    def output(self, index: int) -> Term:
        """A further output of an operator that has several."""
        return Term("output", {"one_of": [(self, index)]})

    def __add__(self, other: Operand) -> Term:
        return op("Add", self, other)

    def __radd__(self, other: Operand) -> Term:
        return op("Add", other, self)

    def __sub__(self, other: Operand) -> Term:
        return op("Sub", self, other)

    def __rsub__(self, other: Operand) -> Term:
        return op("Sub", other, self)

    def __mul__(self, other: Operand) -> Term:
        return op("Mul", self, other)

    def __rmul__(self, other: Operand) -> Term:
        return op("Mul", other, self)

    def __truediv__(self, other: Operand) -> Term:
        return op("Div", self, other)

    def __rtruediv__(self, other: Operand) -> Term:
        return op("Div", other, self)

    def __matmul__(self, other: Operand) -> Term:
        return op("MatMul", self, other)


Operand = Term | float | None


def wildcard(*, dtype: Types | None = None, shape: Sizes | None = None) -> Term:
    """Any tensor."""
    return Term("wildcard", {"dtype": dtype, "shape": shape})


def constant(
    value: float | Sequence[float] | None = None,
    *,
    dtype: Types | None = None,
    shape: Sizes | None = None,
) -> Term:
    """A constant; given a `value`, one with those elements, or with that number for all."""
    return Term("constant", {"constant": True, "value": value, "dtype": dtype, "shape": shape})


class _Operators:
    def __call__(
        self,
        op_type: str | Sequence[str],
        /,
        *inputs: Operand,
        domain: str = "",
        commutative: bool | None = None,
        **attributes: Any,
    ) -> Term:
        fields = {"op": op_type, "domain": domain, "commutative": commutative}
        stem = op_type.lower() if isinstance(op_type, str) and op_type.isalnum() else "op"
        return Term(stem, fields | {"inputs": inputs, "attributes": attributes})

    def __getattr__(self, op_type: str) -> Callable[..., Term]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return lambda *inputs, **keywords: self(op_type, *inputs, **keywords)


op = _Operators()
"""An operator: `op.Conv(x, w, group=1)`, or `op(["Relu", "Tanh"], x)` for any of several."""


def one_of(*choices: Term) -> Term:
    """The first of `choices` that leads to a match."""
    return Term("one_of", {"one_of": choices})


def optional(term: Term) -> Term:
    """An operator whose first input may stand in for it, or another input that may be left out."""
    if not isinstance(term, Term) or "op" not in term._fields:
        return Term("optional", {"one_of": [term], "optional": True})
    return Term(term._stem, term._fields | {"optional": True})


def pattern(name: str, result: Term) -> Pattern:
    """Name the pattern that ends in `result`, raising `invalid_options` if it is malformed."""
    if not isinstance(result, Term):
        raise invalid_options(f"pattern {name!r}: expected a term, not {type(result).__name__}")
    terms, names, nodes = [result], {result: f"{result._stem}_0"}, {}

    def spell(operand: object) -> object:
        if isinstance(operand, tuple) and len(operand) == 2:
            return f"{spell(operand[0])}:{operand[1]}"
        if not isinstance(operand, Term):
            return operand
        if operand not in names:
            names[operand] = f"{operand._stem}_{len(terms)}"
            terms.append(operand)
        return names[operand]

    for term in terms:
        lists = {key: term._fields[key] for key in ("inputs", "one_of") if key in term._fields}
        nodes[names[term]] = term._fields | {key: [*map(spell, lists[key])] for key in lists}
    try:
        return parse({"name": name, "nodes": nodes})[0]
    except PatternFault as fault:
        message = f"pattern {name!r}: {str(fault).removeprefix('patterns[0].')}"
        raise invalid_options(message) from None
