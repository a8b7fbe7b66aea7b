"""Sizes that are only known at run time, as polynomials over opaque atoms.

Polynomials are kept in one normal form, so `==` proves that two sizes are equal on every run. `!=`
proves nothing. Whatever is not a sum or a product (a quotient, a minimum) is an atom, and the
same operation on the same operands gives the same atom.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

_MAX_TERMS = 16
_MAX_DEGREE = 12
_MAX_BROADCAST = 32
# How the keys begin of the atoms that are no larger than the length of some axis.
_LENGTHS = {
    (kind,) for kind in ("axis", "broadcast", "part", "scaled", "slice", "truth", "windows")
}


class Atom:
    """An integer that is not analysed further. Equal keys give the same object."""

    __slots__ = ("__weakref__", "is_size", "key")

    def __init__(self, key: tuple[Hashable, ...], is_size: bool) -> None:
        self.key = key
        self.is_size = is_size  # Known not to be negative.


Monomial = frozenset[tuple[Atom, int]]
_ONE: Monomial = frozenset()
_atoms: weakref.WeakValueDictionary[Hashable, Atom] = weakref.WeakValueDictionary()


class Symbolic:
    """A polynomial that is not a constant."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.terms == other.terms

    def __repr__(self) -> str:
        return f"<size {self._hash & 0xFFFF:04x}>"

    def __add__(self, other: Dim) -> Dim:
        terms = Counter(self.terms)
        terms.update(_terms(other))
        return _polynomial(terms)

    def __mul__(self, other: Dim) -> Dim:
        terms: Counter[Monomial] = Counter()
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                terms[frozenset((Counter(dict(left)) + Counter(dict(right))).items())] += a * b
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other


Dim = int | Symbolic


def atom(*key: Hashable, is_size: bool = True) -> Symbolic:
    """The unknown integer that `key` stands for."""
    found = _atoms.get((key, is_size))
    if found is None:
        found = _atoms[key, is_size] = Atom(key, is_size)
    return Symbolic({frozenset({(found, 1)}): 1})


def key_of(dim: Dim) -> tuple[Hashable, ...]:
    """The key of `dim` if it is a single atom, else an empty tuple."""
    if isinstance(dim, Symbolic) and len(dim.terms) == 1:
        ((monomial, coefficient),) = dim.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            ((single, power),) = monomial
            return single.key if power == 1 else ()
    return ()


def at_least(dim: Dim, bound: int) -> bool:
    """Whether `dim >= bound` is certain."""
    if isinstance(dim, int):
        return dim >= bound
    return dim.terms.get(_ONE, 0) >= bound and all(
        coefficient > 0 and all(factor.is_size for factor, _ in monomial)
        for monomial, coefficient in dim.terms.items()
        if monomial
    )


def fits_32_bits(dim: Dim) -> bool:
    """Whether `dim` survives a cast to int32, given that every single size does."""
    if isinstance(dim, int):
        return -(2**31) <= dim < 2**31
    match key_of(dim):
        case ("min", frozenset() as members):
            return at_least(dim, 0) and any(map(_is_length, members))
    return _is_length(dim)


def _is_length(dim: Dim) -> bool:
    return fits_32_bits(dim) if isinstance(dim, int) else key_of(dim)[:1] in _LENGTHS


def is_moderate(dim: Dim) -> bool:
    """Whether `dim` comes from sizes and small numbers alone, so that it is far from overflow."""
    return isinstance(dim, int) or all(
        abs(coefficient) < 2**31 and all(factor.is_size for factor, _ in monomial)
        for monomial, coefficient in dim.terms.items()
    )


def product(dims: Iterable[Dim]) -> Dim:
    """The number of elements in a shape."""
    return math.prod(dims)


def quotient(dividend: Dim, divisor: Dim) -> Dim:
    """Integer division towards zero, on a run where the divisor is not zero."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return abs(dividend) // abs(divisor) * int(math.copysign(1, dividend * divisor))
    if dividend == divisor:
        return 1
    if len(_terms(divisor)) == 1 and divisor != 0:
        ((factors, scale),) = _terms(divisor).items()
        needed = Counter(dict(factors))
        terms = [(Counter(dict(m)), c) for m, c in _terms(dividend).items()]
        if all(c % scale == 0 and powers >= needed for powers, c in terms):
            return _polynomial({frozenset((p - needed).items()): c // scale for p, c in terms})
    is_size = at_least(dividend, 0) and at_least(divisor, 0)
    return atom("quotient", dividend, divisor, is_size=is_size)


def minimum(a: Dim, b: Dim) -> Dim:
    """The smaller of two integers."""
    if at_least(b - a, 0):
        return a
    if at_least(a - b, 0):
        return b
    return atom("min", frozenset((a, b)), is_size=at_least(a, 0) and at_least(b, 0))


def maximum(a: Dim, b: Dim) -> Dim:
    """The larger of two integers."""
    if at_least(a - b, 0):
        return a
    if at_least(b - a, 0):
        return b
    return atom("max", frozenset((a, b)), is_size=at_least(a, 0) or at_least(b, 0))


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two sizes broadcast to. Either of two unknown sizes may be the 1."""
    if a == b or b == 1:
        return a
    if a == 1 or isinstance(b, int):
        return b
    if isinstance(a, int):
        return a
    members = broadcast_members(a) | broadcast_members(b)
    return atom("broadcast", members if len(members) <= _MAX_BROADCAST else frozenset((a, b)))


def broadcast_members(dim: Dim) -> frozenset[Dim]:
    """The sizes that were broadcast together to give `dim`, which may be `dim` alone."""
    match key_of(dim):
        case ("broadcast", frozenset() as members):
            return members
    return frozenset((dim,))


def is_zero_only_with(dim: Dim, shape: Iterable[Dim]) -> bool:
    """Whether `dim` can be zero only when a tensor of `shape` is empty."""
    emptying = {part for size in shape for part in _zero_causes(size)}
    return dim != 0 and _zero_causes(dim) <= emptying


def are_unrelated(a: Dim, b: Dim) -> bool:
    """Whether no one size is known to make both zero."""
    return 0 not in (a, b) and _zero_causes(a).isdisjoint(_zero_causes(b))


def _zero_causes(dim: Dim) -> set[Dim]:
    """Sizes such that `dim` is zero exactly when one of them is."""
    if at_least(dim, 1):
        return set()
    if isinstance(dim, int) or len(dim.terms) > 1:
        return {dim}
    (monomial,) = dim.terms
    factors = (Symbolic({frozenset({(factor, 1)}): 1}) for factor, _ in monomial)
    return {member for factor in factors for member in broadcast_members(factor)}


def _terms(dim: Dim) -> Mapping[Monomial, int]:
    return {_ONE: dim} if isinstance(dim, int) else dim.terms


def _polynomial(terms: Mapping[Monomial, int]) -> Dim:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if not any(kept):
        return kept.get(_ONE, 0)
    result = Symbolic(kept)
    if len(kept) > _MAX_TERMS or any(sum(power for _, power in m) > _MAX_DEGREE for m in kept):
        return atom("polynomial", result, is_size=at_least(result, 0))
    return result
