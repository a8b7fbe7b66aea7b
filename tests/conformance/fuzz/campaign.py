"""Check the graphs of many seeds, in child processes, and add up what was covered."""

import multiprocessing
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field

import onnxruntime as ort

from tests.conformance import text_models
from tests.conformance.fuzz.checking import check, runnable
from tests.conformance.fuzz.graphs import GROUP, side_by_side
from tests.conformance.fuzz.shrinking import shrink
from tests.conformance.fuzz.steps import random_model

# A process never unloads a library of kernels, so each child checks only so many graphs.
_SEEDS_OF_A_CHILD = 50 * GROUP


@dataclass
class Tally:
    """What some seeds have shown."""

    failures: list[str] = field(default_factory=list)
    graphs: Counter = field(default_factory=Counter)
    """How many were made, ran in ONNX Runtime, were compared, and had each kind of control flow."""
    outputs: Counter = field(default_factory=Counter)
    rules: Counter = field(default_factory=Counter)
    kernels: Counter = field(default_factory=Counter)

    def add(self, other):
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


def settings(seed):
    """The options of each compile. Our kernels take most of what some lowering rules are for."""
    chosen = random.Random(f"options {seed // GROUP}")
    usual = {"threads": chosen.choice((1, 1, 1, 2))}
    return [usual, usual | {"native": False}][: chosen.choice((1, 1, 1, 2))]


def check_group(seeds, folder):
    """Compile their graphs as one model, which saves most of the C compiler's time."""
    graphs = {seed: graph for seed in seeds if (graph := random_model(seed))[1]}
    tally = Tally(graphs=Counter(made=len(seeds), ran=len(graphs)))
    if not graphs:
        return tally
    model, feeds = side_by_side(list(graphs.values()))
    feeds = runnable(model, feeds)
    telling, failed = set(), set()
    for options in settings(seeds[0]):
        outcome = check(model, feeds, options)
        tally.add(Tally(outputs=outcome.outputs, rules=outcome.rules, kernels=outcome.kernels))
        telling |= set(map(_seed_of, outcome.telling))
        for fault in outcome.faults:
            if (seed := fault.output and _seed_of(fault.output)) not in failed:
                failed.add(seed)
                tally.failures.append(_saved(model, feeds, options, fault, folder))
    tally.graphs["compared"] = len(telling)
    for seed in telling:
        operators = {node.op_type for node in graphs[seed][0].graph.node}
        tally.graphs.update(operators & {"If", "Loop", "Scan"})
    return tally


def _seed_of(name):
    return int(name[1:].partition("_")[0])


def _saved(model, feeds, options, fault, folder):
    model, feeds, fault = shrink(model, feeds, options, fault)
    seeds = sorted({_seed_of(each.name) for each in model.graph.output})
    path = folder / f"seed-{'-'.join(map(str, seeds))}.onnxtxt"
    place = f", output {fault.output}" if fault.output else ""
    text = f"With {options}, the {fault.subject} is wrong{place}: {fault.reason}"
    folder.mkdir(parents=True, exist_ok=True)
    text_models.write(path, text, model, feeds)
    return f"{path} ({len(model.graph.node)} nodes): {text}"


def _split(seeds, size):
    """Into ranges that end at multiples of `size`."""
    starts = range(seeds.start - seeds.start % size, seeds.stop, size)
    return [range(max(start, seeds.start), min(start + size, seeds.stop)) for start in starts]


def check_seeds(seeds, folder):
    """In this process. Each failure is saved in `folder`."""
    tally = Tally()
    for group in _split(seeds, GROUP):
        try:
            tally.add(check_group(group, folder))
        except Exception as error:
            error.add_note(f"while checking the seeds from {group[0]} to {group[-1]}")
            raise
    return tally


def be_quiet():
    ort.set_default_logger_severity(4)


def _check_in_child(seeds, folder):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "graphkiln.api"])
    try:
        with ProcessPoolExecutor(1, context, be_quiet) as child:
            return child.submit(check_seeds, seeds, folder).result()
    except BrokenProcessPool:
        if len(groups := _split(seeds, GROUP)) == 1:
            return Tally([f"the process has died on the seeds from {seeds[0]} to {seeds[-1]}"])
    tally = Tally()
    for group in groups:
        tally.add(_check_in_child(group, folder))
    return tally


def run(seeds, folder, jobs):
    """A tally for each part of `seeds`, in order."""
    size = min(_SEEDS_OF_A_CHILD, GROUP * -(-len(seeds) // (GROUP * jobs)))
    with ThreadPoolExecutor(jobs) as threads:
        yield from threads.map(lambda part: _check_in_child(part, folder), _split(seeds, size))
