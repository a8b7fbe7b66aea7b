import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.ir.regions import read_expanded
from graphkiln.patterns import constant, one_of, op, optional, pattern, wildcard
from tests.conformance.judge import assert_same_values, compiled
from tests.graphs import normal, parse, run
from tests.outlines import calls, composites, fused
from tests.passes.cases import Case

IMAGE, ROW = "float[1,4,6,6] x", "float[2,4] x, float[2,4] z"
W = {"w": normal(4, 4, 1, 1), "w2": normal(4, 4, 1, 1, seed=1), "b": normal(4, 1, 1)}
CHAIN = "c = Conv(x, w) a = Add(c, b) r = Relu(a) d = Conv(r, w2) y = Add(d, b)"
x, z = wildcard(), wildcard()
biased = op.Conv(x, constant()) + constant()


def matched(inputs, nodes, *terms, **constants):
    named = [pattern(f"p{index}", term) for index, term in enumerate(terms)]
    model, report = fused(*Case(inputs, nodes, **W | constants).build(), patterns=named)
    return composites(model), report.patterns


def test_a_diamond_leaves_out_what_only_looks_like_a_part_of_it():
    a, b = wildcard(), wildcard()
    n = a + b
    nodes = "t = Add(z, z) u = Add(x, t) v = Add(x, u) y = Add(v, u)"
    ((_, operators, call),), _ = matched(ROW, nodes, n + (n + a))
    assert (operators, list(call.input), list(call.output)) == ("Add_Add_Add_", ["x", "t"], ["y"])


def test_what_one_pattern_has_taken_the_next_cannot():
    found, _ = matched(IMAGE, CHAIN, op.Relu(biased), biased)
    assert [each[:2] for each in found] == [("p0", "Conv_Add_Relu_"), ("p1", "Conv_Add_")]
    found, records = matched(IMAGE, CHAIN, biased, op.Relu(biased))
    assert [each[:2] for each in found] == [("p0", "Conv_Add_")] * 2
    assert "pattern 'p0' has already taken" in records[1].nearest_miss.reason


def test_the_tag_tells_whether_an_optional_operator_was_there():
    found, _ = matched(IMAGE, CHAIN, optional(op.Relu(biased)))
    assert [each[:2] for each in found] == [("p0", "Conv_Add_Relu_"), ("p0", "Conv_Add_")]


def test_identical_bodies_share_a_function_and_inputs_come_in_the_patterns_order():
    (first, second), _ = matched(IMAGE, CHAIN, constant() + op.Conv(x, constant()))
    assert first[2].op_type == second[2].op_type == "p0"
    assert [list(each[2].input) for each in (first, second)] == [["b", "x", "w"], ["b", "r", "w2"]]


@pytest.mark.parametrize(
    ("nodes", "term", "inputs"),
    [
        ("y = Mul(x, x)", x * z, "x x"),
        ("y = Mul(x, x)", x * x, "x"),
        ("n = Neg(x) y = Mul(tenth, n)", op.Neg(x) * 0.1, "x tenth"),
        ("y = Clip(x, tenth, tenth)", op.Clip(x), "x tenth tenth"),
        ("e = Exp(x) y = Add(e, e)", op.Exp(x) + op.Exp(z), "x x"),
        ("y = Sub(z, x)", op.Sub(optional(op.Neg(x)), one_of(op.Abs(z), z)), "z x"),
    ],
)
def test_a_composites_inputs_follow_from_its_pattern_alone(nodes, term, inputs):
    ((_, _, call),), _ = matched(ROW, nodes, term, **K)
    assert " ".join(call.input) == inputs


