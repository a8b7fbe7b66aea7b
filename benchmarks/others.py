"""The default session, on one thread, for models outside the corpus."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.corpus import OTHERS
from benchmarks.measure import print_table
from benchmarks.sessions import compile_bundle, mean, race
from benchmarks.workspace import Workspace


def _rows(workspace: Workspace) -> Iterator[list[object]]:
    ratios = []
    for name in OTHERS:
        with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
            out = Path(scratch, "out")
            compile_bundle(workspace, name, out, "--threads", 1)
            raced = race(workspace, name, 1, {"graphkiln": out})
        ratios.append(raced["graphkiln"]["speed_up"])
        yield [name, f"{raced['baseline']['seconds'] * 1000:.3g}", f"{ratios[-1]:.2f}"]
    yield ["geometric mean", "", mean(ratios)]


def run(workspace: Workspace) -> None:
    """Print the table."""
    print_table("Other models", ("Model", "Baseline ms", "Speed-up"), _rows(workspace))
