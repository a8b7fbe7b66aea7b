"""Elements of tensors in the loop IR, with Python's operators for their arithmetic."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphkiln.backend.native.builder import FIRST_LANE, Builder
from graphkiln.backend.native.index import ONE, ZERO, Index, Type, Variable
from graphkiln.backend.native.loops import Literal, Operand, variables_of
from graphkiln.backend.native.printer import float_text

TYPES = {
    ir.DataType.BOOL: Type.BOOL,
    ir.DataType.UINT8: Type.U8,
    ir.DataType.INT8: Type.I8,
    ir.DataType.INT32: Type.I32,
    ir.DataType.INT64: Type.I64,
    ir.DataType.FLOAT: Type.F32,
}
"""The element types that kernels take."""

ELEMENTS = {
    Type.BOOL: "uint8_t",
    Type.U8: "uint8_t",
    Type.I8: "int8_t",
    Type.I32: "int32_t",
    Type.I64: "int64_t",
    Type.F32: "float",
}
"""How each is stored."""

BYTES = Type.U8, Type.I8


@dataclass(frozen=True)
class Vector:
    """One element for each lane. Each operation rounds by itself, as its ONNX operator does."""

    builder: Builder
    operand: Variable | Literal
    number: float | None = None
    """Its value, if that is a constant."""

    @classmethod
    def literal(cls, builder: Builder, number: float, type: Type) -> Vector:
        """`number` in every lane."""
        if type in (Type.F32, Type.F64):
            text = float_text(float(np.float32(number)))
        elif type == Type.BOOL:
            text = str(-int(number))
        else:  # C has no negative literals, and the least integer has no positive twin.
            text = "INT64_MIN" if number == -(2**63) else str(int(number))
        return cls(builder, Literal(text, type), number)

    @property
    def type(self) -> Type:
        """That of its elements."""
        return Type(self.operand.type)

    def like(self, other: Vector | float) -> Vector:
        """`other`, as a vector of this type if it is a number."""
        return (
            other if isinstance(other, Vector) else Vector.literal(self.builder, other, self.type)
        )

    def apply(self, operation: str, *others: Vector | float, type: Type | None = None) -> Vector:
        """The result of an operation on this vector and `others`."""
        operands = (each.operand for each in (self, *map(self.like, others)))
        return Vector(self.builder, self.builder.let(operation, type or self.type, *operands))

    def choose(self, if_true: Vector | float, if_false: Vector | float) -> Vector:
        """One or the other, by this condition. At least one must be a vector."""
        model = if_true if isinstance(if_true, Vector) else if_false
        assert isinstance(model, Vector)
        return self.apply("choose", model.like(if_true), model.like(if_false), type=model.type)

    def to(self, type: Type) -> Vector:
        """As Cast converts it."""
        if type == self.type:
            return self
        if type == Type.BOOL:
            return (self.to(Type.I32) if self.type in BYTES else self).compare("unequal", 0)
        if self.type == Type.F32 and type != Type.F64:
            return self.apply(f"truncate_to_{type.name.lower()}", type=type)
        return (-self if self.type == Type.BOOL else self).apply("convert", type=type)

    def compare(self, comparison: str, other: Vector | float) -> Vector:
        """`equal`, `unequal`, `less` or `at_most`."""
        return self.apply(comparison, other, type=Type.BOOL)

    def check(self, error: str) -> None:
        """End the call with `error` unless this condition holds in all active lanes."""
        # A load that is the same in all lanes leaves the lanes' loop, so its check must leave too.
        builder, is_varying = self.builder, any(v.is_varying for v in variables_of(self.operand))
        lanes = builder.active if is_varying else FIRST_LANE
        builder.check(builder.let("holds_in", Type.LANES, self.operand, lanes), error)

    def __add__(self, other: Vector | float) -> Vector:
        return self.apply("add", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self.apply("subtract", other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self.apply("multiply", other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self.apply("divide", other)

    def __and__(self, other: Vector) -> Vector:
        return self.apply("and", other)

    def __neg__(self) -> Vector:
        return self.apply("negate")

    def __lt__(self, other: Vector | float) -> Vector:
        return self.compare("less", other)

    def __gt__(self, other: Vector | float) -> Vector:
        return self.like(other) < self


def load(builder: Builder, tensor: Variable, offset: Index, type: Type) -> Vector:
    """The elements of `tensor` at `offset`, by the cheapest load that fits."""
    stride, stored = builder.stride(offset), Type.U8 if type == Type.BOOL else type
    operands: tuple[Operand, ...]
    if stride is None:
        operation, operands = "gather", (builder.in_lanes(offset), builder.active)
    elif stride == ZERO:
        operation, operands = "load_one", (offset,)
    elif stride == ONE:
        operation, operands = "load", (offset, builder.active)
    else:
        operation, operands = "load_strided", (offset, stride, builder.active)
    loaded = builder.let(operation, stored, tensor, *operands, can_fail=True)
    return Vector(builder, loaded).to(type)


def store(tensor: Variable, offset: Index, x: Vector, lanes: Operand | None = None) -> None:
    """Write the active lanes, or `lanes`, to consecutive elements of `tensor`."""
    stored = x.to(Type.U8) if x.type == Type.BOOL else x
    x.builder.do("store", tensor, offset, stored.operand, lanes or x.builder.active)
