"""Group nodes into segments that each run on one device, in an order that has no cycle.

    a(cpu) -> b(gpu) -> c(cpu)        a and c share a device but not a segment: together they
        \\_______________/             would both feed b and wait for it.

A segment takes every node of its device that is ready, and all that become ready meanwhile. Only
then does the next device get its turn. Each device is tried as the first, which for two devices
gives the fewest segments that there can be.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphkiln.ir import walk
from graphkiln.ir.operators import constant

Group = tuple[str, list[ir.Node]]


@dataclass(frozen=True)
class Segment:
    """Nodes for one device, with the tensors, other than weights, that cross its boundary."""

    device: str
    nodes: list[ir.Node]
    depends_on: list[int]
    inputs: list[ir.Value]
    outputs: list[ir.Value]

    @property
    def weight_bytes(self) -> int:
        """The size of the weights that its nodes read, in subgraphs too."""
        nodes = (each for node in self.nodes for each in (node, *walk.inside(node)))
        read = {value for node in nodes for value in node.inputs if value is not None}
        return sum(value.const_value.nbytes for value in read if value.const_value is not None)


def partition(
    graph: ir.Graph,
    device_of: Callable[[ir.Node], str],
    unit_of: Callable[[ir.Node], Hashable] = lambda _: None,
) -> list[Segment]:
    """Cut `graph`. A node with subgraphs stays whole, and depends on what they capture."""
    return describe(graph, group(list(graph), device_of, unit_of))


def group(
    nodes: Sequence[ir.Node],
    device_of: Callable[[ir.Node], str],
    unit_of: Callable[[ir.Node], Hashable],
) -> list[Group]:
    """Group sorted nodes. Those of one device that share a unit other than None stay together."""
    units: defaultdict[Hashable, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        unit = unit_of(node)
        units[node if unit is None else (unit, device_of(node))].append(node)
    members = list(units.values())
    devices = [device_of(each[0]) for each in members]
    tries = (_take_turns(members, devices, first) for first in dict.fromkeys(devices))
    turns = min(tries, key=len, default=[])
    if sum(len(each) for _, each in turns) < len(nodes):  # A path leaves a unit and comes back.
        return group(nodes, device_of, lambda _: None)
    place = {node: index for index, node in enumerate(nodes)}
    return [(device, sorted(each, key=place.__getitem__)) for device, each in turns]


def describe(graph: ir.Graph, groups: Sequence[Group]) -> list[Segment]:
    """The segments of these groups of nodes, which are in dependency order."""
    home = {node: index for index, (_, nodes) in enumerate(groups) for node in nodes}

    def source(value: ir.Value) -> int | None:
        producer = value.producer()
        return None if producer is None else home[producer]

    inputs = [
        list(
            dict.fromkeys(
                value
                for node in nodes
                for value in walk.reads(node)
                if source(value) != index and (value.producer() or constant(value) is None)
            )
        )
        for index, (_, nodes) in enumerate(groups)
    ]
    exported = {*graph.outputs, *(value for values in inputs for value in values)}
    return [
        Segment(
            device,
            nodes,
            sorted({index for index in map(source, values) if index is not None}),
            values,
            [value for node in nodes for value in node.outputs if value in exported],
        )
        for (device, nodes), values in zip(groups, inputs, strict=True)
    ]


def _take_turns(units: list[list[ir.Node]], devices: list[str], first: str) -> list[Group]:
    home = {node: index for index, nodes in enumerate(units) for node in nodes}
    waiting: list[int] = []
    consumers: defaultdict[int, list[int]] = defaultdict(list)
    ready: defaultdict[str, list[int]] = defaultdict(list, {first: []})
    for index, nodes in enumerate(units):
        producers = (value.producer() for node in nodes for value in walk.reads(node))
        sources = {home[producer] for producer in producers if producer in home} - {index}
        waiting.append(len(sources))
        for source in sources:
            consumers[source].append(index)
        if not sources:
            ready[devices[index]].append(index)
    groups = []
    while ready:
        device = next(iter(ready))
        queue, nodes = ready[device], []
        while queue:
            nodes += units[index := queue.pop()]
            for consumer in consumers[index]:
                waiting[consumer] -= 1
                if not waiting[consumer]:
                    ready[devices[consumer]].append(consumer)
        del ready[device]
        if nodes:
            groups.append((device, nodes))
    return groups
