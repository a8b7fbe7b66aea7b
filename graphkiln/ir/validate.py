"""Refuse graphs that no pass could handle, and put the nodes of the others in order."""

import graphlib

import onnx_ir as ir

from graphkiln.ir import walk
from graphkiln.ir.operators import Opset


class GraphError(ValueError):
    """What is wrong with a graph, without the name of its file."""


def validate(model: ir.Model) -> None:
    """Raise `GraphError` unless every value has one source and nothing depends on itself."""
    if not model.graph.outputs:
        raise GraphError("the graph has no outputs")
    for value in model.graph.inputs:
        if value.type is None:
            raise GraphError(f"input {value.name!r} has no type")
    callers_first(model)
    for root in walk.roots(model):
        opset = Opset({**model.opset_imports, **root.opset_imports})
        for graph in walk.graphs(root):
            _check_sources(graph)
        for graph in list(walk.graphs(root)):
            for node in graph:
                _check_signature(node, opset)
            _sort(graph)


def callers_first(model: ir.Model) -> list[ir.Function]:
    """The model's functions, each before those that it calls."""
    order: graphlib.TopologicalSorter[ir.OperatorIdentifier] = graphlib.TopologicalSorter()
    for key, function in model.functions.items():
        order.add(key)
        for node in walk.nodes(function.graph):
            if node.op_identifier() in model.functions:
                order.add(node.op_identifier(), key)
    try:
        return [model.functions[key] for key in order.static_order()]
    except graphlib.CycleError as error:
        raise GraphError(f"function {error.args[1][0][1]!r} calls itself") from None


def _has_source(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()


def _check_sources(graph: ir.Graph) -> None:
    for value in graph.outputs:
        if not _has_source(value):
            raise GraphError(f"nothing produces output {value.name!r}")
    for node in graph:
        for operand in node.inputs:
            if operand is not None and not _has_source(operand):
                consumer = walk.describe(node)
                raise GraphError(f"{consumer} reads {operand.name!r}, which nothing produces")


def _check_signature(node: ir.Node, opset: Opset) -> None:
    signature = opset.signature(node)
    if signature is None:
        return
    schema = signature.schema
    for kind, count, least, most in (
        ("inputs", len(node.inputs), schema.min_input, schema.max_input),
        ("outputs", len(node.outputs), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            limit = f"at least {least}" if count < least else f"at most {most}"
            raise GraphError(f"{walk.describe(node)} has {count} {kind}, but takes {limit}")
    for index in signature.required_inputs:
        if node.inputs[index] is None:
            raise GraphError(f"{walk.describe(node)} lacks input {schema.inputs[index].name!r}")
    for name in signature.required_attributes:
        if name not in node.attributes:
            raise GraphError(f"{walk.describe(node)} lacks attribute {name!r}")
    for name, attribute in node.attributes.items():
        wanted = signature.attribute_types.get(name, attribute.type)
        if attribute.type != wanted:
            raise GraphError(f"attribute {name!r} of {walk.describe(node)} must be {wanted.name}")


def _sort(graph: ir.Graph) -> None:
    """Order the nodes depth first, which leaves a sorted graph as it is."""
    order: dict[ir.Node, None] = {}
    for start in graph:
        path = {start: iter(walk.reads(start))}
        while path:
            node = next(reversed(path))
            for value in path[node]:
                producer = value.producer()
                if producer is None or producer.graph is not graph or producer in order:
                    continue
                if producer in path:
                    described = walk.describe(producer)
                    raise GraphError(
                        f"the graph has a cycle: {described} depends on its own output"
                    )
                path[producer] = iter(walk.reads(producer))
                break
            else:
                order[node] = None
                del path[node]
    if any(a is not b for a, b in zip(order, graph, strict=True)):
        graph.extend(order)
