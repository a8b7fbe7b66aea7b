"""Digests of a graph's structure, which leave out the names and notes that a writer makes up."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx

from graphkiln.ir import protos
from graphkiln.ir.read import read_proto


def structure_digest(path: Path, counts: Callable[[onnx.TensorProto], bool]) -> str:
    """Cover operators, wiring, attributes, the interface, and the type and shape of each tensor.

    The values of a tensor are covered if it is small and it `counts`.
    """
    model = read_proto(path)
    for tensor in protos.tensors(model):
        if protos.is_external(tensor) or not counts(tensor):
            name, dims, data_type = tensor.name, tensor.dims, tensor.data_type
            tensor.CopyFrom(onnx.TensorProto(name=name, dims=dims, data_type=data_type))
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
