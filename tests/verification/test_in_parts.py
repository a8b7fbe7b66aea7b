import numpy as np
import pytest

import graphkiln
from graphkiln.verification.in_parts import SessionInParts
from tests.graphs import normal, run, write

MODEL = """<ir_version: 10, opset_import: ["" : 18, "f" : 1]>
    g (float[N,32] x, bool c, float gain = {2}) => (float[N,32] y, float[N,32] a, float[2] k)
    <float[2] k = {1, 2}, int64 last = {-1}> {
        a = MatMul (x, w0)
        items = SequenceConstruct (x, a)
        b = MatMul (a, w1)
        picked = SequenceAt (items, last)
        d = f.Dense (b, w0)
        e = If (c) <then_branch = t () => (float[N,32] p) { p = MatMul (d, w2) },
                    else_branch = o () => (float[N,32] q) { q = Add (d, picked) }>
        y = Mul (e, gain)
    }
    <domain: "f", opset_import: ["" : 18]> Dense (v, w) => (r) { r = MatMul (v, w) }"""
WEIGHTS = {f"w{i}": normal(32, 32, seed=i) / 6 for i in range(3)}


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr("graphkiln.verification.in_parts.PART_BYTES", 1)
    monkeypatch.setattr("graphkiln.verification.reference.LARGE_MODEL_BYTES", 1)


@pytest.mark.parametrize("extra", [{"c": True}, {"c": False}, {"c": True, "gain": np.float32(3)}])
def test_parts_give_the_outputs_of_the_whole(tmp_path, extra):
    model = write(tmp_path / "m.onnx", MODEL, **WEIGHTS)
    feed = {"x": normal(3, 32)} | {name: np.array(value) for name, value in extra.items()}
    session = SessionInParts(model, tmp_path, {})
    assert len(session._parts) > 3
    for got, want in zip(session.run(["y", "a", "k"], feed), run(model, feed), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def test_a_large_model_is_verified_and_a_wrong_one_is_not(tmp_path):
    model = write(tmp_path / "m.onnx", MODEL, **WEIGHTS)
    report = graphkiln.compile(model, tmp_path / "out")
    assert (report.summary.verdict, report.blamed) == ("verified", [])
    assert report.verification["graph"].outputs[0].noise_floor > 0
    wrong = write(tmp_path / "wrong.onnx", MODEL, **WEIGHTS | {"w2": WEIGHTS["w2"] * 1.01})
    assert graphkiln.verify(model, wrong).verdict == "different"
