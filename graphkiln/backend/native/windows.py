"""How the window of a convolution or a pooling moves, and the size of its result."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.backend.native.builder import DeclinedError
from graphkiln.backend.native.elements import misfit
from graphkiln.backend.native.index import ONE, ZERO, Index
from graphkiln.backend.native.tensors import Tensors
from graphkiln.ir.operators import constant, operand

CONVOLUTIONS = frozenset({"Conv", "ConvTranspose"})
POOLS = frozenset({"AveragePool", "MaxPool"})
WINDOWS = CONVOLUTIONS | POOLS

# With attributes up to this, the library's products of them and of sizes cannot overflow.
_LARGEST = 2**16
_MOST_GAPS = 16


@dataclass(frozen=True)
class Axis:
    """One spatial axis."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def extent(self) -> int:
        """From its first tap to its last."""
        return (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class Window:
    """That of one node."""

    node: ir.Node
    axes: tuple[Axis, ...]
    same: str | None
    """`SAME_UPPER` or `SAME_LOWER`, if the padding follows from the input's size."""
    groups: int
    channels: int | None
    """Of the input, if the weights say."""
    columns: int | None
    """The channels of the result, likewise."""
    is_column: bool = False
    """Whether it is a 1-D window on an image that is one pixel wide."""

    @property
    def is_transposed(self) -> bool:
        """Whether it is a ConvTranspose."""
        return self.node.op_type == "ConvTranspose"

    @property
    def is_filter(self) -> bool:
        """Whether each channel of the result comes from that channel of the input alone."""
        is_depthwise = self.groups == self.channels == self.columns != 1
        return self.node.op_type in POOLS or (is_depthwise and not self.is_transposed)

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a matmul of the pixels."""
        return self.node.op_type == "Conv" and self.groups == 1 and set(self.axes) == {Axis()}

    @property
    def plane(self) -> tuple[Axis, Axis]:
        """Downwards and across. A single axis runs across."""
        axes = self.axes[:1] if self.is_column else self.axes
        return (Axis(), *axes)[-2], axes[-1]


def window_of(node: ir.Node, facts: Facts) -> Window:
    """Read a node's window, or decline it."""

    def attribute(name: str, default: int, count: int) -> list[int]:
        given: list[int] = facts.opset.attribute(node, name) or [default] * count
        if len(given) != count or not all(default <= each <= _LARGEST for each in given):
            raise DeclinedError(f"its `{name}` are out of the usual range")
        return given

    rank = facts.of(node.inputs[0]).least_rank - 2
    if rank not in (1, 2):
        raise DeclinedError("it has more than two spatial axes")
    groups, channels, columns = 1, None, None
    taps = attribute("kernel_shape", 1, rank)
    if node.op_type in CONVOLUTIONS:
        groups, channels, columns, taps = _read_weights(node, rank)
    padding = facts.opset.attribute(node, "auto_pad") or "NOTSET"
    pads = attribute("pads", 0, 2 * rank)
    if padding not in ("NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID") or (
        padding != "NOTSET" and any(pads)
    ):
        raise DeclinedError("it has both `auto_pad` and `pads`")
    if node.op_type == "ConvTranspose":
        extras = attribute("output_padding", 0, rank)
        strides = attribute("strides", 1, rank)
        if any(extra >= stride for extra, stride in zip(extras, strides, strict=True)):
            raise DeclinedError("its `output_padding` is not below its stride")
        spare = [count - stride for count, stride in zip(taps, strides, strict=True)]
        if padding.startswith("SAME") and min(spare) >= 0 and not any(extras):
            before = [(total + (padding == "SAME_LOWER")) // 2 for total in spare]
            pads, padding = [*before, *map(int.__sub__, spare, before)], "NOTSET"
        pads[rank:] = (after - extra for after, extra in zip(pads[rank:], extras, strict=True))
    steps = attribute("strides", 1, rank), attribute("dilations", 1, rank)
    axes = tuple(map(Axis, taps, *steps, pads[:rank], pads[rank:]))
    same = padding if padding.startswith("SAME") else None
    is_column = axes[1:] == (Axis(),) and (facts.of(node.inputs[0]).shape or ())[-1] == 1
    window = Window(node, axes, same, groups, channels, columns, is_column)
    _decline_disputed(window, facts)
    return window


def _read_weights(node: ir.Node, rank: int) -> tuple[int, int, int, list[int]]:
    weights, bias = constant(node.inputs[1]), operand(node, 2)
    if weights is None or (bias is not None and constant(bias) is None):
        raise DeclinedError("its weights are computed at run time")
    shape, groups = weights.shape.numpy(), node.attributes.get_int("group", 1)
    taps = list(shape[2:])
    is_whole = len(taps) == rank and groups > 0 and weights.size > 0 and shape[0] % groups == 0
    if not is_whole or list(node.attributes.get_ints("kernel_shape", taps)) != taps:
        raise DeclinedError("its weights do not fit its attributes")
    columns, channels = shape[0], shape[1] * groups
    if node.op_type == "ConvTranspose":
        channels, columns = columns, channels
    if (biases := constant(bias)) is not None and biases.shape.numpy() != (columns,):
        raise DeclinedError("its bias does not fit its weights")
    if not np.isfinite(weights.numpy()).all():  # Kernels skip the padding, and its NaNs with it.
        raise DeclinedError("its weights are not all finite")
    return groups, channels, columns, taps


def _decline_disputed(window: Window, facts: Facts) -> None:
    """Leave the corners on which ONNX's reference and versions of ONNX Runtime disagree."""
    node, attributes = window.node, window.node.attributes
    rounds_up = attributes.get_int("ceil_mode", 0)
    for axis in window.axes:
        if window.is_transposed:
            is_clear = axis.dilation == 1 and not window.same and "output_shape" not in attributes
        elif window.same:
            is_clear = axis.dilation == 1 and axis.stride <= axis.taps + 1 and not rounds_up
        else:
            is_clear = node.op_type not in POOLS or max(axis.before, axis.after) < axis.taps
        if node.op_type in POOLS:
            is_clear &= axis.dilation == 1
        if rounds_up:
            is_clear &= axis.after + axis.stride <= axis.extent
            is_current = facts.opset.version >= 19 and not any(
                a.before + a.after for a in window.axes
            )
            is_clear &= is_current or not attributes.get_int("count_include_pad", 0)
        if not is_clear:
            raise DeclinedError("its padding is of a kind that graphkiln leaves alone")
        is_far_apart = (
            len(window.axes) > 1 and not window.is_column and axis.extent > axis.taps + _MOST_GAPS
        )
        if is_far_apart or (axis.stride > axis.extent + _MOST_GAPS and not window.is_transposed):
            raise DeclinedError(
                "its taps or its windows lie so far apart that a patch is mostly gaps"
            )


def slide(window: Window, tensors: Tensors) -> dict[str, Index]:
    """Give the node's result its shape, and return the library's `height` and `width`."""
    node, builder, error = window.node, tensors.builder, misfit(window.node)
    images, channels, *sizes = tensors.shape(node.inputs[0])
    if window.channels is not None:
        builder.check_equal(channels, Index.of(window.channels), error)
    placed = [
        _place(window, axis, size, tensors) for axis, size in zip(window.axes, sizes, strict=True)
    ]
    columns = channels if window.columns is None else Index.of(window.columns)
    tensors.set_shape(node.outputs[0], [images, columns, *(count for count, _ in placed)], error)
    results = tensors.shape(node.outputs[0])[2:]
    along = [(ONE, ONE, ZERO), *zip(sizes, results, (before for _, before in placed), strict=True)]
    along = along[:2] if window.is_column else along
    return {
        f"{name}.{field}": Index.of(value)
        for name, axis, (size, count, before) in zip(
            ("height", "width"), window.plane, along[-2:], strict=True
        )
        for field, value in (
            *(("size", size), ("results", count), ("before", before)),
            *(("taps", axis.taps), ("stride", axis.stride), ("dilation", axis.dilation)),
        )
    }


def _place(window: Window, axis: Axis, size: Index, tensors: Tensors) -> tuple[Index, Index]:
    """How many results an axis has, and the padding before its first."""
    builder, error, is_pool = tensors.builder, misfit(window.node), window.node.op_type in POOLS

    def require(amount: Index) -> None:
        if amount.constant is None or amount.constant < 0:
            builder.check(builder.index("is_natural", amount), error)

    if is_pool or window.is_transposed or window.same:
        require(size - 1)
    if window.is_transposed:
        count = (size - 1) * axis.stride + axis.extent - axis.before - axis.after
        require(count - 1)
        return count, Index.of(axis.before)
    if window.same:
        count = builder.divide(size - 1, Index.of(axis.stride)) + 1
        padding = builder.index("larger", (count - 1) * axis.stride + axis.taps - size, 0)
        return count, builder.index("divide_index", padding + (window.same == "SAME_LOWER"), 2)
    room = size + axis.before + axis.after - axis.extent
    if is_pool and axis.stride > 1:
        rounds_up = window.node.attributes.get_int("ceil_mode", 0)
        return builder.index("pooled_size", room, axis.stride, rounds_up), Index.of(axis.before)
    require(room + is_pool)
    return builder.divide(room, Index.of(axis.stride)) + 1, Index.of(axis.before)
