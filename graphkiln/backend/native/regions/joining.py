"""Put one node in the place of each run of nodes that the library can do by itself.

The runs follow the order in which ONNX Runtime has saved the graph, which is the one in which it
would run it. So no tensor is made earlier than it would have been.
"""

import itertools
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence

import onnx

from graphkiln.backend.native.regions.operations import Operation, fits, operation_of
from graphkiln.backend.native.regions.program import write_program
from graphkiln.ir import protos, regions
from graphkiln.ir.operators import VIEWS

_Types = Mapping[str, onnx.TypeProto.Tensor]


def join(model: onnx.ModelProto) -> list[int]:
    """Make regions in all graphs of a saved session, and return how many nodes each holds."""
    joiner = _Joiner(model)
    joiner.join(model.graph, {})
    return joiner.sizes


class _Joiner:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.sizes: list[int] = []
        self._opset = max(
            (each.version for each in model.opset_import if not each.domain), default=0
        )
        graphs = [body for body in protos.bodies(model) if isinstance(body, onnx.GraphProto)]
        self._definitions = Counter(name for graph in graphs for name in _defined(graph))
        self._node_names = {node.name for node in protos.nodes(model)}
        self._numbers = itertools.count()

    def join(self, graph: onnx.GraphProto, outer: _Types) -> None:
        types = _within(outer, graph)
        can_join = [self._can_join(node, types) for node in graph.node]
        for node, is_whole in zip(graph.node, can_join, strict=True):
            if not is_whole and not node.domain and node.op_type in ("If", "Loop", "Scan"):
                for body in protos.subgraphs(node):
                    self.join(body, types)
        given_out = {value.name for value in graph.output}
        last_read = {n: i for i, node in enumerate(graph.node) for n in protos.reads(node)}
        nodes: list[onnx.NodeProto] = []
        for is_run, group in itertools.groupby(range(len(graph.node)), can_join.__getitem__):
            indices = list(group)
            run = [graph.node[index] for index in indices]
            made = (name for node in run for name in node.output)
            leaving = {n for n in made if n in given_out or last_read.get(n, 0) > indices[-1]}
            inside, after = _without_last_views(run, leaving - given_out, types)
            leaving.update(name for node in after for name in node.input)
            region = self._region(graph, inside, leaving, types) if is_run else None
            nodes += run if region is None else [region, *after]
        protos.keep_nodes(graph, nodes)
        names = _defined(graph)
        declared = [value for value in graph.value_info if value.name in names]
        kept = onnx.GraphProto(value_info=declared)
        del graph.value_info[:]
        graph.value_info.extend(kept.value_info)

    def _operation(self, node: onnx.NodeProto, types: _Types) -> Operation | None:
        is_declared = all(name in types for name in node.output)
        return operation_of(node, types, self._opset) if is_declared else None

    def _can_join(self, node: onnx.NodeProto, types: _Types) -> bool:
        if node.domain or node.op_type != "If":
            return self._operation(node, types) is not None
        if not all(name in types for name in node.output) or not fits(types.get(node.input[0])):
            return False
        for branch in protos.subgraphs(node):
            inner = _within(types, branch)
            # Its tensors come to share one scope with those of the other graphs.
            is_apart = all(self._definitions[name] == 1 for name in _defined(branch))
            if not is_apart or branch.sparse_initializer:
                return False
            if not all(fits(inner.get(value.name)) for value in branch.output):
                return False
            if not all(self._can_join(each, inner) for each in branch.node):
                return False
        return True

    def _region(
        self,
        graph: onnx.GraphProto,
        nodes: Sequence[onnx.NodeProto],
        leaving: set[str],
        types: _Types,
    ) -> onnx.NodeProto | None:
        """The node for `nodes`, unless it would gain nothing. Branches give up their constants."""
        branches = [branch for node in nodes for branch in _branches(node)]
        count = len(nodes) + sum(len(branch.node) for branch in branches)
        made = dict.fromkeys(name for node in nodes for name in node.output)
        outputs = [name for name in made if name in leaving]
        if count < 2 or not outputs:
            return None
        for branch in branches:
            self._return_constants_by_nodes(branch)
        types = _within(types, *branches)
        for branch in branches:
            graph.initializer.extend(branch.initializer)
            del branch.initializer[:]
        reads = (name for node in nodes for name in protos.reads(node))
        inputs = list(dict.fromkeys(name for name in reads if name and name not in made))
        program = write_program(nodes, inputs, outputs, lambda n: self._operation(n, types))
        declared = [
            onnx.ValueInfoProto(name=name, type=onnx.TypeProto(tensor_type=types[name]))
            for name in made
            if name not in leaving
        ]
        names = (f"{regions.REGION}_{number}" for number in self._numbers)
        name = next(each for each in names if each not in self._node_names)
        self.sizes.append(count)
        body = onnx.GraphProto(node=nodes, value_info=declared)
        return regions.make_node(name, inputs, outputs, body, program)

    def _return_constants_by_nodes(self, branch: onnx.GraphProto) -> None:
        """Once the region is expanded, its branches may not return an outer tensor directly."""
        constants = {tensor.name for tensor in branch.initializer}
        for value in branch.output:
            if value.name in constants:
                names = (f"{value.name}/returned_{number}" for number in self._numbers)
                name = next(each for each in names if each not in self._definitions)
                branch.node.append(onnx.helper.make_node("Identity", [value.name], [name]))
                value.name = name


def _without_last_views(
    run: Sequence[onnx.NodeProto], passed_on: set[str], types: _Types
) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    """Split off the views of data that only later nodes read.

    They cost ONNX Runtime no copy, whereas a region has to give each output a buffer of its own.
    """
    inside: list[onnx.NodeProto] = []
    after: list[onnx.NodeProto] = []
    read, passed_on = set[str](), set(passed_on)
    for node in reversed(run):
        result = node.output[0] if node.op_type in VIEWS and not node.domain else ""
        is_data = result in types and types[result].elem_type != onnx.TensorProto.INT64
        if is_data and result in passed_on and result not in read:
            after.append(node)
            passed_on.update(node.input)
        else:
            inside.append(node)
            read.update(protos.reads(node))
    return inside[::-1], after[::-1]


def _branches(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """The graphs in `node`, at any depth."""
    found = list(protos.subgraphs(node))
    for graph in found:
        found += (inner for each in graph.node for inner in protos.subgraphs(each))
    return found


def _defined(graph: onnx.GraphProto) -> set[str]:
    made = (name for node in graph.node for name in node.output if name)
    return {*made, *(v.name for v in graph.input), *(t.name for t in graph.initializer)}


def _within(outer: _Types, *graphs: onnx.GraphProto) -> _Types:
    return ChainMap(dict(each for g in graphs for each in _types(g).items()), outer)  # type: ignore[arg-type]


def _types(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto.Tensor]:
    """What the graph declares of its tensors."""
    types = {
        each.name: onnx.helper.make_tensor_type_proto(each.data_type, each.dims).tensor_type
        for each in graph.initializer
    }
    values = (*graph.value_info, *graph.output, *graph.input)
    return types | {v.name: v.type.tensor_type for v in values if v.type.tensor_type.elem_type}
