"""Value names. Within a graph and its subgraphs each is used once, so no edit can capture one."""

from collections import Counter

import onnx_ir as ir

from graphkiln.ir import walk


class Names:
    """Hands out names that no value or node under `root` has."""

    def __init__(self, root: ir.Graph) -> None:
        self._values = {value.name for graph in walk.graphs(root) for value in walk.defined(graph)}
        self._nodes = {node.name for node in walk.nodes(root)}
        self._counts: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        """A new name that starts with `stem`."""
        while True:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
            if name not in self._values and name not in self._nodes:
                self._values.add(name)
                self._nodes.add(name)
                return name

    def claim(self, name: str, *, is_node: bool = False) -> str:
        """`name` itself if it is free, or else a new one that starts with it."""
        taken = self._nodes if is_node else self._values
        if name in taken:
            return self.fresh(name)
        taken.add(name)
        return name

    def release(self, node: ir.Node) -> None:
        """Free the name of a node that is about to go."""
        self._nodes.discard(node.name)


def make_unique(root: ir.Graph) -> None:
    """Rename the values and nodes in subgraphs whose names also occur elsewhere under `root`."""
    graphs = list(walk.graphs(root))
    if len(graphs) == 1:
        return
    names = Names(root)
    value_names: set[str | None] = set()
    node_names: set[str] = set()
    for graph in graphs:
        for value in list(walk.defined(graph)):
            if value.name in value_names:
                value.name = names.fresh(value.name or "value")
            value_names.add(value.name)
        for node in graph:
            if node.name in node_names:
                node.name = names.fresh(node.name)
            if node.name:
                node_names.add(node.name)
