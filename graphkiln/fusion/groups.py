"""Find fusion groups, as TVM's FuseOps does. This changes nothing.

A node joins its immediate post-dominator together with everything between the two. So a group has
one last node, nothing outside reads its other values, and no group can depend on itself.

        Conv            Conv's post-dominator is Mul. Both paths are elementwise, so all three
       /    \\           are a group. Relu is Mul's post-dominator, and joins next.
    Sigmoid  |
       \\    /
        Mul -> Relu

Conv-like operators go first, so that nothing else takes their tails.
"""

from collections.abc import Mapping

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.fusion.dominators import post_dominators
from graphkiln.fusion.kinds import Kind, kind_of
from graphkiln.ir import walk


def find_groups(
    graph: ir.Graph, facts: Facts, max_size: int, kinds: Mapping[ir.Node, Kind] | None = None
) -> list[tuple[Kind, list[ir.Node]]]:
    """Each group's kind and its nodes in order. Opaque nodes are in no group.

    `kinds` replaces the operators' own, and makes every node that it lacks opaque.
    """
    if kinds is None:
        kinds = {node: kind_of(node, facts.opset) for node in graph}
    grouping = _Grouping(graph, facts, max_size, kinds)
    for node in range(len(grouping.nodes)):
        if grouping.kind(node) == Kind.CONV_LIKE:
            grouping.merge(node, Kind.ELEMENTWISE, Kind.BROADCAST, Kind.BROADCAST)
    for node in range(len(grouping.nodes)):
        if (kind := grouping.kind(node)) <= Kind.INJECTIVE:
            # Elementwise work on a side input also fits into the tail of a conv-like group.
            last = Kind.CONV_LIKE if kind <= Kind.BROADCAST else Kind.REDUCTION
            grouping.merge(node, Kind.REDUCTION, Kind.INJECTIVE, last)
    members: dict[int, list[ir.Node]] = {}
    for number, member in enumerate(grouping.nodes):
        members.setdefault(grouping.leader(number), []).append(member)
    found = ((grouping.kind(leader), members[leader]) for leader in sorted(members))
    return [(kind, nodes) for kind, nodes in found if kind != Kind.OPAQUE]


class _Grouping:
    """Disjoint sets of the graph's nodes, by number. A set's leader is its last node."""

    def __init__(
        self, graph: ir.Graph, facts: Facts, max_size: int, kinds: Mapping[ir.Node, Kind]
    ) -> None:
        self.nodes = list(graph)
        self._max_size = max_size
        self._kinds = [kinds.get(node, Kind.OPAQUE) for node in self.nodes]
        self._leaders, self._sizes = list(range(len(self.nodes))), [1] * len(self.nodes)
        numbers = {node: number for number, node in enumerate(self.nodes)}
        self._edges: list[dict[int, Kind]] = [{} for _ in self.nodes]
        for number, node in enumerate(self.nodes):
            for value in walk.reads(node):
                if (source := numbers.get(value.producer())) is not None:  # type: ignore[arg-type]
                    kind = _edge_kind(value, node, self._kinds[number], facts)
                    self._edges[source][number] = max(kind, self._edges[source].get(number, kind))
            if any(value.is_graph_output() for value in node.outputs):
                self._edges[number][len(self.nodes)] = Kind.OPAQUE
        self._dominators = post_dominators(self._edges)

    def leader(self, node: int) -> int:
        while self._leaders[node] != node:
            self._leaders[node] = self._leaders[self._leaders[node]]
            node = self._leaders[node]
        return node

    def kind(self, node: int) -> Kind:
        """The least free kind in the node's group."""
        return self._kinds[self.leader(node)]

    def merge(self, source: int, on_edges: Kind, between: Kind, last: Kind) -> None:
        """Join `source` to its post-dominator, unless a kind on the way exceeds its limit."""
        sink = self._dominators[source]
        if sink == len(self.nodes) or self.leader(source) == (target := self.leader(sink)):
            return
        if self._kinds[target] > last:
            return
        if self._kinds[target] == Kind.CONV_LIKE:
            between = min(between, Kind.BROADCAST)
        joining = {self.leader(source)}
        size = self._sizes[target] + self._sizes[self.leader(source)]
        pending, seen = [source], {source, sink}
        while pending and size <= self._max_size:
            for consumer, edge in self._edges[pending.pop()].items():
                if edge > on_edges:
                    return
                if consumer not in seen:
                    seen.add(consumer)
                    pending.append(consumer)
                    if (group := self.leader(consumer)) != target and group not in joining:
                        if self._kinds[group] > between:
                            return
                        joining.add(group)
                        size += self._sizes[group]
        if size <= self._max_size:
            self._sizes[target] = size
            for group in joining:
                self._leaders[group] = target
                self._kinds[target] = max(self._kinds[target], self._kinds[group])


def _edge_kind(value: ir.Value, consumer: ir.Node, kind: Kind, facts: Facts) -> Kind:
    """A broadcast is elementwise for an input that it is not known to repeat."""
    if kind != Kind.BROADCAST or consumer.op_type == "Expand":
        return kind
    own, whole = facts.of(value).shape, facts.of(consumer.outputs[0]).shape
    if own is None or whole is None:
        return Kind.ELEMENTWISE
    padded = (1,) * (len(whole) - len(own)) + own
    is_repeated = any(a == 1 and b != 1 for a, b in zip(padded, whole, strict=False))
    return Kind.BROADCAST if is_repeated else Kind.ELEMENTWISE
