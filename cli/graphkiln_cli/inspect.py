"""`graphkiln inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from graphkiln.errors import Code, GraphkilnError, explaining_os
from graphkiln_cli.arguments import AsJson, GraphName
from graphkiln_cli.precision import mix_rows
from graphkiln_cli.terminal import in_families, say_rows, spell_size, summary_rows

if TYPE_CHECKING:
    from graphkiln.tools.overview import Overview

_SHOWN = 12


def inspect(
    path: Annotated[Path, typer.Argument(help="A model or a bundle, as a file, folder or zip.")],
    model: GraphName = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write it as a page, with the graph.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Summarise a model, or a bundle and its report."""
    from graphkiln.tools import inspection, page

    if html and html.is_file() and html.suffix.lower() not in (".html", ".htm"):
        message = f"cannot write {str(html)!r}: it exists, and is not named as a page is"
        raise GraphkilnError(Code.INVALID_OUTPUT, message)
    found = inspection.inspect(path, drawn=html is not None, model=model)
    if html:
        with explaining_os(Code.INVALID_OUTPUT, f"cannot write {str(html)!r}"):
            html.parent.mkdir(parents=True, exist_ok=True)
            html.write_text(page.render(found), encoding="utf-8")
    if as_json:
        print(found.model_dump_json(indent=2, ensure_ascii=True, include={"model", "report"}))
        return
    rows = summary_rows(found.report) if found.report else []
    if (graph := found.model) is not None and found.report is None:
        rows = [
            ("model", f"{graph.name}, {spell_size(graph.bytes)}"),
            ("nodes", f"{graph.nodes:,}"),
        ]
    rows += mix_rows(found.report.precision) if found.report and found.report.precision else []
    rows += _model_rows(graph) if graph else []
    say_rows(rows + [("wrote", str(html))] * (html is not None))


def _model_rows(model: "Overview") -> list[tuple[str, str]]:
    opsets = ", ".join(f"{domain} {version}" for domain, version in model.opsets.items())
    rows = [
        ("made by", model.producer),
        ("opsets", f"{opsets}; IR version {model.ir_version}"),
        *(("input", f"{name}: {kind}") for name, kind in in_families(model.inputs)),
        *(("output", f"{name}: {kind}") for name, kind in in_families(model.outputs)),
        ("operators", _some([f"{count:,} {name}" for name, count in model.operators.items()])),
        ("functions", f"{model.functions:,}" * bool(model.functions)),
        ("weights", _some([f"{count:,} {kind}" for kind, count in model.parameters.items()])),
        ("data", _some(model.data_files)),
        ("metadata", _some(list(model.metadata))),
        *(("warning", warning) for warning in model.warnings),
    ]
    return [row for row in rows if row[1]]


def _some(items: list[str]) -> str:
    more = f", and {len(items) - _SHOWN:,} more" * (len(items) > _SHOWN)
    return ", ".join(items[:_SHOWN]) + more
