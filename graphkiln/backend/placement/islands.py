"""Find work on a device that is too small to pay for the copies to and from it."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

import onnx_ir as ir

from graphkiln.analysis.cost import operations
from graphkiln.analysis.sizes import Sizes, likely_shape
from graphkiln.backend.placement.segments import partition
from graphkiln.ir import walk

OPERATIONS_PER_ELEMENT = 2
"""A CPU does about this much elementwise arithmetic in the time of copying one element."""

UnitOf = Callable[[ir.Node], Hashable]


def find_islands(
    graph: ir.Graph, on_cpu: set[ir.Node], unit_of: UnitOf, sizes: Callable[[], Sizes]
) -> Iterator[list[ir.Node]]:
    """Yield the connected parts of a device's segments that the CPU feeds, reads, and does sooner.

    The model's own inputs and outputs count as no copies: a caller may keep them on the device.
    """
    consumers = defaultdict(set)
    for node in graph:
        for value in walk.reads(node):
            consumers[value].add(node)

    def elements(values: list[ir.Value]) -> int:
        return sum(math.prod(likely_shape(sizes().facts.of(value))) for value in values)

    for segment in partition(graph, lambda node: "" if node in on_cpu else "device", unit_of):
        for nodes in _connected(segment.nodes, unit_of) if segment.device else ():
            inside = set(nodes)
            read = {v for n in nodes for v in walk.reads(n) if v.producer() is not None}
            read = {value for value in read if value.producer() not in inside}
            made = [value for node in nodes for value in node.outputs]
            copied_in = [value for value in read if value.producer() in on_cpu]
            copied_out = [value for value in made if consumers[value] & on_cpu]
            if copied_in and copied_out:
                new = [value for value in read if value.producer() not in on_cpu]
                new += (value for value in made if consumers[value] - on_cpu - inside)
                work = sum(operations(node, sizes().facts) for node in nodes)
                if work < OPERATIONS_PER_ELEMENT * (
                    elements(copied_in + copied_out) - elements(new)
                ):
                    yield nodes


def _connected(nodes: list[ir.Node], unit_of: UnitOf) -> Iterator[list[ir.Node]]:
    inside = set(nodes)
    links: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
    for node in nodes:
        producers = (value.producer() for value in walk.reads(node))
        for other in (unit_of(node) or node, *filter(inside.__contains__, producers)):
            links[node].append(other)
            links[other].append(node)
    for start in nodes:
        part: list[ir.Node] = []
        pending: list[Hashable] = [start]
        while pending:
            if (member := pending.pop()) in links:
                pending += links.pop(member)
                part += [member] if isinstance(member, ir.Node) else []
        if part:
            yield part
