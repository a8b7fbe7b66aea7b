"""Lower a graph for a target, have ONNX Runtime optimise it, and save the result."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnxruntime as ort

from graphkiln import passes
from graphkiln.backend import lowering
from graphkiln.backend.recipe import EVERYTHING, KERNEL, Recipe
from graphkiln.ir import composites, protos
from graphkiln.ir.read import LARGE_BYTES, read_proto
from graphkiln.ir.save import data_path, save
from graphkiln.rewrite.trace import Trace
from graphkiln.runtime.manifest import PORTABLE, SESSION, SessionSpec
from graphkiln.runtime.opening import open_spec, session_options
from graphkiln.targets import support
from graphkiln.targets.target import Target


def rule_names() -> list[str]:
    """The rules that can run while a graph is lowered."""
    return [rule.name for rule in (*lowering.all_rules(), *passes.all_rules())]


@dataclass(frozen=True)
class SessionBuilder:
    """Builds sessions for one target and one number of threads."""

    target: Target
    threads: int | None
    work: Path

    def spec(self, model: str, level: str, recipe: Recipe) -> SessionSpec:
        """How to open `model` at an optimisation level, within what `recipe` allows."""
        optimisers = recipe.off - {EVERYTHING, *rule_names()}
        return replace(
            support.plain_spec(self.target, model),
            graph_optimization_level="ORT_DISABLE_ALL" if EVERYTHING in recipe.off else level,
            disabled_optimizers=sorted(name for name in optimisers if not name.startswith(KERNEL)),
            config=dict.fromkeys(sorted(recipe.flags), "1"),
            threads=self.threads,
        )

    def fallback(self, recipe: Recipe) -> SessionSpec:
        """How to open the portable graph on any host."""
        return self.spec(PORTABLE, "ORT_ENABLE_ALL", Recipe(off=recipe.off)).on_cpu()

    def unoptimised(self, model: str) -> SessionSpec:
        """How to open `model` on the target just as it is."""
        return self.spec(model, "ORT_DISABLE_ALL", Recipe())

    def lower(self, source: Path, recipe: Recipe, folder: Path, trace: Trace) -> Path:
        """The lowered graph, which is written into `folder` unless it is the same as `source`."""
        groups = frozenset() if EVERYTHING in recipe.off else recipe.groups
        # ONNX Runtime gives clashing names to the calls of one function that are in subgraphs.
        has_ours = any(each.domain == composites.DOMAIN for each in read_proto(source).functions)
        if groups or recipe.precision or has_ours:
            loaded = lowering.lower(source, folder, groups, trace, recipe.precision)
            if trace.firings or has_ours:
                source = folder / "lowered.onnx"
                save(loaded.model, source, external=True)
        return source

    def build(
        self, source: Path, bundle: Path, recipe: Recipe, name: str = SESSION
    ) -> tuple[SessionSpec, Trace]:
        """Write the file `name` in `bundle` from the model at `source`, and say how to open it."""
        trace = Trace(recipe.off)
        with tempfile.TemporaryDirectory(dir=self.work) as scratch:
            lowered = self.lower(source, recipe, Path(scratch), trace)
            spec = self.spec(lowered.name, self.target.build_level, Recipe(off=recipe.off))
            save_optimised(lowered.parent, spec, bundle / name)
        return self.spec(name, self.target.load_level, recipe), trace


def save_optimised(folder: Path, spec: SessionSpec, saved: Path) -> None:
    """Write the graph that ONNX Runtime makes of the one that `spec` names."""
    saved.parent.mkdir(parents=True, exist_ok=True)
    data_path(saved).unlink(missing_ok=True)
    options = quiet_options(spec, threads=1)
    options.optimized_model_filepath = str(saved)
    for key, value in {
        "optimized_model_external_initializers_file_name": data_path(saved).name,
        "optimized_model_external_initializers_min_size_in_bytes": str(8 * LARGE_BYTES),
        "disable_prepacking": "1",  # Packed weights are not saved, so that is wasted.
    }.items():
        options.add_session_config_entry(f"session.{key}", value)
    open_spec(folder, spec, options)
    _drop_repeated_weights(saved)
    if data_path(saved).exists() and not data_path(saved).stat().st_size:
        data_path(saved).unlink()


def _drop_repeated_weights(saved: Path) -> None:
    """ONNX Runtime 1.24 writes a subgraph's weights twice: as it read them, then as they are."""
    model, is_changed = protos.read_graph(saved), False
    for body in protos.bodies(model):
        if isinstance(body, onnx.GraphProto):
            last = {tensor.name: index for index, tensor in enumerate(body.initializer)}
            for index in sorted(set(range(len(body.initializer))) - {*last.values()}, reverse=True):
                del body.initializer[index]
                is_changed = True
    if is_changed:
        saved.write_bytes(model.SerializeToString())


def quiet_options(spec: SessionSpec, threads: int | None = None) -> ort.SessionOptions:
    """The options of `spec` for use within a compile, whose caller gets errors, not logs."""
    options = session_options(spec, threads)
    options.log_severity_level = 4
    # Threads that go on spinning after a run would take the cores from the next session.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
