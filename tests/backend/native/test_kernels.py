"""Each kind of kernel in ONNX Runtime, against the nodes that it stands for."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from tests.backend.native.cases import CASES, ints
from tests.backend.native.libraries import Batch, assert_same_bits, graph
from tests.conformance.judge import assert_same_values
from tests.graphs import normal, run

X = normal(3, 4)
STACKED = """a = Constant <value_ints=[0]> () p = Unsqueeze(x, a) q = Unsqueeze(z, a)
    t = Concat <axis=0> (p, q) y = Neg(t)"""
BAD = {
    "broadcast": ("float[n,m] z", "y = Add(x, z)", normal(2, 4), "do not fit"),
    "depth": ("float[n,m] z", "y = MatMul(x, z)", normal(5, 4), "do not fit"),
    "concat": ("float[n,m] z", STACKED, normal(3, 5), "do not fit"),
    "reshape": ("int64[2] z", "t = Reshape(x, z) y = Neg(t)", [2**62 + 3, 4], "do not fit"),
    "expand": ("int64[4] z", "t = Expand(x, z) y = Neg(t)", [2**32, 2**32, 1, 1], "do not fit"),
    "negative": ("int64[3] z", "t = Expand(x, z) y = Neg(t)", [-2, 1, 1], "do not fit"),
    "rows": ("int64[n] z", "t = Gather(x, z) y = Neg(t)", [0, 3], "out of bounds"),
    "columns": ("int64[n] z", "t = Gather <axis=1> (x, z) y = Neg(t)", [-5], "out of bounds"),
    "one element": ("int64[n,1,2] z", "t = GatherND(x, z) y = Add(t, x)", [[[2**40, 0]]], "bounds"),
    "division": ("int64[n] z", "y = Div(z, z)", [1, 0], "division by zero"),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    batch = Batch(tmp_path_factory.mktemp("kernels"))
    models = {name: case.model for name, case in CASES.items()}
    models |= {
        f"bad {n}": graph(f"float[a,b] x, {z}", body, "float[?,?] y" if n == "reshape" else "y")
        for n, (z, body, *_) in BAD.items()
    }
    return {name: batch.add(model) for name, model in models.items()}


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_gives_what_its_nodes_give(made, name):
    case, session = CASES[name], made[name].session()
    assert made[name].forms == case.forms, made[name].reasons
    for feed in case.feeds:
        (have,), where = session.run(None, feed), str([each.shape for each in feed.values()])
        (want,) = run(case.model, feed)
        (assert_same_bits if case.is_exact else assert_same_values)(want, have, where)


@pytest.mark.parametrize(("operator", "reduce"), [("Max", np.max), ("Min", np.min)])
@pytest.mark.parametrize("axes", [[-1], [0], [0, 2]])
def test_an_extreme_keeps_a_nan_wherever_it_lies(made, operator, reduce, axes):
    """As ONNX's reference does. Whether ONNX Runtime keeps one depends on its place in the row."""
    session = made[f"{operator} over {axes}"].session()
    for place in np.ndindex(3, 1, 37):
        x = np.zeros((3, 3, 37), np.float32)
        x[place] = np.nan
        assert_same_bits(
            reduce(np.cos(x), tuple(axes), keepdims=True), session.run(None, {"x": x})[0]
        )


@pytest.mark.parametrize("name", BAD)
def test_a_bad_shape_or_index_is_an_error(made, name):
    *_, given, error = BAD[name]
    assert made[f"bad {name}"].forms
    with pytest.raises(Exception, match=f"INVALID_ARGUMENT.*{error}"):
        made[f"bad {name}"].session().run(None, {"x": X, "z": np.asarray(given)})


@pytest.mark.parametrize(
    "name", ["linear 1100x130", "matmul", "attention with a guard", "Softmax", "transpose"]
)
def test_many_callers_and_threads_get_the_same_bits(made, name):
    feeds, alone, shared = CASES[name].feeds * 3, made[name].session(), made[name].session(3)
    with ThreadPoolExecutor(4) as pool:
        for feed, have in zip(feeds, pool.map(lambda f: shared.run(None, f), feeds), strict=True):
            assert_same_bits(alone.run(None, feed)[0], have[0])


def test_sessions_of_two_libraries_come_and_go(made, tmp_path):
    other = Batch(tmp_path).add(graph("float[n,m] x", "t = Neg(x) y = Add(t, t)"))
    kept = made["Softmax"].session()
    for _ in range(50):
        assert_same_bits(-2 * X, other.session().run(None, {"x": X})[0])
        assert_same_bits(
            kept.run(None, {"x": X})[0], made["Softmax"].session().run(None, {"x": X})[0]
        )


