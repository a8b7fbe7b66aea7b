"""Find a schedule within a budget by playing the run through, as a cache with foresight.

When a step does not fit, a tensor is dropped, to be made again from what is left when it is next
read. The one to go frees the most bytes for the longest time and costs the least to make again:

    kept   dropped   dropped   kept        Dropping the third would join two runs of dropped
     a ------ b ------ c ------ d          tensors, so it counts their cost too. That spaces the
                                           checkpoints out, closer where they are read sooner.

This is the heuristic of dynamic tensor rematerialisation (Kirisame et al., 2021), with the next
use, which a fixed graph reveals, in place of the time since the last.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from graphkiln.backend.memory.schedules import Flow, Schedule

MAX_GROWTH = 10
"""A schedule is stored as a graph, which may have this many times the nodes, and a few more."""
_FEW_STEPS = 400
_MAX_VISITS = 6_000_000


class Policy(NamedTuple):
    """How to weigh tensors."""

    neighbours: float
    """How much the cost of dropped neighbours counts."""
    patience: float
    """The power of the time to the next read."""
    keeps_forks: bool = False
    """Whether a tensor with several consumers stays for as long as a side branch may need it."""
    is_frugal: bool = False
    """Whether bytes beyond those that are lacking now count for nothing."""


POLICIES = (
    Policy(1, 1),
    Policy(1, 0.3),
    Policy(0, 0.1),
    Policy(0.1, 0.5),
    Policy(1, 0.5, keeps_forks=True),
    Policy(0.1, 0.1, is_frugal=True),
)


class _Stuck(Exception):
    """The budget cannot be met this way, or the search has gone on for too long."""


def play(
    flow: Flow, order: Sequence[int], budget: int, policy: Policy, spared: Collection[str] = ()
) -> Schedule | None:
    """A schedule within `budget` that drops none of `spared` before its last read, or None."""
    try:
        schedule = flow.without_waste(_Run(flow, order, budget, policy, spared).play())
    except _Stuck:
        return None
    return schedule if flow.peak(schedule) <= budget else None


class _Run:
    def __init__(
        self, flow: Flow, order: Sequence[int], budget: int, policy: Policy, spared: Collection[str]
    ) -> None:
        self._flow, self._order, self._budget, self._policy = flow, order, budget, policy
        self._spared = spared
        self._place = {index: now for now, index in enumerate(order)}
        self._reads_left = {
            name: sorted((self._place[consumer] for consumer in consumers), reverse=True)
            for name, consumers in flow.consumers.items()
        }
        self._kept_until = self._forks() if policy.keeps_forks else {}
        self._held: dict[str, list[str]] = {}
        """For each buffer in memory, its tensor and the views of that."""
        self._present: set[str] = set()
        self._dropped: set[str] = set()
        """Tensors that are not present, but will be read."""
        self._pending: list[int] = []
        """The step that is due, and above it those that must be repeated for it."""
        self._used = self._now = self._visits = 0
        self._schedule: Schedule = []

    def _forks(self) -> dict[str, int]:
        """For each tensor with several consumers, the last read of their results within 3 steps."""
        flow = self._flow
        until = {name: reads[0] if reads else 0 for name, reads in self._reads_left.items()}
        for _ in range(3):
            until = {
                name: max((until[w] for r in consumers for w in flow.steps[r].writes), default=0)
                if until[name] - self._place[flow.producer[name]] < len(self._order) / 50 + 8
                else until[name]
                for name, consumers in flow.consumers.items()
            }
        return {
            name: until[name] for name, consumers in flow.consumers.items() if len(consumers) > 1
        }

    def play(self) -> Schedule:
        flow, limit = self._flow, MAX_GROWTH * len(self._order) + _FEW_STEPS
        for self._now, due in enumerate(self._order):  # noqa: B020
            self._pending = [due]
            while self._pending:
                missing = [n for n in flow.steps[self._pending[-1]].reads if n not in self._present]
                if not missing:
                    self._make(self._pending[-1])
                    self._pending.pop()
                    continue
                # The latest first: making it may well make the others on the way.
                again = max((flow.producer[name] for name in missing), key=self._place.__getitem__)
                if not flow.steps[again].can_repeat or len(self._schedule) > limit:
                    raise _Stuck
                self._pending.append(again)
            for name in flow.steps[due].reads:
                self._reads_left[name].pop()
        return self._schedule

    def _make(self, index: int) -> None:
        flow, step = self._flow, self._flow.steps[index]
        room = self._budget - sum(flow.sizes[name] for name in step.writes)
        while self._used > room:
            self._free_something(self._used - room)
        for name in step.writes:
            if name not in self._present:
                self._held.setdefault(flow.roots[name], []).append(name)
                self._present.add(name)
                self._dropped.discard(name)
                self._used += flow.sizes[name]
        self._schedule.append(index)

    def _drop(self, root: str) -> None:
        self._used -= self._flow.sizes[root]
        for name in self._held.pop(root):
            self._present.remove(name)
            if self._reads_left[name]:
                self._dropped.add(name)

    def _free_something(self, lacking: int) -> None:
        flow = self._flow
        self._visits += len(self._held)
        wanted_at, downstream = self._wanted_for_dropped()
        in_use = {flow.roots[name] for name in flow.steps[self._pending[-1]].reads}
        waits = {}
        for root, names in self._held.items():
            if root not in in_use and root not in flow.outputs and flow.sizes[root]:
                waits[root] = min(self._next_read(name, wanted_at) for name in names) - self._now
        # A shape costs next to nothing to keep, and a whole tensor to take again.
        spent = [root for root, wait in waits.items() if wait == math.inf]
        if large := [root for root in spent if not flow.steps[flow.producer[root]].is_measuring]:
            spent = large
        for root in spent:
            self._drop(root)
        if spent:
            return
        upstream: dict[str, float] = {}

        def loss(root: str) -> float:
            if root in self._spared or (again := self._cost_again(root, upstream)) == math.inf:
                return math.inf
            own = flow.steps[flow.producer[root]].cost
            near = again - own + max(downstream.get(name, 0) for name in self._held[root])
            freed = min(flow.sizes[root], lacking if self._policy.is_frugal else math.inf)
            gain: float = freed * (waits[root] + 0.01) ** self._policy.patience
            return (own + self._policy.neighbours * near) / gain

        # What the steps on hand wait for goes last, or they might drop each other's operands.
        awaited = {flow.roots[name] for index in self._pending for name in flow.steps[index].reads}
        losses = {root: loss(root) for root in waits if root not in awaited}
        victim = min(losses, key=losses.__getitem__, default=None)
        if victim is None or losses[victim] == math.inf or self._visits > _MAX_VISITS:
            raise _Stuck
        self._drop(victim)

    def _next_read(self, name: str, wanted_at: dict[str, float]) -> float:
        reads, kept = self._reads_left[name], self._kept_until.get(name, -1)
        at = min(reads[-1] if reads else math.inf, wanted_at.get(name, math.inf))
        return min(at, kept) if kept > self._now else at

    def _wanted_for_dropped(self) -> tuple[dict[str, float], dict[str, float]]:
        """When each tensor is next needed to make a dropped one, and what making that costs."""
        flow = self._flow
        absent, pending = set(self._dropped), list(self._dropped)
        while pending:
            for name in flow.steps[flow.producer[pending.pop()]].reads:
                if name not in self._present and name not in absent:
                    absent.add(name)
                    pending.append(name)
        self._visits += 2 * len(absent)
        wanted_at: dict[str, float] = {}
        costs: defaultdict[str, float] = defaultdict(float)
        for name in sorted(absent, key=flow.producer.__getitem__, reverse=True):
            step, reads = flow.steps[flow.producer[name]], self._reads_left[name]
            at = min(reads[-1] if reads else math.inf, wanted_at.get(name, math.inf))
            for operand in step.reads:
                wanted_at[operand] = min(at, wanted_at.get(operand, math.inf))
                costs[operand] = max(costs[operand], costs[name] + step.cost)
        return wanted_at, costs

    def _cost_again(self, root: str, known: dict[str, float]) -> float:
        """The costliest path to `root` from what is present; infinite if a step cannot repeat."""
        flow, pending = self._flow, [root]
        while pending:
            self._visits += 1
            step = flow.steps[flow.producer[pending[-1]]]
            absent = [name for name in step.reads if name not in self._present]
            if not step.can_repeat:
                known[pending.pop()] = math.inf
            elif unknown := [name for name in absent if name not in known]:
                pending += unknown
            else:
                known[pending.pop()] = step.cost + max(map(known.__getitem__, absent), default=0)
        return known[root]
