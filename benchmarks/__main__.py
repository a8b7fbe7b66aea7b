"""`python -m benchmarks [BENCHMARK ...]` prints each benchmark's table as Markdown."""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

from benchmarks.compiling import copy_checkout
from benchmarks.corpus import MODELS
from benchmarks.workspace import ROOT, Workspace

BENCHMARKS = (
    "native",
    "held_out",
    "parallel",
    "sessions",
    "precision",
    "folders",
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
parser.add_argument(
    "--against",
    type=Path,
    metavar="CHECKOUT",
    help="native, sessions: also compile with this checkout of graphkiln, and race its session",
)
parser.add_argument(
    "--quick",
    action="store_true",
    help="leave out cpu:generic, the peers' graphs and quantisers, and --tune",
)
arguments = parser.parse_args()
if unknown := set(arguments.benchmarks) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {unknown.pop()!r}")
if arguments.against and not (arguments.against / "cli/graphkiln_cli").is_dir():
    parser.error(f"{str(arguments.against)!r} is not a checkout of graphkiln")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
arguments.work.mkdir(parents=True, exist_ok=True)
with tempfile.TemporaryDirectory() as scratch:
    against = arguments.against and Path(scratch)
    if against:
        copy_checkout(arguments.against, against)
    workspace = Workspace(arguments.work.resolve(), arguments.model or (), against, arguments.quick)
    for name in arguments.benchmarks or BENCHMARKS:
        importlib.import_module(f"benchmarks.{name}").run(workspace)
