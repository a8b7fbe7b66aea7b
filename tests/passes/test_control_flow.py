from tests.graphs import normal
from tests.passes.cases import Fires, Stays, each_of

X, BOTH = "float[n,4] x", [{"c": True}, {"c": False}]
IF = """y = If(c) <then_branch = t () => (float[] p) { p = Neg(x) },
    else_branch = e () => (float[] q) { q = Abs(x) }>"""
LITERAL = """t = If(c) <then_branch = t () => (float p) { p = Constant<value_float=2.0>() },
    else_branch = e () => (float q) <float q = {3}> {}> y = Mul(x, t)"""
SQUEEZE = """n = Shape<start=-1>(x) c = Equal(n, one) t = If(c) <
    then_branch = t () => (float[] p) { p = Squeeze(x, last) },
    else_branch = e () => (float[] q) { q = Identity(x) }>"""
SQUEEZING = {"one": [1], "last": [-1], "feeds": [{"x": normal(1, 2, 3, 1)}]}
TWO = """{0}, {1} = If(c) <
    then_branch = t () => (float[] p, float[] q) {{ p = Neg({2}) q = Sin({3}) }},
    else_branch = e () => (float[] r, float[] s) {{ r = Abs({2}) s = Cos({3}) }}>"""
PRUNE = "remove_unused_branch_outputs"


CASES = [
    Fires("inline_constant_if", X, IF, "Neg", c=True),
    Fires("inline_constant_if", X, IF, "Abs", c=[False], opset=9),
    Fires("inline_constant_if", X, "s = Shape<start=1>(x) c = Equal(s, k)" + IF, "Neg", k=[4]),
    Fires("inline_constant_if", X, LITERAL, "Mul", c=True),
    Fires("inline_constant_if", X, LITERAL, "Mul", c=False),
    Stays("inline_constant_if", "a default", X + ", bool c", IF, c=True, feeds=BOTH),
    Fires(
        "inline_only_viable_branch",
        "float[1,2,3,n] x",
        SQUEEZE + "y = Conv(t, w)",
        "Squeeze Conv",
        w=normal(1, 2, 1),
        **SQUEEZING,
    ),
    Stays(
        "inline_only_viable_branch",
        "either rank does",
        "float[1,2,3,n] x",
        SQUEEZE + "y = Size(t)",
        **SQUEEZING,
    ),
    Fires(PRUNE, X + ", bool c", TWO.format("a", "y", "x", "x"), "If Cos Sin", feeds=BOTH),
    Fires(
        PRUNE,
        X + ", bool c",
        TWO.format("a", "b", "x", "x") + TWO.format("y", "d", "a", "b"),
        "If Abs Neg If Abs Neg",
        feeds=BOTH,
    ),
    Stays(PRUNE, "both are read", X + ", bool c", TWO.format("y", "y2", "x", "x"), feeds=BOTH),
]


@each_of(CASES)
def test_rule(case):
    case.check()
