"""Time whole processes, and print tables."""

import itertools
import json
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

# A process inherits its parent's peak memory, so a small one in between starts the command.
_RUNNER = """
import json, os, subprocess, sys, time
started = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(json.dumps([time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6, status == 0]))
"""


PRINTED: dict[str, str] = {}
"""The tables that this run has printed, by title."""


class Cost(NamedTuple):
    """What one process took."""

    seconds: float
    megabytes: float
    succeeded: bool


def cost_of(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Cost:
    """Run a command: its wall time and its peak resident memory."""
    runner = [sys.executable, "-S", "-c", _RUNNER, *map(str, command)]
    return Cost(*json.loads(subprocess.check_output(runner, env=environment)))


def mean(ratios: Sequence[float]) -> str:
    """The geometric mean, for a table."""
    return f"{statistics.geometric_mean(ratios):.2f}" if ratios else ""


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print(f"\n### {title}\n")
    PRINTED[title] = ""
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print(line := f"| {' | '.join(map(str, row))} |", flush=True)
        PRINTED[title] += f"{line}\n"


def spell(counts: Counter[str]) -> str:
    """As in "3 right, 1 wrong"."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
