"""Models from before opset 7."""

import numpy as np
import onnx
import pytest

import graphkiln
from tests.graphs import normal, run, write

X, B = normal(2, 2, 2, 2), np.float32([0.1, 0.5])
CHANNELS = B.reshape(2, 1, 1)


def old(tmp_path, body, opset=6):
    text = f"g (float[N,C,H,W] x) => (float[?,?,?,?] y) {{ {body} }}"
    return write(tmp_path / "m.onnx", text, opset=opset, ir_version=4, b=B)


@pytest.mark.parametrize(
    ("opset", "body", "kept"),
    [
        (6, "r = Relu (x) i = Identity (r) c = Clip <max = 0.5> (i) y = Softmax (c)", 6),
        (6, "n = Neg (x) s = Sum (n, x, x) t = Transpose (s) y = Transpose (t)", 6),
        (1, "t = Transpose (x) y = Softmax <axis = 2> (t)", 1),
        (4, "y = Reshape <shape = [0, 1, 1, -1]> (x)", 7),
    ],
)
def test_what_onnx_runtime_runs_is_compiled(tmp_path, opset, body, kept):
    model = old(tmp_path, body, opset)
    report = graphkiln.compile(model, tmp_path / "out", measure=False, native=False)
    assert (report.summary.verdict, report.blamed) == ("verified", [])
    assert onnx.load(tmp_path / "out" / "model.onnx").opset_import[0].version == kept
    got = graphkiln.load_session(tmp_path / "out").run(None, {"x": X})
    np.testing.assert_allclose(got, run(model, {"x": X}), atol=1e-6)


def test_an_operator_without_a_kernel_is_named(tmp_path):
    with pytest.raises(graphkiln.GraphkilnError, match="runs PRelu only from opset 7") as caught:
        graphkiln.compile(old(tmp_path, "y = PRelu (x, b)"), tmp_path / "out")
    assert caught.value.code == "unsupported_model"


@pytest.mark.parametrize("opset", [7, 13])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = PRelu (x, b)", np.where(X < 0, X * CHANNELS, X)),
        ("y = Add <broadcast = 1, axis = 1> (x, b)", X + CHANNELS),
        ("y = Sub <broadcast = 1> (x, b)", X - B),
        (
            "t = Mul <broadcast = 1, axis = 0> (x, b) y = Div <broadcast = 1, axis = 2> (t, b)",
            X * B.reshape(2, 1, 1, 1) / B.reshape(2, 1),
        ),
        (
            "y = BatchNormalization <is_test = 1, epsilon = 0.0> (x, b, b, b, b)",
            (X - CHANNELS) * np.sqrt(CHANNELS) + CHANNELS,
        ),
        ("y = Dropout <is_test = 1> (x)", X),
        ("y = Upsample <height_scale = 2.0, width_scale = 1.0> (x)", X.repeat(2, axis=2)),
        (
            """c = Constant <value = bool {1}> () y = If (c) <
            then_branch = t () => (float[?,?,?,?] p) { p = PRelu (x, b) },
            else_branch = e () => (float[?,?,?,?] q) { q = Neg (x) }>""",
            np.where(X < 0, X * CHANNELS, X),
        ),
    ],
)
def test_an_upgrade_keeps_the_old_meaning(tmp_path, opset, body, expected):
    graphkiln.compile(old(tmp_path, body), tmp_path / "out.onnx", opset=opset)
    np.testing.assert_allclose(run(tmp_path / "out.onnx", {"x": X})[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = BatchNormalization <is_test = 0> (x, b, b, b, b)", "training mode"),
        ("y = Dropout (x)", "training mode"),
        ("y = Add <broadcast = 1, axis = 4> (x, b)", "do not fit at axis 4"),
        ("r = Squeeze (x) y = PRelu (r, b)", "is not known"),
    ],
)
def test_an_upgrade_that_cannot_keep_it_is_refused(tmp_path, body, cause):
    with pytest.raises(graphkiln.GraphkilnError, match=cause) as caught:
        graphkiln.compile(old(tmp_path, body), tmp_path / "out.onnx", opset=13)
    assert caught.value.code == "unsupported_model"
