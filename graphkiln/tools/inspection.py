"""All that `graphkiln inspect` shows of a model or a bundle."""

import tempfile
from pathlib import Path

from pydantic import BaseModel

from graphkiln.driver import drawing
from graphkiln.errors import GraphkilnError, one_line
from graphkiln.ir import sources
from graphkiln.report import DrawnNode, Report
from graphkiln.runtime.manifest import MANIFEST, PORTABLE, REPORT, invalid_bundle
from graphkiln.tools.overview import Overview, overview


class Inspection(BaseModel):
    """For a bundle, `model` is its portable graph."""

    title: str
    model: Overview
    report: Report | None = None
    drawing: list[DrawnNode] | None = None


def read_report(bundle: Path) -> Report:
    """Raise `invalid_bundle` unless the folder has a report."""
    try:
        return Report.model_validate_json((bundle / REPORT).read_bytes())
    except (OSError, ValueError) as error:
        raise invalid_bundle(bundle, f"{REPORT} cannot be read: {one_line(error)}") from None


def inspect(given: Path, *, drawn: bool) -> Inspection:
    """A graph that cannot be `drawn` gets a warning in place of its drawing."""
    with sources.opened(given) as path:
        is_bundle = path != given and path.name == PORTABLE and path.with_name(MANIFEST).exists()
        model, report = overview(path), read_report(path.parent) if is_bundle else None
        title = given.absolute().name.encode(errors="replace").decode() if is_bundle else model.name
        found = Inspection(title=title, model=model, report=report)
        if report is not None:
            found.drawing, report.drawing = report.drawing if drawn else None, None
        if drawn and found.drawing is None and model.nodes <= drawing.MAX_NODES:
            with tempfile.TemporaryDirectory() as work:
                try:
                    found.drawing = drawing.draw(
                        path, Path(work), report.placement if report else None
                    )
                except GraphkilnError as error:
                    model.warnings = list(dict.fromkeys([*model.warnings, error.message]))
        return found
