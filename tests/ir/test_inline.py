import numpy as np
import onnx
import pytest

import graphkiln
from tests.conformance.judge import assert_same_values
from tests.graphs import normal, parse, run, write
from tests.outlines import calls

HEAD = '<ir_version: 10, opset_import: ["" : 18, "f" : 1]>'
IN_F = '<domain: "f", opset_import: ["" : 18, "f" : 1]>'
NESTED = f"""{HEAD} g (float[4] x, bool c)
    => (float[4] y1, float[4] y2, float[4] y3, float[4] y4) {{
        y1 = f.Outer(x, c)  y2 = f.Outer<slope=0.9>(x, c)  t = f.Inner(x)  y3, y4 = f.Both(t) }}
    {IN_F} Outer <slope: float = 0.3> (a, c) => (o) {{
        t = f.Inner<alpha: float = @slope>(a)
        o = If(c) <then_branch = t () => (float[4] p) {{ p = f.Inner<alpha: float = @slope>(t) }},
                   else_branch = e () => (float[4] q) {{ q = Neg(t) }}> }}
    {IN_F} Inner <alpha: float = 0.6, unset> (a, top) => (o) {{
        k = Constant<value_float: float = @alpha>()  t = LeakyRelu<alpha: float = @unset>(a)
        m = Mul(t, k)  o = Clip(m, , top) }}
    {IN_F} Both (a) => (o, p) {{ t = Abs(a) o = Neg(t) p = Exp(o) }}"""
X = np.float32([-2, -1, 1, 2])


def defused(folder, model, **options):
    onnx.save(model, folder / "m.onnx")
    graphkiln.defuse(folder / "m.onnx", folder / "o.onnx", **options)
    result = onnx.load(folder / "o.onnx")
    onnx.checker.check_model(result, full_check=True)
    return result


def inner(value, alpha):
    return np.where(value < 0, value * np.float32(0.01), value) * np.float32(alpha)


def assert_right(result):
    for condition in (True, False):
        outer = [inner(inner(X, s), s) if condition else -inner(X, s) for s in (0.3, 0.9)]
        last = -np.abs(inner(X, 0.6))
        actual = run(result, {"x": X, "c": np.array(condition)})
        assert_same_values([*outer, last, np.exp(last)], actual)


def test_all_inlines_nested_functions_with_references_and_defaults(tmp_path):
    result = defused(tmp_path, parse(NESTED), all=True)
    assert (list(result.functions), [each.domain for each in result.opset_import]) == ([], [""])
    assert_right(result)


def test_an_opset_upgrade_keeps_the_defaults_of_functions(tmp_path):
    graphkiln.compile(
        write(tmp_path / "m.onnx", NESTED), tmp_path / "o.onnx", opset=20, verify=False
    )
    assert_right(tmp_path / "o.onnx")


def test_other_functions_stay_without_all(tmp_path):
    assert graphkiln.structural_equal(defused(tmp_path, parse(NESTED)), parse(NESTED))


def test_groups_inside_other_functions_are_inlined_either_way(tmp_path):
    graphkiln.fuse(write(tmp_path / "in.onnx", NESTED), tmp_path / "fused.onnx")
    fused = onnx.load(tmp_path / "fused.onnx")
    assert "fused_Abs_Neg" in [function.name for function in fused.functions]
    assert graphkiln.structural_equal(defused(tmp_path, fused), parse(NESTED))
    assert_right(defused(tmp_path, fused, all=True))


def test_a_function_whose_operator_means_something_else_in_the_models_opset(tmp_path):
    text = f"""{HEAD} g (float[2,2,2] x) => (float[2,2,2] y) {{ y = f.F(x) }}
        <domain: "f", opset_import: ["" : 11]> F (a) => (o) {{ o = Softmax(a) }}"""
    with pytest.raises(graphkiln.GraphkilnError, match="'F' uses Softmax of opset 11"):
        defused(tmp_path, parse(text), all=True)
    assert not (tmp_path / "o.onnx").exists()


LABELLED = """g (float[4] x) => (float[4] y) { [one] k = Constant<value_float=2.0>()
    [first] a = Mul(x, k) [second] b = Exp(a) s = Softmax(b) [third] c = Mul(s, k) y = Exp(c) }"""


@pytest.mark.parametrize("ir_version", [3, 7, 10])
def test_defuse_gives_back_names_notes_constant_nodes_and_the_ir_version(tmp_path, ir_version):
    model = parse(LABELLED, ir_version=ir_version)
    model.graph.node[1].doc_string = "a note"
    model.graph.node[4].metadata_props.add(key="source", value="line 7")
    onnx.save(model, tmp_path / "in.onnx")
    graphkiln.fuse(tmp_path / "in.onnx", tmp_path / "fused.onnx")
    fused = onnx.load(tmp_path / "fused.onnx")
    assert calls(fused) == ["[Constant]", "Mul Exp", "[Softmax]", "Mul Exp"]
    assert (len(fused.functions), fused.ir_version) == (1, max(ir_version, 8))
    result = defused(tmp_path, fused)
    assert onnx.printer.to_text(result) == onnx.printer.to_text(model)
    assert result.graph.node[1].doc_string == "a note"
    assert result.graph.node[4].metadata_props == model.graph.node[4].metadata_props


@pytest.mark.parametrize(
    "note", ["", "[]", "[[1, 2, 3, 4], null]", '[["x", ["y"], "", {}], ["x", ["x"], "", {}]]']
)
def test_a_damaged_note_costs_only_the_names(tmp_path, note):
    graphkiln.fuse(write(tmp_path / "in.onnx", LABELLED), tmp_path / "fused.onnx")
    fused = onnx.load(tmp_path / "fused.onnx")
    for entry in (entry for node in fused.graph.node for entry in node.metadata_props):
        entry.value = note
    assert graphkiln.structural_equal(defused(tmp_path, fused), tmp_path / "in.onnx")


def test_external_weights_stay_external(tmp_path):
    model = parse("g (float[900] x) => (float[900] y) { m = Mul(x, w) y = Exp(m) }", w=normal(900))
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=True)
    graphkiln.fuse(tmp_path / "in.onnx", tmp_path / "fused.onnx")
    graphkiln.defuse(tmp_path / "fused.onnx", tmp_path / "back.onnx")
    assert (tmp_path / "back.onnx.data").stat().st_size == 3600
    assert graphkiln.structural_equal(tmp_path / "back.onnx", tmp_path / "in.onnx")
