"""Whether a node that a rule asks for will run.

ONNX Runtime is offered the node alone. Its own list of kernels leaves out the operators that it
expands, and asking for that list crashes some builds that have further providers.
"""

import functools
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from graphkiln.ir.operators import Signature, find_signature
from graphkiln.ort import kernels
from graphkiln.ort.session import OrtError, open_plain

_USUAL_TYPES = (ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL, ir.DataType.UINT8)
_ANY_VALUE = {ir.AttributeType.INT: 1, ir.AttributeType.INTS: [1], ir.AttributeType.FLOAT: 1.0}


def runs(signature: Signature, version: int, dtypes: Sequence[ir.DataType | None]) -> bool:
    """Whether the CPU runs an operator on inputs of these types in a graph of that opset."""
    return any(dtypes) and _opens(signature.schema.name, version, tuple(dtypes))


@functools.cache
def _opens(op_type: str, version: int, dtypes: tuple[ir.DataType | None, ...]) -> bool:
    signature = find_signature("", op_type, version)
    assert signature is not None
    formals = signature.schema.inputs
    given = [(formals[min(index, len(formals) - 1)], dtype) for index, dtype in enumerate(dtypes)]
    bound = {formal.type_str: dtype for formal, dtype in given if dtype is not None}
    outputs = [f"y{index}" for index in range(max(signature.schema.min_output, 1))]
    graph = onnx.GraphProto(name="probe", output=[onnx.ValueInfoProto(name=y) for y in outputs])
    node = graph.node.add(op_type=op_type, output=outputs)
    for index, (formal, dtype) in enumerate(given):
        if dtype is None and formal.option != onnx.defs.OpSchema.FormalParameterOption.Optional:
            usual = (each for each in _USUAL_TYPES if kernels.type_name(each) in formal.types)
            dtype = bound.get(formal.type_str) or next(usual, None)
        node.input.append("" if dtype is None else f"x{index}")
        if dtype is not None:
            graph.input.append(onnx.helper.make_tensor_value_info(node.input[-1], dtype, None))
    for name in signature.required_attributes:
        value = _ANY_VALUE.get(signature.attribute_types[name], "")
        node.attribute.append(onnx.helper.make_attribute(name, value))
    imports = [onnx.helper.make_opsetid("", version)]
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=imports)
    try:
        open_plain(model.SerializeToString(), threads=1)
    except OrtError as error:
        # A kernel that objects to the made-up attributes is there.
        return "Exception during initialization" in str(error)
    return True
