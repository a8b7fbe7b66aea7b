"""Find inputs that take every branch and enter every loop of the original, or say why none does.

A copy of the model reports the subgraphs that a run has entered. For one that no test has, the
condition is solved if it depends on sizes, and tried with the model's own constants otherwise.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from graphkiln.analysis.shapes import Dim, Facts, dims
from graphkiln.ir import protos, walk
from graphkiln.ir.operators import VIEWS
from graphkiln.ir.save import save_proto, to_proto
from graphkiln.ort.session import Feed, OrtError
from graphkiln.report import Unreached
from graphkiln.verification.edges import stirring_plans
from graphkiln.verification.inputs import ABSENT, LADDER, Generator, Plan, elements, outcomes
from graphkiln.verification.relations import Shapes, differences_in, spell_shapes
from graphkiln.verification.roles import Sources, owners_in, sources_of
from graphkiln.verification.running import Runnable
from graphkiln.verification.sizing import Group, crossing, resized, size_of
from graphkiln.verification.values import Style, numbers_in

_ENTERED = "graphkiln/entered"
_FAILED_IN = re.compile(r"graphkiln/in/(\d+)/")
_MAX_FAILURES = 8
_NO_WORK = VIEWS | {"Constant", "Identity"}


@dataclass(frozen=True, eq=False)
class Branch:
    """A branch of an If, or the body of a Loop or a Scan."""

    number: int
    node: ir.Node
    attribute: str
    graph: ir.Graph
    parent: "Branch | None"

    @property
    def place(self) -> str:
        """Its name in a message."""
        return f"the {self.attribute} of {walk.describe(self.node)}"

    @property
    def path(self) -> list["Branch"]:
        """The branches that it lies in, and itself."""
        return [*(self.parent.path if self.parent else ()), self]

    def condition(self, facts: Facts) -> Dim | None:
        """A number that is not zero just if the node enters it, where sizes alone decide that."""
        given = [facts.of(value).content for value in self.node.inputs[:2] if value is not None]
        if self.node.op_type == "If" and given[0]:
            return given[0][0] if self.attribute == "then_branch" else 1 - given[0][0]
        if self.node.op_type == "Loop" and ((0,) in given or all(given)):
            return dims.product(dims.maximum(each[0], 0) for each in given if each)
        return None


class Coverage(NamedTuple):
    """The subgraphs that no test has entered."""

    unreached: Sequence[Unreached] = ()
    doubt: str | None = None
    """Set if some input might enter one of them."""


def branches_of(graph: ir.Graph) -> list[Branch]:
    """Those that can be traced, outer ones first."""
    found: list[Branch] = []
    version = graph.opset_imports.get("", 0)

    def visit(inner: ir.Graph, parent: Branch | None) -> None:
        for node in inner:
            # Scan's states had a batch axis before opset 9.
            if node.op_type in ("If", "Loop", *["Scan"] * (version >= 9)) and not node.domain:
                for name in ("then_branch", "else_branch") if node.op_type == "If" else ("body",):
                    body = node.attributes[name].as_graph()
                    found.append(Branch(len(found), node, name, body, parent))
                    visit(body, found[-1])

    visit(graph, None)
    return found


def write_tracer(model: ir.Model, branches: Sequence[Branch], path: Path) -> None:
    """Save a copy with one more output, which counts how often each branch was entered."""
    proto, count = to_proto(model), len(branches)
    numbers = {(walk.first_output(each.node), each.attribute): each.number for each in branches}
    names = (f"{_ENTERED}/{number}" for number in itertools.count())

    def declared(name: str) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [count])

    def counts(number: int | None) -> onnx.NodeProto:
        tensor = onnx.numpy_helper.from_array((np.arange(count) == number).astype(np.float32))
        return onnx.helper.make_node("Constant", [], [next(names)], value=tensor)

    def trace(graph: onnx.GraphProto, number: int | None, carried: list[str]) -> str:
        own, zeros = counts(number), counts(None)
        parts = [own.output[0], *carried]
        for index, node in enumerate(graph.node):
            node.name = f"{index}" if number is None else f"graphkiln/in/{number}/{index}"
            key = next(filter(None, node.output), "")
            if not (bodies := [each for each in node.attribute if (key, each.name) in numbers]):
                continue
            parts.append(next(names))
            if node.op_type == "If":
                node.output.extend([""] * (len(bodies[0].g.output) - len(node.output)) + parts[-1:])
                for each in bodies:
                    each.g.output.append(declared(trace(each.g, numbers[key, each.name], [])))
                continue
            # The counts go round as the first of the carried values.
            body, state, is_loop = bodies[0].g, next(names), node.op_type == "Loop"
            node.input.extend([""] * (2 * is_loop - len(node.input)))
            node.input.insert(2 * is_loop, zeros.output[0])
            node.output.insert(0, parts[-1])
            body.input.insert(2 * is_loop, declared(state))
            body.output.insert(is_loop, declared(trace(body, numbers[key, "body"], [state])))
        total = onnx.helper.make_node("Sum", parts, [_ENTERED if number is None else next(names)])
        protos.keep_nodes(graph, [own, zeros, *graph.node, total])
        return str(total.output[0])

    proto.graph.output.append(declared(trace(proto.graph, None, [])))
    save_proto(proto, path, external=True)


class _Pruned(Facts):
    """What holds if no run takes the subgraphs in `closed`, nor one whose condition is false."""

    closed: frozenset[ir.Graph] = frozenset()

    def infer(self, node: ir.Node) -> None:
        super().infer(node)
        if node.op_identifier() == ("", "If", ""):
            sides = [node.attributes[name].as_graph() for name in ("else_branch", "then_branch")]
            known = self.of(node.inputs[0]).content
            sides = [sides[bool(known[0])]] if known and isinstance(known[0], int) else sides
            if len(live := [side for side in sides if side not in self.closed]) == 1:
                self.assume(dict(zip(node.outputs, map(self.of, live[0].outputs), strict=False)))


class Explorer:
    """Makes `keep` accept inputs that enter further branches. It spends `tries` on each."""

    def __init__(
        self,
        generator: Generator,
        branches: Sequence[Branch],
        tracer: Runnable,
        keep: Callable[[Feed], bool],
        tries: int,
    ) -> None:
        self._generator, self._branches, self._tracer = generator, branches, tracer
        self._keep, self._tries, self._left = keep, tries, 8 * tries
        self._owners = owners_in(generator.facts.root)
        self._entered: set[int] = set()
        self._plans: dict[int, list[Plan]] = {}
        self._failed: set[int] = set()
        self._closed: dict[Branch, str] = {}
        self._facts = self._infer()

    def explore(self, tests: Sequence[tuple[Plan | None, Feed]]) -> Coverage:
        """Start from the `tests` so far. Samples have no plan."""
        generated = [(plan, feed) for plan, feed in tests if plan is not None]
        # A branch that has only computed on empty tensors has shown nothing.
        filled = [
            t for t in generated if all(map(math.prod, t[0].shapes.values())) or t is generated[0]
        ]
        doubts: dict[Branch, str] = {}
        # Samples come last, or no input would be generated for a branch that one of them takes.
        for some in (filled, [(None, feed) for plan, feed in tests if plan is None]):
            for plan, feed in some:
                self._note(plan, self._trace(feed) or set())
            for branch in self._branches:
                is_met = branch.parent is None or branch.parent.number in self._entered
                is_settled = (
                    branch.number in self._entered or branch in doubts or branch in self._closed
                )
                if is_met and not is_settled and (doubt := self._pursue(branch)):
                    doubts[branch] = doubt
        reasons = {
            b: r for b, r in (self._closed | doubts).items() if b.number not in self._entered
        }
        unreached = [
            Unreached(place=branch.place, reason=reason, nodes=node_names(walk.nodes(branch.graph)))
            for branch, reason in reasons.items()
        ]
        open_ = (f"no test takes {b.place}: {reasons[b]}" for b in doubts if b in reasons)
        return Coverage(unreached, next(open_, None))

    def _infer(self) -> Facts:
        facts = _Pruned.of_model(self._generator.facts.model)
        assert isinstance(facts, _Pruned)
        facts.closed = frozenset(branch.graph for branch in self._closed)
        facts.infer_graph(facts.root)
        return facts

    def _trace(self, feed: Feed) -> set[int] | None:
        try:
            (counts,) = self._tracer.run([_ENTERED], feed)
        except OrtError as error:
            self._failed.update(map(int, _FAILED_IN.findall(str(error))))
            return None
        return set(np.flatnonzero(counts).tolist())

    def _note(self, plan: Plan | None, entered: set[int]) -> None:
        self._entered |= entered
        for number in (-1, *entered) if plan is not None else ():
            assert plan is not None
            self._plans.setdefault(number, []).append(plan)

    def _try(self, plan: Plan) -> bool:
        """Whether the original runs."""
        self._left -= 1
        entered = self._trace(feed := self._generator.feed(plan))
        if entered and (new := entered - self._entered) and self._keep(feed):
            self._note(plan, entered)
            self._repeat(plan, new)
        return entered is not None

    def _repeat(self, plan: Plan, numbers: set[int]) -> None:
        """Enter these branches once more with other values, since one sign may hide a fault."""
        for style in (Style.WIDE, Style.POSITIVE, Style.NEGATIVE):
            feed = self._generator.feed(plan._replace(style=style, scale=plan.scale or 1))
            is_new = style is not plan.style and numbers <= (self._trace(feed) or set())
            if is_new and self._keep(feed):
                return

    def _pursue(self, branch: Branch) -> str | None:
        """Enter `branch` or close it; failing both, say what to do."""
        condition = branch.condition(self._facts)
        decided_by = branch.node.inputs if branch.node.op_type == "Scan" else branch.node.inputs[:2]
        sources = sources_of(decided_by, self._owners, self._facts, constants=True)
        is_fixed = not (sources.by_value or sources.is_measured or sources.is_random)
        if condition == 0 or is_fixed:
            self._closed[branch] = "its condition never holds"
            return None
        bases = self._plans.get(branch.parent.number if branch.parent else -1, [])
        if not bases:
            return "give a sample that does"
        axes, base = self._generator.axes, min(bases, key=lambda plan: elements(plan.shapes))
        if condition is not None and axes.evaluation(base.shapes).size(condition) is not None:
            return self._pursue_sizes(branch, bases[0], condition)
        by_value, by_size = self._other_values(bases[0], sources), self._other_sizes(base, sources)
        both = (plan for pair in itertools.zip_longest(by_value, by_size) for plan in pair if plan)
        for plan in itertools.islice(both, max(min(self._tries, self._left), 0)):
            self._try(plan)
            if branch.number in self._entered:
                return None
        if branch.number in self._failed:
            return self._close_as_failing(branch)
        if not sources.by_value and not sources.is_random:
            if all(node.op_type in _NO_WORK for node in walk.nodes(branch.graph)):
                self._closed[branch] = "it computes nothing, and no size that was tried takes it"
                return None
            return "it depends on sizes; give a sample that does"
        names = ", ".join(sorted(repr(value.name) for value in sources.by_value)[:4])
        return f"it depends on {names or 'random numbers'}; give a sample that does"

    def _close_as_failing(self, branch: Branch) -> str | None:
        self._closed[branch] = "the original fails on every input that was tried and takes it"
        self._facts = self._infer()
        return None

    def _pursue_sizes(self, branch: Branch, base: Plan, condition: Dim) -> str | None:
        axes, failures, too_large = self._generator.axes, 0, None
        for shapes in self._solutions(branch, base.shapes, condition):
            if axes.is_huge(shapes):
                too_large = too_large or shapes
                continue
            plans = [Plan(shapes, style, base.decision) for style in (base.style, Style.TIMID)]
            failures += not (axes.can_run(shapes) and any(map(self._try, plans)))
            if branch.number in self._entered:
                return None
            if failures == _MAX_FAILURES:
                break
        if failures:
            return self._close_as_failing(branch)
        if too_large is not None:
            return f"it takes inputs as large as {spell_shapes(too_large)}; give such a sample"
        return "it depends on sizes; give a sample that does"

    def _solutions(self, branch: Branch, start: Shapes, condition: Dim) -> Iterator[Shapes]:
        """Shapes near `start` for which the conditions of `branch`, and those round it, hold."""
        axes = self._generator.axes
        conditions = [c for each in branch.path if (c := each.condition(self._facts)) is not None]
        gaps, groups = [condition, *differences_in([condition])], axes.groups_in([condition])

        def sizes(group: Group) -> list[int]:
            def edge(gap: Dim) -> int | None:
                return crossing(lambda n: axes.evaluation(resized(start, group, n)).size(gap))

            edges = sorted({each for each in map(edge, gaps) if each is not None})
            rounded = [-(-(n + 1) // unit) * unit for n in edges for unit in (8, 32, 64)]
            near = [n + step for step in (0, 1, -1) for n in edges if n + step >= 0]
            own = size_of(start, group)
            beyond = [2 * n for n in edges] + [own + 1, 2 * own]
            return list(dict.fromkeys([*near, *rounded, *beyond, *sorted(LADDER), own]))

        options = {group: sizes(group) for group in groups[:4]}
        singles = ({group: n} for group, own in options.items() for n in own)
        nearest = itertools.product(*(own[:4] for own in options.values()))
        together = (dict(zip(options, each, strict=True)) for each in nearest)
        alike = (dict.fromkeys(options, n) for n in sorted(LADDER))
        lone: list[Group] = [(axis,) for group in options if len(group) > 1 for axis in group]
        apart = ({group: 1} for group in lone)
        seen: list[Shapes] = []
        within = [each.graph for each in branch.path]
        changes: Iterator[dict[Group, int]] = itertools.chain(singles, together, alike, apart)
        for change in changes:
            shapes = start
            for group, size in change.items():
                shapes = resized(shapes, group, size)
            if not axes.evaluation(shapes).size(condition):
                continue
            for held in ([axis for group in change for axis in group], []):
                at = axes.evaluation(solved := axes.solve(shapes, held, within))
                if solved not in seen and all(at.size(each) != 0 for each in conditions):
                    seen.append(solved)
                    yield solved

    def _other_values(self, base: Plan, sources: Sources) -> Iterator[Plan]:
        generator = self._generator
        names = [name for name, value in generator.inputs.items() if value in sources.by_value]
        marks, choices = numbers_in(sources.landmarks)[:6], []
        for name in names:
            value, role = generator.inputs[name], generator.roles[name]
            own = outcomes(value, role, sources.landmarks[:6])
            if value.dtype is not None and value.dtype.is_floating_point() and not role.sets_sizes:
                own += [0, 1, *marks]
            elif role.index_limit:
                own += [n for n in (*marks, 0) if 0 <= n < role.index_limit]
            choices.append([(name, ABSENT)] * isinstance(value.type, ir.OptionalType))
            choices[-1] += [(name, each) for each in own]
        # With a scale of zero, a chosen value fills its input exactly.
        singles = (
            base._replace(decision={**base.decision, pair[0]: pair[1]}, scale=0)
            for pairs in itertools.zip_longest(*choices)
            for pair in pairs
            if pair
        )
        stirred = (
            base._replace(style=each.style, scale=each.scale, decision=self._others(base, names))
            for each in (stirring_plans(generator) if names else ())
        )
        yield from (p for pair in itertools.zip_longest(singles, stirred) for p in pair if p)
        rng = np.random.default_rng(0)
        while names or sources.is_random:
            mixed = dict(each[rng.integers(len(each))] for each in choices if each)
            yield base._replace(decision={**base.decision, **mixed})
            yield base._replace(style=Style.WIDE, decision=self._others(base, names))

    @staticmethod
    def _others(base: Plan, names: Sequence[str]) -> Mapping[str, object]:
        return {name: choice for name, choice in base.decision.items() if name not in names}

    def _other_sizes(self, base: Plan, sources: Sources) -> Iterator[Plan]:
        axes = self._generator.axes
        marks = [int(n) for n in numbers_in(sources.landmarks)[:6] if 1 < n < 1 << 20]
        sizes = [n + step for step in (1, 0) for n in marks] + [1, 2, 3, 16, 64, 256]
        sizes += [n * m for n, m in itertools.combinations_with_replacement(marks, 2)]
        for size in dict.fromkeys(sizes) if sources.is_measured else ():
            for group in axes.groups[::-1][:4]:
                shapes = axes.solve(resized(base.shapes, group, size), group)
                if axes.can_run(shapes) and not axes.is_huge(shapes):
                    yield Plan(shapes, base.style, base.decision)


def node_names(nodes: Iterator[ir.Node] | Sequence[ir.Node]) -> list[str]:
    """For the report: each node's name, or else its output's."""
    return [node.name or walk.first_output(node) for node in nodes]
