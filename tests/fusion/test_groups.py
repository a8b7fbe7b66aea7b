import random

import numpy as np
import pytest

from graphkiln.fusion.dominators import post_dominators
from tests.graphs import normal
from tests.outlines import calls, fused
from tests.passes.cases import Case

IMAGE = "float[1,4,6,6] x"
W = {"w": normal(4, 4, 3, 3) / 6, "w8": normal(4, 8, 3, 3) / 8, "b": normal(4, 1, 1)}
CONV = "Conv<pads=[1,1,1,1]>"
INCEPTION = f"""a = {CONV}(x, w) ra = Relu(a) c = {CONV}(x, w) rc = Relu(c)
    j = Concat<axis=1>(ra, rc)
    d = {CONV}(j, w8) rd = Relu(d) e = {CONV}(j, w8) re = Relu(e) y = Concat<axis=1>(rd, re)"""
RESIDUAL = f"a = {CONV}(x, w) r = Relu(a) c = {CONV}(r, w) s = Add(c, x) y = Relu(s)"
BRANCHES = """y = If(c) <then_branch = t () => (float[2] p) { e = Exp(n) p = Neg(e) },
    else_branch = e () => (float[2] q) { q = Abs(n) }>"""


def groups(inputs, nodes, limit=256, **constants):
    return fused(*Case(inputs, nodes, **W | constants).build(), max_group_size=limit)


@pytest.mark.parametrize(
    ("inputs", "nodes", "expected"),
    [
        ("float[10,1,20] x", "a = Add(x, k) e = Exp(a) y = Squeeze(e, one)", ["Add Exp Squeeze"]),
        (IMAGE, INCEPTION, ["Conv Relu", "Conv Relu", "Concat"] * 2),
        (IMAGE, RESIDUAL, ["Conv Relu", "Conv Add Relu"]),
        ("float[n,4,h,v] x", RESIDUAL, ["Conv Relu", "Conv Add Relu"]),
        (IMAGE, f"a = {CONV}(x, w) c = {CONV}(x, w) y = Add(a, c)", ["Conv", "Conv Add"]),
        (
            IMAGE,
            "c = Conv(x, w) t = Add(c, b) s = Sigmoid(t) m = Mul(t, s) y = Relu(m)",
            ["Conv Add Sigmoid Mul Relu"],
        ),
        (IMAGE, "n = Neg(x) c = Conv(n, w) y = Relu(c)", ["Neg", "Conv Relu"]),
        (IMAGE, f"n = Neg(x) c = {CONV}(x, w) y = Add(c, n)", ["Conv Neg Add"]),
        (
            IMAGE,
            f"t = Transpose<perm=[0,1,3,2]>(x) c = {CONV}(x, w) y = Add(c, t)",
            ["Transpose", "Conv Add"],
        ),
        (IMAGE, "c = Conv(x, w) t = Transpose(c) y = Relu(t)", ["Conv", "Transpose Relu"]),
        (
            IMAGE,
            "c = Conv(x, w) t = Transpose<perm=[0,1,3,2]>(c) y = Add(c, t)",
            ["Conv", "Transpose Add"],
        ),
        ("float[1,4,3,3] x", "c = Conv(x, w) y = Add(c, x)", ["Conv", "Add"]),
        (
            IMAGE,
            "t = Transpose(x) f = Flatten(t) y = Concat<axis=0>(f, f)",
            ["Transpose Flatten Concat"],
        ),
        (IMAGE, "p, q = Split<axis=1, num_outputs=2>(x) y = Mul(p, q)", ["Split Mul"]),
        (
            IMAGE,
            "e = Exp(x) s = ReduceSum(e) r = Sqrt(s) y = Neg(r)",
            ["Exp ReduceSum", "Sqrt Neg"],
        ),
        (IMAGE, "e = Exp(x) s = ReduceSum(e) y = Div(e, s)", ["Exp", "ReduceSum", "Div"]),
        (IMAGE, "s = ReduceSum(x, one) y = ReduceMax(s)", ["ReduceSum", "ReduceMax"]),
        (IMAGE, "c = Conv(x, w) r = Relu(c) y = ReduceSum(r)", ["Conv Relu", "ReduceSum"]),
        (IMAGE, "e = Exp(x) s = Softmax(e) y = Neg(s)", ["Exp", "[Softmax]", "Neg"]),
        (
            "float[4,4] x",
            "c = MatMul(x, x) e = Exp(x) t = Transpose(e) s = Add(c, t) y = Add(s, e)",
            ["Exp", "Transpose", "MatMul Add Add"],
        ),
        (IMAGE, 'p, "" = MaxPool<kernel_shape=[2,2]>(x) y = Relu(p)', ["MaxPool Relu"]),
        (IMAGE, "y1 = Conv(x, w) y2 = Relu(y1)", ["Conv", "Relu"]),
        (IMAGE, "e = Exp(x) y1 = Neg(e) y2 = Abs(e)", ["Exp", "Neg", "Abs"]),
        (IMAGE, "e = Exp(x) unread = Neg(e) y = Abs(e)", ["Exp", "Neg", "Abs"]),
        ("float[2] x, bool c", f"a = Abs(x) n = Neg(a) {BRANCHES}", ["Abs Neg", "[If]"]),
    ],
)
def test_the_exact_groups(inputs, nodes, expected):
    assert calls(groups(inputs, nodes, k=1.0, one=[1])[0]) == expected


