"""Each pair differs only where weak inputs do not look."""

import numpy as np
import pytest

import graphkiln
from graphkiln.analysis.shapes import Facts
from graphkiln.ir.load import load
from graphkiln.verification.inputs import Generator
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
ML = '<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 2]>'
WORDS = ", ".join(f'"word {number}"' for number in range(300))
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
    "the last of many words": tuple(
        f"""{ML} g (string[N] x) => (int64[N] y) {{ y = ai.onnx.ml.LabelEncoder
            <keys_strings = [{WORDS}], values_int64s = {[*range(299), code]}> (x) }}"""
        for code in (1, 2)
    ),
    "a tree's threshold": tuple(
        f"""{ML} g (float[N,2] x) => (float[N,1] y) <float k = {{4}}> {{ f = Div (x, k)
            y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1, nodes_treeids = [0, 0, 0],
            nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0], nodes_values = [7.5, 0.0, 0.0],
            nodes_modes = ["BRANCH_{mode}", "LEAF", "LEAF"], nodes_truenodeids = [1, 0, 0],
            nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0], target_nodeids = [1, 2],
            target_ids = [0, 0], target_weights = [10.0, 20.0]> (f) }}"""
        for mode in ("LEQ", "LT")
    ),
    "an exact threshold": tuple(
        f"g (float[4] x) => (bool[4] y) <float z = {{0.37}}> {{ y = {kind} (x, z) }}"
        for kind in ("Greater", "GreaterOrEqual")
    ),
    "huge integers": (
        "g (int64[8] x) => (int64[8] y) { y = Identity (x) }",
        "g (int64[8] x) => (int64[8] y) { h = Cast <to = 1> (x) y = Cast <to = 7> (h) }",
    ),
    "a NaN": (
        VECTOR + "<float z = {0}> { n = IsNaN (x) y = Where (n, z, x) }",
        VECTOR + "{ y = Identity (x) }",
    ),
    "an empty batch": tuple(
        f"""g (float[N,4] x) => (float[N,2,2] y) <int64[3] s = {{{sizes}}}> {{
            y = Reshape (x, s) }}"""
        for sizes in ("0, 2, 2", "0, -1, 2")
    ),
    "axes of one name that broadcast": (
        "g (float[N] x, float[N] z) => (float[N] y) { y = Add (x, z) }",
        """g (float[N] x, float[N] z) => (float[N] y) {
            a = Add (x, z) s = Shape (x) y = Reshape (a, s) }""",
    ),
    "an optional input that is left out": tuple(
        f"""g (float[4] x, optional(float[4]) o) => (float[4] y) {{
            c = OptionalHasElement (o) {branch("c", otherwise=kind)} }}"""
        for kind in ("Abs", "Exp")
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


def test_a_size_that_a_reshape_demands_is_solved(tmp_path):
    text = "g (float[N] x) => (float[1013,7] y) <int64[2] s = {1013, 7}> { y = Reshape (x, s) }"
    assert {feed["x"].shape for feed in feeds_for(tmp_path, text)} == {(7091,)}


def test_floats_that_are_sizes_are_whole_and_positive(tmp_path):
    text = """g (float[1,1,8,8] x, float[2] size) => (float[1,1,H,W] y) <int64[2] lead = {1, 1}> {
        whole = Cast <to = 7> (size) sizes = Concat <axis = 0> (lead, whole)
        y = Resize (x, "", "", sizes) }"""
    assert len({tuple(feed["size"]) for feed in feeds_for(tmp_path, text)}) >= 4


DECODER = """g (int64[batch,new] ids, int64[batch,new] position_ids, int64[batch,%s] attention_mask,
        float[batch,%s,8] past) => (float[batch,new,8] y, float[batch,?,8] present)
    <int64[1] axes = {1}, float one = {1}, float low = {-10000}> {
    words = Gather (table, ids) places = Gather (table, position_ids) x = Add (words, places)
    present = Concat <axis = 1> (past, x) keys = Transpose <perm = [0, 2, 1]> (present)
    scores = MatMul (x, keys) wide = Unsqueeze (attention_mask, axes) kept = Cast <to = 1> (wide)
    hidden = Sub (one, kept) bias = Mul (hidden, low) masked = Add (scores, bias)
    weights = Softmax (masked) y = MatMul (weights, present) }"""


@pytest.mark.parametrize(
    "names",
    [('"old + new"', "old"), ('"old + 1"', "old"), ("total", "past_length"), ("?", "?")],
    ids=" ".join,
)
def test_a_mask_is_as_long_as_the_cache_and_the_new_tokens(tmp_path, names, monkeypatch):
    failures = []
    monkeypatch.setattr("graphkiln.verification.reference.plain_words", failures.append)
    loaded = load(write(tmp_path / "m.onnx", DECODER % names, table=normal(99, 8)), tmp_path)
    reference = Reference(loaded, tmp_path, [], {})
    sizes = [[f[n].shape[1] for n in ("past", "ids", "attention_mask")] for f in reference.feeds]
    assert all(past + new == mask for past, new, mask in sizes)
    assert sum(1 < new != past > 1 for past, new, _ in sizes) >= 3
    assert any(not feed["past"].shape[1] for feed in reference.all_feeds)
    assert len(failures) <= 1


def test_no_size_is_tried_that_would_take_gigabytes(tmp_path):
    text = """g (float[1,S,2] x) => (float[1,S,S] y) {
        t = Transpose <perm = [0, 2, 1]> (x) y = MatMul (x, t) }"""
    model = load(write(tmp_path / "m.onnx", text), tmp_path).model
    lengths = []
    Generator(Facts.inferred(model), {}, [], lambda f: lengths.append(f["x"].shape[1])).generate(1)
    assert 1000 < max(lengths) < 10_000
