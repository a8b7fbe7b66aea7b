"""Make the session and, if it is wrong, find the rule or the optimiser at fault."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from graphkiln.backend.assembly import SESSIONS, Assembly
from graphkiln.backend.recipe import Recipe
from graphkiln.driver.progress import Progress, rule_records
from graphkiln.errors import Code, GraphkilnError
from graphkiln.ir.save import save
from graphkiln.options import Options
from graphkiln.ort import kernels, optimisers
from graphkiln.passes.optimise import open_model
from graphkiln.report import UNVERIFIED, Tuning, Verification
from graphkiln.runtime.manifest import PORTABLE, SessionSpec
from graphkiln.search.bisection import Culprits
from graphkiln.search.candidates import Candidate, Workshop
from graphkiln.search.precision.search import Search
from graphkiln.search.tuning.search import Tuner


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
            barred |= Culprits(self.workshop, self.folder / PORTABLE, self.progress).blame(best)
            best = self._attempt(usual.without(barred), self.progress)
        if best.refusal is not None:
            raise best.refusal
        if best.is_wrong:
            code = Code.VERIFICATION_FAILED if best.specs else Code.COMPILE_FAILED
            raise GraphkilnError(
                code, f"the session is wrong even unoptimised: {best.result.reason}"
            )
        if self.options.tune and best.built.lowest_budget is None:
            best = self._tune(best, barred)
        if self.options.precision and best.built.lowest_budget is None:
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
