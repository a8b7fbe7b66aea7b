"""Each scheme is built as it is, with no search to turn a faulty one down."""

from dataclasses import replace

import numpy as np
import pytest

from graphkiln.analysis.workload import Workload
from graphkiln.backend import lowering
from graphkiln.backend.build import Setup
from graphkiln.backend.recipe import Recipe
from graphkiln.ort.session import open_session
from graphkiln.rewrite.trace import Trace
from graphkiln.search.precision.rewriting.layers import MATMULS, calibrate, find_layers
from graphkiln.search.precision.rewriting.mixer import RewritingMixer
from graphkiln.search.precision.rewriting.precisions import INT8, PRECISIONS
from graphkiln.targets import resolve
from tests.graphs import normal, run, write
from tests.search.precision.rigging import dense, feeds, l2
from tests.sessions import built

WEIGHTS = {"w": dense(200, 24, seed=1), "wt": dense(24, 200, seed=2), "b": normal(24)}
WEIGHTS |= {"gain": normal(200, seed=3), "shift": normal(200, seed=4)}
WEIGHTS |= {"dead": WEIGHTS["w"] * (np.arange(24) % 2) * np.c_[np.arange(200) % 2].astype("f")}
WEIGHTS |= {"dead": WEIGHTS["dead"].astype("f"), "k": dense(24, 10, 3, seed=5)}
WEIGHTS |= {"faint": WEIGHTS["k"] * np.float32(1e-12)}
MATMUL_CASES = [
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
        for precision in PRECISIONS
        for kind, table in PRECISIONS[precision].schemes.items()
        for scheme in table
        for case in (MATMUL_CASES if kind == MATMULS else CONV_CASES)
    ],
)
def test_a_scheme_is_close_and_the_mixer_foretells_it(tmp_path, precision, scheme, shape, nodes):
    model, feed, layer, known = prepared(tmp_path, shape, nodes)
    recipe = PRECISIONS[precision].applied(Recipe(), {layer: scheme}, known, resolve("cpu"))
    artifact = built(model, recipe)
    assert artifact.trace.counts["precision", "lower_precision"] == 1
    session = open_session(artifact.folder, artifact.specs[0])
    (expected,), (actual,) = run(model, feed), session.run(None, feed)
    assert l2(actual, expected) < 0.03
    assert session.run(None, {"x": feed["x"][:0]})[0].shape == expected[:0].shape

    setup = Setup(replace(resolve("cpu"), largest_weight=63), tmp_path, Workload.of(feed))
    mixes = RewritingMixer(setup, model, Recipe(), PRECISIONS[precision], [feed])
    assert l2(mixes.run({}, feed)[0], expected) < 1e-6
    assert l2(mixes.run({layer: scheme}, feed)[0], actual) < 1e-3


def test_a_layer_norm_does_the_balancing(tmp_path):
    model, _, layer, known = prepared(tmp_path, *MATMUL_CASES[4])
    artifact = built(model, INT8.applied(Recipe(), {layer: "int8 by row"}, known, resolve("cpu")))
    assert artifact.trace.counts["precision", "balance_in_layer_norm"] == 1


@pytest.mark.parametrize("scheme", INT8.schemes[MATMULS])
def test_a_row_does_not_depend_on_its_batch(tmp_path, scheme):
    model, feed, layer, known = prepared(tmp_path, *MATMUL_CASES[1])
    artifact = built(model, INT8.applied(Recipe(), {layer: scheme}, known, resolve("cpu")))
    session, rows = open_session(artifact.folder, artifact.specs[0]), feed["x"]
    (together,) = session.run(None, {"x": np.concatenate([rows, 500 * np.abs(rows)])})
    for count in (1, 2, 3, 9):
        np.testing.assert_array_equal(session.run(None, {"x": rows[:count]})[0], together[:count])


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
