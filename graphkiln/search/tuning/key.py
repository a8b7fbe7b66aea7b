"""Name what decides the outcome of tuning, so that new weights need no new races."""

import hashlib
import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from graphkiln import targets
from graphkiln.ir import protos
from graphkiln.ir.read import read_proto
from graphkiln.options import Options
from graphkiln.version import compiler_version

_IRRELEVANT = {"dump_ir", "max_error", "precision", "require_verified", "tune_seconds"}
# Tensors of these types are sizes, axes and conditions: a part of the graph, not weights.
_STRUCTURAL = (onnx.TensorProto.INT64, onnx.TensorProto.BOOL)


def tuning_key(model: Path, samples: Sequence[Path], options: Options) -> str:
    """Equal for the same graph, shapes of samples, options, threads, CPU model and versions."""
    parts = [
        _graph_digest(read_proto(model)),
        [_shapes(sample) for sample in samples],
        options.model_dump(mode="json", exclude=_IRRELEVANT),
        options.threads or os.cpu_count(),
        cpu_model(),
        repr(targets.resolve(options.target).fingerprint),
        compiler_version(),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def cpu_model() -> list[str]:
    """What the first processor is. Virtual machines give many models the same name."""
    fields = ("model name", "cpu family", "model", "cache size", "CPU implementer", "CPU part")
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return [platform.machine(), platform.processor()]
    return [line for line in first.splitlines() if line.partition(":")[0].strip() in fields]


def _shapes(sample: Path) -> dict[str, object]:
    with np.load(sample, allow_pickle=False) as arrays:
        return {name: arrays[name].shape for name in arrays}


def _graph_digest(model: onnx.ModelProto) -> str:
    """A digest that leaves out weights, and the names and notes that an exporter makes up."""
    for tensor in protos.tensors(model):
        outline = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, name=tensor.name)
        if tensor.data_type not in _STRUCTURAL or protos.is_external(tensor):
            tensor.CopyFrom(outline)
    numbers: dict[str, int] = {"": 0}

    def numbered(names: Sequence[str]) -> list[int]:
        return [numbers.setdefault(name, len(numbers)) for name in names]

    parts: list[object] = [sorted((each.domain, each.version) for each in model.opset_import)]
    for body in protos.bodies(model):
        for node in body.node:
            attributes = sorted(map(_attribute, node.attribute))
            wiring = numbered(node.input), numbered(node.output)
            parts.append((node.domain, node.op_type, wiring, attributes))
        if isinstance(body, onnx.GraphProto):
            ends = (*body.input, *body.output)
            parts.append([(numbered([end.name]), end.type.SerializeToString()) for end in ends])
            parts.append(sorted((numbered([t.name]), _unnamed(t)) for t in body.initializer))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _attribute(attribute: onnx.AttributeProto) -> tuple[str, bytes]:
    if attribute.HasField("g") or attribute.graphs:  # Subgraphs are bodies of their own.
        return attribute.name, b""
    is_tensor = attribute.HasField("t")
    return attribute.name, _unnamed(attribute.t) if is_tensor else attribute.SerializeToString()


def _unnamed(tensor: onnx.TensorProto) -> bytes:
    for field in ("name", "doc_string", "metadata_props"):
        tensor.ClearField(field)
    return tensor.SerializeToString()
