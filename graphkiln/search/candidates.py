"""Build a session from a recipe, and decide whether it may be handed out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from graphkiln.backend.artifact import Artifact
from graphkiln.backend.build import Setup, build
from graphkiln.backend.native.regions.joining import join
from graphkiln.backend.native.toolchain import ToolchainError
from graphkiln.backend.recipe import NATIVE, Ingredient, Kind, Recipe
from graphkiln.errors import Code, GraphkilnError
from graphkiln.ort.session import Feed, OrtError, Session, open_all
from graphkiln.report import APPROXIMATE, DIFFERENT, VERIFIED, Verification
from graphkiln.rewrite.manager import RuleCrash
from graphkiln.runtime.manifest import Interface
from graphkiln.search.timing import Run, Runner
from graphkiln.verification import seeding
from graphkiln.verification.cutting import SavedSession
from graphkiln.verification.reference import NOT_ASKED_FOR, Reference
from graphkiln.verification.running import plain_words


@dataclass(frozen=True)
class Candidate:
    """What came of one recipe for a model, or for its stages."""

    sources: Sequence[Path]
    recipe: Recipe
    built: Artifact | None
    """None if the build failed."""
    result: Verification = field(default_factory=lambda: NOT_ASKED_FOR)
    errors: Sequence[float] = ()
    """In lower precision: the errors on the searched and on the held-out tests, if it ran."""
    crashed: Ingredient | None = None
    """What made the build fail, if that is known."""
    refusal: GraphkilnError | None = None
    """Why it cannot honour a pin."""

    @property
    def artifact(self) -> Artifact:
        """That of a candidate that is not wrong."""
        assert self.built is not None
        return self.built

    @property
    def is_wrong(self) -> bool:
        """Whether it must not be handed out."""
        return self.result.verdict == DIFFERENT

    @property
    def objection(self) -> str | None:
        """Why it may not take the place of another: for that it must have been shown right."""
        if self.built is not None and self.built.lowest_budget:
            return "it is over the memory budget"
        return None if self.result.verdict in (VERIFIED, APPROXIMATE) else self.result.reason


@dataclass(frozen=True)
class CandidateBuilder:
    """Builds and checks the candidates of one compile. `max_error` is for lower precision."""

    setup: Setup
    interface: Interface
    reference: Reference | None
    max_error: float | None = None
    make: Callable[[Setup, Sequence[Path], Recipe], Artifact] = build

    def attempt(self, sources: Sequence[Path], recipe: Recipe) -> Candidate:
        """Build a candidate and check it."""
        return self.check(self.build(sources, recipe))

    def build(self, sources: Sequence[Path], recipe: Recipe) -> Candidate:
        """A candidate that is yet to be checked, or is wrong because it cannot be built."""
        try:
            return Candidate(sources, recipe, self.make(self.setup, sources, recipe))
        except RuleCrash as crash:
            return Candidate(
                sources, recipe, None, _wrong(str(crash)), crashed=Ingredient(Kind.RULE, crash.rule)
            )
        except ToolchainError as error:
            return Candidate(sources, recipe, None, _wrong(str(error)), crashed=NATIVE)
        except (OrtError, GraphkilnError) as error:  # The second, if a saved graph is invalid.
            code = error.code if isinstance(error, GraphkilnError) else None
            if code == Code.INTERNAL:
                raise
            refusal = GraphkilnError(code, str(error)) if code == Code.PLACEMENT_FAILED else None
            result = _wrong(f"it cannot be built: {plain_words(error)}")
            return Candidate(sources, recipe, None, result, refusal=refusal)

    def check(self, candidate: Candidate, *, can_rebuild: bool = True) -> Candidate:
        """The candidate with its result. Even without a reference, it must open.

        Random numbers are compared through a copy that is built with seeds. If the artifact is
        not what its recipe builds, which `can_rebuild` says, such a model need only run.
        """
        if candidate.built is None:
            return candidate
        try:
            session = self.open(candidate)
        except OrtError as error:
            return replace(candidate, result=_wrong(f"it does not open: {plain_words(error)}"))
        if (reference := self.reference) is None:
            return candidate
        if reference.seeds and not can_rebuild:
            failure = reference.failure_to_run(session) if reference.feeds else None
            return candidate if failure is None else replace(candidate, result=_wrong(failure))
        if candidate.recipe.is_approximate:
            return self._check_error(reference, candidate, session)
        if reference.seeds:
            return replace(candidate, result=self._check_seeded(reference, candidate, session))
        return replace(candidate, result=reference.check(lambda: session, _saved(candidate)))

    def open(self, candidate: Candidate) -> Session:
        """Open a candidate that was built."""
        return open_all(candidate.artifact.folder, candidate.artifact.specs, self.interface)

    def runner(self, candidate: Candidate, feeds: Sequence[Feed]) -> Runner:
        """The candidate as an entrant in a race."""

        def opened(threads: int | None = None) -> Run:
            artifact = candidate.artifact
            specs = [replace(spec, threads=threads or spec.threads) for spec in artifact.specs]
            session = open_all(artifact.folder, specs, self.interface)
            return lambda: [session.run_directly(None, feed) for feed in feeds]

        return opened

    def _check_error(
        self, reference: Reference, candidate: Candidate, session: Session
    ) -> Candidate:
        """Other inputs are no measure of the error, but the session must run on them."""
        assert self.max_error is not None
        try:
            runs = [session.run(None, feed) for feed in reference.feeds]
        except OrtError as error:
            return replace(candidate, result=_wrong(f"it does not run: {plain_words(error)}"))
        errors = [reference.error_over({t: runs[t] for t in ts}) for ts in reference.hold_out()]
        distances = (reference.error(*run) for run in enumerate(runs[: reference.samples]))
        result = Verification(verdict=APPROXIMATE)
        if not all(map(math.isfinite, [*errors, *distances])):
            result = _wrong("an output has another shape, or is not finite")
        elif max(errors) > self.max_error:
            result = _wrong(f"its error is {max(errors):.2g}, over {self.max_error:g}")
        return replace(candidate, result=result, errors=errors)

    def _check_seeded(
        self, reference: Reference, candidate: Candidate, real: Session
    ) -> Verification:
        seeded = self.build([reference.seeded(s) for s in candidate.sources], candidate.recipe)
        if seeded.built is None:
            return seeded.result
        # Seeds keep an optimiser from merging two random operators, so the copy would hide that.
        own, all_ = (sum(map(seeding.count, c.artifact.graphs)) for c in (candidate, seeded))
        if own < all_:
            return _wrong("independent random operators were merged")
        result = reference.check(lambda: self.open(seeded), _saved(seeded))
        failure = reference.failure_to_run(real) if result else None
        return result if failure is None else _wrong(failure)


def _saved(candidate: Candidate) -> SavedSession:
    built = candidate.artifact
    return SavedSession(built.folder, built.specs, join if built.kernels.regions else None)


def _wrong(reason: str) -> Verification:
    return Verification(verdict=DIFFERENT, reason=reason)
