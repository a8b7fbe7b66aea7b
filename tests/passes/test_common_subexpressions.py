import numpy as np

from tests.graphs import normal
from tests.passes.cases import Fires, Stays, each_of

X, LARGE = "float[n,4] x", normal(300, 4)
BRANCHES = """a = Tanh(x) y2 = Neg(a) y = If(c) <
    then_branch = t () => (float[] p) { b = Tanh(x) d = Cos(x) p = Add(b, d) },
    else_branch = e () => (float[] q) { q = Cos(x) }>"""
CSE = "merge_common_subexpressions"
PAIR = "y = Concat<axis=0>(x, a) y2 = Concat<axis=0>(b, x)"


CASES = [
    Fires("merge_equal_constants", X, PAIR, "Concat Concat", a=LARGE, b=LARGE),
    Stays(
        "merge_equal_constants",
        "last element",
        X,
        PAIR,
        a=LARGE,
        b=np.vstack([LARGE[:-1], LARGE[:1]]),
    ),
    Stays("merge_equal_constants", "signed zero", X, "y = Div(x, a) y2 = Div(x, b)", a=0.0, b=-0.0),
    Stays(
        "merge_equal_constants",
        "a default",
        X + ", float b",
        "y = Div(x, a) y2 = Mul(x, b)",
        a=2.0,
        b=2.0,
    ),
    Fires(CSE, X, "t = Tanh(x) a = Add(x, t) b = Add(t, x) y = Mul(a, b)", "Tanh Add Mul"),
    Fires(CSE, X, "y = Softmax(x) y2 = Softmax<axis=-1>(x)", "Softmax Identity"),
    Fires(CSE, X, "t = Tanh(x) a = Shape(x) b = Shape(t) y = Mul(a, b)", "Shape Mul"),
    Fires(
        CSE, X + ", bool c", BRANCHES, "Tanh Neg If Cos Cos Add", feeds=[{"c": True}, {"c": False}]
    ),
    Stays(CSE, "operand order", X, "t = Tanh(x) y = Sub(x, t) y2 = Sub(t, x)"),
    Stays(CSE, "attribute", X, "y = Elu(x) y2 = Elu<alpha=2.0>(x)"),
    Stays(CSE, "draws", X, "y = RandomNormalLike<seed=1.0>(x) y2 = RandomNormalLike<seed=1.0>(x)"),
    Stays(
        CSE,
        "wraps in 32 bits",
        "int64[1] x",
        "y = Max(x, z) t = Cast<to=6>(y) y2 = Cast<to=7>(t)",
        z=[0],
        feeds=[{"x": [2**32 + 5]}],
    ),
    Stays(
        CSE,
        "wraps in 64 bits",
        "int64[1] x",
        "y = Add(x, k) t = Mul(y, k) y2 = Div(t, k)",
        k=[4],
        feeds=[{"x": [2**62]}],
    ),
]


@each_of(CASES)
def test_rule(case):
    case.check()
