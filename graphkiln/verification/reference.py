"""The original's outputs on a set of inputs, and the check of any other model against them."""

import functools
import math
import pickle
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphkiln.analysis.decoders import Decoder
from graphkiln.analysis.shapes import Facts
from graphkiln.errors import Code, GraphkilnError, invalid_options
from graphkiln.ir.external import is_plain
from graphkiln.ir.load import Loaded, from_proto, load
from graphkiln.ir.read import text_syntax
from graphkiln.ir.save import save, to_proto
from graphkiln.ir.tensors import Array
from graphkiln.ort import kernels
from graphkiln.ort.session import Feed, OrtError, open_plain
from graphkiln.ort.values import from_output
from graphkiln.report import DIFFERENT, UNVERIFIED, VERIFIED, Verification
from graphkiln.rewrite import prepare
from graphkiln.runtime import capacity
from graphkiln.verification import branches, decoding, noise, quantised, seeding, selections
from graphkiln.verification.compare import Tolerance
from graphkiln.verification.cutting import ModelFile, Subject
from graphkiln.verification.edges import edge_plans, stirring_plans
from graphkiln.verification.error import has_content, relative_error
from graphkiln.verification.evidence import dullness
from graphkiln.verification.expectation import Expectation, Finding, Test
from graphkiln.verification.hiding import DISCRETE, Flow, has_weights, is_squashed
from graphkiln.verification.in_parts import SessionInParts
from graphkiln.verification.inputs import Generator, Plan
from graphkiln.verification.interior import Insight, Interior, Weak
from graphkiln.verification.relations import spell_shapes
from graphkiln.verification.running import Outputs, Runnable, outputs_of, plain_words
from graphkiln.verification.values import Style
from graphkiln.verification.yardstick import Yardstick, is_floats

__all__ = ["NOT_ASKED_FOR", "Reference", "Runnable"]

NOT_ASKED_FOR = Verification(verdict=UNVERIFIED, reason="verification was switched off")

LARGE_MODEL_BYTES = 512 << 20
"""Larger models are run a part at a time."""

_SMALL_MODEL_BYTES = 1 << 20
# How many further inputs are tried to reach one branch, or to move an output: if small, and if not.
_TRIES = {True: 96, False: 12}
_TYPICAL_GENERATIONS = 3


