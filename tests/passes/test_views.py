import numpy as np

from tests.passes.cases import Fires, Stays, each_of

X = "float[n,2,3] x"
TARGET = "n = Shape<end=1>(x) s = Concat<axis=0>({}) y = Reshape{}(x, s)"
CONSTANT = "make_reshape_target_constant"


CASES = [
    Fires(
        "cancel_squeeze",
        "float[n,4] z",
        "u = Unsqueeze(x, a) t = Squeeze(u, a) y = Size(t)",
        "Squeeze Size",
        hide_rank="z",
        a=[-1],
    ),
    Stays(
        "cancel_squeeze",
        "other axis",
        "float[1,n] x",
        "u = Unsqueeze(x, a) y = Squeeze(u, b)",
        a=[2],
        b=[0],
    ),
    Fires("merge_views", X, "t = Flatten(x) y = Unsqueeze(t, a)", "Reshape", a=[1]),
    Fires(
        "merge_views",
        X,
        "t = Unsqueeze<axes=[0]>(x) y = Unsqueeze<axes=[2]>(t)",
        "Unsqueeze",
        opset=9,
    ),
    Fires(
        "merge_views", X, "t = Unsqueeze(x, a) y = Transpose<perm=[1,0,2,3]>(t)", "Unsqueeze", a=[0]
    ),
    Fires(
        "merge_views",
        X,
        "t = Reshape(x, a) y = Reshape(t, b)",
        "Reshape",
        a=[-1, 3, 2],
        b=[-1, 0, 2, 1],
    ),
    Stays("merge_views", "moves elements", X, "t = Flatten(x) y = Transpose(t)"),
    Stays(
        "merge_views",
        "two sizes that may be zero",
        "float[n,m,k] x",
        "t = Flatten(x) y = Unsqueeze(t, a)",
        a=[0],
    ),
    Fires(
        "skip_view_before_reshape",
        "float[n,m,2] x, int64[k] s",
        "t = Flatten(x) y = Reshape<allowzero=1>(t, s)",
        "Reshape",
        feeds=[{"s": [2, 9]}],
    ),
    Stays(
        "skip_view_before_reshape",
        "copies a size",
        "float[n,4] z",
        "y = Reshape(x, s)",
        hide_rank="z",
        s=[0, -1],
    ),
    Fires(CONSTANT, X, TARGET.format("n, k", ""), "Reshape", k=[6]),
    Fires(CONSTANT, X, TARGET.format("n, k", "<allowzero=1>"), "Reshape", k=[-1]),
    Fires(CONSTANT, "float[n,m,k] x", TARGET.format("n, rest", ""), "Reshape", rest=[-1]),
    Stays(
        CONSTANT,
        "an empty batch would fail",
        "float[n,m,2] x",
        TARGET.format("n, k", "<allowzero=1>"),
        k=[-1],
        feeds=[{}, {"x": np.ones((0, 3, 2))}],
    ),
    Stays(CONSTANT, "a computed zero copies", "float[n,4] x", TARGET.format("k, n", ""), k=[-1]),
]


@each_of(CASES)
def test_rule(case):
    case.check()
