"""Unusual nodes: they may get a kernel or not, but they compile, and the values are right."""

import numpy as np
import pytest

from graphkiln.backend.native.substitution import MAX_LOOP_KERNELS
from tests.backend.native.cases import feed_for, ints
from tests.backend.native.libraries import Batch, assert_same_bits, graph
from tests.backend.native.test_substitution import check_all
from tests.graphs import normal, run

X = "float[n,4] x"
W = {"w": normal(4, 4)}
EMPTY = np.zeros((0, 4), np.float32)
DIAMONDS = " ".join(
    f"t{n} = Transpose(x{n}) c{n} = Concat <axis=0> (x{n}, t{n}) s{n} = Slice(c{n}, a, b) "
    f"x{n + 1} = Neg(s{n})"
    for n in range(11)
)
MODELS = {
    "dead nodes": graph(X, "m = MatMul(x, w) d = Relu(m) e = Softmax(m) y = Neg(m)", **W),
    "an unread part": graph(X, "t = Neg(x) a, y = Split <axis=1, num_outputs=2> (t)"),
    "an input left out": graph(X, 'y = Clip(x, "", c)', c=np.float32(0.5)),
    "an output left out": graph(X, 'y, "" = LayerNormalization(x, g)', g=normal(4)),
    "one value on all sides": graph("float[4,4] x", "t = Neg(x) y = Gemm(t, t, t)"),
    "weights in the epilogue": graph("float[4,4] x", "t = MatMul(x, w) y = Add(t, w)", **W),
    "weights on the left": graph("float[4,n] x", "y = MatMul(w, x)", **W),
    "weights that are an output": graph(X, "y = MatMul(x, w)", "float[n,4] y, float[4,4] w", **W),
    "weights that can be fed": graph(f"{X}, float[4,4] w", "y = MatMul(x, w)", **W),
    "an empty constant": graph(X, "t = Concat <axis=0> (e, x) y = Neg(t)", e=EMPTY),
    "empty weights": graph("float[n,0] x", "y = MatMul(x, e)", e=EMPTY),
    "an empty operand": graph("float[1,4] x", "y = Add(x, e)", e=EMPTY),
    "a sum of nothing": graph("float[n,0] x", "t = Neg(x) y = ReduceSum(t, a)", **ints(a=[1])),
    "scalars": graph("float x", "t = Neg(x) y = ReduceMax(t)"),
    "old attributes": graph(
        X,
        "c = Clip <min=-0.5> (x) p = Pad <pads=[0,1,0,1], value=2.0> (c) "
        "s = Slice <starts=[1], ends=[5], axes=[1]> (p) y = Softmax <axis=0> (s)",
        opset=7,
    ),
    "many operands": graph(X, f"t = Neg(x) y = Sum({', '.join('t' * 40)})"),
    "many diamonds": graph("float[4,4] x0", DIAMONDS, "x11", **ints(a=[2], b=[6])),
    "weights that attend to themselves": graph(
        "float[4,4] x", "s = MatMul(x, x) p = Softmax(s) y = MatMul(p, p)"
    ),
    "attention on attention": graph(
        "float[4,4] x",
        "s = MatMul(x, x) p = Softmax(s) o = MatMul(p, x) q = Softmax(o) y = MatMul(q, x)",
    ),
    "a view off the main path": graph(
        "float[2,4] x",
        "a = MatMul(x, w) b = MatMul(x, w) s = Add(a, b) v = Reshape(s, to) y = Sub(v, a)",
        **W | ints(to=[2, 1, 4]),
    ),
    "an epilogue of integers": graph(X, "t = MatMul(x, w) u = Cast <to=7> (t) y = Neg(u)", **W),
    "ONNX Runtime's own": graph(
        X, "t = com.microsoft.Gelu(x) y = com.microsoft.FastGelu(t, b)", "float[n,4] y", b=normal(4)
    ),
}


def test_unusual_nodes(subtests, tmp_path):
    models = ((n, m, [feed_for(m, {"n": size}) for size in (1, 5)]) for n, m in MODELS.items())
    assert check_all(subtests, tmp_path, models) >= 17


def test_a_size_beyond_64_bits_does_not_reach_the_c(tmp_path):
    body = "t = Expand(x, to) f = Flatten <axis=0> (t) y = Neg(f)"
    model = graph("float[n] x", body, "float[1,?] y", **ints(to=[2**40, 2**40, 1]))
    native = Batch(tmp_path).add(model)
    assert "64 bits" in native.reasons["Neg"]


@pytest.mark.parametrize("step", ["Floor(d)", "Ceil(d)", "Cast <to=7> (d)", "Less(d, thirteen)"])
def test_a_logarithm_lands_on_the_same_side_of_a_step(tmp_path, step):
    numbers = {"ln2": np.float32(np.log(2)), "thirteen": np.float32(13)}
    model = graph("float[n] x", f"l = Log(x) d = Div(l, ln2) y = {step}", **numbers)
    native, feed = Batch(tmp_path).add(model), {"x": np.float32(2.0 ** np.arange(-40, 40))}
    assert native.forms == ["Loop"]
    assert_same_bits(run(model, feed)[0], native.session().run(None, feed)[0])


def test_a_function_is_taken_if_only_its_input_is_compared(tmp_path):
    model = graph("float[n] x", "e = Exp(x) c = Less(x, z) y = Where(c, e, x)", z=np.float32(0))
    assert not Batch(tmp_path).add(model).reasons


def test_a_large_odd_exponent_keeps_the_sign(tmp_path):
    model = graph("float[n] x, int64[n] k", "p = Pow(x, k) y = Neg(p)")
    feed = {"x": np.float32([-1]), "k": np.int64([2**24 + 1])}
    assert_same_bits(np.float32([1]), Batch(tmp_path).add(model).session().run(None, feed)[0])


def test_the_number_of_distinct_loops_is_bounded(tmp_path):
    count = MAX_LOOP_KERNELS + 3
    body = " ".join(f"t{n} = Mul(x{n}, c{n}) x{n + 1} = Hardmax(t{n})" for n in range(count))
    factors = {f"c{n}": np.float32(n + 2) for n in range(count)}
    model = graph("float[n,4] x0", f"{body} y = MatMul(x{count}, w)", **factors, **W)
    native = Batch(tmp_path).add(model)
    assert native.forms == ["Loop"] * MAX_LOOP_KERNELS + ["Linear"]
    assert "distinct loops" in native.reasons["Mul"]
