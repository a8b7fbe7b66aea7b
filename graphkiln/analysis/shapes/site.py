"""What a transfer function sees of a node, and the table of those functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from graphkiln.analysis.shapes import dims
from graphkiln.analysis.shapes.dims import Dim
from graphkiln.analysis.shapes.fact import Fact, Shape, is_static
from graphkiln.ir.operators import RUNTIME, operand

if TYPE_CHECKING:
    from graphkiln.analysis.shapes.facts import Facts


class Undecided(Exception):
    """A transfer function or a rule needs something that is not known."""


DECLINED = (Undecided, IndexError, ValueError, ZeroDivisionError)
"""Too little is known, or the node's attributes and shapes do not fit, so that it cannot run.

A valid model may hold such a node, in a branch that its inputs never take.
"""


@dataclass(slots=True)
class Site:
    """One node, with the facts about its inputs."""

    facts: Facts
    node: ir.Node
    inputs: tuple[Fact, ...]

    @property
    def dtype(self) -> ir.DataType | None:
        """The element type of the first input."""
        return self.inputs[0].dtype

    def shape(self, index: int = 0) -> Shape:
        """The shape of an input, which must be known."""
        shape = self.inputs[index].shape
        if shape is None:
            raise Undecided
        return shape

    def attribute(self, name: str) -> Any:
        """An attribute or an input in its place, which must be constant or left out."""
        value = self.facts.opset.attribute(self.node, name)
        if value is RUNTIME:
            value = self.sizes(name)
            if not is_static(value):
                raise Undecided
            return list(value)
        return value

    def sizes(self, name: str) -> Shape | None:
        """An attribute that lists integers, which may be computed; None if it is left out."""
        signature = self.facts.opset.signature(self.node)
        assert signature is not None
        if name not in signature.inputs:
            listed = self.facts.opset.attribute(self.node, name)
            if listed is RUNTIME:
                raise Undecided
            return None if listed is None else tuple(listed)
        index = signature.inputs[name]
        return None if operand(self.node, index) is None else self.elements(index).content

    def elements(self, index: int) -> Fact:
        """The fact about a small integer input, with atoms for content that is not known."""
        fact, value = self.inputs[index], self.node.inputs[index]
        if fact.content is not None:
            return fact
        if not fact.can_hold_content or not is_static(fact.shape):
            raise Undecided
        count = math.prod(fact.shape)
        return fact.holding(dims.atom("element", value, i, is_size=False) for i in range(count))

    def has_content(self, result: Fact) -> bool:
        """Whether the elements of `result` are worth computing, and all inputs have `elements`."""
        return (
            result.can_hold_content
            and any(fact.content is not None for fact in self.inputs)
            and all(fact.can_hold_content for fact in self.inputs)
        )

    def unknown(self, axis: int, output: int = 0) -> Dim:
        """The size of an output's axis, where nothing else is known about it."""
        return dims.atom("axis", self.node.outputs[output], axis)

    def unknown_shape(self, rank: int, output: int = 0) -> Shape:
        """An output's shape, where only its rank is known."""
        return tuple(self.unknown(axis, output) for axis in range(rank))


def from_front(axis: int, rank: int) -> int:
    """Count `axis` from the front; a node that names no real axis is left alone."""
    if not -rank <= axis < rank:
        raise Undecided
    return axis % rank


Transfer = Callable[[Site], Fact | list[Fact]]
TRANSFERS: dict[str, Transfer] = {}


def transfer(*op_types: str | Iterable[str]) -> Callable[[Transfer], Transfer]:
    """Register a function that gives the facts about the outputs of standard operators."""

    def register(function: Transfer) -> Transfer:
        for group in op_types:
            TRANSFERS.update(dict.fromkeys([group] if isinstance(group, str) else group, function))
        return function

    return register
