"""Make the session and, if it is wrong, find the rule or the optimiser at fault."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from graphkiln.assembly import SESSIONS, Assembly
from graphkiln.candidates import Candidate, Workshop
from graphkiln.errors import Code, GraphkilnError
from graphkiln.model import kernels
from graphkiln.model.save import save
from graphkiln.optimise import open_model
from graphkiln.options import Options
from graphkiln.precision.search import Search
from graphkiln.progress import Progress, rule_records
from graphkiln.report import UNVERIFIED, Blame, Tuning, Verification
from graphkiln.runtime.manifest import PORTABLE, SessionSpec
from graphkiln.targets import lowering, optimisers
from graphkiln.targets.build import rule_names
from graphkiln.targets.recipe import EVERYTHING, KERNEL, Recipe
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

    def make(self) -> tuple[Candidate, SessionSpec]:
        """Return the session, and how to open the portable graph in its place."""
        builder, barred = self.workshop.builder, optimisers.UNSOUND.union(self.options.skip)
        usual = builder.target.recipe(self.options.threads)
        best = self._attempt(usual.without(barred), self.progress)
        if best.is_wrong and best.refusal is None:
            if (missing := self._missing_operator()) is not None:
                return self._without_session(best, missing), builder.fallback(usual)
            with self.progress.stage("blame"):
                barred |= self._blame(best)
            best = self._attempt(usual.without(barred), self.progress)
        if best.refusal is not None:
            raise best.refusal
        if best.is_wrong:
            code = Code.VERIFICATION_FAILED if best.specs else Code.COMPILE_FAILED
            raise GraphkilnError(
                code, f"the session is wrong even unoptimised: {best.result.reason}"
            )
        if self.options.tune:
            best = self._tune(best, barred)
        if self.options.precision:
            best = self._lower_precision(best)
        trace = best.built.trace
        stages = dict.fromkeys(stage for stage, _ in trace.seconds)
        records = (record for stage in stages for record in rule_records(trace, stage))
        self.progress.stages["build session"].rules = [each for each in records if each.fired]
        return best, builder.fallback(usual.without(barred))

    def _without_session(self, failed: Candidate, missing: str) -> Candidate:
        """What is left for a model with a custom operator: its portable graph, on the CPU."""
        options = self.options
        if self.workshop.assembler.placer or options.segments or options.memory_budget:
            message = f"{self.model.name}: these options need a session, but {missing}"
            raise GraphkilnError(Code.UNSUPPORTED_MODEL, message)
        shutil.rmtree(self.folder / SESSIONS)
        self.progress.warnings.append(f"the bundle has only the portable graph: {missing}")
        return replace(
            failed, built=Assembly(), result=Verification(verdict=UNVERIFIED, reason=missing)
        )

    def _attempt(self, recipe: Recipe, progress: Progress) -> Candidate:
        return self.workshop.attempt([self.folder / PORTABLE], self.folder, recipe, progress)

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
        if len(wrong.specs) == 1 and reference is not None and not reference.seeds:
            graphs = self.folder / PORTABLE, wrong.graphs[0]
            tensor = first_divergence(*graphs, reference, self.workshop.builder.work)
        culprits = self._culprits(wrong)
        for name in culprits:
            owner = "graphkiln" if name in rule_names() else "onnxruntime"
            owner = self.workshop.builder.target.device if name.startswith(KERNEL) else owner
            reason = wrong.result.reason or ""
            self.progress.blamed.append(Blame(rule=name, owner=owner, tensor=tensor, reason=reason))
        return set(culprits)

    def _culprits(self, wrong: Candidate) -> list[str]:
        """A smallest set of lowering rules, optimisers and kernels without which the session is right."""

        def cures(names: Collection[str]) -> bool:
            return (
                bool(names) and not self._attempt(wrong.recipe.without(names), Progress()).is_wrong
            )

        fired = {firing.rule for firing in wrong.built.trace.firings}
        names = [r.name for r in lowering.all_rules() if r.name in fired or not wrong.specs]
        # With one optimiser off, another may take its place, so the suspects are listed again.
        while not cures(names):
            recipe = wrong.recipe.without(names)
            if not (new := self._suspects(recipe) or self._kernels(recipe)):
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

    def _kernels(self, recipe: Recipe) -> list[str]:
        """The operators that a device may still run. Control flow takes the most with it."""
        placer = self.workshop.assembler.placer
        origins = placer.origins.nodes.values() if placer else ()
        containers = {origin.parent.operator for origin in origins if origin.parent}
        operators = sorted(
            {origin.operator for origin in origins}, key=lambda o: (o in containers, o)
        )
        return [KERNEL + each for each in operators if KERNEL + each not in recipe.off]

    def _suspects(self, recipe: Recipe) -> list[str]:
        """ONNX Runtime's optimisers that still change the graph, with all lowering off."""
        provider = self.workshop.builder.target.fingerprint.provider
        found = optimisers.suspects(self.folder / PORTABLE, provider, sorted(recipe.off))
        return [name for name in found if name not in recipe.off]
