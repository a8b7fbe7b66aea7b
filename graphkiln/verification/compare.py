"""Compare one output with the original's.

Two correct runs differ, by amounts that depend on the model. So an element passes if its error is
within a small relative tolerance plus an absolute one, and the absolute one grows with the noise
floor: how far the original itself moves when its weights are perturbed by a rounding error.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.ir.tensors import Array

NOISE_FACTOR = 4

# (relative, absolute for values of order one). Other types must be equal.
_TOLERANCES = {"float16": (1e-2, 1e-3), "float32": (1e-4, 1e-5), "float64": (1e-7, 1e-9)}


@dataclass(frozen=True)
class Tolerance:
    """Tolerances that the user set, in place of the defaults."""

    rtol: float | None = None
    atol: float | None = None


@dataclass(frozen=True)
class Distance:
    """How one tensor compares in one test."""

    fault: str | None = None
    error: float = 0
    scale: float = 0
    """The largest finite magnitude that was expected."""
    atol: float = 0
    rtol: float = 0
    noise: float = 0
    elements: int = 0
    doubt: str | None = None
    """Why a wrong result might not have shown."""


def compare(
    expected: Any, actual: Any, perturbed: Sequence[Any], given: Tolerance
) -> Iterator[Distance]:
    """Compare a tensor, or each tensor in a sequence, map or optional."""
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        want, got, *others = (_map_values(m, expected) for m in (expected, actual, *perturbed))
        yield _compare_tensors(want, got, others, given)
    elif isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            yield Distance(f"it has {len(actual)} items, not {len(expected)}", np.inf)
            return
        alike = [
            each for each in perturbed if isinstance(each, list) and len(each) == len(expected)
        ]
        for want, got, *others in zip(expected, actual, *alike, strict=True):
            yield from compare(want, got, others, given)
    elif isinstance(expected, np.ndarray | str | int) and type(actual) is type(expected):
        yield _compare_tensors(np.asarray(expected), np.asarray(actual), perturbed, given)
    elif expected is not None or actual is not None:
        yield Distance("it is another kind of value, or has other keys", np.inf)


def _map_values(mapping: dict[Any, Any], order: dict[Any, Any]) -> Array:
    array = np.array([mapping.get(key, order[key]) for key in order])
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def _compare_tensors(
    want: Array, got: Array, perturbed: Sequence[Any], given: Tolerance
) -> Distance:
    if want.dtype != got.dtype:
        return Distance(f"its type is {got.dtype}, not {want.dtype}", np.inf)
    if want.shape != got.shape:
        return Distance(f"its shape is {list(got.shape)}, not {list(want.shape)}", np.inf)
    others = [np.asarray(each) for each in perturbed if np.shape(each) == want.shape]
    if want.dtype.name in _TOLERANCES:
        with np.errstate(all="ignore"):
            return _compare_floats(want, got, others, given)
    return _compare_exactly(want, got, others, given)


def _compare_exactly(want: Array, got: Array, others: list[Array], given: Tolerance) -> Distance:
    """Rounding can flip an index or a quantised value, but only if it does in the original."""
    wrong = np.asarray(want != got)
    error = scale = noise = 0.0
    if want.dtype.kind in "iub" and want.size:
        exact = want.astype(np.float64)
        gap = np.abs(got - exact)
        error, scale = max(float(gap.max()), float(wrong.any())), float(np.abs(exact).max())
        noise = max((float(np.abs(each - exact).max()) for each in others), default=0)
        if given.atol or given.rtol:
            wrong &= gap > (given.atol or 0) + (given.rtol or 0) * np.abs(exact)
    flips = max((np.count_nonzero(want != each) for each in others), default=0)
    allowed = 0 if given.atol is not None else min(NOISE_FACTOR * flips, want.size // 20)
    fault = _describe(want, got, wrong) if np.count_nonzero(wrong) > allowed else None
    return Distance(fault, error, scale, given.atol or 0, given.rtol or 0, noise, want.size)


def _compare_floats(want: Array, got: Array, others: list[Array], given: Tolerance) -> Distance:
    rtol, unit_atol = _TOLERANCES[want.dtype.name]
    rtol = rtol if given.rtol is None else given.rtol
    wide = np.result_type(want, np.float32)
    finite = np.isfinite(want)
    size = np.where(finite, np.abs(want), 0).astype(wide)
    scale = float(size.max(initial=0))
    # Small outputs get a tolerance in proportion. But kernels such as Sigmoid are only exact to
    # a rounding error of 1, however small their result is.
    rounding = 2 * float(np.finfo(want.dtype).eps)
    base = max(unit_atol * min(scale, 1), min(rounding, scale / 10) if scale else rounding)
    noise = uncovered = 0.0
    for other in others:
        moved = np.nan_to_num(np.abs(other.astype(wide) - want), posinf=0)
        noise = max(noise, float(moved.max(initial=0)))
        # Elements that the relative part covers are left out, so that huge ones set no floor.
        counts = NOISE_FACTOR * moved > rtol * size
        uncovered = max(uncovered, float(moved.max(initial=0, where=counts)))
    atol = max(base, NOISE_FACTOR * uncovered) if given.atol is None else given.atol
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    gap = np.where(
        same, 0, np.nan_to_num(np.abs(got.astype(wide) - want), nan=np.inf, posinf=np.inf)
    )
    excess = gap - rtol * size
    wrong = excess > atol
    fault = _describe(want, got, wrong, gap) if wrong.any() else None
    needs_noise = given.atol is None and bool((excess > base).any())
    if fault is None and needs_noise and not _is_like_noise(want, gap, others, finite):
        fault = _describe(want, got, excess > base, gap)
    doubt = "below the original's noise floor" if needs_noise and atol > scale else None
    doubt = "all NaN" if np.isnan(want).all() else doubt
    return Distance(fault, float(gap.max(initial=0)), scale, atol, rtol, noise, want.size, doubt)


def _is_like_noise(want: Array, gap: Array, others: list[Array], finite: Array) -> bool:
    """A few noisy elements must not excuse an error in all, so the means are compared too."""
    size = np.abs(want[finite].astype(np.float64))
    weight = 1 / np.maximum(size, np.median(size) or 1)
    moved = (np.nan_to_num(np.abs(each[finite] - want[finite]), posinf=0) for each in others)
    floor = max(float(np.mean(each * weight)) for each in moved)
    return float(np.mean(gap[finite] * weight)) <= NOISE_FACTOR * floor


def _describe(want: Array, got: Array, wrong: Array, gap: Array | None = None) -> str:
    worst = int(np.argmax(wrong if gap is None else np.where(wrong, gap, -1)))
    where = [int(index) for index in np.unravel_index(worst, want.shape)]
    pair = (each.flat[worst] for each in (got, want))
    have, expected = (repr(each) if isinstance(each, str) else str(each) for each in pair)
    count = np.count_nonzero(wrong)
    return f"{count} of {want.size} elements differ; at {where} it is {have}, not {expected}"
