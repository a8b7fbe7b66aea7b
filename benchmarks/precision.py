"""Sessions with `--tune --precision int8 --max-error 0.05`, on one thread."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import print_table
from benchmarks.sessions import compile_bundle, mean, race
from benchmarks.workspace import Workspace

_FLAGS = ("--threads", 1, "--tune", "--precision", "int8", "--max-error", 0.05)
_TRANSFORMERS = ("minilm", "vit", "distilbert", "distilgpt2", "whisper-encoder")
_HEADER = ("Model", "Speed-up", "Verdict", "Held-out error", "Layers in int8", "Compile seconds")


def _rows(workspace: Workspace) -> Iterator[list[object]]:
    ratios = {}
    for name in workspace.names:
        with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
            out = Path(scratch, "out")
            cost = compile_bundle(workspace, name, out, *_FLAGS)
            report = json.loads((out / "report.json").read_text())
            ratios[name] = race(workspace, name, 1, {"int8": out})["int8"]["speed_up"]
        error, layers = report["precision"]["error"], len(report["precision"]["layers"])
        shown = "" if error is None else f"{error:.3f}"
        verdict = report["summary"]["verdict"]
        yield [name, f"{ratios[name]:.2f}", verdict, shown, layers, round(cost.seconds)]
    transformers = [ratios[name] for name in _TRANSFORMERS if name in ratios]
    yield ["geometric mean of the float transformers", mean(transformers), *[""] * 4]
    yield ["geometric mean", mean(list(ratios.values())), *[""] * 4]


def run(workspace: Workspace) -> None:
    """Print the table."""
    print_table("Lower precision", _HEADER, _rows(workspace))
