"""Walks over a `ModelProto`, for the steps before and after it is an onnx-ir model."""

from collections.abc import Iterator
from pathlib import Path

import onnx

from graphkiln.model.wire import Span

Body = onnx.GraphProto | onnx.FunctionProto


def bodies(model: onnx.ModelProto) -> Iterator[Body]:
    """Yield the main graph, the functions and every subgraph. A body may be edited when yielded."""
    pending: list[Body] = [*reversed(model.functions), model.graph]
    while pending:
        body = pending.pop()
        yield body
        for attribute in _attributes(body):
            if attribute.HasField("g"):
                pending.append(attribute.g)
            pending.extend(attribute.graphs)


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
