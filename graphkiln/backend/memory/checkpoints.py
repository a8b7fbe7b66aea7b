"""The schedule that meets a budget with the least work, as far as a bounded search finds it."""

from collections import Counter
from collections.abc import Callable, Iterator

from graphkiln.backend.memory.eviction import POLICIES, Policy, play
from graphkiln.backend.memory.orders import orders as candidate_orders
from graphkiln.backend.memory.schedules import Flow, Schedule

# These bound the improvement of a schedule that fits, in steps looked at.
_MAX_PRUNING = 3_000_000
_MAX_SPARING = 8_000
_MAX_SCANNING = 3_000
_FEW_STEPS = 120
_MAX_AIMS = 8

Measure = Callable[[Schedule], int]


class OverBudgetError(Exception):
    """No schedule was found. `lowest` is a budget for which one is."""

    def __init__(self, lowest: int) -> None:
        super().__init__(lowest)
        self.lowest = lowest


def within(flow: Flow, budget: int, footprint: Measure) -> Schedule:
    """The given order if it fits, else another, else one that repeats steps.

    `footprint` is the peak, with any gaps. The search is over peaks, and aims lower until it fits.
    """
    orders = candidate_orders(flow)
    for order in orders:
        if footprint(order) <= budget:
            return order
    orders.sort(key=flow.peak)
    target = min(budget, flow.peak(orders[0]) - 1)
    for _ in range(_MAX_AIMS):
        if (schedule := _cheapest(flow, orders, target)) is None:
            break
        if (size := footprint(schedule)) <= budget:
            return schedule
        # Gaps shrink faster than the peak does, so this goes half of the way.
        target = int(flow.peak(schedule) * min((1 + budget / size) / 2, 0.97))
    leanest = min([*orders, _leanest(flow, orders)], key=footprint)
    if footprint(leanest) > budget:
        raise OverBudgetError(footprint(leanest))
    return _pruned(flow, leanest, budget, footprint)


def _cheapest(flow: Flow, orders: list[Schedule], budget: int) -> Schedule | None:
    # A tighter budget may lead to a schedule that is better for this one too.
    shares = (1, 0.93, 0.85) if len(flow.steps) <= _FEW_STEPS else (1,)
    tried = [
        (_pruned(flow, schedule, budget, flow.peak), order, policy)
        for share in shares
        for schedule, order, policy in _fitting(flow, orders, int(share * budget))
    ]
    best = min(tried, key=lambda each: flow.work(each[0]), default=None)
    return None if best is None else _spare_the_costly(flow, budget, *best)


def _fitting(
    flow: Flow, orders: list[Schedule], budget: int
) -> Iterator[tuple[Schedule, Schedule, Policy]]:
    for order in orders if budget >= flow.floor() else ():
        for policy in POLICIES:
            if (schedule := play(flow, order, budget, policy)) is not None:
                yield schedule, order, policy


def _leanest(flow: Flow, orders: list[Schedule]) -> Schedule:
    """Bisect over budgets. The result does not depend on the budget that was asked for."""
    best, floor = orders[0], flow.floor()
    # A budget may work where a larger one does not, so a grid is tried first, from below.
    points = max(min(_MAX_SCANNING // len(best), 24), 1)
    grid = sorted({floor + (flow.peak(best) - floor) * i // points for i in range(points)})
    refused = floor - 1
    for budget in grid:
        if found := next(_fitting(flow, orders, budget), None):
            best = found[0]
            break
        refused = budget
    while (peak := flow.peak(best)) > floor:
        is_close = peak - refused <= peak // 50 + 1
        budget = peak - 1 if is_close else (refused + peak) // 2
        if found := next(_fitting(flow, orders, budget), None):
            best = found[0]
        elif is_close:
            break
        else:
            refused = budget
    return best


def _repeats(flow: Flow, schedule: Schedule) -> list[int]:
    """The steps that come again, those that cost most for their size first."""

    def density(index: int) -> float:
        step = flow.steps[index]
        return step.cost / (1 + sum(flow.sizes[name] for name in step.writes))

    counts = Counter(schedule)
    return sorted((i for i in counts if counts[i] > 1), key=lambda i: -density(i) * (counts[i] - 1))


def _pruned(flow: Flow, schedule: Schedule, budget: int, measure: Measure) -> Schedule:
    """Keep a tensor instead of making it again, wherever there is room for that."""
    tries = _MAX_PRUNING // len(POLICIES) // len(schedule)
    for index in _repeats(flow, schedule):
        for turn in reversed(range(1, schedule.count(index))):
            places = [now for now, each in enumerate(schedule) if each == index]
            if turn < len(places) and (tries := tries - 1) >= 0:
                fewer = flow.without_waste(schedule[: places[turn]] + schedule[places[turn] + 1 :])
                if measure(fewer) <= budget:
                    schedule = fewer
    return schedule


def _spare_the_costly(
    flow: Flow, budget: int, best: Schedule, order: Schedule, policy: Policy
) -> Schedule:
    """Make a checkpoint of one repeated tensor after another, and keep those that save work."""
    spared: set[str] = set()
    for index in _repeats(flow, best)[: min(16, _MAX_SPARING // len(best))]:
        more = spared.union(flow.steps[index].writes)
        if (schedule := play(flow, order, budget, policy, more)) is not None:
            schedule = _pruned(flow, schedule, budget, flow.peak)
            if flow.work(schedule) < flow.work(best):
                best, spared = schedule, more
    return best
