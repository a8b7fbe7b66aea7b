"""Guards of the optimisers that fuse a matmul with its neighbours."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from graphkiln.analysis.exactness import Change
from graphkiln.analysis.shapes import dims
from graphkiln.backend.optimisers.subject import (
    FLOATS,
    Subject,
    follower,
    other_operand,
    scalar,
    source,
)

_MATMULS = ("FusedMatMul", "MatMul")
_CURVES = ("Elu", "HardSigmoid", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh")
# A factor beyond this may be what keeps the sums within the range of a float.
_MAX_SCALE = 2**14


def may_fuse_activations(s: Subject) -> bool:
    """A fused activation may round differently."""
    sums = filter(None, (follower(matmul, "Add") for matmul in s.nodes("MatMul")))
    curves = (follower(node, *_CURVES) for node in (*s.nodes("Gemm"), *sums))
    return not any(s.shows(curve) for curve in curves if curve)


def may_fuse_biases(s: Subject) -> bool:
    """A Gemm starts its sum with the bias, which cannot widen the result."""
    for matmul in s.nodes("MatMul"):
        if (add := follower(matmul, "Add")) is None or s.fact(matmul.inputs[1]).least_rank > 2:
            continue
        left, bias = s.fact(matmul.inputs[0]), other_operand(add, matmul)
        if s.fact(bias).least_rank > (2 if left.rank in (2, None) else 1):
            continue
        # Other ranks go through a Reshape, to which a size of 0 means something else.
        is_empty = 0 in (*(left.shape or ()), *(s.fact(matmul.inputs[1]).shape or ()))
        if is_empty or bias is matmul.outputs[0] or s.seem_alike(*add.inputs) or s.shows(add):
            return False
    return True


def may_fuse_scales(s: Subject) -> bool:
    """It moves factors behind the sum, and keeps their product as one float."""
    for matmul in s.nodes(*_MATMULS):
        total = 1.0
        for node, factor, scaled in _scalings(s, matmul):
            size = abs(scalar(factor) or math.inf)
            total *= size if node.op_type == "Mul" else 1 / size
            is_moderate = all(1 / _MAX_SCALE <= each <= _MAX_SCALE for each in (size, total))
            widens = s.fact(factor).least_rank > s.fact(scaled).least_rank
            if not is_moderate or widens or s.fact(scaled).dtype not in FLOATS:
                return False
            if s.shows(node, Change.ARITHMETIC) or s.shows(matmul, Change.ARITHMETIC):
                return False
    return True


def _scalings(s: Subject, matmul: ir.Node) -> Iterator[tuple[ir.Node, ir.Value, ir.Value | None]]:
    """Each Mul or Div by one number next to `matmul`, with the number and what it scales."""
    before = [source(value, "Div", "Mul") for value in matmul.inputs]
    for node in filter(None, [*before, follower(matmul, "Div", "Mul")]):
        for index in (1,) if node.op_type == "Div" else (0, 1):
            factor = node.inputs[index]
            if factor is not None and s.is_fixed(factor) and set(s.fact(factor).shape or ()) <= {1}:
                yield node, factor, node.inputs[1 - index]


def may_fuse_transposes(s: Subject) -> bool:
    """The kernel transposes wrongly beside a vector, and does not broadcast a batch it moves."""
    for matmul in s.nodes(*_MATMULS):
        operands = (cast.inputs[0] if (cast := source(v, "Cast")) else v for v in matmul.inputs)
        for transpose in filter(None, (source(value, "Transpose") for value in operands)):
            left, right = map(s.fact, matmul.inputs)
            order = s.attribute(transpose, "perm")
            if min(left.least_rank, right.least_rank) < 2 or left.dtype not in FLOATS:
                return False
            moves_batch = order is None or (len(order) > 2 and order[0] == 1)
            if moves_batch and (left.shape or (0,))[:-2] != (right.shape or (1,))[:-2]:
                return False
    return True


def may_sum_nothing(s: Subject, node: ir.Node) -> bool:
    """Whether a matmul's or a Gemm's inner axis may be empty while its result is not."""
    left, right = (s.fact(value).shape or () for value in node.inputs[:2])
    if node.attributes.get_int("transA"):
        left = left[::-1]
    if node.attributes.get_int("transB"):
        right = right[::-1]
    depths, sizes = (*left[-1:], *right[-2:-1]), (*left[:-1], *right[:-2], *right[1:][-1:])
    return not any(dims.at_least(depth - size, 0) for depth in depths for size in (1, *sizes))


def sums_are_never_empty(s: Subject) -> bool:
    """The fused kernel of older versions leaves its result unwritten if there is nothing to add."""
    for matmul in s.nodes(*_MATMULS):
        is_fused = any(_scalings(s, matmul)) or any(source(v, "Transpose") for v in matmul.inputs)
        if is_fused and may_sum_nothing(s, matmul):
            return False
    return True
