"""Every branch is taken, or the verdict and the report say that it was not."""

import numpy as np
import pytest

import graphkiln
from graphkiln_cli.terminal import summary_rows
from tests.graphs import normal, write

HEAD = """g (float[B,S,4] x, int64 n, int64 mode = {0}) => (float[B,S,4] y)
    <int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 k = {64}, int64 far = {5000},
     float half = {0.5}, float big = {700}, float odd = {1234.567}, bool yes = {1}>"""
SIZES = "s = Shape (x) batch = Gather (s, zero) length = Gather (s, one)"


def choice(condition="c", then="t = RARE (x)", name="y", result="t"):
    return f"""{name} = If ({condition}) <
        then_branch = rare () => (float[B,S,4] {result}) {{ {then} }},
        else_branch = usual () => (float[B,S,4] {name}_e) {{ {name}_e = Tanh (x) }}>"""


def loop(body):
    return f"""y = Loop (n, yes, x) <body = b (int64 i, bool on, float[B,S,4] v)
        => (bool go, float[B,S,4] w) {{ go = Identity (on) {body} }}>"""


REACHABLE = {
    "a length": f"{SIZES} c = Greater (length, k) {choice()}",
    "an exact length": f"{SIZES} c = Equal (length, far) {choice()}",
    "a number of elements": f"count = Size (x) c = Greater (count, far) {choice()}",
    "two sizes": f"""{SIZES} a = Greater (length, k) b = Equal (batch, k) c = And (a, b)
        {choice()}""",
    "a size as a float": f"{SIZES} f = Cast <to = 1> (length) c = Greater (f, big) {choice()}",
    "a remainder": f"{SIZES} r = Mod (length, k) c = Equal (r, zero) {choice()}",
    "a scaled value": f"""q = Mul (x, x) m = ReduceMin <keepdims = 0> (q) r = Log (m)
        f = Cast <to = 1> (two) p = Mul (f, f) c = Greater (r, p) {choice()}""",
    "nested conditions": f"""{SIZES} c = Greater (length, k) d = Equal (n, far)
        {choice(then=choice("d", "u = RARE (x)", "t", "u"))}""",
    "an overridden default": f"c = Equal (mode, k) {choice()}",
    "a late iteration": loop(f"c = Equal (i, k) {choice(name='w')}"),
    "a loop's body": loop("w = RARE (v)"),
}


def pair(tmp_path, text):
    return (write(tmp_path / f"{k}.onnx", text.replace("RARE", k)) for k in ("Neg", "Abs"))


@pytest.mark.parametrize("name", REACHABLE)
def test_a_rare_branch_is_taken(tmp_path, name):
    a, b = pair(tmp_path, f"{HEAD} {{ {REACHABLE[name]} }}")
    same = graphkiln.verify(a, a)
    assert (same.verdict, same.unreached) == ("verified", [])
    assert graphkiln.verify(a, b).verdict == "different"


def test_a_branch_in_a_function_is_taken(tmp_path):
    text = f"""<ir_version: 10, opset_import: ["" : 18, "f" : 1]>
        {HEAD} {{ y = f.Long (x, k, zero, one) }}
        <domain: "f", opset_import: ["" : 18]>
        Long (x, k, zero, one) => (y) {{ {REACHABLE["a length"]} }}"""
    assert graphkiln.verify(*pair(tmp_path, text)).verdict == "different"


def test_a_branch_that_only_the_other_model_has_is_taken(tmp_path):
    plain = write(tmp_path / "plain.onnx", HEAD + "{ y = Tanh (x) }")
    branching, _ = pair(tmp_path, f"{HEAD} {{ {REACHABLE['a length']} }}")
    assert graphkiln.verify(plain, branching).verdict == "different"


