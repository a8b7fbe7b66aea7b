"""Guards of the optimisers that fuse convolutions, and lay their channels out in blocks."""

import itertools

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.exactness import Change
from graphkiln.backend.optimisers.subject import FLOATS, Subject, follower, numbers, source
from graphkiln.ir import walk
from graphkiln.ir.operators import MEASURING

_CONVOLUTIONS = ("Conv", "FusedConv")
_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
# Their fused forms are other formulas. Those of Relu, LeakyRelu and Clip give the same bits.
_CURVES = ("HardSigmoid", "HardSwish", "Sigmoid", "Tanh")
_BOUNDED_BELOW = {*_CONVOLUTIONS, *_CURVES, *MEASURING, "Abs", "Exp", "Relu", "Softmax"}
_UNBOUNDED = {"If", "Log", "LogSoftmax", "Loop", "Reciprocal", "ReduceLogSum", "Scan"}
_SMALLEST_BLOCK, _LARGEST_BLOCK = 8, 16


def may_fuse_activations(s: Subject) -> bool:
    """A fused activation may round differently."""
    curves = (follower(conv, *_CURVES) for conv in s.nodes("Conv"))
    return not any(s.shows(curve) for curve in curves if curve)


def may_fuse_sums(s: Subject) -> bool:
    """The kernel adds in another order, and cannot broadcast."""
    for add in filter(None, (follower(conv, "Add") for conv in s.nodes("Conv"))):
        if s.fact(add.outputs[0]).rank in (4, None) and _has_one_rank(s, add):
            curve = follower(add, *_CURVES)
            if s.seem_alike(*add.inputs) or s.shows(add) or (curve and s.shows(curve)):
                return False
    return True


def may_block_channels(s: Subject) -> bool:
    """Blocked operators do not broadcast, order their sums anew, and pool from a finite start."""
    blocked = _blocked(s)
    for node in blocked:
        if node.op_type in ("Add", "Mul", "Sum"):
            if any(s.seem_alike(a, b) for a, b in itertools.combinations(node.inputs, 2)):
                return False
            is_reordered = any(source(value, *_CONVOLUTIONS) for value in node.inputs)
        elif node.op_type in ("GlobalMaxPool", "MaxPool"):
            if _may_be_minus_infinity(node.inputs[0]) or s.shows(node, Change.OVERFLOW):
                return False
            is_reordered = False
        elif node.op_type in _CONVOLUTIONS:
            if _tames_infinities(s, node) and not _follows_convolution(node):
                return False
            is_reordered = s.shows(node) and not _has_simple_weights(node)
        elif node.op_type in ("Resize", "Upsample"):
            is_reordered = s.attribute(node, "mode") != "nearest"
        else:
            is_reordered = node.op_type in ("BatchNormalization", *_CURVES, *_POOLS)
        if is_reordered and s.shows(node):
            return False
    return True


def _blocked(s: Subject) -> list[ir.Node]:
    """The nodes that may be blocked: convolutions, pools, and those that read only such nodes."""
    starts = {n for n in s.nodes(*_CONVOLUTIONS, *_POOLS) if _can_start(s, n)}
    found: dict[ir.Node, None] = {}
    for node in walk.nodes(s.model.graph) if starts else ():
        computed = [value for value in node.inputs if value is not None and not s.is_fixed(value)]
        follows = computed and all(value.producer() in found for value in computed)
        if node in starts or (follows and s.fact(node.outputs[0]).rank in (4, None)):
            found[node] = None
    return [node for node in found if not node.domain or node in starts]


def _can_start(s: Subject, node: ir.Node) -> bool:
    if node.op_type in _CONVOLUTIONS:
        return s.is_fixed(node.inputs[1]) and s.fact(node.inputs[1]).rank in (4, None)
    shape = s.believed(node.inputs[0])
    if shape is None or len(shape) != 4 or s.fact(node.inputs[0]).dtype not in (*FLOATS, None):
        return False
    return isinstance(shape[1], int) and not shape[1] % _SMALLEST_BLOCK


def _tames_infinities(s: Subject, conv: ir.Node) -> bool:
    """Whether an infinity gives finite results, but a NaN in the spare channels of a block."""
    columns = (s.fact(conv.inputs[1]).shape or (0,))[0]
    last = follower(conv, "BatchNormalization") or conv
    is_bounded = follower(last, "Clip", "HardSigmoid", "Sigmoid", "Tanh") is not None
    return is_bounded and not (isinstance(columns, int) and columns % _LARGEST_BLOCK == 0)


def _follows_convolution(node: ir.Node) -> bool:
    """After one, infinities come with both signs, and a second one makes NaNs of them anyway."""
    pending, seen = [node], set()
    while pending:
        for before in filter(None, map(walk.producer, pending.pop().inputs)):
            if before.op_type in _CONVOLUTIONS:
                return True
            pending += [before] * (before not in seen)
            seen.add(before)
    return False


def _has_one_rank(s: Subject, node: ir.Node) -> bool:
    return len({s.fact(value).rank for value in node.inputs} - {None}) <= 1


def _has_simple_weights(conv: ir.Node) -> bool:
    """Sums of whole numbers by simple fractions are exact in any order."""
    weights = numbers(conv.inputs[1])
    return weights is not None and not (weights.astype(np.float64) * 256 % 1).any()


def _may_be_minus_infinity(value: ir.Value | None) -> bool:
    """Whether it is an input, a mask or a logarithm, rather than a layer's activation."""
    pending, seen = [value], set()
    while pending:
        if (value := pending.pop()) is None or value in seen:
            continue
        seen.add(value)
        if (data := numbers(value)) is not None:
            if data.dtype.kind == "f" and np.isinf(data).any():
                return True
        elif (node := value.producer()) is None or _is_unbounded(node):
            return True
        elif node.op_type not in _BOUNDED_BELOW and not node.domain:
            pending += node.inputs[:1] if node.op_type == "Clip" else node.inputs
    return False


def _is_unbounded(node: ir.Node) -> bool:
    return node.op_type in _UNBOUNDED or (node.op_type == "Div" and numbers(node.inputs[1]) is None)
