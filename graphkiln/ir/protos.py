"""Walks over a `ModelProto`, for the steps before and after it is an onnx-ir model."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import onnx
from google.protobuf.message import Message

from graphkiln.ir.wire import Span

Body = onnx.GraphProto | onnx.FunctionProto

RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform"}
    | {"RandomUniformLike"}
)
"""Operators that always draw random numbers."""


def bodies(model: onnx.ModelProto) -> Iterator[Body]:
    """Yield the main graph, the functions and every subgraph. A body may be edited when yielded."""
    pending: list[Body] = [*reversed(model.functions), model.graph]
    while pending:
        body = pending.pop()
        yield body
        pending += _graphs(_attributes(body))


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield every node of every body."""
    return (node for body in bodies(model) for node in body.node)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the graphs that are attributes of `node`."""
    return _graphs(node.attribute)


def _graphs(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the node's inputs, and the outer tensors that its subgraphs capture."""
    yield from node.input
    for graph in subgraphs(node):
        own = {name for inner in graph.node for name in inner.output}
        own.update(value.name for value in graph.input)
        own.update(tensor.name for tensor in graph.initializer)
        own.update(tensor.values.name for tensor in graph.sparse_initializer)
        used = [name for inner in graph.node for name in reads(inner)]
        used += (value.name for value in graph.output)
        yield from (name for name in used if name not in own)


def rename(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    """Give the tensors that `node` and its subgraphs read and make their new `names`."""
    node.input[:] = [names.get(name, name) for name in node.input]
    node.output[:] = [names.get(name, name) for name in node.output]
    for graph in subgraphs(node):
        for inner in graph.node:
            rename(inner, names)
        for value in graph.output:
            value.name = names.get(value.name, value.name)


def keep_nodes(body: Body, nodes: Iterable[onnx.NodeProto]) -> None:
    """Make `nodes`, which may be the body's own, all that it has."""
    kept = onnx.GraphProto(node=nodes)
    del body.node[:]
    body.node.extend(kept.node)


def read_graph(path: Path) -> onnx.ModelProto:
    """Read a model that we have written, without its external data."""
    return onnx.load(path, format="protobuf", load_external_data=False)


@contextlib.contextmanager
def editing(path: Path) -> Iterator[onnx.ModelProto]:
    """Change such a model in place. Its data file stays as it is."""
    model = read_graph(path)
    yield model
    path.write_bytes(model.SerializeToString())


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every tensor, wherever it is stored."""
    for body in bodies(model):
        sparse: list[onnx.SparseTensorProto] = []
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
            sparse += body.sparse_initializer
        for attribute in _attributes(body):
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("sparse_tensor"):
                sparse.append(attribute.sparse_tensor)
            yield from attribute.tensors
            sparse += attribute.sparse_tensors
        for tensor in sparse:
            yield from (tensor.values, tensor.indices)


def first_bad_text(message: Message) -> str | None:
    """Name a field that should be text but is not UTF-8, which protobuf hands over as bytes."""
    for field, value in message.ListFields():
        for each in [value] if isinstance(value, Message | str | bytes | int | float) else value:
            if field.type == field.TYPE_STRING and isinstance(each, bytes):
                return f"the {field.name} {each[:100]!r}"
            if isinstance(each, Message) and (found := first_bad_text(each)):
                return found
    return None


def is_external(tensor: onnx.TensorProto) -> bool:
    """Whether the tensor's data is in a file of its own."""
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    """The tensor's `location`, `offset` and `length`, as far as it gives them."""
    return {entry.key: entry.value for entry in tensor.external_data}


def point_at(tensor: onnx.TensorProto, span: Span) -> None:
    """Make `span` the tensor's data."""
    del tensor.external_data[:]
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=span.path.as_posix())
    tensor.external_data.add(key="offset", value=str(span.offset))
    tensor.external_data.add(key="length", value=str(span.length))


def span_of(tensor: onnx.TensorProto) -> Span:
    """The span that `point_at` gave the tensor."""
    entries = external_entries(tensor)
    return Span(Path(entries["location"]), int(entries["offset"]), int(entries["length"]))


def drop_reference(tensor: onnx.TensorProto) -> None:
    """Mark an external tensor as holding its own data."""
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _attributes(body: Body) -> Iterator[onnx.AttributeProto]:
    if isinstance(body, onnx.FunctionProto):
        yield from body.attribute_proto
    for node in body.node:
        yield from node.attribute
