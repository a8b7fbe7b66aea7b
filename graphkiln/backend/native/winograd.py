"""Choose the transforms of Winograd's method for a convolution, and transform its weights.

`c/winograd.c` explains the method.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphkiln.backend.native.weights import pack
from graphkiln.backend.native.windows import Axis
from graphkiln.ir.tensors import Array

_PAIRS = (), (1,), (0.625, 1.5), (0.5, 1, 2)
"""As in `c/winograd.c`, by their count."""
_BLOCK_COLUMNS = 64
# Rounding errors grow with the points of both axes together.
_MOST_POINTS = 42
# Beyond this, weights times the largest input that the library lets through could overflow.
_LARGEST_WEIGHT = 1e15
# In multiplications: moving one element through a transform, and reading one weight from memory.
_TRANSFORM_COST, _STREAMING_COST = 10, 16
_LEAST_GAIN = 1.15


class Transform(NamedTuple):
    """`outputs` results of one axis from the products at `points` points."""

    outputs: int
    points: int

    @property
    def taps(self) -> int:
        """The most that one group has."""
        return self.points - self.outputs + 1

    def groups(self, taps: int) -> int:
        """Into how many a kernel of `taps` is cut. They are a tile apart."""
        return 1 + max(0, -(-(taps - self.taps) // self.outputs))


DIRECT = Transform(1, 1)
_TRANSFORMS = DIRECT, Transform(2, 4), Transform(4, 6), Transform(4, 7), Transform(4, 8)


def choose(
    weights: Array, axes: Sequence[Axis], sizes: Sequence[int], most_outputs: int
) -> tuple[Transform, ...] | None:
    """The cheapest transforms for results of `sizes`, or None if the direct method is as good."""
    columns, channels = map(int, weights.shape[:2])
    if any(axis.stride > 1 for axis in axes) or not np.abs(weights).max() < _LARGEST_WEIGHT:
        return None

    def cost(transforms: tuple[Transform, ...]) -> float:
        tiles, depth, planes = 1, channels, 1
        for axis, size, each in zip(axes, sizes, transforms, strict=True):
            along = -(-size // (each.outputs * axis.dilation)) * axis.dilation
            tiles, depth = tiles * along, depth * each.points * each.groups(axis.taps)
            planes *= each.points * along
        moved = planes * (max(channels, 16) + max(columns, 16)) * (set(transforms) != {DIRECT})
        return max(tiles, _STREAMING_COST) * depth * max(columns, 8) + moved * _TRANSFORM_COST

    allowed = [each for each in _TRANSFORMS if each.outputs <= most_outputs]
    fitting = (
        [
            t
            for t in allowed
            if t.taps >= min(t.outputs, axis.taps) and (t == DIRECT or axis.taps > 1)
        ]
        for axis in axes
    )
    candidates = itertools.product(*fitting)
    best = min((c for c in candidates if math.prod(t.points for t in c) <= _MOST_POINTS), key=cost)
    return best if cost(best) * _LEAST_GAIN < cost((DIRECT,) * len(axes)) else None


def _at_points(transform: Transform, taps: int) -> Array:
    """[point, group, tap]: how much of each tap is in a group's polynomial at each point."""
    pairs = _PAIRS[(transform.points - 1) // 2]
    finite = np.array([0, *(sign * root for root in pairs for sign in (1, -1))], np.float64)
    # The library transforms its input by Lagrange's polynomials without their divisors.
    divisors = np.prod(finite[:, None] - finite + np.eye(len(finite)), axis=1)
    values = np.vander(finite, transform.taps, increasing=True) / divisors[:, None]
    values = np.vstack([values, np.eye(transform.taps)[-1]])[: transform.points]
    groups = transform.groups(taps)
    matrix = np.zeros((transform.points, groups, taps))
    for tap in range(taps):
        group = min(tap // transform.outputs, groups - 1)
        matrix[:, group, tap] = values[:, tap - group * transform.outputs]
    return matrix


def transformed(weights: Array, down: Transform, across: Transform) -> Array:
    """[columns, channels, rows, taps] as the library's `transformed`."""
    rows, taps = _at_points(down, weights.shape[2]), _at_points(across, weights.shape[3])
    both = np.einsum("pgy,qhx->pqghyx", rows, taps).reshape(-1, math.prod(weights.shape[2:]))
    blocks: list[Array] = []
    for start in range(0, len(weights), _BLOCK_COLUMNS):
        block = weights[start : start + _BLOCK_COLUMNS]
        values = both @ block.transpose(2, 3, 1, 0).reshape(both.shape[1], -1)
        planes = values.reshape(down.points * across.points, -1, len(block))
        blocks += (pack(plane).reshape(-1) for plane in planes)
    return np.concatenate(blocks)
