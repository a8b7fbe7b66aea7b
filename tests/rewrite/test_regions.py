import numpy as np
import onnx
import pytest

import graphkiln
from tests.graphs import normal, run, write

TEXT = """g (float[n,4] x, float[n,2] z, bool c) => (float[n,2] y, float[n,2] side) {
    a = Mul(x, w)  e = Exp(a)  p, q = Split<axis=1, num_outputs=2>(e)  side = Neg(q)
    s = Add(p, z)
    y = If(c) <then_branch = t () => (float[n,2] u) { u = Sub(s, q) },
               else_branch = e () => (float[n,2] v) { v = Abs(s) }> }"""
W = normal(4)
FEED = {"x": normal(3, 4, seed=1), "z": normal(3, 2, seed=2), "c": np.array(True)}
E = np.exp(FEED["x"] * W)
P, Q = E[:, :2], E[:, 2:]
VALUES = FEED | {"w": W, "a": FEED["x"] * W, "e": E, "p": P, "q": Q, "s": P + FEED["z"], "side": -Q}
VALUES["y"] = VALUES["s"] - Q


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "m.onnx", TEXT, w=W)


def written(path):
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path)


@pytest.mark.parametrize(
    ("inputs", "outputs", "takes", "operators", "weights"),
    [
        (["a"], ["q", "e"], ["a"], "Exp Split", 0),
        ([], ["e"], ["x"], "Mul Exp", 1),
        (["c", "s", "q"], [], ["c", "s", "q"], "Neg If", 0),
        (["p", "z", "c", "e"], ["y"], ["p", "z", "c", "e"], "Split Add If", 0),
        (["x", "w"], ["a"], ["x", "w"], "Mul", 0),
    ],
)
def test_extract(model, inputs, outputs, takes, operators, weights):
    graphkiln.extract(model, out := model.with_name("o.onnx"), inputs=inputs, outputs=outputs)
    graph = written(out).graph
    assert " ".join(node.op_type for node in graph.node) == operators
    assert ([each.name for each in graph.input], len(graph.initializer)) == (takes, weights)
    results = run(out, {name: VALUES[name] for name in takes})
    for name, result in zip(outputs or ["y", "side"], results, strict=True):
        np.testing.assert_allclose(result, VALUES[name], rtol=1e-5)


def test_an_extracted_input_keeps_its_dynamic_axis(model):
    graphkiln.extract(model, out := model.with_name("o.onnx"), inputs="a", outputs="p")
    assert onnx.printer.to_text(written(out).graph).startswith(
        "g (float[n_0,4] a) => (float[n_0,2] p)"
    )


@pytest.mark.parametrize(
    ("inputs", "outputs", "cause"),
    [
        (["s"], ["y"], "also depend on 'x', 'c'"),
        ([], ["sidde"], "outputs: there is no tensor 'sidde'; did you mean 'side'"),
        (["u"], [], "inputs: 'u' is inside a subgraph"),
        (["a", "a"], ["e"], "'a' is given twice"),
    ],
)
def test_a_cut_that_cannot_be_made(model, inputs, outputs, cause):
    with pytest.raises(graphkiln.GraphkilnError, match=cause):
        graphkiln.extract(model, model.with_name("o.onnx"), inputs=inputs, outputs=outputs)
    assert list(model.parent.iterdir()) == [model]


@pytest.mark.parametrize(("inputs", "outputs"), [(["x"], ["e"]), (["a"], ["p", "q"]), ([], [])])
def test_replacing_a_part_with_itself_changes_nothing(model, inputs, outputs):
    graphkiln.extract(model, part := model.with_name("part.onnx"), inputs=inputs, outputs=outputs)
    graphkiln.replace(model, out := model.with_name("o.onnx"), part)
    assert graphkiln.structural_equal(out, model).difference is None


def replaced(model, text, inputs, outputs, **settings):
    other = write(model.with_name("other.onnx"), text, **settings)
    graphkiln.replace(model, model.with_name("o.onnx"), other, inputs=inputs, outputs=outputs)
    return written(model.with_name("o.onnx"))


def test_a_replacement_may_use_the_models_names_for_other_things(model):
    text = "g (float[n,4] z) => (float[n,4] y) { s = Sub(z, w) y = Abs(s) }"
    result = replaced(model, text, ["x"], ["e"], w=2 * W)
    assert [node.op_type for node in result.graph.node][:3] == ["Sub", "Abs", "Split"]
    assert len(result.graph.initializer) == 1
    np.testing.assert_allclose(run(result, FEED)[1], -np.abs(FEED["x"] - 2 * W)[:, 2:])


def test_what_is_read_from_outside_the_part_stays(model):
    result = replaced(model, "g (float[n,2] i) => (float[n,2] o) { o = Sin(i) }", ["z"], ["p"])
    y, side = run(result, FEED)
    np.testing.assert_allclose([y, side], [np.sin(FEED["z"]) + FEED["z"] - Q, -Q], rtol=1e-5)


SIN = "g ({0} i) => ({0} o) {{ o = {1}(i) }}"


@pytest.mark.parametrize(
    ("text", "inputs", "outputs", "opset", "cause"),
    [
        (SIN.format("double[n,4]", "Sin"), ["x"], ["e"], 18, r"'x' is float\[\?, 4\], but"),
        (SIN.format("float[n,4]", "Sin"), ["x"], ["p"], 18, r"outputs: 'p' is float\[\?, 2\], but"),
        (SIN.format("float[n,4]", "Sin"), ["x", "a"], ["e"], 18, "2 are given, but"),
        (SIN.format("float[n,4]", "Sin"), ["e"], ["a"], 18, "has a cycle"),
        (SIN.format("float[n,4]", "Sin"), ["a"], ["x"], 18, "'x' is an input"),
        (SIN.format("float[n,4]", "Softmax"), ["x"], ["e"], 11, "Softmax of opset 11"),
        (SIN.format("float[n,4]", "Sin"), None, None, 18, "there is no tensor 'i'"),
    ],
)
def test_a_replacement_that_does_not_fit(model, text, inputs, outputs, opset, cause):
    with pytest.raises(graphkiln.GraphkilnError, match=cause):
        replaced(model, text, inputs, outputs, opset=opset)
    assert not model.with_name("o.onnx").exists()


def test_a_replaced_part_still_follows_an_input_with_a_default(model):
    write(model, TEXT.replace("bool c)", "bool c, float[4] w)"), w=W)
    graphkiln.extract(model, part := model.with_name("part.onnx"), inputs=["x"], outputs=["e"])
    graphkiln.replace(model, out := model.with_name("o.onnx"), part)
    np.testing.assert_array_equal(run(out, FEED | {"w": 0 * W})[1], -1)


def test_an_end_of_unknown_rank_gives_a_warning(model):
    write(model, "g (float[n,m] x) => (float[?] y) { s = Squeeze(x) y = Neg(s) }")
    with pytest.warns(UserWarning, match="the rank of 's' is unknown"):
        graphkiln.extract(model, model.with_name("o.onnx"), outputs=["s"])
