"""Where to cut a list of nodes into stages of like cost, so that few bytes cross between them."""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.sizes import likely_bytes
from graphkiln.ir import walk

SLACK = 1.1
"""The costliest stage may cost this many times what it would if bytes did not matter."""

# A file that does not declare the rank of an input fails onnx's checker, so that is a last resort.
_NO_RANK = 2**40


def cut_costs(
    nodes: Sequence[ir.Node], results: Iterable[ir.Value], sized: Facts, general: Facts
) -> list[float]:
    """For a cut before each node, the bytes that cross it; infinite if a type is not known.

    `results` must be carried to the end. Bytes are as `sized` has them, and types as `general`.
    """
    last = {value: index for index, node in enumerate(nodes) for value in walk.reads(node)}
    last |= dict.fromkeys(results, len(nodes))
    changes, barriers = [0] * (len(nodes) + 2), [0] * (len(nodes) + 2)
    for index, node in enumerate(nodes):
        for value in filter(last.__contains__, node.outputs):
            fact = general.of(value)
            is_typed = fact.dtype is not None if fact.is_tensor else value.type is not None
            crossing = likely_bytes(sized.of(value)) + 1 + (fact.shape is None) * _NO_RANK
            for counts, amount in ((changes, crossing), (barriers, not is_typed)):
                counts[index + 1] += amount
                counts[last[value] + 1] -= amount
    sums = zip(itertools.accumulate(changes), itertools.accumulate(barriers), strict=True)
    return [math.inf if is_blocked else crossing for crossing, is_blocked in sums][: len(nodes)]


def choose(costs: Sequence[float], prices: Sequence[float], count: int) -> list[int]:
    """The index at which each stage ends: `count` of them, or as many as there can be."""
    ends = [i for i in range(1, len(costs)) if prices[i] < math.inf]
    count = min(count, len(ends) + 1)
    places = [0, *ends, len(costs)]
    before = [0, *itertools.accumulate(costs)]
    done, costs_at = [before[place] for place in places], [0, *(prices[i] for i in ends), 0]
    most = SLACK * _least_greatest(done, count)
    # No stage should be left nearly empty to save bytes, unless a large node forces that.
    least = max(2 * done[-1] / count - most, 0)
    tries = (_cheapest(done, costs_at, count, least * share, most) for share in (1, 0.5, 0))
    return [places[index] for index in next(filter(None, tries))]


def _least_greatest(done: Sequence[float], count: int) -> float:
    """The lowest cost that the costliest of `count` stages can have."""
    low, high = 0.0, done[-1]
    for _ in range(40):
        middle, index = (low + high) / 2, 0
        for _ in range(count):
            index = bisect.bisect_right(done, done[index] + middle) - 1
        low, high = (low, middle) if index == len(done) - 1 else (middle, high)
    return high


def _cheapest(
    done: Sequence[float], prices: Sequence[float], count: int, least: float, most: float
) -> list[int]:
    """By dynamic programming; a tie goes to the cut that is nearest to an even share."""
    totals = [(0.0, 0.0)] + [(math.inf, 0.0)] * (len(done) - 1)
    starts: list[list[int]] = []
    for stage in range(1, count + 1):
        window: deque[int] = deque()
        reached, came_from, start = [(math.inf, 0.0)] * len(done), [0] * len(done), 0
        for end in range(len(done)):
            while start < end and done[end] - done[start] >= least:
                while window and totals[window[-1]] > totals[start]:
                    window.pop()
                window.append(start)
                start += 1
            while window and done[end] - done[window[0]] > most:
                window.popleft()
            if window:
                paid, off = totals[window[0]]
                off += abs(done[end] - done[-1] * stage / count)
                reached[end], came_from[end] = (paid + prices[end], off), window[0]
        totals = reached
        starts.append(came_from)
    if totals[-1][0] == math.inf:
        return []
    ends = [len(done) - 1]
    for came_from in reversed(starts[1:]):
        ends.append(came_from[ends[-1]])
    return ends[::-1]
