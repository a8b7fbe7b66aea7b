"""The last steps of a compile: complete the report, and write the result."""

from pathlib import Path

from graphkiln.backend.native.summary import Home, add_sources
from graphkiln.backend.recipe import NATIVE
from graphkiln.driver import drawing, fleet
from graphkiln.driver.context import Context
from graphkiln.driver.progress import rule_records
from graphkiln.errors import one_line
from graphkiln.ir import protos
from graphkiln.ir.save import data_path
from graphkiln.report import APPROXIMATE, UNVERIFIED, VERIFIED, Native, Report, Source, Summary
from graphkiln.runtime.host import ANY_ISA
from graphkiln.runtime.manifest import (
    REPORT,
    SESSION_DUMPS,
    Entry,
    Manifest,
    digest_of,
    files_in,
)
from graphkiln.targets.target import CPU
from graphkiln.version import compiler_version


def describe(c: Context) -> None:
    """Report what went into the session, what `bench` finds the original by, and the drawing."""
    report = c.report
    if c.best is not None:
        artifact, phase = c.default.artifact, c.progress.phases["build session"]
        passes = dict.fromkeys(name for name, _ in artifact.trace.seconds)
        phase.rules = [r for name in passes for r in rule_records(artifact.trace, name) if r.fired]
        phase.steps = dict(artifact.seconds)
        if report.native is not None and report.native.reason is None:
            report.native = _native(c)
    report.source = Source(digest=digest_of(c.model), bytes=c.model.stat().st_size)
    if sum(report.operators["after"].values()) <= drawing.MAX_NODES:
        try:
            report.drawing = drawing.draw(c.portable, c.work, report.placement, _homes(c))
        except Exception as error:  # A bug of ours, but a picture is not worth a result.
            fault = f"{type(error).__name__}: {one_line(error)}"
            report.warnings.append(f"the graph could not be drawn: a bug in graphkiln: {fault}")


def _homes(c: Context) -> dict[str, Home]:
    if c.best is None or not (artifact := c.default.artifact).kernels.by_name:
        return {}
    return artifact.kernels.homes(map(protos.read_graph, artifact.graphs))


def _native(c: Context) -> Native:
    artifact = c.default.artifact
    record = artifact.kernels.record(c.profile)
    add_sources(record, {each.name: each.c for each in artifact.kernel_sources})
    record.libraries = fleet.libraries(c)
    if not c.default.recipe.native:
        blame = next((each.reason for each in c.report.blamed if each.rule == NATIVE.name), None)
        is_tuned = c.report.tuning is not None and c.default.recipe.optimise
        is_replaced = c.report.timing is not None and c.report.timing.replaced
        dropped = "the session is faster without them" if is_replaced else "they were left out"
        record.reason = blame or ("tuning has dropped them" if is_tuned else dropped)
        record.others = []
    elif not record.kernels:
        record.reason = "no node suits one"
    return record


def write(c: Context) -> None:
    """Move the files into the result's folder, and add the report and a bundle's manifest."""
    files = _files_under(c.portable_folder)
    session_files = {n: p for e in c.handed_out for n, p in _files_under(e.artifact.folder).items()}
    files |= session_files
    if c.best is not None and c.options.dump_ir:
        (c.work / SESSION_DUMPS).mkdir(parents=True, exist_ok=True)
        for name, text in c.default.artifact.dumps.items():
            path = files[f"{SESSION_DUMPS}/{name}"] = c.work / SESSION_DUMPS / name
            path.write_text(text, encoding="utf-8")
    is_bundle = c.options.emit == "bundle"
    digests = {name: digest_of(path) for name, path in files.items() if is_bundle}
    c.report.session_bytes = sum(path.stat().st_size for path in session_files.values()) or None
    # The graphs are read where the artifacts have them.
    faster = fleet.entries(c) if c.best is not None and c.target.device == CPU else []
    c.report.cpus = [isa for each in faster for isa in each.isas]
    c.report.stages = list(c.progress.phases.values())
    c.report = Report(summary=_summary(c), **dict(c.report))
    for name, path in files.items():
        (c.out / name).parent.mkdir(parents=True, exist_ok=True)
        path.rename(c.out / name)
    (c.out / REPORT).write_text(c.report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    if is_bundle:
        _manifest(c, faster, digests | {REPORT: digest_of(c.out / REPORT)}).write(c.out)


def _files_under(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in files_in(folder)}


def _summary(c: Context) -> Summary:
    report, order = c.report, (UNVERIFIED, APPROXIMATE, VERIFIED)
    worst = min(report.verification.values(), key=lambda check: order.index(check.verdict))
    portable = c.portable, data_path(c.portable)
    return Summary(
        verdict=worst.verdict,
        reason=worst.reason,
        target=c.target.name if c.options.emit == "bundle" else None,
        nodes_before=sum(report.operators["before"].values()),
        nodes_after=sum(report.operators["after"].values()),
        bytes_before=c.original.size,
        bytes_after=sum(path.stat().st_size for path in portable if path.exists()),
        seconds=c.progress.seconds,
        relative_error=None if report.precision is None else report.precision.error,
        speed_up=report.timing.speed_up if report.timing and report.timing.is_judged else None,
        is_even=report.timing is not None and report.timing.is_judged and report.timing.is_even,
        options=c.options.for_summary(),
    )


def _manifest(c: Context, faster: list[Entry], digests: dict[str, str]) -> Manifest:
    """On the wrong host a device's session fails to open, but a CPU's may give wrong values."""
    is_cpu = c.target.device == CPU
    is_special = c.options.memory_budget or any(each.recipe.is_approximate for each in c.handed_out)
    return Manifest(
        compiler=compiler_version(),
        target=c.target.name,
        fingerprint=c.target.fingerprint,
        session=c.fallback if is_cpu else c.whole,
        segments=c.portable_segments if is_cpu else c.segments,
        faster=faster,
        suits_any_cpu=is_cpu and c.target.fingerprint.isa == ANY_ISA and not is_special,
        fallback=c.fallback,
        files=dict(sorted(digests.items())),
        interface=c.interface,
        stages=[each.file for each in c.report.stage_files],
    )
