"""On the wrong CPU a bundle gives right values, and a session graph by itself gives none."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.runtime.host import VNNI, has_feature, host_isa
from graphkiln.runtime.manifest import Manifest
from tests.graphs import normal, run, write

QUANTISED = """g (float[4,64] x) => (float[4,32] y)
    <float sx = {0.02}, uint8 zx = {128}, float sw = {0.01}, int8 zw = {0}> {
    q = QuantizeLinear(x, sx, zx) d = DequantizeLinear(q, sx, zx)
    v = DequantizeLinear(w, sw, zw) y = MatMul(d, v) }"""
CONV = "g (float[1,16,4,4] x) => (float[1,16,4,4] y) { y = Conv(x, w) }"

ON_HASWELL = """
import json, sys, warnings, numpy, onnxruntime, graphkiln
warnings.simplefilter("ignore")
onnxruntime.set_default_logger_severity(4)
for bundle in sys.argv[1:]:
    feed = {"x": numpy.load(bundle + ".npy")}
    def plainly():
        return onnxruntime.InferenceSession(bundle + "/session/model.onnx")
    for opened in (lambda: graphkiln.load_session(bundle), plainly):
        try:
            print(json.dumps(opened().run(None, feed)[0].tolist()))
        except Exception as error:
            print(json.dumps(str(error)))
"""


def compiled(folder, name, text, weights, x, target):
    model = write(folder / f"{name}.onnx", text, w=weights)
    graphkiln.compile(model, folder / name, target=target, measure=False, native=False, threads=1)
    np.save(folder / f"{name}.npy", x)
    return run(model, {"x": x})[0]


def test_an_older_cpu_gives_the_same_values_or_none(tmp_path):
    qemu = shutil.which("qemu-x86_64-static") or shutil.which("qemu-x86_64")
    if not (qemu and host_isa() == "avx512" and has_feature(VNNI)):
        pytest.skip("it takes qemu, and a CPU with AVX-512 and VNNI")
    weights = np.random.default_rng(0).integers(-127, 128, (64, 32)).astype(np.int8)
    wanted = {
        "generic": compiled(tmp_path, "generic", QUANTISED, weights, normal(4, 64), "cpu:generic"),
        "integer": compiled(tmp_path, "integer", QUANTISED, weights, normal(4, 64), "cpu"),
        "blocked": compiled(
            tmp_path, "blocked", CONV, normal(16, 16, 1, 1), normal(1, 16, 4, 4), "cpu"
        ),
    }
    command = [qemu, "-cpu", "Haswell", sys.executable, "-c", ON_HASWELL]
    done = subprocess.run(
        [*command, *(tmp_path / name for name in wanted)], capture_output=True, check=True
    )
    results = list(map(json.loads, done.stdout.splitlines()))
    for got, want in zip(results[::2], wanted.values(), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)
    generic, integer, blocked = results[1::2]
    assert "needs a CPU with VNNI" in generic
    assert "needs a CPU with VNNI" in integer
    assert "needs a CPU whose vectors hold 16 floats" in blocked


def test_what_integer_kernels_need_is_in_the_manifest(tmp_path):
    for name, largest in (("large", 127), ("small", 63)):
        weights = np.full((64, 32), largest, np.int8)
        want = compiled(tmp_path, name, QUANTISED, weights, x := normal(4, 64), "cpu")
        (entry,) = Manifest.read(tmp_path / name).faster
        assert entry.session.needs == [VNNI] * (name == "large" and has_feature(VNNI))
        nodes = onnx.load(tmp_path / name / entry.session.model).graph.node
        assert "MatMulIntegerToFloat" in {node.op_type for node in nodes}
        for mode in ("whole", "operators"):
            session = graphkiln.load_session(tmp_path / name, mode=mode)
            np.testing.assert_allclose(session.run(None, {"x": x})[0], want, atol=1e-3)