class Reference:
    """Runs the original, on the CPU with ONNX Runtime's optimiser off, and keeps the results."""

    def __init__(
        self,
        original: Loaded,
        work: Path,
        samples: Sequence[Feed],
        test_shapes: Mapping[str, Sequence[int]],
        *,
        keep: Sequence[str] = (),
        tests: int | None = None,
        empties: bool = True,
        tolerance: Tolerance = Tolerance(),  # noqa: B008
        metrics: Sequence[str] = (),
        measures: bool = False,
        threads: int | None = None,
    ) -> None:
        """`original` must be as it was loaded; nothing of it but its weights is kept.

        `tests` is how many usual inputs to generate. With 0, only the samples are run.
        Without `empties`, no generated input is empty, except for a cache.
        `metrics` are the entries of the option `error_metric`. If errors are to be measured,
        which `measures` says, inputs of a typical size make up for a lack of samples.
        """
        self.threads = threads and min(threads, capacity.cores())
        """Those of each run. A session may be built for more than this host has."""
        self.feeds: list[Feed] = []
        """The samples, then the usual generated inputs. Those for corner cases are not here."""
        self.samples = len(samples)
        self.seeds = seeding.choose_seeds(original.model)
        self.failure: str | None = None
        """If the original opens, but no input runs: the error."""
        self.generation: decoding.Generation | None = None
        """For a decoder with a KV cache: the prompt and the steps to time it on."""
        self._work, self._empties = work, empties
        self._path = self._runnable(original, keep)
        self._is_large = original.size > LARGE_MODEL_BYTES
        self._is_small = original.size < _SMALL_MODEL_BYTES
        self._refusal: str | None = None
        self._typical = range(0)
        self._coverage = branches.Coverage()
        graph = original.model.graph
        self._yardstick = Yardstick(metrics, graph)
        self._declared_zeros = prepare.declared_zeros(graph)
        self._expected = Expectation(
            functools.partial(self._open, self._path),
            [value.name or "" for value in graph.outputs],
            noise.weights_of(original),
            tolerance,
            quantised.steps_of(graph),
            squashed=[value.name or "" for value in graph.outputs if is_squashed(value)],
        )
        try:
            session = self._open(self._path)
        except OrtError as error:
            self._refusal = kernels.explain_refusal(error, original.path.name)
            return
        for number, feed in enumerate(samples, 1):
            if not self._record(session, feed):
                message = f"sample {number}: the original model fails on it: {self.failure}"
                raise GraphkilnError(Code.INVALID_SAMPLE, message)
        facts = Facts.inferred(_flat(original).model)
        self._note_outputs(facts)
        record = functools.partial(self._record, session)
        generator = Generator(facts, test_shapes, samples, record, is_small=self._is_small)
        if tests != 0:
            generator.generate(tests)
        generations = self._generations(generator, session) if tests is None else None
        usual = len(self._expected.tests)
        telling = sum(has_content(test.expected) for test in self._expected.tests[: self.samples])
        if measures and telling < 2 and generations is not None and not samples:
            for _ in range(_TYPICAL_GENERATIONS):
                generations.run(decoding.TYPICAL)
        elif measures and telling < 2:
            generator.generate_typical()
        self.feeds = self.all_feeds
        self._typical = range(usual, len(self.feeds))
        if test_shapes and not generator.accepted:
            shapes = spell_shapes(test_shapes)
            raise invalid_options(
                f"test_shapes: the original model fails at {shapes}: {self.failure}"
            )
        self._add_corner_cases(generator, session, edges=tests is None)
        if test_shapes:  # A branch may need other sizes.
            generator = generator.without_given_shapes()
        self._take_branches(generator, session)
        if self._is_small and tests != 0:
            self._select_sides(generator, session)
        if self.feeds:
            self.failure = None
        if seeding.count(self._path):  # The inputs that failed have used up random numbers.
            self._expected.settle()
        if metrics:
            self._yardstick.fit(self._expected.tests[: len(self.feeds)], self.samples)

    def _generations(self, generator: Generator, session: Runnable) -> decoding.Generations | None:
        """If the model is a decoder that takes steps, test those too."""
        if not generator.accepted or (decoder := Decoder.of(generator.facts.root)) is None:
            return None
        expected = self._expected
        expected.caches = decoder.caches
        generations = decoding.Generations(
            decoder,
            generator.without_given_shapes(),
            lambda feed: expected.tests[-1] if self._record(session, feed) else None,
            lambda test: expected.caches_in(test.expected),
        )
        short = generations.run(decoding.SHORT)
        self.generation = generations.run(decoding.TIMED) or short
        return generations if self.generation else None

    def _note_outputs(self, facts: Facts) -> None:
        """Find the outputs that are meant to be constant, and those that are mere labels."""
        model, flow = facts.model, Flow(facts.model)
        self._constant, self._coarse = set[str](), list[str]()
        for value in model.graph.outputs:
            fact = facts.of(value)
            if value.name not in flow.live or 0 in (fact.shape or ()):
                self._constant.add(value.name or "")
            elif fact.dtype is not None and not fact.dtype.is_floating_point():
                hidden, _ = flow.walk_up(flow.before([value], DISCRETE))
                if any(has_weights(node, model) for node in hidden):
                    self._coarse.append(value.name or "")

    def _add_corner_cases(self, generator: Generator, session: Runnable, *, edges: bool) -> None:
        tests, tries = self._expected.tests, _TRIES[self._is_small]

        def offer(plan: Plan) -> bool:
            feed = generator.feed(plan)
            if is_accepted := self._record(session, feed, is_exact=plan.style is Style.MARKS):
                generator.accepted.append((plan, feed))
            return is_accepted

        if generator.accepted:
            plans = edge_plans(generator, is_small=self._is_small, empties=self._empties)
            for plan in plans if edges else ():
                offer(plan)
            if edges and all(map(_is_blown_up, tests[self.samples : self.samples + 2])):
                offer(generator.accepted[0][0]._replace(style=Style.SMALL))
                offer(
                    generator.accepted[1 % len(generator.accepted)][0]._replace(style=Style.SMALL)
                )
            for plan in list(stirring_plans(generator))[:tries] if self._dull() else ():
                dull = self._dull()
                if dull and offer(plan) and self._dull() == dull:
                    tests.pop()

    def _take_branches(self, generator: Generator, session: Runnable) -> None:
        tests, tries = self._expected.tests, _TRIES[self._is_small]
        plans = {id(feed): plan for plan, feed in generator.accepted}
        if tests and (found := branches.branches_of(generator.facts.root)):
            path = Path(tempfile.mkdtemp(dir=self._work)) / "tracer.onnx"
            branches.write_tracer(generator.facts.model, found, path)
            try:
                tracer = self._open(path)
            except OrtError as error:
                doubt = f"the branches that the tests take are not known: {plain_words(error)}"
                self._coverage = branches.Coverage(doubt=doubt)
                return
            keep = functools.partial(self._record, session, is_exact=True)
            explorer = branches.Explorer(generator, found, tracer, keep, tries)
            self._coverage = explorer.explore([(plans.get(id(t.feed)), t.feed) for t in tests])

    def _select_sides(self, generator: Generator, session: Runnable) -> None:
        model = generator.facts.model
        if not (generator.accepted and (sides := selections.sides_of(model))):
            return
        save(model, path := Path(tempfile.mkdtemp(dir=self._work)) / "flat.onnx", external=True)
        try:
            cuts = dict.fromkeys(selections.computed_conditions(sides))
            observer = ModelFile(path, self._work, self._open).open_cut(cuts)
        except OrtError:  # As for any other model that cannot be looked into, the outputs decide.
            return
        others = map(generator.feed, 2 * list(stirring_plans(generator)))
        keep = functools.partial(self._record, session, is_exact=True)
        found = selections.explore(model, observer, self.all_feeds, others, keep)
        earlier = self._coverage
        self._coverage = branches.Coverage(
            [*earlier.unreached, *found.unreached], earlier.doubt or found.doubt
        )

    def learn_from(self, other: Loaded) -> None:
        """Add the tests that another model's own branches and thresholds call for."""
        try:
            theirs = Reference(
                other, self._work, self.feeds[: self.samples], {}, threads=self.threads
            )
        except GraphkilnError:  # The check reports why it does not run.
            return
        if self.feeds and (tests := theirs._expected.tests[self.samples :]):
            known = {_digest(feed) for feed in self.all_feeds}
            for test in (test for test in tests if _digest(test.feed) not in known):
                self._expected.tests.append(replace(test, label=self._next_label()))
            self._expected.settle()
            if (doubt := theirs._coverage.doubt) is not None and self._coverage.doubt is None:
                self._coverage = self._coverage._replace(doubt=f"in {other.path.name}, {doubt}")

    @property
    def all_feeds(self) -> list[Feed]:
        """The inputs of every test."""
        return [test.feed for test in self._expected.tests]

    def usual_feeds(self, test_shapes: Mapping[str, Sequence[int]]) -> list[Feed]:
        """The generated inputs to time a model on. A decoder spends its time on steps."""
        generated = self.feeds[self.samples :]
        if self.generation is None:
            return generated
        if not test_shapes:
            return [self.generation.steps[0].feed]
        given = [(name, tuple(shape)) for name, shape in test_shapes.items()]
        return [feed for feed in generated if all(np.shape(feed.get(n, ())) == s for n, s in given)]

    def raced_feeds(self, tests: Sequence[int]) -> list[Feed]:
        """Those of these tests; or of a decoder's steps alone, if there are any among them."""
        chosen = [self._expected.tests[test] for test in tests]
        return [test.feed for test in [t for t in chosen if t.after is not None] or chosen]

    def without_samples(self) -> Expectation:
        """The tests that hold nothing of the user's. A generated input may borrow from a sample."""
        tests = self._expected.tests
        theirs = {id(value) for test in tests[: self.samples] for value in test.feed.values()}
        own = [t for t in tests[self.samples :] if theirs.isdisjoint(map(id, t.feed.values()))]
        return replace(self._expected, tests=own)

    @property
    def file(self) -> Path | None:
        """The original as ONNX Runtime reads it, unless it is too large to open in one piece."""
        return None if self._is_large else self._path

    def _open(self, path: Path, weights: Mapping[str, Array] = {}) -> Runnable:
        if self._is_large:
            return SessionInParts(path, self._work, weights, self.threads)
        return open_plain(path, self.threads, weights)

    def _runnable(self, original: Loaded, keep: Sequence[str]) -> Path:
        """The original's own file where possible, so that our loader is checked too."""
        if keep or self.seeds or not is_plain(original.path, original.data_files):
            return self._copy(original.path, keep)
        return original.path

    def _copy(self, path: Path, keep: Sequence[str] = ()) -> Path:
        model = load(path, self._work).model
        prepare.expose(model, keep)
        seeding.apply_seeds(model, self.seeds)
        copy = Path(tempfile.mkdtemp(dir=self._work)) / "copy.onnx"
        save(model, copy, external=True)
        return copy

    def seeded(self, path: Path) -> Path:
        """The model at `path`, or a copy of it that draws the same numbers as the original."""
        return self._copy(path) if self.seeds or text_syntax(path) else path

    def open_other(self, path: Path) -> Runnable:
        """Open another model's file as the original was opened."""
        return self._open(self.seeded(path))

    def _record(self, session: Runnable, feed: Feed, *, is_exact: bool = False) -> bool:
        try:
            outputs = outputs_of(session, self._expected.names, feed)
        except OrtError as error:
            # The first generated input is the likeliest, so its error tells the most.
            self.failure = self.failure or plain_words(error)
            return False
        self._expected.tests.append(
            Test(self._next_label(), feed, outputs, feed if is_exact else ())
        )
        return True

    def _next_label(self) -> str:
        number = len(self._expected.tests) + 1
        is_sample = number <= self.samples
        return f"sample {number}" if is_sample else f"generated input {number - self.samples}"

    def _dull(self) -> dict[str, str]:
        """The outputs that have not moved though they might, with what they always were."""
        names = (name for name in self._expected.names if name not in self._constant)
        return {name: how for name in names if (how := dullness(self._expected.values(name)))}

    def check_model(self, path: Path, *, is_ours: bool = True) -> Verification:
        """Check a model file, run as the original was. It `is_ours` if a compile has made it."""
        try:
            path = self.seeded(path)
        except GraphkilnError as error:  # A wrong rule may leave an invalid graph.
            return Verification(verdict=DIFFERENT, reason=f"it does not run: {plain_words(error)}")
        subject = ModelFile(path, self._work, self._open)
        return self.check(lambda: self._open(path), subject, is_ours=is_ours)

    def check(
        self,
        open_session: Callable[[], Runnable],
        subject: Subject | None = None,
        *,
        is_ours: bool = True,
    ) -> Verification:
        """Check a session, which must not have run yet if it draws random numbers.

        `subject` is the same model, for a look inside where the outputs show too little.
        """
        if self._refusal is not None:
            return Verification(verdict=UNVERIFIED, reason=self._refusal)
        try:
            actual = self._expected.run(open_session())
        except (OrtError, GraphkilnError) as error:
            return Verification(verdict=DIFFERENT, reason=f"it does not run: {plain_words(error)}")
        if not self.feeds:
            reason = f"no generated input runs; give a sample. The first error: {self.failure}"
            return Verification(verdict=UNVERIFIED, reason=self._declared_zeros or reason)
        found = self._expected.judge(actual)
        insight = Insight([f"output {each.fault}" for each in found.values() if each.fault])
        if not insight.faults and any(weak := self._weak(found)):
            insight = self._interior.examine(weak, subject, is_ours=is_ours)
        doubts = [*filter(None, [self._coverage.doubt]), *insight.doubts]
        return Verification(
            verdict=DIFFERENT if insight.faults else UNVERIFIED if doubts else VERIFIED,
            reason=next(iter(insight.faults + doubts), None),
            samples=self.samples,
            generated=len(actual) - self.samples,
            outputs=[insight.outputs.get(name, each.check) for name, each in found.items()],
            inner=list(insight.inner.values()),
            unreached=[*self._coverage.unreached, *insight.unreached],
        )

    @functools.cached_property
    def _finally_dull(self) -> dict[str, str]:
        """No test is added once a model has been checked."""
        return self._dull()

    def _weak(self, found: Mapping[str, Finding]) -> Weak:
        dull = self._finally_dull
        noisy = {name: each for name, each in found.items() if each.is_noisy}
        return Weak(dull, noisy, [name for name in self._coarse if name not in dull])

    @functools.cached_property
    def _interior(self) -> Interior:
        """For a model that is not small, only the samples and three other tests are run again."""
        tests = self._expected.tests
        if not self._is_small:
            filled = [
                t for t in tests[self.samples :] if all(map(_count, t.feed.values()))
            ] or tests
            cheapest = sorted(filled, key=lambda test: sum(map(_count, test.expected)))
            tests = tests[: min(self.samples, 2)] + cheapest[:3]
        file = ModelFile(self._path, self._work, self._open)
        return Interior(file, self._path, self._work, self._expected, tests)

    def shows_errors(self, test: int) -> bool:
        """Whether the outputs for `feeds[test]` have anything that the metrics can judge."""
        found = self._expected.tests[test]
        return has_content(found.expected) and self._yardstick.can_judge(found)

    def hold_out(self) -> tuple[list[int], list[int]]:
        """The tests that a search may use, and those that may only veto its result.

        The last third is held out. A lone sample is, and the search then has generated inputs.
        So is a sample that only some of the metrics can judge.
        """
        samples, typical = (
            list(filter(self.shows_errors, tests)) for tests in (range(self.samples), self._typical)
        )
        tests = self._expected.tests
        partial = [
            t for t in range(self.samples) if t not in samples and has_content(tests[t].expected)
        ]
        if len(samples) == 1:
            return typical, sorted(samples + partial)
        usable = samples or typical
        cut = len(usable) - max(1, len(usable) // 3)
        return usable[:cut], sorted(usable[cut:] + partial)

    def counted_cases(self, tests: Sequence[int]) -> dict[str, int]:
        """For each output whose metric counts: how many rows or pairs these tests have."""
        return self._yardstick.counted_cases([self._expected.tests[test] for test in tests])

    def fewest_rows(self, tests: Sequence[int]) -> int:
        """The fewest vectors along the last axis that a float output has in all of these, or 0."""
        outputs = zip(*(self._expected.tests[test].expected for test in tests), strict=True)
        rows = (sum(_rows(value) for value in each if is_floats(value)) for each in outputs)
        return min(filter(None, rows), default=0)

    def error(self, test: int, outputs: Outputs) -> float:
        """The relative L2 error of `outputs`, which are for `feeds[test]`."""
        return relative_error(self._expected.tests[test].expected, outputs)

    @property
    def output_names(self) -> Sequence[str]:
        """In the order in which `error` and `error_over` take the outputs."""
        return self._expected.names

    @property
    def metrics(self) -> Mapping[str, str]:
        """The error metric of each output."""
        return self._yardstick.metrics

    def errors_by_output(self, runs: Mapping[int, Outputs]) -> dict[str, float]:
        """Each output's error by its metric. `runs[test]` are the outputs for `feeds[test]`."""
        tests = self._expected.tests
        return self._yardstick.errors((tests[test], outputs) for test, outputs in runs.items())

    def error_over(self, runs: Mapping[int, Outputs]) -> float:
        """The largest of `errors_by_output`."""
        return max(self.errors_by_output(runs).values(), default=0.0)

    def failure_to_run(self, session: Runnable) -> str | None:
        """Why `session` fails on the first input, if it does. Its values are not looked at."""
        try:
            outputs_of(session, self._expected.names, self.feeds[0])
        except OrtError as error:
            return f"it does not run: {plain_words(error)}"
        return None


def _flat(loaded: Loaded) -> Loaded:
    """The model, or a copy with its functions inlined if it has any and that can be done."""
    if not loaded.model.functions:
        return loaded
    try:
        return prepare.flatten(
            replace(loaded, model=from_proto(to_proto(loaded.model), loaded.scratch))
        )
    except GraphkilnError:
        return loaded


def _is_blown_up(test: Test) -> bool:
    floats = (
        each for each in test.expected if isinstance(each, np.ndarray) and each.dtype.kind == "f"
    )
    return any(not np.abs(each).max(initial=0) < 1e4 for each in floats)


def _count(value: object) -> int:
    return value.size if isinstance(value, np.ndarray) else 0


def _rows(value: object) -> int:
    return math.prod(value.shape[:-1]) if isinstance(value, np.ndarray) and value.size else 0


def _digest(feed: Feed) -> bytes:
    return pickle.dumps({name: from_output(value) for name, value in feed.items()})
