"""Find the values that decide how large an output is.

A speech model rounds predicted durations up, and a detector keeps the boxes over a threshold. The
least error in front of such a step gives, on some input, an output of another shape.
"""

from collections import defaultdict
from collections.abc import Callable

import onnx_ir as ir

from graphkiln.analysis.flow import Values, ancestors, copies_of
from graphkiln.analysis.sizes import DECIDING
from graphkiln.ir import walk
from graphkiln.ir.operators import MEASURING

# Their results have the first operand's shape, however many elements are written.
_SCATTERS = frozenset({"Scatter", "ScatterElements", "ScatterND"})


def deciding_output_sizes(model: ir.Model) -> set[str]:
    """The names of the tensors whose elements may change the shape of an output."""
    sources: defaultdict[ir.Value, list[ir.Value | None]] = defaultdict(list)
    copying = set()
    for node in walk.model_nodes(model):
        for source, target in copies_of(node, model) or ():
            sources[target].append(source)
            copying.add(node)

    def behind(values: Values, operands: Callable[[ir.Node], Values]) -> set[ir.Value]:
        return ancestors(values, sources, lambda n: _conditions(n) if n in copying else operands(n))

    shaping = behind(model.graph.outputs, _shaping_operands)
    nodes = filter(None, {value.producer() for value in shaping})
    sizes = (value for node in nodes for value in _size_operands(node))
    return {value.name or "" for value in behind(sizes, _read_operands)}


def _conditions(node: ir.Node) -> Values:
    """What picks a branch, or ends a loop."""
    if node.op_type == "Loop" and not node.domain:
        return *node.inputs[:2], *(body.outputs[0] for body in walk.subgraphs(node))
    return node.inputs if node.op_type == "If" else ()


def _size_operands(node: ir.Node) -> Values:
    if node.op_type == "Loop":
        return _conditions(node)
    return node.inputs[DECIDING[node.op_type]] if node.op_type in DECIDING else ()


def _shaping_operands(node: ir.Node) -> Values:
    return node.inputs[:1] if node.op_type in _SCATTERS else node.inputs


def _read_operands(node: ir.Node) -> Values:
    """Those whose elements, and not only their shape or type, make the node's results."""
    if node.op_type in MEASURING:
        return ()
    return node.inputs[:1] if node.op_type == "CastLike" else node.inputs