split = op.Split(x)
FITS = [
    (ROW, "y1, y2 = TopK(x, two)", op.TopK(x, k=2)),
    (ROW, "y = Pad(x, pads)", op.Pad(x, value=0)),
    (ROW, "y = ReduceSum(x, axes)", op.ReduceSum(x, axes=[0, -1])),
    (ROW, "y = Slice(x, two, end)", op.Slice(x, ends=[float(2**63 - 1)])),
    (ROW, "n = Neg(x) y = Add(z, n)", op.Neg(x) + z),
    (ROW, "n = Neg(x) y = Add(z, n)", op.Add(op.Neg(x))),
    (ROW, "n = Neg(x) y = Sum(z, n)", op.Sum(op.Neg(x), z)),
    (ROW, "n = Neg(x) y = Sub(z, n)", op.Sub(op.Neg(x), z, commutative=True)),
    (ROW, "y = Mul(x, x)", x * x),
    (ROW, "y = Mul(x, x)", x * z),
    (ROW, "y = Tanh(x)", op(["Relu", "Tanh"], x)),
    (ROW, "n = Abs(x) y = Exp(n)", op.Exp(one_of(op.Neg(x), op.Abs(x)))),
    (ROW, "y = Exp(x)", op.Exp(optional(op.Neg(x)))),
    (ROW, "y = Mul(tenth, x)", x * 0.1),
    (ROW, "k = Constant<value_float=2.0>() y = Mul(k, x)", x * constant(2)),
    (ROW, "y = Mul(x, ones)", x * constant(1, shape=[4])),
    (ROW, "y = Reshape(x, flat)", op.Reshape(x, constant([-1], dtype="int64"))),
    (ROW, "y = LeakyRelu<alpha=0.1>(x)", op.LeakyRelu(x, alpha=0.1)),
    (ROW, "y = LeakyRelu(x)", op.LeakyRelu(x, alpha=0.01)),
    (ROW, "y = Softmax<axis=1>(x)", op.Softmax(x, axis=-1)),
    (ROW, "y = ReduceMean(x, flat)", op.ReduceMean(x, axes=[1])),
    (ROW, "y = Transpose(x)", op.Transpose(x, perm=[1, 0])),
    (ROW, "y = Clip(x, tenth)", op.Clip(x, min=0.1)),
    (IMAGE, "y = Conv(x, w)", op.Conv(x, strides=[1, 1], pads=[0] * 4, kernel_shape=[1, 1])),
    (IMAGE, "y = Conv(x, w)", op.Conv(x, constant(), None)),
    (IMAGE, "y = Conv(x, w)", op.Conv(x, constant(), optional(constant()))),
    (IMAGE, "y = Conv(x, w, ones)", op.Conv(x, constant(), optional(constant()))),
    (ROW, "y = Neg(x)", op.Neg(wildcard(dtype=["float16", "float32"], shape=[None, 4]))),
    ("float[n,4] x", "y = Neg(x)", op.Neg(wildcard(shape=["n", 4])).where(shape=["n", None])),
    (ROW, "p, q = Split<num_outputs=2>(x) y = Sub(q, p)", split.output(1) - split),
    (ROW, "n = Neg(x) y1, y2 = Split<num_outputs=2>(n)", op.Split(op.Neg(x))),
]
K = {"tenth": 0.1, "ones": np.ones(4, "f"), "flat": [-1], "two": [2]}
K |= {"pads": [0, 1, 0, 1], "axes": [1, 0], "end": [2**63 - 1]}


@pytest.mark.parametrize(("inputs", "nodes", "term"), FITS, ids=[each[1] for each in FITS])
def test_a_match_takes_the_whole_graph(inputs, nodes, term):
    ((_, operators, _),), _ = matched(inputs, nodes, term, **K)
    assert operators.count("_") == nodes.count(" = ") - nodes.count("Constant")


THROUGH_IF = """n = Neg(x) y = If(c) <then_branch = t () => (float[2] p) { p = Exp(n) },
    else_branch = e () => (float[2] q) { q = Abs(x) }>"""
