import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.ir import converter
from graphkiln.ort.kernels import newest_opset
from tests.graphs import normal, parse, run, write

SIZED = """g (float[N,M] x) => (float[N,M] y, int64[2] dims) {
    t = Tanh (x) u = Identity (t) y = Neg (u) dims = Shape (y) }"""


def compiled(tmp_path, text, header=None, **options):
    path = write(tmp_path / "m.onnx", text, **(header or {}))
    report = graphkiln.compile(path, tmp_path / "out.onnx", **options)
    assert report.summary.verdict == "verified"
    assert report.blamed == []
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    return onnx.load(tmp_path / "out.onnx")


def sizes(value):
    return [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim]


def test_input_shapes_pin_sizes_and_fold_what_follows(tmp_path):
    model = compiled(tmp_path, SIZED, input_shapes={"x": [2, 5]})
    assert [sizes(model.graph.input[0]), sizes(model.graph.output[0])] == [[2, 5], [2, 5]]
    assert "Shape" not in [node.op_type for node in model.graph.node]
    assert run(model, {"x": normal(2, 5)})[1].tolist() == [2, 5]


def test_minus_one_leaves_an_axis_dynamic(tmp_path):
    model = compiled(tmp_path, SIZED, input_shapes={"x": [-1, 5]})
    assert sizes(model.graph.input[0]) == sizes(model.graph.output[0]) == ["N", 5]


def test_an_empty_past_can_be_fixed(tmp_path):
    text = "g (float[P] past, float[N] x) => (float[?] y) { y = Concat <axis = 0> (past, x) }"
    assert sizes(compiled(tmp_path, text, input_shapes={"past": [0]}).graph.input[0]) == [0]


def test_fixed_axes_keep_their_denotations(tmp_path):
    model, meanings = parse(SIZED), ["DATA_BATCH", "DATA_FEATURE"]
    for value in (model.graph.input[0], model.graph.output[0]):
        for axis, meaning in zip(value.type.tensor_type.shape.dim, meanings, strict=True):
            axis.denotation = meaning
    onnx.save(model, tmp_path / "m.onnx")
    graphkiln.compile(tmp_path / "m.onnx", tmp_path / "out.onnx", input_shapes={"x": [2, -1]})
    graph = onnx.load(tmp_path / "out.onnx").graph
    for value in (graph.input[0], graph.output[0]):
        assert sizes(value) == [2, "M"]
        assert [axis.denotation for axis in value.type.tensor_type.shape.dim] == meanings


def test_test_shapes_pin_nothing(tmp_path):
    text = "g (float[N,M] x) => (float[N,M] y) { y = Reshape (x, k) }"
    model = compiled(tmp_path, text, {"k": np.int64([2, 1237])}, test_shapes={"x": [2, 1237]})
    assert sizes(model.graph.input[0]) == ["N", "M"]


def test_kept_tensors_become_outputs_even_where_a_rule_would_take_them(tmp_path):
    text = """g (float[2,3] x) => (float[2,4] y) {
        p = MatMul (x, w) same = Identity (p) y = Add (same, b) unused = Neg (x) }"""
    weights = {"w": normal(3, 4), "b": normal(4)}
    model = compiled(tmp_path, text, weights, keep=["same", "p", "unused", "w", "x", "y"])
    assert [v.name for v in model.graph.output] == ["y", "same", "p", "unused", "w", "x"]
    x = normal(2, 3, seed=1)
    _, same, p, unused, w, _ = run(model, {"x": x})
    np.testing.assert_allclose([same, p], [x @ weights["w"]] * 2, rtol=1e-5)
    np.testing.assert_array_equal(unused, -x)
    np.testing.assert_array_equal(w, weights["w"])


def test_a_kept_tensor_is_in_the_session_too(tmp_path):
    graphkiln.compile(write(tmp_path / "m.onnx", SIZED), tmp_path / "out", keep=["t"])
    (t,) = graphkiln.load_session(tmp_path / "out").run(["t"], {"x": normal(2, 2)})
    np.testing.assert_allclose(t, np.tanh(normal(2, 2)), rtol=1e-5)


def test_an_upgrade_keeps_the_meaning_and_the_interface(tmp_path):
    text = """<ir_version: 3, opset_import: ["" : 8], metadata_props: ["k" : "v"]>
        g (float[N,3,4] x, float[4] w = {1, 2, 3, 4}) => (float[N,1,3,4] y) {
            m = Mul (x, w) s = Softmax <axis = 1> (m) c = Clip <min = 0.05> (s)
            y = Unsqueeze <axes = [1]> (c) }"""
    model = compiled(tmp_path, text, opset=21)
    assert [(o.domain, o.version) for o in model.opset_import] == [("", 21)]
    assert [(v.name, sizes(v)) for v in model.graph.input] == [("x", ["N", 3, 4])]
    assert [(p.key, p.value) for p in model.metadata_props] == [("k", "v")]


@pytest.mark.parametrize(
    ("type", "body"),
    [("double", "y = Pad <pads = [1, 0]> (x)"), ("float16", "y = Clip <min = 0.5> (x)")],
)
def test_an_upgrade_that_would_mix_types_is_refused(tmp_path, type, body):
    with pytest.raises(graphkiln.GraphkilnError, match="float32 constants beside data of another"):
        compiled(
            tmp_path, f"g ({type}[N] x) => ({type}[M] y) {{ {body} }}", {"opset": 10}, opset=13
        )


