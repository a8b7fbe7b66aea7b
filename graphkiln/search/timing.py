"""Race sessions, and see where one's time goes."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from graphkiln.backend.artifact import Artifact
from graphkiln.ort.profiler import KernelRun, profile
from graphkiln.ort.session import Feed
from graphkiln.runtime.manifest import SessionSpec
from graphkiln.search import contention

# One side is clearly faster once it has won each of this many rounds by this much.
_CLEAR_ROUNDS, _CLEAR_GAIN = 4, 1.05
_MIN_GAIN = 1.01
# If the middle half of the rounds differ by more than this, something else has decided them.
_MAX_SPREAD = 2
# A run as short as this gains nothing from other threads, so its time on one thread holds for any.
_UNSHARED_SECONDS = 5e-5
_LONG_RUN_SECONDS = 1

K = TypeVar("K")

Run = Callable[[], object]


class Runner(Protocol):
    """An entrant in a race."""

    def __call__(self, threads: int | None = None) -> Run:
        """Open a session, by default with its own number of threads, and say how to run it."""


class Length(NamedTuple):
    """A race goes on for `seconds`, as far as the least and the most of `counts` rounds allow."""

    counts: range
    seconds: float
    turn_seconds: float = 0.01
    """A turn must be long beside the clock's grain and the cost of switching between sessions."""
    until_clear: bool = False


THOROUGH = Length(range(9, 10**6), 1.0, until_clear=True)
BRIEF = Length(range(3, 31), 0.6, 0.001)


class Race(NamedTuple):
    """The seconds of a baseline and a candidate, round by round."""

    baseline: Sequence[float]
    candidate: Sequence[float]
    is_judged: bool = True
    """False if the host was too busy for these times to be those of a deployment."""
    is_held_up: bool = False
    """Whether that is because threads had to wait for each other's cores."""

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
    """The clock that the searches of one compile decide by."""

    has_guessed = False
    """Whether a search has had to decide on a host that was too busy."""

    def race(self, baseline: Runner, candidate: Runner) -> Race:
        """A narrow win may be luck in where a session's memory lies, so it is raced afresh."""
        race = self.once(baseline, candidate, THOROUGH)
        if race.is_faster and not race.is_clear:
            race = self.once(baseline, candidate, THOROUGH)
        self.has_guessed |= not race.is_judged
        return race

    def once(self, baseline: Runner, candidate: Runner, length: Length) -> Race:
        """Open both and time them. On a busy host only one thread's time can be told apart."""
        race = rounds([baseline(), candidate()], length)
        if not (race.is_judged or race.is_held_up):  # Its rounds disagree, which seldom lasts.
            race = rounds([baseline(), candidate()], length)
        if not race.is_held_up:
            return race
        alone = rounds([baseline(1), candidate(1)], length)
        is_brief = (
            max(map(statistics.median, (alone.baseline, alone.candidate))) < _UNSHARED_SECONDS
        )
        return alone._replace(is_judged=alone.is_judged and is_brief)

    def check_load(self) -> None:
        """For a search that decides by a profile, whose times are the wall clock's."""
        self.has_guessed |= contention.is_busy()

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


def rounds(runs: Sequence[Run], length: Length) -> Race:
    """Run both in turn, so that a change in the machine's speed hits them alike."""

    def turn(run: Run, repeats: int) -> float:
        return contention.seconds_of(run, repeats) / repeats

    warm = [turn(run, 1) for run in runs]
    if max(warm) < _LONG_RUN_SECONDS:
        warm = [turn(run, 1) for run in runs]
    # By the slower one too, or a turn of it could take very long.
    repeats = max(1, round(length.turn_seconds * min(1 / min(warm), 20 / max(warm))))
    times: tuple[list[float], list[float]] = [], []
    watch, end = contention.Watch(), time.perf_counter() + length.seconds
    for done in range(length.counts.stop):
        if done >= length.counts.start and time.perf_counter() > end:
            break
        for index in (0, 1) if done % 2 else (1, 0):
            times[index].append(turn(runs[index], repeats))
        if length.until_clear and Race(*times).is_clear:
            break
    low, _, high = statistics.quantiles(Race(*times).ratios, n=4, method="inclusive")
    is_held_up = watch.is_disturbed
    return Race(*times, high < _MAX_SPREAD * low and not is_held_up, is_held_up)


Profile = Mapping[tuple[str, str], float]
"""Shares of a session's time, by the name and the operator of each node."""


def time_by_node(
    timer: Timer, artifact: Artifact, feeds: Sequence[Feed], repeats: int = 1
) -> Profile:
    """That of a warm run over `feeds`; for one session only."""
    if len(artifact.specs) > 1:
        return {}
    return time_in(timer, artifact.folder, artifact.specs[0], feeds, repeats)


def time_in(
    timer: Timer, folder: Path, spec: SessionSpec, feeds: Sequence[Feed], repeats: int
) -> Profile:
    """The same for any session. A node's best of `repeats` counts: a pause inflates just one."""

    def node(kernel: KernelRun) -> tuple[str, str] | None:
        return None if kernel.has_bodies else (kernel.node, kernel.operator)

    runs = timer.profile(folder, spec, [*feeds] * (1 + repeats), node)[len(feeds) :]
    spent: dict[tuple[str, str], float] = defaultdict(float)
    for index, run in enumerate(runs[: len(feeds)]):
        for key in run:
            spent[key] += min(each[key] for each in runs[index :: len(feeds)] if key in each)
    total = sum(spent.values()) or 1
    return {key: seconds / total for key, seconds in spent.items()}


def time_by_operator(shares: Profile, artifact: Artifact) -> dict[str, float]:
    """Each operator's share, the largest first. Our own kernels count by their kind."""
    spent: dict[str, float] = defaultdict(float)
    for (_, operator), share in shares.items():
        spent[artifact.kernels.label(operator)] += share
    return {name: round(spent[name], 4) for name in sorted(spent, key=lambda name: -spent[name])}
