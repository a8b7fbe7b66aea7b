"""A malformed model is refused, and a valid one that does not run here is compiled."""

import locale

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.driver import admission
from graphkiln.runtime.manifest import digest_of, files_in
from tests.graphs import normal, parse, write

HEAD = '<ir_version: 8, opset_import: ["" : 17, "mine" : 1]> g (float[2,2] x) => (float[2,2] y)'
QUICK = {"measure": False, "native": False}

MALFORMED = [
    ("y = MatLul (t, t)", "not an operator of opset 17; did you mean 'MatMul'"),
    ("y = Gelu (t)", "it needs opset 20"),
    ("y = Binarizer (t)", "belongs to the domain 'ai.onnx.ml'"),
    ("s = Constant <value_floats = [1.0, 1.0]> () y = Upsample (t, s)", "withdrawn in opset 10"),
    ("y = Frobnicate (t)", "a custom operator needs a domain of its own"),
    ("y = LeakyRelu <alpah = 0.5> (t)", "alpah"),
    ("i = Cast <to = 7> (t) y = Add (x, i)", r"tensor\(int64\)"),
    ("i = Cast <to = 7> (t) s = Sin (i) y = Cast <to = 1> (s)", r"tensor\(int64\)"),
    ("y = Cast <to = 7> (t)", r"tensor\(int64\)"),
    ("y = theirs.Op (t)", "theirs"),
]


@pytest.mark.parametrize(("body", "cause"), MALFORMED)
@pytest.mark.parametrize("way", ["verified", "unverified", "large", "after a custom operator"])
def test_a_malformed_model_is_refused(tmp_path, monkeypatch, body, cause, way):
    if way == "large":
        monkeypatch.setattr(admission, "_OPENED_BYTES", 0)
    first = "u = mine.Op (x) t = Cast <to = 1> (u)" if "custom" in way else "t = Neg (x)"
    model = write(tmp_path / "m.onnx", f"{HEAD} {{ {first} {body} }}")
    with pytest.raises(graphkiln.GraphkilnError, match=f"m.onnx: .*{cause}") as caught:
        graphkiln.compile(model, tmp_path / "out.onnx", verify=way == "verified")
    assert caught.value.code == "invalid_model"
    assert not (tmp_path / "out.onnx").exists()


def test_a_misspelling_in_a_function_leaves_an_earlier_bundle_alone(tmp_path):
    out = tmp_path / "out"
    graphkiln.compile(write(tmp_path / "m.onnx", HEAD + "{ y = Neg (x) }"), out, **QUICK)
    before = {name: digest_of(out / name) for name in files_in(out)}
    function = '<domain: "mine", opset_import: ["" : 17]> F (a) => (b) { b = MatLul (a, a) }'
    model = write(tmp_path / "m.onnx", f"{HEAD} {{ y = mine.F (x) }} {function}")
    with pytest.raises(graphkiln.GraphkilnError, match="did you mean 'MatMul'"):
        graphkiln.compile(model, out, verify=False)
    assert {name: digest_of(out / name) for name in files_in(out)} == before


@pytest.mark.parametrize("node", ["mine.MatLul (x)", 'Plugin <plugin_version = "1"> (x)'])
def test_a_custom_operator_passes_through(tmp_path, node):
    model = write(tmp_path / "m.onnx", f"{HEAD} {{ y = {node} }}")
    summary = graphkiln.compile(model, tmp_path / "out", **QUICK).summary
    assert summary.verdict == "unverified"
    assert "lacks an operator" in summary.reason


def test_an_operator_that_onnx_runtime_adds_to_the_standard_is_compiled(tmp_path):
    text = "g (float[2,4] x) => (float[2,4] y) { y = LayerNormalization (x, g) }"
    model = write(tmp_path / "m.onnx", text, opset=11, g=normal(4))
    assert graphkiln.compile(model, tmp_path / "out.onnx").summary.verdict == "verified"


def test_a_locale_that_the_host_lacks_is_no_fault_of_the_model(tmp_path):
    with pytest.raises(locale.Error):
        locale.setlocale(locale.LC_COLLATE, "xx_YY.UTF-8")
    text = """g (string[4] x) => (string[4] y) {
        y = StringNormalizer <case_change_action = "LOWER", locale = "xx_YY.UTF-8"> (x) }"""
    model = write(tmp_path / "m.onnx", text, opset=10)
    summary = graphkiln.compile(model, tmp_path / "out", **QUICK).summary
    assert summary.verdict == "unverified"
    assert "xx_YY.UTF-8" in summary.reason
    assert graphkiln.compile(model, tmp_path / "out", verify=False).summary.verdict == "unverified"


@pytest.mark.parametrize("command", [graphkiln.compile, graphkiln.fuse])
def test_training_info_is_not_dropped(tmp_path, command):
    model = parse(HEAD + "{ y = Mul (x, w) }", w=normal(2))
    training = model.training_info.add()
    training.algorithm.CopyFrom(parse("step () => (float[2] v) { v = Neg (w) }").graph)
    training.update_binding.add(key="w", value="v")
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(graphkiln.GraphkilnError, match="training_info") as caught:
        command(tmp_path / "m.onnx", tmp_path / "out.onnx")
    assert caught.value.code == "unsupported_model"


ZEROS = """g (float[0,3,0,0] x) => (float[0,0] y) <int64[1] zero = {0}, int64[1] one = {1},
    int64[1] rest = {-1}> { c = Conv (x, w) sizes = Shape (c) batch = Slice (sizes, zero, one)
    target = Concat <axis = 0> (batch, rest) y = Reshape (c, target) }"""


@pytest.mark.parametrize("verify", [True, False])
def test_a_model_that_declares_zeros_still_loads_and_they_are_named(tmp_path, verify):
    model = write(tmp_path / "m.onnx", ZEROS, opset=11, w=normal(2, 3, 1, 1))
    report = graphkiln.compile(model, tmp_path / "out", verify=verify, **QUICK)
    assert report.summary.verdict == "unverified"
    assert "graphkiln" not in {blame.owner for blame in report.blamed}
    assert "[0, 3, 0, 0]" in report.warnings[0]
    assert ("[0, 3, 0, 0]" in report.summary.reason) == verify
    assert "x:-1,3,-1,-1" in report.warnings[0]
    assert graphkiln.load_session(tmp_path / "out").get_inputs()[0].shape == [0, 3, 0, 0]


def test_an_input_shape_makes_declared_zeros_dynamic(tmp_path):
    w, x = normal(2, 3, 1, 1), normal(2, 3, 4, 5)
    model = write(tmp_path / "m.onnx", ZEROS, opset=11, w=w)
    shapes = {"x": [-1, 3, 4, -1]}
    report = graphkiln.compile(model, tmp_path / "out", input_shapes=shapes, **QUICK)
    assert (report.summary.verdict, report.warnings) == ("verified", [])
    (y,) = graphkiln.load_session(tmp_path / "out").run(None, {"x": x})
    np.testing.assert_allclose(y, np.einsum("nchw,mcij->nmhw", x, w).reshape(2, -1), atol=1e-5)
