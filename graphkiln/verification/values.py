"""Fill one input with values that suit its role and that a wrong model would stumble over."""

import enum
from typing import Any

import numpy as np
import onnx_ir as ir

from graphkiln.ir.tensors import Array
from graphkiln.verification.roles import Role

_WORDS = ("", "a", "graph", "Kiln", "two words", "naïve")


class Style(enum.Enum):
    """The flavour of one test's values."""

    SIGNED = enum.auto()
    """Both signs, with some exact zeros."""
    POSITIVE = enum.auto()
    """No zeros or negatives, for models that take logarithms, roots or sizes."""
    WIDE = enum.auto()
    """Signed and larger, to reach the far side of Clips and thresholds."""
    NEGATIVE = enum.auto()
    LARGE = enum.auto()
    """Whole numbers of every magnitude up to thousands, where rounding and saturation show."""
    TIMID = enum.auto()
    """The last resort: integers are all 1 or, as indices, 0."""


def fill(
    rng: np.random.Generator,
    dtype: ir.DataType,
    shape: tuple[int, ...],
    role: Role,
    style: Style,
    length: int,
) -> Array:
    """Values for an input. `length` is the size of the test's longest dynamic axis."""
    if dtype == ir.DataType.STRING:
        words = [each for each in role.landmarks if isinstance(each, str)] * 3 + list(_WORDS)
        return np.array(rng.choice(words, shape), dtype=object).reshape(shape)
    values: Any
    if style is Style.LARGE and role.sets_sizes:
        style = Style.SIGNED  # A large size could take all the memory.
    if role.is_mask and len(shape) > 1 and role.index_limit is None:
        values = _padded_mask(rng, shape)
    elif dtype == ir.DataType.BOOL:
        values = rng.random(shape) < 0.5
    elif dtype.is_floating_point() and role.index_limit is None:
        values = _floats(rng, shape, style, 2 if dtype.bitwidth <= 16 else 3.5)
    else:
        values = _integers(rng, dtype, shape, role, style, length)
    return np.asarray(values).astype(dtype.numpy())


def _padded_mask(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Ones, then padding. Of several rows, the first is full, as in a real batch."""
    if not shape[-1]:
        return np.ones(shape)
    lengths = rng.integers((shape[-1] + 1) // 2, max(shape[-1], 2), (*shape[:-1], 1))
    if lengths.size > 1:
        lengths.flat[0] = shape[-1]
    return np.arange(shape[-1]) < lengths


def _floats(rng: np.random.Generator, shape: tuple[int, ...], style: Style, digits: float) -> Array:
    if style is Style.LARGE:
        return np.asarray(np.rint(10 ** rng.uniform(0, digits, shape)) * rng.choice([-1, 1], shape))
    if style in (Style.POSITIVE, Style.NEGATIVE, Style.TIMID):
        return rng.uniform(0.05, 1, shape) * (-1 if style is Style.NEGATIVE else 1)
    values = np.asarray(rng.standard_normal(shape) * (4 if style is Style.WIDE else 1))
    if values.size > 1 and style is Style.SIGNED:
        values.flat[rng.integers(0, values.size, 1 + values.size // 32)] = 0
    return values


def _integers(
    rng: np.random.Generator,
    dtype: ir.DataType,
    shape: tuple[int, ...],
    role: Role,
    style: Style,
    length: int,
) -> Array:
    if style is Style.TIMID:
        return np.full(shape, int(role.index_limit is None))
    held = ir.DataType.INT32 if dtype.is_floating_point() else dtype
    least, most = int(held.min), int(held.max)
    if role.index_limit is not None:
        low, high = 0, (role.index_limit or min(length, 2)) - 1
        # An axis of dynamic length, or one index that several tables share, gets small indices.
        low = -high - 1 if style is Style.WIDE and not role.is_mask else low
    elif role.is_length:
        low, high = (length + 1) // 2, length
    elif held.bitwidth == 8:
        low, high = least if style is not Style.POSITIVE else 1, most
    else:
        spans = {Style.SIGNED: (-4, 9), Style.WIDE: (-100, 300), Style.NEGATIVE: (-9, -1)}
        low, high = (-30000, 30000) if style is Style.LARGE else spans.get(style, (1, 4))
    low, high = (min(max(bound, least), most) for bound in (low, high))
    values = np.asarray(rng.integers(low, max(low, high), shape, endpoint=True))
    marks = [each for each in role.landmarks if isinstance(each, int) and least <= each <= most]
    if marks and values.size > 1 and role.index_limit is None and not role.is_length:
        values = np.where(rng.random(shape) < 0.5, rng.choice(marks, shape), values)
    # Integer division by zero kills the process.
    return np.where(values == 0, 1, values) if role.is_divisor else values
