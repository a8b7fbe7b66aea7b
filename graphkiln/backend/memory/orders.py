"""Orders of a program's steps, without repeats, that often need less memory than the given one."""

from collections.abc import Sequence
from typing import NamedTuple

from graphkiln.backend.memory.schedules import Flow, Schedule

# How many of the steps that became ready last are weighed against each other.
_WINDOW = 16
# The beam is this wide, divided by the number of steps: a small program is searched in full.
_EFFORT = 3000


def orders(flow: Flow) -> list[Schedule]:
    """The given order first, and no order twice."""
    found = (range(len(flow.steps)), _by_beam_search(flow), _on_demand(flow))
    return list(map(list, dict.fromkeys(tuple(_measuring_early(flow, each)) for each in found)))


def _measuring_early(flow: Flow, order: Sequence[int]) -> Schedule:
    """ONNX Runtime takes a shape as soon as it can, whatever the order of the nodes."""
    place = {index: (now, 0) for now, index in enumerate(order)}
    for index in order:
        if (step := flow.steps[index]).is_measuring and step.reads:
            now, depth = place[flow.producer[step.reads[0]]]
            place[index] = now, depth + 1
    return sorted(order, key=place.__getitem__)


class _Start(NamedTuple):
    """The start of an order. Sets of steps are bits."""

    peak: int
    live: int
    done: int
    ready: tuple[int, ...]
    step: int
    before: "_Start | None"


def _by_beam_search(flow: Flow) -> Schedule:
    """Extend the starts that have the lowest peak so far, and then the fewest bytes alive."""
    count = len(flow.steps)
    producers = [{flow.producer[name] for name in step.reads} for step in flow.steps]
    users: dict[str, set[int]] = {root: {flow.producer[root]} for root in flow.roots.values()}
    for name, consumers in flow.consumers.items():
        users[flow.roots[name]].update(consumers)

    def after(start: _Start, index: int) -> _Start:
        step, done = flow.steps[index], start.done | 1 << index
        grown = start.live + sum(flow.sizes[name] for name in step.writes)
        touched = {flow.roots[name] for name in (*step.reads, *step.writes)} - flow.outputs
        freed = sum(flow.sizes[r] for r in touched if all(done >> user & 1 for user in users[r]))
        consumers = sorted({each for name in step.writes for each in flow.consumers[name]})
        new = (
            each for each in consumers if all(done >> producer & 1 for producer in producers[each])
        )
        ready = (*new, *(each for each in start.ready if each != index))
        return _Start(max(start.peak, grown), grown - freed, done, ready, index, start)

    if not 0 < count <= _EFFORT * 3:
        return list(range(count))
    beam = [_Start(0, 0, 0, tuple(i for i in range(count) if not producers[i]), -1, None)]
    for _ in range(count):
        longer = (after(start, index) for start in beam for index in start.ready[:_WINDOW])
        best: dict[int, _Start] = {}
        for start in sorted(longer, key=lambda each: each[:2]):
            best.setdefault(start.done, start)
        beam = list(best.values())[: max(_EFFORT // count, 1)]
    order, last = [], beam[0]
    while last.before is not None:
        order.append(last.step)
        last = last.before
    return order[::-1]


def _on_demand(flow: Flow) -> Schedule:
    """Depth first from the results, and first the operand that needs most beyond its size."""
    needs: list[int] = []
    operands = []
    for step in flow.steps:
        made = {flow.producer[name]: flow.sizes[flow.roots[name]] for name in step.reads}
        operands.append(sorted(made, key=lambda index: (made[index] - needs[index], -index)))
        held, need = 0, 0
        for index in operands[-1]:
            held, need = held + made[index], max(need, held + needs[index])
        needs.append(max(need, held + sum(flow.sizes[name] for name in step.writes)))
    order: dict[int, None] = {}
    ends = [i for i, s in enumerate(flow.steps) if not any(flow.consumers[n] for n in s.writes)]
    pending = ends[::-1]
    while pending:
        missing = next((i for i in operands[pending[-1]] if i not in order), None)
        if missing is None:
            order[pending.pop()] = None
        else:
            pending.append(missing)
    return list(order)
