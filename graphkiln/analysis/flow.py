"""How values pass into and out of branches, loops and functions."""

from collections.abc import Callable, Iterable, Mapping

import onnx_ir as ir

from graphkiln.ir import walk

Values = Iterable[ir.Value | None]


def copies_of(node: ir.Node, model: ir.Model) -> list[tuple[ir.Value | None, ir.Value]] | None:
    """Which values become which others, if the node is a call, a branch or a loop."""
    if (function := model.functions.get(node.op_identifier())) is not None:
        return _paired((node.inputs, function.inputs), (function.outputs, node.outputs))
    graphs = [] if node.domain else walk.subgraphs(node)
    if node.op_type == "If" and graphs:
        return _paired(*((graph.outputs, node.outputs) for graph in graphs))
    if node.op_type == "Loop" and graphs:
        inputs, outputs = graphs[0].inputs, graphs[0].outputs
        carried = (outputs, inputs[1:]), (node.inputs[2:], node.outputs)
        return _paired((node.inputs, inputs), (outputs[1:], node.outputs), *carried)
    count = node.attributes.get("num_scan_inputs") if node.op_type == "Scan" and graphs else None
    if count is None or count.is_ref() or len(node.inputs) != len(graphs[0].inputs):
        return None
    inputs, outputs = graphs[0].inputs, graphs[0].outputs
    states = len(inputs) - count.value
    carried = (outputs[:states], inputs), (node.inputs[:states], node.outputs)
    return _paired((node.inputs, inputs), (outputs, node.outputs), *carried)


def ancestors(
    values: Values, sources: Mapping[ir.Value, Values], operands: Callable[[ir.Node], Values]
) -> set[ir.Value]:
    """`values`, and all that leads to them as one of their `sources` or a producer's `operands`."""
    found: set[ir.Value] = set()
    pending = list(values)
    while pending:
        if (value := pending.pop()) is not None and value not in found:
            found.add(value)
            pending += sources.get(value, ())
            if (node := value.producer()) is not None:
                pending += operands(node)
    return found


def _paired(
    *lists: tuple[Values, Iterable[ir.Value]],
) -> list[tuple[ir.Value | None, ir.Value]]:
    return [pair for sources, targets in lists for pair in zip(sources, targets, strict=False)]
