"""Guards of the optimisers that compute constants."""

import math

import onnx_ir as ir

from graphkiln.analysis.shapes.fact import is_static
from graphkiln.backend.optimisers.subject import Subject
from graphkiln.ir import walk
from graphkiln.ir.operators import MEASURING, constant, is_random

# Weights that are stored in 8 bits and cast to float grow by this much, and run faster for it.
_WIDENING = 4
# Beyond that, new constants may take this much, and this share of what the model stores.
_FREE_BYTES, _SHARE = 2**20, 1 / 8
_STRING_BYTES = 32


def may_fold(s: Subject) -> bool:
    """It knows no limit of size, trusts declared shapes, and inlines an If without renaming."""
    for node in s.foldable:
        if node.op_type == "If" or is_random(node):
            return False
        # ONNX Runtime 1.24 refuses the whole model when it comes to fold strings.
        if any(s.fact(value).dtype == ir.DataType.STRING for value in node.inputs if value):
            return False
        if node.op_type in MEASURING and s.fact(node.inputs[0]).shape != s.believed(node.inputs[0]):
            content = s.fact(node.outputs[0]).content
            if not is_static(content):
                return False
    nodes = [node for node in s.foldable if not walk.subgraphs(node)]
    if not nodes:
        return True
    sizes = {value: _size(s, value) for node in nodes for value in node.outputs if value.name}
    kept = sum(
        size
        for value, size in sizes.items()
        if value.is_graph_output() or any(n not in s.foldable for n in walk.consumers(value))
    )
    stored = {
        value: tensor.nbytes
        for graph in walk.graphs(s.model.graph)
        for value in graph.initializers.values()
        if (tensor := constant(value)) is not None
    }
    read = {value for node in nodes for value in node.inputs}
    freed = [size for value, size in stored.items() if value in read]
    room = _WIDENING * sum(freed) + _SHARE * sum(stored.values())
    return max(kept, *sizes.values()) <= room + _FREE_BYTES


def _size(s: Subject, value: ir.Value) -> float:
    fact = s.fact(value)
    if fact.dtype is None or not is_static(fact.shape):
        return math.inf
    is_text = fact.dtype == ir.DataType.STRING
    return math.prod(fact.shape) * (_STRING_BYTES if is_text else fact.dtype.itemsize)


def may_widen_weights(s: Subject) -> bool:
    """It replaces float16 weights with float ones, which the model's interface must not see."""
    return not any(
        value.is_graph_input() or value.is_graph_output()
        for graph in walk.graphs(s.model.graph)
        for value in graph.initializers.values()
        if value.const_value is not None and value.const_value.dtype == ir.DataType.FLOAT16
    )
