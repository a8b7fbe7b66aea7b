"""Weights in reduced precision, after a `Format` of `c/reduced.h`."""

import numpy as np

from graphkiln.backend.native.builder import PANEL
from graphkiln.backend.native.narrow import in_one_stream
from graphkiln.backend.native.reduced.schemes import Numbers
from graphkiln.ir.tensors import Array

# As in `c/reduced_words.h`.
_HEAD_WORDS, _CHANNEL_STEP, _LONGEST_VECTOR = 2, 8, 46000
_LEAST_SCALE = np.finfo(np.float32).smallest_normal
_LISTS = "weights", "scales", "zeros"
# So many weights are rounded at a time, which keeps them in the cache.
_CHUNK = 1 << 16
_FITS = 2


def with_format(numbers: Numbers, part: int = 0, largest: int = 0, **lists: Array) -> Array:
    """A `Format` and its lists, each of which starts on a cache line."""
    head = np.zeros(PANEL, np.int32)
    head[:3] = numbers, part, largest
    pieces, end = [head], PANEL
    for name, array in lists.items():
        words = np.ascontiguousarray(array).reshape(-1).view(np.int32)
        pieces += words, np.zeros(-len(words) % PANEL, np.int32)
        head[3 + _LISTS.index(name)] = end
        end += len(words) + len(pieces[-1])
    return np.concatenate(pieces)


def packed(panels: Array, numbers: Numbers, part: int, largest: int) -> Array:
    """From float32 weights whose last two axes are [channel, PANEL].

    At most `part` channels share a scale, and no weight in int8 is beyond `largest`.
    """
    if numbers == Numbers.FLOAT32:
        return with_format(numbers, weights=panels)
    channels = panels.shape[-2]
    rows = panels.reshape(-1, channels, PANEL)
    if numbers == Numbers.INT8_WEIGHTS:
        return with_format(numbers, part, 0, **_in_blocks(rows, part))
    step = max(_CHUNK // rows[0].size, 1)
    chunks = (rows[start : start + step] for start in range(0, len(rows), step))
    if numbers == Numbers.INT4:
        pieces = np.concatenate([_in_nibbles(chunk, part) for chunk in chunks])
        return with_format(numbers, part, 0, weights=in_one_stream(pieces, pieces.shape[1]))
    part = -(-channels // (-(-channels // part) * PANEL)) * PANEL
    weights = np.concatenate([_in_words(chunk, numbers, part, largest) for chunk in chunks])
    return with_format(numbers, part, largest, weights=weights)


def _in_parts(rows: Array, part: int) -> Array:
    """[panel, channel, PANEL] as [panel, part, channel, PANEL], filled with zeros."""
    if spare := -rows.shape[1] % part:
        rows = np.pad(rows, [(0, 0), (0, spare), (0, 0)])
    return rows.reshape(len(rows), -1, part, PANEL)


def _in_words(rows: Array, numbers: Numbers, part: int, largest: int) -> Array:
    parts = _in_parts(rows, part)
    per_word = 4 if numbers == Numbers.INT8 else 2
    result = np.zeros((*parts.shape[:2], _HEAD_WORDS + part // per_word, PANEL), np.float32)
    if numbers == Numbers.BFLOAT16:
        whole = _nearest_bfloat(parts).astype(np.uint16)
    else:
        peaks = np.maximum(np.abs(parts).max(2), _LEAST_SCALE)
        scales = peaks / np.float32(largest)
        if numbers == Numbers.INT16:
            lengths = np.sqrt(np.square(parts / peaks[:, :, None]).sum(2))
            scales = peaks * np.maximum(lengths / _LONGEST_VECTOR, np.float32(1 / 32766))
        result[:, :, 0] = scales = np.maximum(scales, _LEAST_SCALE)
        steps = np.rint(parts / scales[:, :, None])
        result[:, :, 1] = steps.sum(2)
        whole = steps.astype(np.int8 if numbers == Numbers.INT8 else np.int16)
    words = result[:, :, _HEAD_WORDS:].view(whole.dtype)
    for place in range(per_word):
        words[..., place::per_word] = whole[:, :, place::per_word]
    padded = -(-rows.shape[1] // _CHANNEL_STEP) * _CHANNEL_STEP
    count = parts.shape[1] * _HEAD_WORDS + padded // per_word
    return result.reshape(len(rows), -1, PANEL)[:, :count]


def _nearest_bfloat(floats: Array) -> Array:
    """Its 16 bits. What is finite stays so."""
    bits = floats.view(np.uint32)
    is_huge = (bits & 0x7FFFFFFF) >= 0x7F7F8000
    return np.asarray(np.where(is_huge, bits, bits + 0x8000) >> 16)


def _in_blocks(rows: Array, block: int) -> dict[str, Array]:
    """The lists of an `Nbits` of bytes. Each block has its own range, with zero among its steps."""
    blocks, most = _in_parts(rows, block), np.float32(255)
    low, high = blocks.min(2, initial=0), blocks.max(2, initial=0)
    scales = np.maximum(high / most - low / most, _LEAST_SCALE)
    zeros = np.rint(-low / scales)
    steps = np.clip(np.rint(blocks / scales[:, :, None]) + zeros[:, :, None], 0, most)
    lists = {"weights": steps.astype(np.uint8), "scales": scales, "zeros": zeros.astype(np.uint8)}
    return {name: in_one_stream(each, blocks.shape[1]) for name, each in lists.items()}


def _in_nibbles(rows: Array, block: int) -> Array:
    """The `Piece`s of `c/reduced_nibbles.c`, as [panel, block, word, PANEL].

    A block's steps first span its weights. Its scale and offset are then fitted to those steps by
    least squares, which lets an outlier lose a little where all the others gain.
    """
    blocks = _in_parts(rows, block)
    # In these units nothing overflows.
    unit = np.maximum(np.abs(blocks).max(2, keepdims=True), _LEAST_SCALE)
    weights = blocks / unit

    def steps_for(scales: Array, offsets: Array) -> Array:
        return np.asarray(np.rint((weights - offsets) / np.maximum(scales, 1e-9)).clip(0, 15))

    offsets, means = weights.min(2, keepdims=True), weights.mean(2, keepdims=True)
    scales = (weights.max(2, keepdims=True) - offsets) / 15
    for _ in range(_FITS):
        steps = steps_for(scales, offsets)
        steps -= (middles := steps.mean(2, keepdims=True))
        spreads = np.maximum(np.einsum("pbcl,pbcl->pbl", steps, steps), 1e-9)
        scales = (np.einsum("pbcl,pbcl->pbl", steps, weights) / spreads)[:, :, None]
        offsets = (means - scales * middles).clip(-1, 1)
    upper, lower = _nearest_bfloat(scales * unit) << 16, _nearest_bfloat(offsets * unit)
    steps = steps_for(upper.view(np.float32) / unit, (lower << 16).view(np.float32) / unit)
    halves = steps.astype(np.uint8).reshape(*blocks.shape[:2], 2, -1, 4, PANEL)
    both = np.ascontiguousarray((halves[:, :, 0] | halves[:, :, 1] << 4).swapaxes(-1, -2))
    return np.concatenate([upper | lower, both.view(np.uint32)[..., 0]], 2)
