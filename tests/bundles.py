"""Compile a text graph, and check every way to run the bundle."""

import onnx

import graphkiln
from tests.conformance.judge import assert_same_values
from tests.graphs import parse, run

MODES = (None, "segments", "operators")


def assert_runs_like(model, bundle, feeds):
    for mode in MODES:
        session = graphkiln.load_session(bundle, mode=mode, fallback=False, threads=1)
        for feed in feeds:
            assert_same_values(run(model, feed), session.run(None, feed), f"mode {mode}")


def bundled(folder, model, feeds=(), **options):
    """The report of a verified bundle in `folder / "out"`, which gives the model's outputs."""
    model = parse(model) if isinstance(model, str) else model
    onnx.save(model, folder / "in.onnx")
    options = {"require_verified": True, "samples": feeds, **options}
    report = graphkiln.compile(folder / "in.onnx", folder / "out", **options)
    assert_runs_like(model, folder / "out", feeds)
    return report
