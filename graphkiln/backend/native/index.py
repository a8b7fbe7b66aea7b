"""Sizes and indices of a kernel, as polynomials over its variables.

They are kept in one normal form, so terms that undo each other cancel: the offset of an element
that is reached through a Reshape comes out as the flat index that it started from.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


class Type(enum.StrEnum):
    """The types of the loop IR, as C spells them."""

    INDEX = "int64_t"
    FLAG = "bool"
    LANES = "lanes"
    BOOL = "boolv"
    U8 = "u8v"
    I8 = "i8v"
    I32 = "i32v"
    I64 = "i64v"
    F32 = "f32v"
    F64 = "f64v"


@dataclass(frozen=True, order=True)
class Variable:
    """An index, a vector, a set of lanes or a pointer."""

    number: int
    type: str = field(compare=False)
    is_varying: bool = field(default=False, compare=False)
    """Whether it can differ from lane to lane."""


Monomial = tuple[Variable, ...]


class Index:
    """An integer polynomial."""

    __slots__ = ("terms",)

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = tuple(sorted((m, c) for m, c in terms.items() if c))

    @staticmethod
    def of(value: Index | Variable | int) -> Index:
        """`value` as a polynomial."""
        if isinstance(value, Index):
            return value
        return Index({(value,): 1} if isinstance(value, Variable) else {(): value})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index | int) and self.terms == Index.of(other).terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __add__(self, other: Index | int) -> Index:
        terms = Counter(dict(self.terms))
        terms.update(dict(Index.of(other).terms))
        return Index(terms)

    def __mul__(self, other: Index | int) -> Index:
        terms: Counter[Monomial] = Counter()
        for left, a in self.terms:
            for right, b in Index.of(other).terms:
                terms[tuple(sorted(left + right))] += a * b
        return Index(terms)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    @property
    def constant(self) -> int | None:
        """Its value, if it has no variables."""
        return None if self.variables else sum(c for _, c in self.terms)

    @property
    def variables(self) -> set[Variable]:
        """Those that occur in it."""
        return {variable for monomial, _ in self.terms for variable in monomial}

    @property
    def is_varying(self) -> bool:
        """Whether it can differ from lane to lane."""
        return any(variable.is_varying for variable in self.variables)

    @property
    def is_natural(self) -> bool:
        """Whether it cannot be negative while no variable is."""
        return all(coefficient > 0 for _, coefficient in self.terms)

    def split(self, divisor: Index) -> tuple[Index, Index]:
        """`q` and `r` with `self = q * divisor + r`, where `r` has the terms that do not divide."""
        if len(divisor.terms) != 1:
            return ZERO, self
        ((factors, scale),) = divisor.terms
        quotient, rest = {}, {}
        for monomial, coefficient in self.terms:
            if coefficient % scale == 0 and Counter(monomial) >= Counter(factors):
                left = Counter(monomial) - Counter(factors)
                quotient[tuple(sorted(left.elements()))] = coefficient // scale
            else:
                rest[monomial] = coefficient
        return Index(quotient), Index(rest)

    def substitute(self, values: Mapping[Variable, Index]) -> Index:
        """This polynomial with `values` in place of their variables."""
        total = ZERO
        for monomial, coefficient in self.terms:
            total += product(values.get(each, Index.of(each)) for each in monomial) * coefficient
        return total


ZERO, ONE = Index.of(0), Index.of(1)

Indices = tuple[Index, ...]
"""A shape, or the place of an element in one."""


def product(factors: Iterable[Index]) -> Index:
    """The number of elements in a shape."""
    total = ONE
    for factor in factors:
        total *= factor
    return total


def flatten(index: Indices, shape: Indices) -> Index:
    """An element's offset in a dense tensor of `shape`."""
    offset = ZERO
    for place, size in zip(index, shape, strict=True):
        offset = offset * size + place
    return offset
