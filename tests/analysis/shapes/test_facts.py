"""What inference knows and, as important, what it does not claim. Each case is also run."""

import numpy as np
import pytest

from tests.conformance.observed import assert_facts_hold, infer
from tests.graphs import normal, parse
from tests.passes.cases import END, Case

X = "float[n,m,4] x"
LOOP = """y = Loop(three, on, x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {{
    d = Identity(c) t = {} }}>"""
IF = """y = If(c) <then_branch = t () => (float[] p) {{ p = Neg(x) }},
    else_branch = e () => (float[] q) {{ q = {} }}>"""
TARGET = "n = Shape<end=1>(x) s = Concat<axis=0>({}) y = Reshape(x, s)"
TURNS = {"three": 3, "on": True}
CASES = {
    "flatten": (Case(X, "y = Flatten<axis=2>(x)"), lambda n, m: (n * m, 4)),
    "reshape": (Case(X, "y = Reshape(x, s)", s=[0, -1, 2]), lambda n, m: (n, 2 * m, 2)),
    "computed target": (Case(X, TARGET.format("n, k"), k=[-1]), lambda n, m: (n, 4 * m)),
    "target that may copy": (
        Case("float[n,m,4] x", TARGET.format("k, n"), k=[-1], feeds=[{"x": normal(0, 2, 4)}]),
        lambda n, m: (None, None),
    ),
    "concat": (Case(X, "y = Concat<axis=1>(x, x)"), lambda n, m: (n, 2 * m, 4)),
    "pad": (Case(X, 'y = Pad(x, p, "", a)', p=[1, 2], a=[-2]), lambda n, m: (n, m + 3, 4)),
    "slice": (Case(X, "y = Slice(x, s, e)", s=[0, 0], e=[END, 2]), lambda n, m: (n, None, 4)),
    "conv": (
        Case("float[n,2,m] x", "y = Conv<pads=[1,1]>(x, w)", w=normal(5, 2, 3)),
        lambda n, m: (n, 5, m),
    ),
    "einsum": (
        Case(X, 'y = Einsum<equation="ij,ij->ij">(a, b)', a=normal(1, 2), b=normal(3, 2)),
        lambda n, m: (None, None),
    ),
    "if": (Case(X + ", bool c", IF.format("Concat<axis=1>(x, x)")), lambda n, m: (n, None, 4)),
    "steady loop": (Case(X, LOOP.format("Neg(s)"), **TURNS), lambda n, m: (n, m, 4)),
    "growing loop": (
        Case(X, LOOP.format("Concat<axis=2>(s, x)"), **TURNS),
        lambda n, m: (n, m, None),
    ),
    "call": (
        Case(
            X,
            "t = local.f(x) y = local.f(t)",
            after='<domain: "local", opset_import: ["" : 18]> f (a) => (b) { b = Transpose(a) }',
        ),
        lambda n, m: (n, m, 4),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_shapes(name):
    """None stands for a size that is tied neither to a number nor to a size of the input."""
    case, expected = CASES[name]
    facts = assert_facts_hold(*case.build())
    source, shape = facts["x"].shape, facts["y"].shape
    wanted = expected(*(size for size in source if not isinstance(size, int)))
    for size, want in zip(shape, wanted, strict=True):
        assert (
            size == want if want is not None else not isinstance(size, int) and size not in source
        )


def test_sizes_flow_through_integer_arithmetic():
    nodes = "s = Shape(x) t = Mul(s, k) u = Div(t, two) y = Slice(u, one, end)"
    facts = assert_facts_hold(*Case(X, nodes, k=4, two=2, one=[1], end=[END]).build())
    assert facts["y"].content == (2 * facts["x"].shape[1], 8)


def test_declared_inner_shapes_and_shared_names_are_not_trusted():
    facts = infer(parse("g (float[n] x, float[n] z) => (y) <float[1] t> { t = Neg(x) y = Neg(z) }"))
    assert facts["t"].shape == facts["x"].shape != facts["y"].shape


def test_a_constant_start_on_a_very_long_axis_is_not_taken_for_its_end():
    text = "g (bool[8388608] x, bool[n] z) => (y) { e = Shape(z) y = Slice(x, k, e) }"
    model, feed = parse(text, k=[2**22]), dict.fromkeys("xz", np.zeros(2**23, bool))
    assert not isinstance(assert_facts_hold(model, [feed])["y"].shape[0], int)


def test_an_empty_list_of_axes_to_squeeze_gives_no_rank():
    model = parse("g (float[1,2] x) => (y) { y = Squeeze(x, a) }", a=np.int64([]))
    assert infer(model)["y"].shape is None
