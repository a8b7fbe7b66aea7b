"""Carry sparse tensors through onnx-ir, which drops or refuses them.

Each travels as text in an attribute. Rules see a Constant whose value they cannot read.
"""

import base64

import numpy as np
import onnx
from onnx import numpy_helper

from graphkiln.ir import protos
from graphkiln.ir.tensors import chunks

_INITIALIZER = "sparse initializer"
_ATTRIBUTE = "sparse attribute "


def hide(model: onnx.ModelProto) -> None:
    """Replace the sparse tensors of `model` with attributes that `restore` understands."""
    for attribute in (each for node in protos.nodes(model) for each in node.attribute):
        if attribute.HasField("sparse_tensor") or attribute.sparse_tensors:
            for tensor in (attribute.sparse_tensor, *attribute.sparse_tensors):
                _make_whole(tensor)
            attribute.CopyFrom(_as_text(_ATTRIBUTE + attribute.name, attribute))
    for body in protos.bodies(model):
        if isinstance(body, onnx.GraphProto) and body.sparse_initializer:
            inputs = {value.name for value in body.input}
            for tensor in body.sparse_initializer:
                _make_whole(tensor)
                if tensor.values.name in inputs:  # Only an initializer can be an input's default.
                    body.initializer.append(_dense(tensor))
                else:
                    node = onnx.NodeProto(op_type="Constant", output=[tensor.values.name])
                    node.attribute.append(_as_text(_INITIALIZER, tensor))
                    body.node.insert(0, node)
            del body.sparse_initializer[:]


def restore(model: onnx.ModelProto) -> None:
    """Undo `hide`."""
    for body in protos.bodies(model):
        hidden = []
        for index, node in enumerate(body.node):
            for attribute in node.attribute:
                if attribute.name.startswith(_ATTRIBUTE):
                    attribute.ParseFromString(base64.b64decode(attribute.s))
                elif attribute.name == _INITIALIZER and isinstance(body, onnx.GraphProto):
                    tensor = body.sparse_initializer.add()
                    tensor.ParseFromString(base64.b64decode(attribute.s))
                    tensor.values.name = node.output[0]
                    hidden.append(index)
        for index in reversed(hidden):
            del body.node[index]


def _make_whole(tensor: onnx.SparseTensorProto) -> None:
    for part in filter(protos.is_external, (tensor.values, tensor.indices)):
        part.raw_data = b"".join(chunks(protos.span_of(part)))
        protos.drop_reference(part)


def _as_text(
    name: str, message: onnx.AttributeProto | onnx.SparseTensorProto
) -> onnx.AttributeProto:
    return onnx.helper.make_attribute(name, base64.b64encode(message.SerializeToString()))


def _dense(tensor: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = numpy_helper.to_array(tensor.values), numpy_helper.to_array(tensor.indices)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    if indices.ndim == 1:
        dense.flat[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return numpy_helper.from_array(dense, tensor.values.name)
