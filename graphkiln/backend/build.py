"""From graphs and a recipe to an artifact, by the list of steps at the end of this file."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from graphkiln import passes
from graphkiln.analysis.workload import Workload
from graphkiln.backend import lowering
from graphkiln.backend.artifact import Artifact, OwnFolder
from graphkiln.backend.lowering import BEFORE_NATIVE, Lowering
from graphkiln.backend.memory import budget
from graphkiln.backend.memory.checkpoints import OverBudgetError
from graphkiln.backend.native import toolchain
from graphkiln.backend.native.printer import print_library
from graphkiln.backend.native.substitution import Kernels
from graphkiln.backend.native.summary import Summary
from graphkiln.backend.placement import saved
from graphkiln.backend.placement.origins import Origins
from graphkiln.backend.placement.placer import Placer
from graphkiln.backend.recipe import Recipe
from graphkiln.ir import composites, native
from graphkiln.ir.load import load
from graphkiln.ir.read import read_proto
from graphkiln.ir.save import save, to_text
from graphkiln.ort.saving import save_optimised
from graphkiln.report import BudgetRecord
from graphkiln.rewrite.trace import Trace
from graphkiln.runtime.manifest import SESSION, SESSION_FOLDER, SessionSpec, digest_of
from graphkiln.targets.target import Target


def rule_names() -> list[str]:
    """The rules that can run while a graph is lowered."""
    return [rule.name for rule in (*lowering.all_rules(), *passes.all_rules())]


@dataclass(frozen=True)
class Setup:
    """What all the builds of one compile share."""

    target: Target
    work: Path
    workload: Workload
    placer: Placer | None = None
    """Only a target other than the CPU has one."""
    memory_budget: int | None = None
    dump: bool = False
    """Whether `dump_ir` was asked for."""


@dataclass
class Graph:
    """One graph on its way to ONNX Runtime. It stays a file until a step wants to edit it."""

    path: Path
    scratch: Path
    model: ir.Model | None = None
    lowering: Lowering | None = None

    def file(self) -> Path:
        """The graph with all edits so far."""
        if self.model is not None:
            self.path = Path(tempfile.mkdtemp(dir=self.scratch), "lowered.onnx")
            save(self.model, self.path, external=True)
            self.model = None
        return self.path


@dataclass
class Build:
    """An artifact in the making. Each step reads and adds to this; `Artifact` explains the rest."""

    setup: Setup
    recipe: Recipe
    graphs: list[Graph]
    """The model, or its stages in order."""
    folder: Path
    """The artifact's own. Only files for the bundle go here."""
    scratch: Path
    """Deleted after the last step."""
    trace: Trace
    library: str | None = None
    specs: list[SessionSpec] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)
    kernels: Summary = field(default_factory=Summary)
    budgets: list[BudgetRecord] = field(default_factory=list)
    lowest_budget: int | None = None
    dumps: dict[str, str] = field(default_factory=dict)

    def add_library(self, file: Path) -> None:
        """Copy in the shared library that has the custom operators of all the graphs.

        It is named by its contents, since a process loads each path only once.
        """
        self.library = f"{SESSION_FOLDER}kernels-{digest_of(file)[-16:]}{file.suffix}"
        (self.folder / SESSION_FOLDER).mkdir(exist_ok=True)
        shutil.copyfile(file, self.folder / self.library)


def build(setup: Setup, sources: Sequence[Path], recipe: Recipe) -> Artifact:
    """Build the session of a model, or those of its stages."""
    home, seconds = OwnFolder(setup.work), {}
    with tempfile.TemporaryDirectory(dir=setup.work) as scratch:
        graphs = [Graph(source, Path(scratch)) for source in sources]
        made = Build(setup, recipe, graphs, home.path, Path(scratch), Trace(recipe.disabled_rules))
        for step in STEPS:
            started = time.perf_counter()
            step(made)
            seconds[step.__name__] = round(time.perf_counter() - started, 6)
            if setup.dump:
                _dump(made, step.__name__)
    return Artifact(
        home,
        made.specs,
        made.sources,
        trace=made.trace,
        kernels=made.kernels,
        budgets=made.budgets,
        lowest_budget=made.lowest_budget,
        dumps=made.dumps,
        seconds=seconds,
    )


def as_they_are(setup: Setup, sources: Sequence[Path], recipe: Recipe) -> Artifact:
    """An artifact that only refers to `sources`, and has ONNX Runtime optimise them on load."""
    home = OwnFolder(setup.work)
    paths = (os.path.relpath(source, home.path) for source in sources)
    return Artifact(home, [recipe.spec(setup.target, p, "ORT_ENABLE_ALL") for p in paths])


