"""Which tensors are stored with their channels last.

A kernel's code speaks of each tensor by the axes that the model gives it. Only the offset of an
element depends on how the tensor is stored, so every operator works on both layouts. A tensor whose
channels are last has a twin in the graph, which the kernels write and read. If a node of ONNX
Runtime needs the tensor too, a Transpose makes it from the twin.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Fact, Facts
from graphkiln.ir import walk
from graphkiln.ir.names import Names

T = TypeVar("T")


def channels_last(axes: Sequence[T]) -> tuple[T, ...]:
    """What a shape or an index becomes in the twin."""
    return axes[0], *axes[2:], axes[1]


def channels_first(axes: Sequence[T]) -> tuple[T, ...]:
    """The reverse."""
    return axes[0], axes[-1], *axes[1:-1]


def has_two_layouts(fact: Fact) -> bool:
    """Whether the place of a tensor's channels matters."""
    shape = fact.shape or ()
    return len(shape) in (3, 4) and shape[1] != 1 and set(shape[2:]) != {1}


class Twins:
    """Those of one graph."""

    def __init__(self, graph: ir.Graph, facts: Facts, names: Names) -> None:
        self._graph, self._facts, self._names = graph, facts, names
        self.of: dict[ir.Value, ir.Value] = {}

    def add(self, value: ir.Value) -> None:
        """Have `value` stored with its channels last."""
        fact = self._facts.of(value)
        twin = self.of[value] = self._value(f"{value.name}_channels_last")
        self._facts.assume({twin: Fact(fact.dtype, channels_last(fact.shape or ()))})

    def join(self) -> None:
        """Add the Transposes between the kernels and the nodes that ONNX Runtime runs."""
        for value, twin in self.of.items():
            axes = range(self._facts.of(value).least_rank)
            if (producer := twin.producer()) is None:  # ONNX Runtime makes the value.
                if walk.is_read(twin) and (producer := value.producer()) is not None:
                    self._graph.insert_after(producer, _transpose(value, channels_last(axes), twin))
                continue
            order = channels_first(axes)
            for node in dict.fromkeys(walk.consumers(value)):
                if node.graph is self._graph and not node.domain:
                    self._read_twin(node, twin, order)
            if walk.is_read(value):
                self._graph.insert_after(producer, _transpose(twin, order, value))

    def _read_twin(self, node: ir.Node, twin: ir.Value, order: Sequence[int]) -> None:
        """Spare a Transpose or a Shape the copy."""
        attributes = node.attributes
        if node.op_type == "Transpose":
            perm = [order[axis] for axis in attributes.get_ints("perm", range(len(order))[::-1])]
            walk.set_input(node, 0, twin)
            attributes["perm"] = ir.AttrInt64s("perm", perm)
            if perm == sorted(perm) and not node.outputs[0].is_graph_output():
                for consumer, place in node.outputs[0].uses():
                    walk.set_input(consumer, place, twin)
                walk.dissolve(node)
                walk.unlink(node)
        elif node.op_type == "Shape":
            axes = order[attributes.get_int("start", 0) : attributes.get_int("end", len(order))]
            sizes, picks = self._value("twin_sizes"), self._value("twin_axes")
            picks.const_value = ir.tensor(np.array(axes, np.int64))
            self._graph.register_initializer(picks)
            measure = ir.Node("", "Shape", [twin], outputs=[sizes])
            pick = ir.Node("", "Gather", [sizes, picks], outputs=walk.dissolve(node))
            self._graph.insert_before(node, [measure, pick])
            walk.unlink(node)

    def _value(self, stem: str) -> ir.Value:
        return ir.Value(name=self._names.fresh(stem))


def _transpose(source: ir.Value, perm: Sequence[int], result: ir.Value) -> ir.Node:
    return ir.Node("", "Transpose", [source], [ir.AttrInt64s("perm", list(perm))], outputs=[result])
