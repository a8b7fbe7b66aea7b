"""A convolution's weights and bias, packed as `c/convolution.h` describes."""

import itertools

import numpy as np

from graphkiln.backend.native.builder import PANEL
from graphkiln.backend.native.weights import pack
from graphkiln.backend.native.windows import Window
from graphkiln.ir.operators import constant, operand
from graphkiln.ir.tensors import Array

FEW_CHANNELS = 4
"""With so few, the lanes are better spent on pixels."""


def weights_of(window: Window) -> Array:
    """[columns, channels of a group, rows, taps], whatever the operator and its rank."""
    tensor = constant(window.node.inputs[1])
    assert tensor is not None
    weights = tensor.numpy().reshape(*tensor.shape.numpy()[:2], *(a.taps for a in window.plane))
    if not window.is_transposed:
        return weights
    return np.concatenate([group.swapaxes(0, 1) for group in np.split(weights, window.groups)])


def is_narrow(window: Window) -> bool:
    """Whether a vector is better filled with the taps of one column than with columns."""
    columns, channels, _, taps = map(int, weights_of(window).shape)
    across = window.plane[1]
    if window.is_transposed:
        taps = max(taps // across.stride, 1)
    run = channels * (taps if window.groups == 1 and across.dilation == 1 else 1)
    return columns // window.groups <= min(4, run // 4)


def can_be_planar(window: Window) -> bool:
    """Whether it is worth reading an input whose channels are first as it is."""
    is_plain = window.groups == 1 and not window.is_transposed and window.plane[1].dilation == 1
    if not is_plain or window.is_filter or window.channels is None:
        return False
    return window.channels == 1 or (window.channels <= FEW_CHANNELS and not is_narrow(window))


def packed_weights(window: Window, *, is_planar: bool) -> Array:
    """Those of the direct method."""
    weights = weights_of(window)
    if window.is_filter:
        return pack(weights.reshape(len(weights), -1).T)
    if is_planar and not is_narrow(window):
        return pack(weights.reshape(len(weights), -1).T)
    parts = [weights]
    if window.is_transposed:
        down, across = (axis.stride for axis in window.plane)
        phases = itertools.product(range(down), range(across))
        parts = [weights[:, :, y::down, x::across][:, :, ::-1, ::-1] for y, x in phases]
    matrix = np.concatenate([p.transpose(2, 3, 1, 0).reshape(-1, len(weights)) for p in parts])
    if is_narrow(window):
        return np.ascontiguousarray(matrix.T)
    return np.concatenate([pack(group) for group in np.split(matrix, window.groups, axis=1)])


def packed_bias(window: Window) -> Array:
    """Zeros if the node has none."""
    assert window.columns is not None
    padded = np.zeros(window.columns + PANEL, np.float32)
    if (bias := constant(operand(window.node, 2))) is not None:
        padded[: window.columns] = bias.numpy()
    return padded
