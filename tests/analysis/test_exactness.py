"""In each case the value `v` is asked about, and the nodes after it decide."""

import numpy as np
import onnx
import pytest

from graphkiln.analysis.exactness import Change, Exactness, mark_as_stage
from graphkiln.backend.recipe import Recipe
from graphkiln.ir import walk
from graphkiln.ir.load import load
from graphkiln.ort.session import open_session
from tests.conformance.judge import compiled
from tests.graphs import normal, parse, run
from tests.sessions import built

HEADER = '<ir_version: 10, opset_import: ["" : 18, "ai.onnx.ml" : 1, "local" : 1]>'
CONSTANTS = {
    "k": np.float32(1.1),
    "zero": np.float32(0),
    "one": np.array([1]),
    "turns": np.array(2),
    "learned": normal(8, 8),
    "bias": normal(8, seed=1),
    "ones": np.ones((8, 8), np.float32),
    "ninths": np.full((8, 8), 1 / 9, np.float32),
    "whole": np.arange(64, dtype=np.float32).reshape(8, 8),
    "diagonal": np.diag(normal(32)),
    "bytes": np.arange(64, dtype=np.int8).reshape(8, 8),
}
FUNCTIONS = """<domain: "local", opset_import: ["" : 18]> round (a) => (b) { b = Round(a) }
    <domain: "local", opset_import: ["" : 18]> negate (c) => (d) { d = Neg(c) }"""
SCALED, LOGITS = "v = Mul(x, k) ", "m = MatMul(x, learned) a = Add(m, bias) "
LOOP = """y = Loop(turns, "", v) <body = b (int64 i, bool on, float[8,8] s) => (on2, t) {{
    on2 = Identity(on) t = {}(s) }}>"""
BRANCHES = "<then_branch = t () => (p) { p = Neg(v) }, else_branch = e () => (q) { q = Abs(x) }>"


def analysed(nodes, folder, *, is_stage=False):
    text = f"{HEADER} g (float[8,8] x, bool c) => (y) {{ {nodes} }} {FUNCTIONS}"
    onnx.save(parse(text, **CONSTANTS), folder / "m.onnx")
    model = load(folder / "m.onnx", folder).model
    if is_stage:
        mark_as_stage(model)
    (value,) = (v for node in walk.nodes(model.graph) for v in node.outputs if v.name == "v")
    return lambda change: Exactness(model).shows(change, value)


@pytest.mark.parametrize(
    "nodes",
    [
        *(
            f"{SCALED} y = {step}(v)"
            for step in ("ArgMax", "Floor", "Hardmax", "NonZero", "Shrink", "Sin", "Unique")
        ),
        *(f"{SCALED} y = Cast<to={to}>(v)" for to in (7, 8, 9, 10, 16, 17)),
        SCALED + "y = ThresholdedRelu(v)",
        SCALED + "y, i = TopK(v, one)",
        SCALED + "y = OneHot(v, turns, bias)",
        SCALED + 'y = Resize(x, "", v)',
        SCALED + "y, i = MaxPool<kernel_shape=[1]>(v)",
        SCALED + "y = ai.onnx.ml.Binarizer(v)",
        SCALED + "y = local.unknown(v)",
        SCALED + "y = local.round(v)",
        SCALED + "n = local.negate(v) y = Floor(n)",
        SCALED + LOOP.format("Floor"),
        SCALED + f"b = If(c) {BRANCHES} y = Floor(b)",
        SCALED + "m = ReduceMean(v) y = Floor(m)",
        SCALED + "m = AveragePool<kernel_shape=[2]>(v) y = Equal(m, k)",
        *(f"v = MatMul(x, {w}) y = Floor(v)" for w in ("ones", "ninths", "whole", "diagonal", "x")),
        "e = Equal(x, k) h = Cast<to=1>(e) v = MatMul(h, learned) y = Floor(v)",
        LOGITS + SCALED + "j = Concat<axis=0>(a, v) y = Floor(j)",
        LOGITS + "b = Clip(a, zero, k) v = Mul(b, k) y = Floor(v)",
        LOGITS + SCALED + "h = Mul(a, x) b = Add(h, v) y = Floor(b)",
    ],
)
def test_rounding_shows(nodes, tmp_path):
    assert analysed(nodes, tmp_path)(Change.ROUNDING)


