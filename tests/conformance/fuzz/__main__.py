"""Compile seeded random graphs with verification off, and compare them with their originals."""

import argparse
import os
import sys
import textwrap
from pathlib import Path

from graphkiln.backend.build import rule_names
from tests.conformance import text_models
from tests.conformance.fuzz import campaign
from tests.conformance.fuzz.checking import check


def main():
    parser = argparse.ArgumentParser(prog="make fuzz ARGS=", description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="how many graphs")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many processes")
    parser.add_argument("--out", type=Path, default=Path(".fuzz"), help="the folder for failures")
    parser.add_argument("--replay", type=Path, nargs="+", help="check saved .onnxtxt files instead")
    given = parser.parse_args()
    if given.count < 1 or given.jobs < 1 or given.first < 0:
        parser.error("--count and --jobs must be 1 or more, and --first 0 or more")
    if given.replay:
        campaign.be_quiet()
        return sum(map(replay, given.replay)) > 0
    tally, seeds = campaign.Tally(), range(given.first, given.first + given.count)
    for part in campaign.run(seeds, given.out, given.jobs):
        tally.add(part)
        print(*part.failures, f"{tally.graphs['made']} of {given.count}", sep="\n", flush=True)
    summarise(tally)
    return bool(tally.failures)


def replay(path):
    """Whether it is still wrong."""
    for options in ({"threads": 1}, {"threads": 2}, {"threads": 1, "native": False}):
        for fault in check(*text_models.read(path), options).faults:
            print(f"{path}: with {options}, the {fault.subject} is wrong: {fault.reason}")
            return True
    print(f"{path}: right")
    return False


def summarise(tally):
    def show(title, items):
        print(textwrap.fill(f"{title}: {', '.join(items) or 'none'}", 100, subsequent_indent="  "))

    graphs, outputs = tally.graphs, tally.outputs
    show("Rules", (f"{name}={count}" for name, count in tally.rules.most_common()))
    show("Rules that never fired", sorted(set(rule_names()) - set(tally.rules)))
    show("Native kernels", (f"{name}={count}" for name, count in tally.kernels.most_common()))
    show("Graphs with control flow", (f"{name}={graphs[name]}" for name in ("If", "Loop", "Scan")))
    print(
        f"Graphs: {graphs['made']} made, {graphs['ran']} run by ONNX Runtime, "
        f"{graphs['compared']} compared on an output that has numbers\n"
        f"Outputs: {outputs['compared']} compared, of which {outputs['excused']} differed only "
        "where the original's own result is open\n"
        f"Failures: {len(tally.failures)}"
    )


if __name__ == "__main__":
    sys.exit(main())
