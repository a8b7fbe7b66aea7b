"""Each pair differs only where weak inputs do not look."""

import numpy as np
import pytest

import graphkiln
from graphkiln.ir.load import load
from graphkiln.verification.reference import Reference
from tests.graphs import normal, write


def branch(condition, then="Neg", otherwise="Abs", name="y"):
    return f"""{name} = If ({condition}) <
        then_branch = t () => (float[4] {name}_t) {{ {name}_t = {then} (x) }},
        else_branch = e () => (float[4] {name}_e) {{ {name}_e = {otherwise} (x) }}>"""


def either_branch(head, prelude):
    right = f"{head} {{ {prelude} {branch('c')} }}"
    return [(right, right.replace(kind, "Exp")) for kind in ("Neg", "Abs")]


VECTOR = "g (float[4] x) => (float[4] y)"
WITH = "g (float[4] x, {}) => (float[4] y)"
PAIRS = {
    "negative values": (VECTOR + "{ y = Relu (x) }", VECTOR + "{ y = Abs (x) }"),
    "zeros": tuple(
        f"g (float[4] x) => (bool[4] y) <float z = {{0}}> {{ y = {kind} (x, z) }}"
        for kind in ("Greater", "GreaterOrEqual")
    ),
    "large values": tuple(
        f"g (float[64] x) => (float[64] y) <float k = {{{k}}}> {{ y = Min (x, k) }}" for k in (6, 7)
    ),
    "far larger values": (
        "g (float[16] x) => (float[16] y) { y = Relu (x) }",
        "g (float[16] x) => (float[16] y) <float a = {0}, float b = {50}> { y = Clip (x, a, b) }",
    ),
    "large integers": (
        "g (int64[8] x) => (int64[8] y) { y = Identity (x) }",
        "g (int64[8] x) => (int64[8] y) { h = Cast <to = 10> (x) y = Cast <to = 7> (h) }",
    ),
    "positive values only": tuple(
        f"{VECTOR} {{ l = Log (x) y = {kind} (l) }}" for kind in ("Softmax", "LogSoftmax")
    ),
    "negative integers": tuple(
        f"g (int64[8] x) => (int64[8] y) <int64 k = {{3}}> {{ y = Mod <fmod = {f}> (x, k) }}"
        for f in (0, 1)
    ),
    "a batch above one": tuple(
        f"g (float[N,3] x) => (float[N,3] y) {{ m = ReduceMax {axes} (x) y = Sub (x, m) }}"
        for axes in ("<axes = [1]>", "")
    ),
    "two different sizes": tuple(
        f"""g (float[1,H,W] x) => (int64 y) <int64 i = {{{axis}}}> {{
            s = Shape (x) y = Gather (s, i) }}"""
        for axis in (1, 2)
    ),
    "a size of one": tuple(
        f"g (float[1,N] x) => (float[?] y) <int64[1] a = {{0}}> {{ y = Squeeze ({operands}) }}"
        for operands in ("x, a", "x")
    ),
    "padding": tuple(
        f"""g (float[B,S] x, int64[B,S] attention_mask) => (float[B,S] y) {{
            m = Cast <to = 1> (attention_mask) y = {use} }}"""
        for use in ("Mul (x, m)", "Identity (x)")
    ),
    "an overridden default": (
        WITH.format("float gain = {1}") + "{ y = Mul (x, gain) }",
        WITH.format("float gain = {1}") + "{ y = Identity (x) }",
    ),
    "a known word": tuple(
        f"""<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 2]>
        g (string[4] x) => (int64[4] y) {{ y = ai.onnx.ml.LabelEncoder
            <keys_strings = ["xylophone"], values_int64s = [{code}]> (x) }}"""
        for code in (1, 2)
    ),
    "a sequence": tuple(
        f"g (seq(float[2]) x) => (float[2] y) <int64 i = {{{i}}}> {{ y = SequenceAt (x, i) }}"
        for i in (0, 1)
    ),
}
CONDITIONS = {
    "a flag": (WITH.format("bool c"), ""),
    "a rate": (WITH.format("int64 rate") + "<int64 k = {16000}>", "c = Equal (rate, k)"),
    "a sum": (VECTOR + "<float k = {0}>", "s = ReduceSum <keepdims = 0> (x) c = Less (s, k)"),
    "a far threshold": (
        VECTOR + "<float k = {50}>",
        "s = ReduceMax <keepdims = 0> (x) c = Greater (s, k)",
    ),
}
for name, condition in CONDITIONS.items():
    PAIRS[f"{name} that holds"], PAIRS[f"{name} that does not"] = either_branch(*condition)
