"""Facts about ONNX Runtime's own quantised operators, for which onnx has no schema."""

import onnx_ir as ir

from graphkiln.analysis.shapes.fact import Fact, broadcast_shapes
from graphkiln.analysis.shapes.site import Site

_INTEGER_MATMULS = "DynamicQuantizeMatMul", "MatMulIntegerToFloat"


def infer(site: Site) -> list[Fact]:
    """The node's result if it is one of those, and a matmul has a matrix; or else nothing."""
    node = site.node
    if node.domain != "com.microsoft" or len(site.inputs) < 3:
        return []
    left, weights, scales = site.inputs[:3]
    if node.op_type in ("QLinearAdd", "QLinearMul") and len(site.inputs) > 3:
        return [Fact(left.dtype, broadcast_shapes([left.shape, site.inputs[3].shape]))]
    if node.op_type in ("QLinearLeakyRelu", "QLinearSigmoid"):
        return [Fact(left.dtype, left.shape)]
    if node.op_type == "QLinearConcat":  # The result's grid comes before the inputs.
        return _of_rank(site, site.inputs[2])
    if not left.shape:
        return []
    if node.op_type == "QLinearGlobalAveragePool" and "channels_last" not in _set(node):
        return [Fact(left.dtype, (*left.shape[:2], *[1] * (len(left.shape) - 2)))]
    if node.op_type in ("QLinearAveragePool", "QLinearGlobalAveragePool"):
        return _of_rank(site, left)
    if node.op_type == "MatMulNBits":
        count = node.attributes.get("N")
        if count is not None and not count.is_ref() and count.type == ir.AttributeType.INT:
            return [Fact(left.dtype, (*left.shape[:-1], count.value))]
    elif node.op_type in _INTEGER_MATMULS and weights.shape and len(weights.shape) == 2:
        return [Fact(scales.dtype, (*left.shape[:-1], weights.shape[1]))]
    return []


def _of_rank(site: Site, like: Fact) -> list[Fact]:
    return [] if like.rank is None else [Fact(like.dtype, site.unknown_shape(like.rank))]


def _set(node: ir.Node) -> set[str]:
    """The attributes that may be other than 0."""
    return {name for name, each in node.attributes.items() if each.is_ref() or each.value}
