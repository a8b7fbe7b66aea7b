"""Match a pattern at a node, backtracking over alternatives and operand orders."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.ir import walk
from graphkiln.ir.operators import BROADCASTING, COMMUTATIVE, RUNTIME, constant
from graphkiln.rewrite.pattern import (
    Absent,
    Const,
    Maybe,
    Named,
    Number,
    OneOf,
    Op,
    Output,
    Pattern,
    Scalar,
    Var,
)

Bindings = dict[str | Op, Any]
"""What each variable's name stands for, and the node that each operator pattern matched."""

_VARIADIC = frozenset({"Concat", "Max", "Mean", "Min", "SequenceConstruct", "Sum"})
# How far a stored constant may be from the number that it stands for, relatively.
_PRECISION = {
    ir.DataType.FLOAT: 3e-7,
    ir.DataType.FLOAT16: 1e-3,
    ir.DataType.DOUBLE: 1e-15,
    ir.DataType.BFLOAT16: 4e-3,
}


class Matcher:
    """Finds matches. It changes nothing."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._opset = facts.opset
        self._fillings: dict[ir.Value, float] = {}

    def matches(self, pattern: Pattern, node: ir.Node) -> Iterator[Bindings]:
        """Every way in which `pattern` matches with `node` at its root."""
        return self._value(pattern, node.outputs[0], node, {})

    def _value(
        self, pattern: Pattern, value: ir.Value | None, consumer: ir.Node, bound: Bindings
    ) -> Iterator[Bindings]:
        if isinstance(pattern, Op):
            node = None if value is None else value.producer()
            if node is not None and node.outputs[0] is value:
                yield from self._node(pattern, node, bound)
        elif isinstance(pattern, OneOf):
            for choice in pattern.choices:
                yield from self._value(choice, value, consumer, bound)
        elif isinstance(pattern, Maybe):
            yield from (
                [bound] if value is None else self._value(pattern.pattern, value, consumer, bound)
            )
        elif value is None or isinstance(pattern, Absent):
            if value is None and isinstance(pattern, Absent):
                yield bound
        elif isinstance(pattern, Named):
            yield from self._named(pattern, value, consumer, bound)
        elif isinstance(pattern, Output):
            if (node := value.producer()) is not None and value.index() == pattern.index:
                yield from self._node(pattern.pattern, node, bound)
        elif isinstance(pattern, Number | Scalar):
            number = self._scalar(value, consumer)
            if number is None:
                return
            if isinstance(pattern, Scalar):
                yield from _bind(bound, pattern.name, number)
            elif _stands_for(number, pattern.value, self.facts.of(value).dtype):
                yield bound
        elif not isinstance(pattern, Const) or constant(value) is not None:
            yield from _bind(bound, pattern.name, value)

    def _named(
        self, pattern: Named, value: ir.Value, consumer: ir.Node, bound: Bindings
    ) -> Iterator[Bindings]:
        if pattern.name in bound:
            yield from _bind(bound, pattern.name, value)
            return
        for extended in self._value(pattern.pattern, value, consumer, bound):
            if (constrained := self._constrained(pattern, value, extended)) is not None:
                yield {**constrained, pattern.name: value}

    def _constrained(self, pattern: Named, value: ir.Value, bound: Bindings) -> Bindings | None:
        fact = self.facts.of(value)
        if pattern.dtypes and (fact.dtype not in pattern.dtypes or not fact.is_tensor):
            return None
        if pattern.shape is not None:
            if fact.shape is None or len(fact.shape) != len(pattern.shape):
                return None
            for wanted, size in zip(pattern.shape, fact.shape, strict=True):
                if isinstance(wanted, str):
                    bound = {f"size {wanted}": size, **bound}
                    wanted = bound[f"size {wanted}"]
                if wanted is not None and wanted != size:
                    return None
        return bound if self._has_content(value, pattern.content) else None

    def _has_content(self, value: ir.Value, content: float | tuple[float, ...] | None) -> bool:
        if content is None:
            return True
        if (tensor := constant(value)) is None or tensor.dtype == ir.DataType.STRING:
            return False
        if isinstance(content, tuple):
            elements = tensor.numpy().ravel().tolist() if tensor.size == len(content) else None
            return elements is not None and all(
                _stands_for(*pair, tensor.dtype) for pair in zip(elements, content, strict=True)
            )
        if value not in self._fillings:  # A weight is read once, however often it is asked about.
            array = tensor.numpy()
            is_filled = array.size and (array == array.flat[0]).all()
            self._fillings[value] = array.flat[0].item() if is_filled else math.nan
        return _stands_for(self._fillings[value], content, tensor.dtype)

    def _node(self, pattern: Op, node: ir.Node, bound: Bindings) -> Iterator[Bindings]:
        if pattern.op_types and (
            node.op_type not in pattern.op_types or node.domain != pattern.domain
        ):
            return
        if pattern in bound:
            if bound[pattern] is node:
                yield bound
            return
        count, inputs = len(pattern.operands), node.inputs
        if count and node.op_type in _VARIADIC and len(inputs) != count:
            return
        if not self._opset.is_plain(node) and not (pattern.domain and _is_closed(node)):
            return
        bound = {**bound, pattern: node}
        if pattern.name is not None:
            bound[pattern.name] = node
        operands = [*inputs[:count], *[None] * (count - len(inputs))]
        orders = [operands]
        commutes = (
            node.op_type in COMMUTATIVE if pattern.commutative is None else pattern.commutative
        )
        if count == 2 and commutes and operands[0] is not operands[1]:
            orders.append(operands[::-1])
        for order in orders:
            for extended in self._operands(pattern.operands, order, node, bound):
                yield from self._attributes(pattern, node, extended)

    def _operands(
        self,
        patterns: Sequence[Pattern],
        values: Sequence[ir.Value | None],
        consumer: ir.Node,
        bound: Bindings,
    ) -> Iterator[Bindings]:
        if not patterns:
            yield bound
            return
        for extended in self._value(patterns[0], values[0], consumer, bound):
            yield from self._operands(patterns[1:], values[1:], consumer, extended)

    def _attributes(self, pattern: Op, node: ir.Node, bound: Bindings) -> Iterator[Bindings]:
        for name, wanted in pattern.attributes.items():
            actual = self._opset.attribute(node, name)
            if actual is RUNTIME:
                return
            if isinstance(wanted, Var):
                if bound.get(wanted.name, actual) != actual:
                    return
                bound = {**bound, wanted.name: actual}
            elif actual != wanted:
                return
        yield bound

    def _scalar(self, value: ir.Value, consumer: ir.Node) -> Any:
        tensor = constant(value)
        if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
            return None
        if len(tensor.shape) and consumer.op_type in BROADCASTING:
            others = (self.facts.of(other) for other in consumer.inputs if other is not value)
            if all(fact.least_rank < len(tensor.shape) for fact in others):
                return None
        return tensor.numpy().item()


def _is_closed(node: ir.Node) -> bool:
    """Whether a custom operator depends on nothing but its inputs and its own attributes."""
    return not walk.subgraphs(node) and not any(a.is_ref() for a in node.attributes.values())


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
