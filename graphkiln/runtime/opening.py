"""Open one graph of a bundle with the options that its manifest gives."""

from pathlib import Path

import numpy as np
import onnxruntime as ort

from graphkiln.runtime import providers
from graphkiln.runtime.manifest import SessionSpec


class ProviderError(RuntimeError):
    """The provider that a session is for did not start."""


def session_options(spec: SessionSpec, threads: int | None = None) -> ort.SessionOptions:
    """The options that `spec` asks for."""
    options = ort.SessionOptions()
    level = getattr(ort.GraphOptimizationLevel, spec.graph_optimization_level)
    options.graph_optimization_level = level
    options.intra_op_num_threads = threads or spec.threads or 0
    options.execution_order = getattr(ort.ExecutionOrder, spec.execution_order)
    options.enable_mem_pattern = spec.enable_mem_pattern
    options.enable_mem_reuse = spec.enable_mem_reuse
    if spec.providers != [providers.CPU_PROVIDER]:
        options.log_severity_level = 3  # It would warn of each back-off, which the report has.
    for key, value in spec.config.items():
        options.add_session_config_entry(key, value)
    return options


def open_spec(folder: Path, spec: SessionSpec, options: ort.SessionOptions) -> ort.InferenceSession:
    """Open the graph that `spec` names."""
    return open_model(str(folder / spec.model), spec, options)


def open_model(
    model: str | bytes, spec: SessionSpec, options: ort.SessionOptions
) -> ort.InferenceSession:
    """Open a file or a serialised model on the providers of `spec`, and on no other."""
    first = spec.providers[0]
    if (obstacle := providers.obstacle(first)) is not None:
        raise ProviderError(obstacle)
    session = ort.InferenceSession(
        model,
        options,
        providers=spec.providers,
        provider_options=spec.provider_options,
        disabled_optimizers=spec.disabled_optimizers,
        enable_fallback=False,
    )
    if first not in session.get_providers():  # ONNX Runtime only warns, and uses the CPU.
        raise ProviderError(f"{first} does not start")
    # The arena cannot join free space across its regions, so it is made to start with a large one.
    # Pages count only once they are written to. Older versions of ONNX Runtime lack the call.
    allocate = getattr(session, "create_ortvalue_from_shape_and_type", None)
    if spec.reserve_bytes and options.enable_cpu_mem_arena and allocate is not None:
        allocate([spec.reserve_bytes], np.uint8, "cpu")
    return session
