"""Convolve with fewer multiplications, by Winograd's minimal filtering along one axis.

Wide convolutions already run at the processor's peak, so only less arithmetic makes them faster.
`tile` outputs of a filter with `taps` weights are a product of polynomials, which is fixed by its
values at `tile + taps - 1` points: 6 multiplications for 4 outputs of 3 taps, in place of 12.

    x -+- depthwise Conv: the tiles' values at a point -- Conv with the filter's values there -+
       +- ... for each point                                                                   +-
    -> Concat -> channels last -> MatMul, from the points back to `tile` outputs -> channels first

It rounds differently, with errors a few times those of the plain sum, and relative to the largest
input of a tile. So an outlier, a NaN or an infinity would spoil its whole tile. Where the input is
not proven to be small, an If runs the plain Conv if it meets one.
"""

import math

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.bounds import Bounds
from graphkiln.analysis.shapes import Facts, dims
from graphkiln.backend.lowering.blocked import BLOCK, as_depthwise
from graphkiln.backend.lowering.fused import is_float
from graphkiln.ir.operators import constant
from graphkiln.ir.tensors import Array
from graphkiln.rewrite import Builder, Change, Const, Maybe, Var, op, rule

# Points near 1 and -1 keep the transforms well conditioned. The last one is infinity.
_POINTS = {6: (1, -1, 0.5, -2, 0), 8: (1, -1, 0.5, -0.5, 2, -2, 0)}
_TILE = 4
# Below these, the transforms and the larger weights cost what the products save.
_MIN_CHANNELS, _MIN_LENGTH = 128, 12
# From these on it gains whatever the caches and the threads. The transforms run on one thread.
_SURE_POSITIONS, _SURE_SAVING = 512, 768
# With weights up to this size, no sum of the transforms overflows on inputs without outliers.
_LARGEST_WEIGHT = 1e14
# An outlier is beyond this, and so many times as large as another pixel. As in the native kernel.
_WIDEST_RANGE = np.array(64, np.float32)
_MARK = "graphkiln.point"
_CHANGES = Change.ROUNDING | Change.EXACT_ZEROS
_CONV = op.Conv(Var("x"), Const("w"), Maybe(Const("bias")), group=1, auto_pad="NOTSET")


def prove_inputs_finite(facts: Facts, bounds: Bounds) -> None:
    """Have `bounds` remember what the rules below will ask of it."""
    for node in facts.root:
        weights = constant(node.inputs[1]) if node.op_type == "Conv" and not node.domain else None
        if weights is not None and min(weights.shape.numpy()[:2]) >= _MIN_CHANNELS:
            if facts.of(node.inputs[0]).dtype is None:
                facts.infer_graph(facts.root)
            bounds.is_within(node.inputs[0])


def _powers(count: int, columns: int) -> Array:
    """The matrix that evaluates a polynomial of `columns` coefficients at `count` points."""
    finite = np.vander(np.array(_POINTS[count], np.float64), columns, increasing=True)
    return np.vstack([finite, np.eye(columns)[-1]])


def _along(axis: int, own: int, other: int) -> list[int]:
    return [own, other] if axis == 0 else [other, own]


def _at_point(x: ir.Value, row: Array, axis: int, before: int, after: int, g: Builder) -> ir.Value:
    """The value of each tile of `x` at one point. A last tile that is partial is padded."""
    after += _TILE - 1
    # Most rows begin and end with a zero, which need not be applied to padding.
    if before and abs(row[0]) < 1e-9:
        row, before = row[1:], before - 1
    if abs(row[-1]) < 1e-9:
        row, after = row[:-1], after - 1
    channels = g.shape(x)[1]
    assert isinstance(channels, int)
    window = np.tile(row.reshape(_along(axis, len(row), 1)), (channels, 1, 1, 1))
    pads = _along(axis, before, 0) + _along(axis, after, 0)
    strides = _along(axis, _TILE, 1)
    return g.Conv(x, window.astype(np.float32), group=channels, strides=strides, pads=pads)


def _interpolated(products: list[ir.Value], axis: int, length: ir.Value, g: Builder) -> ir.Value:
    """The first `length` outputs along `axis`, with channels last, from the tiles' products."""
    count, channels = len(products), g.shape(products[0])[1]
    last = g.Transpose(g.Concat(*products, axis=1), perm=[0, 2, 3, 1])
    points = g.Reshape(last, shape=[0, 0, 0, count, channels])
    tiles = g.MatMul(_powers(count, _TILE).T.astype(np.float32), points)
    if axis == 0:
        tiles = g.Transpose(tiles, perm=[0, 1, 3, 2, 4])
    longer = g.Mul(g.Shape(last), np.array([1, *_along(axis, _TILE, 1), 1]))
    whole = g.Reshape(tiles, g.Div(longer, np.array([1, 1, 1, count])))
    return g.Slice(whole, np.array([0]), length, np.array([1 + axis]))


