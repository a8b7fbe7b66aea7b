"""Find the matches of users' patterns. This changes nothing."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.errors import invalid_options
from graphkiln.ir import walk
from graphkiln.ir.operators import is_random
from graphkiln.pattern_format import data
from graphkiln.patterns.matcher import BoundedMatcher, Miss, TooManySteps
from graphkiln.patterns.parameters import parameters
from graphkiln.patterns.translate import Translation
from graphkiln.rewrite.outline import Slot
from graphkiln.rewrite.pattern import Op, root_operators

MAX_STEPS_AT_A_NODE = 50_000
_STEPS, _STEPS_PER_NODE = 2_000_000, 200
# A match that was refused is nearer than any that is incomplete.
_COMPLETE = 1000


class Match(NamedTuple):
    """The nodes that a pattern covers, and where its wildcards and constants are read."""

    facts: Facts
    root: ir.Node
    nodes: frozenset[ir.Node]
    parameters: list[list[Slot]]


@dataclass
class Findings:
    """What came of one pattern."""

    pattern: data.Pattern
    matches: list[Match] = field(default_factory=list)
    refused: int = 0
    nearest: Miss | None = None


class Search:
    """Gives each pattern in turn what the earlier ones have left of the graphs of `scopes`."""

    def __init__(self, scopes: Sequence[Facts]) -> None:
        self._scopes = [(facts, list(walk.nodes(facts.root))) for facts in scopes]
        self._taken: dict[ir.Node, data.Pattern] = {}
        self._steps = _STEPS + _STEPS_PER_NODE * sum(len(nodes) for _, nodes in self._scopes)

    def find(self, pattern: data.Pattern) -> Findings:
        """Match from the last node to the first, so that an optional tail is taken if it can be."""
        found, translation = Findings(pattern), Translation(pattern)
        roots = {name for each in root_operators(translation.root) for name in each.op_types}
        for facts, nodes in self._scopes:
            matcher = BoundedMatcher(facts)
            matcher.nearest = found.nearest
            for node in reversed(nodes):
                is_own = node in self._taken and self._taken[node] is pattern
                if node.op_type in roots and node.outputs and not is_own:
                    with self._allowance(matcher, pattern, node):
                        self._try(matcher, translation, node, found)
            found.nearest = matcher.nearest
        found.matches.reverse()
        if not found.matches:
            self._try_other_roots(translation, roots, found)
        return found

    @contextlib.contextmanager
    def _allowance(
        self, matcher: BoundedMatcher, pattern: data.Pattern, node: ir.Node
    ) -> Iterator[None]:
        matcher.steps_left = given = min(MAX_STEPS_AT_A_NODE, self._steps)
        try:
            yield
        except (TooManySteps, RecursionError):
            message = (
                f"pattern {pattern.name!r}: matching it takes too many steps, at "
                f"{walk.describe(node)}; give it fewer alternatives and commutative operators"
            )
            raise invalid_options(message) from None
        self._steps -= given - matcher.steps_left

    def _try(
        self, matcher: BoundedMatcher, translation: Translation, root: ir.Node, found: Findings
    ) -> None:
        is_refused = False
        for bound in matcher.matches(translation.root, root):
            nodes = [node for key, node in bound.items() if isinstance(key, Op)]
            leaves = [bound[name] for name in translation.leaves if name in bound]
            matcher.steps_left -= len(nodes)
            if (reason := self._objection(root, nodes, leaves)) is None:
                slots = parameters(translation.root, root, bound)
                found.matches.append(Match(matcher.facts, root, frozenset(nodes), slots))
                self._taken |= dict.fromkeys(nodes, found.pattern)
                return
            is_refused = True
            matcher.miss(bound, _COMPLETE, reason.__str__)
        found.refused += is_refused and root not in self._taken

    def _objection(self, root: ir.Node, nodes: list[ir.Node], leaves: list[ir.Value]) -> str | None:
        """Why these nodes cannot become one call."""
        members = set(nodes)
        for node in nodes:
            if node in self._taken:
                owner = self._taken[node].name
                return f"pattern {owner!r} has already taken {walk.describe(node)}"
            if is_random(node) or not any(value.name for value in node.outputs):
                return f"{walk.describe(node)} draws random numbers, or has no output"
            if node.overload:
                return f"ONNX Runtime cannot call the overload of {walk.describe(node)} from within"
            if node.graph is not root.graph:
                return f"{walk.describe(node)} lies outside the subgraph"
        for value in leaves:
            if value.producer() in members:
                return f"it would make a cycle: {value.name!r} is both its input and its own work"
        for value in (value for node in nodes if node is not root for value in node.outputs):
            if value.is_graph_output():
                return f"its inner value {value.name!r} is an output of the graph"
            for consumer in walk.consumers(value):
                if consumer not in members:
                    cycle = ", which feeds the match: a cycle" if _feeds(consumer, members) else ""
                    outsider = walk.describe(consumer)
                    return f"its inner value {value.name!r} is read by {outsider}{cycle}"
        return None

    def _try_other_roots(self, translation: Translation, roots: set[str], found: Findings) -> None:
        """The nearest miss may have all but the last operator."""
        tails = [replace(each, attributes={}) for each in root_operators(translation.root)]
        wanted = " or ".join(sorted(roots))
        for facts, nodes in self._scopes:
            matcher = BoundedMatcher(facts)
            matcher.steps_left = MAX_STEPS_AT_A_NODE + 10 * len(nodes)
            others = (node for node in nodes if node.op_type not in roots and node.outputs)
            with contextlib.suppress(TooManySteps, RecursionError):
                for node, tail in itertools.product(others, tails):
                    loose = replace(tail, op_types=frozenset({node.op_type}), domain=node.domain)
                    bound = next(matcher.matches(loose, node), {})
                    count = sum(isinstance(key, Op) for key in bound) - 1
                    if count > (found.nearest.nearness if found.nearest else 0):
                        reason = f"{walk.describe(node)} stands where {wanted} should"
                        found.nearest = Miss(count, node, count, reason)


def _feeds(node: ir.Node, members: set[ir.Node]) -> bool:
    """Whether a member is among the first consumers of `node`. It only words a reason."""
    consumers = (consumer for value in node.outputs for consumer in walk.consumers(value))
    return not members.isdisjoint(itertools.islice(consumers, 64))
