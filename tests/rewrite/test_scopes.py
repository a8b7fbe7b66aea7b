"""The edges of a graph: its outputs, functions, other domains, and branches that never run."""

import numpy as np
import pytest

from graphkiln import passes
from tests.conformance.judge import assert_faithful, assert_settled, compiled, interface
from tests.graphs import normal, parse
from tests.passes.cases import operators
from tests.rewrite.engine import rewrite

FEED = {"x": normal(2, 3)}


def header(opset=18):
    return f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'


def function(text, opset=18):
    return f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]> {text}'


def check(model, feed=FEED):
    result, _ = compiled(model)
    assert_faithful(model, result, [feed])
    assert_settled(result)
    return operators(result)


def test_an_output_may_be_listed_twice():
    text = "g (float[2,3] x) => (float[2,3] y, float[2,3] y) { t = Neg(x) y = Identity(t) }"
    assert check(parse(text)) == "Neg"


def test_an_output_may_be_an_input_or_an_initializer():
    text = """g (float[2,3] x) => (float[2,3] x, float k, float[2,3] y, float z)
        <float k = {1}, float l = {1}> { y = Mul(x, k) z = Abs(l) }"""
    assert check(parse(text)) == "Identity"


def test_many_unused_initializers_are_no_sign_of_a_rule_that_never_settles():
    unused = {f"k{i}": np.float32(i) for i in range(12_000)}
    text = "g (float[2,3] x) => (float[2,3] y) { t = Neg(x) y = Identity(t) }"
    result, _ = compiled(parse(text, **unused))
    assert (operators(result), len(result.graph.initializer)) == ("Neg", 0)


def test_custom_operators_stay_while_the_graph_round_them_is_optimised():
    model = parse(
        header()
        + """g (float[2,3] x) => (float[2,3] y) <float k = {1}> { a = Mul(x, k)
        b = local.Identity(a) c = local.Identity(a) unread = local.Log(k)
        d = Add(b, c) e = Neg(d) y = Neg(e) }"""
    )
    result, _ = compiled(model)
    assert operators(result) == "Identity Identity Log Add"
    assert interface(result) == interface(model)


def test_a_model_without_the_standard_operators_gains_none():
    model = parse("""<ir_version: 8, opset_import: ["ai.onnx.ml" : 1]>
        g (float[2,3] x) => (float[2,3] y, float[2,3] z)
        { y = ai.onnx.ml.Binarizer(x) z = ai.onnx.ml.Binarizer(x) }""")
    assert check(model) == "Binarizer Binarizer"


def test_a_function_is_simplified_only_by_what_all_its_calls_share():
    body = function(
        "f (a) => (b) { s = Constant<value_ints=[2,3]>() t = Reshape(a, s) b = Neg(t) }"
    )
    calls = "g (float[2,3] x) => (float[2,3] y) {{ t = local.f(x) u = {}(t) y = local.f(u) }}"
    assert check(parse(header() + calls.format("Abs") + body)) == "f Abs f Neg"
    assert check(parse(header() + calls.format("Transpose") + body)) == "f Transpose f Reshape Neg"


def test_a_setting_that_the_caller_decides_is_not_read_as_its_default():
    body = function("f <p> (a) => (b) { t = Transpose<perm: ints = @p>(a) b = Transpose(t) }")
    text = "g (float[2,3] x) => (float[3,2] y) { y = local.f<p=[0,1]>(x) }"
    assert check(parse(header() + text + body)) == "f Transpose Transpose"


def test_a_function_gets_no_constant_that_its_opset_cannot_spell():
    body = function("f (a) => (b) { b = Shape(a) }", opset=8)
    text = "g (float[2,3] x) => (int64[2] y) { y = local.f(x) }"
    assert check(parse(header(8) + text + body)) == "f Shape"


def test_functions_that_are_no_longer_called_are_dropped():
    bodies = function("f (a) => (b) { b = local.h(a) }") + function("h (a) => (b) { b = Abs(a) }")
    text = "g (float[2,3] x) => (float[2,3] y) { t = local.f(x) y = Neg(x) }"
    assert check(parse(header() + text + bodies)) == "Neg"


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Slice(x, zero, zero, zero, zero) p = Slice(t, zero, zero)",
        "t = Slice(x, pair, zero) p = Squeeze(t, zero)",
        "t = Concat<axis=0>(x, x) p = Gather(t, far)",
        "s = Shape(x) t = Gather(s, far) p = Cast<to=1>(t)",
        "s = Shape(x) t = Div(s, nothing) p = Expand(x, t)",
        "s = Shape(x) t = Sub(s, far) p = ConstantOfShape(t)",
        "t = Transpose<perm=[0,0]>(x) p = Transpose<perm=[2,1]>(t)",
        "t = Pad(x, zero) p = Conv(t, x)",
    ],
)
def test_a_branch_that_cannot_run_is_no_obstacle(nodes, tmp_path):
    text = f"""g (float[2,3] x, bool c) => (float[?,?] y) {{ y = If(c) <
        then_branch = t () => (float[] p) {{ {nodes} }},
        else_branch = e () => (float[] q) {{ u = Neg(x) q = Identity(u) }}> }}"""
    constants = {"zero": [0], "nothing": [0], "pair": [0, 0], "far": [99]}
    result = rewrite(tmp_path, text, passes.all_rules(), **constants)
    branches = {each.name: each.g for each in result.graph.node[-1].attribute}
    assert [node.op_type for node in branches["else_branch"].node] == ["Neg"]
