"""Schedules: lists of a program's steps by index, in which a step may come more than once.

A step reads the latest result for each name. Memory is counted as ONNX Runtime uses it without
its pattern and its reuse: a tensor is allocated when it is made, and freed after its last read.
"""

from collections.abc import Sequence

from graphkiln.backend.memory.arena import live_bytes
from graphkiln.backend.memory.program import Program, Step

Schedule = list[int]


class Flow:
    """A program with what scheduling looks up in it. Inputs are the caller's, and cost nothing."""

    def __init__(self, program: Program) -> None:
        self.outputs = program.outputs
        self.producer = {name: i for i, step in enumerate(program.steps) for name in step.writes}
        self.steps = [self._own(step) for step in program.steps]
        self.sizes = {
            name: 0 if step.view_of else program.sizes[name] or 0
            for step in self.steps
            for name in step.writes
        }
        """The bytes that making each tensor allocates."""
        self.roots: dict[str, str] = {}
        """The tensor whose bytes each one is."""
        self.consumers: dict[str, list[int]] = {name: [] for name in self.producer}
        for index, step in enumerate(self.steps):
            self.roots |= {name: self.roots.get(step.view_of or "", name) for name in step.writes}
            for name in step.reads:
                self.consumers[name].append(index)

    def _own(self, step: Step) -> Step:
        # An output has its own memory even if it is a view, and is made once.
        is_final = not self.outputs.isdisjoint(step.writes)
        return step._replace(
            reads=tuple(name for name in step.reads if name in self.producer),
            view_of=None if is_final else step.view_of,
            can_repeat=step.can_repeat and not is_final,
        )

    def peak(self, schedule: Sequence[int]) -> int:
        """The most bytes in use at one step."""
        return max(live_bytes(self.spans(schedule), len(schedule)), default=0)

    def spans(self, schedule: Sequence[int], *, in_place: bool = False) -> list[list[int]]:
        """The size, the first step and the last step of each allocation.

        With `in_place`, an activation takes over an input that it is the last to read.
        """
        spans: list[list[int]] = []
        heirs: list[tuple[list[int], list[int]]] = []
        latest: dict[str, list[int]] = {}
        for now, index in enumerate(schedule):
            step = self.steps[index]
            for name in step.reads:
                latest[name][2] = now
            for name in step.writes:
                if step.view_of in latest:
                    latest[name] = latest[step.view_of]
                else:
                    latest[name] = [self.sizes[name], now, now]
                    spans.append(latest[name])
                    if in_place and step.is_activation and step.reads and name not in self.outputs:
                        heirs.append((latest[step.reads[0]], latest[name]))
        for name in self.outputs & latest.keys():
            latest[name][2] = len(schedule)
        for old, new in reversed(heirs):
            if old[2] == new[1] and old[0] == new[0]:
                old[2], new[0] = new[2], 0
        return spans

    def floor(self) -> int:
        """No schedule has a lower peak: each step's tensors, and the outputs, live together."""
        together = [[*step.reads, *step.writes] for step in self.steps]
        together.append([name for name in self.outputs if name in self.producer])
        return max(sum(self.sizes[r] for r in {self.roots[n] for n in each}) for each in together)

    def work(self, schedule: Sequence[int]) -> float:
        """What it costs to run."""
        return sum(self.steps[index].cost for index in schedule)

    def without_waste(self, schedule: Sequence[int]) -> Schedule:
        """Leave out each step that runs more than once, where nothing reads that result."""
        kept, wanted, seen = [], set[str](), set[int]()
        for index in reversed(schedule):
            step = self.steps[index]
            if index not in seen or not wanted.isdisjoint(step.writes):
                kept.append(index)
                seen.add(index)
                wanted.difference_update(step.writes)
                wanted.update(step.reads)
        return kept[::-1]
