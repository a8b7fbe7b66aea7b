"""A bundle with only what `load_session` opens on the hosts that it was built for."""

import posixpath
from dataclasses import replace
from pathlib import Path

from graphkiln.runtime.host import ANY_ISA
from graphkiln.runtime.manifest import Manifest, listed_files, write_manifests
from graphkiln.tools.exports import writing


def export(bundle: Path, out: Path) -> writing.Exported:
    """It keeps the answers for `graphkiln check`, and the other files of a model's folder."""
    with writing.installed(bundle, out) as (manifests, folder):
        manifests[0].portable(bundle)
        slim = list(map(_slim, manifests))
        writing.copy_files(bundle, folder, {path: path for path in listed_files(slim)})
        write_manifests(folder, slim)
    return writing.Exported(out, list(dict.fromkeys(map(_needs, slim))))


def _slim(manifest: Manifest) -> Manifest:
    """One that has no session but its portable graph keeps that."""
    is_whole, entries = manifest.default_mode == "whole", manifest.entries
    specs = [spec for e in entries for spec in e.specs(manifest.default_mode, is_staged=False)]
    kept = {*manifest.files_of(specs or [manifest.fallback]), *manifest.carried, manifest.answers}
    # Segments share the data file of the graph that they were cut from, which lies beside them.
    folders = {posixpath.dirname(spec.model) for spec in specs if not is_whole}
    kept |= {p for p in manifest.files if p.endswith(".data") and posixpath.dirname(p) in folders}
    return replace(
        manifest,
        session=None if manifest.is_for_cpu and specs else manifest.session,
        segments=[] if is_whole else manifest.segments,
        faster=[replace(each, segments=[]) for each in manifest.faster],
        stages=[],
        files={path: digest for path, digest in manifest.files.items() if path in kept},
        is_slim=bool(specs),
    )


def _needs(manifest: Manifest) -> str:
    if not manifest.is_slim:
        return "it has no session but the portable graph, which any host opens"
    first = manifest.entries[0]
    kinds = " or ".join(isa for each in manifest.entries for isa in each.isas)
    cpu = "a CPU" if kinds == ANY_ISA else f"a CPU with {kinds}"
    host = cpu if manifest.is_for_cpu else manifest.target
    version = f"{first.oldest_onnxruntime} or later" if first.oldest_onnxruntime else None
    return f"it opens only on {host}, with ONNX Runtime {version or first.fingerprint.onnxruntime}"
