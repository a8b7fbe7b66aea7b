"""Make the session and, if it is wrong, find the rule or the optimiser at fault."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from graphkiln.candidates import Candidate, Workshop
from graphkiln.errors import Code, GraphkilnError
from graphkiln.model import kernels
from graphkiln.model.save import save
from graphkiln.optimise import open_model
from graphkiln.options import Options
from graphkiln.precision.search import Search
from graphkiln.progress import Progress, rule_records
from graphkiln.report import UNVERIFIED, Blame, Tuning, Verification
from graphkiln.runtime.manifest import PORTABLE, SESSION, SessionSpec
from graphkiln.targets import lowering, optimisers
from graphkiln.targets.build import rule_names
from graphkiln.targets.recipe import EVERYTHING, Recipe
from graphkiln.tuning.search import Tuner
from graphkiln.verification.divergence import first_divergence


@dataclass
class DeviceSession:
    """Writes `session/` into `folder`, from the portable graph of `model` that is there."""

    model: Path
    folder: Path
    options: Options
    workshop: Workshop
    progress: Progress
    earlier: Tuning | None = None
    """What tuning chose for the same graph with other weights."""

    def make(self) -> tuple[SessionSpec, SessionSpec, Verification]:
        """Return how to open the session and the portable graph, and the session's verification."""
        builder, barred = self.workshop.builder, optimisers.UNSOUND.union(self.options.skip)
        usual = builder.target.recipe(self.options.threads)
        best = self._attempt(usual.without(barred), self.progress)
        if best.is_wrong:
            if (missing := self._missing_operator()) is not None:
                shutil.rmtree((self.folder / SESSION).parent)
                self.progress.warnings.append(f"the bundle has only the portable graph: {missing}")
                spec = builder.fallback(usual)
                return spec, spec, Verification(verdict=UNVERIFIED, reason=missing)
            with self.progress.stage("blame"):
                barred |= self._blame(best)
            best = self._attempt(usual.without(barred), self.progress)
        if best.is_wrong:
            code = Code.COMPILE_FAILED if best.spec is None else Code.VERIFICATION_FAILED
            raise GraphkilnError(
                code, f"the session is wrong even unoptimised: {best.result.reason}"
            )
        if self.options.tune:
            best = self._tune(best, barred)
        if self.options.precision:
            best = self._lower_precision(best)
        stages = dict.fromkeys(stage for stage, _ in best.trace.seconds)
        records = (record for stage in stages for record in rule_records(best.trace, stage))
        self.progress.stages["build session"].rules = [each for each in records if each.fired]
        assert best.spec is not None
        return best.spec, builder.fallback(usual.without(barred)), best.result

    def _attempt(self, recipe: Recipe, progress: Progress) -> Candidate:
        return self.workshop.attempt(self.folder / PORTABLE, self.folder, recipe, progress)

    def _tune(self, first: Candidate, barred: frozenset[str]) -> Candidate:
        reference, work = self.workshop.reference, self.workshop.builder.work
        if reference is None or not first.result:
            self.progress.warnings.append("nothing was tuned: only verified sessions may race")
            return first
        with self.progress.stage("tune"):
            original = work / "original.onnx"
            save(open_model(self.model, work, self.options).model, original, external=True)
            feeds = reference.feeds[: reference.samples or None]
            tuner = Tuner(self.workshop, first, original, feeds, barred)
            repeated = self.earlier and tuner.repeat(self.earlier)
            self.progress.tuning = repeated or tuner.run(self.options.tune_seconds)
        return tuner.best

    def _lower_precision(self, full: Candidate) -> Candidate:
        with self.progress.stage("precision"):
            search = Search(self.workshop, self.folder / PORTABLE, self.options)
            best = search.run(full)
        self.progress.precision = search.record
        if search.record.reason:
            self.progress.warnings.append(
                f"the session keeps its precision: {search.record.reason}"
            )
        return best

    def _missing_operator(self) -> str | None:
        """Why no session can be built at all, if that is for want of a custom operator."""
        try:
            kernels.open_plain(self.folder / PORTABLE)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            return kernels.explain_refusal(error, self.model.name)
        return None

    def _blame(self, wrong: Candidate) -> set[str]:
        reference, tensor = self.workshop.reference, None
        if wrong.spec is not None and reference is not None and not reference.seeds:
            graphs = self.folder / PORTABLE, self.folder / SESSION
            tensor = first_divergence(*graphs, reference, self.workshop.builder.work)
        culprits = self._culprits(wrong)
        for name in culprits:
            owner = "graphkiln" if name in rule_names() else "onnxruntime"
            reason = wrong.result.reason or ""
            self.progress.blamed.append(Blame(rule=name, owner=owner, tensor=tensor, reason=reason))
        return set(culprits)

    def _culprits(self, wrong: Candidate) -> list[str]:
        """A smallest set of lowering rules and optimisers without which the session is right."""

        def cures(names: Collection[str]) -> bool:
            return (
                bool(names) and not self._attempt(wrong.recipe.without(names), Progress()).is_wrong
            )

        fired = {firing.rule for firing in wrong.trace.firings}
        names = [r.name for r in lowering.all_rules() if r.name in fired or wrong.spec is None]
        # With one optimiser off, another may take its place, so the suspects are listed again.
        while not cures(names):
            if not (new := self._suspects(wrong.recipe.without(names))):
                return [EVERYTHING]
            names += new
        # The shortest run of suspects that cures it ends in one that is needed.
        needed: list[str] = []
        while names and not cures(needed):
            low, high = 0, len(names)
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if cures(needed + names[:middle]) else (middle, high)
            needed.append(names[high - 1])
            names = names[: high - 1]
        return needed

    def _suspects(self, recipe: Recipe) -> list[str]:
        """ONNX Runtime's optimisers that still change the graph, with all lowering off."""
        provider = self.workshop.builder.target.fingerprint.provider
        found = optimisers.suspects(self.folder / PORTABLE, provider, sorted(recipe.off))
        return [name for name in found if name not in recipe.off]
