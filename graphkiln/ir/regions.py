"""How a region is stored in a session graph, and the way back to the nodes that it stands for.

A region runs its nodes' own kernels in their order, so those nodes give the same bits. Whatever
looks at single tensors therefore works on them. This needs onnx alone.
"""

import base64
import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from graphkiln.ir import protos
from graphkiln.ir.native import DOMAIN

REGION = "Region"
"""The operator."""

BRANCHES = "then_branch", "else_branch"
"""In the order of their steps."""

# It is text, because ONNX Runtime would prepare to run an attribute that is a graph.
_NODES = "nodes"


class Program(NamedTuple):
    """A region's steps, as its attributes have them."""

    steps: str
    """The name of each one's kernel or operation."""
    operands: list[int]
    owners: list[int]
    """The number of each one's node. The nodes in the branches of an If count right after it."""


def make_node(
    name: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    body: onnx.GraphProto,
    program: Program,
) -> onnx.NodeProto:
    """A region. `body` has its nodes, and declares the tensors between them."""
    for listed, names in ((body.input, inputs), (body.output, outputs)):
        listed.extend(onnx.ValueInfoProto(name=each) for each in names)
    attributes: dict[str, Any] = program._asdict() | {"is_timed": 0}
    attributes[_NODES] = base64.b64encode(body.SerializeToString()).decode()
    return onnx.helper.make_node(REGION, inputs, outputs, name, domain=DOMAIN, **attributes)


class Timed(NamedTuple):
    """A region that says how long its steps take."""

    output: str
    """The model's output with the nanoseconds of each, or 0 if it did not run."""
    owners: list[onnx.NodeProto]


def add_timers(model: onnx.ModelProto) -> dict[str, Timed]:
    """Have the main graph's regions time their steps, and list them by name.

    Those in bodies could not hand their times out, so they are expanded.
    """
    _expand(itertools.islice(protos.bodies(model), 1, None))
    timed = {}
    for node in filter(_is_region, model.graph.node):
        attributes = {each.name: each for each in node.attribute}
        nodes, output = list(_with_branches(_body(node).node)), f"graphkiln/times/{node.name}"
        timed[node.name] = Timed(output, [nodes[number] for number in attributes["owners"].ints])
        attributes["is_timed"].i = 1
        node.output.append(output)
        declared = onnx.helper.make_tensor_value_info(output, onnx.TensorProto.INT64, [None])
        model.graph.output.append(declared)
    return timed


def _with_branches(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        branches = {each.name: each.g for each in node.attribute}
        for name in filter(branches.__contains__, BRANCHES):
            yield from _with_branches(branches[name].node)


def tensors_made(model: onnx.ModelProto) -> Iterator[list[str]]:
    """For each region, the tensors that its nodes make."""
    for region in filter(_is_region, protos.nodes(model)):
        yield [*region.output, *(n for e in _with_branches(_body(region).node) for n in e.output)]


def expand(model: onnx.ModelProto) -> bool:
    """Put their nodes in the place of all regions. Return whether there were any."""
    return _expand(protos.bodies(model))


def _expand(bodies: Iterable[protos.Body]) -> bool:
    has_any = False
    for body in bodies:
        if any(map(_is_region, body.node)):
            has_any = True
            protos.keep_nodes(body, [each for n in body.node for each in _nodes_of(n, body)])
    return has_any


def read_expanded(path: Path) -> onnx.ModelProto:
    """The session graph at `path`, with no regions and without its external data."""
    expand(model := protos.read_graph(path))
    return model


@contextlib.contextmanager
def expanded_file(path: Path) -> Iterator[Path]:
    """A file with that graph. It lies beside the weights, for a while."""
    if not expand(model := protos.read_graph(path)):
        yield path
        return
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".onnx") as file:
        file.write(model.SerializeToString())
        file.flush()
        yield Path(file.name)


def _is_region(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, REGION)


def _body(node: onnx.NodeProto) -> onnx.GraphProto:
    (text,) = (each.s for each in node.attribute if each.name == _NODES)
    return onnx.GraphProto.FromString(base64.b64decode(text))


def _nodes_of(node: onnx.NodeProto, outer: protos.Body) -> Iterable[onnx.NodeProto]:
    if not _is_region(node):
        return [node]
    body = _body(node)
    formal = (value.name for value in (*body.input, *body.output))
    names = dict(zip(formal, (*node.input, *node.output), strict=True))
    for inner in body.node:
        protos.rename(inner, names)
    outer.value_info.extend(body.value_info)
    return body.node
