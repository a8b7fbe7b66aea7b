"""Kernels in the bodies of If, Loop and Scan."""

import numpy as np
import onnx
import pytest

from graphkiln.ir import protos
from tests.backend.native.libraries import Batch, graph
from tests.conformance.judge import assert_same_values
from tests.graphs import normal, run

W = {"w": normal(64, 64) / 8}
X = "float[n,64] x"
Y = "float[?,?] y"


def branches(then, otherwise, outputs="y"):
    then, otherwise = (f"g () => (float[?,?] r) {{ {each} }}" for each in (then, otherwise))
    return f"{outputs} = If(c) <then_branch = {then}, else_branch = {otherwise}>"


def loop(inputs, step, stacked="float[?,?]"):
    body = f"g (int64 i, bool go, float[?,?] s) => (bool on, float[?,?] t, {stacked} u)"
    return f"y, all = Loop({inputs}, x) <body = {body} {{ on = Identity(go) {step} }}>"


STEP = "m = MatMul(s, w) t = Tanh(m) u = Mul(m, x)"
MODELS = {
    "shared weights": graph(
        f"{X}, bool c",
        "e = Exp(x) " + branches("m = MatMul(e, w) r = Add(m, x)", "m = MatMul(x, w) r = Relu(m)"),
        Y,
        **W,
    ),
    "nested": graph(
        f"{X}, bool c",
        "e = MatMul(x, w) "
        + branches(branches("r = Neg(e)", "r = Abs(x)", "b") + " r = MatMul(b, w)", "r = Abs(e)"),
        Y,
        **W,
    ),
    "loop": graph(
        f"{X}, int64 k", loop('k, ""', STEP, "float[?,64]"), f"{Y}, float[?,?,?] all", **W
    ),
    "loop that may be empty": graph(
        f"{X}, int64 k", loop('k, ""', STEP), f"{Y}, float[?,?,?] all", **W
    ),
    "after a loop": graph(
        X, loop('three, ""', STEP) + " z = MatMul(all, w)", "float[?,?,?] z", three=np.int64(3), **W
    ),
    "scan": graph(
        X,
        "all = Scan <num_scan_inputs = 1, scan_output_axes = [1], body = g (float[64] row) => (r) "
        "{ e = Exp(row) r = Add(e, row) }> (x) y = MatMul(w, all)",
        Y,
        **W,
    ),
    "rounded outside": graph(
        f"{X}, bool c", branches("r = Exp(x)", "r = Neg(x)", "b") + " y = Floor(b)", Y
    ),
    "ranked outside": graph(
        f"{X}, bool c",
        "m = MatMul(x, w) "
        + branches("r = Sigmoid(m)", "r = Neg(m)", "b")
        + " s = Mul(b, b) y = ArgMax(s)",
        "int64[?,?] y",
        **W,
    ),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    batch = Batch(tmp_path_factory.mktemp("bodies"))
    return {name: batch.add(model) for name, model in MODELS.items()}


@pytest.mark.parametrize(
    ("name", "forms"),
    [
        ("shared weights", "Linear Linear Loop"),
        ("nested", "Linear Linear Loop Loop Loop"),
        ("loop", "Linear Loop Loop"),
        ("after a loop", "Linear Linear Loop Loop"),
        ("scan", "Loop MatMul"),
    ],
)
def test_bodies_get_kernels_and_keep_their_values(made, name, forms):
    assert sorted(made[name].forms) == forms.split()
    session = made[name].session()
    for rows, turns in ((1, 0), (5, 3), (2, 1)):
        feed = {"x": normal(rows, 64), "c": np.array(turns > 0), "k": np.array(turns)}
        feed = {each.name: feed[each.name] for each in session.get_inputs()}
        assert_same_values(run(MODELS[name], feed), session.run(None, feed))


@pytest.mark.parametrize("name", ["shared weights", "nested", "loop"])
def test_weights_are_packed_once_and_stay_in_the_data_file(made, name):
    model = onnx.load(made[name].path, load_external_data=False)
    (weights,) = (each for each in protos.tensors(model) if len(each.dims) > 1)
    assert protos.is_external(weights)
    assert weights.dims == [4, 64, 16]


@pytest.mark.parametrize(
    ("name", "operator", "reason"),
    [
        ("rounded outside", "Exp", "its last digit counts"),
        ("ranked outside", "Sigmoid", "its last digit makes the ties"),
        ("loop that may be empty", "MatMul", "may run no iteration"),
    ],
)
def test_what_lies_outside_a_body_can_keep_a_kernel_out_of_it(made, name, operator, reason):
    assert reason in made[name].reasons[operator]
