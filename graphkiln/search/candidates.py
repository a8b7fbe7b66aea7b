"""Build a session from a recipe, and check it against the original."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnxruntime as ort

from graphkiln.backend.assembly import SESSIONS, Assembler, Assembly
from graphkiln.backend.build import SessionBuilder, quiet_options
from graphkiln.backend.recipe import Recipe
from graphkiln.driver.progress import Progress
from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.ort.running import Interruptible
from graphkiln.report import DIFFERENT, Verification
from graphkiln.runtime.chain import Chain, open_segments
from graphkiln.runtime.manifest import Interface, SessionSpec
from graphkiln.runtime.opening import open_spec
from graphkiln.search.timing import Runner
from graphkiln.verification import seeding
from graphkiln.verification.reference import NOT_ASKED_FOR, Reference
from graphkiln.verification.samples import Feed


@dataclass
class Candidate:
    """A session in `folder`, or several that run as one. It has no `specs` if it was not built."""

    sources: Sequence[Path]
    folder: Path
    recipe: Recipe
    interface: Interface
    built: Assembly = field(default_factory=Assembly)
    result: Verification = field(default_factory=lambda: NOT_ASKED_FOR)
    refusal: GraphkilnError | None = None
    """Why it cannot honour a pin."""

    @property
    def specs(self) -> list[SessionSpec]:
        """How to open each of its graphs."""
        return self.built.specs

    @property
    def graphs(self) -> list[Path]:
        """Their files."""
        return [self.folder / spec.model for spec in self.specs]

    @property
    def is_wrong(self) -> bool:
        """Whether it must not be handed out."""
        return self.result.verdict == DIFFERENT

    @property
    def objection(self) -> str | None:
        """Why it may not replace one that is handed out."""
        return "it is over the memory budget" if self.built.lowest_budget else None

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
        shutil.rmtree(folder / SESSIONS)
        (self.folder / SESSIONS).rename(folder / SESSIONS)
        self.folder = folder

    def _session(self) -> ort.InferenceSession | Chain:
        if len(self.specs) > 1:
            return open_segments(self.folder, self.specs, self.interface, quiet=True)
        return open_spec(self.folder, self.specs[0], quiet_options(self.specs[0]))


@dataclass(frozen=True)
class Workshop:
    """Makes and checks candidates."""

    assembler: Assembler
    interface: Interface
    reference: Reference | None

    @property
    def builder(self) -> SessionBuilder:
        """What knows the target, the threads and the folder to work in."""
        return self.assembler.builder

    def attempt(
        self, sources: Sequence[Path], folder: Path, recipe: Recipe, progress: Progress
    ) -> Candidate:
        """Build a candidate and check it."""
        with progress.stage("build session"):
            candidate = self.build(sources, folder, recipe)
        with progress.stage("verify session"):
            self.check(candidate)
        return candidate

    def build(self, sources: Sequence[Path], folder: Path, recipe: Recipe) -> Candidate:
        """Write `session/` into `folder`, from a model or from its stages."""
        candidate = Candidate(sources, folder, recipe, self.interface)
        try:
            candidate.built = self.assembler.build(sources, folder, recipe)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class.
            candidate.result = _wrong(f"it cannot be built: {one_line(error)}")
            if isinstance(error, GraphkilnError) and error.code == Code.PLACEMENT_FAILED:
                candidate.refusal = error
        return candidate

    def check(self, candidate: Candidate) -> None:
        """Set the candidate's result. Even without a reference, it must open."""
        if not candidate.specs:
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
        sources = [reference.seeded(source) for source in candidate.sources]
        twin = self.build(sources, self.builder.work / "twin", candidate.recipe)
        if not twin.specs:
            return twin.result
        # Seeds keep an optimiser from merging two draws, so the twin would hide that fault.
        if sum(map(seeding.count, candidate.graphs)) < sum(map(seeding.count, twin.graphs)):
            return _wrong("independent random draws were merged")
        result = reference.check(twin.open)
        failure = reference.failure_to_run(real) if result else None
        return result if failure is None else _wrong(failure)


def _wrong(reason: str) -> Verification:
    return Verification(verdict=DIFFERENT, reason=reason)
