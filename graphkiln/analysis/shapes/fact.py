"""What is known about one value."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import dims
from graphkiln.analysis.shapes.dims import Dim
from graphkiln.ir.tensors import Array

Shape = tuple[Dim, ...]

MAX_CONTENT = 64
"""Elements are tracked for tensors up to this size, which covers shapes, pads and indices."""

_CONTENT_RANGES = {
    ir.DataType.INT64: range(-(2**63), 2**63),
    ir.DataType.INT32: range(-(2**31), 2**31),
    ir.DataType.BOOL: range(2),
}


class Fact(NamedTuple):
    """A value's element type, shape and elements, each None where it is not known."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    content: tuple[Dim, ...] | None = None
    is_tensor: bool = True
    """False for a sequence, map or optional, whose `dtype` is that of the tensors in it."""
    rank_floor: int = 0
    """Where the shape is unknown: the rank is at least this."""

    @property
    def rank(self) -> int | None:
        """The number of axes."""
        return None if self.shape is None else len(self.shape)

    @property
    def least_rank(self) -> int:
        """The smallest rank that the value can have."""
        return self.rank_floor if self.shape is None else len(self.shape)

    @property
    def spelled_shape(self) -> str:
        """The shape for a message, as in `[?, 3]`; empty if it is not known."""
        sizes = (str(size) if isinstance(size, int) else "?" for size in self.shape or ())
        return "" if self.shape is None else f"[{', '.join(sizes)}]"

    @property
    def can_hold_content(self) -> bool:
        """Whether the value is a small tensor of integers."""
        shape = self.shape
        return (
            self.dtype in _CONTENT_RANGES and is_static(shape) and math.prod(shape) <= MAX_CONTENT
        )

    def array(self) -> Array:
        """The content in its shape, for numpy to rearrange."""
        assert self.content is not None
        assert is_static(self.shape)
        return np.array(self.content, dtype=object).reshape(self.shape)

    def holding(self, elements: Iterable[Dim] | Array | None) -> "Fact":
        """This fact with `elements` as its content, if it can hold them without overflow."""
        if elements is None or self.dtype is None or not self.can_hold_content:
            return self
        content = tuple(elements.flat if isinstance(elements, np.ndarray) else elements)
        limits = _CONTENT_RANGES[self.dtype]
        if any(isinstance(element, int) and element not in limits for element in content):
            return self
        return Fact(self.dtype, self.shape, content)


UNKNOWN = Fact()


def is_static(sizes: Sequence[Dim] | None) -> TypeGuard[tuple[int, ...]]:
    """Whether every size is a plain number."""
    return sizes is not None and all(isinstance(size, int) for size in sizes)


def of_tensor(tensor: ir.TensorProtocol) -> Fact:
    """All about a constant."""
    fact = Fact(tensor.dtype, tuple(tensor.shape.numpy()))
    return fact.holding(map(int, tensor.numpy().flat)) if fact.can_hold_content else fact


def declared_type(value: ir.Value) -> Fact:
    """A value's declared type. Unlike a shape, ONNX Runtime refuses a model where it is wrong."""
    if value.type is None or value.dtype == ir.DataType.UNDEFINED:
        return UNKNOWN
    return Fact(value.dtype, is_tensor=isinstance(value.type, ir.TensorType))


def of_input(value: ir.Value) -> Fact:
    """What ONNX Runtime checks of a model's input: its type, rank and fixed sizes.

    Old exporters write 0 for a size that is not fixed.
    """
    fact = declared_type(value)
    if value.shape is None or not fact.is_tensor:
        return fact
    shape = (
        size if isinstance(size, int) and size > 0 else dims.atom("axis", value, axis)
        for axis, size in enumerate(value.shape)
    )
    return Fact(fact.dtype, tuple(shape))


def join(facts: Sequence[Fact], value: ir.Value) -> Fact:
    """What holds for `value` if it is one of `facts`."""
    first = facts[0]
    if all(fact == first for fact in facts):
        return first
    dtype = first.dtype if all(fact.dtype == first.dtype for fact in facts) else None
    if first.shape is None or any(fact.rank != first.rank for fact in facts):
        floor = min(fact.least_rank for fact in facts)
        return Fact(dtype, is_tensor=all(fact.is_tensor for fact in facts), rank_floor=floor)
    columns = zip(*(fact.shape or () for fact in facts), strict=True)
    shape = (
        sizes[0] if len(set(sizes)) == 1 else dims.atom("axis", value, axis)
        for axis, sizes in enumerate(columns)
    )
    return Fact(dtype, tuple(shape))


def broadcast_shapes(shapes: Sequence[Shape | None]) -> Shape | None:
    """The shape that `shapes` broadcast to."""
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if not result:
            result = shape
        elif shape != result:
            rank = max(len(result), len(shape))
            a, b = ((1,) * (rank - len(each)) + each for each in (result, shape))
            result = tuple(map(dims.broadcast, a, b))
    return result