@pytest.mark.parametrize(
    "nodes",
    [
        SCALED + "y = Tanh(v)",
        SCALED + "s = Shape(v) y = Equal(s, one)",
        SCALED + "y = local.negate(v)",
        SCALED + LOOP.format("Neg"),
        SCALED + f"y = If(c) {BRANCHES}",
        SCALED + "m = MatMul(v, learned) y = ArgMax(m)",
        LOGITS + "v = Sigmoid(a) y, i = TopK(v, one)",
        LOGITS + "r = Relu(a) v = Mul(r, k) y, s, z = DynamicQuantizeLinear(v)",
        "t = Gather(learned, one) v = LayerNormalization(t, bias) y = ArgMax(v)",
        "i = Cast<to=2>(x) m = MatMulInteger(i, bytes) f = Cast<to=1>(m) v = Erf(f) y = Floor(v)",
    ],
)
def test_rounding_is_hidden(nodes, tmp_path):
    assert not analysed(nodes, tmp_path)(Change.ROUNDING)


@pytest.mark.parametrize(
    ("change", "nodes", "shows"),
    [
        (Change.EXACT_ZEROS, "v = MatMul(x, learned) r = Abs(v) y = Greater(r, zero)", True),
        (Change.EXACT_ZEROS, "v = MatMul(x, learned) s = Sigmoid(v) y = Round(s)", True),
        (Change.EXACT_ZEROS, "v = MatMul(x, ones) y = Div(x, v)", True),
        (Change.EXACT_ZEROS, "v = MatMul(x, ones) y = Sqrt(v)", True),
        (Change.EXACT_ZEROS, "v = MatMul(x, learned) a = Add(v, bias) y = ArgMax(a)", False),
        (Change.OVERFLOW, SCALED + "s = Softmax(v) y = IsNaN(s)", True),
        (Change.OVERFLOW, "v = MatMul(x, learned) y = IsInf(v)", True),
        (Change.OVERFLOW, SCALED + "y = Floor(v)", False),
        (Change.SIGN_OF_ZERO, SCALED + "f = Floor(v) y = Reciprocal(f)", True),
        (Change.SIGN_OF_ZERO, SCALED + "y = local.unknown(v)", True),
        (Change.SIGN_OF_ZERO, SCALED + "y = Less(v, k)", False),
    ],
)
def test_other_changes(change, nodes, shows, tmp_path):
    assert analysed(nodes, tmp_path)(change) == shows


def test_the_outputs_of_a_stage_count_as_steps(tmp_path):
    assert analysed(SCALED + "y = Neg(v)", tmp_path, is_stage=True)(Change.ROUNDING)


TREE = """u = Div(x, seven) f = Mul(u, k) y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1,
    nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [1.7285714149475098, 0.0, 0.0],
    nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0],
    target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [10.0, 20.0]> (f)"""


@pytest.mark.parametrize(
    "nodes",
    [
        TREE,
        "m = MatMul(x, row) d = Div(m, seven) y = Floor(d)",
        "d = Div(x, seven) m = Gemm(d, row) y = Ceil(m)",
        "a = Add(x, three) c = Clip(a, zero, six) d = Div(c, six) e = Mul(d, six) y = Floor(e)",
        "s = Mean(x, x, x) y = Sub(s, x) y2 = Equal(s, x)",
        "l = Log(x) t = Log(three) d = Div(l, t) y = Floor(d)",
    ],
)
def test_graph_and_native_session_land_on_the_same_side_of_each_step(nodes, tmp_path):
    numbers = {"zero": 0, "three": 3, "six": 6, "seven": 7, "k": 1.1, "row": [range(1, 9)]}
    constants = {name: np.array(value, np.float32) for name, value in numbers.items()}
    outputs = "float[a,b] y, bool[a,b] y2" if "y2" in nodes else "float[a,b] y"
    model = parse(f"{HEADER} g (float[n,1] x) => ({outputs}) {{ {nodes} }}", **constants)
    feed = {"x": np.arange(-3, 2200, dtype=np.float32)[:, None]}
    portable, _ = compiled(model)
    onnx.save(portable, tmp_path / "m.onnx")
    artifact = built(
        tmp_path / "m.onnx", Recipe(threads=1, native=True, groups=frozenset({"fused"}))
    )
    session = open_session(artifact.folder, artifact.specs[0])
    np.testing.assert_equal(run(portable, feed), run(model, feed))
    np.testing.assert_equal(session.run(None, feed), run(model, feed))
