"""What `--tune` adds to the default session, and what it costs."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.compiling import compile_verified
from benchmarks.measure import print_table
from benchmarks.race import Trial, race, shown
from benchmarks.workspace import Workspace

_BUILDS = {"default": (), "tuned": ("--tune",)}


def _rows(workspace: Workspace) -> Iterator[list[object]]:
    for name in workspace.names:
        trials = [Trial(workspace.samples(name)[0])]
        for threads in (1, 2):
            with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
                bundles = {label: Path(scratch, label) for label in _BUILDS}
                costs = [
                    compile_verified(workspace, name, bundles[label], "--threads", threads, *flags)
                    for label, flags in _BUILDS.items()
                ]
                (results,) = race(workspace.model(name), bundles, threads, trials)
            speeds = (shown(results.get(label)) for label in _BUILDS)
            yield [name, threads, *speeds, " / ".join(f"{cost.seconds:.0f}" for cost in costs)]


def run(workspace: Workspace) -> None:
    """Print the table."""
    header = "Model", "Threads", "Default", "With `--tune`", "Compile s"
    print_table("Tuning", header, _rows(workspace))
