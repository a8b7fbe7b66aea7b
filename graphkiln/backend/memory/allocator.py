"""How much of one region ONNX Runtime's arena would use on a schedule, with its gaps.

It gives out the smallest free block that is large enough, splits that only if half of it or more
would be left, and joins neighbours as they are freed. Where sizes grow from step to step, no freed
block fits again, and the gaps can be as large as the tensors.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from graphkiln.backend.memory.schedules import Flow

_GRAIN = 256
_ALWAYS_SPLIT = 128 << 20


def footprint(flow: Flow, schedule: Sequence[int]) -> int:
    """The highest address that a run reaches."""
    made, freed = defaultdict(list), defaultdict(list)
    for number, (size, first, last) in enumerate(flow.spans(schedule, in_place=True)):
        if size:
            made[first].append((number, size))
            freed[last].append(number)
    region, blocks, highest = _Region(), {}, 0
    for now in range(len(schedule)):
        for number, size in made[now]:
            blocks[number] = region.take(size + -size % _GRAIN)
            highest = max(highest, blocks[number][0] + size)
        for number in freed[now]:
            region.give_back(*blocks.pop(number))
    return highest


class _Region:
    def __init__(self) -> None:
        self._gaps: list[tuple[int, int]] = []
        """The start and the size of each free block below `_top`, in order."""
        self._top = 0

    def take(self, size: int) -> tuple[int, int]:
        fitting = (gap for gap in self._gaps if gap[1] >= size)
        if (gap := min(fitting, key=lambda each: each[1], default=None)) is None:
            self._top += size
            return self._top - size, size
        self._gaps.remove(gap)
        start, left = gap[0], gap[1] - size
        if left < min(size, _ALWAYS_SPLIT):
            return gap
        bisect.insort(self._gaps, (start + size, left))
        return start, size

    def give_back(self, start: int, size: int) -> None:
        index = bisect.bisect(self._gaps, (start, size))
        if index < len(self._gaps) and self._gaps[index][0] == start + size:
            size += self._gaps.pop(index)[1]
        if index and sum(self._gaps[index - 1]) == start:
            index -= 1
            start, before = self._gaps.pop(index)
            size += before
        if start + size == self._top:
            self._top = start
        else:
            self._gaps.insert(index, (start, size))
