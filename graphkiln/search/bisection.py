"""Find the rules, optimisers and kernels that make a session wrong."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from graphkiln.backend import lowering
from graphkiln.backend.build import rule_names
from graphkiln.backend.recipe import EVERYTHING, KERNEL, Recipe
from graphkiln.driver.progress import Progress
from graphkiln.ort import optimisers
from graphkiln.report import Blame
from graphkiln.search.candidates import Candidate, Workshop
from graphkiln.verification.divergence import first_divergence


@dataclass(frozen=True)
class Culprits:
    """Searches among what goes into sessions of the graph at `portable`."""

    workshop: Workshop
    portable: Path
    progress: Progress

    def blame(self, wrong: Candidate) -> set[str]:
        """Report and return what `wrong` must go without. Its files are used up."""
        reference, builder, tensor = self.workshop.reference, self.workshop.builder, None
        with self.progress.stage("blame"):
            if len(wrong.specs) == 1 and reference is not None and not reference.seeds:
                tensor = first_divergence(self.portable, wrong.graphs[0], reference, builder.work)
            culprits = self._fewest(wrong)
        for name in culprits:
            owner = "graphkiln" if name in rule_names() else "onnxruntime"
            owner = builder.target.device if name.startswith(KERNEL) else owner
            reason = wrong.result.reason or ""
            self.progress.blamed.append(Blame(rule=name, owner=owner, tensor=tensor, reason=reason))
        return set(culprits)

    def _fewest(self, wrong: Candidate) -> list[str]:
        """A smallest set of them without which the session is right."""
        # A budget changes no value, and meeting it would cost a search in each trial.
        assembler = replace(self.workshop.assembler, memory_budget=None)
        workshop = replace(self.workshop, assembler=assembler)

        def cures(names: Collection[str]) -> bool:
            trial = wrong.sources, wrong.folder, wrong.recipe.without(names), Progress()
            return bool(names) and not workshop.attempt(*trial).is_wrong

        fired = {firing.rule for firing in wrong.built.trace.firings}
        is_known = bool(wrong.specs) and len(wrong.sources) == 1
        names = [r.name for r in lowering.all_rules() if r.name in fired or not is_known]
        names = [] if self.workshop.assembler.placer else names
        # With one optimiser off, another may take its place, so the suspects are listed again.
        while not cures(names):
            recipe = wrong.recipe.without(names)
            if not (new := self._optimisers(recipe) or self._kernels(recipe)):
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
        operators = sorted({o.operator for o in origins}, key=lambda op: (op in containers, op))
        return [KERNEL + each for each in operators if KERNEL + each not in recipe.off]

    def _optimisers(self, recipe: Recipe) -> list[str]:
        """ONNX Runtime's optimisers that still change the graph, with all lowering off."""
        provider = self.workshop.builder.target.fingerprint.provider
        found = optimisers.suspects(self.portable, provider, sorted(recipe.off))
        return [name for name in found if name not in recipe.off]
