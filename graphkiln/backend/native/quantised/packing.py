"""Quantised weights as `c/quantised.h` describes them. Every instruction set reads one packing."""

from typing import NamedTuple

import numpy as np

from graphkiln.backend.native.builder import PANEL
from graphkiln.backend.native.narrow import in_one_stream
from graphkiln.ir.tensors import Array

# As in `c/quantised.h`.
_STRIP_COLUMNS = 64
_DEPTH_STEP = 32
_RUN_LENGTHS = 5

_QUAD = 4
_SHORTEST_RUN = 16
_NARROW = 128
_INT16_MAX = 2**15 - 1


class PackedIntegers(NamedTuple):
    """The members of a `Qgemm` that come from its weights."""

    weights: Array
    column_terms: Array
    bounds: Array


class Blocks(NamedTuple):
    """The members of an `Nbits` that come from its weights."""

    weights: Array
    scales: Array
    zeros: Array | None


def _padded(array: Array, *multiples: int, fill: int = 0) -> Array:
    widths = [(0, -size % each) for size, each in zip(array.shape, multiples, strict=True)]
    return np.pad(array, widths, constant_values=fill)


def pack_integers(weights: Array, zeros: Array) -> PackedIntegers:
    """Bytes of [depth, columns], with a zero point for each column. The least weight becomes 0."""
    least = int(weights.min())
    unsigned = weights.view(np.uint8) - np.uint8(least % 256)
    zeros = zeros.astype(np.int64) - least
    sums = unsigned.sum(0, dtype=np.int64)
    centre = round(sums.sum() / unsigned.size)
    terms = _padded(np.stack([zeros, sums - zeros * len(weights)]), 1, _STRIP_COLUMNS)
    whole = _padded(unsigned, _DEPTH_STEP, _STRIP_COLUMNS, fill=centre)
    quads = whole.reshape(len(whole) // _QUAD, _QUAD, -1, PANEL).transpose(2, 0, 3, 1)
    return PackedIntegers(
        np.ascontiguousarray(quads),
        np.ascontiguousarray(terms.reshape(2, -1, _STRIP_COLUMNS).swapaxes(0, 1), np.int32),
        np.array([unsigned.max() <= _NARROW, centre, *_most_squares(whole, centre)], np.int32),
    )


def pack_windows(weights: Array, zeros: Array, groups: int) -> PackedIntegers:
    """Bytes of [columns, channels of a group, rows, taps], as one matrix for each group."""
    matrix = weights.transpose(2, 3, 1, 0).reshape(-1, len(weights))
    parts = map(pack_integers, np.split(matrix, groups, axis=1), np.split(zeros, groups))
    return PackedIntegers(*map(np.concatenate, zip(*parts, strict=True)))


def _most_squares(weights: Array, centre: int) -> list[int]:
    """For each length of run, the bound of `c/quantised_runs.c` on the activations."""
    # [run, quad, pair, weight of the pair, column]. The two pairs of a quad are summed apart.
    runs = weights.reshape(-1, _SHORTEST_RUN // _QUAD, 2, 2, weights.shape[1])
    squares = np.stack([np.square(run.astype(np.int32) - centre).sum((0, 2)) for run in runs])
    bounds = []
    for _ in range(_RUN_LENGTHS):
        bounds.append(_INT16_MAX**2 // max(int(squares.max()), 1))
        squares = np.add.reduceat(squares, np.arange(0, len(squares), 2))
    return bounds


def _in_panels(columns: Array) -> Array:
    """[columns, length] as [panel, length, PANEL]. Spare columns are zero."""
    whole = _padded(columns, PANEL, 1)
    return np.ascontiguousarray(whole.reshape(-1, PANEL, whole.shape[1]).swapaxes(1, 2))


def _blocks(weights: Array, scales: Array, zeros: Array | None) -> Blocks:
    """From lists with a row for each column."""

    def packed(columns: Array) -> Array:
        return in_one_stream(_in_panels(columns), scales.shape[1])

    return Blocks(packed(weights), packed(scales), None if zeros is None else packed(zeros))


def blocks_of_nbits(
    weights: Array, scales: Array, zeros: Array | None, bits: int, columns: int
) -> Blocks:
    """From the operands of a MatMulNBits, in which each column comes after the one before."""
    weights, scales = weights.reshape(columns, -1), scales.reshape(columns, -1)
    if zeros is not None:
        each = np.stack([zeros & 15, zeros >> 4], -1) if bits == 4 else zeros
        zeros = each.reshape(columns, -1)[:, : scales.shape[1]]
    return _blocks(weights, scales, zeros)


def blocks_of_matrix(
    weights: Array, scales: Array, zeros: Array | None, bits: int, block: int, *, is_signed: bool
) -> Blocks:
    """From those of a DequantizeLinear. Its scales and zero points broadcast to [block, column]."""
    shape, middle = (-(-len(weights) // block), weights.shape[1]), 1 << (bits - 1)

    def unsigned(integers: Array) -> Array:
        return (integers.astype(np.int16) + middle * is_signed).astype(np.uint8)

    rows = _padded(unsigned(weights), block, 1)
    offsets = unsigned(np.zeros(1) if zeros is None else zeros)
    return _blocks(
        (rows if bits == 8 else rows[::2] | rows[1::2] << 4).T,
        np.broadcast_to(scales, shape).T,
        None if (offsets == middle).all() else np.broadcast_to(offsets, shape).T,
    )
