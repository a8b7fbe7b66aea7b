from tests.graphs import normal
from tests.passes.cases import Fires, Stays, each_of

X, XZ = "float[n,2,3] x", "float[2,3,4] x, float[2,3,4] z"
THERE, BACK = "t = Transpose<perm=[1,2,0]>(x) ", " y = Transpose<perm=[2,0,1]>(u)"
BOTH = THERE + "v = Transpose<perm=[1,2,0]>(z) "
SWAP = """s = Shape<start=2>(x) flat = Concat<axis=0>(rest, s) f = Reshape(x, flat)
    t = Transpose<perm=[0,2,1]>(f) all = Shape(x) back = Gather(all, order) y = Reshape(t, back)"""


CASES = [
    Fires("merge_transposes", X, THERE + "y = Transpose(t)", "Transpose"),
    Fires("merge_transposes", X, THERE + "u = Transpose<perm=[2,0,1]>(t) y = Neg(u)", "Neg"),
    Fires(
        "unflatten_transpose", "float[2,3,n,4] x", SWAP, "Transpose", rest=[-1], order=[0, 1, 3, 2]
    ),
    Stays(
        "unflatten_transpose", "regroups", "float[2,3,5,4] x", SWAP, rest=[-1], order=[1, 0, 3, 2]
    ),
    Fires(
        "lift_transpose", X, THERE + "r = Relu(t) u = Add(r, k)" + BACK, "Relu Add", k=normal(3, 1)
    ),
    Fires("lift_transpose", X, THERE + "u = Softmax<axis=1>(t)" + BACK, "Softmax"),
    Fires("lift_transpose", X, THERE + "u = Clip(t, k)" + BACK, "Clip", k=0.5),
    Stays("lift_transpose", "old Softmax", X, THERE + "u = Softmax<axis=1>(t)" + BACK, opset=12),
    Stays("lift_transpose", "inner value is read", X, THERE + "u = Relu(t) y2 = Neg(u)" + BACK),
    Stays(
        "lift_transpose",
        "operand of lower rank",
        X + ", float[3,1] z",
        THERE + "u = Add(t, z)" + BACK,
    ),
    Fires("sink_transposes", XZ, BOTH + "y = Sub(t, v)", "Sub Transpose"),
    Fires(
        "sink_transposes",
        XZ,
        BOTH + "y = Concat<axis=-1>(t, k, v)",
        "Concat Transpose",
        k=normal(3, 4, 1),
    ),
    Stays("sink_transposes", "unlike", "float[2,2,2] x", THERE + "v = Transpose(x) y = Sub(t, v)"),
    Stays("sink_transposes", "operand is read", XZ, BOTH + "y = Sub(t, v) y2 = Neg(v)"),
]


@each_of(CASES)
def test_rule(case):
    case.check()
