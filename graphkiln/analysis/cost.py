"""Estimate a node's work from its shapes. Nothing is timed, so equal inputs give equal cuts."""

import math

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.sizes import likely_shape
from graphkiln.ir import native, walk
from graphkiln.ir.operators import MEASURING, VIEWS

# The unit of cost is one element that is read or written. A core does this many multiplications
# with their additions in that time, and takes this long to call a kernel.
_MULTIPLICATIONS_PER_UNIT = 12
_CALL = 2000
_FREE = VIEWS | MEASURING | {"Constant", "Identity"}
_PICKING = frozenset({"Gather", "GatherElements", "GatherND", "Slice", "EmbedLayerNormalization"})


def cost(node: ir.Node, facts: Facts) -> float:
    """Its time, in units of one element that is read or written."""
    if (inner := facts.calls.get(node)) is not None:
        return sum(cost(each, inner) for each in inner.root)
    if graphs := walk.subgraphs(node):  # One branch runs; a loop counts as one iteration.
        return _CALL + max(sum(cost(each, facts) for each in graph) for graph in graphs)
    if node.op_type in _FREE:
        return _CALL
    read, written = _elements(node, facts)
    moved = 2 * written if node.op_type in _PICKING else read + written
    return _CALL + moved + multiplications(node, facts) / _MULTIPLICATIONS_PER_UNIT


def operations(node: ir.Node, facts: Facts) -> float:
    """How much arithmetic it does: for an elementwise operator, once for each element."""
    if walk.subgraphs(node):
        return sum(operations(each, facts) for each in walk.inside(node))
    if node.op_type in _FREE:
        return 0
    sizes = (math.prod(likely_shape(facts.of(value))) for value in (*node.inputs, *node.outputs))
    most = _elements(node, facts)[1] if node.op_type in _PICKING else max(sizes, default=0)
    return max(2 * multiplications(node, facts), most)


def _elements(node: ir.Node, facts: Facts) -> tuple[int, int]:
    read, written = (
        sum(math.prod(likely_shape(facts.of(value))) for value in values if value is not None)
        for values in (node.inputs, node.outputs)
    )
    return read, written


def multiplications(node: ir.Node, facts: Facts) -> float:
    """The multiplications of a convolution, a matmul, a recurrent layer or attention."""
    shapes = [likely_shape(facts.of(value)) for value in node.inputs]
    if len(shapes) < 2 or not node.outputs:
        return 0
    operator, x, result = node.op_type, shapes[0], likely_shape(facts.of(node.outputs[0]))
    if node.domain == native.DOMAIN:
        return math.prod(result) * node.attributes.get_int(native.MULTIPLICATIONS, 0)
    if "Conv" in operator:
        weights = shapes[3 if operator == "QLinearConv" else 1]
        return math.prod(x if "Transpose" in operator else result) * math.prod(weights[1:])
    if "MatMul" in operator or "Gemm" in operator:
        is_turned = node.attributes.get_int("transA", 0)
        return math.prod(result) * math.prod(x[-2:][:1] if is_turned else x[-1:])
    if operator.endswith(("LSTM", "GRU", "RNN")):
        return math.prod(x[:2]) * sum(map(math.prod, shapes[1:3]))
    if "Attention" in operator:
        has_weights = len(shapes[1]) == 2
        projections = math.prod(x[:-1]) * math.prod(shapes[1]) if has_weights else 0
        return projections + 2 * math.prod(result) * math.prod(x[-2:-1])
    if operator == "Einsum":
        # Exact for two operands that share no axis with the result, and else a lower bound.
        return math.sqrt(math.prod(result) * math.prod(x) * math.prod(shapes[1]))
    return 0
