"""The error metrics other than `l2`, each for one output in one test.

Both tensors are float64 and of one shape. Wherever one is not finite, the other is the same.
`real`, if there is one, marks the positions of the first two axes that are not padding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphkiln.ir.tensors import Array

# With more rows than this, `rank` compares each row with this many others, evenly spread.
_MAX_PARTNERS = 1024
# Probabilities that were rounded to float16 still add up to 1 within this.
_SUM_TOLERANCE = 2e-3
# float32 tells no smaller probability from 0, nor its complement from 1.
_TINY, _EPSILON = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).epsneg)


class Tally(NamedTuple):
    """An error of `amount / cases`. With no cases, the metric had nothing to judge."""

    amount: float
    cases: int


@dataclass(frozen=True)
class Metric:
    """One way to tell how far an output is from the original's."""

    measure: Callable[[Array, Array, Array | None], Tally]
    needs: str
    """What an output must have for the metric to show any error."""
    is_pooled: bool = False
    """Whether the tallies of several tests add up. Otherwise the worst test counts."""
    max_axes: int = 3
    """An output with more is an image or a cache, and has the metric only if it is named."""


def _cosine(want: Array, got: Array, real: Array | None) -> Tally:
    """1 - cosine, as half the squared distance of the unit vectors, which is exact near 0."""
    want, got = (_pooled(each, real) for each in (want, got))
    usable = np.isfinite(want).all(-1) & want.any(-1)
    if want.shape[-1] < 2 or not usable.any():
        return Tally(0, 0)
    want, got = want[usable], got[usable]
    distances = np.square(_unit(got) - _unit(want)).sum(-1) / 2
    return Tally(float(np.where(got.any(-1), distances, 1).max()), 1)


def _pooled(tensor: Array, real: Array | None) -> Array:
    """One vector for each item of the batch. A sum points the same way as a mean."""
    if tensor.ndim < 3:
        return np.atleast_2d(tensor)
    if real is not None:
        tensor = np.where(real.reshape(real.shape + (1,) * (tensor.ndim - 2)), tensor, 0)
    return np.asarray(tensor.sum(tuple(range(1, tensor.ndim - 1))))


def _unit(rows: Array) -> Array:
    rows = rows / np.maximum(np.abs(rows).max(-1, keepdims=True), _TINY)
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), _TINY))


def _choices(want: Array, got: Array, real: Array | None, fill: float) -> tuple[Array, Array]:
    """The rows that choose among two columns or more. Columns that are padding become `fill`."""
    counted = np.isfinite(want)
    if real is not None and want.ndim == 2:
        want, got = (np.where(real, each, fill) for each in (want, got))
        counted &= real
    usable = (counted.sum(-1) > 1) & (want < np.inf).all(-1)
    if real is not None and want.ndim > 2:
        usable[~real] = False
    return want[usable], got[usable]


def _top1(want: Array, got: Array, real: Array | None) -> Tally:
    want, got = _choices(want, got, real, -np.inf)
    return Tally(int(np.count_nonzero(want.argmax(-1) != got.argmax(-1))), len(want))


def _kl(want: Array, got: Array, real: Array | None) -> Tally:
    if (want >= 0).all() and (np.abs(want.sum(-1) - 1) <= _SUM_TOLERANCE).all():
        want, got = _choices(want, got, real, 0)
        return Tally(_divergence(want, got, _TINY), len(want))
    want, got = map(_log_softmax, _choices(want, got, real, -np.inf))
    terms = np.exp(want) * np.where(np.isfinite(want), want - got, 0)
    return Tally(max(float(terms.sum()), 0), len(want))


def _log_softmax(rows: Array) -> Array:
    shifted = rows - rows.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def _divergence(want: Array, got: Array, floor: float) -> float:
    """`q - p` adds up to 0 for distributions, and shows an error in `got`'s sum as well."""
    p, q = np.maximum(want, floor), np.maximum(got, floor)
    return max(float((p * np.log(p / q) + (q - p)).sum()), 0)


def _kl_of_sigmoids(want: Array, got: Array, real: Array | None) -> Tally:
    """Each element is a choice of its own, between yes and no."""
    usable = np.isfinite(want)
    if real is not None:
        usable[~real] = False
    p, q = want[usable], got[usable]
    return Tally(_divergence(p, q, _EPSILON) + _divergence(1 - p, 1 - q, _EPSILON), p.size)


def _rank(want: Array, got: Array, real: Array | None) -> Tally:
    """Of the pairs of rows that the original orders in a column, those not in that order."""
    if real is not None:
        want, got = want[real], got[real]
    wrong = ordered = 0
    others = len(want) - 1
    for shift in np.linspace(1, others, min(max(others, 0), _MAX_PARTNERS)).round().astype(int):
        is_above = want > np.roll(want, shift, 0)
        ordered += int(np.count_nonzero(is_above))
        wrong += int(np.count_nonzero(is_above & (got <= np.roll(got, shift, 0))))
    return Tally(wrong, ordered)


METRICS = {
    "cosine": Metric(_cosine, "a last axis of two or more values, not all zero"),
    "top1": Metric(_top1, "a last axis of two or more columns", is_pooled=True),
    "kl": Metric(_kl, "a last axis of two or more columns"),
    "rank": Metric(_rank, "two rows with different scores in one run", is_pooled=True, max_axes=2),
}
KL_OF_SIGMOIDS = Metric(_kl_of_sigmoids, "a finite value")
"""`kl`, for an output that a Sigmoid gives."""
