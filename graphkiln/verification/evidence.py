"""Whether the values that a tensor had in the tests can show that a model is right."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.ir.tensors import Array

EMPTY, ALL_NAN, CONSTANT = "empty", "all NaN", "the same"

# Less than this is within the tolerance, so a constant would pass for it.
_LEAST_CHANGE = {2: 1e-2, 4: 2e-4, 8: 2e-7}
_MAX_ELEMENTS = 1 << 16


def dullness(values: Sequence[Any]) -> str | None:
    """Why a constant would have done as well, given one value for each test; or None."""
    filled = [array for array in map(_flat, values) if array.size]
    if not filled:
        return EMPTY
    if filled[0].dtype.kind == "f":
        filled = [array for array in filled if not np.isnan(array).all()]
        if not filled:
            return ALL_NAN
    first, *others = filled
    if not others:  # One test cannot tell.
        return None if len(values) == 1 or (first != first[0]).any() else CONSTANT
    return None if any(_differ(first, other) for other in others) else CONSTANT


def _flat(value: Any) -> Array:
    if isinstance(value, dict):
        return np.array(list(value.values()))
    if isinstance(value, list):
        return np.concatenate([_flat(item) for item in value]) if value else np.empty(0)
    array = np.asarray([] if value is None else value).reshape(-1)
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array


def _differ(a: Array, b: Array) -> bool:
    """Shapes may differ, so the extremes are compared, and the elements that both begin with."""
    count = min(a.size, b.size)
    if a.dtype.kind != "f":
        return bool((a[:count] != b[:count]).any()) or np.unique(a).size != np.unique(b).size
    return any(
        not np.allclose(x, y, _LEAST_CHANGE[a.dtype.itemsize], 0, equal_nan=True)
        for size in (min(count, _MAX_ELEMENTS), count)
        for x, y in ((a[:size], b[:size]), ([a.min(), a.max()], [b.min(), b.max()]))
    )
