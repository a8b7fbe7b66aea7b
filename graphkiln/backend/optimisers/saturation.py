"""Keep integer kernels exact on every CPU.

Without VNNI, x86 multiplies uint8 by int8 and adds the products in pairs, in 16 bits, where they
saturate. Weights within 64 of zero are safe, and so are unsigned ones, which are slower.
"""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from graphkiln.backend.optimisers.quantised import DQ, LAYERS, Q, may_make_unsigned
from graphkiln.backend.optimisers.subject import Subject, follower, numbers, source
from graphkiln.ir import walk
from graphkiln.ir.operators import constant, operand
from graphkiln.runtime.host import is_x86, saturates

_SAFE_WEIGHT = 64
# Each kernel's operands: its weights, and their zero point.
_WEIGHTS = {
    "ConvInteger": [(1, 3)],
    DQ: [(0, 2)],
    "DynamicQuantizeLSTM": [(1, 9), (2, 11)],
    "DynamicQuantizeMatMul": [(1, 3)],
    "MatMulInteger": [(1, 3)],
    "MatMulIntegerToFloat": [(1, 5)],
    "QAttention": [(1, 7)],
    "QGemm": [(3, 5)],
    "QLinearConv": [(3, 5)],
    "QLinearMatMul": [(3, 5)],
}
# ONNX Runtime makes the weights of QLinearMatMul unsigned only below this opset.
_NEWER_MATMUL = 21


class Remedy(NamedTuple):
    """What a session must do about kernels that would saturate."""

    makes_weights_unsigned: bool = False
    """ONNX Runtime does so as it optimises."""
    may_fuse: bool = True
    """Whether float operators between grids may become integer kernels on every CPU."""
    needs_vnni: bool = False


def remedy(s: Subject, *, for_any_cpu: bool) -> Remedy:
    """For a graph that is optimised on this host, or else on any."""
    is_possible = may_make_weights_unsigned(s)
    written = [
        is_possible and _is_converted(s, node, weights, zero)
        for node, weights, zero in _large_weights(s)
        if node.op_type != DQ
    ]
    fused = [
        (is_possible and _is_converted(s, grid, *grid.inputs[:1], operand(grid, 2)))
        or _is_made_unsigned(s, grid)
        for layer in s.nodes(*LAYERS)
        if source(layer.inputs[0], DQ) and (grid := source(layer.inputs[1], DQ))
        if _is_large(s, grid.inputs[0])
    ]
    if saturates():
        # The original's own kernels saturate here too, and theirs are the verified results.
        return Remedy(is_possible and any(fused), all(fused))
    if for_any_cpu:
        return Remedy(is_possible and any(written + fused), all(fused), not all(written))
    return Remedy(needs_vnni=is_x86() and bool(written or fused))


def may_make_weights_unsigned(s: Subject) -> bool:
    """It names each copy after its original, so it cannot make two; and adds one zero point."""
    for node, weights, zero in _large_weights(s):
        if weights is None or constant(weights) is None:
            continue
        readers = [walk.consumer_count(value) for value in (weights, zero) if value]
        if node.op_type == DQ:  # It is repeated for each reader.
            result = node.outputs[0]
            readers.append(walk.consumer_count(result) + result.is_graph_output())
            if zero is None and s.fact(node.inputs[1]).shape not in ((), (1,)):
                return False
        if max(readers) > 1 or weights.graph is not node.graph:
            return False
    return True


def _large_weights(s: Subject) -> Iterator[tuple[ir.Node, ir.Value | None, ir.Value | None]]:
    for node in s.nodes(*_WEIGHTS):
        for weights, zero in _WEIGHTS[node.op_type]:
            if _is_large(s, operand(node, weights)):
                yield node, operand(node, weights), operand(node, zero)


def _is_large(s: Subject, weights: ir.Value | None) -> bool:
    if (data := numbers(weights)) is None:
        return s.fact(weights).dtype in (ir.DataType.INT8, None)
    is_signed = s.fact(weights).dtype == ir.DataType.INT8 and data.size > 0
    return is_signed and bool(data.min() < -_SAFE_WEIGHT or data.max() > _SAFE_WEIGHT)


def _is_converted(s: Subject, node: ir.Node, *operands: ir.Value | None) -> bool:
    is_newer = node.op_type == "QLinearMatMul" and s.model.opset_imports[""] >= _NEWER_MATMUL
    is_stored = all(constant(value) is not None for value in operands if value)
    return is_stored and not is_newer and node.op_type != "ConvInteger"


def _is_made_unsigned(s: Subject, dq: ir.Node) -> bool:
    """Whether it is the only reader of a QuantizeLinear with its own single zero point."""
    q, zero = source(dq.inputs[0], Q), numbers(operand(dq, 2))
    if q is None or follower(q, DQ) is None or len(dq.outputs[0].uses()) > 1 or zero is None:
        return False
    own = numbers(operand(q, 2))
    return (
        may_make_unsigned(s)
        and own is not None
        and own.size == zero.size == 1
        and bool(own == zero)
    )
