"""What is particular to kernels in the bodies of If, Loop and Scan."""

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.shapes.control import runs_at_least_once
from graphkiln.ir import walk


def open_to_kernels(root: ir.Graph, facts: Facts) -> tuple[list[ir.Graph], dict[ir.Node, str]]:
    """The graphs that may get kernels, outer ones first, and why the nodes of the others do not."""
    graphs, closed = [root], {}
    for graph in graphs:
        for node in filter(walk.subgraphs, graph):
            if (reason := _obstacle(node, facts)) is None:
                graphs += walk.subgraphs(node)
            else:
                closed.update(dict.fromkeys(walk.inside(node), reason))
    return graphs, closed


def _obstacle(node: ir.Node, facts: Facts) -> str | None:
    if node.domain or node.op_type not in ("If", "Loop", "Scan"):
        return "it is in a subgraph of an operator other than If, Loop and Scan"
    if node.op_type == "Loop" and not runs_at_least_once(node, facts):
        (body,) = walk.subgraphs(node)
        if not all(_is_declared(value, facts) for value in body.outputs[len(body.inputs) - 1 :]):
            return "its Loop may run no iteration, and then takes shapes from its body's operators"
    return None


def _is_declared(value: ir.Value, facts: Facts) -> bool:
    """Whether inference can add nothing to the shape that the model gives `value`."""
    if value.shape is None:
        return False
    sizes = zip(facts.of(value).shape or (), value.shape, strict=False)
    return all(isinstance(given, int) for known, given in sizes if isinstance(known, int))


def share_constants(root: ir.Graph) -> None:
    """Move into the main graph each constant of one body that a kernel in another graph reads."""
    pending = [(root, {root})]
    for graph, visible in pending:
        for node in graph:
            pending += ((body, {*visible, body}) for body in walk.subgraphs(node))
            for value in node.inputs:
                if value is not None and value.is_initializer() and value.graph not in visible:
                    assert value.graph is not None
                    del value.graph.initializers[value.name or ""]
                    root.register_initializer(value)
