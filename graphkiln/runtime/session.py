"""Open a bundle: as one ONNX Runtime session, by segments, or by operators."""

import importlib.util
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Literal

import onnxruntime as ort

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.runtime.chain import Chain, open_segments
from graphkiln.runtime.host import has_feature
from graphkiln.runtime.manifest import Interface, Manifest, SessionSpec, invalid_bundle
from graphkiln.runtime.opening import ProviderError, open_spec, session_options

Mode = Literal["whole", "segments", "operators"]
_MODES = ("whole", "segments", "operators")


class HostMismatchWarning(UserWarning):
    """A bundle's session was built for another host, so its portable graph is used."""


def load_session(
    bundle: str | os.PathLike[str],
    *,
    threads: int | None = None,
    fallback: bool = True,
    mode: Mode | None = None,
) -> ort.InferenceSession | Chain:
    """Open the session in a bundle folder.

    Args:
        bundle: The folder that a compile wrote.
        threads: Threads for each operator; by default as compiled, or else one for each core.
        fallback: On a host that the session was not built for, warn and open the portable graph.
            If false, raise `GraphkilnError` with the code `host_mismatch`.
        mode: `whole` gives an `onnxruntime.InferenceSession`. `segments` and `operators` give an
            object with the same `run`, `get_inputs` and `get_outputs`, which runs one at a time.
            The default is `whole`, or `segments` if no one session can honour the placement.
    """
    return open_bundle(Path(bundle), threads, fallback=fallback, mode=mode)


def open_bundle(
    folder: Path,
    threads: int | None,
    *,
    fallback: bool = True,
    mode: Mode | None = None,
    takes_turns: bool = False,
) -> ort.InferenceSession | Chain:
    """As `load_session`. The threads of a session that `takes_turns` do not spin between runs."""
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise GraphkilnError(Code.INVALID_OPTIONS, f"threads must be 1 or more, not {threads!r}")
    if mode is not None and mode not in _MODES:
        message = f"mode must be one of {', '.join(_MODES)}, not {mode!r}"
        raise GraphkilnError(Code.INVALID_OPTIONS, message)
    manifest = Manifest.read(folder)
    mode = mode or ("segments" if manifest.session is None else "whole")
    if takes_turns:
        whole = manifest.session and _yielding(manifest.session)
        manifest = replace(manifest, session=whole, fallback=_yielding(manifest.fallback))
    specs = _compiled(manifest, mode)
    needs = sorted({need for spec in specs for need in spec.needs if not has_feature(need)})
    lacking = [f"it needs {need}, which this CPU lacks" for need in needs]
    if not (differences := manifest.fingerprint.differences() or lacking):
        try:
            return _open(folder, manifest, specs, mode, threads)
        except ProviderError as error:
            differences = [str(error)]
    mismatch = f"the session in {str(folder)!r} does not suit this host: {'; '.join(differences)}"
    if not fallback:
        raise GraphkilnError(Code.HOST_MISMATCH, f"{mismatch}. Compile it again for this host")
    warnings.warn(
        f"{mismatch}. Using the portable graph on the CPU, which ONNX Runtime optimises on every "
        "load: it opens more slowly, may run more slowly and in more memory, and that result has "
        "not been verified.",
        HostMismatchWarning,
        stacklevel=3,
    )
    files = manifest.stages if mode == "segments" else []
    specs = [replace(manifest.fallback, model=file) for file in files] or [manifest.fallback]
    return _open(folder, manifest, specs, mode, threads)


def _yielding(spec: SessionSpec) -> SessionSpec:
    return replace(spec, config={**spec.config, "session.force_spinning_stop": "1"})


def _compiled(manifest: Manifest, mode: Mode) -> list[SessionSpec]:
    # The operators are those of the default session, of which stages are no exact parts.
    is_apart = mode == "operators" and manifest.stages and manifest.session is not None
    if mode != "whole" and manifest.segments and not is_apart:
        return [segment.session for segment in manifest.segments]
    if manifest.session is None:
        message = "no one session can honour this bundle's placement: open it with mode='segments'"
        raise GraphkilnError(Code.INVALID_OPTIONS, message)
    return [manifest.session]


def _open(
    folder: Path, manifest: Manifest, specs: list[SessionSpec], mode: Mode, threads: int | None
) -> ort.InferenceSession | Chain:
    # Digests are checked on download. Hashing the weights here would cost more than the load.
    for path in manifest.files:
        if path.startswith(tuple(spec.model for spec in specs)) and not (folder / path).is_file():
            raise invalid_bundle(folder, f"{path} is missing")
    if mode == "operators" and importlib.util.find_spec("onnx") is None:
        raise GraphkilnError(Code.INVALID_OPTIONS, "mode='operators' needs onnx; install it")
    try:
        if mode == "whole":
            return open_spec(folder, specs[0], session_options(specs[0], threads))
        interface = manifest.interface or _interface_of(folder, specs[0])
        if mode == "segments":
            return open_segments(folder, specs, interface, threads)
        from graphkiln.runtime.stepping import open_operators

        return open_operators(folder, specs, interface)
    except ProviderError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        what = specs[0].model if len(specs) == 1 else "a segment"
        reason = f"ONNX Runtime {ort.__version__} refuses {what}: {one_line(error)}"
        raise invalid_bundle(folder, reason) from None


def _interface_of(folder: Path, spec: SessionSpec) -> Interface:
    """For a manifest that does not list the inputs and outputs."""
    session = open_spec(folder, spec, session_options(spec, 1))
    ends = session.get_inputs(), session.get_outputs()
    return Interface(*([arg.name for arg in args] for args in ends))