def test_an_upgrade_opens_the_way_to_newer_operators(tmp_path):
    text = """g (float[N,64] x) => (float[N,64] y) <float r = {1.4142135}, float one = {1},
        float half = {0.5}> { p = MatMul (x, w) d = Div (p, r) e = Erf (d) a = Add (e, one)
        m = Mul (p, a) y = Mul (m, half) }"""
    model = compiled(tmp_path, text, {"opset": 11, "ir_version": 6, "w": normal(64, 64)}, opset=20)
    assert [node.op_type for node in model.graph.node] == ["MatMul", "Gelu"]


@pytest.mark.parametrize("body", ["y = Clip <min = 0.5> (x)", "y = ThresholdedRelu (x)"])
def test_a_child_process_converts_or_refuses_alike(tmp_path, monkeypatch, body):
    def outcome():
        try:
            return compiled(tmp_path, text, {"opset": 8}, opset=13)
        except graphkiln.GraphkilnError as error:
            return error.code, error.message.rpartition("failed: ")[2]

    text = f"g (float[N] x) => (float[N] y) {{ {body} }}"
    here = outcome()
    monkeypatch.setattr(converter, "_MOST_NODES_HERE", 0)
    assert outcome() == here


def test_an_upgrade_reaches_into_functions(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 13, "f" : 1]>
        g (float[2,3] x) => (float[2,1] y) { y = f.Mean (x) }
        <domain: "f", opset_import: ["" : 13]>
        Mean (v) => (r) { r = ReduceMean <axes = [1]> (v) }"""
    assert [node.op_type for node in compiled(tmp_path, text, opset=18).graph.node] == [
        "ReduceMean"
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_shapes": {"xx": [1, 2]}}, "no input 'xx'; did you mean 'x'"),
        ({"input_shapes": {"x": [1]}}, r"\[1\] does not fit input 'x', which is \[N, M\]"),
        ({"test_shapes": {"x": [1, 2, 3]}}, "test_shapes: .* does not fit"),
        ({"input_shapes": {"x": [1, 2]}, "test_shapes": {"x": [2, 2]}}, "does not fit"),
        ({"input_shapes": {"x": [1, 0]}}, "fixes 'x' as empty.*-1, not 0, leaves an axis"),
        ({"keep": ["dimz"]}, "no tensor 'dimz'; did you mean 'dims'"),
        ({"opset": 13}, "cannot convert to 13"),
        ({"opset": 999}, "cannot convert to 999"),
    ],
)
def test_an_option_that_does_not_fit_the_model_is_refused(tmp_path, options, cause):
    with pytest.raises(graphkiln.GraphkilnError, match=cause) as caught:
        graphkiln.compile(write(tmp_path / "m.onnx", SIZED), tmp_path / "out", **options)
    assert caught.value.code == "invalid_options"


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"opset": newest_opset() + 1}, f"opset {newest_opset() + 1}, but ONNX Runtime"),
        ({"ir_version": 99}, "IR version 99, but ONNX Runtime"),
    ],
)
def test_a_version_that_onnx_runtime_cannot_read_is_refused(tmp_path, header, cause):
    onnx.save(parse(SIZED, **header), tmp_path / "m.onnx")
    with pytest.raises(graphkiln.GraphkilnError, match=cause) as caught:
        graphkiln.compile(tmp_path / "m.onnx", tmp_path / "out.onnx", verify=False)
    assert caught.value.code == "unsupported_model"


def test_a_model_too_old_to_run_can_be_upgraded(tmp_path):
    text = "g (float[2] x) => (float[2] y) { y = Add (x, x) }"
    path = write(tmp_path / "m.onnx", text, opset=6, ir_version=3)
    graphkiln.compile(path, tmp_path / "out", opset=13)
    session = graphkiln.load_session(tmp_path / "out")
    assert session.run(None, {"x": np.float32([1, 2])})[0].tolist() == [2, 4]


def test_an_upgrade_that_would_change_a_resize_is_refused(tmp_path):
    text = "g (float[1,1,9] x, float[3] s) => (float[1,1,?] y) { y = Resize(x, s) }"
    model = write(tmp_path / "m.onnx", text, opset=10)
    with pytest.raises(graphkiln.GraphkilnError, match="would pick other elements"):
        graphkiln.compile(model, tmp_path / "out.onnx", opset=13, verify=False)


@pytest.mark.parametrize(
    ("opset", "body", "cause"),
    [
        (10, "d, m = Dropout (x) y = Cast <to = 1> (m)", "another mask"),
        (18, "y = GroupNormalization <num_groups = 2> (x, s, s)", "one for each channel"),
        (
            8,
            """y = Scan <num_scan_inputs = 1, body = b (float[4] e) => (float[4] o) { o = Neg (e) }>
            ("", x)""",
            "batch axis",
        ),
    ],
)
def test_other_upgrades_that_would_change_the_meaning_are_refused(tmp_path, opset, body, cause):
    text = f"g (float[N,4,4] x) => (float[N,4,4] y) {{ {body} }}"
    model = write(tmp_path / "m.onnx", text, opset=opset, s=normal(2))
    with pytest.raises(graphkiln.GraphkilnError, match=cause):
        graphkiln.compile(model, tmp_path / "out.onnx", opset=21, verify=False)
