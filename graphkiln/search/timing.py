"""Race sessions, and see where one's time goes."""

import bisect
import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from graphkiln.backend.build import quiet_options
from graphkiln.runtime.manifest import SessionSpec
from graphkiln.runtime.opening import open_spec

_MIN_ROUNDS = 9
_MIN_SECONDS = 1.0
# A turn must be long beside the clock's grain and the cost of switching between sessions.
_TURN_SECONDS = 0.01
_MIN_GAIN = 1.01
# One side is clearly faster once it has won each of this many rounds by this much.
_CLEAR_ROUNDS, _CLEAR_GAIN = 4, 1.05

Runner = Callable[[], Callable[[], object]]
"""Opens a session, and returns a function that runs it."""


class Race(NamedTuple):
    """The seconds of a holder and a challenger, round by round."""

    holder: Sequence[float]
    challenger: Sequence[float]

    @property
    def ratios(self) -> list[float]:
        """The challenger's speed-up in each round."""
        return [a / b for a, b in zip(self.holder, self.challenger, strict=True)]

    @property
    def speed_up(self) -> float:
        """The challenger's, in the median round."""
        return statistics.median(self.ratios)

    @property
    def is_clear(self) -> bool:
        """Whether further rounds could hardly change the outcome."""
        ratios = self.ratios
        return len(ratios) >= _CLEAR_ROUNDS and max(min(ratios), 1 / max(ratios)) > _CLEAR_GAIN

    @property
    def is_faster(self) -> bool:
        """Whether the challenger is faster by more than the noise: in three rounds out of four."""
        return statistics.quantiles(self.ratios, n=4)[0] > 1 and self.speed_up >= _MIN_GAIN


def race(holder: Runner, challenger: Runner) -> Race:
    """A narrow win may be luck in where a session's memory lies, so it is raced again, afresh."""
    first = _heat(holder(), challenger())
    return _heat(holder(), challenger()) if first.is_faster and not first.is_clear else first


def _heat(*runs: Callable[[], object]) -> Race:
    counts = range(_MIN_ROUNDS, 10**6)
    return rounds(runs, counts, _MIN_SECONDS, _TURN_SECONDS, until_clear=True)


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


class Kernel(NamedTuple):
    """One run of one node."""

    node: str
    operator: str
    microseconds: int


def profile(
    folder: Path, spec: SessionSpec, feeds: Sequence[Mapping[str, Any]], work: Path
) -> list[list[Kernel]]:
    """Run a session once on each of `feeds`, and list the kernels of each run."""
    options = quiet_options(spec)
    options.enable_profiling = True
    options.profile_file_prefix = str(work / "profile")
    session = open_spec(folder, spec, options)
    for feed in feeds:
        session.run(None, feed)
    events = json.loads(Path(session.end_profiling()).read_text(errors="replace"), strict=False)
    starts = [event["ts"] for event in events if event["name"] == "model_run"]
    runs: list[list[Kernel]] = [[] for _ in feeds]
    for event in events:
        if (node := event["name"].removesuffix("_kernel_time")) != event["name"]:
            kernel = Kernel(node, event["args"]["op_name"], event["dur"])
            runs[bisect.bisect_right(starts, event["ts"]) - 1].append(kernel)
    return runs


def time_by_operator(
    bundle: Path, spec: SessionSpec, feeds: Sequence[Mapping[str, Any]], work: Path
) -> dict[str, float]:
    """Each operator's share of a warm run over `feeds`, the largest first."""
    spent = Counter[str]()
    for run in profile(bundle, spec, [*feeds, *feeds], work)[len(feeds) :]:
        for kernel in run:
            spent[kernel.operator] += kernel.microseconds
    for container in ("If", "Loop", "Scan"):  # Their time includes that of the nodes inside.
        del spent[container]
    return {name: round(part / max(spent.total(), 1), 4) for name, part in spent.most_common()}
