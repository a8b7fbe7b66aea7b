"""`python -m benchmarks [BENCHMARK ...]` prints each benchmark's table as Markdown."""

import argparse
import importlib
import os
from pathlib import Path

from benchmarks.corpus import MODELS
from benchmarks.workspace import ROOT, Workspace

BENCHMARKS = (
    "sessions",
    "precision",
    "others",
    "segments",
    "budget",
    "graphs",
    "traps",
    "scale",
    "load",
    "faults",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("benchmarks", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; default: all")
parser.add_argument("--model", action="append", choices=MODELS, help="only this corpus model")
parser.add_argument("--work", type=Path, default=ROOT / "benchmarks/.work", help="for all files")
arguments = parser.parse_args()
if unknown := set(arguments.benchmarks) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {unknown.pop()!r}")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
arguments.work.mkdir(parents=True, exist_ok=True)
workspace = Workspace(arguments.work.resolve(), arguments.model or list(MODELS))
for name in arguments.benchmarks or BENCHMARKS:
    importlib.import_module(f"benchmarks.{name}").run(workspace)
