"""What each operator does with the last bits of its operands. One that is not listed sees them."""

import enum
from collections.abc import Sequence

import onnx_ir as ir

from graphkiln.ir.operators import MEASURING, REDUCTIONS, UNARY, VIEWS


class Role(enum.Enum):
    """How an operator's results depend on its data operands."""

    STEP = enum.auto()
    """They may jump: it compares, rounds, indexes or branches, or nothing is known of it."""
    BLIND = enum.auto()
    """They depend on shapes and types alone, or on whether a number is finite."""
    MOVE = enum.auto()
    """Each is an element of an operand."""
    CLAMP = enum.auto()
    """Each is an element of an operand, or a bound."""
    ARITHMETIC = enum.auto()
    """Each is a continuous function of one element of each operand."""
    SUM = enum.auto()
    """Each is a continuous function of many elements of the first operand."""
    LAYER = enum.auto()
    """Each is made of sums of products, as in a matmul."""


FINITENESS_TESTS = frozenset({"IsInf", "IsNaN"})
INTEGER_LAYERS = frozenset({"ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits"})

_JUMPING = {"Ceil", "Floor", "Round", "Shrink", "Sign", "ThresholdedRelu"}
# The last bit of a large angle is a large part of its sine. The inverses end in NaN at 1.
_JUMPING |= {"Acos", "Acosh", "Asin", "Atanh", "Cos", "Sin", "Tan"}

_STANDARD = {
    Role.BLIND: MEASURING | FINITENESS_TESTS | {"EyeLike", "RandomNormalLike", "RandomUniformLike"},
    Role.MOVE: VIEWS
    | {"CenterCropPad", "Compress", "Concat", "ConcatFromSequence", "DepthToSpace", "Dropout"}
    | {"Expand", "Gather", "GatherElements", "GatherND", "GlobalMaxPool", "Identity", "MaxPool"}
    | {"Optional", "OptionalGetElement", "ReduceMax", "ReduceMin", "ReverseSequence", "Scatter"}
    | {"ScatterElements", "ScatterND", "SequenceAt", "SequenceConstruct", "SequenceErase"}
    | {"SequenceInsert", "Slice", "SpaceToDepth", "Split", "SplitToSequence", "Tile", "Transpose"}
    | {"Cast", "CastLike", "Trilu"},
    Role.CLAMP: {"Clip", "HardSigmoid", "Max", "Min", "Pad", "Where"},
    Role.ARITHMETIC: (UNARY - _JUMPING - {"HardSigmoid"})
    | {"Add", "BatchNormalization", "DequantizeLinear", "Div", "Mean", "Mul", "PRelu", "Pow"}
    | {"Resize", "RotaryEmbedding", "Sub", "Sum", "Upsample"},
    Role.SUM: (REDUCTIONS - {"ReduceMax", "ReduceMin"})
    | {"AveragePool", "Col2Im", "CumSum", "DFT", "GlobalAveragePool", "GlobalLpPool", "GridSample"}
    | {"GroupNormalization", "InstanceNormalization", "LRN", "LayerNormalization", "LogSoftmax"}
    | {"LpNormalization", "LpPool", "MeanVarianceNormalization", "RMSNormalization", "RoiAlign"}
    | {"STFT", "SimplifiedLayerNormalization", "Softmax"},
    Role.LAYER: {"ConvInteger", "MatMulInteger"}
    | {"Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"},
}
_MICROSOFT = {
    Role.ARITHMETIC: {"BiasGelu", "FastGelu", "Gelu", "QuickGelu", "RotaryEmbedding"},
    Role.SUM: {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"},
    Role.LAYER: {"Attention", "FusedConv", "FusedGemm", "FusedMatMul", "GroupQueryAttention"}
    | {"MatMulIntegerToFloat", "MatMulNBits", "MultiHeadAttention"},
}
_ROLES = {
    (domain, op_type): role
    for domain, table in (("", _STANDARD), ("com.microsoft", _MICROSOFT))
    for role, op_types in table.items()
    for op_type in op_types
}

# The operands that are data, where others are indices, sizes, coordinates or conditions.
_DATA = {
    **dict.fromkeys(_STANDARD[Role.MOVE] | REDUCTIONS, (0,)),
    **dict.fromkeys(("CumSum", "GridSample", "Pow", "Resize", "RoiAlign", "Upsample"), (0,)),
    **dict.fromkeys(("Pad", "Scatter", "ScatterElements", "ScatterND"), (0, 2)),
    **dict.fromkeys(("Concat", "SequenceConstruct")),
    "SequenceInsert": (0, 1),
    "Where": (1, 2),
}
_WIDE_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def role_of(node: ir.Node, cast_to: int | None) -> Role:
    """The node's role. `cast_to` is the type that it casts to, if it does and that is known."""
    if node.op_type in ("Cast", "CastLike") and cast_to not in _WIDE_FLOATS:
        return Role.STEP
    if node.op_type == "MaxPool" and any(value.name for value in node.outputs[1:]):
        return Role.STEP
    return _ROLES.get((node.domain, node.op_type), Role.STEP)


def data_operands(node: ir.Node) -> Sequence[ir.Value]:
    """The operands to which the node's role applies."""
    indices = _DATA.get(node.op_type)
    return [
        value
        for index, value in enumerate(node.inputs)
        if value is not None and (indices is None or index in indices)
    ]


def control_operands(node: ir.Node) -> Sequence[ir.Value]:
    """The other operands, with which the results may jump whatever the role is."""
    indices = _DATA.get(node.op_type)
    if indices is None or node.op_type == "CastLike":
        return ()
    return [v for index, v in enumerate(node.inputs) if v is not None and index not in indices]
