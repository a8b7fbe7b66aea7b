"""Write a bundle into a model repository for Triton's ONNX Runtime backend."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.text_encoding import CEscape

from graphkiln.errors import Code, GraphkilnError
from graphkiln.ir.external import data_files
from graphkiln.ir.read import read_proto
from graphkiln.ort.session import OrtError, open_session
from graphkiln.report import Report
from graphkiln.runtime import providers
from graphkiln.runtime.host import AVX2, AVX512, host_isa, is_x86
from graphkiln.runtime.manifest import (
    PORTABLE,
    UNOPTIMISED,
    UNSIGNED_WEIGHTS,
    Manifest,
    SessionSpec,
)
from graphkiln.scratch import scratch_folder
from graphkiln.targets.target import CPU
from graphkiln.tools.exports.writing import Exported
from graphkiln.tools.inspection import read_report

CONFIG = "config.pbtxt"
_RENAMED = {"FLOAT": "FP32", "DOUBLE": "FP64", "FLOAT16": "FP16", "BFLOAT16": "BF16"}
_SAME = {"BOOL", "STRING", *(f"{u}INT{bits}" for u in ("", "U") for bits in (8, 16, 32, 64))}
# The backend's number for ORT_DISABLE_ALL. At any other level, it runs the unsound optimisers too.
_NO_OPTIMISER = "graph { level: 2 }"
_HEADER = "# Written by graphkiln export, which replaces this file for each new version."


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
    spec, notes = (_session_spec if session else _portable_spec)(bundle, manifest)
    lines = [_HEADER, f'name: "{name}"', 'backend: "onnxruntime"', "max_batch_size: 0"]
    lines += _interface(read_proto(manifest.portable(bundle)).graph, _inferred(bundle, spec), notes)
    lines += _settings(spec)
    files = {PORTABLE: bundle / spec.model, **data_files(bundle / spec.model)}
    try:
        folder = _next_version(repository / name)
        if spec.library is not None:
            # The backend hands this path to dlopen as it is, and not relative to the model.
            root, file = mounted_at or repository.resolve().as_posix(), bundle / spec.library
            files[file.name], path = file, PurePosixPath(root, name, folder.name, file.name)
            others = (bundle / each for each in _other_libraries(manifest, spec).values())
            files |= {each.name: each for each in others}
            lines.append(f"model_operations {{ op_library_filename: {_quoted(str(path))} }}")
            advice = "" if mounted_at else "; if it sees the repository elsewhere, use --mounted-at"
            notes.append(f"Triton must find the native library at {path}{advice}")
        _install(files, folder, "\n".join(lines) + "\n")
    except OSError as error:
        message = f"cannot write {str(repository / name)!r}: {error.strerror}"
        raise GraphkilnError(Code.INVALID_OUTPUT, message) from None
    return Exported(folder, notes)


def _portable_spec(bundle: Path, manifest: Manifest) -> tuple[SessionSpec, list[str]]:
    report, spec = read_report(bundle, manifest.name), manifest.fallback
    notes = ["the portable graph runs without optimisers; --session exports the fast one"]
    if report.tuning or report.precision or report.budgets:
        notes.append("tuning, lower precision and budgets are in the session: see --session")
    if spec.needs or UNSIGNED_WEIGHTS in spec.config:
        notes.append("on an x86 without VNNI, the model's own integer operators may saturate")
    if manifest.fingerprint.provider != providers.CUDA_PROVIDER:
        return spec, notes
    if (kept := _kept_on_cpu(report)) is not None or manifest.session is None:
        return spec, [*notes, f"it runs on the CPU, since {kept or 'it needs several sessions'}"]
    devices = manifest.session.providers, manifest.session.provider_options
    return replace(spec, providers=devices[0], provider_options=devices[1]), notes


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
        and (kept := _kept_on_cpu(read_report(bundle, manifest.name))) is not None
    ):
        raise GraphkilnError(Code.INVALID_OPTIONS, f"--session cannot be exported: {kept}")
    manifest.check_files(bundle, [each.session for each in entries if each.session])
    isas = [AVX2, AVX512] if len(entries) > 1 and entries[0].isas == [AVX2] else entries[0].isas
    kinds = " or ".join(f"{CPU}:{isa}" for isa in isas) if manifest.is_for_cpu else manifest.target
    host = " and ".join([kinds, *(f"have {need.upper()}" for need in spec.needs)])
    oldest = entries[0].oldest_onnxruntime
    version = f"{oldest} or later" if oldest else built.onnxruntime
    notes = [f"Triton's host must be {host}, with ONNX Runtime {version}"]
    for isa, library in _other_libraries(manifest, spec).items():
        notes.append(f"for {CPU}:{isa}, name {PurePosixPath(library).name} in {CONFIG} instead")
    if spec.graph_optimization_level != UNOPTIMISED:
        notes.append("its convolutions are not laid out for the CPU; compile for cpu to have that")
    if spec.reserve_bytes or spec.execution_order != "DEFAULT":
        notes.append("Triton cannot set the order of nodes, so a memory budget will not hold")
    return spec, notes


def _other_libraries(manifest: Manifest, spec: SessionSpec) -> dict[str, str]:
    """By instruction set, those that can take the place of the library of `spec`."""
    return {
        each.fingerprint.isa: each.session.library
        for each in manifest.entries
        if each.session and each.session.library and each.session.library != spec.library
    }


def _kept_on_cpu(report: Report) -> str | None:
    """Why Triton, which gives the GPU every node that it takes, must not run the model there."""
    for each in report.placement.back_offs if report.placement else ():
        if each.reason in ("pinned", "wrong_result"):
            return f"Triton cannot keep {each.node!r} off the GPU ({each.detail})"
    return None


def _inferred(bundle: Path, spec: SessionSpec) -> dict[str, list[int]]:
    """Triton wants an output's sizes exactly as ONNX Runtime has them, which may know more."""
    try:
        session = open_session(bundle, spec.on_cpu().unoptimised())
    except OrtError:  # It has a custom operator, or one that only a GPU has.
        return {}
    return {
        output.name: [size if isinstance(size, int) else -1 for size in output.shape]
        for output in session.outputs
    }


