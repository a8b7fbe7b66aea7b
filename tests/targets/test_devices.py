"""Which targets are offered, and the one that needs another build of ONNX Runtime."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphkiln
from tests.devices import SOFTWARE_ADAPTER, need_webgpu, openvino_python
from tests.graphs import normal, parse, run

MODEL = parse(
    """g (float[n,16] x) => (float[n,16] y) {
        a = MatMul(x, w) b = Relu(a) [middle] c = Tanh(b) d = MatMul(c, w) y = Add(d, a) }""",
    w=normal(16, 16) / 4,
)
FEEDS = [{"x": normal(n, 16)} for n in (8, 3)]
RUN_EACH_WAY = """
import json, sys, numpy, graphkiln
feed = dict(numpy.load(sys.argv[2]))
sessions = [graphkiln.load_session(sys.argv[1], mode=mode, fallback=False)
            for mode in (None, "segments", "operators")]
print(json.dumps([session.run(None, feed)[0].tolist() for session in sessions]))
"""


def command(python, *arguments):
    line = [python, "-m", "graphkiln_cli", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False)


def test_webgpu_is_offered_only_where_it_starts(digits, tmp_path, monkeypatch):
    need_webgpu()
    assert "\nwebgpu " in command(sys.executable, "targets").stdout
    # The provider then finds a device, but cannot use it.
    monkeypatch.setenv(SOFTWARE_ADAPTER, "1")
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.setenv(name, str(tmp_path / "none.json"))
    listed = json.loads(command(sys.executable, "targets", "--json").stdout)
    assert "webgpu" in listed["unavailable"]
    assert "webgpu" not in [target["name"] for target in listed["targets"]]
    done = command(sys.executable, "compile", digits, "-o", tmp_path / "out", "--target", "webgpu")
    assert (done.returncode, (tmp_path / "out").exists()) == (2, False)
    assert "'webgpu' does not start" in done.stderr
    assert "this host offers cpu:" in done.stderr


@pytest.mark.parametrize("pins", [[], ["--place", "middle=cpu"]], ids=["whole", "pinned"])
def test_openvino(tmp_path, pins):
    python, out, sample = openvino_python(), tmp_path / "out", tmp_path / "s.npz"
    onnx.save(MODEL, tmp_path / "m.onnx")
    np.savez(sample, **FEEDS[0])
    flags = ["--target", "openvino", "--provider-option", "num_of_threads=1", "--json", *pins]
    done = command(python, "compile", tmp_path / "m.onnx", "-o", out, *flags)
    report = graphkiln.Report.model_validate_json(done.stdout)
    assert (report.summary.verdict, report.summary.target) == ("verified", "openvino:cpu")
    assert [(b.node, b.reason) for b in report.placement.back_offs] == [
        ("middle", "pinned")
    ] * bool(pins)
    assert report.placement.is_segmented == bool(pins)
    expected = ["openvino", "cpu", "openvino"] if pins else ["openvino"]
    assert [segment.device for segment in report.segments] == expected
    results = json.loads(subprocess.check_output([python, "-c", RUN_EACH_WAY, out, sample]))
    np.testing.assert_allclose(results, run(MODEL, FEEDS[0]) * 3, atol=1e-5)
    with pytest.warns(graphkiln.HostMismatchWarning, match="onnxruntime-openvino"):
        elsewhere = graphkiln.load_session(out).run(None, FEEDS[0])
    np.testing.assert_allclose(elsewhere, run(MODEL, FEEDS[0]), atol=1e-5)


def test_openvino_refuses_a_memory_budget(digits, tmp_path):
    flags = ["--target", "openvino", "--memory-budget", "1GB"]
    done = command(openvino_python(), "compile", digits, "-o", tmp_path / "out", *flags)
    assert (done.returncode, "openvino decides" in done.stderr) == (2, True)


def on_openvino(folder, text, feeds, *flags):
    """Compile with the first of `feeds` alone, and check the bundle on all, in one session."""
    python, model = openvino_python(), parse(text, w=normal(4, 4))
    onnx.save(model, folder / "m.onnx")
    for index, feed in enumerate(feeds):
        np.savez(folder / f"{index}.npz", **feed)
    flags = ("--target", "openvino", "--sample", folder / "0.npz", "--json", *flags)
    done = command(python, "compile", folder / "m.onnx", "-o", folder / "out", *flags)
    assert done.returncode == 0, done.stderr
    samples = [
        each for index in range(len(feeds)) for each in ("--sample", folder / f"{index}.npz")
    ]
    assert command(python, "verify", folder / "m.onnx", folder / "out", *samples).returncode == 0
    return graphkiln.Report.model_validate_json(done.stdout).placement


def test_openvino_is_not_trusted_with_branches_or_defaults(tmp_path):
    text = """g (float[n,4] x, bool c, float[4,4] w) => (float[n,4] y) { [product] a = MatMul(x, w)
        [choice] y = If (c) <
            then_branch = t () => (float[n,4] p) <float[4] k = {1, 2, 3, 4}> { p = Add(a, k) },
            else_branch = e () => (float[n,4] q) { q = Neg(a) }> }"""
    first = {"x": normal(2, 4), "c": np.array(True)}
    feeds = [first, first | {"c": np.array(False)}, first | {"w": normal(4, 4, seed=1)}]
    back_offs = on_openvino(tmp_path, text, feeds).back_offs
    assert [b.node for b in back_offs if b.reason == "wrong_result"] == ["product", "choice"]


def test_a_node_that_the_provider_would_leave_gets_a_session_of_its_own(tmp_path):
    text = """g (float[2,4,4] x) => (float[2] y) {
        [first] a = MatMul(x, w) d = Det(a) y = Sin(d) }"""
    feeds = [{"x": normal(2, 4, 4) / 4}]
    reasons = {b.operator: b.reason for b in on_openvino(tmp_path, text, feeds).back_offs}
    assert reasons == {"Det": "no_kernel", "MatMul": "provider_choice"}
    placement = on_openvino(tmp_path, text, feeds, "--place", "first=openvino")
    assert (placement.is_segmented, [b.operator for b in placement.back_offs]) == (True, ["Det"])
