import numpy as np
import onnx
import pytest

from graphkiln import structural_equal
from tests.graphs import normal, parse

BASE = "a = Relu(x) b = Elu<alpha=0.5>(x) s = Sub(a, b) y = Mul(s, k)"
IF = """n = Neg(x) m = Abs(x) y = If(c) <then_branch = t () => (float[4] p) {{ p = {} }},
    else_branch = e () => (float[4] q) {{ q = Add(n, m) }}>"""
FUNCTION = '<domain: "f", opset_import: ["" : 18]> {} <alpha: float = {}> (i) => (o) {{ {} }}'
ELU = "o = Elu<alpha: float = @alpha>(i)"


def model(nodes=BASE, after="", head="float[4] x, bool c", opset=18, k=(1, 2, 3, 0)):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "f" : 1]>'
    return parse(f"{header} g ({head}) => (float[4] y) {{ {nodes} }} {after}", k=np.float32(k))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (model(), model("[n] q = Elu<alpha=0.5>(x) p = Relu(x) r = Sub(p, q) y = Mul(r, k)")),
        (
            model(),
            model("w = Constant<value_floats=[1.0,2.0,3.0,0.0]>() " + BASE.replace("k)", "w)")),
        ),
        (
            model("y = MaxPool<kernel_shape=[1]>(x)"),
            model("y = MaxPool<kernel_shape=[1], strides=[1]>(x)"),
        ),
        (model("y = Elu(x)"), model("y = Elu<alpha=1.0>(x)")),
        (model("u = Neg(x) v = Abs(x) y = Exp(x)"), model("u = Abs(x) y = Exp(x) v = Neg(x)")),
        (
            model("a = Neg(x) b = Neg(x) u = Abs(a) v = Abs(b) y = Sub(a, b)"),
            model("a = Neg(x) b = Neg(x) u = Abs(b) v = Abs(a) y = Sub(a, b)"),
        ),
        (model(IF.format("Exp(n)")), model(IF.format("Exp(n)").replace(" p", " r"))),
        (
            model("y = f.A(x)", FUNCTION.format("A", 0.5, ELU)),
            model("y = f.B<alpha=0.5>(x)", FUNCTION.format("B", 0.7, ELU)),
        ),
    ],
)
def test_the_same(first, second):
    assert structural_equal(first, second).difference is None
    assert structural_equal(second, first)


@pytest.mark.parametrize(
    ("first", "second", "place"),
    [
        (model(), model(BASE.replace("Relu", "Abs")), "the Relu node that makes 'a': it is Relu"),
        (
            model(),
            model(BASE.replace("0.5", "0.25")),
            "alpha is 0.5 in the first, 0.25 in the second",
        ),
        (model(), model(BASE.replace("Relu", "Abs").replace("Mul", "Add")), "the Relu node"),
        (model(), model(BASE.replace("(a, b)", "(b, a)")), "the Relu node"),
        (
            model(),
            model(k=(1, 2, 3, -0.0)),
            "input 1 of the Mul node that makes 'y' is the constant",
        ),
        (model(), model(head="float[n] x, bool c"), "input 'x' is"),
        (model(), model(head="bool c, float[4] x"), "the inputs are"),
        (model(), model(head="float[4] x, bool c, float[4] k"), "the inputs are"),
        (model(), model(opset=17), "of opset 17"),
        (model(), model(BASE + " unread = Neg(s)"), "the second has more nodes that nothing reads"),
        (model(BASE + " u = Neg(a)"), model(BASE + " u = Neg(b)"), "not its counterpart"),
        (
            model("a = Neg(x) y = Sub(a, a)"),
            model("a = Neg(x) b = Neg(x) y = Sub(a, b)"),
            "input 1 of the Sub node",
        ),
        (
            model("a, b = Split<num_outputs=2>(x) y = Concat<axis=0>(a, b)"),
            model("a, b = Split<num_outputs=2>(x) y = Concat<axis=0>(b, a)"),
            "input 0 of the Concat node",
        ),
        (model(IF.format("Exp(n)")), model(IF.format("Sin(n)")), "the Exp node"),
        (model(IF.format("Exp(n)")), model(IF.format("Exp(m)")), "node that makes"),
        (
            model("y = f.A(x)", FUNCTION.format("A", 0.5, ELU)),
            model("y = f.A(x)", FUNCTION.format("A", 0.5, ELU.replace("Elu", "Celu"))),
            "in function 'A', the Elu node",
        ),
        (
            model("y = f.A(x)", FUNCTION.format("A", 0.5, ELU)),
            model("y = f.A(x)", FUNCTION.format("A", 0.7, ELU)),
            "alpha is 0.5",
        ),
    ],
)
def test_where_they_first_differ(first, second, place):
    result = structural_equal(first, second)
    assert (bool(result), bool(structural_equal(second, first))) == (False, False)
    assert place in result.difference


def test_a_default_counts_where_an_unset_reference_leaves_it_in_force():
    outer = """<domain: "f", opset_import: ["f" : 1]>
        G <k> (i) => (o) { o = f.A<alpha: float = @k>(i) }"""
    first, second = (model("y = f.G(x)", outer + FUNCTION.format("A", a, ELU)) for a in (0.1, 0.5))
    assert "default alpha" in structural_equal(first, second).difference


def test_weights_count_to_their_last_element_wherever_they_are_stored(tmp_path):
    text, weights = "g (float[4000] x) => (float[4000] y) { y = Mul(x, w) }", normal(4000)
    onnx.save(parse(text, w=weights), tmp_path / "a.onnx", save_as_external_data=True)
    assert structural_equal(tmp_path / "a.onnx", parse(text, w=weights))
    weights[-1] += 1
    assert not structural_equal(tmp_path / "a.onnx", parse(text, w=weights))


def test_a_deep_graph_overflows_no_stack():
    nodes = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(3000))
    deep = model(f"t0 = Abs(x) {nodes} y = Abs(t3000)")
    assert structural_equal(deep, deep)
