"""Open a bundle as an ONNX Runtime session."""

import os
import warnings
from pathlib import Path

import onnxruntime as ort

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.runtime.host import has_feature
from graphkiln.runtime.manifest import Manifest, SessionSpec, invalid_bundle


class HostMismatchWarning(UserWarning):
    """A bundle's session was built for another host, so its portable graph is used."""


def load_session(
    bundle: str | os.PathLike[str], *, threads: int | None = None, fallback: bool = True
) -> ort.InferenceSession:
    """Open the session in a bundle folder.

    Args:
        bundle: The folder that a compile wrote.
        threads: Threads for each operator; by default as compiled, or else one for each core.
        fallback: On a host that the session was not built for, warn and open the portable graph.
            If false, raise `GraphkilnError` with the code `host_mismatch`.
    """
    folder = Path(bundle)
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise GraphkilnError(Code.INVALID_OPTIONS, f"threads must be 1 or more, not {threads!r}")
    manifest = Manifest.read(folder)
    spec = manifest.session
    lacking = [f"it needs {n}, which this CPU lacks" for n in spec.needs if not has_feature(n)]
    if differences := manifest.fingerprint.differences() or lacking:
        mismatch = (
            f"the session in {str(folder)!r} does not suit this host: {'; '.join(differences)}"
        )
        if not fallback:
            raise GraphkilnError(Code.HOST_MISMATCH, f"{mismatch}. Compile it again for this host")
        warnings.warn(
            f"{mismatch}. Using the portable graph, which ONNX Runtime optimises on every load: it "
            "opens more slowly, may run more slowly, and that result has not been verified.",
            HostMismatchWarning,
            stacklevel=2,
        )
        spec = manifest.fallback
    # Digests are checked on download. Hashing the weights here would cost more than the load.
    for path in manifest.files:
        if path.startswith(spec.model) and not (folder / path).is_file():
            raise invalid_bundle(folder, f"{path} is missing")
    try:
        return open_spec(folder, spec, session_options(spec, threads))
    except Exception as error:  # ONNX Runtime's errors share no base class.
        reason = f"ONNX Runtime {ort.__version__} refuses {spec.model}: {one_line(error)}"
        raise invalid_bundle(folder, reason) from None


def session_options(spec: SessionSpec, threads: int | None = None) -> ort.SessionOptions:
    """The options that `spec` asks for."""
    options = ort.SessionOptions()
    level = getattr(ort.GraphOptimizationLevel, spec.graph_optimization_level)
    options.graph_optimization_level = level
    options.intra_op_num_threads = threads or spec.threads or 0
    for key, value in spec.config.items():
        options.add_session_config_entry(key, value)
    return options


def open_spec(folder: Path, spec: SessionSpec, options: ort.SessionOptions) -> ort.InferenceSession:
    """Open the graph that `spec` names, on its providers and on no other."""
    return ort.InferenceSession(
        str(folder / spec.model),
        options,
        providers=spec.providers,
        provider_options=spec.provider_options,
        disabled_optimizers=spec.disabled_optimizers,
        enable_fallback=False,
    )
