"""The original's outputs on a set of inputs, and the check of any other model against them."""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from graphkiln.errors import Code, GraphkilnError, invalid_options, one_line
from graphkiln.ir.external import is_plain
from graphkiln.ir.load import Loaded, load
from graphkiln.ir.read import text_syntax
from graphkiln.ir.save import save
from graphkiln.ir.tensors import Array
from graphkiln.ort import kernels
from graphkiln.ort.session import Feed, OrtError, open_plain
from graphkiln.report import DIFFERENT, UNVERIFIED, VERIFIED, OutputCheck, Verification
from graphkiln.rewrite import prepare
from graphkiln.verification import noise, seeding
from graphkiln.verification.compare import Distance, Tolerance, compare
from graphkiln.verification.error import has_content, relative_error
from graphkiln.verification.in_parts import SessionInParts
from graphkiln.verification.inputs import Generator

NOT_ASKED_FOR = Verification(verdict=UNVERIFIED, reason="verification was switched off")

# Units in the last place for each measurement of the noise. The first is always made. The others
# come before a mismatch is believed: a quantised model moves in rare jumps that one try can miss.
_PERTURBATIONS = (1, 1, 2, 4, 4)

LARGE_MODEL_BYTES = 512 << 20
"""Larger models are run a part at a time."""

Outputs = list[Any]


class Runnable(Protocol):
    """Something that runs a model."""

    def run(self, names: Sequence[str], feed: Feed, /) -> Outputs:
        """Compute the outputs `names`."""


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
        tolerance: Tolerance = Tolerance(),  # noqa: B008
    ) -> None:
        """`original` must be as it was loaded; nothing of it but its weights is kept."""
        self.feeds: list[Feed] = []
        self.seeds = seeding.choose_seeds(original.model)
        self._work = work
        self._tolerance = tolerance
        self._names = [value.name or "" for value in original.model.graph.outputs]
        self.samples = len(samples)
        """How many of `feeds` are the user's. They come first."""
        self._expected: list[Outputs] = []
        self._perturbed: list[list[Outputs | None]] = []
        self._weights = noise.weights_of(original)
        self._path = self._runnable(original, keep)
        self._is_large = original.size > LARGE_MODEL_BYTES
        self._loads = False
        self._obstacle: str | None = None
        try:
            session = self._open(self._path)
        except OrtError as error:
            self._obstacle = kernels.explain_refusal(error, original.path.name)
            return
        self._loads = True
        for number, feed in enumerate(samples, 1):
            if not self._record(session, feed):
                message = f"sample {number}: the original model fails on it: {self._obstacle}"
                raise GraphkilnError(Code.INVALID_SAMPLE, message)
        if tests or test_shapes or not samples:
            generator = Generator(original.model, test_shapes, lambda f: self._record(session, f))
            generator.generate(tests)
            if test_shapes and len(self.feeds) == len(samples):
                message = f"test_shapes: the original model fails on them: {self._obstacle}"
                raise invalid_options(message)
        if not self.feeds:
            self._obstacle = (
                f"no generated input runs; give a sample. The last error: {self._obstacle}"
            )
        elif seeding.count(self._path):  # The inputs that failed have used up random numbers.
            session = self._open(self._path)
            self._expected = [session.run(self._names, feed) for feed in self.feeds]

    @property
    def file(self) -> Path | None:
        """The original as ONNX Runtime reads it, unless it is too large to open in one piece."""
        return None if self._is_large else self._path

    def _open(self, path: Path, weights: Mapping[str, Array] = {}) -> Runnable:
        if self._is_large:
            return SessionInParts(path, self._work, weights)
        return open_plain(path, weights=weights)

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

    def _record(self, session: Runnable, feed: Feed) -> bool:
        try:
            self._expected.append(session.run(self._names, feed))
        except OrtError as error:
            self._obstacle = one_line(error)
            return False
        self.feeds.append(feed)
        return True

    def check_model(self, path: Path) -> Verification:
        """Check a model file, run as the original was."""
        return self.check(lambda: self._open(self.seeded(path)))

    def check(self, open_session: Callable[[], Runnable]) -> Verification:
        """Check a session, which must not have run yet if it draws random numbers."""
        if not self._loads:
            return Verification(verdict=UNVERIFIED, reason=self._obstacle)
        try:
            session = open_session()
            actual = [session.run(self._names, feed) for feed in self.feeds]
        except (OrtError, GraphkilnError) as error:  # A wrong rule may leave an invalid graph.
            return Verification(verdict=DIFFERENT, reason=f"it does not run: {one_line(error)}")
        del session
        if not self.feeds:
            return Verification(verdict=UNVERIFIED, reason=self._obstacle)
        while True:
            if self._perturbed:
                result = self._judge(actual)
                is_final = (
                    len(self._perturbed) == len(_PERTURBATIONS) or self._tolerance.atol is not None
                )
                if result.verdict != DIFFERENT or is_final:
                    return result
            self._measure_noise()

    def shows_errors(self, test: int) -> bool:
        """Whether the outputs for `feeds[test]` have anything that an error can be relative to."""
        return has_content(self._expected[test])

    def error(self, test: int, outputs: Outputs) -> float:
        """The relative L2 error of `outputs`, which are for `feeds[test]`."""
        return relative_error(self._expected[test], outputs)

    def failure_to_run(self, session: Runnable) -> str | None:
        """Why `session` fails on the first input, if it does. Its values are not looked at."""
        try:
            session.run(self._names, self.feeds[0])
        except OrtError as error:
            return f"it does not run: {one_line(error)}"
        return None

    def _measure_noise(self) -> None:
        done = len(self._perturbed)
        rng, units = np.random.default_rng(done), _PERTURBATIONS[done]
        arrays = {name: noise.perturb(w.numpy(), rng, units) for name, w in self._weights.items()}
        session = self._open(self._path, arrays)
        results: list[Outputs | None] = []
        for feed in self.feeds:
            perturbed = {name: noise.perturb(value, rng, units) for name, value in feed.items()}
            try:
                results.append(session.run(self._names, perturbed))
            except OrtError:  # A size that is computed from floats has changed.
                results.append(None)
        self._perturbed.append(results)

    def _judge(self, actual: list[Outputs]) -> Verification:
        checks, faults, doubts = [], [], []
        for index, name in enumerate(self._names):
            distances: list[Distance] = []
            for test, (want, got) in enumerate(zip(self._expected, actual, strict=True)):
                perturbed = [outputs[index] for runs in self._perturbed if (outputs := runs[test])]
                for distance in compare(want[index], got[index], perturbed, self._tolerance):
                    distances.append(distance)
                    if distance.fault:
                        faults.append(f"output {name!r}, {self._label(test)}: {distance.fault}")
            checks.append(_summarise(name, distances))
            filled = [distance for distance in distances if distance.elements]
            if filled and all(distance.doubt for distance in filled):
                doubts.append(f"output {name!r} is {filled[0].doubt} on every input tried")
        verdict = DIFFERENT if faults else UNVERIFIED if doubts else VERIFIED
        reason = next(iter(faults + doubts), None)
        counts = {"samples": self.samples, "generated": len(self.feeds) - self.samples}
        return Verification(verdict=verdict, reason=reason, outputs=checks, **counts)

    def _label(self, test: int) -> str:
        if test < self.samples:
            return f"sample {test + 1}"
        return f"generated input {test - self.samples + 1}"


def _summarise(name: str, distances: list[Distance]) -> OutputCheck:
    worst = max(distances, key=lambda each: (bool(each.fault), each.error), default=Distance())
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
