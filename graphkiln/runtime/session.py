"""Open a bundle: as one ONNX Runtime session, by segments, or by operators."""

import importlib.util
import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import onnxruntime as ort

from graphkiln.errors import Code, GraphkilnError, invalid_options, one_line
from graphkiln.runtime import host, optimisers
from graphkiln.runtime.answers import Answers
from graphkiln.runtime.chain import Chain, open_segments
from graphkiln.runtime.manifest import (
    UNOPTIMISED,
    Entry,
    Interface,
    Manifest,
    Mode,
    SessionSpec,
    invalid_bundle,
    lacking_features,
)
from graphkiln.runtime.opening import YIELDING, HostError, open_spec, session_options


class HostMismatchWarning(UserWarning):
    """A bundle's session was built for another host, so its portable graph is used."""


class _RefusedError(GraphkilnError):
    """ONNX Runtime does not open a graph. If it is the version that saved it, that is damaged."""

    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(Code.INVALID_BUNDLE, invalid_bundle(folder, reason).message)
        self.reason = reason


@dataclass(frozen=True)
class Choice:
    """What was opened of a bundle on this host."""

    session: ort.InferenceSession | Chain
    entry: Entry | None
    """None for the portable graph."""
    specs: list[SessionSpec]
    passed_over: list[tuple[Entry, list[str]]]
    """The entries before it, each with the reasons why it does not suit this host."""
    doubt: str | None = None
    """What a user must be told, if the bundle's verdict is not about this session here."""


def load_session(
    bundle: str | os.PathLike[str],
    *,
    model: str | None = None,
    threads: int | None = None,
    fallback: bool = True,
    mode: Mode | None = None,
    native: bool = True,
    check: bool = False,
) -> ort.InferenceSession | Chain:
    """Open the fastest session in a bundle folder that suits this host.

    Args:
        bundle: The folder that a compile wrote.
        model: Which graph, if the bundle has several, such as `encoder_model`.
        threads: Threads for each operator; by default as compiled, or else one for each core.
        fallback: On a host that no session was built for, warn and open the portable graph.
            If false, raise `GraphkilnError` with the code `host_mismatch`.
        mode: `whole` gives an `onnxruntime.InferenceSession`. `segments` and `operators` give an
            object with the same `run`, `get_inputs` and `get_outputs`, which runs one at a time.
            The default is `whole`, or `segments` if no one session can honour the placement.
        native: If false, pass over the sessions that need a native library from the bundle.
        check: First run the session on the bundle's generated inputs, and pass it over unless it
            gives the builder's answers. If none does, raise `verification_failed`.
    """
    return open_bundle(
        Path(bundle), threads, model=model, fallback=fallback, mode=mode, native=native, check=check
    )


def open_bundle(
    folder: Path,
    threads: int | None,
    *,
    model: str | None = None,
    fallback: bool = True,
    mode: Mode | None = None,
    native: bool = True,
    check: bool = False,
    takes_turns: bool = False,
) -> ort.InferenceSession | Chain:
    """As `load_session`. The threads of a session that `takes_turns` do not spin between runs."""
    choice = choose(
        folder,
        threads,
        model=model,
        fallback=fallback,
        mode=mode,
        native=native,
        check=check,
        takes_turns=takes_turns,
    )
    if choice.doubt is not None:
        warnings.warn(choice.doubt, HostMismatchWarning, stacklevel=3)
    return choice.session


