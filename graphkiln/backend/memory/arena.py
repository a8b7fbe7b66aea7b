"""Give buffers offsets, so that none overlaps another that lives at the same time.

The least size is NP-hard to find, but cannot be under the most bytes that live at one step. Buffers
are placed one by one at the lowest offset that is free, in several orders, until one reaches that.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from graphkiln.backend.memory.lifetimes import Buffer
from graphkiln.ir.tensors import Array

ALIGNMENT = 64
"""A smaller buffer is aligned to the greatest power of two that it holds."""

_NEAR_ENOUGH = 1.002
# Placing in a free order is quadratic. This bounds buffers times orders.
_MAX_PLACEMENTS = 30_000
_MAX_ORDERS = 40


def live_bytes(spans: Iterable[Sequence[int]], steps: int) -> list[int]:
    """The bytes in use at each step, given each buffer's size, first step and last step."""
    changes = [0] * (steps + 2)
    for size, first, last in spans:
        changes[first] += size
        changes[last + 1] -= size
    return list(itertools.accumulate(changes))[:steps]


def extent(buffers: Sequence[Buffer], offsets: Sequence[int]) -> int:
    """The size of the arena."""
    return max((at + each.size for each, at in zip(buffers, offsets, strict=True)), default=0)


def place(buffers: Sequence[Buffer], lower_bound: int) -> list[int]:
    """An offset for each of `buffers`, which are in the order of their first steps."""
    best = _as_they_come(buffers)
    tries = min(_MAX_ORDERS, _MAX_PLACEMENTS // max(len(buffers), 1))
    attempts = itertools.islice(_attempts(buffers, lower_bound), tries)
    while extent(buffers, best) > _NEAR_ENOUGH * lower_bound:
        if (offsets := next(attempts, None)) is None:
            break
        best = min(best, offsets, key=lambda each: extent(buffers, each))
    return best


def _alignment(size: int) -> int:
    return min(ALIGNMENT, 1 << max(size.bit_length() - 1, 0))


def _as_they_come(buffers: Sequence[Buffer]) -> list[int]:
    """As an allocator would, in time that grows only with the buffers that live together."""
    live: list[tuple[int, int, int]] = []
    offsets = []
    for buffer in buffers:
        live = [each for each in live if each[2] >= buffer.first]
        offset, alignment = 0, _alignment(buffer.size)
        for start, end, _ in live:
            if offset + buffer.size <= start:
                break
            offset = max(offset, end + -end % alignment)
        bisect.insort(live, (offset, offset + buffer.size, buffer.last))
        offsets.append(offset)
    return offsets


def _attempts(buffers: Sequence[Buffer], lower_bound: int) -> Iterator[list[int]]:
    """By size, by area and by lifetime; then each again, with what stuck out moved forward."""
    sizes, firsts, lasts = np.array([(b.size, b.first, b.last) for b in buffers], np.int64).T
    lengths = lasts - firsts + 1
    keys = [sizes.astype(float), sizes * lengths.astype(float), lengths + sizes / (sizes.max() + 1)]
    while True:
        for key in keys:
            offsets = _in_order(np.argsort(-key, kind="stable").tolist(), sizes, firsts, lasts)
            yield offsets.tolist()
            key[offsets + sizes > _NEAR_ENOUGH * lower_bound] *= 2.5


def _in_order(order: Sequence[int], sizes: Array, firsts: Array, lasts: Array) -> Array:
    offsets, is_placed = np.zeros_like(sizes), np.zeros(len(sizes), bool)
    for index in order:
        rivals = np.flatnonzero(is_placed & (firsts <= lasts[index]) & (lasts >= firsts[index]))
        rivals = rivals[np.argsort(offsets[rivals])]
        ends = np.maximum.accumulate(np.append(0, offsets[rivals] + sizes[rivals]))
        ends += -ends % _alignment(int(sizes[index]))
        fits = np.append(ends[:-1] + sizes[index] <= offsets[rivals], True)
        offsets[index], is_placed[index] = ends[fits.argmax()], True
    return offsets
