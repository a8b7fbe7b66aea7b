import numpy as np
import pytest

from graphkiln.ort import kernels
from tests.passes.cases import END, SPECIALS, Case, Fires, Stays, each_of, operators

X, ODD = "float[n] x", [{"x": SPECIALS}]
BOUNDS = "t = Max(x, low) y = Min(high, t)"
RELU6 = "s = Add(x, three) c = Clip(s, zero, six)"
HARD = {"three": 3.0, "zero": 0.0, "six": 6.0, "feeds": ODD}
SWISH = "s = Sigmoid(x) y = Mul(x, s)"
MISH = "s = Softplus(x) t = Tanh(s) y = Mul(t, x)"
ERF = "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)"
TANH = """p = Pow(x, three) c = Mul(p, cubic) s = Add(x, c) z = Mul(s, root) t = Tanh(z)
    a = Add(t, one) h = Mul(x, half) y = Mul(h, a)"""
GELU = {"one": 1.0, "half": 0.5, "feeds": ODD}
LEAKY = "c = Greater(x, zero) m = Mul(x, k) y = Where(c, x, m)"


CASES = [
    Fires("fuse_clip", X, BOUNDS, "Clip", low=-1.0, high=2.0, feeds=ODD),
    Fires("fuse_clip", X, BOUNDS, "Clip", low=0.0, high=2.0, feeds=ODD, opset=10),
    Fires(
        "fuse_clip", "int64[n] x", BOUNDS, "Clip", low=-1, high=2**62 + 1, feeds=[{"x": [END, -5]}]
    ),
    Stays("fuse_clip", "crossed", X, "t = Min(x, high) y = Max(t, low)", low=2.0, high=1.0),
    Stays("fuse_clip", "NaN bound", X, BOUNDS, low=float("nan"), high=1.0),
    Stays("fuse_clip", "widens", X, BOUNDS, low=[[0.0]], high=1.0),
    Stays(
        "fuse_clip",
        "three operands",
        X,
        "t = Max(x, low, high) y = Min(t, high)",
        low=0.0,
        high=1.0,
    ),
    Fires("merge_clips", X, 't = Relu(x) y = Clip(t, "", high)', "Clip", high=6.0, feeds=ODD),
    Fires("merge_clips", X, "t = Clip(x, low) y = Relu(t)", "Clip", low=[1.0], feeds=ODD),
    Fires(
        "merge_clips", X, "t = Clip<min=-1.0>(x) y = Clip<max=1.0>(t)", "Clip", opset=9, feeds=ODD
    ),
    Stays("merge_clips", "disjoint", X, 't = Clip(x, "", high) y = Relu(t)', high=-1.0),
    Stays("merge_clips", "computed bound", X + ", float k", "t = Relu(x) y = Clip(t, k)"),
    Fires("fuse_leaky_relu", X, LEAKY, "LeakyRelu", zero=0.0, k=0.1, feeds=ODD),
    Fires("fuse_leaky_relu", X, "m = Mul(x, k) y = Max(m, x)", "LeakyRelu", k=0.1, feeds=ODD),
    Stays("fuse_leaky_relu", "steep", X, "m = Mul(x, k) y = Max(m, x)", k=2.0),
    Stays("fuse_leaky_relu", "threshold", X, LEAKY, zero=1.0, k=0.1),
    Stays(
        "fuse_leaky_relu", "double", "double[n] x", "m = Mul(x, k) y = Max(m, x)", k=np.float64(0.1)
    ),
    Fires("fuse_hard_sigmoid", X, RELU6 + "y = Div(c, six)", "HardSigmoid", **HARD),
    Stays("fuse_hard_sigmoid", "other divisor", X, RELU6 + "y = Div(c, three)", **HARD),
    Fires("fuse_hard_swish", X, RELU6 + "m = Mul(x, c) y = Div(m, six)", "HardSwish", **HARD),
    Fires(
        "fuse_hard_swish",
        X,
        RELU6 + "m = Mul(x, c) y = Div(m, six)",
        "HardSigmoid Mul",
        opset=13,
        **HARD,
    ),
    Stays("fuse_hard_swish", "default slope", X, "h = HardSigmoid(x) y = Mul(x, h)"),
    Fires("fuse_swish", X, SWISH, "Swish", opset=24, feeds=ODD),
    Fires(
        "fuse_swish", X, "m = Mul(x, k) s = Sigmoid(m) y = Mul(x, s)", "Swish", k=1.702, opset=24
    ),
    Stays("fuse_swish", "old opset", X, SWISH, opset=23),
    Stays("fuse_swish", "other gate", X + ", float[n] z", "s = Sigmoid(z) y = Mul(x, s)", opset=24),
    Fires("fuse_mish", X, MISH, "Mish", feeds=ODD),
    Stays("fuse_mish", "old opset", X, MISH, opset=17),
    Fires("fuse_gelu", X, ERF, "Gelu", root=2**0.5, opset=20, **GELU),
    Fires(
        "fuse_gelu",
        X,
        TANH,
        "Gelu",
        three=3.0,
        cubic=0.044715,
        root=(2 / np.pi) ** 0.5,
        opset=20,
        **GELU,
    ),
    Stays("fuse_gelu", "old opset", X, ERF, root=2**0.5, opset=19, **GELU),
    Stays("fuse_gelu", "rough constant", X, ERF, root=1.41, opset=20, **GELU),
    Stays(
        "fuse_gelu", "inner value is read", X, ERF + "y2 = Neg(e)", root=2**0.5, opset=20, **GELU
    ),
]


@each_of(CASES)
def test_rule(case):
    case.check()


@pytest.mark.parametrize("opset", range(22, kernels.newest_opset() + 1))
@pytest.mark.parametrize("nodes", [SWISH, MISH], ids=["swish", "mish"])
def test_an_activation_is_only_made_where_it_runs(nodes, opset):
    result, _ = Case(X, nodes, opset=opset).compile()
    assert operators(result) in ("Swish", "Sigmoid Mul", "Mish", "Softplus Tanh Mul")
