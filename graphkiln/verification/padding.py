"""Find a model's attention masks, and the positions of an output that they show to be real."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphkiln.ir.operators import MEASURING
from graphkiln.ir.tensors import Array
from graphkiln.ort.session import Feed

# What comes out of these is activations, whatever went in.
_MIXING = frozenset({"Conv", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"})
_EMBEDDER_MASK_INPUT = 7


def find_masks(graph: ir.Graph) -> list[str]:
    """The inputs that feed an attention's scores as they are, or that are named as masks.

    A decoder's mask of its encoder's tokens says nothing of its own outputs.
    """
    inputs = {value.name or "": value for value in graph.inputs if not value.is_initializer()}
    return [
        name
        for name, value in inputs.items()
        if "encoder" not in name.lower() and ("mask" in name.lower() or _reaches_scores(value))
    ]


def _reaches_scores(start: ir.Value) -> bool:
    """Token and type ids get there too, but through a look-up in a table."""
    seen, pending = {start}, [start]
    while pending:
        for node, index in pending.pop().uses():
            kind = node.op_type
            if "Softmax" in kind or kind.endswith("Attention"):
                return True
            is_look_up = kind.startswith("Gather") and index == 1
            is_embedded = kind == "EmbedLayerNormalization" and index != _EMBEDDER_MASK_INPUT
            if not (is_look_up or is_embedded or kind in _MIXING or kind in MEASURING):
                pending += (value for value in node.outputs if value not in seen)
                seen.update(node.outputs)
    return False


def masks_over(masks: Sequence[str], feed: Feed, shape: tuple[int, ...]) -> dict[str, Array]:
    """Those of the masks that have the first two axes of an output of this shape."""
    found = {}
    for name in masks if len(shape) > 1 else ():
        mask = feed.get(name)
        if isinstance(mask, np.ndarray) and mask.ndim == 2 and len(mask) == shape[0]:
            cached = mask.shape[1] - shape[1]
            if cached == 0 or _has_cache(feed, cached):
                found[name] = mask
    return found


def real_positions(masks: Sequence[str], feed: Feed, shape: tuple[int, ...]) -> Array | None:
    """Over the first two axes of an output of this shape, which is not empty: what is not padding.

    None if no mask of ones and zeros has those axes. Of several, any may vouch for a position.
    """
    found = [
        _as_real(name, mask != 0)[:, -shape[1] :]
        for name, mask in masks_over(masks, feed, shape).items()
        if mask.dtype.kind in "biuf" and np.isin(mask, (0, 1)).all()
    ]
    return np.logical_or.reduce(found) if found else None


def _has_cache(feed: Feed, length: int) -> bool:
    """A decoder's mask covers its cache and then its new tokens."""
    shapes = (each.shape for each in feed.values() if isinstance(each, np.ndarray))
    return any(len(shape) == 4 and shape[2] == length for shape in shapes)


def _as_real(name: str, mask: Array) -> Array:
    """Some masks, such as PyTorch's `key_padding_mask`, mark the padding."""
    marks_padding = not mask[:, 0].any() and ("pad" in name.lower() or not mask.any(1).all())
    return ~mask if marks_padding else mask
