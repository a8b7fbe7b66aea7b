from tests.passes.cases import Fires, Stays, each_of

XZ = "float[n,1] x, float[n,4] z"


CASES = [
    Fires(
        "make_expand_target_constant",
        "float[n,1] x",
        "n = Shape<end=1>(x) s = Concat<axis=0>(n, k) y = Expand(x, s)",
        "Expand",
        k=[4],
    ),
    Stays("make_expand_target_constant", "size of another", XZ, "s = Shape(z) y = Expand(x, s)"),
    Fires("absorb_broadcast", XZ, "s = Shape(z) e = Expand(x, s) y = Sub(e, z)", "Sub"),
    Fires(
        "absorb_broadcast",
        XZ,
        "s = Shape(z) e = ConstantOfShape<value=float[1]{2}>(s) y = Sub(e, z)",
        "Sub",
    ),
    Stays(
        "absorb_broadcast", "decides the shape", XZ, "s = Shape(z) e = Expand(x, s) y = Sub(e, x)"
    ),
    Fires(
        "merge_fills",
        "float[n,4] x, float[m] z",
        "s = Shape(x) f = ConstantOfShape(s) m = Shape(z) "
        "t = Concat<axis=0>(m, s) y = Expand(f, t)",
        "Shape Shape Concat ConstantOfShape",
    ),
    Stays(
        "merge_fills",
        "target is not the shape",
        XZ,
        "s = Shape(z) f = ConstantOfShape(s) y = Reshape(f, k)",
        k=[-1],
    ),
]


@each_of(CASES)
def test_rule(case):
    case.check()
