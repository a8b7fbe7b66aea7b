"""`python -m benchmarks [BENCHMARK ...]` prints each benchmark's tables as Markdown.

Without a benchmark, a model, `--against` or `--quick`, it also writes them into the manual.
"""

import argparse
import importlib
import os
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import page
from benchmarks.compiling import copy_checkout
from benchmarks.corpus import MODELS
from benchmarks.measure import PRINTED
from benchmarks.workspace import ROOT, Workspace

# Those with the most moving parts come first, so that a fault shows early in a long run.
IN_THE_MANUAL = (
    "machine",
    "load",
    "budget",
    "scale",
    "folders",
    "faults",
    "native",
    "held_out",
    "parallel",
    "graphs",
    "traps",
    "segments",
    "precision",
)
BENCHMARKS = (*IN_THE_MANUAL, "others", "tuning")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "benchmarks", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; default: all but the last two"
)
parser.add_argument("--model", action="append", choices=MODELS, help="only this corpus model")
parser.add_argument("--work", type=Path, default=ROOT / "benchmarks/.work", help="for all files")
parser.add_argument(
    "--against",
    type=Path,
    metavar="CHECKOUT",
    help="native, held_out: also compile with this checkout of graphkiln, and race its session",
)
parser.add_argument(
    "--quick", action="store_true", help="leave out cpu:generic, and the peers but for OpenVINO"
)
arguments = parser.parse_args()
if unknown := set(arguments.benchmarks) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {unknown.pop()!r}")
if arguments.against and not (arguments.against / "cli/graphkiln_cli").is_dir():
    parser.error(f"{str(arguments.against)!r} is not a checkout of graphkiln")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
arguments.work.mkdir(parents=True, exist_ok=True)
failed = []
with tempfile.TemporaryDirectory() as scratch:
    against = arguments.against and Path(scratch)
    if against:
        copy_checkout(arguments.against, against)
    workspace = Workspace(arguments.work.resolve(), arguments.model or (), against, arguments.quick)
    for name in arguments.benchmarks or IN_THE_MANUAL:
        started = time.monotonic()
        try:
            importlib.import_module(f"benchmarks.{name}").run(workspace)
        except Exception:  # A run is long, and the benchmarks after this one are still of use.
            traceback.print_exc()
            failed.append(name)
        print(f"\n{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
if failed:
    sys.exit(f"these benchmarks failed: {', '.join(failed)}")
if not (arguments.benchmarks or arguments.model or arguments.against or arguments.quick):
    manual = ROOT / "docs/performance.md"
    manual.write_text(page.fill(manual.read_text(), PRINTED))
    shutil.copy(workspace.folder / "speed.svg", manual.parent)
