"""Compile one model with verification off, and hold all that comes of it against the original."""

import contextlib
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

import graphkiln
from graphkiln.ort.session import OrtError, Session, open_plain, open_session
from graphkiln.runtime.manifest import PORTABLE, Manifest
from tests.conformance.fuzz.oracle import Oracle


class Fault(NamedTuple):
    """Something that is wrong. `feed` and `output` say where, if that is known."""

    subject: str
    reason: str
    feed: int | None = None
    output: str | None = None


@dataclass
class Outcome:
    """The faults of a compile, and what it has put to the test."""

    faults: list[Fault] = field(default_factory=list)
    rules: Counter = field(default_factory=Counter)
    kernels: Counter = field(default_factory=Counter)
    outputs: Counter = field(default_factory=Counter)
    """How many were compared, and how many of those needed the oracle's leeway."""
    telling: set[str] = field(default_factory=set)
    """The computed outputs that, on some feed, had a number and were held to their tolerance."""


def runnable(model, feeds):
    """The feeds that ONNX Runtime runs.

    It may refuse one beside other nodes that it ran without them, when it reuses the memory of a
    tensor for another whose axes have the same names.
    """
    session, kept = open_plain(model.SerializeToString(), threads=1), []
    for feed in feeds:
        with contextlib.suppress(OrtError):
            session.run_directly(None, feed)
            kept.append(feed)
    return kept


def check(model, feeds, options):
    """Raises `OrtError` if the original does not run."""
    original, outcome = open_plain(model.SerializeToString(), threads=1), Outcome()
    oracles = [Oracle(model, feed, original.run_directly(None, feed)) for feed in feeds]
    with tempfile.TemporaryDirectory() as folder:
        source, bundle = Path(folder, "model.onnx"), Path(folder, "bundle")
        source.write_bytes(model.SerializeToString())
        try:
            report = graphkiln.compile(source, bundle, verify=False, measure=False, **options)
        except graphkiln.GraphkilnError as error:
            outcome.faults.append(Fault("compile", str(error)))
            return outcome
        outcome.faults += (
            Fault("compile", f"{b.rule} is blamed: {b.reason}") for b in report.blamed
        )
        for stage in report.stages:
            outcome.rules.update({rule.name: rule.fired for rule in stage.rules if rule.fired})
        for kernel in report.native.kernels:
            outcome.kernels[kernel.name.partition("_")[0]] += kernel.nodes
        for subject, opened in _subjects(bundle).items():
            outcome.faults += (Fault(subject, *each) for each in _faults(opened, feeds, oracles))
    computed = {name for node in model.graph.node for name in node.output}
    for oracle in oracles:
        outcome.outputs.update(compared=len(oracle.wanted), excused=len(oracle.excused))
        for index, (value, want) in enumerate(zip(model.graph.output, oracle.wanted, strict=True)):
            if value.name in computed and index not in oracle.excused and np.isfinite(want).any():
                outcome.telling.add(value.name)
    return outcome


def _subjects(bundle):
    manifest = Manifest.read(bundle)
    return {
        "portable graph": lambda: open_plain(bundle / PORTABLE, threads=1),
        "session": lambda: Session(graphkiln.load_session(bundle, fallback=False)),
        "fallback": lambda: open_session(bundle, manifest.fallback),
    }


def _faults(opened, feeds, oracles):
    try:
        session = opened()
    except (OrtError, graphkiln.GraphkilnError) as error:
        yield (f"it does not open: {error}",)
        return
    for number, (feed, oracle) in enumerate(zip(feeds, oracles, strict=True)):
        try:
            results = session.run_directly(None, feed)
        except OrtError as error:
            if not oracle.may_fail():
                yield f"it fails: {error}", number
            continue
        for index, (value, have) in enumerate(zip(oracle.model.graph.output, results, strict=True)):
            if (reason := oracle.fault(index, have)) is not None:
                yield reason, number, value.name
