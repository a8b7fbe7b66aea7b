"""How much faster a session is than the original."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

from graphkiln.analysis.workload import Workload
from graphkiln.ir import protos
from graphkiln.ort.session import OrtError, open_default
from graphkiln.report import Timing
from graphkiln.search.candidates import Candidate, CandidateBuilder
from graphkiln.search.timing import Profile, Race, Timer, rounds, time_by_node, time_by_operator

_BRIEF_ROUNDS, _BRIEF_SECONDS, _BRIEF_TURN_SECONDS = range(3, 31), 0.6, 0.001
_LONGEST_RUN_SECONDS = 3
# A profile has an event for each node in each iteration of a loop.
_LOOP_PROFILE_SECONDS = 0.05


def timing_of(race: Race, workload: Workload, *, is_sample: bool) -> Timing:
    """The figures of a race with the original as the baseline, from its middle rounds."""
    low, _, high = statistics.quantiles(race.ratios, n=4, method="inclusive")
    ranked = sorted(zip(race.baseline, race.candidate, strict=True), key=lambda p: p[0] / p[1])
    outer = (len(ranked) + 1) // 4
    middle = ranked[outer : len(ranked) - outer]
    original, compiled = (statistics.fmean(times) for times in zip(*middle, strict=True))
    return Timing(
        speed_up=round(original / compiled, 3),
        low=round(min(low, original / compiled), 3),
        high=round(max(high, original / compiled), 3),
        original_ms=round(1000 * original, 5),
        compiled_ms=round(1000 * compiled, 5),
        rounds=len(race.baseline),
        input_shapes=workload.shapes,
        is_sample=is_sample,
    )


def measure(
    builder: CandidateBuilder, best: Candidate, timer: Timer
) -> tuple[Timing | None, Profile]:
    """Nothing if the model is too large or slow, or fails in ONNX Runtime's default session."""
    reference, workload = builder.reference, builder.setup.workload
    if (feed := workload.feed) is None or reference is None or reference.file is None:
        return None, {}
    try:
        compiled, started = builder.runner(best, [feed])(), time.perf_counter()
        compiled()
        if time.perf_counter() - started > _LONGEST_RUN_SECONDS:
            return None, {}
        original = open_default(reference.file, best.recipe.threads)
        runs: list[Callable[[], object]] = [lambda: original.run_directly(None, feed), compiled]
        race = rounds(runs, _BRIEF_ROUNDS, _BRIEF_SECONDS, _BRIEF_TURN_SECONDS)
    except OrtError:
        return None, {}
    del runs, compiled
    is_sample = any(feed is each for each in reference.feeds[: reference.samples])
    timing = timing_of(race, workload, is_sample=is_sample)
    is_quick = min(race.candidate) < _LOOP_PROFILE_SECONDS
    can_profile = is_quick or not _loops(best.artifact.graphs[0])
    profile = time_by_node(timer, best.artifact, [feed]) if can_profile else {}
    timing.time_by_operator = time_by_operator(profile, best.artifact)
    return timing, profile


def _loops(graph: Path) -> bool:
    return any(node.op_type in ("Loop", "Scan") for node in protos.nodes(protos.read_graph(graph)))
