"""Follow and change the links of an onnx-ir model, without the copies that its own methods make.

No walk recurses along a graph's paths.
"""

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from graphkiln.ir import composites

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
_WIDE = 16


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The graphs that are attributes of `node`."""
    found: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type is _GRAPH and attribute.value is not None:
            found.append(attribute.value)
        elif attribute.type is _GRAPHS and attribute.value is not None:
            found += attribute.value
    return found


def nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node in order, each followed by those of its subgraphs."""
    for node in graph:
        yield node
        for subgraph in subgraphs(node):
            yield from nodes(subgraph)


def inside(node: ir.Node) -> Iterator[ir.Node]:
    """Every node in the subgraphs of `node`, at any depth."""
    for subgraph in subgraphs(node):
        yield from nodes(subgraph)


def graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """`graph`, then every graph inside it, outer ones first."""
    yield graph
    for node in graph:
        for subgraph in subgraphs(node):
            yield from graphs(subgraph)


def roots(model: ir.Model) -> list[ir.Graph]:
    """The graphs that have a scope of their own: the main one and each function's body."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def model_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Every node of the model, those in functions included."""
    for root in roots(model):
        yield from nodes(root)


def defined(graph: ir.Graph) -> Iterator[ir.Value]:
    """The values that `graph` itself defines, each once."""
    yield from graph.inputs
    yield from (value for value in graph.initializers.values() if not value.is_graph_input())
    for node in graph:
        yield from (value for value in node.outputs if value.name)


def reads(node: ir.Node) -> list[ir.Value]:
    """What `node` depends on: its inputs, and the outer values that its subgraphs capture."""
    found = [value for value in node.inputs if value is not None]
    for subgraph in subgraphs(node):
        for inner in subgraph:
            found += (value for value in reads(inner) if value.graph is not subgraph)
    return found


def producer(value: ir.Value | None) -> ir.Node | None:
    """The node that makes `value`, if there is a value and a node makes it."""
    return None if value is None else value.producer()


def is_read(value: ir.Value) -> bool:
    """Whether a node or the graph's caller reads `value`."""
    return value.is_graph_output() or consumer_count(value) > 0


def consumer_count(value: ir.Value) -> int:
    """How many node inputs are `value`. The public `uses()` copies them all on every call."""
    return len(value._uses)


def consumers(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes that read `value`, without a copy of them all."""
    return (use.node for use in value._uses)


def dissolve(node: ir.Node) -> list[ir.Value]:
    """Cut `node` off from its inputs and its outputs, and return those for another node to make.

    They keep their names, types and consumers. The node stays in its graph until it is unlinked.
    """
    for index, value in enumerate(node.inputs):
        if value is not None:
            value._remove_usage(node, index)
    node._inputs = ()
    for value in node.outputs:
        value._producer = value._index = None
    return list(node.outputs)


def unlink(node: ir.Node) -> None:
    """Take `node` out of its graph. `Graph.remove` costs as much as the graph has outputs."""
    assert node.graph is not None
    node.graph._nodes.remove(node)
    node.graph = None


def first_output(node: ir.Node) -> str:
    """The name of the first tensor that `node` makes."""
    return next((value.name for value in node.outputs if value.name), "")


def describe(node: ir.Node) -> str:
    """Name a node for a message."""
    if node.name:
        return f"{node.op_type} node {node.name!r}"
    return f"the {node.op_type} node that makes {first_output(node)!r}"


def operator_counts(model: ir.Model) -> dict[str, int]:
    """How often each operator occurs, most frequent first. Constant is storage, not work.

    A composite or a fusion group counts as its operators, at each call.
    """
    ours = {key: f.graph for key, f in model.functions.items() if f.domain == composites.DOMAIN}
    bodies = set(ours.values())
    counts = Counter(
        f"{each.domain}.{each.op_type}" if each.domain else each.op_type
        for root in roots(model)
        if root not in bodies
        for node in nodes(root)
        for each in ours.get(node.op_identifier(), [node])
    )
    counts.pop("Constant", None)
    return dict(counts.most_common())


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    """Make `value` the node's input at `index`."""
    inputs = node.inputs
    if len(inputs) < _WIDE or node.device_configurations:
        node.replace_input_with(index, value)
        return
    if not isinstance(inputs, list):
        node._inputs = inputs = list(inputs)  # type: ignore[assignment]
    if (old := inputs[index]) is not None:
        old._remove_usage(node, index)
    inputs[index] = value
    if value is not None:
        value._add_usage(node, index)


def clear_inputs(node: ir.Node) -> None:
    """Stop the node from counting as a consumer of anything."""
    for index in range(len(node.inputs)):
        set_input(node, index, None)


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """The node that reads `value`, if it is in the same graph and that is the value's only use."""
    if value.is_graph_output() or consumer_count(value) != 1:
        return None
    ((consumer, _),) = value.uses()
    return consumer if consumer.graph is value.graph else None