@pytest.mark.parametrize(
    ("inputs", "body", "operator", "reason"),
    [
        ("double[n] x", "y = Neg(x)", "Neg", "no kernel for double"),
        ("float[n,4] x", "y = Softmax <axis=0> (x)", "Softmax", "not the last"),
        ("float[n,4] x", "y = Transpose(x)", "Transpose", "only copies"),
        ("float[n,4] x, float[4] z", "y = MatMul(x, z)", "MatMul", "is a vector"),
        ("float[n,4] x, float[4,2] z", "y = MatMul(x, z)", "MatMul", "fewer than 4 columns"),
        ("float[n,4] x, float[1] z", "y = LayerNormalization(x, z)", "LayerNormalization", "a row"),
        ("float[n,4] x", "y = Hardmax(x)", "Hardmax", "no kernel"),
    ],
)
def test_a_look_alike_stays_with_its_reason(tmp_path, inputs, body, operator, reason):
    native = Batch(tmp_path).add(graph(inputs, body))
    assert not native.forms
    assert reason in native.reasons[operator]


def test_a_view_that_suits_one_matmul_is_not_forced_on_another(tmp_path):
    body = "a = MatMul(x, z) b = MatMul(x, w) s = Add(a, b) y = Reshape(s, to)"
    model = graph("float[2,3,4] x, float[2,4,4] z", body, w=normal(4, 4), **ints(to=[6, 4]))
    feed, native = {"x": normal(2, 3, 4), "z": normal(2, 4, 4)}, Batch(tmp_path).add(model)
    assert "Linear" in native.forms
    assert_same_values(run(model, feed), native.session().run(None, feed))


def test_another_domain_may_use_the_names_of_our_operators(tmp_path):
    body = "a = com.microsoft.MatMul(x) y = com.microsoft.Add(a)"
    assert not Batch(tmp_path).add(graph("float[n,4] x", body, "float[n,4] y")).forms


def test_names_from_the_model_never_reach_the_c(tmp_path):
    model, hostile = graph("float[n] x", "y = Neg(x)"), '*/ "\n#error hostile'
    model.graph.node[0].name = model.graph.node[0].input[0] = model.graph.input[0].name = hostile
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = hostile
    native = (batch := Batch(tmp_path)).add(model)
    assert native.forms == ["Loop"]
    assert "hostile" not in batch.code()
    assert_same_bits(-X[0], native.session().run(None, {hostile: X[0]})[0])


def test_a_long_chain_is_cut_into_kernels(tmp_path):
    body = " ".join(f"x{n + 1} = {('Tanh', 'Neg')[n % 2]}(x{n})" for n in range(1000))
    model = graph("float[n] x0", body, "x1000")
    native, feed = Batch(tmp_path).add(model), {"x0": X[0]}
    assert set(native.forms) == {"Loop"}
    assert len(onnx.load(native.path).graph.node) < 30
    assert_same_values(run(model, feed), native.session().run(None, feed))


def test_a_row_far_from_zero_keeps_its_variance(made):
    feed = {"x": normal(3, 513) + np.float32(1e4), "g": normal(513)}
    centred = (x := feed["x"].astype(np.float64)) - x.mean(-1, keepdims=True)
    want = centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * feed["g"] + feed["g"]
    (have,) = made["LayerNormalization(x, g, g) on 513"].session().run(None, feed)
    assert_same_values(want.astype(np.float32), have)


@pytest.mark.parametrize("keys", [3, 600])
def test_attention_averages_values_whose_sum_would_overflow(tmp_path, keys):
    inputs = "float[2,7,4] q, float[2,4,n] k, float[2,n,5] v"
    model = graph(inputs, "s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)")
    feed = {
        "q": normal(2, 7, 4) / 9,
        "k": normal(2, 4, keys),
        "v": np.full((2, keys, 5), 3e38, "f"),
    }
    native = Batch(tmp_path).add(model)
    assert native.forms == ["Attention"]
    np.testing.assert_allclose(native.session().run(None, feed)[0], 3e38, rtol=1e-5)


def test_an_empty_past_need_not_have_the_batch_of_the_rest(tmp_path):
    body = "k = Concat <axis=1> (past, new) t = Neg(k) y = Abs(t)"
    model = graph("float[a,m,4] past, float[b,n,4] new", body)
    feed, native = {"past": normal(1, 0, 4), "new": normal(3, 2, 4)}, Batch(tmp_path).add(model)
    assert native.forms == ["Loop"]
    assert_same_bits(np.abs(feed["new"]), native.session().run(None, feed)[0])
