"""Lower a graph for a target, have ONNX Runtime optimise it, and save the result."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from graphkiln import passes
from graphkiln.model.read import LARGE_BYTES
from graphkiln.model.save import data_path, save
from graphkiln.rewrite.trace import Trace
from graphkiln.runtime.host import CPU_PROVIDER
from graphkiln.runtime.manifest import PORTABLE, SESSION, SessionSpec
from graphkiln.runtime.session import open_spec, session_options
from graphkiln.targets import lowering
from graphkiln.targets.recipe import EVERYTHING, Recipe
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

    def _spec(self, model: str, level: str, recipe: Recipe, provider: str = "") -> SessionSpec:
        """How to open `model` at an optimisation level, within what `recipe` allows."""
        return SessionSpec(
            model,
            "ORT_DISABLE_ALL" if EVERYTHING in recipe.off else level,
            [provider or self.target.fingerprint.provider],
            [{}],
            sorted(recipe.off - {EVERYTHING, *rule_names()}),
            dict.fromkeys(sorted(recipe.flags), "1"),
            self.threads,
        )

    def fallback(self, recipe: Recipe) -> SessionSpec:
        """How to open the portable graph on any host."""
        return self._spec(PORTABLE, "ORT_ENABLE_ALL", Recipe(off=recipe.off), CPU_PROVIDER)

    def unoptimised(self, model: str) -> SessionSpec:
        """How to open `model` on the target just as it is."""
        return self._spec(model, "ORT_DISABLE_ALL", Recipe())

    def _lower(self, source: Path, recipe: Recipe, folder: Path) -> tuple[Path, Trace]:
        """The lowered graph, which is written into `folder` unless it is the same as `source`."""
        trace = Trace(recipe.off)
        groups = frozenset() if EVERYTHING in recipe.off else recipe.groups
        if groups or recipe.precision:
            loaded = lowering.lower(source, folder, groups, trace, recipe.precision)
            if trace.firings:
                source = folder / "lowered.onnx"
                save(loaded.model, source, external=True)
        return source, trace

    def build(self, source: Path, bundle: Path, recipe: Recipe) -> tuple[SessionSpec, Trace]:
        """Write `session/` in `bundle` from the model at `source`, and say how to open it."""
        saved = bundle / SESSION
        shutil.rmtree(saved.parent, ignore_errors=True)
        saved.parent.mkdir(parents=True)
        with tempfile.TemporaryDirectory(dir=self.work) as scratch:
            lowered, trace = self._lower(source, recipe, Path(scratch))
            spec = self._spec(lowered.name, self.target.build_level, Recipe(off=recipe.off))
            options = quiet_options(spec, threads=1)
            options.optimized_model_filepath = str(saved)
            for key, value in {
                "optimized_model_external_initializers_file_name": data_path(saved).name,
                "optimized_model_external_initializers_min_size_in_bytes": str(8 * LARGE_BYTES),
                "disable_prepacking": "1",  # Packed weights are not saved, so that is wasted.
            }.items():
                options.add_session_config_entry(f"session.{key}", value)
            open_spec(lowered.parent, spec, options)
        if data_path(saved).exists() and not data_path(saved).stat().st_size:
            data_path(saved).unlink()
        return self._spec(SESSION, self.target.load_level, recipe), trace


def quiet_options(spec: SessionSpec, threads: int | None = None) -> ort.SessionOptions:
    """The options of `spec` for use within a compile, whose caller gets errors, not logs."""
    options = session_options(spec, threads)
    options.log_severity_level = 4
    # Threads that go on spinning after a run would take the cores from the next session.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