def choose(
    folder: Path,
    threads: int | None = None,
    *,
    model: str | None = None,
    fallback: bool = True,
    mode: Mode | None = None,
    native: bool = True,
    check: bool = False,
    takes_turns: bool = False,
) -> Choice:
    """As `open_bundle`, but in place of a warning it says what it has opened, and why."""
    check_threads(threads)
    if mode is not None and mode not in get_args(Mode):
        raise invalid_options(f"mode must be one of {', '.join(get_args(Mode))}, not {mode!r}")
    manifest = Manifest.read(folder, model)
    chosen = mode or manifest.default_mode
    if chosen == "operators" and manifest.is_pretrained:
        raise invalid_options("mode='operators' needs the bundle that this export is from")
    answers = Answers.of(folder, manifest) if check else Answers([])
    if answers.reason is not None:
        raise _unchecked(folder, answers.reason)

    def opened(specs: list[SessionSpec]) -> ort.InferenceSession | Chain:
        specs = [replace(spec, threads=threads or spec.threads) for spec in specs]
        specs = [spec.with_config(YIELDING) if takes_turns else spec for spec in specs]
        return _open(folder, manifest, specs, chosen)

    passed_over: list[tuple[Entry, list[str]]] = []
    differences: list[str] = []
    for entry in entries_for_host(manifest):
        if entry.libraries and not native:
            passed_over.append((entry, ["native kernels are switched off"]))
            continue
        specs = entry.specs(chosen, is_staged=bool(manifest.stages))
        if not (differences := entry.differences()):
            try:
                session = opened(specs)
                if (fault := answers.difference(session, is_portable=False)) is None:
                    return Choice(session, entry, specs, passed_over)
                differences = [f"it does not give the builder's answers: {fault}"]
            except HostError as error:
                differences = [str(error)]
            except _RefusedError as error:
                if entry.fingerprint.onnxruntime == ort.__version__:
                    raise
                differences = [error.reason]
        passed_over.append((entry, differences))
    if manifest.is_slim:
        reasons = "; ".join(dict.fromkeys(each for _, found in passed_over for each in found))
        advice = "It is slim, and has no other; deploy the full bundle, or compile for this host"
        raise GraphkilnError(Code.HOST_MISMATCH, f"{_mismatch(folder, reasons)}. {advice}")
    specs, doubt = manifest.portable_specs(chosen), None
    lacking = lacking_features(specs)
    # The differences are those of the last entry, which asks the least of a host.
    if manifest.suits_any_cpu and passed_over and _has_no_library_here(passed_over[-1][0]):
        differences = []
    if reasons := "; ".join(dict.fromkeys(differences + lacking)):
        mismatch = _mismatch(folder, reasons)
        if not fallback:
            raise GraphkilnError(Code.HOST_MISMATCH, f"{mismatch}. Compile it again for this host")
        doubt = f"{mismatch}. {_about_portable(specs, is_exact=not lacking, is_checked=check)}"
    if (fault := answers.difference(session := opened(specs), is_portable=True)) is not None:
        raise _unchecked(folder, fault)
    return Choice(session, None, specs, passed_over, doubt)


def check_threads(threads: int | None) -> None:
    """Raise `invalid_options` unless it is a number of threads, or None."""
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise invalid_options(f"threads must be 1 or more, not {threads!r}")


def _mismatch(folder: Path, reasons: str) -> str:
    return f"the session in {str(folder)!r} does not suit this host: {reasons}"


def entries_for_host(manifest: Manifest) -> list[Entry]:
    """Without those for other CPUs. If all are, one stands for them, to say what differs."""
    entries = manifest.entries
    if fitting := [each for each in entries if not each.is_for_other_cpus]:
        return fitting
    isas = " or ".join(isa for each in entries for isa in each.isas)
    return [replace(e, fingerprint=replace(e.fingerprint, isa=isas)) for e in entries[:1]]


def _has_no_library_here(entry: Entry) -> bool:
    return bool(entry.libraries) and (entry.is_for_other_cpus or not host.loads_libraries())


def _unchecked(folder: Path, reason: str) -> GraphkilnError:
    message = f"{str(folder)!r} is not shown to give the builder's answers on this host: {reason}"
    return GraphkilnError(Code.VERIFICATION_FAILED, message)


def _about_portable(specs: list[SessionSpec], *, is_exact: bool, is_checked: bool) -> str:
    is_optimised = any(spec.graph_optimization_level != UNOPTIMISED for spec in specs)
    is_optimised = is_optimised and optimisers.unexamined(ort.__version__) is not None
    which = "only those optimisers that are sound for it" if is_optimised else "no optimisers"
    text = f"Using the portable graph on the CPU, with {which}. It may be slower and larger, and "
    if is_checked:
        return text + "it gives the builder's answers."
    if not is_exact:
        return text + "its integer kernels saturate on this CPU, as those of the original do."
    return text + "it has not been verified on this host; `graphkiln check` does that."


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
        raise _RefusedError(folder, reason) from error


def _interface_of(folder: Path, spec: SessionSpec) -> Interface:
    """For a manifest of format 1 that does not list the inputs and outputs."""
    session = open_spec(folder, spec, session_options(spec))
    ends = session.get_inputs(), session.get_outputs()
    return Interface(*([arg.name for arg in args] for args in ends))
