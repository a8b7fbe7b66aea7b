"""Ask a provider what it runs. Nothing here lists operators: the answers are ONNX Runtime's own."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from graphkiln.runtime.manifest import SessionSpec
from graphkiln.runtime.opening import ProviderError, open_model, session_options
from graphkiln.runtime.providers import CPU_PROVIDER
from graphkiln.targets.target import Target

LAYER, HOST_LAYER = "layer_ann", "cpu"
"""The key and the value in a node's metadata that put it on the CPU, given `LAYER_CONFIG`."""
LAYER_CONFIG = {"session.layer_assignment_settings": f"cpu(={HOST_LAYER})"}

_TRIAL = """<ir_version: 8, opset_import: ["" : 13]>
    trial (float[2,2] x) => (float[2,2] y) { [square] s = MatMul(x, x)  [add] y = Add(s, x) }"""


def plain_spec(target: Target, model: str = "") -> SessionSpec:
    """How to open `model` on the target just as it is."""
    provider = target.fingerprint.provider
    if provider == CPU_PROVIDER:
        return SessionSpec(model, "ORT_DISABLE_ALL", [provider], [{}])
    options = [dict(target.provider_options), {}]
    return SessionSpec(model, "ORT_DISABLE_ALL", [provider, CPU_PROVIDER], options)


def recording(model: Path | onnx.ModelProto, spec: SessionSpec) -> ort.InferenceSession:
    """Open a session that records where it puts its nodes."""
    options = session_options(spec, threads=1)
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_session_config_entry("session.disable_prepacking", "1")
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    return open_model(source, spec, options)


def recorded_on_cpu(session: ort.InferenceSession) -> set[str]:
    """The names of the nodes, in subgraphs too, that such a session has on the CPU."""
    return {
        node.name
        for group in session.get_provider_graph_assignment_info()
        if group.ep_name == CPU_PROVIDER
        for node in group.get_nodes()
    }


def nodes_on_cpu(model: Path | onnx.ModelProto, spec: SessionSpec) -> set[str]:
    """Open `model`, and read that from ONNX Runtime's record."""
    return recorded_on_cpu(recording(model, spec))


def try_out(target: Target) -> None:
    """Raise an error unless the device itself computes a small model, and rightly."""
    session = recording(onnx.parser.parse_model(_TRIAL), plain_spec(target))
    x = np.array([[1, 2], [3, 4]], np.float32)
    if recorded_on_cpu(session) or not np.array_equal(session.run(None, {"x": x})[0], x @ x + x):
        raise ProviderError(f"{target.fingerprint.provider} does not compute a trial model")


def can_pin(target: Target) -> bool:
    """Whether one session on the target leaves to the CPU what is marked for it."""
    model = onnx.parser.parse_model(_TRIAL)
    model.graph.node[1].metadata_props.add(key=LAYER, value=HOST_LAYER)
    return nodes_on_cpu(model, replace(plain_spec(target), config=LAYER_CONFIG)) == {"add"}
