"""From graphs and a recipe to an artifact, by the list of steps at the end of this file."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from graphkiln import passes
from graphkiln.analysis.workload import Workload
from graphkiln.backend import lowering
from graphkiln.backend.artifact import Artifact, OwnFolder, add_library
from graphkiln.backend.lowering import BEFORE_NATIVE, Lowering
from graphkiln.backend.memory import budget
from graphkiln.backend.memory.checkpoints import OverBudgetError
from graphkiln.backend.native import toolchain
from graphkiln.backend.native.printer import Source, print_library
from graphkiln.backend.native.regions.joining import join
from graphkiln.backend.native.substitution import Kernels
from graphkiln.backend.native.summary import Summary
from graphkiln.backend.optimisers import allowance, axes
from graphkiln.backend.placement import saved
from graphkiln.backend.placement.origins import Origins
from graphkiln.backend.placement.placer import Placer
from graphkiln.backend.recipe import Recipe
from graphkiln.ir import composites, native, protos
from graphkiln.ir.load import load
from graphkiln.ir.read import read_proto
from graphkiln.ir.regions import REGION
from graphkiln.ir.save import save, to_text
from graphkiln.ort.saving import save_optimised
from graphkiln.report import BudgetRecord
from graphkiln.rewrite.trace import Trace
from graphkiln.runtime.manifest import SESSION, SESSION_FOLDER, UNOPTIMISED, SessionSpec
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
    kernel_sources: list[Source] = field(default_factory=list)
    specs: list[SessionSpec] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)
    kernels: Summary = field(default_factory=Summary)
    budgets: list[BudgetRecord] = field(default_factory=list)
    lowest_budget: int | None = None
    dumps: dict[str, str] = field(default_factory=dict)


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
        kernel_sources=made.kernel_sources,
        budgets=made.budgets,
        lowest_budget=made.lowest_budget,
        dumps=made.dumps,
        seconds=seconds,
    )


def as_they_are(setup: Setup, sources: Sequence[Path], recipe: Recipe) -> Artifact:
    """An artifact that only refers to `sources`, and has ONNX Runtime optimise them on load."""
    home = OwnFolder(setup.work)
    names = {source: os.path.relpath(source, home.path) for source in sources}
    return Artifact(home, [portable_spec(setup, *each, recipe) for each in names.items()])


def portable_spec(setup: Setup, graph: Path, name: str, recipe: Recipe) -> SessionSpec:
    """How any CPU opens and optimises the model at `graph`, by the path `name`."""
    allowed = allowance(graph, setup.work, for_any_cpu=True)
    return recipe.spec(setup.target, name, "ORT_ENABLE_ALL", allowed).on_cpu()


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
            is_last = graph is made.graphs[-1]
            graph.lowering = Lowering(source, made.scratch, made.trace, flat=flat, is_last=is_last)
            graph.lowering.apply(
                recipe.groups & BEFORE_NATIVE if recipe.native else (), recipe.precision
            )
            graph.model = graph.lowering.loaded.model if has_ours else None


def generate_kernels(made: Build) -> None:
    """Put kernels of our own in the place of nodes, and compile them into one library."""
    recipe = made.recipe
    if not recipe.native:
        return
    isa = toolchain.for_host(made.setup.target.instruction_sets[0])
    kernels = Kernels(schedule=recipe.schedule, formats=recipe.formats)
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
        made.kernel_sources, code = sources, print_library(sources)
        made.library = add_library(made.folder, toolchain.build_library(code, isa, made.scratch))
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
            specs = [_optimise_for_cpu(made, graph.file(), name)]
        else:
            specs = setup.placer.build(graph.file(), made.folder, recipe, name, workload)
            for spec in specs if graph is not made.graphs[-1] else ():
                workload = workload.after(made.folder, spec)
        made.specs += specs
        made.sources += [index] * len(specs)
    if len(made.specs) > 1:
        saved.keep_apart([made.folder / spec.model for spec in made.specs])


def _optimise_for_cpu(made: Build, source: Path, name: str) -> SessionSpec:
    target, recipe = made.setup.target, made.recipe
    allowed = allowance(source, made.scratch, for_any_cpu=False)
    # Blocked convolutions gain too much to lose them over two inputs that both say "batch".
    is_blocked = "NchwcTransformer" in allowed.optimisers
    with contextlib.nullcontext() if is_blocked else axes.without_shared_names(source) as apart:
        if apart:
            allowed = replace(allowance(apart, made.scratch, for_any_cpu=False), may_reuse=False)
        building = recipe.spec(target, name, target.build_level, allowed)
        save_optimised(apart or source, made.folder, replace(building, library=made.library))
    if apart:
        axes.restore_names(made.folder / name, source)
    if target.load_level != UNOPTIMISED:  # The host that opens it goes on from here.
        allowed = allowance(made.folder / name, made.scratch, for_any_cpu=True)
        # Nothing is left to fold but an interlock, which must wait for the other optimisers.
        allowed = replace(allowed, optimisers=allowed.optimisers - {"ConstantFolding"})
    return replace(recipe.spec(target, name, target.load_level, allowed), library=made.library)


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


def join_regions(made: Build) -> None:
    """Make one call of each run of nodes that our library can do by itself.

    A memory budget is kept node by node in ONNX Runtime's arena, so it leaves the nodes apart.
    """
    is_disabled = REGION in made.recipe.disabled_native_kernels
    if made.library is None or is_disabled or made.setup.memory_budget is not None:
        return
    for spec in made.specs:
        with protos.editing(made.folder / spec.model) as model:
            made.kernels.regions += join(model)


STEPS: list[Callable[[Build], None]] = [
    name_nodes,
    prepare,
    generate_kernels,
    lower,
    optimise,
    fit_budget,
    join_regions,
]
"""Those before `optimise` edit `Build.graphs`. Those after it edit the files of `Build.specs`."""
