"""Carry map types through onnx-ir, which refuses them. Classifiers from scikit-learn return maps.

A map travels as a sequence, which no rule takes for a tensor, with its real type as its denotation.
"""

import base64
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from graphkiln.ir import protos

_MARK = "graphkiln map "


def hide(model: onnx.ModelProto) -> None:
    """Replace the map types in `model` with ones that `restore` understands."""
    for declared in _types(model):
        if declared.HasField("map_type"):
            text = base64.b64encode(declared.SerializeToString()).decode()
            element = declared.map_type.value_type.tensor_type.elem_type or onnx.TensorProto.FLOAT
            declared.sequence_type.elem_type.tensor_type.elem_type = element
            declared.denotation = _MARK + text


def restore(model: onnx.ModelProto) -> None:
    """Undo `hide`."""
    for declared in _types(model):
        if declared.denotation.startswith(_MARK):
            declared.CopyFrom(_hidden(declared.denotation))


def key_type(value: ir.Value) -> ir.DataType | None:
    """The type of the keys of `value`, if it is a map."""
    denotation = (value.type and value.type.denotation) or ""
    if not denotation.startswith(_MARK):
        return None
    return ir.DataType(_hidden(denotation).map_type.key_type)


def _hidden(denotation: str) -> onnx.TypeProto:
    return onnx.TypeProto.FromString(base64.b64decode(denotation.removeprefix(_MARK)))


def _types(model: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    """Every declared type, and those nested in it."""
    for body in protos.bodies(model):
        values = [*body.value_info]
        if isinstance(body, onnx.GraphProto):
            values += [*body.input, *body.output]
        for value in values:
            declared = value.type
            yield declared
            while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
                declared = getattr(declared, kind).elem_type
                yield declared
