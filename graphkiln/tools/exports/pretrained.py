"""A folder like the original, for optimum, sentence-transformers and onnxruntime-genai.

It is a bundle too, whose portable graphs and sessions are the same files.
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path, PurePosixPath

import onnx

from graphkiln.backend.lowering import opset
from graphkiln.errors import Code, GraphkilnError, invalid_options
from graphkiln.ir.load import load
from graphkiln.ir.read import read_proto
from graphkiln.ir.save import save
from graphkiln.ir.sharing import SharedData, read_located
from graphkiln.ort.session import OrtError, open_session
from graphkiln.runtime.answers import Answers
from graphkiln.runtime.host import ANY_ISA, Fingerprint
from graphkiln.runtime.manifest import (
    CARRIED,
    MANIFEST,
    PORTABLE,
    SESSION_FOLDER,
    Entry,
    Manifest,
    SessionSpec,
    digest_of,
    files_in,
    write_manifests,
)
from graphkiln.runtime.providers import CPU_PROVIDER
from graphkiln.runtime.session import entries_for_host
from graphkiln.scratch import scratch_folder
from graphkiln.tools.exports import either, genai, writing
from graphkiln.verification.running import plain_words

_OWN = "native"


def export(bundle: Path, out: Path) -> writing.Exported:
    """Write the folder, and run each graph in each way in which a loader may open it."""
    notes: list[str] = []
    with writing.installed(bundle, out) as (manifests, folder), scratch_folder() as work:
        if not (carried := manifests[0].carried):
            notes.append(
                "it has no configuration or tokenizer; for those, compile the model's folder"
            )
        places = {path: path.partition(f"{CARRIED}/")[2] for path in carried}
        if clashes := [p for p in places.values() if p.partition("/")[0] in (MANIFEST, _OWN)]:
            raise invalid_options(f"the export needs the name of the folder's {clashes[0]!r}")
        writing.copy_files(bundle, folder, places)
        made = [_write_graph(bundle, each, folder, work, notes) for each in manifests]
        _configure_genai(folder, made, out, notes)
        digests = {path: digest_of(folder / path) for path in files_in(folder)}
        write_manifests(folder, made := [replace(each, files=digests) for each in made])
        for manifest in made:
            _check(folder, manifest)
    return writing.Exported(out, notes)


def _write_graph(
    bundle: Path, manifest: Manifest, folder: Path, work: Path, notes: list[str]
) -> Manifest:
    place = PurePosixPath(manifest.source_path or PORTABLE).with_suffix(".onnx")
    entries = [each for each in manifest.faster if each.session and each.session.library]
    model, reason = read_located(manifest.portable(bundle)), "its session has no native kernels"
    if entries and entries[0].session is not None:
        session = read_located(bundle / entries[0].session.model)
        portable = _at_opset_of(session, manifest.portable(bundle), work) or model
        if not (reason := either.obstacle(portable, session) or ""):
            model = either.either(portable, session)
    if reason:
        notes.append(f"{place} is the portable graph alone: {reason}")
        entries = []
    # From a hub, optimum fetches no data file of another name.
    SharedData(folder / f"{place}_data").write(model, place.name)
    own = [*(library for each in entries for library in each.libraries), manifest.answers]
    moved = {p: f"{_OWN}/{p.removeprefix(SESSION_FOLDER)}" for p in own if p in manifest.files}
    writing.copy_files(bundle, folder, moved)
    fallback = replace(manifest.fallback, model=str(place))
    return replace(
        manifest,
        fingerprint=manifest.fingerprint if manifest.is_for_cpu else _any_cpu(manifest),
        session=fallback,
        fallback=fallback,
        segments=[],
        stages=[],
        faster=[_in_place(each, str(place), moved) for each in entries],
        answers=moved.get(manifest.answers, manifest.answers),
        shared_data=[],
        source_path=str(place),
        carried=[],
        is_pretrained=True,
    )


def _any_cpu(manifest: Manifest) -> Fingerprint:
    return Fingerprint(CPU_PROVIDER, ANY_ISA, manifest.fingerprint.onnxruntime)


def _in_place(entry: Entry, place: str, moved: dict[str, str]) -> Entry:
    spec = entry.session
    assert spec is not None
    own = replace(
        spec.unoptimised(), model=place, library=moved[spec.library or ""], allowed_optimizers=None
    )
    return replace(entry, session=own, segments=[])


def _at_opset_of(session: onnx.ModelProto, portable: Path, work: Path) -> onnx.ModelProto | None:
    """The portable graph, if the session's has had its opset raised."""
    loaded = load(portable, work)
    wanted = next(each.version for each in session.opset_import if not each.domain)
    if (raised := opset.raised(loaded, wanted)) is loaded:
        return None
    save(raised.model, path := Path(tempfile.mkdtemp(dir=work), PORTABLE), external=True)
    return read_located(path)


def _configure_genai(folder: Path, made: list[Manifest], out: Path, notes: list[str]) -> None:
    place = made[0].fallback.model
    if len(made) == 1 and not (folder / genai.CONFIG).exists():
        found = genai.configuration(folder, place, read_proto(folder / place).graph)
        if found is not None:
            (folder / genai.CONFIG).write_text(json.dumps(found, indent=4) + "\n", encoding="ascii")
    if any(each.faster for each in made):
        notes.append(
            f"for the native kernels, load it with graphkiln.session_options({str(out)!r})"
        )
        if alone := ", ".join(each.fallback.model for each in made if not each.faster):
            notes.append(f"those options allow no optimiser, which may slow down {alone}")
    for entry in made[0].faster if (folder / genai.CONFIG).exists() else ():
        key = f'"custom_ops_library": "{min(entry.libraries)}"'
        notes.append(f"for genai on {entry.fingerprint.isa}, add {key} to its session_options")


def _check(folder: Path, manifest: Manifest) -> None:
    """A loader that is given no options, or only the library, has all optimisers on."""
    answers = Answers.of(folder, manifest)
    specs = [manifest.fallback]
    specs += (s for e in entries_for_host(manifest) if not e.differences() for s in e.all_specs)
    for spec in specs:
        default = SessionSpec(spec.model, "ORT_ENABLE_ALL", library=spec.library)
        for each, how in (
            (spec, "graphkiln's options"),
            (default, "ONNX Runtime's default optimisers"),
        ):
            try:
                fault = answers.difference(open_session(folder, each), is_portable=not spec.library)
            except OrtError as error:
                fault = f"it does not open: {plain_words(error)}"
            if fault is not None:
                message = f"{spec.model} cannot be exported, as it goes wrong with {how}: {fault}"
                raise GraphkilnError(Code.VERIFICATION_FAILED, message)
