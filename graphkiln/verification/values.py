"""Fill one input with values that suit its role and that a wrong model would stumble over."""

import enum
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from graphkiln.ir.tensors import Array
from graphkiln.verification.roles import Role

_WORDS = ("", "a", "graph", "Kiln", "two words", "naïve")
_MAX_SIZES = 16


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
    HUGE = enum.auto()
    """Integers of every magnitude up to billions."""
    SMALL = enum.auto()
    """Signed and near zero, for models that larger values blow up."""
    MARKS = enum.auto()
    """On and next to the model's own thresholds and keys."""
    SPECIAL = enum.auto()
    """With some NaNs and infinities."""
    TIMID = enum.auto()
    """The last resort: integers are all 1 or, as indices, 0."""


_SPREADS = {Style.WIDE: 4, Style.SMALL: 0.05}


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
        if role.is_converted:
            return np.asarray(rng.standard_normal(shape).round(3).astype(str), object)
        known = [each for each in role.landmarks if isinstance(each, str)]
        if style is Style.MARKS and known:
            return _in_turn(rng, np.array([*known, _WORDS[2]], object), shape)
        words = np.array(known * 3 + list(_WORDS), object)
        return np.array(rng.choice(words, shape), dtype=object).reshape(shape)
    values: Any
    if not role.is_data and style in (Style.HUGE, Style.MARKS, Style.SPECIAL):
        style = Style.SIGNED
    if style is Style.LARGE and role.sets_sizes:
        style = Style.SIGNED  # A large size could take all the memory.
    is_float = dtype.is_floating_point() and role.index_limit is None
    if role.is_mask and len(shape) > 1 and role.index_limit is None:
        values = _padded_mask(rng, shape)
    elif dtype == ir.DataType.BOOL:
        values = rng.random(shape) < 0.5
    elif style is Style.MARKS and (role.columns or numbers_in(role.landmarks)):
        values = _marks(rng, dtype, shape, role)
    elif is_float and role.sets_sizes and (role.is_size or style is Style.TIMID):
        values = rng.integers(1, 4 if style is Style.TIMID else 12, shape, endpoint=True)
    elif is_float and role.sets_sizes and role.is_divisor:
        values = rng.uniform(0.8, 1.6, shape)
    elif is_float:
        values = _floats(rng, shape, style, 2 if dtype.bitwidth <= 16 else 3.5)
    else:
        values = _integers(rng, dtype, shape, role, style, length)
    return np.asarray(values).astype(dtype.numpy())


def numbers_in(landmarks: list[Any]) -> list[Any]:
    """Those that are numbers of a size that arithmetic can bear."""
    return [each for each in landmarks if isinstance(each, int | float) and abs(each) < 1e18]


def _in_turn(rng: np.random.Generator, items: Array, shape: tuple[int, ...]) -> Array:
    """Each of `items` once, as far as there is room, before any comes again."""
    return np.resize(rng.permutation(items), shape)


def _marks(
    rng: np.random.Generator, dtype: ir.DataType, shape: tuple[int, ...], role: Role
) -> Array:
    marks = numbers_in(role.landmarks)
    by_column = {column: numbers_in(each) for column, each in role.columns.items()}
    if not shape or max(by_column, default=0) >= shape[-1]:
        marks, by_column = marks + [e for each in by_column.values() for e in each], {}
    values = _around(rng, dtype, marks or [0, 1], shape)
    for column, own in by_column.items():
        values[..., column] = _around(rng, dtype, own or [0], shape[:-1])
    return np.where(values == 0, 1, values) if role.is_divisor else values


def _around(
    rng: np.random.Generator, dtype: ir.DataType, marks: list[Any], shape: tuple[int, ...]
) -> Array:
    """The marks themselves and, where there is room, values on both sides of each."""
    if dtype.is_floating_point():
        on = np.array(marks, np.float64)
        on = np.clip(on, float(dtype.min) / 4, float(dtype.max) / 4)
        away = np.abs(on) / 2 + 0.5
        beside = np.concatenate([on + side * away for side in (-1, -1e-3, 1e-3, 1)])
    else:
        low, high = max(int(dtype.min) + 1, -(2**62)), min(int(dtype.max) - 1, 2**62)
        on = np.array([min(max(round(each), low), high) for each in marks], np.int64)
        beside = np.concatenate([on - 1, on + 1])
    both = np.concatenate([rng.permutation(on), rng.permutation(beside)])
    return rng.permutation(np.resize(both, math.prod(shape))).reshape(shape)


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
    values = np.asarray(rng.standard_normal(shape) * _SPREADS.get(style, 1))
    if style is Style.SPECIAL and values.size:
        places = rng.permutation(values.size)[: min(3, 1 + values.size // 3)]
        values.flat[places] = (np.nan, np.inf, -np.inf)[: len(places)]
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
    elif role.is_position:
        low, high = 0, length - 1
    elif role.is_size:
        low, high = 1, 4
    elif role.sets_sizes and math.prod(shape) <= _MAX_SIZES:
        low, high = (1, 4) if style is Style.POSITIVE else (-4, 9)
    elif style is Style.HUGE and held.bitwidth >= 32:
        sizes = np.rint(2 ** rng.uniform(0, 30 if held.bitwidth == 32 else 36, shape))
        return np.asarray(sizes * rng.choice([-1, 1] if least else [1], shape), np.int64)
    elif held.bitwidth <= 8:
        low, high = least if style is not Style.POSITIVE else 1, most
    else:
        spans = {Style.SIGNED: (-4, 9), Style.WIDE: (-100, 300), Style.NEGATIVE: (-9, -1)}
        low, high = (-30000, 30000) if style is Style.LARGE else spans.get(style, (1, 4))
    low, high = (min(max(bound, least), most) for bound in (low, high))
    values = np.asarray(rng.integers(low, max(low, high), shape, endpoint=True))
    marks = [each for each in role.landmarks if isinstance(each, int) and least <= each <= most]
    marks = [each for each in marks if abs(each) <= _MAX_SIZES or not role.sets_sizes]
    if marks and values.size > 1 and role.index_limit is None and not role.is_length:
        values = np.where(rng.random(shape) < 0.5, rng.choice(marks, shape), values)
    # Integer division by zero kills the process.
    return np.where(values == 0, 1, values) if role.is_divisor else values
