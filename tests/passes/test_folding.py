import numpy as np

from tests.graphs import normal
from tests.passes.cases import Case, Fires, Stays, each_of

X = "float[n] x"
LITERAL = """t = If(c) <then_branch = t () => (float p) { p = Constant<value_float=2.0>() },
    else_branch = e () => (float q) { q = Constant<value_float=3.0>() }> y = Mul(x, t)"""
UNTAKEN = """y = If(c) <then_branch = t () => (int32 p) { p = Div(a, b) },
    else_branch = e () => (int32 q) { q = Identity(a) }>"""


CASES = [
    Fires("fold_constants", X, "t = Exp(k) u = Sqrt(t) y = Mul(x, u)", "Mul", k=[1.0]),
    Fires("fold_constants", "", "y, y2 = TopK(k, two)", "", k=[1.0, 3, 2], two=[2]),
    Fires("fold_constants", "", "y = Softmax<axis=0>(k)", "", k=normal(2, 3), opset=11),
    Fires("fold_constants", "", "y = Transpose(k)", "", k=normal(200, 300)),
    Fires("fold_constants", "", "y = Concat<axis=0>(k, k)", "", k=np.array(["a", "é"], object)),
    Stays("fold_constants", "a default", "float k", "y = Exp(k)", k=1.0),
    Stays("fold_constants", "draws", "", "y = RandomUniformLike<seed=1.0>(k)", k=[1.0]),
    Stays("fold_constants", "grows", "", "y = Expand(k, s)", k=1.0, s=[1000, 1000]),
    Stays(
        "fold_constants",
        "long text grows",
        "",
        "y = Expand(k, s)",
        k=np.array("a" * 999, object),
        s=[4000],
    ),
    Stays(
        "fold_constants", "quantised", "", "y = DequantizeLinear(k, s)", k=np.int8([1, 2]), s=0.5
    ),
    Stays("fold_constants", "unpacks weights", "", "y = Cast<to=1>(k)", k=np.ones(99, np.int8)),
    Stays(
        "fold_constants",
        "fails if it runs",
        "bool c",
        UNTAKEN,
        a=np.int32(-(2**31)),
        b=np.int32(-1),
        feeds=[{"c": False}],
    ),
    Stays(
        "fold_constants",
        "float16 underflows",
        "float16[1] x",
        "t = Mul(k, k) y = Mul(x, t)",
        k=np.float16(1e-4),
        feeds=[{"x": [6e4]}],
    ),
    Stays(
        "fold_constants",
        "float16 overflows",
        "float16[1] x",
        "t = Mul(k, k) y = Mul(x, t)",
        k=np.float16(300),
        feeds=[{"x": [0.01]}],
    ),
    Fires("store_constant", X, LITERAL, "Mul", c=True),
    Stays("store_constant", "names an output", "", "y = Constant<value_float=2.0>()"),
]


@each_of(CASES)
def test_rule(case):
    case.check()


def test_many_small_results_do_not_add_up_to_a_large_model():
    fills = (f"y{i} = ConstantOfShape<value=float[1]{{{i}}}>(s)" for i in range(80))
    result, fired = Case("", " ".join(fills), s=[8000]).compile()
    assert 0 < fired["fold_constants"] < 80
    assert result.ByteSize() < 400_000


def test_a_doubling_chain_stops_being_folded():
    doublings = " ".join(f"k{i + 1} = Concat<axis=0>(k{i}, k{i})" for i in range(20))
    result, _ = Case("", doublings + " y = ReduceMax(k20)", k0=[1.0]).compile()
    assert result.ByteSize() < 100_000
