"""Sessions with `--tune --precision int8 --max-error 0.05`, on one thread."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.compiling import compile_verified
from benchmarks.corpus import TRANSFORMERS
from benchmarks.measure import print_table
from benchmarks.race import Trial, race, shown, shown_mean
from benchmarks.workspace import Workspace

_MAX_ERROR = 0.05
_FLAGS = ("--threads", 1, "--tune", "--precision", "int8", "--max-error", _MAX_ERROR)
_HEADER = ("Model", "Speed-up", "Verdict", "Held-out error", "Layers in int8", "Compile seconds")


def _rows(workspace: Workspace) -> Iterator[list[object]]:
    results = {}
    for name in workspace.names:
        with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
            out = Path(scratch, "out")
            cost = compile_verified(workspace, name, out, *_FLAGS)
            report = json.loads((out / "report.json").read_text())
            trial = Trial(workspace.samples(name)[0])
            result = race(workspace.model(name), {"int8": out}, 1, [trial])[0].get("int8")
        verdict, precision = report["summary"]["verdict"], report["precision"]
        # An approximate session promises its budget, and not the verifier's tolerance.
        if result and verdict == "approximate" and result.error <= _MAX_ERROR:
            result = result._replace(mismatch=None)
        results[name] = result
        error = "" if precision["error"] is None else f"{precision['error']:.3f}"
        yield [name, shown(result), verdict, error, len(precision["layers"]), round(cost.seconds)]
    if transformers := [results[name] for name in TRANSFORMERS if name in results]:
        yield ["geometric mean of the float transformers", shown_mean(transformers), *[""] * 4]
    yield ["geometric mean", shown_mean(list(results.values())), *[""] * 4]


def run(workspace: Workspace) -> None:
    """Print the table."""
    print_table("Lower precision", _HEADER, _rows(workspace))
