from tests.passes.cases import END, Fires, Stays, each_of

X = "float[n,m,4] x"
PICK = "s = Shape(x) a = Gather(s, one) u = Unsqueeze(a, axes) "
PICKING = {"one": 1, "axes": [0]}


CASES = [
    Fires("fold_known_sizes", X, "s = Shape(x) t = Gather(s, i) y = Mul(t, t)", "", i=-1),
    Fires("fold_known_sizes", X, "s = Shape(x) y = Less(s, k)", "", k=0),
    Fires("fold_known_sizes", X, "s = Shape(x) y = Sub(s, s)", ""),
    Stays("fold_known_sizes", "dynamic", X, "s = Shape(x) y = Gather(s, i)", i=0),
    Stays("fold_known_sizes", "may be empty", X, "s = Size(x) y = Greater(s, k)", k=0),
    Stays(
        "fold_known_sizes", "short input", X, "t = Slice(x, z, k) y = Shape<end=1>(t)", z=[0], k=[2]
    ),
    Stays(
        "fold_known_sizes",
        "data may wrap",
        "int64[1] x",
        "t = Add(x, k) y = Less(x, t)",
        k=[1],
        feeds=[{"x": [END]}, {"x": [1]}],
    ),
    Stays(
        "fold_known_sizes",
        "a size may wrap",
        "float[n] x",
        "s = Shape(x) t = Mul(s, k) y = Less(t, z)",
        k=[2**62],
        z=[0],
    ),
    Fires("shorten_size_arithmetic", X, PICK + "y = Identity(u)", "Shape", **PICKING),
    Fires(
        "shorten_size_arithmetic",
        X,
        PICK + "y = Concat<axis=0>(u, u)",
        "Shape Gather",
        opset=13,
        **PICKING,
    ),
    Stays(
        "shorten_size_arithmetic", "frees nothing", X, "y = Shape(x) y2 = Gather(y, i)", i=[1, 0]
    ),
]


@each_of(CASES)
def test_rule(case):
    case.check()