MISSES = [
    (ROW, "y = Sub(x, tenth)", x - 1e308, "not the scalar 1e+308"),
    (ROW, "y = Neg(x)", op.Relu(x), "no operator that it can end in"),
    (ROW, "n = Abs(x) y = Exp(n)", op.Exp(op.Neg(x)), "comes from Abs, not Neg"),
    (ROW, "y = Exp(x)", op.Exp(op.Neg(x)), "is an input, not the result of Neg"),
    (ROW, "n = Neg(x) y = Tanh(n)", op.Relu(op.Neg(x)), "stands where Relu should"),
    (ROW, "n = Neg(x) y = Sub(z, n)", op.Neg(x) - z, "input 'z'"),
    (ROW, "n = Neg(x) y = Add(z, n)", op.Add(op.Neg(x), z, commutative=False), "input 'z'"),
    (ROW, "y = Mul(x, z)", x * x, "which is already 'x'"),
    (
        ROW,
        "y = Sub(x, z)",
        x - constant(),
        "input 'z' of the Sub node that makes 'y' is no constant",
    ),
    (ROW + ", float[4] ones", "y = Sub(x, ones)", x - constant(), "an input's default"),
    (ROW, "y = Sub(x, tenth)", x - 0.2, "not the scalar 0.2"),
    (ROW, "y = Sub(x, ones)", x - constant(2), "value is [1. 1. 1. 1.], not 2"),
    (IMAGE, "y = Conv<strides=[2,2]>(x, w)", op.Conv(x, strides=[1, 1]), "is [2, 2], not [1, 1]"),
    (IMAGE, "y = Conv(x, w, ones)", op.Conv(x, z, None), "should be left out"),
    (IMAGE, "y = Conv(x, w)", op.Conv(x, z, constant()), "is left out"),
    (ROW, "y = Neg(x)", op.Neg(wildcard(dtype="int64")), "type is float, not int64"),
    (ROW, "y = Neg(x)", op.Neg(wildcard(shape=["n", "n"])), "shape is [2, 4], not [n, n]"),
    ("float[n,4] x", "y = Neg(x)", op.Neg(wildcard(shape=[1, 4])), "shape is [?, 4], not [1, 4]"),
    (ROW, "p, q = Split<num_outputs=2>(x) y = Sub(p, q)", split.output(1) - split, "is output 0"),
    (ROW, "j = Concat<axis=0>(x, z, x) y = Neg(j)", op.Neg(op.Concat(x, z)), "with 3 inputs"),
    (ROW, "y1 = Neg(x) y2 = Exp(y1)", op.Exp(op.Neg(x)), "'y1' is an output of the graph"),
    (ROW, "n = Neg(x) y1 = Exp(n) y2 = Abs(n)", op.Exp(op.Neg(x)), "'n' is read by the Abs"),
    (ROW, "n = Neg(x) a = Abs(n) y = Sub(n, a)", op.Neg(x) - z, "a cycle"),
    (ROW, "n = Neg(x) y = Sub(n, n)", op.Neg(x) - z, "a cycle"),
    ("float[2] x, bool c", THROUGH_IF, op.Exp(op.Neg(x)), "outside the subgraph"),
    ("float[2] x, bool c", THROUGH_IF + " y1 = Tanh(n)", op.Tanh(op.Neg(x)), "is read by the Exp"),
]


@pytest.mark.parametrize(("inputs", "nodes", "term", "reason"), MISSES, ids=[m[3] for m in MISSES])
def test_a_miss_has_its_reason(inputs, nodes, term, reason):
    found, (record,) = matched(inputs, nodes, term, **K)
    assert (found, record.matches) == ([], [])
    assert reason in record.nearest_miss.reason


def test_the_nearest_miss_is_the_one_that_got_furthest():
    nodes = """y1 = Relu(x) c = Conv(x, w) m = Mul(c, b) y2 = Relu(m)
        d = Conv(x, w) a = Add(d, x) y3 = Relu(a) y4 = Relu(y1)"""
    miss = matched(IMAGE, nodes, op.Relu(biased))[1][0].nearest_miss
    assert (miss.output, miss.operators) == ("y3", 3)


def test_an_optional_tail_is_dropped_where_it_would_hide_a_value_that_is_read():
    nodes = "c = Conv(x, w) y1 = Add(c, b) y2 = Relu(y1)"
    found, _ = matched(IMAGE, nodes, optional(op.Relu(biased)))
    assert [each[1] for each in found] == ["Conv_Add_"]


