"""How much faster a session is than ONNX Runtime's default session of the original."""

import contextlib
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from graphkiln.analysis.workload import Workload
from graphkiln.ir import protos
from graphkiln.ort.session import Feed, OrtError, open_default
from graphkiln.report import DIFFERENT, Timing
from graphkiln.runtime.manifest import SessionSpec
from graphkiln.search.candidates import Candidate, CandidateBuilder
from graphkiln.search.timing import BRIEF, Profile, Race, Run, Timer, time_by_node, time_in

# Two sessions of one graph differ by this much through where their memory happens to lie.
_EVEN = 0.98
_LONGEST_PROFILE_MS = 3000
# A profile has an event for each node in each iteration of a loop.
_LONGEST_LOOP_PROFILE_MS = 50
# One pause of the process would be most of a short run, so those are profiled several times.
_REPEATED_PROFILE_MS = 40
_MOST_PROFILED_RUNS = 4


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
        is_judged=race.is_judged,
    )


def is_slower(timing: Timing) -> bool:
    """Whether the session has lost. A timing from `Baseline.race` says so only after two races."""
    return timing.speed_up < _EVEN


@dataclass(frozen=True)
class Baseline:
    """What the user has without graphkiln, and the inputs that candidates race it on."""

    builder: CandidateBuilder
    original: Path
    feed: Feed
    timer: Timer

    def race(self, candidate: Candidate, wanted: float = 0) -> Timing | None:
        """None if the default fails. A loss, or less than is `wanted`, is raced once more."""
        reference, workload = self.builder.reference, Workload.of(self.feed)
        assert reference is not None
        is_sample = any(self.feed is each for each in reference.feeds[: reference.samples])

        def default(threads: int | None = None) -> Run:
            session = open_default(self.original, threads or candidate.recipe.threads)
            return lambda: session.run_directly(None, self.feed)

        def once() -> Timing:
            race = self.timer.once(default, self.builder.runner(candidate, [self.feed]), BRIEF)
            return timing_of(race, workload, is_sample=is_sample)

        try:
            return once() if (first := once()).speed_up < max(wanted, _EVEN) else first
        except OrtError:
            return None

    def is_wrong(self) -> bool:
        """Whether ONNX Runtime's default session gives other values than the model should."""
        reference = self.builder.reference
        assert reference is not None
        result = reference.check(lambda: open_default(reference.seeded(self.original), None))
        return result.verdict == DIFFERENT

    def profile(self, candidate: Candidate, timing: Timing) -> Profile:
        """Where the candidate's time goes, unless finding that out would take long."""
        if _is_long(timing.compiled_ms, candidate.artifact.graphs[0]):
            return {}
        return time_by_node(
            self.timer, candidate.artifact, [self.feed], _repeats(timing.compiled_ms)
        )

    def time_by_operator(self, timing: Timing, threads: int | None) -> dict[str, float]:
        """The same for the default session: each operator's share of a warm run."""
        if _is_long(timing.original_ms, self.original):
            return {}
        spec = SessionSpec(str(self.original), "ORT_ENABLE_ALL", threads=threads)
        spent: dict[str, float] = defaultdict(float)
        with contextlib.suppress(OrtError):
            shares = time_in(self.timer, Path(), spec, [self.feed], _repeats(timing.original_ms))
            for (_, operator), share in shares.items():
                spent[operator] += share
        return {name: round(spent[name], 4) for name in sorted(spent, key=lambda n: -spent[n])}


def _repeats(milliseconds: float) -> int:
    return max(1, min(_MOST_PROFILED_RUNS, int(_REPEATED_PROFILE_MS / max(milliseconds, 1))))


def _is_long(milliseconds: float, graph: Path) -> bool:
    return milliseconds > _LONGEST_PROFILE_MS or (
        milliseconds > _LONGEST_LOOP_PROFILE_MS and _loops(graph)
    )


def _loops(graph: Path) -> bool:
    return any(node.op_type in ("Loop", "Scan") for node in protos.nodes(protos.read_graph(graph)))
