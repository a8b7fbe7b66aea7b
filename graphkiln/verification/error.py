"""The error of an approximate result: relative L2, of the worst output."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.ir.tensors import Array


def relative_error(expected: Sequence[Any], actual: Sequence[Any]) -> float:
    """The largest error of any output. One of another shape, or with new NaNs, is infinitely far.

    Labels and indices have no distance, so their error is the share of elements that differ.
    """
    if len(expected) != len(actual):
        return math.inf
    return max(map(_error, expected, actual), default=0)


def has_content(value: Any) -> bool:
    """Whether there is an element that is no zero, NaN or infinity, or else a label."""
    if isinstance(value, list | dict):
        return any(map(has_content, value.values() if isinstance(value, dict) else value))
    array = np.asarray([] if value is None else value)
    return bool(np.any(array[np.isfinite(array)]) if array.dtype.kind == "f" else array.size)


def is_comparable(want: Array, got: Array) -> bool:
    """Whether tensors of floats have one shape and type, and the same NaNs and infinities."""
    if want.shape != got.shape or want.dtype != got.dtype:
        return False
    finite = np.isfinite(want)
    is_kept = np.array_equal(want[~finite], got[~finite], True)
    return is_kept and np.array_equal(finite, np.isfinite(got))


def _error(expected: Any, actual: Any) -> float:
    if isinstance(expected, list) and isinstance(actual, list):
        return relative_error(expected, actual)
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        expected, actual = ([each[key] for key in expected] for each in (expected, actual))
    want, got = np.asarray(expected), np.asarray(actual)
    if want.shape != got.shape or want.dtype != got.dtype:
        return math.inf
    if want.dtype.kind != "f":
        return np.count_nonzero(want != got) / max(want.size, 1)
    if not is_comparable(want, got):
        return math.inf
    finite = np.isfinite(want)
    unit = np.float64(np.abs(want[finite]).max(initial=0) or 1)  # Squares must not overflow.
    exact, actual = (each[finite].astype(np.float64) / unit for each in (want, got))
    gap, size = np.linalg.norm(actual - exact), np.linalg.norm(exact)
    return float(gap / size) if size else math.inf if gap else 0
