"""Tell whether two attributes are the same."""

import struct
from collections.abc import Hashable

import onnx_ir as ir

from graphkiln.ir import tensors

_A = ir.AttributeType

WINDOWED = frozenset(
    {"AveragePool", "Conv", "ConvInteger", "ConvTranspose", "LpPool", "MaxPool", "QLinearConv"}
)
FILLINGS = {"dilations": 1, "output_padding": 0, "pads": 0, "strides": 1}
"""What each element of these attributes of `WINDOWED` operators is if they are left out."""


def attribute_key(attribute: ir.Attr) -> Hashable:
    """A key that attributes share only if their bits are the same. No subgraph shares one."""
    if attribute.is_ref():
        return "reference", attribute.ref_attr_name
    match attribute.type:
        case _A.INT | _A.STRING | _A.INTS | _A.STRINGS:
            key: Hashable = attribute.value
            return key
        case _A.FLOAT:
            return struct.pack("d", attribute.value)
        case _A.FLOATS:
            return struct.pack(f"{len(attribute.value)}d", *attribute.value)
        case _A.TENSOR:
            return tensors.identity(attribute.value)
        case _A.TENSORS:
            return tuple(map(tensors.identity, attribute.value))
        case _A.TYPE_PROTO | _A.TYPE_PROTOS:
            return repr(attribute.value)
    return id(attribute)
