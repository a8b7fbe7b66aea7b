"""All that `graphkiln inspect` shows of a model or a bundle."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from graphkiln.driver import drawing
from graphkiln.errors import GraphkilnError, invalid_options, one_line
from graphkiln.ir import limits, sources
from graphkiln.ir.folders import Folder
from graphkiln.report import DrawnNode, Report
from graphkiln.runtime.manifest import (
    MANIFEST,
    REPORT,
    SESSION_FOLDER,
    Manifest,
    digest_of,
    invalid_bundle,
    listed_files,
)
from graphkiln.scratch import scratch_folder
from graphkiln.tools.overview import Overview, overview


class Inspection(BaseModel):
    """For a bundle, `model` is its portable graph. One of several graphs has none."""

    title: str
    model: Overview | None
    report: Report | None = None
    drawing: list[DrawnNode] | None = None


def read_report(bundle: Path, model: str | None = None) -> Report:
    """That of the bundle, or of one of its several graphs. Raises `invalid_bundle`."""
    try:
        report = Report.model_validate_json((bundle / REPORT).read_bytes())
        return report if model is None else report.models[model]
    except (OSError, ValueError, KeyError) as error:
        raise invalid_bundle(bundle, f"{REPORT} cannot be read: {one_line(error)}") from None


def check_digests(bundle: Path, files: Mapping[str, str]) -> None:
    """Raise `invalid_bundle` unless each of these files has its digest."""
    for name, listed in files.items():
        try:
            digest = digest_of(bundle / name) if (bundle / name).is_file() else None
        except OSError as error:
            raise invalid_bundle(bundle, f"{name} cannot be read: {error.strerror}") from None
        if digest != listed:
            fault = "is missing" if digest is None else "is cut short or changed"
            raise invalid_bundle(bundle, f"{name} {fault}")


def _check_whole(bundle: Path, manifests: Sequence[Manifest]) -> None:
    for manifest in manifests:
        manifest.portable(bundle)
        specs = [manifest.fallback, *(s for entry in manifest.entries for s in entry.all_specs)]
        for name in (
            REPORT,
            *manifest.stages,
            *(p for s in specs for p in (s.model, s.library) if p),
        ):
            if name not in manifest.files:
                raise invalid_bundle(bundle, f"{MANIFEST} is damaged: it does not list {name}")
    check_digests(bundle, listed_files(manifests))
    if read_report(bundle).summary.target != manifests[0].target:
        raise invalid_bundle(bundle, f"{MANIFEST} is damaged: its target is not that of {REPORT}")


def _is_bundle(folder: Path) -> bool:
    """Also one that has lost its manifest."""
    has_parts = (folder / REPORT).exists() and (folder / SESSION_FOLDER).is_dir()
    return has_parts or (folder / MANIFEST).exists()


def inspect(given: Path, *, drawn: bool, model: str | None = None) -> Inspection:
    """A graph that cannot be `drawn` gets a warning in place of its drawing."""
    title = given.absolute().name.encode(errors="replace").decode()
    with sources.unpacked(given) as path:
        if not (path.is_dir() and _is_bundle(path)):
            if model is not None:
                raise invalid_options("--model chooses a graph of a bundle; give the graph's file")
            graph = Folder.read(path, given.absolute()).sole() if path.is_dir() else path
            return _of_graph(graph, None, None, drawn=drawn)
        _check_whole(path, manifests := Manifest.read_all(path))
        if model is None and len(manifests) > 1:
            return Inspection(title=title, model=None, report=read_report(path))
        manifest = Manifest.read(path, model)
        return _of_graph(
            manifest.portable(path), title, read_report(path, manifest.name), drawn=drawn
        )


def _of_graph(graph: Path, title: str | None, report: Report | None, *, drawn: bool) -> Inspection:
    with limits.admitted(graph) as path:
        model = overview(path)
        found = Inspection(title=title or model.name, model=model, report=report)
        if report is not None:
            found.drawing, report.drawing = report.drawing if drawn else None, None
        if drawn and found.drawing is None and model.nodes <= drawing.MAX_NODES:
            with scratch_folder() as work:
                try:
                    found.drawing = drawing.draw(path, work, report.placement if report else None)
                except GraphkilnError as error:
                    model.warnings = list(dict.fromkeys([*model.warnings, error.message]))
        return found
