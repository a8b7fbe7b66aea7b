"""Recognise the quantised convolutions that our kernels take, and the MaxPools of bytes.

Each is a window over whole numbers: the bytes less their zero points. A stand-in node of floats,
which is in no graph, describes that window to the code that knows float convolutions.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Fact, Facts
from graphkiln.backend.native.builder import PANEL, DeclinedError
from graphkiln.backend.native.elements import name_of
from graphkiln.backend.native.quantised.operands import (
    BYTES,
    MAX_DEPTH,
    Grid,
    UnsuitedError,
    bias_of,
    dequantiser_of,
    floats_of,
    for_each_column,
    given,
    grid_of,
    has_safe_pairs,
    is_unblocked,
    require,
    stored_as,
)
from graphkiln.backend.native.windows import Window, window_of
from graphkiln.ir import walk
from graphkiln.ir.operators import constant, operand
from graphkiln.ir.tensors import Array
from graphkiln.runtime import host

_SATURATES = "ONNX Runtime's sums saturate on this CPU, and its results are the verified ones"

# float32 holds every whole number up to here.
_EXACT_FLOATS = 2**24
# With fewer weights in a group, preparing a window for the integer tiles costs more than they gain.
_TILE_WEIGHTS = 2048


class Method(enum.Enum):
    """How a layer gets its exact sums."""

    BYTES = enum.auto()
    """From the tiles of the integer matmul."""
    FLOATS = enum.auto()
    """From the kernels of float layers, where no sum is too large for a float to hold."""


@dataclass(frozen=True, kw_only=True)
class WindowLayer:
    """Its lists have an entry for each channel of the result."""

    node: ir.Node
    left: ir.Value
    zero: ir.Value | None = None
    """That of `left`."""
    window: Window
    """That of the stand-in. Its weights are the stored ones, or for floats the whole numbers."""
    method: Method = Method.FLOATS
    stored: Array | None = None
    """The weights as the model has them."""
    zeros: Array | None = None
    """Theirs."""
    offsets: Array | None = None
    """Integers that are added to the sums."""
    scales: Array | None = None
    """What the sums are then multiplied with. Without them, the result is the sum."""
    bias: Array | None = None
    result_zero: ir.Value | None = None
    """If it has one, the result is rounded to bytes again."""


def window_layers(graph: ir.Graph, facts: Facts) -> dict[ir.Node, WindowLayer | str]:
    """For each quantised convolution and MaxPool of bytes, its layer or else why it has none."""
    found: dict[ir.Node, WindowLayer | str] = {}
    for node in filter(lambda each: _is_quantised(each, facts), graph):
        try:
            require(facts.opset.is_plain(node))
            found[node] = _READERS[node.op_type](node, facts)
        except UnsuitedError:
            found[node] = "its weights, scales or zero points are not of the usual kind"
        except DeclinedError as reason:
            found[node] = str(reason)
    return found


def _is_quantised(node: ir.Node, facts: Facts) -> bool:
    if name_of(node) == "MaxPool":
        return facts.of(node.inputs[0]).dtype in BYTES
    if name_of(node) == "Conv":
        sources = map(walk.producer, node.inputs[:2])
        return all(each is not None and each.op_type == "DequantizeLinear" for each in sources)
    return name_of(node) in _READERS


def _stand_in(
    node: ir.Node, left: ir.Value, weights: ir.TensorProtocol | None, facts: Facts
) -> Window:
    """Its operand comes from an Identity, so that kernels ask for its elements one by one."""
    before, after = (facts.of(value) for value in (left, node.outputs[0]))
    if before.rank is None or before.rank != after.rank or after.dtype is None:
        raise DeclinedError("the rank or the type of one of its tensors is not known")
    if constant(left) is not None:
        raise DeclinedError("ONNX Runtime computes it from constants")
    source = ir.Value()
    operands = [ir.Node("", "Identity", [source]).outputs[0]]
    operands += [] if weights is None else [ir.Value(const_value=weights)]
    attributes = list(node.attributes.values())
    stand_in = ir.Node("", node.op_type if weights is None else "Conv", operands, attributes)
    shapes = {source: before.shape, operands[0]: before.shape, stand_in.outputs[0]: after.shape}
    facts.assume({value: Fact(ir.DataType.FLOAT, shape) for value, shape in shapes.items()})
    return window_of(stand_in, facts)


def _convolution(
    node: ir.Node,
    left: ir.Value,
    zero: ir.Value | None,
    weights: ir.Value | None,
    weight_zero: ir.Value | None,
    facts: Facts,
) -> WindowLayer:
    stored, zeros = stored_as(weights, *BYTES), np.zeros((), np.uint8)
    window = _stand_in(node, left, constant(weights), facts)
    if weight_zero is not None:
        zeros = stored_as(weight_zero, ir.DataType.from_numpy(stored.dtype))
    zeros, depth = for_each_column(zeros, len(stored)), math.prod(stored.shape[1:])
    columns, method = len(stored) // window.groups, Method.BYTES
    fits_tiles = depth <= MAX_DEPTH and (window.groups == 1 or columns % PANEL == 0)
    if not fits_tiles or depth * columns < _TILE_WEIGHTS:
        steps = (stored.T.astype(np.float32) - zeros).T
        if np.abs(steps).reshape(len(steps), -1).sum(1, np.float64).max() * 255 <= _EXACT_FLOATS:
            window, method = _stand_in(node, left, ir.tensor(steps), facts), Method.FLOATS
        elif not fits_tiles:
            raise DeclinedError("its sums suit neither the integer tiles nor floats")
    return WindowLayer(
        node=node, left=left, zero=zero, window=window, method=method, stored=stored, zeros=zeros
    )


def _scale(grid: Grid) -> np.float32:
    return np.float32(stored_as(grid.scale, ir.DataType.FLOAT).item())


def _scaled(
    layer: WindowLayer, grid: Grid, weight_scales: ir.Value | None, result: Grid | None = None
) -> WindowLayer:
    scales = floats_of(given(weight_scales), layer.window.columns or 0)
    assert scales is not None
    with np.errstate(all="ignore"):
        scales = _scale(grid) * scales / (np.float32(1) if result is None else _scale(result))
    require(np.isfinite(scales).all())
    return replace(layer, scales=scales)


def _conv_integer(node: ir.Node, facts: Facts) -> WindowLayer:
    left, weights, zero, zeros = (operand(node, index) for index in range(4))
    layer = _convolution(
        node, given(left), grid_of(left, None, zero, facts).zero, weights, zeros, facts
    )
    require(facts.of(zeros).shape in ((), (1,)) or zeros is None)
    # Its kernel takes the weights for the left operand, so these are the types that saturate.
    if host.saturates() and (facts.of(weights).dtype, facts.of(left).dtype) == BYTES:
        raise DeclinedError(_SATURATES)
    return layer


def _qlinear_conv(node: ir.Node, facts: Facts) -> WindowLayer:
    left, scale, zero, weights, scales, zeros, *rest = (operand(node, n) for n in range(9))
    grid = grid_of(left, scale, zero, facts)
    result = grid_of(node.outputs[0], rest[0], rest[1], facts)
    layer = _convolution(node, given(left), zero, weights, zeros, facts)
    stored = stored_as(weights, *BYTES)
    is_mixed = (facts.of(left).dtype, facts.of(weights).dtype) == BYTES
    may_saturate = host.saturates() and is_mixed and not layer.window.is_filter
    if may_saturate and not has_safe_pairs(np.moveaxis(stored, 1, -1).reshape(len(stored), -1).T):
        raise DeclinedError(_SATURATES)
    offsets = None if rest[2] is None else stored_as(rest[2], ir.DataType.INT32)
    require(offsets is None or offsets.shape == (len(stored),))
    layer = replace(layer, offsets=offsets, result_zero=given(result.zero))
    return _scaled(layer, grid, scales, result)


def _between_dequantisers(node: ir.Node, facts: Facts) -> WindowLayer:
    x, w = (dequantiser_of(value, facts) for value in node.inputs[:2])
    require(is_unblocked(x) and is_unblocked(w))
    grid = grid_of(x.inputs[0], x.inputs[1], operand(x, 2), facts)
    if any(facts.of(value).shape not in ((), (1,)) for value in w.inputs[1:] if value is not None):
        require(w.attributes.get_int("axis", 1) in (0, -facts.of(w.inputs[0]).least_rank))
    layer = _convolution(node, given(x.inputs[0]), grid.zero, w.inputs[0], operand(w, 2), facts)
    if (bias := operand(node, 2)) is not None:
        require(facts.of(bias).shape == (layer.window.columns,))
        layer = replace(layer, bias=bias_of(bias, layer.window.columns or 0, facts))
    return _scaled(layer, grid, w.inputs[1])


def _max_pool(node: ir.Node, facts: Facts) -> WindowLayer:
    if any(value.name for value in node.outputs[1:]):
        raise DeclinedError("graphkiln's kernel does not give its further outputs")
    left = given(node.inputs[0])
    return WindowLayer(node=node, left=left, window=_stand_in(node, left, None, facts))


_READERS: dict[str, Callable[[ir.Node, Facts], WindowLayer]] = {
    "Conv": _between_dequantisers,
    "ConvInteger": _conv_integer,
    "MaxPool": _max_pool,
    "QLinearConv": _qlinear_conv,
}
