"""How much faster a session is than the original."""

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import onnxruntime as ort

from graphkiln.analysis.workload import Workload
from graphkiln.ir import protos
from graphkiln.report import Timing
from graphkiln.runtime.providers import CPU_PROVIDER
from graphkiln.search.candidates import Candidate
from graphkiln.search.timing import Race, rounds, time_by_operator
from graphkiln.verification.reference import Reference

_BRIEF_ROUNDS, _BRIEF_SECONDS, _BRIEF_TURN_SECONDS = range(3, 31), 0.6, 0.001
_LONGEST_RUN_SECONDS = 3
# A profile has an event for each node in each iteration of a loop.
_LOOP_PROFILE_SECONDS = 0.05


def default_session(
    model: Path, threads: int | None, providers: Sequence[str] = (CPU_PROVIDER,)
) -> ort.InferenceSession:
    """What a user has without graphkiln. As ours, its threads leave the cores after each run."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(str(model), options, providers=list(providers))


def timing_of(race: Race, workload: Workload, *, is_sample: bool) -> Timing:
    """The figures of a race that the original began as the holder, from its middle rounds."""
    low, _, high = statistics.quantiles(race.ratios, n=4, method="inclusive")
    ranked = sorted(zip(race.holder, race.challenger, strict=True), key=lambda p: p[0] / p[1])
    outer = (len(ranked) + 1) // 4
    middle = ranked[outer : len(ranked) - outer]
    original, compiled = (statistics.fmean(times) for times in zip(*middle, strict=True))
    return Timing(
        speed_up=round(original / compiled, 3),
        low=round(min(low, original / compiled), 3),
        high=round(max(high, original / compiled), 3),
        original_ms=round(1000 * original, 5),
        compiled_ms=round(1000 * compiled, 5),
        rounds=len(race.holder),
        input_shapes=workload.shapes,
        is_sample=is_sample,
    )


def measure(best: Candidate, reference: Reference, workload: Workload, work: Path) -> Timing | None:
    """None if the model is too large or slow, or fails in ONNX Runtime's default session."""
    if (feed := workload.feed) is None or reference.file is None:
        return None
    try:
        compiled, started = best.runner([feed])(), time.perf_counter()
        compiled()
        if time.perf_counter() - started > _LONGEST_RUN_SECONDS:
            return None
        original = default_session(reference.file, best.specs[0].threads)
        runs: list[Callable[[], object]] = [lambda: original.run(None, feed), compiled]
        race = rounds(runs, _BRIEF_ROUNDS, _BRIEF_SECONDS, _BRIEF_TURN_SECONDS)
    except Exception:  # ONNX Runtime's errors share no base class.
        return None
    del runs, compiled
    is_sample = any(feed is each for each in reference.feeds[: reference.samples])
    timing = timing_of(race, workload, is_sample=is_sample)
    is_quick = min(race.challenger) < _LOOP_PROFILE_SECONDS
    if len(best.specs) == 1 and (is_quick or not _loops(best.graphs[0])):
        timing.time_by_operator = time_by_operator(best.folder, best.specs[0], [feed], work)
    return timing


def _loops(graph: Path) -> bool:
    bodies = protos.bodies(protos.read_graph(graph))
    return any(node.op_type in ("Loop", "Scan") for body in bodies for node in body.node)
