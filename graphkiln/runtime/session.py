"""Open a bundle: as one ONNX Runtime session, by segments, or by operators."""

import importlib.util
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import get_args

import onnxruntime as ort

from graphkiln.errors import Code, GraphkilnError, invalid_options, one_line
from graphkiln.runtime.chain import Chain, open_segments
from graphkiln.runtime.manifest import Interface, Manifest, Mode, SessionSpec, invalid_bundle
from graphkiln.runtime.opening import YIELDING, HostError, open_spec, session_options


class HostMismatchWarning(UserWarning):
    """A bundle's session was built for another host, so its portable graph is used."""


def load_session(
    bundle: str | os.PathLike[str],
    *,
    threads: int | None = None,
    fallback: bool = True,
    mode: Mode | None = None,
    native: bool = True,
) -> ort.InferenceSession | Chain:
    """Open the fastest session in a bundle folder that suits this host.

    Args:
        bundle: The folder that a compile wrote.
        threads: Threads for each operator; by default as compiled, or else one for each core.
        fallback: On a host that no session was built for, warn and open the portable graph.
            If false, raise `GraphkilnError` with the code `host_mismatch`.
        mode: `whole` gives an `onnxruntime.InferenceSession`. `segments` and `operators` give an
            object with the same `run`, `get_inputs` and `get_outputs`, which runs one at a time.
            The default is `whole`, or `segments` if no one session can honour the placement.
        native: If false, pass over the sessions that need a native library from the bundle.
    """
    return open_bundle(Path(bundle), threads, fallback=fallback, mode=mode, native=native)


def open_bundle(
    folder: Path,
    threads: int | None,
    *,
    fallback: bool = True,
    mode: Mode | None = None,
    native: bool = True,
    takes_turns: bool = False,
) -> ort.InferenceSession | Chain:
    """As `load_session`. The threads of a session that `takes_turns` do not spin between runs."""
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise invalid_options(f"threads must be 1 or more, not {threads!r}")
    if mode is not None and mode not in get_args(Mode):
        raise invalid_options(f"mode must be one of {', '.join(get_args(Mode))}, not {mode!r}")
    manifest = Manifest.read(folder)
    chosen = mode or manifest.default_mode

    def opened(specs: list[SessionSpec]) -> ort.InferenceSession | Chain:
        specs = [replace(spec, threads=threads or spec.threads) for spec in specs]
        specs = [spec.with_config(YIELDING) if takes_turns else spec for spec in specs]
        return _open(folder, manifest, specs, chosen)

    differences: list[str] = []
    for entry in manifest.entries:
        if entry.libraries and not native:
            continue
        specs = entry.specs(chosen, is_staged=bool(manifest.stages))
        if not (differences := entry.fingerprint.differences() or entry.lacking_features()):
            try:
                return opened(specs)
            except HostError as error:
                differences = [str(error)]
    if differences:  # They are those of the last entry, which asks the least of a host.
        mismatch = f"the session in {str(folder)!r} does not suit this host: "
        mismatch += "; ".join(differences)
        if not fallback:
            raise GraphkilnError(Code.HOST_MISMATCH, f"{mismatch}. Compile it again for this host")
        warnings.warn(
            f"{mismatch}. Using the portable graph on the CPU, which ONNX Runtime optimises on "
            "every load: it opens more slowly, may run more slowly and in more memory, and that "
            "result has not been verified on this host.",
            HostMismatchWarning,
            stacklevel=3,
        )
    return opened(manifest.portable_specs(chosen))


def _open(
    folder: Path, manifest: Manifest, specs: list[SessionSpec], mode: Mode
) -> ort.InferenceSession | Chain:
    manifest.check_files(folder, specs)
    if mode == "operators" and importlib.util.find_spec("onnx") is None:
        raise invalid_options("mode='operators' needs onnx; install it")
    try:
        if mode == "whole":
            return open_spec(folder, specs[0], session_options(specs[0]))
        interface = manifest.interface or _interface_of(folder, specs[0])
        if mode == "segments":
            return open_segments(folder, specs, interface)
        from graphkiln.runtime.stepping import open_operators

        return open_operators(folder, specs, interface)
    except HostError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        what = specs[0].model if len(specs) == 1 else "a segment"
        reason = f"ONNX Runtime {ort.__version__} refuses {what}: {one_line(error)}"
        raise invalid_bundle(folder, reason) from error


def _interface_of(folder: Path, spec: SessionSpec) -> Interface:
    """For a manifest of format 1 that does not list the inputs and outputs."""
    session = open_spec(folder, spec, session_options(spec))
    ends = session.get_inputs(), session.get_outputs()
    return Interface(*([arg.name for arg in args] for args in ends))
