from tests.passes.cases import Fires, Stays, each_of

X = "float[n,4] x"
CAPTURE = """t = Tanh(x) y = If(c) <then_branch = t () => (float[] p) { p = Neg(t) },
    else_branch = e () => (float[] q) { q = Abs(x) }>"""


CASES = [
    Fires(
        "remove_dead_code", X + ", float z", "a = Add(x, k) b = Mul(a, z) y = Neg(x)", "Neg", k=1.0
    ),
    Fires("remove_dead_code", X + ", bool c", CAPTURE.replace("y =", "u =") + "y = Neg(x)", "Neg"),
    Stays("remove_dead_code", "captured", X + ", bool c", CAPTURE),
    Stays("remove_dead_code", "an unused default", X + ", float k", "y = Neg(x)", k=1.0),
]


@each_of(CASES)
def test_rule(case):
    case.check()
