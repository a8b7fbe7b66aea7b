"""Match a pattern at a node, backtracking over alternatives and operand orders."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from graphkiln.model.operators import BROADCASTING, COMMUTATIVE, RUNTIME, constant
from graphkiln.model.shapes import Facts
from graphkiln.rewrite.pattern import Const, Maybe, Number, OneOf, Op, Pattern, Scalar, Var

Bindings = dict[str | Op, Any]
"""What each variable's name stands for, and the node that each operator pattern matched."""

_VARIADIC = frozenset({"Concat", "Max", "Mean", "Min", "SequenceConstruct", "Sum"})
# How far a stored constant may be from the number that it stands for, relatively.
_PRECISION = {ir.DataType.FLOAT: 3e-7, ir.DataType.FLOAT16: 1e-3, ir.DataType.DOUBLE: 1e-15}


class Matcher:
    """Finds matches. It changes nothing."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._opset = facts.opset

    def matches(self, pattern: Pattern, node: ir.Node) -> Iterator[Bindings]:
        """Every way in which `pattern` matches with `node` at its root."""
        return self._value(pattern, node.outputs[0], node, {})

    def _value(
        self, pattern: Pattern, value: ir.Value | None, reader: ir.Node, bound: Bindings
    ) -> Iterator[Bindings]:
        if isinstance(pattern, Op):
            node = None if value is None else value.producer()
            if node is not None and node.outputs[0] is value:
                yield from self._node(pattern, node, bound)
        elif isinstance(pattern, OneOf):
            for choice in pattern.choices:
                yield from self._value(choice, value, reader, bound)
        elif isinstance(pattern, Maybe):
            yield from (
                [bound] if value is None else self._value(pattern.pattern, value, reader, bound)
            )
        elif value is None:
            return
        elif isinstance(pattern, Number | Scalar):
            number = self._scalar(value, reader)
            if number is None:
                return
            if isinstance(pattern, Scalar):
                yield from _bind(bound, pattern.name, number)
            elif _stands_for(number, pattern.value, self._facts.of(value).dtype):
                yield bound
        elif not isinstance(pattern, Const) or constant(value) is not None:
            yield from _bind(bound, pattern.name, value)

    def _node(self, pattern: Op, node: ir.Node, bound: Bindings) -> Iterator[Bindings]:
        if pattern.op_types and (node.op_type not in pattern.op_types or node.domain):
            return
        if pattern in bound:
            if bound[pattern] is node:
                yield bound
            return
        count, inputs = len(pattern.operands), node.inputs
        if count and node.op_type in _VARIADIC and len(inputs) != count:
            return
        if not self._opset.is_plain(node):
            return
        bound = {**bound, pattern: node}
        if pattern.name is not None:
            bound[pattern.name] = node
        operands = [*inputs[:count], *[None] * (count - len(inputs))]
        orders = [operands]
        if count == 2 and node.op_type in COMMUTATIVE and operands[0] is not operands[1]:
            orders.append(operands[::-1])
        for order in orders:
            for extended in self._operands(pattern.operands, order, node, bound):
                yield from self._settings(pattern, node, extended)

    def _operands(
        self,
        patterns: Sequence[Pattern],
        values: Sequence[ir.Value | None],
        reader: ir.Node,
        bound: Bindings,
    ) -> Iterator[Bindings]:
        if not patterns:
            yield bound
            return
        for extended in self._value(patterns[0], values[0], reader, bound):
            yield from self._operands(patterns[1:], values[1:], reader, extended)

    def _settings(self, pattern: Op, node: ir.Node, bound: Bindings) -> Iterator[Bindings]:
        for name, wanted in pattern.settings.items():
            actual = self._opset.setting(node, name)
            if actual is RUNTIME:
                return
            if isinstance(wanted, Var):
                if bound.get(wanted.name, actual) != actual:
                    return
                bound = {**bound, wanted.name: actual}
            elif actual != wanted:
                return
        yield bound

    def _scalar(self, value: ir.Value, reader: ir.Node) -> Any:
        tensor = constant(value)
        if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
            return None
        if len(tensor.shape) and reader.op_type in BROADCASTING:
            others = (self._facts.of(other) for other in reader.inputs if other is not value)
            if all(fact.least_rank < len(tensor.shape) for fact in others):
                return None
        return tensor.numpy().item()


def _bind(bound: Bindings, name: str, value: Any) -> Iterator[Bindings]:
    if name not in bound:
        yield {**bound, name: value}
    elif bound[name] == value:
        yield bound


def _stands_for(number: float, wanted: float, dtype: ir.DataType | None) -> bool:
    """Whole numbers and halves can be stored exactly, so they must be."""
    if float(2 * wanted).is_integer() or dtype is None:
        return number == wanted
    return math.isclose(number, wanted, rel_tol=_PRECISION.get(dtype, 0))
