"""The engine's matcher, for users' patterns: it is bounded, and remembers its nearest miss."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.ir import walk
from graphkiln.ir.operators import RUNTIME, constant
from graphkiln.patterns import attributes
from graphkiln.rewrite.matcher import Bindings, Matcher
from graphkiln.rewrite.pattern import Absent, Const, Named, Number, Op, Output, Pattern, Var


class TooManySteps(Exception):
    """The allowance is used up."""


class Miss(NamedTuple):
    """An attempt that failed. The more it had matched by then, the nearer it is."""

    nearness: float
    root: ir.Node
    operators: int
    reason: str


class BoundedMatcher(Matcher):
    """Takes at most `steps_left` steps, which its user tops up."""

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self.steps_left = 0
        self.nearest: Miss | None = None

    def matches(self, pattern: Pattern, node: ir.Node) -> Iterator[Bindings]:
        self._root = node
        return super().matches(pattern, node)

    def miss(self, bound: Bindings, bonus: float, reason: Callable[[], str]) -> None:
        """Note a failure, if it is the nearest so far."""
        operators = sum(isinstance(key, Op) for key in bound)
        nearness = operators + bonus + len(bound) / 10_000
        if self.nearest is None or nearness > self.nearest.nearness:
            self.nearest = Miss(nearness, self._root, operators, reason())

    def _value(
        self, pattern: Pattern, value: ir.Value | None, consumer: ir.Node, bound: Bindings
    ) -> Iterator[Bindings]:
        self.steps_left -= 1
        if self.steps_left < 0:
            raise TooManySteps
        is_found = False
        for extended in super()._value(pattern, value, consumer, bound):
            is_found = True
            self.steps_left -= 1
            yield extended
        if not is_found and bound and (reason := _mismatch(pattern, value, bound)):
            self.miss(bound, 0, lambda: f"{_operand(value, consumer)} {reason}")

    def _attributes(self, pattern: Op, node: ir.Node, bound: Bindings) -> Iterator[Bindings]:
        for name, wanted in pattern.attributes.items():
            if not attributes.has_value(node, name, wanted, self.facts):
                self.miss(bound, 0.5, lambda n=name, w=wanted: self._other_attribute(node, n, w))  # type: ignore[misc]
                return
        yield bound

    def _other_attribute(self, node: ir.Node, name: str, wanted: object) -> str:
        actual = attributes.actual_value(node, name, self.facts)
        shown = "not set" if actual is None else "computed" if actual is RUNTIME else repr(actual)
        wanted = list(wanted) if isinstance(wanted, tuple) else wanted
        return f"{name} of {walk.describe(node)} is {shown[:100]}, not {wanted!r}"

    def _constrained(self, pattern: Named, value: ir.Value, bound: Bindings) -> Bindings | None:
        extended = super()._constrained(pattern, value, bound)
        if extended is None:
            self.miss(bound, 0.5, lambda: self._other_tensor(pattern, value, bound))
        return extended

    def _other_tensor(self, pattern: Named, value: ir.Value, bound: Bindings) -> str:
        fact, head = self.facts.of(value), f"{pattern.name!r} would be {value.name!r}, whose"
        if pattern.dtypes and fact.dtype not in pattern.dtypes:
            wanted = " or ".join(sorted(each.name.lower() for each in pattern.dtypes))
            actual = fact.dtype.name.lower() if fact.dtype else "unknown"
            return f"{head} type is {actual}, not {wanted}"
        if not self._has_content(value, pattern.content):
            return f"{head} value is {_content(value)}, not {pattern.content}"
        wanted = ", ".join(_size(size, bound) for size in pattern.shape or ())
        return f"{head} shape is {fact.spelled_shape or 'unknown'}, not [{wanted}]"


def _size(wanted: float | str | None, bound: Bindings) -> str:
    if (known := bound.get(f"size {wanted}")) is None:
        return "any" if wanted is None else str(wanted)
    return f"{wanted}={known}" if isinstance(known, int) else f"provably {wanted}"


def _content(value: ir.Value) -> str:
    tensor = constant(value)
    assert tensor is not None
    return str(tensor.numpy()) if tensor.size <= 8 else f"a tensor of shape {list(tensor.shape)}"


def _operand(value: ir.Value | None, consumer: ir.Node) -> str:
    subject = "an input" if value is None else f"input {value.name!r}"
    return f"{subject} of {walk.describe(consumer)}"


def _mismatch(pattern: Pattern, value: ir.Value | None, bound: Bindings) -> str | None:
    """Why `value` is no match, if the cause lies here and not further in."""
    if isinstance(pattern, Absent):
        return "should be left out"
    if value is None:
        return "is left out"
    if isinstance(pattern, Named | Var) and bound.get(pattern.name, value) is not value:
        return f"is not {pattern.name!r}, which is already {bound[pattern.name].name!r}"
    if isinstance(pattern, Const | Number) and constant(value) is None:
        return (
            "is an input's default, not a constant" if value.is_initializer() else "is no constant"
        )
    if isinstance(pattern, Number):
        widens = ", or has more axes than the other operand" if "[" in _content(value) else ""
        return f"is {_content(value)}, not the scalar {pattern.value}{widens}"
    index = pattern.index if isinstance(pattern, Output) else 0
    pattern = pattern.pattern if isinstance(pattern, Output) else pattern
    if not isinstance(pattern, Op):
        return None
    wanted, node = " or ".join(sorted(pattern.op_types)), value.producer()
    if node is None or constant(value) is not None:
        return f"is {'a constant' if constant(value) else 'an input'}, not the result of {wanted}"
    if node.op_type not in pattern.op_types or node.domain != pattern.domain:
        return f"comes from {'.'.join(filter(None, (node.domain, node.op_type)))}, not {wanted}"
    if value.index() != index:
        return f"is output {value.index()} of its {wanted}, not output {index}"
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        return f"comes from a {wanted} whose attributes the function's caller decides"
    return f"comes from a {wanted} with {len(node.inputs)} inputs, or with unknown attributes"
