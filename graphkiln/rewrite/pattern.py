"""The pattern language: a tree of operators over variables.

    op.Add(op.MatMul(x, Const("w")).named("matmul"), Var("bias"))

A variable or an operator pattern that is used twice must match the same value both times, so
diamonds can be described. The operands of commutative operators match in either order.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir


@dataclass(frozen=True, eq=False)
class Var:
    """Any value. As an attribute (`perm=Var("p")`), any constant one, bound as plain Python."""

    name: str


class Const(Var):
    """A constant. The rule gets the value, and reads the data only if it needs to."""


class Scalar(Var):
    """A constant of one element that does not widen its operator's result; bound as a number."""


@dataclass(frozen=True, eq=False)
class Number:
    """A `Scalar` that is `value`, to the precision of its type. Write the number itself."""

    value: float


@dataclass(frozen=True, eq=False)
class Maybe:
    """An operand that may be left out."""

    pattern: "Pattern"


@dataclass(frozen=True, eq=False)
class OneOf:
    """The first of several patterns that leads to a match."""

    choices: tuple["Pattern", ...]


@dataclass(frozen=True, eq=False)
class Op:
    """The first output of a standard operator; of any, if `op_types` is empty.

    Operands after those listed are not looked at, except that a variadic operator must have
    exactly the listed ones, if any are.
    """

    op_types: frozenset[str]
    operands: tuple["Pattern", ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    name: str | None = None
    domain: str = ""
    commutative: bool | None = None
    """Whether two operands may be swapped, if that is not as the operator has it."""

    def named(self, name: str) -> "Op":
        """Also pass the matched node to the rule, as `name`."""
        return replace(self, name=name)


@dataclass(frozen=True, eq=False)
class Output:
    """A further output of an operator."""

    pattern: Op
    index: int


@dataclass(frozen=True, eq=False)
class Absent:
    """An operand that is left out."""


@dataclass(frozen=True, eq=False)
class Named:
    """What `pattern` matches, bound as `name`, if it is known to meet the constraints."""

    name: str
    pattern: "Pattern"
    dtypes: frozenset[ir.DataType] = frozenset()
    shape: tuple[float | str | None, ...] | None = None
    """None stands for any size, and a text for the same size wherever it occurs."""
    content: float | tuple[float, ...] | None = None
    """The elements of a constant, or one number for them all."""


Pattern = Var | Number | Maybe | OneOf | Op | Output | Absent | Named


def any_op(*op_types: str | Iterable[str]) -> Callable[..., Op]:
    """Make patterns for one of several operators: `any_op("Mul", "Div")(x, y)`."""
    kinds = frozenset(k for each in op_types for k in ([each] if isinstance(each, str) else each))

    def make(*operands: Pattern | float, **attributes: Any) -> Op:
        patterns = (Number(each) if isinstance(each, int | float) else each for each in operands)
        return Op(kinds, tuple(patterns), attributes)

    return make


class _Operators:
    def __getattr__(self, op_type: str) -> Callable[..., Op]:
        return any_op(op_type)


op = _Operators()
"""`op.Relu(x)` is the pattern of a Relu. Keywords match attributes, by a variable or a value."""


def one_of(*choices: Pattern) -> OneOf:
    """Match any of `choices`. Variables of the others reach the rule as None."""
    return OneOf(choices)


def optional(pattern: Op) -> OneOf:
    """Match `pattern`, or its first operand alone."""
    return one_of(pattern, pattern.operands[0])


def root_types(pattern: Pattern) -> frozenset[str] | None:
    """The operators that can be at the root of a match; None if any can."""
    each = [root.op_types if isinstance(root, Op) else None for root in _roots(pattern)]
    return frozenset().union(*filter(None, each)) if all(each) else None


def root_operators(pattern: Pattern) -> list[Op]:
    """The operator patterns that can be at the root of a match."""
    return [root for root in _roots(pattern) if isinstance(root, Op)]


def _roots(pattern: Pattern) -> list[Pattern]:
    found = [pattern]
    for each in found:
        inner = each.choices if isinstance(each, OneOf) else ()
        inner = (each.pattern,) if isinstance(each, Named) else inner
        found += (choice for choice in dict.fromkeys(inner) if choice not in found)
    return [each for each in found if not isinstance(each, OneOf | Named)]
