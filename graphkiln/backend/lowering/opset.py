"""Raise a session graph's opset, where that is certain to change no result.

onnx's version converter is trusted only with the operators listed here. With others it may pick
other elements (a nearest Resize) on sizes that verification never tries.
"""

import contextlib

from graphkiln.errors import GraphkilnError
from graphkiln.ir import walk
from graphkiln.ir.load import Loaded
from graphkiln.ir.operators import (
    BROADCASTING,
    REDUCTIONS,
    UNARY,
    VIEWS,
    find_signature,
    is_same_in,
)
from graphkiln.rewrite import prepare

# Since opset 7 these have only gained types and attributes, or had an attribute become an input.
_SAME_MEANING = frozenset(
    (UNARY | BROADCASTING | REDUCTIONS | VIEWS)
    | {"ArgMax", "ArgMin", "AveragePool", "Cast", "Clip", "Concat", "Constant", "Conv"}
    | {"ConvTranspose", "CumSum", "DepthToSpace", "DequantizeLinear", "Expand", "Gather"}
    | {"GatherElements", "GatherND", "Gemm", "GRU", "Identity", "If", "IsNaN", "LogSoftmax", "Loop"}
    | {"LRN", "LSTM", "MatMul", "MaxPool", "NonMaxSuppression", "NonZero", "PRelu", "Pad"}
    | {"QuantizeLinear", "RNN", "ScatterElements", "ScatterND", "Shape", "Size", "Slice", "Softmax"}
    | {"SpaceToDepth", "Split", "Tile", "TopK", "Transpose"}
)
_SAME_MEANING_SINCE = {"BatchNormalization": 9, "Resize": 11}


def raised(loaded: Loaded, opset: int) -> Loaded:
    """The model at `opset` or later, or else as it is."""
    own = loaded.model.opset_imports.get("", 0)
    if not 0 < own < opset or loaded.model.functions:
        return loaded
    for op_type in {node.op_type for node in walk.model_nodes(loaded.model) if not node.domain}:
        is_untouched = find_signature("", op_type, own) and is_same_in("", op_type, own, opset)
        is_listed = op_type in _SAME_MEANING or own >= _SAME_MEANING_SINCE.get(op_type, opset)
        if not is_untouched and not is_listed:
            return loaded
    with contextlib.suppress(GraphkilnError):
        return prepare.upgrade(loaded, opset)
    return loaded
