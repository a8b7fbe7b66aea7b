"""The default session, on one thread, for models outside the corpus."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.compiling import compile_verified
from benchmarks.corpus import OTHERS
from benchmarks.measure import print_table
from benchmarks.race import BASELINE, Trial, race, shown, shown_mean
from benchmarks.workspace import Workspace


def _rows(workspace: Workspace) -> Iterator[list[object]]:
    results = []
    for name in OTHERS:
        with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
            out = Path(scratch, "out")
            compile_verified(workspace, name, out, "--threads", 1)
            trial = Trial(workspace.samples(name)[0])
            (raced,) = race(workspace.model(name), {"graphkiln": out}, 1, [trial])
        results.append(raced.get("graphkiln"))
        yield [name, f"{raced[BASELINE].seconds * 1000:.3g}", shown(results[-1])]
    yield ["geometric mean", "", shown_mean(results)]


def run(workspace: Workspace) -> None:
    """Print the table."""
    print_table("Other models", ("Model", "Baseline ms", "Speed-up"), _rows(workspace))
