"""Have ONNX Runtime optimise a graph for a target, and save the result."""

import shutil
from collections.abc import Collection
from pathlib import Path

import onnxruntime as ort

from graphkiln.model.read import LARGE_BYTES
from graphkiln.model.save import data_path
from graphkiln.runtime.host import CPU_PROVIDER
from graphkiln.runtime.manifest import PORTABLE, SESSION, SessionSpec
from graphkiln.runtime.session import open_spec, session_options
from graphkiln.targets.target import Target

EVERY_OPTIMISER = "*"
"""Among disabled optimisers: the whole of ONNX Runtime's optimisation is off."""


def _spec(model: str, provider: str, level: str, disabled: Collection[str]) -> SessionSpec:
    level = "ORT_DISABLE_ALL" if EVERY_OPTIMISER in disabled else level
    return SessionSpec(model, level, [provider], [{}], sorted(set(disabled) - {EVERY_OPTIMISER}))


def portable_spec(disabled: Collection[str] = ()) -> SessionSpec:
    """How to open the portable graph on any host."""
    return _spec(PORTABLE, CPU_PROVIDER, "ORT_ENABLE_ALL", disabled)


def build_session(
    source: Path, bundle: Path, target: Target, disabled: Collection[str]
) -> SessionSpec:
    """Write `session/` in `bundle` from the model at `source`, and say how to open it."""
    provider, saved = target.fingerprint.provider, bundle / SESSION
    shutil.rmtree(saved.parent, ignore_errors=True)
    saved.parent.mkdir(parents=True)
    spec = _spec(source.name, provider, target.build_level, disabled)
    options = quiet_options(spec, threads=1)
    options.optimized_model_filepath = str(saved)
    for key, value in {
        "optimized_model_external_initializers_file_name": data_path(saved).name,
        "optimized_model_external_initializers_min_size_in_bytes": str(8 * LARGE_BYTES),
        "disable_prepacking": "1",  # Packed weights are not saved, so packing them is wasted.
    }.items():
        options.add_session_config_entry(f"session.{key}", value)
    open_spec(source.parent, spec, options)
    if data_path(saved).exists() and not data_path(saved).stat().st_size:
        data_path(saved).unlink()
    return _spec(SESSION, provider, target.load_level, disabled)


def quiet_options(spec: SessionSpec, threads: int | None = None) -> ort.SessionOptions:
    """The options of `spec` for use within a compile, whose caller gets errors, not logs."""
    options = session_options(spec, threads)
    options.log_severity_level = 4
    return options
