"""A graph as a flat list of nodes for the page to draw, with those of subgraphs among them."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.backend.native.summary import Home
from graphkiln.fusion.groups import find_groups
from graphkiln.ir import composites, walk
from graphkiln.ir.load import load
from graphkiln.options import MAX_GROUP_SIZE
from graphkiln.report import DrawnNode, Placement
from graphkiln.targets.target import CPU

MAX_NODES = 20_000


def draw(
    path: Path, work: Path, placement: Placement | None = None, homes: Mapping[str, Home] = {}
) -> list[DrawnNode]:
    """Constants are left out. A fusion group that is a function is drawn as its operators."""
    model = load(path, work).model
    facts = Facts.inferred(model)
    drawing = _Drawing(facts, placement)
    for value in model.graph.inputs:
        drawing.add(value.name or "", "input", [], [value])
    drawing.add_graph(model.graph)
    for value in model.graph.outputs:
        drawing.add(value.name or "", "output", [value], [value], is_producer=False)
    drawing.mark_native(homes)
    return drawing.nodes


class _Drawing:
    def __init__(self, facts: Facts, placement: Placement | None) -> None:
        self.nodes: list[DrawnNode] = []
        self._tensors: dict[int, str] = {}
        """The first output of each operator, by its number."""
        self._facts, self._groups = facts, itertools.count()
        self._producers: dict[ir.Value | None, int] = {}
        self._device = next((d for d in placement.nodes if d != CPU), CPU) if placement else None
        back_offs = placement.back_offs if placement else []
        self._on_cpu = {name for each in back_offs for name in (each.node, each.output)}

    def add(
        self,
        name: str,
        operator: str,
        reads: list[ir.Value | None],
        makes: list[ir.Value],
        *,
        is_producer: bool = True,
    ) -> DrawnNode:
        numbers = sorted({self._producers[value] for value in reads if value in self._producers})
        self._producers |= dict.fromkeys(makes if is_producer else (), len(self.nodes))
        text = "; ".join(self._describe(value) for value in makes if value.name)
        self.nodes.append(DrawnNode(name=name, operator=operator, reads=numbers, makes=text))
        return self.nodes[-1]

    def add_graph(self, graph: ir.Graph) -> None:
        groups: dict[ir.Node, int] = {}
        for _, members in find_groups(graph, self._facts, MAX_GROUP_SIZE):
            groups |= dict.fromkeys(members, next(self._groups)) if len(members) > 1 else {}
        for node in graph:
            function = self._facts.model.functions.get(node.op_identifier())
            is_ours = function is not None and node.domain == composites.DOMAIN
            if function and is_ours and composites.COMPOSITE not in function.metadata_props:
                self._add_group(node, function)
            else:
                self._add_node(node, groups.get(node))

    def mark_native(self, homes: Mapping[str, Home]) -> None:
        """A node whose tensor has no home was merged into the node that reads it."""
        inherited: dict[int, Home] = {}
        for number, tensor in reversed(self._tensors.items()):
            node, home = self.nodes[number], homes.get(tensor) or inherited.get(number, Home())
            node.kernel, node.region = home
            inherited |= dict.fromkeys(node.reads, home)

    def _add_node(self, node: ir.Node, group: int | None, name: str = "") -> None:
        reads = list(node.inputs)
        for body in walk.subgraphs(node):
            self.add_graph(body)
            reads.extend(body.outputs)
        first = walk.first_output(node)
        drawn = self.add(name or node.name or first, node.op_type, reads, list(node.outputs))
        self._tensors[len(self.nodes) - 1] = first
        is_on_cpu = not self._on_cpu.isdisjoint((drawn.name, first))
        drawn.device, drawn.group = CPU if is_on_cpu else self._device, group

    def _add_group(self, call: ir.Node, function: ir.Function) -> None:
        def pass_on(sources: list[ir.Value | None], values: list[ir.Value]) -> None:
            for source, value in zip(sources, values, strict=False):
                self._producers.pop(value, None)
                if source in self._producers:
                    self._producers[value] = self._producers[source]

        pass_on(list(call.inputs), list(function.inputs))
        group, labels = next(self._groups), composites.kept_labels(call, list(function))
        for node in function:
            label = labels.get(node)
            self._add_node(node, group, (label.name or label.outputs[0]) if label else "")
            self.nodes[-1].makes = "; ".join(label.outputs) if label else ""
            self._tensors[len(self.nodes) - 1] = label.outputs[0] if label else ""
        self._tensors[len(self.nodes) - 1] = walk.first_output(call)
        self.nodes[-1].makes = "; ".join(map(self._describe, call.outputs))
        pass_on(list(function.outputs), list(call.outputs))

    def _describe(self, value: ir.Value) -> str:
        fact = self._facts.of(value)
        if fact.dtype is None or not fact.is_tensor:
            return value.name or ""
        return f"{value.name}: {fact.dtype.name.lower()}{fact.spelled_shape}"
