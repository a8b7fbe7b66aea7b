"""Call onnx's version converter in such a way that Ctrl-C stops it.

Its time grows with the square of the nodes, and Python handles no signal, on any thread, until it
returns. A large graph is therefore converted in a child process.
"""

import subprocess
import sys

import onnx

from graphkiln.ir import protos

_MOST_NODES_HERE = 5000
_PROGRAM = """
import sys, onnx
model = onnx.ModelProto.FromString(sys.stdin.buffer.read())
converted = onnx.version_converter.convert_version(model, int(sys.argv[1]))
sys.stdout.buffer.write(converted.SerializeToString())
"""


def convert(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """The model at `opset`. Its errors have many types."""
    if sum(len(body.node) for body in protos.bodies(model)) <= _MOST_NODES_HERE:
        return onnx.version_converter.convert_version(model, opset)
    command = [sys.executable, "-P", "-c", _PROGRAM, str(opset)]
    child = subprocess.run(
        command, input=model.SerializeToString(), capture_output=True, check=False
    )
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        raise RuntimeError(lines[-1] if lines else f"exit status {child.returncode}")
    return onnx.ModelProto.FromString(child.stdout)
