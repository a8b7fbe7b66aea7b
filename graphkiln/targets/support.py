"""Ask a provider what it runs. Nothing here lists operators: the answers are ONNX Runtime's own."""

from pathlib import Path

import numpy as np
import onnx

from graphkiln.ir.tensors import Array
from graphkiln.ort.session import OrtError, open_recording
from graphkiln.runtime.manifest import SessionSpec
from graphkiln.targets.target import Target

LAYER, HOST_LAYER = "layer_ann", "cpu"
"""The key and the value in a node's metadata that put it on the CPU, given `LAYER_CONFIG`.

Unlike WebGPU's `forceCpuNodeNames`, this is the same for every provider, and is saved in the graph.
"""
LAYER_CONFIG = {"session.layer_assignment_settings": f"cpu(={HOST_LAYER})"}

_TRIAL = """<ir_version: 8, opset_import: ["" : 13]>
    trial (float[2,2] x) => (float[2,2] y) { [square] s = MatMul(x, x)  [add] y = Add(s, x) }"""

_CONVOLUTION = """<ir_version: 8, opset_import: ["" : 13]>
    trial (float[1,1,2,2] x) => (float[1,1,1,1] y) { [square] y = Conv(x, x) }"""


def nodes_on_cpu(model: onnx.ModelProto, spec: SessionSpec) -> set[str]:
    """Open `model`, and read from ONNX Runtime's record which of its nodes are on the CPU."""
    return open_recording(Path(), spec, model.SerializeToString()).nodes_on_cpu()


def try_out(target: Target) -> None:
    """Raise `OrtError` unless the device itself computes a small model, and rightly."""
    x = np.array([[1, 2], [3, 4]], np.float32)
    _compute(target, _TRIAL, x, x @ x + x)


def try_convolution(target: Target) -> None:
    """The same for a Conv, whose library a provider may load only when it meets the first."""
    x = np.array([[[[1, 2], [3, 4]]]], np.float32)
    _compute(target, _CONVOLUTION, x, np.sum(x * x, keepdims=True))


def _compute(target: Target, text: str, x: Array, expected: Array) -> None:
    graph = onnx.parser.parse_model(text).SerializeToString()
    session = open_recording(Path(), target.spec(), graph)
    if session.nodes_on_cpu() or not np.allclose(session.run(None, {"x": x})[0], expected):
        raise OrtError(f"{target.fingerprint.provider} does not compute a trial model")


def can_pin(target: Target) -> bool:
    """Whether one session on the target leaves to the CPU what is marked for it."""
    model = onnx.parser.parse_model(_TRIAL)
    model.graph.node[1].metadata_props.add(key=LAYER, value=HOST_LAYER)
    return nodes_on_cpu(model, target.spec().with_config(LAYER_CONFIG)) == {"add"}
