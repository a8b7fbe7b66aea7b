"""From graphs and a recipe to finished sessions: lowered, placed, and within the memory budget."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from graphkiln.analysis.workload import Workload
from graphkiln.backend.build import SessionBuilder
from graphkiln.backend.memory import budget
from graphkiln.backend.memory.checkpoints import OverBudgetError
from graphkiln.backend.placement import saved
from graphkiln.backend.placement.placer import Placer
from graphkiln.backend.recipe import Recipe
from graphkiln.report import BudgetRecord
from graphkiln.rewrite.trace import Trace
from graphkiln.runtime.manifest import SESSION, SessionSpec

SESSIONS = Path(SESSION).parent


@dataclass
class Assembly:
    """Sessions that run in order. The usual one is the whole model."""

    specs: list[SessionSpec] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)
    """For each, the index of the graph that it is made from."""
    trace: Trace = field(default_factory=Trace)
    budgets: list[BudgetRecord] = field(default_factory=list)
    lowest_budget: int | None = None
    """If the budget is not met: the lowest that would be."""


@dataclass(frozen=True)
class Assembler:
    """Builds for one compile. Only a target other than the CPU has a `placer`."""

    builder: SessionBuilder
    placer: Placer | None
    workload: Workload
    memory_budget: int | None

    def build(self, sources: Sequence[Path], folder: Path, recipe: Recipe) -> Assembly:
        """Write `session/` into `folder`, from a model or from its stages."""
        shutil.rmtree(folder / SESSIONS, ignore_errors=True)
        made, workload = Assembly(), self.workload
        for index, source in enumerate(sources):
            name = SESSION if len(sources) == 1 else f"{SESSIONS}/stage-{index}.onnx"
            if self.placer is None:
                spec, made.trace = self.builder.build(source, folder, recipe, name)
                specs = [spec]
            else:
                specs, made.trace = self.placer.build(source, folder, recipe, name, workload)
                for spec in specs if index < len(sources) - 1 else ():
                    workload = workload.after(folder, spec)
            made.specs += specs
            made.sources += [index] * len(specs)
        if len(made.specs) > 1:
            saved.keep_apart([folder / spec.model for spec in made.specs])
        if self.memory_budget is not None:
            self._fit(made, folder, self.memory_budget)
        return made

    def _fit(self, made: Assembly, folder: Path, limit: int) -> None:
        workload, lowest = self.workload, []
        for index, spec in enumerate(made.specs):
            if index:
                workload = workload.after(folder, made.specs[index - 1])
            try:
                made.specs[index], record = budget.fit(
                    folder, spec, limit, workload, self.builder.work
                )
                made.budgets.append(record)
            except OverBudgetError as error:
                lowest.append(error.lowest)
        made.lowest_budget = max(lowest, default=None)