TWO_FLAGS = WITH.format("bool c, bool d") + "{ n = Not (d) both = And (c, n) %s }"
PAIRS["two flags"] = TWO_FLAGS % branch("both"), TWO_FLAGS % branch("both", then="Exp")


@pytest.mark.parametrize("name", PAIRS)
def test_generated_inputs_reach(tmp_path, name):
    a, b = (write(tmp_path / f"{i}.onnx", text, opset=17) for i, text in enumerate(PAIRS[name]))
    assert graphkiln.verify(a, a).verdict == "verified"
    assert graphkiln.verify(a, b).verdict == "different"


def feeds_for(tmp_path, text, **weights):
    loaded = load(write(tmp_path / "m.onnx", text, **weights), tmp_path)
    return Reference(loaded, tmp_path, [], {}).feeds


def test_indices_cover_their_table_and_stay_inside_it(tmp_path):
    text = """g (int64[B,S] ids, int32[B,S] kinds) => (float[B,S,2] y) {
        same = Identity (ids) a = Gather (words, same) b = Gather (types, kinds) y = Add (a, b) }"""
    feeds = feeds_for(tmp_path, text, words=normal(5000, 2), types=normal(2, 2))
    ids = np.concatenate([feed["ids"].ravel() for feed in feeds])
    assert len(feeds) == 5
    assert 4000 < ids.max() < 5000
    for axis in (0, 1):
        assert len({feed["ids"].shape[axis] for feed in feeds}) >= 3


def test_inputs_are_the_same_every_time(tmp_path):
    text = "g (float[N,M] x) => (float[N,M] y) { y = Neg (x) }"
    first, second = ([f["x"].tolist() for f in feeds_for(tmp_path, text)] for _ in range(2))
    assert first == second


def test_sizes_are_searched_until_the_original_runs(tmp_path):
    text = """g (float[N,1,H,W] x) => (float[N,1,H,W] y) <float[4] up = {1, 1, 32, 32}> {
        p = MaxPool <kernel_shape = [32, 32], strides = [32, 32]> (x) r = Resize (p, "", up)
        y = Add (x, r) }"""
    shapes = {feed["x"].shape for feed in feeds_for(tmp_path, text)}
    assert len({shape[3] for shape in shapes}) > 1
    assert any(shape[2] != shape[3] for shape in shapes)


def test_a_size_that_a_weight_demands_is_found(tmp_path):
    text = "g (float[N,F] x) => (float[N,2] y) { y = MatMul (x, w) }"
    assert {feed["x"].shape[1] for feed in feeds_for(tmp_path, text, w=normal(37, 2))} == {37}


def test_an_input_that_sets_a_size_stays_small(tmp_path):
    text = """g (float[3] scale) => (float[?,?,?] y) {
        a = Abs (scale) n = Cast <to = 7> (a) y = ConstantOfShape (n) }"""
    assert max(np.abs(feed["scale"]).max() for feed in feeds_for(tmp_path, text)) < 20


def test_integer_divisors_are_never_zero(tmp_path):
    text = "g (int32[200] a, int32[200] b) => (int32[200] y) { y = Div (a, b) }"
    feeds = feeds_for(tmp_path, text)
    assert len(feeds) == 5
    assert all(feed["b"].all() for feed in feeds)


def test_with_no_input_that_runs_the_verdict_is_unverified(tmp_path):
    text = """g (float[N] x) => (float[1009,7] y) <int64[2] s = {1009, 7}> { y = Reshape (x, s) }"""
    summary = graphkiln.compile(write(tmp_path / "m.onnx", text), tmp_path / "out").summary
    assert summary.verdict == "unverified"
    assert "give a sample" in summary.reason


@pytest.mark.parametrize("element", ["int4", "uint4"])
def test_an_input_of_a_type_that_numpy_lacks_leaves_the_model_unverified(tmp_path, element):
    text = f"g ({element}[4] x) => (float[4] y) {{ y = Cast <to = 1> (x) }}"
    summary = graphkiln.compile(write(tmp_path / "m.onnx", text, opset=21), tmp_path / "o").summary
    assert summary.verdict == "unverified"
    assert "no generated input runs" in summary.reason
