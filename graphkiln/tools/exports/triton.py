"""Write a bundle into a model repository for Triton's ONNX Runtime backend."""

import re
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from graphkiln.errors import Code, GraphkilnError
from graphkiln.ir.external import data_files
from graphkiln.report import Report
from graphkiln.runtime import providers
from graphkiln.runtime.answers import Answers
from graphkiln.runtime.host import AVX2, AVX512, VNNI, host_isa, is_x86, lacks, version_of
from graphkiln.runtime.manifest import (
    PORTABLE,
    UNOPTIMISED,
    UNSIGNED_WEIGHTS,
    Manifest,
    SessionSpec,
)
from graphkiln.scratch import scratch_folder
from graphkiln.targets import cuda
from graphkiln.targets.target import CPU
from graphkiln.tools.exports import triton_config, triton_graph
from graphkiln.tools.exports.writing import Exported
from graphkiln.tools.inspection import read_report

CONFIG = "config.pbtxt"
# The newest that a Triton is known to be built with.
_TRITONS_ONNXRUNTIME = "1.27"
_MUST_STAY = "pinned", "wrong_result"
# The provider would take these nodes too, and the session was verified with them on the CPU.
_MOVED = *_MUST_STAY, "island", "composite", "control_flow"


def name_for(bundle: Path) -> str:
    """A name that Triton takes, from that of a bundle's folder or zip."""
    own = bundle.resolve().name.removesuffix(".zip")
    return re.sub(r"[^\w.-]+", "_", own, flags=re.ASCII).lstrip(".")


def export(
    bundle: Path,
    repository: Path,
    name: str,
    *,
    model: str | None = None,
    session: bool,
    mounted_at: str | None = None,
) -> Exported:
    """Add the portable graph, or the `session` graph, as the next version of the model `name`.

    `mounted_at` is the repository's path as Triton sees it, if that is not the one here.
    """
    manifest = Manifest.read(bundle, model)
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        message = f"a model's name is letters, digits, '_', '.' and '-', not {name!r}: use --name"
        raise GraphkilnError(Code.INVALID_OPTIONS, message)
    if not PurePosixPath(mounted_at or "/").is_absolute():
        message = f"--mounted-at is an absolute path, such as /models, not {mounted_at!r}"
        raise GraphkilnError(Code.INVALID_OPTIONS, message)
    manifest.portable(bundle)  # It raises for a bundle that is an export itself.
    spec, notes = (_session_spec if session else _portable_spec)(bundle, manifest)
    try:
        with scratch_folder() as work:
            answers = _answers(bundle, manifest, spec)
            graph = triton_graph.served(bundle, spec, answers, work)
            notes += graph.notes
            if answers is None:
                notes.append("its answers could not be checked here with Triton's settings")
            files = {PORTABLE: graph.file, **data_files(bundle / spec.model)}
            folder, path = _next_version(repository / name), None
            if spec.library is not None:
                libraries = [spec.library, *_other_libraries(manifest, spec).values()]
                files |= {PurePosixPath(each).name: bundle / each for each in libraries}
                # The backend hands this path to dlopen as it is, and not relative to the model.
                root = mounted_at or repository.resolve().as_posix()
                path = str(PurePosixPath(root, name, folder.name, PurePosixPath(spec.library).name))
                advice = "; if it sees the repository elsewhere, use --mounted-at" * (
                    not mounted_at
                )
                notes.append(f"Triton must find the native library at {path}{advice}")
            _install(files, folder, triton_config.text(name, graph, spec, path))
    except OSError as error:
        message = f"cannot write {str(repository / name)!r}: {error.strerror}"
        raise GraphkilnError(Code.INVALID_OUTPUT, message) from None
    return Exported(folder, notes)


def _needs(spec: SessionSpec) -> list[str]:
    """It takes an optimiser to make the weights unsigned, so in Triton only VNNI will do."""
    return sorted({*spec.needs, *[VNNI] * (UNSIGNED_WEIGHTS in spec.config)})


def _answers(bundle: Path, manifest: Manifest, spec: SessionSpec) -> Answers | None:
    """What the graph must give on this host; None if it is for other hardware."""
    entry = next((each for each in manifest.entries if each.session == spec), None)
    is_portable = spec.model == manifest.fallback.model
    suits = is_portable or (entry is not None and not entry.differences())
    return Answers.of(bundle, manifest) if suits and not any(map(lacks, _needs(spec))) else None


