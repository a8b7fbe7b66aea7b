"""Compare one output with the original's.

Two correct runs differ, by amounts that depend on the model. So an element passes if its error is
within a small relative tolerance plus an absolute one, and the absolute one grows with the noise
floor: how far the original itself moves when its weights are perturbed by a rounding error.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphkiln.ir.tensors import Array

NOISE_FACTOR = 4

# (relative, absolute for values of order one). Other types must be equal.
_TOLERANCES = {"float16": (1e-2, 1e-3), "float32": (1e-4, 1e-5), "float64": (1e-7, 1e-9)}
_TOLERANCES["bfloat16"] = (2e-2, 4e-3)
_BFLOAT16_EPSILON = 2**-7
# Beyond these parts of the largest value and of the norm, an error is too large to be excused.
_MAX_ALLOWANCE, _MAX_EXCUSED_ERROR = 0.5, 0.1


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
    is_lost: bool = False
    """The values differ, and the original moves so far that this shows nothing either way."""


def compare(
    expected: Any, actual: Any, perturbed: Sequence[Any], given: Tolerance, step: float = 0
) -> Iterator[Distance]:
    """Compare a tensor, or each tensor in a sequence, map or optional.

    `step` is the distance between the values of a quantised tensor.
    """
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
        yield _compare_tensors(np.asarray(expected), np.asarray(actual), perturbed, given, step)
    elif expected is not None or actual is not None:
        yield Distance("it is another kind of value, or has other keys", np.inf)


def _map_values(mapping: dict[Any, Any], order: dict[Any, Any]) -> Array:
    array = np.array([mapping.get(key, order[key]) for key in order])
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def _compare_tensors(
    want: Array, got: Array, perturbed: Sequence[Any], given: Tolerance, step: float = 0
) -> Distance:
    if want.dtype != got.dtype:
        return Distance(f"its type is {got.dtype}, not {want.dtype}", np.inf)
    others = [np.asarray(each) for each in perturbed if np.shape(each) == want.shape]
    is_unsteady = given.atol is None and len(others) < len(perturbed)
    if want.shape != got.shape:
        fault = f"its shape is {list(got.shape)}, not {list(want.shape)}"
        return Distance(fault, np.inf, is_lost=is_unsteady)
    name = want.dtype.name
    if want.dtype.isbuiltin == 2:  # Numpy cannot compute with a type that a library has added.
        wide = np.int64 if "int" in name else np.float32
        want, got, *others = (each.astype(wide) for each in (want, got, *others))
    with np.errstate(all="ignore"):
        if name in _TOLERANCES:
            distance = _compare_floats(want, got, others, given, name)
        else:
            distance = _compare_exactly(want, got, others, given)
        if distance.fault and step and given.atol is None and _is_one_step_off(want, got, step):
            return replace(distance, fault=None, atol=max(distance.atol, step), is_lost=False)
    return replace(distance, is_lost=True) if distance.fault and is_unsteady else distance


def _is_one_step_off(want: Array, got: Array, step: float) -> bool:
    """Only values near the middle of a step round the other way, so most must be the same."""
    gap = np.abs(got.astype(np.float64) - want) / step
    return bool(
        gap.max() < 1.1 and np.count_nonzero(gap > 0.1) <= min(3 + want.size / 4, want.size / 2 + 1)
    )


def _compare_exactly(want: Array, got: Array, others: list[Array], given: Tolerance) -> Distance:
    """Rounding can flip an index or a quantised value, but only if it does in the original."""
    wrong = np.asarray((want != got) & ((want == want) | (got == got)))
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
    is_lost = bool(fault) and given.atol is None and int(flips) > want.size // 20
    atol, rtol = given.atol or 0, given.rtol or 0
    return Distance(fault, error, scale, atol, rtol, noise, want.size, is_lost)


def _compare_floats(
    want: Array, got: Array, others: list[Array], given: Tolerance, name: str
) -> Distance:
    rtol, unit_atol = _TOLERANCES[name]
    rtol = rtol if given.rtol is None else given.rtol
    wide = np.result_type(want, np.float32)
    finite = np.isfinite(want)
    size = np.where(finite, np.abs(want), 0).astype(wide)
    scale = float(size.max(initial=0))
    # Small outputs get a tolerance in proportion. But kernels such as Sigmoid are only exact to
    # a rounding error of 1, however small their result is.
    rounding = 2 * (_BFLOAT16_EPSILON if name == "bfloat16" else float(np.finfo(want.dtype).eps))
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
    is_lost = needs_noise and atol > _MAX_ALLOWANCE * scale
    if needs_noise and fault is None and scale:
        error, whole = (np.linalg.norm(each[finite] / scale) for each in (gap, size))
        is_lost |= bool(error > _MAX_EXCUSED_ERROR * whole)
    return Distance(fault, float(gap.max(initial=0)), scale, atol, rtol, noise, want.size, is_lost)


def _is_like_noise(want: Array, gap: Array, others: list[Array], finite: Array) -> bool:
    """A few noisy elements must not excuse an error in all, so the means are compared too."""
    size = np.abs(want[finite].astype(np.float64))
    weight = 1 / np.maximum(size, np.median(size) or 1)
    moved = (np.nan_to_num(np.abs(each[finite] - want[finite]), posinf=0) for each in others)
    floor = max((float(np.mean(each * weight)) for each in moved), default=0)
    return float(np.mean(gap[finite] * weight)) <= NOISE_FACTOR * floor


def _describe(want: Array, got: Array, wrong: Array, gap: Array | None = None) -> str:
    worst = int(np.argmax(wrong if gap is None else np.where(wrong, gap, -1)))
    where = [int(index) for index in np.unravel_index(worst, want.shape)]
    pair = (each.flat[worst] for each in (got, want))
    have, expected = (repr(each) if isinstance(each, str) else str(each) for each in pair)
    count = np.count_nonzero(wrong)
    return f"{count} of {want.size} elements differ; at {where} it is {have}, not {expected}"
