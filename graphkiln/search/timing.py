"""Race sessions, and see where one's time goes."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from graphkiln.backend.artifact import Artifact
from graphkiln.ort.profiler import KernelRun, profile
from graphkiln.ort.session import Feed
from graphkiln.runtime.manifest import SessionSpec

_MIN_ROUNDS = 9
_MIN_SECONDS = 1.0
# A turn must be long beside the clock's grain and the cost of switching between sessions.
_TURN_SECONDS = 0.01
_MIN_GAIN = 1.01
# One side is clearly faster once it has won each of this many rounds by this much.
_CLEAR_ROUNDS, _CLEAR_GAIN = 4, 1.05

K = TypeVar("K")

Runner = Callable[[], Callable[[], object]]
"""Opens a session, and returns a function that runs it."""


class Race(NamedTuple):
    """The seconds of a baseline and a candidate, round by round."""

    baseline: Sequence[float]
    candidate: Sequence[float]

    @property
    def ratios(self) -> list[float]:
        """The candidate's speed-up in each round."""
        return [a / b for a, b in zip(self.baseline, self.candidate, strict=True)]

    @property
    def speed_up(self) -> float:
        """The candidate's, in the median round."""
        return statistics.median(self.ratios)

    @property
    def is_clear(self) -> bool:
        """Whether further rounds could hardly change the outcome."""
        ratios = self.ratios
        return len(ratios) >= _CLEAR_ROUNDS and max(min(ratios), 1 / max(ratios)) > _CLEAR_GAIN

    @property
    def is_faster(self) -> bool:
        """Whether the candidate is faster by more than the noise: in three rounds out of four."""
        return statistics.quantiles(self.ratios, n=4)[0] > 1 and self.speed_up >= _MIN_GAIN


class Timer:
    """The clock that searches decide by."""

    def race(self, baseline: Runner, candidate: Runner) -> Race:
        """A narrow win may be luck in where a session's memory lies, so it is raced afresh."""
        first = self.rounds(baseline(), candidate())
        is_narrow = first.is_faster and not first.is_clear
        return self.rounds(baseline(), candidate()) if is_narrow else first

    def rounds(self, *runs: Callable[[], object]) -> Race:
        """Time two open sessions until the outcome is clear, or for a second."""
        counts = range(_MIN_ROUNDS, 10**6)
        return rounds(runs, counts, _MIN_SECONDS, _TURN_SECONDS, until_clear=True)

    def profile(
        self,
        folder: Path,
        spec: SessionSpec,
        feeds: Sequence[Feed],
        account: Callable[[KernelRun], K | None],
    ) -> list[dict[K, float]]:
        """For a run on each of `feeds`: the seconds of its kernels, summed by their `account`."""
        runs: list[dict[K, float]] = []
        for kernels in profile(folder, spec, feeds):
            runs.append(defaultdict(float))
            for kernel in kernels:
                if (key := account(kernel)) is not None:
                    runs[-1][key] += kernel.microseconds / 1e6
        return runs


def rounds(
    runs: Sequence[Callable[[], object]],
    counts: range,
    seconds: float,
    turn_seconds: float = _TURN_SECONDS,
    *,
    until_clear: bool = False,
) -> Race:
    """Run both in turn, so that a change in the machine's speed hits them alike.

    It goes on for `seconds`, as far as the least and the most of `counts` allow.
    """

    def turn(run: Callable[[], object], repeats: int) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            run()
        return (time.perf_counter() - started) / repeats

    warm = [turn(run, 1) for _ in range(2) for run in runs]
    # By the slower one too, or a turn of it could take very long.
    repeats = max(1, round(min(turn_seconds / min(warm), 20 * turn_seconds / max(warm[2:]))))
    times: tuple[list[float], list[float]] = [], []
    end = time.perf_counter() + seconds
    for done in range(counts.stop):
        if done >= counts.start and time.perf_counter() > end:
            break
        for index in (0, 1) if done % 2 else (1, 0):
            times[index].append(turn(runs[index], repeats))
        if until_clear and Race(*times).is_clear:
            break
    return Race(*times)


Profile = Mapping[tuple[str, str], float]
"""Shares of a session's time, by the name and the operator of each node."""


def time_by_node(timer: Timer, artifact: Artifact, feeds: Sequence[Feed]) -> Profile:
    """That of a warm run over `feeds`; for one session only."""
    if len(artifact.specs) > 1:
        return {}

    def node(kernel: KernelRun) -> tuple[str, str] | None:
        # The time of these includes that of the nodes inside.
        return None if kernel.operator in ("If", "Loop", "Scan") else (kernel.node, kernel.operator)

    runs = timer.profile(artifact.folder, artifact.specs[0], [*feeds, *feeds], node)
    spent: dict[tuple[str, str], float] = defaultdict(float)
    for key, seconds in (pair for run in runs[len(feeds) :] for pair in run.items()):
        spent[key] += seconds
    total = sum(spent.values()) or 1
    return {key: seconds / total for key, seconds in spent.items()}


def time_by_operator(shares: Profile, artifact: Artifact) -> dict[str, float]:
    """Each operator's share, the largest first. Our own kernels count by their kind."""
    spent: dict[str, float] = defaultdict(float)
    for (_, operator), share in shares.items():
        spent[artifact.kernels.label(operator)] += share
    return {name: round(spent[name], 4) for name in sorted(spent, key=lambda name: -spent[name])}
