"""What a model gave in some tests, how far that moves with noise, and how another compares."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from graphkiln.ir.tensors import Array
from graphkiln.ort.session import Feed, OrtError
from graphkiln.report import OutputCheck
from graphkiln.verification import noise
from graphkiln.verification.compare import Distance, Tolerance, compare
from graphkiln.verification.evidence import dullness
from graphkiln.verification.running import Outputs, Runnable, outputs_of

_INNER_TOLERANCE = 1e-3
_SIGMOID_ERROR = 2 * float(np.finfo(np.float32).eps)


@dataclass(eq=False)
class Test:
    """One set of inputs, and the outputs for it."""

    label: str
    feed: Feed
    expected: Outputs
    exact: Collection[str] = ()
    """The inputs that noise must leave alone, since they are meant to lie on a threshold."""
    perturbed: list[Outputs | None] = field(default_factory=list)
    after: "Test | None" = None
    """For a decoder's step, the test whose caches it takes. Each model is given its own."""


class Finding(NamedTuple):
    """How one tensor compares over all tests."""

    check: OutputCheck
    fault: str | None
    """A difference that noise does not explain."""
    suspicion: str | None
    """A difference beyond the noise, in a test where that is too large to rely on."""
    is_noisy: bool
    """Whether some test was lost in noise."""
    is_shown: bool
    """Whether the tests that were not lost gave values that a constant would not match."""


@dataclass
class Expectation:
    """The tests of the tensors `names`. `open_model` takes weights that stand in for its own."""

    open_model: Callable[[Mapping[str, Array]], Runnable]
    names: Sequence[str]
    weights: noise.Weights
    tolerance: Tolerance
    steps: Mapping[str, float]
    tests: list[Test] = field(default_factory=list)
    inner: Collection[str] = ()
    """Those of `names` that are no outputs of the model."""
    squashed: Collection[str] = ()
    """Those that a Sigmoid gives. ONNX Runtime's is off by a rounding error of 1, even near 0."""
    caches: Mapping[str, str] = field(default_factory=dict)
    """A decoder's: the output that each of these inputs is given in the next step."""
    _rounds: int = 0

    def without_tests(self) -> "Expectation":
        """One for other tests."""
        return replace(self, tests=[], _rounds=0)

    def settle(self) -> None:
        """Run all tests in a new session, and drop those that fail.

        A run that fails has used up random numbers, so the rest are then run again.
        """
        while self.tests:
            session, failed = self.open_model({}), []
            for test in self.tests:
                try:
                    test.expected = outputs_of(session, self.names, test.feed)
                except OrtError:
                    failed.append(test)
            self.tests = [test for test in self.tests if test not in failed]
            if not failed:
                return

    def values(self, name: str) -> Outputs:
        """What one tensor was in each test."""
        index = self.names.index(name)
        return [test.expected[index] for test in self.tests]

    def run(self, session: Runnable) -> list[Outputs]:
        """The outputs of `session` in each test."""
        runs: dict[Test, Outputs] = {}
        for test in self.tests:
            runs[test] = outputs_of(session, self.names, self._feed(test, runs))
        return list(runs.values())

    def caches_in(self, outputs: Outputs) -> Feed:
        """What the next step takes. A merged decoder leaves empty those that stay as they are."""
        named = dict(zip(self.names, outputs, strict=True))
        given = {cache: named[output] for cache, output in self.caches.items() if output in named}
        return {cache: value for cache, value in given.items() if np.size(value)}

    def _feed(self, test: Test, runs: Mapping[Test, Outputs]) -> Feed:
        caches, earlier = Feed(), test.after
        while earlier is not None and earlier in runs:
            caches, earlier = self.caches_in(runs[earlier]) | caches, earlier.after
        return test.feed | caches

    def judge(self, actual: Sequence[Outputs]) -> dict[str, Finding]:
        """Compare each tensor. While one differs, the noise is measured again."""
        if not self._rounds:
            self.measure_noise()
        while True:
            found = {name: self._finding(i, actual) for i, name in enumerate(self.names)}
            is_final = self._rounds == len(noise.ROUNDS) or self.tolerance.atol is not None
            if is_final or not any(each.fault for each in found.values()):
                return found
            self.measure_noise()

    def measure_noise(self) -> None:
        """Run all tests once more, in the next round of noise."""
        rng, how = np.random.default_rng(self._rounds), noise.ROUNDS[self._rounds]
        session = self.open_model(self.weights.perturbed(rng, how))
        move = functools.partial(noise.perturb, rng=rng, units=how.units, is_one_way=how.is_one_way)
        runs: dict[Test, Outputs] = {}
        for test in self.tests:
            feed = {
                name: value if name in test.exact else move(value)
                for name, value in self._feed(test, runs).items()
            }
            with contextlib.suppress(OrtError):  # A size that is computed from floats has changed.
                runs[test] = outputs_of(session, self.names, feed)
            test.perturbed.append(runs.get(test))
        self._rounds += 1

    def _finding(self, index: int, actual: Sequence[Outputs]) -> Finding:
        name, step = self.names[index], self.steps.get(self.names[index], 0)
        clear: list[Distance] = []
        lost: list[Distance] = []
        values, faults, suspicions = [], list[str](), list[str]()
        for test, got in zip(self.tests, actual, strict=True):
            want, perturbed = test.expected[index], [run[index] for run in test.perturbed if run]
            distances = list(compare(want, got[index], perturbed, self.tolerance, step))
            if name in self.inner and self.tolerance.atol is None:
                distances = list(map(_as_inner, distances))
            if name in self.squashed and self.tolerance.atol is None:
                distances = list(map(_as_squashed, distances))
            for distance in distances:
                (lost if distance.is_lost else clear).append(distance)
                if distance.fault:
                    message = f"{name!r}, {test.label}: {distance.fault}"
                    (suspicions if distance.is_lost else faults).append(message)
            if not any(distance.is_lost for distance in distances):
                values.append(want)
        is_shown = dullness(values) is None and (len(values) > 1 or not lost)
        check = _summarise(name, clear if is_shown or faults else clear + lost)
        fault, suspicion = (next(iter(each), None) for each in (faults, suspicions))
        return Finding(check, fault, suspicion, bool(lost), is_shown)


def _as_inner(distance: Distance) -> Distance:
    """Cuts take out most of the noise, so its floor says too little of how a long sum rounds."""
    allowed = _INNER_TOLERANCE * distance.scale
    if distance.fault and distance.rtol and distance.error <= allowed:
        return replace(distance, fault=None, atol=max(distance.atol, allowed), is_lost=False)
    return distance


def _as_squashed(distance: Distance) -> Distance:
    """Where all values are as small as the original's own error, a test shows nothing."""
    is_blind = distance.fault and distance.error <= _SIGMOID_ERROR
    return replace(distance, fault=None, is_lost=True) if is_blind else distance


def _summarise(name: str, distances: list[Distance]) -> OutputCheck:
    worst = max(
        distances,
        key=lambda each: (bool(each.fault), each.error, bool(each.elements)),
        default=Distance(),
    )
    error = max((each.error for each in distances), default=0)
    relative = max((each.error / each.scale for each in distances if each.scale), default=0)
    return OutputCheck(
        name=name,
        passed=worst.fault is None,
        max_abs_error=error if math.isfinite(error) else None,
        max_rel_error=relative if math.isfinite(error) else None,
        atol=worst.atol,
        rtol=worst.rtol,
        noise_floor=worst.noise,
    )
