"""In each case the question is whether the layer `v` decides the size of the output."""

import numpy as np
import onnx_ir as ir
import pytest

from graphkiln.analysis.output_sizes import deciding_output_sizes
from tests.graphs import normal, parse

HEADER = '<ir_version: 10, opset_import: ["" : 18, "local" : 1]>'
FUNCTION = '<domain: "local", opset_import: ["" : 18]> find (a) => (b) { b = NonZero(a) }'
CONSTANTS = {"w": normal(8, 8), "zero": np.array(0), "one": np.array(1), "k": np.array([3])}
COUNT = "s = ReduceSum<keepdims=0>(v) up = Ceil(s) n = Cast<to=7>(up) "
TEST = "s = ReduceSum<keepdims=0>(v) c = Cast<to=9>(s) "
PICK = "<then_branch = t () => (p) { p = Neg(one) }, else_branch = e () => (q) { q = Abs(one) }>"
BODY = """<body = b (int64 i, bool on, float[8,8] h) => (on2, h2, row) {{
    h2 = Neg(h) row = Abs(h) total = ReduceSum<keepdims=0>({}) on2 = Cast<to=9>(total) }}>"""

DECIDES = [
    COUNT + "y = Range(zero, n, one)",
    COUNT + "r = Range(zero, n, one) shape = Shape(r) y = ConstantOfShape(shape)",
    "y = NonZero(v)",
    "y = local.find(v)",
    "y = NonMaxSuppression(x, v)",
    TEST + "y = Compress(x, c)",
    TEST + f"n = If(c) {PICK} y = Range(zero, n, one)",
    COUNT + 'last, y = Loop(n, "", x) ' + BODY.format("x"),
    'last, y = Loop(one, "", v) ' + BODY.format("h"),
]
DOES_NOT = [
    "y = ArgMax(v)",
    "y, at = TopK(v, k)",
    "shape = Shape(v) y = Reshape(x, shape)",
    "f = CastLike(one, v) y = Range(f, f, f)",
    "at = NonZero(x) y = GatherND(v, at)",
    "at = NonZero(v) rows = GatherND(x, at) y = ScatterND(x, at, rows)",
    "unused = NonZero(v) y = Neg(v)",
    'last, y = Loop(one, "", v) ' + BODY.format("x"),
]


@pytest.mark.parametrize("nodes", DECIDES + DOES_NOT)
def test_which_layers_decide_a_size(nodes):
    text = f"{HEADER} g (float[8,8] x) => (y) {{ v = MatMul(x, w) {nodes} }} {FUNCTION}"
    found = deciding_output_sizes(ir.from_proto(parse(text, **CONSTANTS)))
    assert ("v" in found) == (nodes in DECIDES)
