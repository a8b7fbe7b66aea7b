"""How freely each operator fuses. One that is not listed is opaque."""

import enum

import onnx_ir as ir

from graphkiln.ir.operators import BROADCASTING, REDUCTIONS, UNARY, VIEWS, Opset


class Kind(enum.IntEnum):
    """From the freest to the least free."""

    ELEMENTWISE = enum.auto()
    """Each output element comes from the input element at the same place."""
    BROADCAST = enum.auto()
    """The same, but an input may be repeated along axes."""
    INJECTIVE = enum.auto()
    """Each output element comes from an input element at some other place."""
    REDUCTION = enum.auto()
    CONV_LIKE = enum.auto()
    """It has loops of its own, at the end of which elementwise work can be done."""
    OPAQUE = enum.auto()


_OPERATORS = {
    Kind.ELEMENTWISE: UNARY | {"Cast", "CastLike", "Clip", "Dropout", "Identity", "IsInf", "IsNaN"},
    Kind.BROADCAST: BROADCASTING
    | {"BatchNormalization", "DequantizeLinear", "Expand", "PRelu", "QuantizeLinear"},
    Kind.INJECTIVE: VIEWS
    | {"Concat", "DepthToSpace", "Gather", "GatherElements", "GatherND", "Pad", "Resize", "Slice"}
    | {"SpaceToDepth", "Split", "Tile", "Transpose", "Trilu", "Upsample"},
    Kind.REDUCTION: REDUCTIONS
    | {"ArgMax", "ArgMin", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"},
    Kind.CONV_LIKE: {"AveragePool", "Conv", "ConvInteger", "ConvTranspose", "Einsum", "Gemm"}
    | {"LpPool", "MatMul", "MatMulInteger", "MaxPool", "QLinearConv", "QLinearMatMul"},
}
_KINDS = {op_type: kind for kind, op_types in _OPERATORS.items() for op_type in op_types}


def kind_of(node: ir.Node, opset: Opset) -> Kind:
    """The node's kind. One that trains or draws random numbers is opaque."""
    if node.domain or node.op_type not in _KINDS or not opset.is_pure(node):
        return Kind.OPAQUE
    trains = node.op_type == "BatchNormalization" and len(node.outputs) > 1
    return Kind.OPAQUE if trains or not any(v.name for v in node.outputs) else _KINDS[node.op_type]