def test_a_branch_that_no_test_takes_leaves_the_model_unverified(tmp_path):
    condition = "q = Exp (x) m = ReduceSum <keepdims = 0> (q) c = Equal (m, odd)"
    a, b = pair(tmp_path, f"{HEAD} {{ {condition} {choice()} }}")
    assert graphkiln.verify(a, b).verdict == "unverified"
    report = graphkiln.compile(a, tmp_path / "out", measure=False, native=False)
    assert report.summary.verdict == "unverified"
    assert "then_branch of the If node that makes 'y': it depends on 'x'" in report.summary.reason
    assert [each.nodes for each in report.verification["session"].unreached] == [["t"]]


@pytest.mark.parametrize(
    ("condition", "then", "reason"),
    [
        ("w = Gather (s, two) c = Equal (w, k)", "t = RARE (x)", "never holds"),
        ("w = Gather (s, two) f = Cast <to = 1> (w) c = Less (f, half)", "t = RARE (x)", "never"),
        ("c = Less (length, zero)", "t = RARE (x)", "never holds"),
        ("c = Greater (length, k)", "t = Gather <axis = 2> (x, at)", "the original fails"),
    ],
)
def test_a_branch_that_cannot_run_is_reported_and_spoils_nothing(tmp_path, condition, then, reason):
    at = "e = Unsqueeze (length, list) at = Neg (e)"
    head = HEAD.replace("<int64 zero", "<int64[1] list = {0}, int64 zero")
    a, _ = pair(tmp_path, f"{head} {{ {SIZES} {at} {condition} {choice(then=then)} }}")
    result = graphkiln.verify(a, a)
    assert result.verdict == "verified"
    assert [reason in each.reason for each in result.unreached] == [True]


def test_a_branch_for_huge_inputs_asks_for_a_sample(tmp_path):
    condition = "a = Mul (far, far) c = Greater (length, a)"
    a, _ = pair(tmp_path, f"{HEAD} {{ {SIZES} {condition} {choice()} }}")
    result = graphkiln.verify(a, a)
    assert (result.verdict, "sample" in result.reason) == ("unverified", True)


def test_the_terminal_names_what_no_test_reached(tmp_path):
    a, _ = pair(tmp_path, f"{HEAD} {{ {SIZES} c = Less (length, zero) {choice()} }}")
    rows = dict(summary_rows(graphkiln.compile(a, tmp_path / "out.onnx")))
    assert rows["untested"].startswith("1 node: the then_branch of the If node that makes 'y'")


def test_test_shapes_keep_no_branch_from_being_taken(tmp_path):
    a, _ = pair(tmp_path, f"{HEAD} {{ {REACHABLE['a length']} }}")
    report = graphkiln.compile(a, tmp_path / "out.onnx", test_shapes={"x": [1, 3, 4]})
    assert (report.summary.verdict, report.verification["graph"].unreached) == ("verified", [])


def test_samples_keep_no_input_from_being_generated_for_a_branch(tmp_path):
    """Each mode takes one length alone, and the second has a branch that only reshapes."""
    text = """g (float[S] x, int64 mode) => (float[?,?] y) <int64 one = {1}, int64 far = {7777},
        int64[2] short = {8, 8}, int64[2] long = {16, 16}> {
        c = Equal (mode, one)
        y = If (c) <then_branch = a () => (float[?,?] p) { r = Reshape (x, short) p = Tanh (r) },
            else_branch = b () => (float[?,?] q) {
                s = Reshape (x, long) n = Size (x) d = Equal (n, far)
                q = If (d) <then_branch = e () => (float[?,?] u) { u = Identity (s) },
                    else_branch = f () => (float[?,?] v) { v = Sin (s) }> }> }"""
    model = write(tmp_path / "m.onnx", text)
    samples = [{"x": normal(64), "mode": np.array(1)}, {"x": normal(256), "mode": np.array(0)}]
    assert graphkiln.verify(model, model).verdict == "verified"
    assert graphkiln.verify(model, model, samples=samples).verdict == "verified"
