"""Race sessions, and see where one's time goes."""

import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from graphkiln.runtime.manifest import SessionSpec
from graphkiln.runtime.session import open_spec
from graphkiln.targets.build import quiet_options

_MIN_ROUNDS = 9
_MIN_SECONDS = 1.0
# A turn must be long beside the clock's grain and the cost of switching between sessions.
_TURN_SECONDS = 0.01
_MIN_GAIN = 1.01


class Race(NamedTuple):
    """The seconds of a holder and a challenger, round by round."""

    holder: Sequence[float]
    challenger: Sequence[float]

    @property
    def is_upset(self) -> bool:
        """Whether the challenger is faster by more than the noise: in three rounds out of four."""
        ratios = [a / b for a, b in zip(self.holder, self.challenger, strict=True)]
        lower, median, _ = statistics.quantiles(ratios, n=4)
        return lower > 1 and median >= _MIN_GAIN


def race(holder: Callable[[], object], challenger: Callable[[], object]) -> Race:
    """Run both in turn, so that a change in the machine's speed hits them alike."""

    def turn(run: Callable[[], object], repeats: int) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            run()
        return (time.perf_counter() - started) / repeats

    runs = holder, challenger
    warm = [turn(run, 1) for _ in range(2) for run in runs]
    repeats = max(1, round(_TURN_SECONDS / min(warm)))
    times: tuple[list[float], list[float]] = [], []
    started = time.perf_counter()
    while len(times[0]) < _MIN_ROUNDS or time.perf_counter() - started < _MIN_SECONDS:
        for index in (0, 1) if len(times[0]) % 2 else (1, 0):
            times[index].append(turn(runs[index], repeats))
    return Race(*times)


def time_by_operator(
    bundle: Path, spec: SessionSpec, feeds: Sequence[Mapping[str, Any]], work: Path
) -> dict[str, float]:
    """Each operator's share of a warm run over `feeds`, the largest first."""
    options = quiet_options(spec)
    options.enable_profiling = True
    options.profile_file_prefix = str(work / "profile")
    session = open_spec(bundle, spec, options)
    for feed in (*feeds, *feeds):
        session.run(None, feed)
    events = json.loads(Path(session.end_profiling()).read_text(errors="replace"), strict=False)
    warm = [event["ts"] for event in events if event["name"] == "model_run"][len(feeds)]
    spent = Counter[str]()
    for event in events:
        if event["name"].endswith("_kernel_time") and event["ts"] >= warm:
            spent[event["args"]["op_name"]] += event["dur"]
    for container in ("If", "Loop", "Scan"):  # Their time includes that of the nodes inside.
        del spent[container]
    return {name: round(part / max(spent.total(), 1), 4) for name, part in spent.most_common()}
