"""Schedules: lists of a program's steps by index, in which a step may come more than once.

A step reads the latest result for each name. Memory is counted as ONNX Runtime uses it without
its pattern and its reuse: a tensor is allocated when it is made, and freed after its last read.
"""

from collections.abc import Iterator, Sequence

from graphkiln.memory.arena import live_bytes
from graphkiln.memory.program import Program, Step

Schedule = list[int]

# How many of the steps that became ready last are weighed against each other.
_WINDOW = 32


class Flow:
    """A program with what scheduling looks up in it. Inputs are the caller's, and cost nothing."""

    def __init__(self, program: Program) -> None:
        self.outputs = program.outputs
        self.maker = {name: i for i, step in enumerate(program.steps) for name in step.writes}
        self.steps = [self._own(step) for step in program.steps]
        self.sizes = {
            name: 0 if step.view_of else program.sizes[name] or 0
            for step in self.steps
            for name in step.writes
        }
        """The bytes that making each tensor allocates."""
        self.roots: dict[str, str] = {}
        """The tensor whose bytes each one is."""
        self.readers: dict[str, list[int]] = {name: [] for name in self.maker}
        for index, step in enumerate(self.steps):
            self.roots |= {name: self.roots.get(step.view_of or "", name) for name in step.writes}
            for name in step.reads:
                self.readers[name].append(index)

    def _own(self, step: Step) -> Step:
        # An output has its own memory even if it is a view, and is made once.
        is_final = not self.outputs.isdisjoint(step.writes)
        return step._replace(
            reads=tuple(name for name in step.reads if name in self.maker),
            view_of=None if is_final else step.view_of,
            can_repeat=step.can_repeat and not is_final,
        )

    def peak(self, schedule: Sequence[int]) -> int:
        """The most bytes in use at one step."""
        spans: list[list[int]] = []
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
        for name in self.outputs & latest.keys():
            latest[name][2] = len(schedule)
        return max(live_bytes(spans, len(schedule)), default=0)

    def floor(self) -> int:
        """No schedule has a lower peak: each step's tensors, and the outputs, live together."""
        together = [[*step.reads, *step.writes] for step in self.steps]
        together.append([name for name in self.outputs if name in self.maker])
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

    def orders(self) -> Iterator[Schedule]:
        """The given order, and others without repeats that often need less."""
        for order in (range(len(self.steps)), self._freeing_first(), self._on_demand()):
            yield self._measuring_early(order)

    def _measuring_early(self, order: Sequence[int]) -> Schedule:
        """ONNX Runtime takes a shape as soon as it can, whatever the order of the nodes."""
        place = {index: (now, 0) for now, index in enumerate(order)}
        for index in order:
            if (step := self.steps[index]).is_measuring and step.reads:
                now, depth = place[self.maker[step.reads[0]]]
                place[index] = now, depth + 1
        return sorted(order, key=place.__getitem__)

    def _freeing_first(self) -> Schedule:
        """Of the steps that are ready, take the one that adds least."""
        waiting = [len(step.reads) for step in self.steps]
        unread = {name: len(readers) for name, readers in self.readers.items()}
        ready = [index for index in reversed(range(len(waiting))) if not waiting[index]]

        def growth(place: int) -> int:
            step = self.steps[ready[place]]
            last = (name for name in step.reads if unread[name] == 1 and name not in self.outputs)
            freed = 0 if step.view_of else sum(self.sizes[self.roots[name]] for name in last)
            return sum(self.sizes[name] for name in step.writes) - freed

        order = []
        while ready:
            order.append(ready.pop(min(range(len(ready))[: -_WINDOW - 1 : -1], key=growth)))
            step = self.steps[order[-1]]
            for name in step.reads:
                unread[name] -= 1
            for reader in reversed([each for name in step.writes for each in self.readers[name]]):
                waiting[reader] -= 1
                if not waiting[reader]:
                    ready.append(reader)
        return order

    def _on_demand(self) -> Schedule:
        """Depth first from the results, and first the operand that needs most beyond its size."""
        needs: list[int] = []
        operands = []
        for step in self.steps:
            made = {self.maker[name]: self.sizes[self.roots[name]] for name in step.reads}
            operands.append(sorted(made, key=lambda index: (made[index] - needs[index], -index)))
            held, need = 0, 0
            for index in operands[-1]:
                held, need = held + made[index], max(need, held + needs[index])
            needs.append(max(need, held + sum(self.sizes[name] for name in step.writes)))
        order: dict[int, None] = {}
        ends = [i for i, s in enumerate(self.steps) if not any(self.readers[n] for n in s.writes)]
        pending = ends[::-1]
        while pending:
            missing = next((i for i in operands[pending[-1]] if i not in order), None)
            if missing is None:
                order[pending.pop()] = None
            else:
                pending.append(missing)
        return list(order)
