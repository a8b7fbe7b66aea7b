"""Edits to the graphs that ONNX Runtime has saved. Their data files stay as they are."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from graphkiln.backend.placement.reasons import Reason
from graphkiln.ir import protos, regions, slicing
from graphkiln.ir.operators import is_same_in
from graphkiln.ir.read import read_proto
from graphkiln.runtime.manifest import Interface
from graphkiln.targets.support import HOST_LAYER, LAYER

_WHY = "graphkiln.back_off"
_COPIES = ("MemcpyFromHost", "MemcpyToHost")


def tidy(path: Path, barriers: Collection[str]) -> None:
    """Take out the outputs `barriers` and the copies between devices, and name every node.

    Copies depend on the placement, and ONNX Runtime puts them in again on load.
    """
    with protos.editing(path) as model:
        graph = model.graph
        graph.value_info.extend(value for value in graph.output if value.name in barriers)
        kept = onnx.GraphProto(output=[v for v in graph.output if v.name not in barriers])
        del graph.output[:]
        graph.output.extend(kept.output)
        taken: set[str] = set()
        for body in protos.bodies(model):
            if isinstance(body, onnx.GraphProto):
                _drop_copies(body)
                _drop_unread(body)
                for node in body.node:
                    node.name = _distinct(node.name or node.output[0], taken)


def _drop_copies(graph: onnx.GraphProto) -> None:
    """The tensor on the host has the name that was there before."""
    names: dict[str, str] = {}
    for node in graph.node:
        if node.op_type in _COPIES and not node.domain:
            host, device = node.input[0], node.output[0]
            names |= {device: host} if node.op_type == _COPIES[0] else {host: device}
    if names:
        protos.keep_nodes(graph, [node for node in graph.node if node.op_type not in _COPIES])
        for node in graph.node:
            protos.rename(node, names)


def _drop_unread(graph: onnx.GraphProto) -> None:
    wanted, kept = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            wanted.update(filter(None, protos.reads(node)))
    if len(kept) < len(graph.node):
        protos.keep_nodes(graph, reversed(kept))


def _distinct(name: str, taken: set[str]) -> str:
    others = (f"{name}_token_{number}" for number in itertools.count())
    free = next(each for each in itertools.chain([name], others) if each not in taken)
    taken.add(free)
    return free


def mark_for_cpu(path: Path, reasons: Mapping[str, Reason]) -> None:
    """Put the nodes of these names on the CPU, and no others."""
    with protos.editing(path) as model:
        for node in protos.nodes(model):
            entries = {entry.key: entry.value for entry in node.metadata_props}
            entries = {key: text for key, text in entries.items() if key not in (LAYER, _WHY)}
            if node.name in reasons:
                entries |= {LAYER: HOST_LAYER, _WHY: " ".join(reasons[node.name])}
            del node.metadata_props[:]
            for key, text in entries.items():
                node.metadata_props.add(key=key, value=text)


def marked_reason(node: ir.Node) -> Reason | None:
    """Why `mark_for_cpu` has put the node there, if it has."""
    code, _, detail = node.metadata_props.get(_WHY, "").partition(" ")
    return Reason(code, detail) if code else None


def keep_apart(paths: Sequence[Path]) -> None:
    """Rename the nodes, weights and inner tensors that have the same names in several graphs."""
    graphs = [protos.read_graph(path).graph for path in paths]
    shared = {value.name for graph in graphs for value in (*graph.input, *graph.output)}
    tensors, nodes = set(shared), set[str]()
    for path in paths:
        with protos.editing(path) as model:
            graph = model.graph
            own = [name for node in graph.node for name in node.output if name]
            own += (tensor.name for tensor in graph.initializer)
            ends = {value.name for value in (*graph.input, *graph.output)}
            if model.ir_version < 4:  # Every weight is listed as an input.
                ends -= {t.name for t in graph.initializer} - {v.name for v in graph.output}
            clashing = [name for name in own if name in tensors and name not in ends]
            tensors.update(own)
            names = {name: _distinct(name, tensors) for name in clashing}
            for node in graph.node:
                protos.rename(node, names)
                node.name = node.name and _distinct(node.name, nodes)
            for each in (*graph.initializer, *graph.value_info, *graph.input):
                each.name = names.get(each.name, each.name)  # type: ignore[attr-defined]


def separate_random_streams(paths: Sequence[Path]) -> None:
    """Keep the random numbers of graphs that run in one process independent."""
    taken: set[int] = set()
    for path in paths if len(paths) > 1 else ():
        # Editing would read the weights that are within a file.
        if any(node.op_type in protos.RANDOM_OPERATORS for node in protos.nodes(read_proto(path))):
            with protos.editing(path) as model:
                slicing.separate_random_streams(model, taken)


def _hide_other_versions(model: onnx.ModelProto, version: int) -> None:
    """Move the operators that are others in opset `version` to a domain that nothing knows."""
    own = next((entry.version for entry in model.opset_import if not entry.domain), version)
    for node in protos.nodes(model) if own != version else ():
        if not node.domain and not is_same_in("", node.op_type, own, version):
            node.domain = f"opset{own}"


def stitch(paths: Sequence[Path], interface: Interface) -> onnx.ModelProto:
    """One model, to analyse and not to run, of graphs in one folder that are kept apart."""
    models = list(map(regions.read_expanded, paths))
    whole = onnx.ModelProto(ir_version=models[0].ir_version)
    imports = {entry.domain: entry for model in models for entry in model.opset_import}
    whole.opset_import.extend(imports.values())
    for model in models:  # Lowering may have raised the opset of some.
        _hide_other_versions(model, imports[""].version if "" in imports else 0)
    functions = {(f.domain, f.name, f.overload): f for model in models for f in model.functions}
    whole.functions.extend(functions.values())
    graph, defined = whole.graph, set[str]()
    results: dict[str, onnx.ValueInfoProto] = {}
    graph.name = "stitched"
    for part in (model.graph for model in models):
        graph.initializer.extend(each for each in part.initializer if each.name not in defined)
        sparse = part.sparse_initializer
        graph.sparse_initializer.extend(each for each in sparse if each.values.name not in defined)
        graph.input.extend(value for value in part.input if value.name not in defined)
        graph.node.extend(part.node)
        graph.value_info.extend([*part.value_info, *part.output])
        results |= {value.name: value for value in part.output}
        defined.update(results, (each.values.name for each in sparse))
        defined.update(value.name for value in part.input)
    graph.output.extend(results[name] for name in interface.outputs)
    return whole
