"""Compile all the graphs of a folder into one bundle, with the folder's other files."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from graphkiln.driver import pipeline, portions
from graphkiln.driver.merging import Merger
from graphkiln.errors import Code, GraphkilnError, explaining_os
from graphkiln.ir.folders import Folder
from graphkiln.options import Options
from graphkiln.report import APPROXIMATE, UNVERIFIED, VERIFIED, Report, Summary, Tuning
from graphkiln.runtime.check import check
from graphkiln.runtime.manifest import CARRIED, REPORT, Manifest, digest_of, write_manifests


def run(
    source: Folder,
    out: Path,
    options: Options,
    samples: Sequence[Path] = (),
    on_phase: Callable[[str], None] | None = None,
    *,
    earlier: Tuning | None = None,
    cached: Path | None = None,
) -> Report:
    """As `pipeline.compiled`. `earlier` and `cached` only serve a folder with one graph."""
    if len(source.graphs) > 1 and options.emit == "bundle":
        return _run_several(source, out, options, samples, on_phase or (lambda _: None))
    model = source.sole()
    report = pipeline.compiled(
        model, out, options, samples, on_phase, earlier=earlier, cached=cached
    ).report
    if options.emit == "bundle" and (source.carried or source.warnings):
        _finish(source, out, [replace(Manifest.read(out), source_path=source.place(model))], report)
    return report


def _run_several(
    source: Folder,
    out: Path,
    options: Options,
    samples: Sequence[Path],
    on_phase: Callable[[str], None],
) -> Report:
    merger, reports = Merger(out), {}
    for name, portion in portions.share_out(source.graphs, options, samples).items():
        graph = source.graphs[name]
        with tempfile.TemporaryDirectory(dir=out) as own, portion.naming(name):
            done = pipeline.compiled(
                graph,
                Path(own),
                portion.options,
                portion.samples,
                lambda phase, name=name: on_phase(f"{name}: {phase}"),  # type: ignore[misc]
            )
            reports[name] = done.report
            merger.add(Path(own), name, source.place(graph), done.kernel_sources)
            del done
    on_phase("merge")
    report = Report(summary=_summary(reports, options), models=reports)
    manifests = merger.finish()
    sessions = {path for each in manifests for path in each.files if path.startswith("session/")}
    report.session_bytes = sum((out / path).stat().st_size for path in sessions) or None
    _finish(source, out, manifests, report)
    for name in (name for name, each in reports.items() if each.placement and options.verify):
        result = check(out, model=name, threads=None, fallback=False, native=True, digests=False)
        if result.verdict == "different":
            raise GraphkilnError(Code.INTERNAL, f"{name}: merging has changed it: {result.reason}")
    return report


def _finish(source: Folder, out: Path, manifests: Sequence[Manifest], report: Report) -> None:
    """Add the folder's other files, and write the report and the manifest."""
    carried = {f"{CARRIED}/{source.place(file)}": file for file in source.carried}
    for name, file in carried.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        with explaining_os(Code.INVALID_MODEL, f"cannot copy {source.place(file)!r}"):
            shutil.copyfile(file, out / name)
    report.warnings += source.warnings
    report.carried = list(map(source.place, source.carried))
    (out / REPORT).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    digests = {name: digest_of(out / name) for name in (REPORT, *carried)}
    write_manifests(
        out, [replace(m, files=m.files | digests, carried=list(carried)) for m in manifests]
    )


def _summary(reports: Mapping[str, Report], options: Options) -> Summary:
    """The sums, and the worst of what cannot be added up."""
    each, order = [r.summary for r in reports.values()], (UNVERIFIED, APPROXIMATE, VERIFIED)
    name, worst = min(
        zip(reports, each, strict=True),
        key=lambda pair: (order.index(pair[1].verdict), -(pair[1].relative_error or 0)),
    )
    speed_ups = [summary.speed_up or 0 for summary in each]
    return Summary(
        verdict=worst.verdict,
        reason=worst.reason and f"{name}: {worst.reason}",
        target=worst.target,
        nodes_before=sum(summary.nodes_before for summary in each),
        nodes_after=sum(summary.nodes_after for summary in each),
        bytes_before=sum(summary.bytes_before for summary in each),
        bytes_after=sum(summary.bytes_after for summary in each),
        seconds=sum(summary.seconds for summary in each),
        relative_error=max(summary.relative_error or 0 for summary in each) or None,
        speed_up=min(speed_ups) or None,
        is_even=each[speed_ups.index(min(speed_ups))].is_even,
        options=options.for_summary(),
    )
