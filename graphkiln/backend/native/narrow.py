"""Store weights in the narrowest type that holds them exactly.

Models are often trained in bfloat16 or float16, and exported as float32.
"""

import enum

import numpy as np

from graphkiln.backend.native.builder import PANEL
from graphkiln.ir.tensors import Array

LEAST_ELEMENTS = 1 << 12
"""Fewer stay in the cache whatever their type."""

BLOCK_COLUMNS = 64
"""How many columns of a matmul's narrow weights lie side by side."""

_CHUNK = 1 << 18


class Storage(enum.IntEnum):
    """As in `c/narrow.h`."""

    FLOAT32 = 0
    BFLOAT16 = enum.auto()
    FLOAT16 = enum.auto()


def narrowest(weights: Array, columns: int = BLOCK_COLUMNS) -> Storage:
    """The type that gives back every bit of these float32 weights.

    A matmul with few `columns` would lose as much to filling its block.
    """
    if weights.size < LEAST_ELEMENTS or columns <= BLOCK_COLUMNS // 2:
        return Storage.FLOAT32
    flat = weights.ravel("K")
    chunks = [flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK)]
    if not any((chunk.view(np.uint32) & 0xFFFF).any() for chunk in chunks):
        return Storage.BFLOAT16
    with np.errstate(all="ignore"):
        fits = all(np.array_equal(chunk.astype(np.float16), chunk) for chunk in chunks)
    return Storage.FLOAT16 if fits else Storage.FLOAT32


def narrowed(weights: Array, storage: Storage) -> Array:
    """Narrow weights come as a list of int32, with two of them in each."""
    if storage == Storage.FLOAT32:
        return weights
    flat, halves = weights.reshape(-1), np.zeros(weights.size + weights.size % 2, np.uint16)
    if storage == Storage.BFLOAT16:
        halves[: flat.size] = flat.view(np.uint16)[1::2]
    else:
        halves.view(np.float16)[: flat.size] = flat
    return halves.view(np.int32)


def narrowed_panels(panels: Array, storage: Storage) -> Array:
    """The same for a matmul's weights as [panel, depth, column], which come to lie in blocks."""
    if storage == Storage.FLOAT32:
        return panels
    return in_one_stream(narrowed(panels, storage).reshape(len(panels), -1), panels.shape[1])


def in_one_stream(panels: Array, pieces: int) -> Array:
    """Cut each panel into pieces, and let those of a block's panels take turns."""
    together = BLOCK_COLUMNS // PANEL
    filled = np.pad(panels.reshape(len(panels), -1), [(0, -len(panels) % together), (0, 0)])
    return filled.reshape(len(filled) // together, together, pieces, -1).swapaxes(1, 2).reshape(-1)
