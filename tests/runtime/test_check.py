"""`graphkiln check` and `load_session(check=True)`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.runtime.answers import KEPT_ELEMENTS, Answers
from graphkiln.runtime.check import check
from graphkiln.runtime.manifest import Manifest, digest_of
from tests.devices import oldest_python
from tests.graphs import normal, write
from tests.search.precision.rigging import FixedTimer, feed_forward, feeds
from tests.search.timers import compile_with
from tests.service.harness import environment

ROOT = Path(__file__).parents[2]
MODEL = "g (float[N,16] x) => (float[N,16] y) { p = MatMul (x, w) y = Tanh (p) }"


def checked(bundle, native=True):
    return check(bundle, threads=None, fallback=True, native=native)


def compiled(folder, text=MODEL, weights=None, **options):
    model = write(folder / "m.onnx", text, **weights or {"w": normal(16, 16) / 4})
    graphkiln.compile(model, folder / "out", **{"measure": False, "native": False} | options)
    return folder / "out"


def answers_in(bundle):
    return Answers.of(bundle, Manifest.read(bundle))


def spoil(bundle, file):
    """Give one graph another activation, as a host with a wrong kernel would."""
    model = onnx.load(bundle / file, load_external_data=False)
    model.graph.node[-1].op_type = "Softsign"
    (bundle / file).write_bytes(model.SerializeToString())
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["files"][file] = digest_of(bundle / file)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def command(python, *arguments):
    variables = environment(PYTHONPATH=f"{ROOT}:{ROOT / 'cli'}")
    command = [python, "-m", "graphkiln_cli", "check", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=variables)


def test_the_command_says_what_opens_here_and_on_a_host_with_two_packages(tmp_path):
    bundle = compiled(tmp_path, native=True)
    here = command(sys.executable, bundle)
    assert (here.returncode, here.stderr) == (0, "")
    assert "with native kernels (session/model.onnx)" in here.stdout
    assert "verdict  verified: it gives the builder's answers on 3 generated" in here.stdout

    there = json.loads(command(oldest_python(), bundle, "--json").stdout)
    assert (there["verdict"], there["graphs"]) == ("verified", ["session/model.onnx"])

    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["faster"][0]["oldest_onnxruntime"] = "1.30"
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    there = json.loads(command(oldest_python(), bundle, "--json").stdout)
    assert (there["verdict"], there["graphs"]) == ("verified", ["model.onnx"])
    assert "needs ONNX Runtime 1.30 or later" in there["passed_over"][0]
    strict = command(oldest_python(), bundle, "--no-fallback", "--json")
    assert (strict.returncode, json.loads(strict.stdout)["error"]["code"]) == (1, "host_mismatch")


def test_a_wrong_session_is_found_and_passed_over(tmp_path):
    spoil(bundle := compiled(tmp_path), "session/model.onnx")
    assert (checked(bundle).verdict, command(sys.executable, bundle).returncode) == ("different", 1)
    assert "output 'y', generated input 1" in checked(bundle).reason
    with pytest.warns(graphkiln.HostMismatchWarning, match="does not give the builder's answers"):
        session = graphkiln.load_session(bundle, check=True)
    x = normal(2, 16)
    expected = np.tanh(x @ normal(16, 16) / 4)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, atol=1e-5)

    spoil(bundle, "model.onnx")
    with pytest.raises(graphkiln.GraphkilnError, match="output 'y'") as caught:
        graphkiln.load_session(bundle, check=True)
    assert caught.value.code == "verification_failed"


@pytest.mark.parametrize("file", ["answers.npz", "model.onnx"])
def test_a_damaged_file_is_named(tmp_path, file):
    bundle = compiled(tmp_path)
    (bundle / file).write_bytes((bundle / file).read_bytes()[:100])
    with pytest.raises(graphkiln.GraphkilnError, match=f"{file} is cut short"):
        checked(bundle)
    if file == "answers.npz":
        with pytest.raises(graphkiln.GraphkilnError, match=f"{file} is damaged"):
            graphkiln.load_session(bundle, check=True)


def test_without_answers_nothing_is_claimed(tmp_path):
    bundle = compiled(tmp_path, verify=False)
    assert (checked(bundle).verdict, checked(bundle).tests) == ("unverified", 0)
    with pytest.raises(graphkiln.GraphkilnError, match="has no answers"):
        graphkiln.load_session(bundle, check=True)


def test_a_random_output_has_no_answer_and_the_others_do(tmp_path):
    text = """g (float[N,16] x) => (float[N,16] y, float[N,16] z) {
        y = MatMul (x, w) r = RandomNormalLike (x) z = Add (x, r) }"""
    result = checked(bundle := compiled(tmp_path, text))
    assert (result.verdict, result.reason) == (
        "unverified",
        "output 'z' has no answer: it is random",
    )
    assert [list(test.outputs) for test in answers_in(bundle).tests] == [["y"]] * 3


def test_nothing_of_a_sample_is_stored(tmp_path):
    """Only the sample's own `sizes` run, so generated inputs borrow them."""
    text = """g (float[N] x, int64[2] sizes) => (float[?,?] y) <int64[2] key = {7340033, 9437191}> {
        s = Sub (sizes, key) t = Mul (s, s) y = Reshape (x, t) }"""
    sample = {"x": normal(36), "sizes": np.array([7340035, 9437194])}
    bundle = compiled(tmp_path, text, samples=[sample])
    assert json.loads((bundle / "report.json").read_text())["verification"]["graph"]["generated"]
    with np.load(bundle / "answers.npz") as stored:
        assert not any(7340035 in array for array in stored.values())


def test_strings_sequences_and_maps(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 2]>
        g (string[N] s, seq(float[3]) q, float[N,2] p)
        => (string[N] t, seq(float[3]) r, seq(map(int64, float)) m) { t = Identity (s)
        r = SequenceErase (q) m = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 2]> (p) }"""
    bundle = compiled(tmp_path, text)
    assert checked(bundle).verdict == "verified"
    assert {name for test in answers_in(bundle).tests for name in test.outputs} == {*"trm"}


def test_large_tensors_do_not_make_a_large_file(tmp_path):
    bundle = compiled(tmp_path, "g (float[1024,1024] x) => (float[1024,1024] y) { y = Tanh (x) }")
    assert checked(bundle).verdict == "verified"
    assert (bundle / "answers.npz").stat().st_size < 12 * KEPT_ELEMENTS


def test_lower_precision_has_answers_of_its_own(tmp_path):
    model, samples = feed_forward(tmp_path / "m.onnx"), feeds((2, 9, 64), (1, 30, 64))
    bundle, options = tmp_path / "out", {"precision": "int8", "max_error": 0.05, "measure": False}
    report = compile_with(FixedTimer(), model, bundle, samples, **options)
    assert report.summary.verdict == "approximate"
    results = [checked(bundle, native) for native in (True, False)]
    assert [(r.verdict, r.is_portable) for r in results] == [
        ("verified", False),
        ("verified", True),
    ]
