"""Compare the tensors behind an output that shows too little by itself.

Both models are cut at those tensors. What comes before a cut is compared there. What comes after it
is given the original's values in both, so a near tie falls the same way, and noise does not add
up. If the output is still empty or constant, the cuts are given made-up values to move it.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphkiln.ir import walk
from graphkiln.ir.load import load
from graphkiln.ir.tensors import Array
from graphkiln.ort.session import Feed, OrtError
from graphkiln.report import OutputCheck, Unreached
from graphkiln.verification.branches import node_names
from graphkiln.verification.cutting import ModelFile, Subject, given
from graphkiln.verification.evidence import ALL_NAN, EMPTY, dullness
from graphkiln.verification.expectation import Expectation, Finding, Test
from graphkiln.verification.hiding import AMPLIFYING, DISCRETE, Flow, has_weights, is_read_exactly
from graphkiln.verification.roles import marks_of, size_sources
from graphkiln.verification.running import is_numeric, outputs_of
from graphkiln.verification.values import numbers_in

_MAX_TENSORS = 200
_GIVE_A_SAMPLE = "give a sample on which it is not"


class Weak(NamedTuple):
    """The outputs that show too little."""

    dull: Mapping[str, str]
    """Those that a constant would match, with what they always are."""
    noisy: Mapping[str, Finding]
    coarse: Collection[str]
    """Labels or truth values that a large computation ends in."""


@dataclass
class Insight:
    """What the inner tensors have shown."""

    faults: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    outputs: dict[str, OutputCheck] = field(default_factory=dict)
    """The noisy outputs that match once the noise before them is cut off."""
    inner: dict[str, OutputCheck] = field(default_factory=dict)
    unreached: list[Unreached] = field(default_factory=list)


class _Trial(NamedTuple):
    """The original with some cuts."""

    cuts: dict[str, np.dtype[np.generic]]
    true: Expectation
    made_up: Expectation
    """Tests in which the cuts have values that the original did not compute."""


class Interior:
    """The inside of the original at `path`. `tests` are those of `whole` that are run again."""

    def __init__(
        self, file: ModelFile, path: Path, work: Path, whole: Expectation, tests: Sequence[Test]
    ) -> None:
        self._file, self._whole, self._tests = file, whole, tests
        self._model = load(path, work).model
        self._flow = Flow(self._model)
        self._outputs = {value.name or "": value for value in self._model.graph.outputs}
        self._trials: dict[object, _Trial] = {}
        self._varying: dict[str, set[str]] = {}

    def examine(self, weak: Weak, subject: Subject | None, *, is_ours: bool) -> Insight:
        """Compare `subject`. If it `is_ours`, tensors of one name must have one value."""
        insight = Insight()
        if weak.dull:
            self._examine_dull(weak.dull, subject, insight, is_ours)
        if weak.noisy or weak.coarse:
            self._examine_jumps(weak, subject, insight, is_ours)
        return insight

    def _examine_jumps(
        self, weak: Weak, subject: Subject | None, insight: Insight, is_ours: bool
    ) -> None:
        ends = [self._outputs[name] for name in (*weak.noisy, *weak.coarse)]
        left, tried = dict(weak.noisy), list[ir.Value]()
        for kinds in (DISCRETE | AMPLIFYING, DISCRETE) if left else (DISCRETE,):
            wanted = self._flow.before(ends, kinds)[:_MAX_TENSORS]
            if not wanted or wanted == tried:
                continue
            tried, (_, shared) = wanted, self._shared(wanted, subject)
            trial = self._trial(shared, wanted, ())
            if (found := self._compare(trial, trial.true, subject)) is None:
                continue
            insight.inner |= {name: found[name].check for name in trial.cuts}
            if fault := self._first_fault(found):
                is_proof = is_ours or any(not each.is_shown for each in left.values())
                (insight.faults if is_proof else insight.doubts).append(fault)
                return
            # Noise that a cut has taken out must have been seen before it, and not been lost there.
            if all(found[name].is_shown or not found[name].is_noisy for name in trial.cuts):
                for name in [n for n in left if not found[n].is_noisy or found[n].is_shown]:
                    if not found[name].suspicion:
                        insight.outputs[name] = found[name].check
                        del left[name]
            break
        for name, finding in left.items():
            if finding.suspicion:
                insight.faults.append(f"output {finding.suspicion}")
            elif not finding.is_shown:
                self._doubt_noise(name, insight)

    def _doubt_noise(self, name: str, insight: Insight) -> None:
        matched = {n for n, c in insight.inner.items() if c.passed and (c.max_rel_error or 0) < 0.1}
        nodes, ends = self._flow.walk_up([self._outputs[name]], lambda v: v.name in matched)
        reason = "a rounding error moves the original's own result too far"
        if ends:
            reason += f", though {ends[0].name!r} before it matches"
        insight.doubts.append(f"output {name!r} is lost in noise: {reason}; give a sample, or atol")
        insight.unreached.append(_hidden_by(name, "lost in noise", nodes))

    def _examine_dull(
        self, dull: Mapping[str, str], subject: Subject | None, insight: Insight, is_ours: bool
    ) -> None:
        varying = self._varying_before(dull)
        walks = {
            name: self._flow.walk_up([self._outputs[name]], lambda value: value.name in varying)
            for name in dull
        }
        wanted = [value for _, ends in walks.values() for value in ends]
        still = [node for nodes, _ in walks.values() for node in nodes]
        trial = self._trial(self._shared(wanted, subject)[1], wanted, still)
        found = self._compare(trial, trial.true, subject)
        if found is not None:
            insight.inner |= {name: found[name].check for name in trial.cuts}
            if fault := self._first_fault(found):
                insight.faults.append(f"{fault}; output {next(iter(dull))!r} hides that")
                return
        moved = self._compare(trial, trial.made_up, subject) if found is not None else None
        for name, how in dull.items():
            nodes, ends = walks[name]
            can_move = dullness(trial.true.values(name) + trial.made_up.values(name)) is None
            matches = moved is not None and not moved[name].fault and not moved[name].suspicion
            if can_move and matches:
                continue
            skipped, shared = self._shared(ends, subject if found is not None else None)
            is_compared = all(found and v.name in trial.cuts for v in shared)
            is_compared &= bool(shared) or how != EMPTY
            # Our rules may use what they know of a tensor's range, which made-up values ignore.
            is_excused = is_ours or not (skipped or can_move)
            is_heavy = any(has_weights(node, self._model) for node in (*nodes, *skipped))
            if is_heavy or how == ALL_NAN or not is_excused or not is_compared:
                cause = f", from {walk.describe(nodes[-1])} on" if nodes else ""
                what = f"output {name!r} is {how} on every input tried{cause}"
                if can_move and moved is not None:
                    what += f", and differs when {ends[0].name!r} is given other values"
                insight.doubts.append(f"{what}; {_GIVE_A_SAMPLE}")
            insight.unreached.append(_hidden_by(name, f"{how} in every test", [*nodes, *skipped]))

    def _varying_before(self, dull: Collection[str]) -> set[str]:
        """Of the tensors nearest to these outputs, those that a constant would not match."""
        if (key := repr(sorted(dull))) not in self._varying:
            nodes, _ = self._flow.walk_up(self._outputs[name] for name in dull)
            made = [value.name for node in nodes for value in node.outputs if value.name]
            values = self._observe(made[:_MAX_TENSORS])
            self._varying[key] = {
                name
                for name in made
                if name not in dull and (name not in values or dullness(values[name]) is None)
                if all(map(is_numeric, values.get(name, ())))
            }
        return self._varying[key]

    def _observe(self, names: Sequence[str]) -> dict[str, list[Array]]:
        """What the original computes for these tensors in each test."""
        try:
            session = self._file.open_cut(dict.fromkeys(names)) if names else None
            runs = [outputs_of(session, names, t.feed) for t in self._tests if session is not None]
        except OrtError:  # It cannot hand out a tensor of every type.
            return {}
        return {name: [run[index] for run in runs] for index, name in enumerate(names)}

    def _shared(
        self, wanted: Sequence[ir.Value], subject: Subject | None
    ) -> tuple[list[ir.Node], list[ir.Value]]:
        """The nearest tensors that `subject` has too, and the nodes between those and `wanted`."""
        names = subject.tensors if subject is not None and wanted else ()
        return self._flow.walk_up(wanted, lambda value: value.name in names)

    def _trial(
        self, shared: Sequence[ir.Value], wanted: Sequence[ir.Value], still: Sequence[ir.Node]
    ) -> _Trial:
        """Cut the original at `shared`. Tests are made up if there are `still` nodes to move."""
        names = [value.name or "" for value in shared[:_MAX_TENSORS]]
        if (key := (frozenset(names), bool(still))) in self._trials:
            return self._trials[key]
        seen = {n: v for n, v in self._observe(names).items() if all(map(is_numeric, v))}
        cuts = {name: values[0].dtype for name, values in seen.items()}
        exact = {given(value.name or "") for value in wanted if is_read_exactly(value)}
        true, made_up = (
            replace(
                self._whole.without_tests(),
                open_model=functools.partial(self._file.open_cut, cuts),
                names=list(dict.fromkeys([*cuts, *self._whole.names])),
                inner=cuts.keys() - self._outputs.keys(),
            )
            for _ in range(2)
        )
        feeds = [
            test.feed | {given(name): values[index] for name, values in seen.items()}
            for index, test in enumerate(self._tests if cuts else ())
        ]
        for test, feed in zip(self._tests, feeds, strict=False):
            true.tests.append(Test(test.label, feed, [], {*test.exact, *exact}))
        for feed in self._made_up(feeds, shared, still) if still and feeds else ():
            made_up.tests.append(Test("made-up values", feed, [], exact))
        for each in (true, made_up):
            each.settle()
        self._trials[key] = _Trial(cuts, true, made_up)
        return self._trials[key]

    def _made_up(
        self, feeds: Sequence[Feed], shared: Sequence[ir.Value], still: Sequence[ir.Node]
    ) -> Iterator[Feed]:
        """Values at the cuts that might move the `still` nodes, from their own constants too."""
        rng, sizing = np.random.default_rng(0), size_sources(self._model)
        free = [given(v.name or "") for v in shared if v not in sizing]
        inside = [each for node in still for each in (node, *walk.inside(node))]
        marks = numbers_in([mark for node in inside for mark in marks_of(node, node.inputs)[:8]])
        near = np.array([m * f + d for m in marks for f, d in ((1, 0), (2, 1), (2, -1))] or [1])
        draws: Sequence[Callable[[tuple[int, ...]], Array]] = (
            rng.random,
            lambda shape: rng.normal(0, 4, shape),
            lambda shape: 1e3 * rng.random(shape),
            lambda shape: -1e3 * rng.random(shape),
            lambda shape: rng.choice(near, shape),
            lambda shape: rng.choice(marks or [0], shape),
        )
        for index, draw in enumerate(draws):
            feed = dict(feeds[index % min(len(feeds), 3)])
            for name in (name for name in free if name in feed):
                shape, dtype = feed[name].shape, feed[name].dtype
                with np.errstate(all="ignore"):
                    drawn = rng.random(shape) < index / 5 if dtype.kind == "b" else draw(shape)
                    feed[name] = np.asarray(drawn).astype(dtype)
                if dtype.kind in "iu":  # Integer division by zero kills the process.
                    feed[name] = np.where(feed[name] == 0, dtype.type(1), feed[name])
            yield feed

    def _compare(
        self, trial: _Trial, tests: Expectation, subject: Subject | None
    ) -> dict[str, Finding] | None:
        """None if `subject` cannot be cut so: it may use a name for a tensor of another kind."""
        if subject is None or not tests.tests:
            return None
        try:
            actual = tests.run(subject.open_cut(trial.cuts))
        except OrtError:
            return None
        for test, outputs in zip(tests.tests, actual, strict=True):
            for want, got in zip(test.expected[: len(trial.cuts)], outputs, strict=False):
                if not is_numeric(got) or (want.dtype, want.ndim) != (got.dtype, got.ndim):
                    return None
        return tests.judge(actual)

    def _first_fault(self, found: Mapping[str, Finding]) -> str | None:
        faults = (
            f"{'output' if name in self._outputs else 'tensor'} {finding.fault}"
            for name, finding in found.items()
            if finding.fault
        )
        return next(faults, None)


def _hidden_by(output: str, how: str, nodes: Sequence[ir.Node]) -> Unreached:
    return Unreached(place=f"output {output!r}", reason=f"it is {how}", nodes=node_names(nodes))