def test_branches_have_groups_of_their_own():
    _, report = groups("float[2] n, bool c", BRANCHES)
    assert sorted(group.operators for group in report.fusion.groups) == [["Abs"], ["Exp", "Neg"]]


def test_the_size_limit_holds_for_chains_and_diamonds():
    chain = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(6)) + " y = Abs(t6)"
    assert calls(groups("float[2] t0", chain, limit=3)[0]) == ["Neg Neg Neg"] * 2 + ["Abs"]
    diamond = "c = Conv(x, w) s = Sigmoid(c) y = Mul(c, s)"
    assert calls(groups(IMAGE, diamond, limit=2)[0]) == ["Conv", "Sigmoid Mul"]


def test_equal_groups_share_a_function_whatever_their_weights():
    model, _ = groups(IMAGE, INCEPTION)
    assert [function.name for function in model.functions] == ["fused_Conv_Relu", "fused_Concat"]


def test_other_attributes_make_another_function():
    nodes = (
        "y1 = LeakyRelu<alpha=0.0>(x) y2 = LeakyRelu<alpha=-0.0>(x) y3 = LeakyRelu<alpha=0.0>(x)"
    )
    assert len(groups(IMAGE, nodes)[0].functions) == 2


@pytest.mark.parametrize(("shapes", "batch"), [({}, 1), ({"x": [5, 4, 6, 6]}, 5)])
def test_the_report_counts_the_hidden_bytes(shapes, batch):
    fusion = fused(*Case("float[n,4,6,6] x", RESIDUAL, **W).build(), test_shapes=shapes)[1].fusion
    size = batch * 4 * 6 * 6 * np.float32().nbytes
    assert [(g.kind, g.output, g.hidden_bytes) for g in fusion.groups] == [
        ("conv-like", "r", size),
        ("conv-like", "y", 2 * size),
    ]
    assert (fusion.hidden_tensors, fusion.hidden_bytes) == (3, 3 * size)
    assert (fusion.input_shapes, fusion.uncounted_tensors) == ({"x": [batch, 4, 6, 6]}, 0)


def test_a_size_that_depends_on_the_data_is_not_counted():
    fusion = groups("float[4] x", "i = NonZero(x) n = Neg(i) y = Abs(n)")[1].fusion
    assert (fusion.hidden_bytes, fusion.uncounted_tensors) == (0, 1)


@pytest.mark.parametrize("seed", range(30))
def test_post_dominators_agree_with_their_definition(seed):
    rng, count = random.Random(seed), 80
    reach = rng.choice([2, 4, 30])
    readers = [
        {min(node + rng.randint(1, reach), count) for _ in range(rng.choice([1, 1, 1, 2, 3]))}
        for node in range(count)
    ]
    on_every_path = {count: {count}}
    for node in reversed(range(count)):
        on_every_path[node] = {node} | set.intersection(*(on_every_path[r] for r in readers[node]))
    assert post_dominators(readers) == [min(on_every_path[n] - {n}) for n in range(count)]
