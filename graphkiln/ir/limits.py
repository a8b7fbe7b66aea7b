"""Refuse a model that is too large, before any work on it. The service and local commands share it.

A file of 2 kB can stand for a billion nodes, so they are counted without inlining anything.
"""

import contextlib
import graphlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import onnx
import onnx_ir as ir
from pydantic import BaseModel, ByteSize, Field, ValidationError

from graphkiln.errors import Code, GraphkilnError
from graphkiln.ir import protos, sources
from graphkiln.ir.folders import Folder
from graphkiln.ir.read import read_proto

Shapes = Mapping[str, Sequence[int]]
Key = tuple[str, str, str]
Extent = tuple[int, int]
"""Nodes, and levels of nesting."""


class Limits(BaseModel):
    """The most that a model may have. The variable `GRAPHKILN_MAX_<NAME>` sets each."""

    nodes: int = Field(default=5_000_000, gt=0)
    nesting: int = Field(default=64, gt=0)
    tensor_size: ByteSize = Field(default=ByteSize(64 * 10**9), gt=0)

    @classmethod
    def of_environment(cls) -> Self:
        """Raises `invalid_settings` for a variable that cannot be read."""
        given = {name: os.environ.get(_variable(name)) for name in cls.model_fields}
        try:
            return cls.model_validate({name: value for name, value in given.items() if value})
        except ValidationError as error:
            faults = (f"{_variable(str(each['loc'][0]))}: {each['msg']}" for each in error.errors())
            raise GraphkilnError(Code.INVALID_SETTINGS, "; ".join(faults)) from None

    def check(self, model: onnx.ModelProto, name: str, shapes: Iterable[Shapes] = ()) -> None:
        """Raise `too_large` if the model is over a limit, as it is or with inputs of `shapes`."""

        def allow(setting: str, amount: int, fault: str) -> None:
            if amount > (limit := getattr(self, setting)):
                reason = f"{fault}, and the limit is {limit:,} ({_variable(setting)})"
                raise GraphkilnError(Code.TOO_LARGE, f"{name}: the model is too large: {reason}")

        try:
            functions = _functions(model)
        except graphlib.CycleError:  # Loading says so.
            return
        # A function that nothing calls is still checked by ONNX Runtime.
        counts, depths = zip(_extent(model.graph.node, functions), *functions.values(), strict=True)
        count, depth = max(counts), max(depths)
        spelled = f"{count:,}" if count < 10**18 else "over 10^18"
        allow("nodes", count, f"it has {spelled} nodes with its functions inlined")
        allow("nesting", depth, f"it nests subgraphs and functions {depth} deep")
        for tensor, size in _declared(model, list(shapes)):
            allow(
                "tensor_size",
                size,
                f"{tensor[:100]!r} is declared with {min(size, 10**30):,} bytes",
            )


@contextlib.contextmanager
def admitted_whole(model: object, *shapes: Shapes) -> Iterator[Folder]:
    """As `sources.whole`, for graphs that this process is going to work on."""
    limits = Limits.of_environment()
    with sources.whole(model, limit=limits.tensor_size) as folder:
        for path in folder.graphs.values():
            limits.check(read_proto(path), path.name, shapes)
        yield folder


@contextlib.contextmanager
def admitted(model: object, *shapes: Shapes) -> Iterator[Path]:
    """The same for one graph."""
    with admitted_whole(model, *shapes) as folder:
        yield folder.sole()


def _variable(setting: str) -> str:
    return f"GRAPHKILN_MAX_{setting.upper()}"


def _key(domain: str, name: str, overload: str) -> Key:
    return "" if domain == "ai.onnx" else domain, name, overload


def _called(nodes: Iterable[onnx.NodeProto]) -> Iterator[Key]:
    for node in nodes:
        yield _key(node.domain, node.op_type, node.overload)
        for graph in protos.subgraphs(node):
            yield from _called(graph.node)


def _functions(model: onnx.ModelProto) -> dict[Key, Extent]:
    # A graph that is an attribute's default counts as a subgraph of one more node.
    bodies = {
        _key(each.domain, each.name, each.overload): [*each.node, *_holder_of_defaults(each)]
        for each in model.functions
    }
    needs = {key: set(_called(nodes)) & bodies.keys() for key, nodes in bodies.items()}
    extents: dict[Key, Extent] = {}
    for key in graphlib.TopologicalSorter(needs).static_order():
        extents[key] = _extent(bodies[key], extents)
    return extents


def _holder_of_defaults(function: onnx.FunctionProto) -> list[onnx.NodeProto]:
    graphs = [each for each in function.attribute_proto if each.HasField("g") or each.graphs]
    return [onnx.NodeProto(attribute=graphs)] if graphs else []


def _extent(nodes: Sequence[onnx.NodeProto], functions: Mapping[Key, Extent]) -> Extent:
    count, depth = len(nodes), 0
    for node in nodes:
        inner = [_extent(graph.node, functions) for graph in protos.subgraphs(node)]
        if functions and (body := functions.get(_key(node.domain, node.op_type, node.overload))):
            inner.append((max(body[0] - 1, 0), body[1]))
        for more, below in inner:
            count, depth = count + more, max(depth, below + 1)
    return count, depth


def _declared(model: onnx.ModelProto, shapes: Sequence[Shapes]) -> Iterator[tuple[str, int]]:
    """The sizes of weights, and of inputs as the model or `shapes` have them."""
    for tensor in protos.tensors(model):
        yield tensor.name, _bytes(tensor.data_type, tensor.dims)
    for sparse in model.graph.sparse_initializer:
        yield sparse.values.name, _bytes(sparse.values.data_type, sparse.dims)
    for value in model.graph.input:
        declared = value.type.tensor_type
        given = (each.get(value.name, each.get("", ())) for each in shapes)
        for sizes in ([dim.dim_value or 1 for dim in declared.shape.dim], *given):
            yield value.name, _bytes(declared.elem_type, sizes)


def _bytes(element_type: int, sizes: Iterable[int]) -> int:
    try:
        bits = ir.DataType(element_type).bitwidth
    except (ValueError, TypeError):
        bits = 8
    return math.prod(map(abs, sizes)) * bits // 8
