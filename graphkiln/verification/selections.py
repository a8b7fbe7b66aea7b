"""Find the sides of a Where that no test selects. What is computed for one alone stays unseen."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from graphkiln.ir import walk
from graphkiln.ort.session import Feed, OrtError
from graphkiln.report import Unreached
from graphkiln.verification.branches import Coverage, node_names
from graphkiln.verification.hiding import Flow
from graphkiln.verification.running import Runnable

Side = tuple[ir.Node, bool]
"""A Where, and a value of its condition."""


def sides_of(model: ir.Model) -> list[Side]:
    """Those of the main graph that the inputs' values decide."""
    live = Flow(model).live
    choices = (node for node in model.graph if node.op_type == "Where" and not node.domain)
    return [(n, side) for n in choices if _condition(n) in live for side in (True, False)]


def computed_conditions(sides: Iterable[Side]) -> list[str]:
    """The tensors that a session must show, for `explore` to follow these sides."""
    return list(dict.fromkeys(_condition(n) for n, _ in sides if walk.producer(n.inputs[0])))


def explore(
    model: ir.Model,
    observer: Runnable,
    tests: Sequence[Feed],
    others: Iterable[Feed],
    keep: Callable[[Feed], bool],
) -> Coverage:
    """Give `keep` those of `others` that select a side which `tests` do not."""
    left = sides_of(model)
    names = computed_conditions(left)

    def not_selected(feed: Feed) -> list[Side]:
        try:
            values = feed | dict(zip(names, names and observer.run(names, feed), strict=True))
        except OrtError:
            return left
        return [(n, side) for n, side in left if not np.any(values.get(_condition(n)) == side)]

    for feed in tests:
        left = left and not_selected(feed)
    for feed in others if left else ():
        if len(fewer := not_selected(feed)) < len(left) and keep(feed) and not (left := fewer):
            break
    live = Flow(model).live
    unreached = [
        Unreached(
            place=f"the {str(side).lower()} side of {walk.describe(node)}",
            reason="no input that was tried selects it",
            nodes=node_names(hidden),
        )
        for node, side in left
        if (hidden := _only_for(node, side, live))
    ]
    doubts = (f"no test selects {each.place}; give a sample that does" for each in unreached)
    return Coverage(unreached, next(doubts, None))


def _condition(node: ir.Node) -> str:
    return (node.inputs[0] and node.inputs[0].name) or ""


def _only_for(choice: ir.Node, side: bool, live: set[str]) -> list[ir.Node]:
    """The nodes that compute on the inputs' values, and whose results only this side reads."""
    found, pending = list[ir.Node](), [choice.inputs[1 if side else 2]]
    while pending:
        value = pending.pop()
        is_own = value is not None and value.name in live and walk.sole_consumer(value) is not None
        if is_own and (node := walk.producer(value)) is not None and node not in found:
            found.append(node)
            pending += node.inputs
    return found
