"""Build a session from a recipe, and check it against the original."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnxruntime as ort

from graphkiln.errors import one_line
from graphkiln.progress import Progress
from graphkiln.report import DIFFERENT, Verification
from graphkiln.rewrite.trace import Trace
from graphkiln.runtime.manifest import SESSION, SessionSpec
from graphkiln.runtime.session import open_spec
from graphkiln.targets.build import SessionBuilder, quiet_options
from graphkiln.targets.recipe import Recipe
from graphkiln.tuning.timing import Runner
from graphkiln.verification import draws
from graphkiln.verification.reference import NOT_ASKED_FOR, Reference
from graphkiln.verification.running import Interruptible
from graphkiln.verification.samples import Feed


@dataclass
class Candidate:
    """A session in `folder`. It has no `spec` if it could not be built."""

    source: Path
    folder: Path
    recipe: Recipe
    spec: SessionSpec | None = None
    trace: Trace = field(default_factory=Trace)
    result: Verification = field(default_factory=lambda: NOT_ASKED_FOR)

    @property
    def is_wrong(self) -> bool:
        """Whether it must not be handed out."""
        return self.result.verdict == DIFFERENT

    def open(self) -> Interruptible:
        """Open the session."""
        return Interruptible(self._session())

    def runner(self, feeds: Sequence[Feed]) -> Runner:
        """The session as an entrant in a race."""

        def opened() -> Callable[[], object]:
            session = self._session()
            return lambda: [session.run(None, feed) for feed in feeds]

        return opened

    def move_to(self, folder: Path) -> None:
        """Replace the session in `folder`."""
        session = Path(SESSION).parent
        shutil.rmtree(folder / session)
        (self.folder / session).rename(folder / session)
        self.folder = folder

    def _session(self) -> ort.InferenceSession:
        assert self.spec is not None
        return open_spec(self.folder, self.spec, quiet_options(self.spec))


@dataclass(frozen=True)
class Workshop:
    """Makes and checks candidates."""

    builder: SessionBuilder
    reference: Reference | None

    def attempt(self, source: Path, folder: Path, recipe: Recipe, progress: Progress) -> Candidate:
        """Build a candidate and check it."""
        with progress.stage("build session"):
            candidate = self.build(source, folder, recipe)
        with progress.stage("verify session"):
            self.check(candidate)
        return candidate

    def build(self, source: Path, folder: Path, recipe: Recipe) -> Candidate:
        """Write `session/` into `folder`."""
        candidate = Candidate(source, folder, recipe)
        try:
            candidate.spec, candidate.trace = self.builder.build(source, folder, recipe)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class.
            candidate.result = _wrong(f"it cannot be built: {one_line(error)}")
        return candidate

    def check(self, candidate: Candidate) -> None:
        """Set the candidate's result. Even without a reference, it must open."""
        if candidate.spec is None:
            return
        try:
            session = candidate.open()
        except Exception as error:
            candidate.result = _wrong(f"it does not open: {one_line(error)}")
            return
        if self.reference is not None and self.reference.seeds:
            candidate.result = self._check_seeded_twin(self.reference, candidate, session)
        elif self.reference is not None:
            candidate.result = self.reference.check(lambda: session)

    def _check_seeded_twin(
        self, reference: Reference, candidate: Candidate, real: Interruptible
    ) -> Verification:
        """A model that draws random numbers is checked through a twin that is built with seeds."""
        folder = self.builder.work / "twin"
        twin = self.build(reference.seeded(candidate.source), folder, candidate.recipe)
        if twin.spec is None:
            return twin.result
        # Seeds keep an optimiser from merging two draws, so the twin would hide that fault.
        if draws.count(candidate.folder / SESSION) < draws.count(folder / SESSION):
            return _wrong("independent random draws were merged")
        result = reference.check(twin.open)
        failure = reference.failure_to_run(real) if result else None
        return result if failure is None else _wrong(failure)


def _wrong(reason: str) -> Verification:
    return Verification(verdict=DIFFERENT, reason=reason)
