"""Refuse a model that is larger than a worker takes, or names a file, before any work on it."""

import graphlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from graphkiln.errors import Code, GraphkilnError
from graphkiln.ir import protos
from graphkiln.ir.read import read_proto
from graphkiln.options import Options
from graphkiln_workers.compile.messages import ModelLimits

Key = tuple[str, str, str]
Extent = tuple[int, int]
"""Nodes, and levels of nesting."""


def check(path: Path, options: Options, limits: ModelLimits) -> None:
    """What is wrong with the model in other ways is left to the compile."""
    try:
        model = read_proto(path)
        count, depth = _extent(model.graph.node, _functions(model))
    except (GraphkilnError, graphlib.CycleError):
        return
    if any(node.op_type == "EPContext" for node in protos.nodes(model)):
        reason = "an EPContext node makes a provider load compiled code; send the original model"
        raise GraphkilnError(Code.UNSUPPORTED_MODEL, reason)
    if count > limits.nodes:
        raise _refuse(f"it has {count:,} nodes with its functions inlined", limits.nodes, "NODES")
    if depth > limits.nesting:
        raise _refuse(f"it nests subgraphs and functions {depth} deep", limits.nesting, "NESTING")
    for name, size in _declared(model, options):
        if size > limits.tensor_bytes:
            fault = f"{name[:100]!r} is declared with {size:,} bytes"
            raise _refuse(fault, limits.tensor_bytes, "TENSOR_SIZE")


def _refuse(fault: str, limit: int, setting: str) -> GraphkilnError:
    message = (
        f"the model is too large: {fault}, and the limit is {limit:,} (GRAPHKILN_MAX_{setting})"
    )
    return GraphkilnError(Code.TOO_LARGE, message)


def _called(nodes: Iterable[onnx.NodeProto]) -> Iterator[Key]:
    for node in nodes:
        yield node.domain, node.op_type, node.overload
        for graph in protos.subgraphs(node):
            yield from _called(graph.node)


def _functions(model: onnx.ModelProto) -> dict[Key, Extent]:
    bodies = {(each.domain, each.name, each.overload): each.node for each in model.functions}
    needs = {key: set(_called(nodes)) & bodies.keys() for key, nodes in bodies.items()}
    extents: dict[Key, Extent] = {}
    for key in graphlib.TopologicalSorter(needs).static_order():
        extents[key] = _extent(bodies[key], extents)
    return extents


def _extent(nodes: Sequence[onnx.NodeProto], functions: Mapping[Key, Extent]) -> Extent:
    count, depth = len(nodes), 0
    for node in nodes:
        inner = [_extent(graph.node, functions) for graph in protos.subgraphs(node)]
        if functions and (body := functions.get((node.domain, node.op_type, node.overload))):
            inner.append((body[0] - 1, body[1]))
        for more, below in inner:
            count, depth = count + more, max(depth, below + 1)
    return count, depth


def _declared(model: onnx.ModelProto, options: Options) -> Iterator[tuple[str, int]]:
    """The sizes of weights, and of inputs as the model or the options have them."""
    for tensor in protos.tensors(model):
        yield tensor.name, _bytes(tensor.data_type, tensor.dims)
    for sparse in model.graph.sparse_initializer:
        yield sparse.values.name, _bytes(sparse.values.data_type, sparse.dims)
    for value in model.graph.input:
        declared = value.type.tensor_type
        given = (
            shapes.get(value.name, ()) for shapes in (options.input_shapes, options.test_shapes)
        )
        for sizes in ([dim.dim_value or 1 for dim in declared.shape.dim], *given):
            yield value.name, _bytes(declared.elem_type, sizes)


def _bytes(element_type: int, sizes: Iterable[int]) -> int:
    try:
        bits = ir.DataType(element_type).bitwidth
    except (ValueError, TypeError):
        bits = 8
    return math.prod(map(abs, sizes)) * bits // 8
