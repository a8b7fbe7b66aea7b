"""Group nodes into segments that each run on one device, in an order that has no cycle.

    a(cpu) -> b(gpu) -> c(cpu)        a and c share a device but not a segment: together they
        \\_______________/             would both feed b and wait for it.

A segment takes every node of its device that is ready, and all that become ready meanwhile. Only
then does the next device get its turn, so the segments are few and their order is topological.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from graphkiln.model import walk
from graphkiln.model.operators import constant


@dataclass(frozen=True)
class Segment:
    """Nodes for one device, with the tensors, other than weights, that cross its boundary."""

    device: str
    nodes: list[ir.Node]
    depends_on: list[int]
    inputs: list[ir.Value]
    outputs: list[ir.Value]


def partition(graph: ir.Graph, device_of: Callable[[ir.Node], str]) -> list[Segment]:
    """Cut `graph`. A node with subgraphs stays whole, and depends on what they capture."""
    reads = {node: list(dict.fromkeys(walk.reads(node))) for node in graph}
    groups = _group(reads, device_of)
    home = {node: index for index, (_, nodes) in enumerate(groups) for node in nodes}

    def source(value: ir.Value) -> int | None:
        producer = value.producer()
        return None if producer is None else home[producer]

    inputs = [
        list(
            dict.fromkeys(
                value
                for node in nodes
                for value in reads[node]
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


def _group(
    reads: dict[ir.Node, list[ir.Value]], device_of: Callable[[ir.Node], str]
) -> list[tuple[str, list[ir.Node]]]:
    waiting: dict[ir.Node, int] = {}
    readers: defaultdict[ir.Node, list[ir.Node]] = defaultdict(list)
    ready: defaultdict[str, deque[ir.Node]] = defaultdict(deque)
    for node, values in reads.items():
        producers = [producer for value in values if (producer := value.producer()) is not None]
        waiting[node] = len(producers)
        for producer in producers:
            readers[producer].append(node)
        if not producers:
            ready[device_of(node)].append(node)
    groups = []
    while ready:
        device = next(iter(ready))
        queue, nodes = ready[device], []
        while queue:
            nodes.append(queue.popleft())
            for reader in readers[nodes[-1]]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    ready[device_of(reader)].append(reader)
        del ready[device]
        groups.append((device, nodes))
    return groups
