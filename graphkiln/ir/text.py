"""Print a model for people to read."""

import onnx
import onnx_ir as ir

from graphkiln.ir import protos
from graphkiln.ir.save import to_proto


def to_text(model: ir.Model) -> str:
    """The model in ONNX's text syntax. Large tensors show their type and shape, not their data."""
    proto = to_proto(model)
    for tensor in filter(protos.is_external, protos.tensors(proto)):
        del tensor.external_data[:]
        tensor.external_data.add(key="location", value="omitted")
    return onnx.printer.to_text(proto) + "\n"
