"""Each scheme is built as it is, with no search to turn a faulty one down."""

import numpy as np
import onnx
import pytest

from graphkiln.backend import lowering
from graphkiln.backend.build import SessionBuilder
from graphkiln.backend.recipe import Recipe
from graphkiln.rewrite.trace import Trace
from graphkiln.runtime.opening import open_spec, session_options
from graphkiln.search.precision import schemes
from graphkiln.search.precision.layers import MATMULS, Layer, calibrate, find_layers
from graphkiln.search.precision.mix_model import MixModel
from graphkiln.search.precision.mixes import Trade, ladder
from graphkiln.targets import resolve
from tests.graphs import normal, run, write
from tests.precision.rigging import dense, feeds, l2

WEIGHTS = {"w": dense(200, 24, seed=1), "wt": dense(24, 200, seed=2), "b": normal(24)}
WEIGHTS |= {"gain": normal(200, seed=3), "shift": normal(200, seed=4)}
WEIGHTS |= {"dead": WEIGHTS["w"] * (np.arange(24) % 2) * np.c_[np.arange(200) % 2].astype("f")}
WEIGHTS |= {"dead": WEIGHTS["dead"].astype("f"), "k": dense(24, 10, 3, seed=5)}
WEIGHTS |= {"faint": WEIGHTS["k"] * np.float32(1e-12)}
PRODUCT_CASES = [
    ((2, 7, 200), "p = MatMul(x, w) y = Add(b, p)"),
    ((9, 200), "y = Gemm<transB=1>(x, wt, b)"),
    ((9, 200), "y = Gemm<alpha=2.0, beta=-3.0>(x, w, b)"),
    ((9, 200), "y = MatMul(x, dead)"),
    ((2, 7, 200), "n = LayerNormalization(x, gain, shift) y = MatMul(n, w)"),
    ((2, 7, 200), "p = MatMul(x, w) q = Add(p, b) y = Add(q, p)"),
]
CONV_CASES = [
    ((2, 20, 30), "y = Conv<group=2, strides=[2], pads=[1,0]>(x, k, b)"),
    ((2, 10, 30), "c = Conv(x, k, b) r = Relu(c) y = Add(r, c)"),
    ((2, 10, 30), "y = Conv(x, faint, b)"),
]


def prepared(folder, shape, nodes):
    sizes = ",".join(["n", *map(str, shape[1:])])
    outputs = ",".join("?" * len(shape))
    text = f"g (float[{sizes}] x) => (float[{outputs}] y) {{ {nodes} }}"
    model, (feed,) = write(folder / "m.onnx", text, **WEIGHTS), feeds(shape)
    loaded = lowering.open_graph(model, folder, Trace())
    (layer,) = find_layers(loaded.model)
    return model, feed, layer, calibrate(loaded, [layer], [feed], folder, 63)


@pytest.mark.parametrize(
    ("precision", "scheme", "shape", "nodes"),
    [
        (precision, scheme, *case)
        for precision, kinds in schemes.SCHEMES.items()
        for kind, table in kinds.items()
        for scheme in table
        for case in (PRODUCT_CASES if kind == MATMULS else CONV_CASES)
    ],
)
def test_a_scheme_is_close_and_the_switchboard_foretells_it(
    tmp_path, precision, scheme, shape, nodes
):
    model, feed, layer, known = prepared(tmp_path, shape, nodes)
    builder = SessionBuilder(resolve("cpu"), 1, tmp_path)
    recipe = Recipe(precision=schemes.rules(precision, {layer: scheme}, known))
    spec, trace = builder.build(model, tmp_path, recipe)
    assert trace.counts["precision", "lower_precision"] == 1
    session = open_spec(tmp_path, spec, session_options(spec))
    (expected,), (actual,) = run(model, feed), session.run(None, feed)
    assert l2(actual, expected) < 0.03
    assert session.run(None, {"x": feed["x"][:0]})[0].shape == expected[:0].shape

    ways = {layer: schemes.SCHEMES[precision][layer.kind]}
    loaded = lowering.open_graph(model, tmp_path, Trace())
    board = MixModel(loaded, ways, known, tmp_path, builder.unoptimised("board.onnx"))
    assert l2(board.run({}, feed)[0], expected) < 1e-6
    assert l2(board.run({layer: scheme}, feed)[0], actual) < 1e-3


def test_a_layer_norm_does_the_balancing(tmp_path):
    model, _, layer, known = prepared(tmp_path, *PRODUCT_CASES[4])
    recipe = Recipe(precision=schemes.rules("int8", {layer: "int8 balanced"}, known))
    spec, _ = SessionBuilder(resolve("cpu"), 1, tmp_path).build(model, tmp_path, recipe)
    assert "Mul" not in [node.op_type for node in onnx.load(tmp_path / spec.model).graph.node]


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Transpose(x) y = Gemm<transA=1>(t, w)",
        "p = Slice(x, first, last, axis) y = Gemm(x, w, p)",
        "t = Transpose(x) y = MatMul(x, t)",
        "y = MatMul(x, broken)",
    ],
)
def test_look_alikes_are_no_layers(tmp_path, nodes):
    constants = {
        "first": [0],
        "last": [24],
        "axis": [1],
        "broken": WEIGHTS["w"] * np.float32("inf"),
    }
    text = f"g (float[n,200] x) => (float[?,?] y) {{ {nodes} }}"
    model = write(tmp_path / "m.onnx", text, **WEIGHTS, **constants)
    assert find_layers(lowering.open_graph(model, tmp_path, Trace()).model) == []


def test_the_ladder_buys_time_at_the_lowest_price_first():
    a, b = (Layer(MATMULS, "x", (name,), ()) for name in "ab")
    trades = {
        a: [Trade("fast", 10, 100), Trade("exact", 8, 1), Trade("worse than both", 7, 50)],
        b: [Trade("fast", 10, 20)],
    }
    assert ladder(trades) == [{}, {a: "exact"}, {a: "exact", b: "fast"}, {a: "fast", b: "fast"}]