def _portable_spec(bundle: Path, manifest: Manifest) -> tuple[SessionSpec, list[str]]:
    report, spec = read_report(bundle, manifest.name), manifest.fallback
    notes = ["the portable graph runs without optimisers; --session exports the fast one"]
    if report.tuning or report.precision or report.budgets:
        notes.append("tuning, lower precision and budgets are in the session: see --session")
    if _needs(spec):
        notes.append("on an x86 without VNNI, the model's own integer operators may saturate")
    if manifest.fingerprint.provider != providers.CUDA_PROVIDER:
        return spec, notes
    if (kept := _kept_on_cpu(report, _MUST_STAY)) is not None or manifest.session is None:
        return spec, [*notes, f"it runs on the CPU, since {kept or 'it needs several sessions'}"]
    if differences := manifest.fingerprint.differences():
        reason = f"it runs on the CPU, since this host cannot check it on the GPU: {differences[0]}"
        return spec, [*notes, reason]
    # TF32 is lower precision, which only the session was measured with.
    options = [manifest.session.provider_options[0] | cuda.EXACT, {}]
    return replace(spec, providers=manifest.session.providers, provider_options=options), notes


def _session_spec(bundle: Path, manifest: Manifest) -> tuple[SessionSpec, list[str]]:
    # Triton takes one library. That for AVX2 runs on every x86 server.
    wanted = AVX2 if is_x86() else host_isa()
    entries = sorted(manifest.entries, key=lambda each: each.fingerprint.isa != wanted)
    spec, built = next((each.session for each in entries), None), manifest.fingerprint
    is_supported = built.provider in (providers.CPU_PROVIDER, providers.CUDA_PROVIDER)
    if spec is None or not is_supported:
        message = "--session needs a bundle with one session, for cpu or cuda"
        raise GraphkilnError(Code.INVALID_OPTIONS, message)
    if (
        not manifest.is_for_cpu
        and (kept := _kept_on_cpu(read_report(bundle, manifest.name), _MOVED)) is not None
    ):
        raise GraphkilnError(Code.INVALID_OPTIONS, f"--session cannot be exported: {kept}")
    if spec.reserve_bytes or spec.execution_order != "DEFAULT":
        message = "--session cannot be exported: Triton cannot set the order of nodes, so the "
        message += "memory budget would not hold. Compile without --memory-budget"
        raise GraphkilnError(Code.INVALID_OPTIONS, message)
    manifest.check_files(bundle, [each.session for each in entries if each.session])
    isas = [AVX2, AVX512] if len(entries) > 1 and entries[0].isas == [AVX2] else entries[0].isas
    kinds = " or ".join(f"{CPU}:{isa}" for isa in isas) if manifest.is_for_cpu else manifest.target
    host = " and ".join([kinds, *(f"have {need.upper()}" for need in _needs(spec))])
    oldest = entries[0].oldest_onnxruntime
    version = f"{oldest} or later" if oldest else built.onnxruntime
    notes = [f"Triton's host must be {host}, with ONNX Runtime {version}"]
    if version_of(oldest or built.onnxruntime) > version_of(_TRITONS_ONNXRUNTIME):
        notes.append(
            f"no Triton is known to have more than {_TRITONS_ONNXRUNTIME}; if yours is older than "
            "the session needs, compile with its version of ONNX Runtime, or leave out --session"
        )
    for isa, library in _other_libraries(manifest, spec).items():
        notes.append(f"for {CPU}:{isa}, name {PurePosixPath(library).name} in {CONFIG} instead")
    if spec.graph_optimization_level != UNOPTIMISED:
        notes.append("its convolutions are not laid out for the CPU; compile for cpu to have that")
    return spec, notes


def _other_libraries(manifest: Manifest, spec: SessionSpec) -> dict[str, str]:
    """By instruction set, those that can take the place of the library of `spec`."""
    return {
        each.fingerprint.isa: each.session.library
        for each in manifest.entries
        if each.session and each.session.library and each.session.library != spec.library
    }


def _kept_on_cpu(report: Report, reasons: Collection[str]) -> str | None:
    """Why Triton, which gives the GPU every node that it takes, must not run the model there."""
    for each in report.placement.back_offs if report.placement else ():
        if each.reason in reasons:
            return f"Triton cannot keep {each.node!r} off the GPU ({each.detail})"
    return None


def _next_version(model: Path) -> Path:
    """Earlier versions stay, and Triton serves the last."""
    header = triton_config.HEADER.encode()
    if (model / CONFIG).exists() and header not in (model / CONFIG).read_bytes():
        message = f"{str(model / CONFIG)!r} is not one of ours: move it, or choose another --name"
        raise GraphkilnError(Code.INVALID_OUTPUT, message)
    model.mkdir(parents=True, exist_ok=True)
    versions = [int(each.name) for each in model.iterdir() if each.name.isdecimal()]
    return model / str(max(versions, default=0) + 1)


def _install(files: dict[str, Path], folder: Path, config: str) -> None:
    """Triton never sees half of a version."""
    with scratch_folder(folder.parent) as scratch:
        staged = Path(scratch, "version")
        for place, file in files.items():
            (staged / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, staged / place)
        Path(scratch, CONFIG).write_text(config, encoding="ascii")
        staged.rename(folder)
        Path(scratch, CONFIG).replace(folder.parent / CONFIG)