def _unless_spoilt(result: ir.Value, node: ir.Node, g: Builder) -> ir.Value:
    """`result` if it is finite and its input has no outlier, or else the plain Conv `node`'s."""

    def plain() -> ir.Value:
        conv = g.like(node, *node.inputs)
        g.made[-1].meta[_MARK] = True
        return g.Transpose(conv, perm=[0, 2, 3, 1])

    total = g.ReduceSum(result, keepdims=0)
    peaks = g.ReduceMax(g.Abs(node.inputs[0]), axes=[1])
    most, least = g.ReduceMax(peaks, keepdims=0), g.ReduceMin(peaks, keepdims=0)
    is_uneven = g.And(g.Greater(most, _WIDEST_RANGE), g.Greater(most, g.Mul(least, _WIDEST_RANGE)))
    is_spoilt = g.Or(g.IsNaN(g.Sub(total, total)), is_uneven)
    return g.choose(is_spoilt, plain, lambda: g.Identity(result))


def _by_points(
    node: ir.Node, x: ir.Value, w: ir.Value, bias: ir.Value | None, g: Builder
) -> ir.Value | None:
    if g.rank(w) != 4 or not is_float(w, g) or _MARK in node.meta:
        return None
    outputs, inputs, *kernel = g.array(w).shape
    axis = 0 if kernel[0] > 1 else 1
    taps, length = kernel[axis], g.shape(x)[2 + axis]
    steps = {*(g.attribute(node, "strides") or ()), *(g.attribute(node, "dilations") or ())}
    if taps not in (3, 5) or steps - {1} or min(inputs, outputs) < _MIN_CHANNELS:
        return None
    if inputs % BLOCK or outputs % BLOCK or g.shape(x)[1] != inputs:
        return None
    if isinstance(length, int) and length < _MIN_LENGTH:
        return None
    pads = g.attribute(node, "pads") or [0] * 4
    if sum(pads[1 - axis :: 2]) >= kernel[1 - axis] and not dims.at_least(g.shape(x)[3 - axis], 1):
        return None  # The Conv may be over padding alone, where the transforms have no input.
    before, after = pads[axis::2]
    sides = [0 if index % 2 == axis else pad for index, pad in enumerate(pads)]
    count = _TILE + taps - 1
    filters = np.moveaxis(g.array(w), 2 + axis, -1) @ _powers(count, taps).T
    products = []
    for point, row in enumerate(np.linalg.inv(_powers(count, count)).T):
        values = _at_point(x, row, axis, before, after, g)
        weights = np.expand_dims(filters[..., point], 2 + axis).astype(np.float32)
        # Every power of the first point is 1, so a bias there reaches each output once.
        product = g.node("Conv", [values, weights, None if point else bias], {"pads": sides})
        product.meta[_MARK] = True
        products.append(product.outputs[0])
    size = g.Gather(g.Shape(x), np.array([2 + axis]))
    result = _interpolated(products, axis, g.Add(size, np.array([before + after - taps + 1])), g)
    bounds = g.editor.bounds
    if not (bounds.is_within(x, float(_WIDEST_RANGE)) and bounds.is_within(w, _LARGEST_WEIGHT)):
        result = _unless_spoilt(result, node, g)
    return as_depthwise(g.Transpose(result, perm=[0, 3, 1, 2]), g, channels=outputs)


@rule(_CONV, changes=_CHANGES)
def winograd_conv(
    node: ir.Node, x: ir.Value, w: ir.Value, bias: ir.Value | None, g: Builder
) -> ir.Value | None:
    """A wide Conv with 3 or 5 taps needs half the multiplications or fewer."""
    outputs, inputs, *kernel = g.array(w).shape
    taps = kernel[0] if kernel[0] > 1 else kernel[-1]
    # Multiplications saved for each element that the transforms have to touch.
    saving = min(inputs, outputs) * math.prod(kernel) * (1 - (_TILE + taps - 1) / (_TILE * taps))
    is_large = dims.at_least(dims.product(g.shape(x)[2:]), _SURE_POSITIONS)
    return _by_points(node, x, w, bias, g) if is_large and round(saving) >= _SURE_SAVING else None


@rule(_CONV, changes=_CHANGES)
def winograd_conv_of_any_size(
    node: ir.Node, x: ir.Value, w: ir.Value, bias: ir.Value | None, g: Builder
) -> ir.Value | None:
    """The same for a narrower Conv or a smaller input, where the plain one may be faster."""
    return _by_points(node, x, w, bias, g)