def _interface(
    graph: onnx.GraphProto, inferred: dict[str, list[int]], notes: list[str]
) -> Iterator[str]:
    stored = {tensor.name for tensor in graph.initializer}
    ends = [("input", v) for v in graph.input if v.name not in stored]
    for kind, value in (*ends, *(("output", v) for v in graph.output)):
        tensor = value.type.tensor_type
        element = onnx.TensorProto.DataType.Name(tensor.elem_type)
        if element not in _SAME | _RENAMED.keys():
            fault = f"Triton has no type for {kind} {value.name!r}"
            if kind == "input" or len(graph.output) == 1:
                raise GraphkilnError(Code.UNSUPPORTED_MODEL, fault)
            notes.append(f"{fault}, which is left out")
            continue
        sizes = [dim.dim_value if dim.dim_value > 0 else -1 for dim in tensor.shape.dim]
        sizes = inferred.get(value.name, sizes) if kind == "output" else sizes
        # The backend takes [1] for a scalar. Without batching, Triton refuses an empty reshape.
        shape = f"dims: {sizes or [1]}"
        if not sizes and not tensor.HasField("shape"):
            shape = "dims: [-1]"
            notes.append(f"the model gives no rank for {kind} {value.name!r}: set its dims")
        element = _RENAMED.get(element, element)
        yield f"{kind} {{ name: {_quoted(value.name)} data_type: TYPE_{element} {shape} }}"


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(errors="surrogateescape"), False)}"'


def _settings(spec: SessionSpec) -> Iterator[str]:
    is_cuda = spec.providers[0] == providers.CUDA_PROVIDER
    yield f"instance_group {{ kind: {'KIND_GPU' if is_cuda else 'KIND_CPU'} }}"
    options = " ".join(
        f"parameters {{ key: {_quoted(name)} value: {_quoted(value)} }}"
        for name, value in spec.provider_options[0].items()
    )
    cuda = f' execution_accelerators {{ gpu_execution_accelerator {{ name: "cuda" {options} }} }}'
    yield f"optimization {{ {_NO_OPTIMISER}{cuda * is_cuda} }}"
    if spec.threads:
        value = f'value {{ string_value: "{spec.threads}" }}'
        yield f'parameters {{ key: "intra_op_thread_count" {value} }}'


def _next_version(model: Path) -> Path:
    """Earlier versions stay, and Triton serves the last."""
    if (model / CONFIG).exists() and _HEADER.encode() not in (model / CONFIG).read_bytes():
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