def test_matches_inside_branches_and_local_functions():
    after = '<domain: "local", opset_import: ["" : 18]> F (a) => (o) { e = Exp(a) o = Neg(e) }'
    nodes = """f = local.F(x)
        y = If(c) <then_branch = t () => (float[2] p) { e = Exp(f) p = Neg(e) },
        else_branch = e () => (float[2] q) { q = Abs(f) }>"""
    _, (record,) = matched("float[2] x, bool c", nodes, op.Neg(op.Exp(x)), after=after)
    assert sorted(match.output for match in record.matches) == ["o", "p"]


def test_an_operator_of_another_domain():
    text = """<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
        g (float[2,4] x) => (float[2,4] y) {
            q = com.microsoft.QuickGelu<alpha=1.5>(x) y = Neg(q) }"""
    terms = [op.Neg(op.QuickGelu(x, domain="com.microsoft", alpha=alpha)) for alpha in (1, 1.5)]
    named = [pattern(f"p{index}", term) for index, term in enumerate(terms)]
    model, _ = fused(parse(text), [{"x": normal(2, 4)}], patterns=named)
    assert [each[:2] for each in composites(model)] == [("p1", "QuickGelu_Neg_")]


def test_a_random_operator_is_not_taken():
    model = parse("g (float[2] x) => (float[2] y) { r = RandomNormalLike(x) y = Neg(r) }")
    _, report = fused(model, [], patterns=[pattern("p", op.Neg(op.RandomNormalLike(x)))])
    assert "draws random numbers" in report.patterns[0].nearest_miss.reason


def test_any_name_is_kept_in_the_tag_and_out_of_the_functions_name():
    name = "3 ../naïve\n<b>"
    model, _ = fused(*Case(ROW, "y = Neg(x)").build(), patterns=[pattern(name, op.Neg(x))])
    ((tag, _, call),) = composites(model)
    assert (tag, call.op_type) == (name, "_3_na_ve_b_")


def test_no_pattern_can_hang_a_compile():
    """Each Add can be matched in two ways, and the last leaf in none."""
    count = 30
    nodes = " ".join(f"t{i + 1} = Add(t{i}, t{i})" for i in range(count))
    ladder = [wildcard()]
    for _ in range(20):
        ladder.append(optional(op.Add(ladder[-1], wildcard())))
    with pytest.raises(graphkiln.GraphkilnError, match="pattern 'p0': matching it takes too many"):
        matched("float[2] t0", f"{nodes} y = Sub(t{count}, t0)", ladder[-1] - constant())


NORMED = "c = Conv(x, w) i = Identity(c) n = BatchNormalization(i, s, s, s, s) y = Relu(n)"


def test_a_compile_matches_after_no_ops_are_gone_and_before_fusions():
    model, feeds = Case(IMAGE, NORMED, s=np.full(4, 2, "f"), **W).build()
    found = pattern("p", op.BatchNormalization(op.Conv()))
    result, _ = compiled(model, patterns=[found])
    assert calls(result) == ["Conv BatchNormalization", "[Relu]"]
    assert_same_values(run(model, feeds[0]), run(result, feeds[0]))
    assert calls(compiled(result)[0]) == calls(result)
    assert calls(compiled(model, patterns=[found], fuse_groups=True)[0])[1:] == ["Relu"]


def test_the_session_is_as_fused_as_without_composites(tmp_path):
    model, _ = Case(IMAGE, NORMED, s=np.full(4, 2, "f"), **W).build()
    onnx.save(model, tmp_path / "m.onnx")
    sessions = []
    for options in {}, {"patterns": [pattern("p", op.Conv())], "fuse_groups": True}:
        report = graphkiln.compile(tmp_path / "m.onnx", tmp_path / "out", **options)
        assert (report.summary.verdict, report.blamed) == ("verified", [])
        session = read_expanded(tmp_path / "out/session/model.onnx")
        sessions.append([node.op_type for node in session.graph.node])
    assert sessions[0] == sessions[1]
    assert report.operators["after"] == {"Conv": 1, "BatchNormalization": 1, "Relu": 1}
    assert (len(report.patterns[0].matches), len(report.fusion.groups)) == (1, 1)
