"""Leave the portable graph as easy to quantise as the original. A session is held to none of this.

A quantiser looks for layers in their plain form, gives each tensor one step size, and stores each
copy of a weight.
"""

import numpy as np
import onnx_ir as ir

from graphkiln.ir import walk
from graphkiln.ir.operators import constant
from graphkiln.ir.tensors import Array
from graphkiln.rewrite import Builder

_MIN_BYTES = 1024
_MAX_SPREAD = 2


def may_quantise(weights: ir.Value | None, g: Builder) -> bool:
    """Whether a quantiser may yet get these weights, and would gain by them."""
    tensor = None if g.editor.is_lowering else constant(weights)
    return tensor is not None and tensor.dtype.is_floating_point() and tensor.nbytes > _MIN_BYTES


def would_untie(weights: ir.Value, g: Builder) -> bool:
    """Whether a changed copy would be quantised and stored beside the weights themselves."""
    return may_quantise(weights, g) and walk.consumer_count(weights) > 1


def would_lose_bits(weights: ir.Value, scale: Array, g: Builder) -> bool:
    """Whether folding `scale` leaves channels of very different sizes to share one step."""
    sizes = np.abs(scale)
    return may_quantise(weights, g) and bool(sizes.max() > _MAX_SPREAD * sizes.min())
