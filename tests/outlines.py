"""Outline small text graphs, and check the laws that hold for every result."""

import tempfile
from pathlib import Path

import onnx

import graphkiln
from graphkiln.patterns import op, optional, pattern, wildcard
from tests.conformance.judge import assert_same_values, interface, passes_checker
from tests.graphs import run

_first = op(["Add", "Conv", "MatMul", "Mul", "Reshape", "Transpose"], wildcard())
ARITHMETIC = pattern("arithmetic", optional(op(["Add", "Div", "Mul", "Relu"], _first)))
"""A pattern that matches in most graphs."""


def fused(model, feeds, **options):
    """The fused model and the report. It is valid, gives the same values, and can be undone."""
    with tempfile.TemporaryDirectory() as folder:
        source, out, back = (Path(folder, f"{name}.onnx") for name in ("in", "out", "back"))
        source.write_bytes(model.SerializeToString())
        report = graphkiln.fuse(source, out, **options)
        graphkiln.defuse(out, back)
        assert graphkiln.structural_equal(back, source).difference is None
        assert interface(onnx.load(back)) == interface(model)
        result = onnx.load(out)
    if passes_checker(model, full=False):
        onnx.checker.check_model(result, full_check=passes_checker(model, full=True))
    for feed in feeds:
        assert_same_values(run(model, feed), run(result, feed))
    return result, report


def calls(model):
    """For each node of the main graph: its function's operators, or else its own in brackets."""
    bodies = {function.name: function.node for function in model.functions}
    return [
        " ".join(each.op_type for each in bodies[node.op_type])
        if node.domain == "ai.graphkiln"
        else f"[{node.op_type}]"
        for node in model.graph.node
    ]


def composites(model):
    """The tags of each call of a composite in the main graph, and the call."""
    tags = {f.name: {e.key: e.value for e in f.metadata_props} for f in model.functions}
    found = [(tags.get(node.op_type, {}), node) for node in model.graph.node]
    return [(t["Composite"], t["PartitionedFromPattern"], n) for t, n in found if "Composite" in t]