def _dump(made: Build, step: str) -> None:
    for index, graph in enumerate(made.graphs):
        if graph.model is not None:
            made.dumps[f"{step}-{index}.onnxtxt"] = to_text(graph.model)


def name_nodes(made: Build) -> None:
    """For a device: give the nodes the names that pins and back-offs know them by."""
    for graph in made.graphs if made.setup.placer else ():
        graph.model = Origins(load(graph.file(), made.scratch)).model


def prepare(made: Build) -> None:
    """Inline composites and groups, lower the precision, and recognise activations and norms."""
    recipe = made.recipe
    for graph in made.graphs:
        source = graph.file()
        # ONNX Runtime gives clashing names to the calls of one function that are in subgraphs.
        has_ours = any(each.domain == composites.DOMAIN for each in read_proto(source).functions)
        flat = recipe.native or bool(recipe.precision) or "matmuls" in recipe.groups
        if recipe.groups or flat or has_ours:
            graph.lowering = Lowering(source, made.scratch, made.trace, flat=flat)
            graph.lowering.apply(
                recipe.groups & BEFORE_NATIVE if recipe.native else (), recipe.precision
            )
            graph.model = graph.lowering.loaded.model if has_ours else None


def generate_kernels(made: Build) -> None:
    """Put kernels of our own in the place of nodes, and compile them into one library."""
    recipe = made.recipe
    if not recipe.native:
        return
    isa, kernels = toolchain.for_host(made.setup.target.fingerprint.isa), Kernels()
    for graph in made.graphs:
        assert graph.lowering is not None
        loaded, facts = graph.lowering.loaded, graph.lowering.manager.facts
        kernels.substitute(
            facts, loaded.scratch, recipe.disabled_native_kernels, lifts="lifting" in recipe.groups
        )
        if native.DOMAIN in loaded.model.opset_imports:
            graph.model = loaded.model
    made.kernels = kernels.summary
    if sources := list(kernels.sources.values()):
        code = print_library(sources)
        made.add_library(toolchain.build_library(code, isa, made.scratch))
        if made.setup.dump:
            made.dumps["kernels.c"] = code
            made.dumps["kernels.loops"] = "\n\n".join(each.loops for each in sources) + "\n"


def lower(made: Build) -> None:
    """Apply the recipe's rules to the nodes that ONNX Runtime will run."""
    groups = made.recipe.groups - BEFORE_NATIVE if made.recipe.native else made.recipe.groups
    for graph in made.graphs:
        if graph.lowering is not None:
            graph.lowering.apply(groups)
            model = graph.lowering.finish()
            graph.model = model if graph.lowering.has_fired else graph.model
            graph.lowering = None


def optimise(made: Build) -> None:
    """Have ONNX Runtime optimise and save each graph; for a device, with its nodes placed."""
    setup, recipe, workload = made.setup, made.recipe, made.setup.workload
    for index, graph in enumerate(made.graphs):
        name = SESSION if len(made.graphs) == 1 else f"{SESSION_FOLDER}stage-{index}.onnx"
        if setup.placer is None:
            building, loading = (
                replace(recipe.spec(setup.target, name, level), library=made.library)
                for level in (setup.target.build_level, setup.target.load_level)
            )
            save_optimised(graph.file(), made.folder, building)
            specs = [loading]
        else:
            specs = setup.placer.build(graph.file(), made.folder, recipe, name, workload)
            for spec in specs if graph is not made.graphs[-1] else ():
                workload = workload.after(made.folder, spec)
        made.specs += specs
        made.sources += [index] * len(specs)
    if len(made.specs) > 1:
        saved.keep_apart([made.folder / spec.model for spec in made.specs])


def fit_budget(made: Build) -> None:
    """Reorder and repeat nodes until each session keeps to the memory budget."""
    workload, limit = made.setup.workload, made.setup.memory_budget
    if limit is None:
        return
    for index, spec in enumerate(made.specs):
        if index:
            workload = workload.after(made.folder, made.specs[index - 1])
        try:
            made.specs[index], record = budget.fit(made.folder, spec, limit, workload, made.scratch)
            made.budgets.append(record)
        except OverBudgetError as error:
            made.lowest_budget = max(error.lowest, made.lowest_budget or 0)


STEPS: list[Callable[[Build], None]] = [
    name_nodes,
    prepare,
    generate_kernels,
    lower,
    optimise,
    fit_budget,
]
"""Those before `optimise` edit `Build.graphs`. Those after it edit the files of `Build.specs`."""
