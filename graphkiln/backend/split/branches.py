"""Make several Ifs of one, so that a model whose work is all inside an If can still be cut.

y = If(c) {a1; a2} {b1; b2}      =>     p, q = If(c) {a1; q is empty} {p is empty; b1}
                                        y    = If(c) {a2, from p}     {b2, from q}
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from graphkiln.analysis.cost import cost
from graphkiln.analysis.shapes import Facts
from graphkiln.backend.split import cuts
from graphkiln.ir import protos, walk
from graphkiln.ir.names import Names

_SIDES = ("then_branch", "else_branch")


def can_split(node: ir.Node, facts: Facts) -> bool:
    """Before opset 11, both branches must give the same shapes."""
    return node.op_identifier() == ("", "If", "") and facts.opset.version >= 11


def split(
    node: ir.Node, proto: onnx.NodeProto, count: int, sized: Facts, general: Facts, names: Names
) -> Iterator[onnx.NodeProto]:
    """Yield up to `count` nodes that do what `node`, whose serialised form is `proto`, does."""
    graphs = {attribute.name: attribute.g for attribute in proto.attribute}
    sides = [
        _Side(node.attributes[s].value, graphs[s], count, sized, general, names) for s in _SIDES
    ]
    count = max(len(side.ends) for side in sides)
    for part in range(count):
        is_last = part == count - 1
        handed = {} if is_last else {k: v for side in sides for k, v in side.handed(part).items()}
        if handed or is_last:
            branches = {
                name: side.graph(part, None if is_last else handed)
                for name, side in zip(_SIDES, sides, strict=True)
            }
            outputs = list(proto.output if is_last else handed)
            name = proto.name if is_last else names.fresh(f"{proto.name}_token")
            yield onnx.helper.make_node("If", proto.input, outputs, name, **branches)  # type: ignore[arg-type]


class _Side:
    """One branch, and where it is cut."""

    def __init__(
        self,
        graph: ir.Graph,
        proto: onnx.GraphProto,
        count: int,
        sized: Facts,
        general: Facts,
        names: Names,
    ) -> None:
        self._graph, self._proto, self._facts, self._names = graph, proto, general, names
        nodes = list(graph)
        prices = cuts.cut_costs(nodes, graph.outputs, sized, general)
        is_plain = all(general.of(value).is_tensor for each in nodes for value in each.outputs)
        costs = [cost(each, sized) for each in nodes]
        self.ends = cuts.choose(costs, prices, count) if nodes and is_plain else [len(nodes)]
        starts = [0, *self.ends]
        self._parts = [range(start, end) for start, end in zip(starts, self.ends, strict=False)]
        self._outer: dict[str, str] = {}
        """The name outside of each tensor that an earlier part has handed on."""

    def _indices(self, part: int, is_last: bool) -> Sequence[int]:
        """A branch with fewer parts than the other saves its last one for the end."""
        if is_last:
            return self._parts[-1]
        return self._parts[part] if part < len(self._parts) - 1 else ()

    def handed(self, part: int) -> dict[str, ir.Value]:
        """What a part hands on, by the names that it has outside."""
        nodes, indices = list(self._graph), self._indices(part, False)
        later = {v for node in nodes[max(indices, default=0) + 1 :] for v in walk.reads(node)}
        later.update(self._graph.outputs)
        made = (value for index in indices for value in nodes[index].outputs if value in later)
        return {self._names.fresh(value.name or ""): value for value in made}

    def graph(self, part: int, handed: dict[str, ir.Value] | None) -> onnx.GraphProto:
        """The branch for one part; for the last, if nothing is `handed` on."""
        graph = onnx.GraphProto(name=f"{self._proto.name}/{part}")
        graph.node.extend(self._proto.node[index] for index in self._indices(part, handed is None))
        for node in graph.node:
            protos.rename(node, self._outer)
        for outer, value in (handed or {}).items():
            fact, name = self._facts.of(value), value.name or ""
            if value.graph is self._graph:
                self._outer[name] = outer
            else:
                name, shape = self._names.fresh("unused"), [0] * (fact.rank or 0)
                zero: Any = b"" if fact.dtype == ir.DataType.STRING else 0
                empty = onnx.helper.make_tensor(
                    "", fact.dtype or 0, shape, [zero] * math.prod(shape)
                )
                graph.node.append(onnx.helper.make_node("Constant", [], [name], value=empty))
            axes = None if fact.rank is None else [None] * fact.rank
            graph.output.append(onnx.helper.make_tensor_value_info(name, fact.dtype or 0, axes))
        for result in self._proto.output if handed is None else ():
            graph.output.append(result)
            if result.name in self._outer:
                copy = onnx.helper.make_node("Identity", [self._outer[result.name]], [result.name])
                graph.node.append(copy)
        read = {name for node in graph.node for name in protos.reads(node)}
        read.update(value.name for value in graph.output)
        graph.initializer.extend(each for each in self._proto.initializer if each.name in read)
        sparse = self._proto.sparse_initializer
        graph.sparse_initializer.extend(each for each in sparse if each.values.name in read)
        return graph
