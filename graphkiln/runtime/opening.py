"""Turn a spec into a session. Compiles and `load_session` alike open every graph here."""

from pathlib import Path

import numpy as np
import onnxruntime as ort

from graphkiln.errors import one_line
from graphkiln.runtime import capacity, host, optimisers, providers
from graphkiln.runtime.manifest import UNOPTIMISED, UNSIGNED_WEIGHTS, SessionSpec

YIELDING = {"session.force_spinning_stop": "1"}
"""For sessions that take turns: threads that go on spinning would keep the cores from the next."""


class HostError(RuntimeError):
    """A session's provider does not start on this host, or its library does not load."""


def session_options(spec: SessionSpec) -> ort.SessionOptions:
    """The options that `spec` asks for, but for its library, which `open_spec` adds."""
    options = ort.SessionOptions()
    level = getattr(ort.GraphOptimizationLevel, spec.graph_optimization_level)
    options.graph_optimization_level = level
    options.intra_op_num_threads = spec.threads or capacity.session_threads()
    options.execution_order = getattr(ort.ExecutionOrder, spec.execution_order)
    options.enable_mem_pattern = spec.enable_mem_pattern
    options.enable_mem_reuse = spec.enable_mem_reuse
    if spec.providers != [providers.CPU_PROVIDER]:
        options.log_severity_level = 3  # It would warn of each back-off, which the report has.
    for key, value in spec.config.items():
        # ONNX Runtime would follow that entry even with VNNI, at less than half of the speed.
        if key != UNSIGNED_WEIGHTS or host.saturates():
            options.add_session_config_entry(key, value)
    return options


def register_library(folder: Path, spec: SessionSpec, options: ort.SessionOptions) -> None:
    """Add the library of `spec`, if it has one."""
    if spec.library is not None:
        try:
            options.register_custom_ops_library(str((folder / spec.library).absolute()))
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise HostError(f"{spec.library} does not load: {one_line(error)}") from None


def open_spec(
    folder: Path, spec: SessionSpec, options: ort.SessionOptions, graph: bytes | None = None
) -> ort.InferenceSession:
    """Open the graph that `spec` names, with its library, on its providers and on no other.

    `options` come from `session_options`, and are used up. A serialised `graph` is opened in place
    of the file, and finds its weights where the file's are.
    """
    first, path = spec.providers[0], folder / spec.model
    if (obstacle := providers.obstacle(first)) is not None:
        raise HostError(obstacle)
    register_library(folder, spec, options)
    if graph is not None and spec.model:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(path.parent.absolute()))
    disabled = set(spec.disabled_optimizers)
    if spec.allowed_optimizers is not None and spec.graph_optimization_level != UNOPTIMISED:
        if (unexamined := optimisers.unexamined(ort.__version__)) is None:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        disabled.update(optimisers.others(spec.allowed_optimizers), unexamined or ())
    if spec.vnni_optimizers and not host.saturates():
        disabled.difference_update(spec.vnni_optimizers)
    session = ort.InferenceSession(
        str(path) if graph is None else graph,
        options,
        providers=spec.providers,
        provider_options=spec.provider_options,
        disabled_optimizers=sorted(disabled),
        enable_fallback=False,
    )
    if first not in session.get_providers():  # ONNX Runtime only warns, and uses the CPU.
        raise HostError(f"{first} does not start")
    # The arena cannot join free space across its regions, so it is made to start with a large one.
    # Pages count only once they are written to. ONNX Runtime 1.24 lacks the call.
    allocate = getattr(session, "create_ortvalue_from_shape_and_type", None)
    if spec.reserve_bytes and options.enable_cpu_mem_arena and allocate is not None:
        allocate([spec.reserve_bytes], np.uint8, "cpu")
    return session
