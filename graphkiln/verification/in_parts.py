"""Run a large model without holding it in memory.

The graph is cut into consecutive parts whose weights become inputs. Sessions then hold no weights,
and each part's are mapped from disk only while it runs.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.ir import maps, sparse, walk
from graphkiln.ir.load import load
from graphkiln.ir.save import save_proto, to_proto
from graphkiln.ir.tensors import Array, MappedTensor
from graphkiln.ort import kernels
from graphkiln.ort.session import Session, open_plain

PART_BYTES = 128 << 20


class _Part(NamedTuple):
    session: Session
    inputs: list[str]
    outputs: list[str]


class SessionInParts:
    """Runs like a session with ONNX Runtime's optimiser off. `weights` stand in by name."""

    def __init__(
        self, path: Path, work: Path, weights: Mapping[str, Array], threads: int | None = None
    ) -> None:
        model = load(path, work).model
        graph = model.graph
        facts = Facts.inferred(model)
        self._replaced = weights
        self._weights = {
            name: value.const_value
            for name, value in graph.initializers.items()
            if value.const_value is not None and _can_feed(facts, value)
            if isinstance(value.const_value, MappedTensor) or name in weights or _is_outer(value)
        }
        whole = to_proto(model)
        piece = Path(tempfile.mkdtemp(dir=work)) / "part.onnx"
        self._parts = []
        for nodes, inputs, outputs in _cut(graph, facts):
            proto = _part_of(whole, nodes, inputs, outputs, self._weights, facts)
            save_proto(proto, piece)
            names = (
                [value.name for value in each] for each in (proto.graph.input, proto.graph.output)
            )
            self._parts.append(_Part(open_plain(piece, threads), *names))
            piece.unlink()

    def run(self, names: Sequence[str], feed: Mapping[str, Any]) -> list[Any]:
        """Compute the outputs `names`."""
        values = dict(feed)

        def get(name: str) -> Any:
            if name in values or name not in self._weights:
                return values.get(name)
            return self._replaced[name] if name in self._replaced else self._weights[name].numpy()

        for index, part in enumerate(self._parts):
            results = part.session.run(None, {name: get(name) for name in part.inputs})
            values.update(zip(part.outputs, results, strict=True))
            needed = {
                *names,
                *(name for later in self._parts[index + 1 :] for name in later.inputs),
            }
            values = {name: value for name, value in values.items() if name in needed}
        return [get(name) for name in names]


def _is_outer(value: ir.Value) -> bool:
    return value.is_graph_input() or value.is_graph_output()


def _can_feed(facts: Facts, value: ir.Value) -> bool:
    fact = facts.of(value)
    return fact.is_tensor and fact.dtype is not None and kernels.is_numpy_type(fact.dtype)


def _cut(
    graph: ir.Graph, facts: Facts
) -> Iterator[tuple[list[ir.Node], list[ir.Value], list[ir.Value]]]:
    """Each part's nodes, what it reads from outside, and what it hands on."""
    last_read = {value: index for index, node in enumerate(graph) for value in walk.reads(node)}
    nodes: list[ir.Node] = []
    size = 0
    for index, node in enumerate(graph):
        nodes.append(node)
        size += sum(v.const_value.nbytes for v in walk.reads(node) if v.const_value is not None)
        is_last = index == len(graph) - 1
        if size < PART_BYTES and not is_last:
            continue
        made = dict.fromkeys(value for each in nodes for value in each.outputs)
        live = [value for value in made if last_read.get(value, -1) > index]
        if is_last or all(_can_feed(facts, value) for value in live):
            inputs = dict.fromkeys(v for each in nodes for v in walk.reads(each) if v not in made)
            outputs = dict.fromkeys([*live, *(v for v in made if v.is_graph_output())])
            if outputs:
                yield nodes, list(inputs), list(outputs)
            nodes, size = [], 0


def _part_of(
    whole: onnx.ModelProto,
    nodes: list[ir.Node],
    inputs: list[ir.Value],
    outputs: list[ir.Value],
    fed: Mapping[str, object],
    facts: Facts,
) -> onnx.ModelProto:
    part = onnx.ModelProto(ir_version=max(whole.ir_version, 4), functions=whole.functions)
    part.opset_import.extend(whole.opset_import)
    graph = part.graph
    graph.name = whole.graph.name
    graph.node.extend(map(ir.serde.serialize_node, nodes))
    graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in outputs)
    for value in inputs:
        if value.is_initializer() and value.const_value is not None and value.name not in fed:
            graph.initializer.append(ir.serde.serialize_tensor(value.const_value))
            graph.initializer[-1].name = value.name or ""
        elif value.is_graph_input():
            graph.input.append(ir.serde.serialize_value(value))
        else:
            dtype = facts.of(value).dtype or 0
            graph.input.append(onnx.helper.make_tensor_value_info(value.name or "", dtype, None))
    sparse.restore(part)
    maps.restore(part)
    return part
