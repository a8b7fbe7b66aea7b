"""Race a bundle against its original on this host."""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from graphkiln.analysis import workload
from graphkiln.errors import Code, GraphkilnError, explaining, invalid_options
from graphkiln.files.samples import Sample, pack
from graphkiln.ir import limits, sources
from graphkiln.ir.external import data_files, is_plain
from graphkiln.ir.load import load
from graphkiln.ir.save import save
from graphkiln.ort.session import OrtError, Session, open_default, open_session
from graphkiln.report import Report, Timing
from graphkiln.rewrite.prepare import check_shapes
from graphkiln.runtime.manifest import Manifest, digest_of
from graphkiln.runtime.providers import CPU_PROVIDER
from graphkiln.runtime.session import open_bundle
from graphkiln.scratch import scratch_folder
from graphkiln.search import measuring
from graphkiln.search.timing import Length, rounds
from graphkiln.tools.inspection import read_report
from graphkiln.verification.error import relative_error
from graphkiln.verification.reference import Reference
from graphkiln.verification.samples import read_samples

T = TypeVar("T")

_ROUNDS = range(5, 10**6)
_ROUNDING = 1e-3


class Bench(BaseModel):
    """`original` is null if it was not found, and the portable graph raced in its place."""

    original: str | None
    timing: Timing
    threads: int | None
    provider: str
    original_open_ms: float
    compiled_open_ms: float
    relative_error: float


def find_original(bundle: Path, report: Report) -> Path | None:
    """A bundle holds no path, so its original is sought by digest: here, and beside the bundle."""
    if (source := report.source) is None:
        return None
    for folder in (Path(), bundle.absolute().parent):
        for file in (*sorted(folder.glob("*.onnx*")), *sorted(folder.glob("*/*.onnx"))):
            has_size = file.is_file() and file.stat().st_size == source.bytes
            if has_size and file.parent.resolve() != bundle.resolve():  # noqa: SIM102
                if digest_of(file) == source.digest:
                    return file
    return None


def bench(
    given: Path,
    original: Path | None,
    samples: Sequence[Sample],
    shapes: Mapping[str, Sequence[int]],
    threads: int | None,
    seconds: float,
    model: str | None = None,
) -> Bench:
    """Both get the same threads and provider, and the original ONNX Runtime's default options."""
    with contextlib.ExitStack() as held:
        bundle = held.enter_context(sources.unpacked(given))
        manifest = Manifest.read(bundle, model)
        graph, report = manifest.portable(bundle), read_report(bundle, manifest.name)
        if report.session_bytes is None and report.placement is None:
            message = f"the bundle has no session to race: {report.summary.reason}"
            raise GraphkilnError(Code.UNSUPPORTED_MODEL, message)
        is_chosen, original = original is not None, original or find_original(given, report)
        threads = threads or manifest.fallback.threads
        path = held.enter_context(limits.admitted(original or graph))
        work = held.enter_context(scratch_folder())
        inputs, is_sample = _inputs(graph, report, samples, shapes, work)
        is_stranger = is_chosen and report.source and digest_of(path) != report.source.digest
        if not is_plain(path, data_files(path).values()):
            save(load(path, work).model, path := work / "original.onnx", external=True)
        session, compiled_open = _timed(
            lambda: open_bundle(bundle, threads, model=model, takes_turns=True)
        )
        has_device = not manifest.fingerprint.differences()
        provider = manifest.fingerprint.provider if has_device else CPU_PROVIDER
        unlike = "the original and the bundle do not run alike"
        with explaining(Code.INVALID_MODEL, unlike, OrtError):
            providers = list(dict.fromkeys([provider, CPU_PROVIDER]))
            plain, opening = _timed(lambda: open_default(path, threads, providers))
            names = [each.name for each in plain.outputs]
            runs = [
                functools.partial(each.run_directly, names, inputs.feed or {})
                for each in (plain, Session(session))
            ]
            expected = runs[0]()
            gap = error = relative_error(expected, runs[1]())
            if is_stranger and report.precision and report.precision.layers:
                # A budget bounds neither this input's error nor, in another metric, its size.
                portable = open_session(bundle, manifest.fallback)
                gap = relative_error(expected, portable.run_directly(names, inputs.feed or {}))
        if is_stranger and gap > _ROUNDING:
            message = f"the bundle was not compiled from {str(original)!r}, and its outputs differ"
            raise GraphkilnError(Code.INVALID_MODEL, f"{message} by {gap:.2g}")
        race = rounds(runs, Length(_ROUNDS, seconds))
        timing = measuring.timing_of(race, inputs, is_sample=is_sample)
    return Bench(
        original=str(original).encode(errors="replace").decode() if original else None,
        timing=timing,
        threads=threads,
        provider=provider,
        original_open_ms=opening,
        compiled_open_ms=compiled_open,
        relative_error=error,
    )


def _timed(action: Callable[[], T]) -> tuple[T, float]:
    started = time.perf_counter()
    return action(), round(1000 * (time.perf_counter() - started), 3)


def _inputs(
    graph: Path,
    report: Report,
    samples: Sequence[Sample],
    shapes: Mapping[str, Sequence[int]],
    work: Path,
) -> tuple[workload.Workload, bool]:
    """The largest sample; or inputs generated at `shapes`, or at those of the compile's samples."""
    if samples and shapes:
        raise invalid_options("give samples or test shapes, not both")
    loaded = load(graph, work)
    check_shapes(loaded.model.graph, shapes, "test_shapes")
    packed = pack(samples, work, graph)
    with packed.naming():
        feeds = read_samples(packed, loaded.model.graph)
    if not feeds:
        if not shapes and report.timing is not None and report.timing.is_sample:
            shapes = report.timing.input_shapes
        reference = Reference(loaded, work, [], shapes)
        feeds = reference.usual_feeds(shapes)
    if not feeds:
        raise GraphkilnError(Code.INVALID_SAMPLE, "no generated input runs; give one with --sample")
    return workload.choose(loaded.model, feeds, [], {}), bool(samples)
