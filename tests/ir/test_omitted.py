"""In a process of its own, as ONNX Runtime kills the one that optimises an unnamed bias."""

import subprocess
import sys

import pytest

from tests.graphs import normal, write

HEAD = '<ir_version: 8, opset_import: ["" : 17, "f" : 1]> g (float[2,4] x) => (float[2,4] y)'
FUNCTION = (
    '<domain: "f", opset_import: ["" : 17]> N (a, s, b) => (c) { c = LayerNormalization (a, s, b) }'
)
SCRIPT = """
import sys, graphkiln, onnxruntime
for model in sys.argv[1:]:
    print(graphkiln.compile(model, model + ".out", native=False, threads=1).summary.verdict)
    onnxruntime.InferenceSession(model + ".out/model.onnx")
"""


@pytest.mark.slow
def test_a_bias_without_a_name_is_left_out(tmp_path):
    bodies = '{ y = LayerNormalization (x, g, "") }', "{ y = f.N (x, g) }" + FUNCTION
    models = [write(tmp_path / f"{n}.onnx", HEAD + b, g=normal(4)) for n, b in enumerate(bodies)]
    done = subprocess.run([sys.executable, "-c", SCRIPT, *models], capture_output=True, check=False)
    assert (done.returncode, done.stdout.split()) == (0, [b"verified"] * 2), done.stderr
