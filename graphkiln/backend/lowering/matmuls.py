"""Run matmuls with constant matrices as 1x1 convolutions.

The blocked Conv kernel keeps more of a matmul in registers than the matrix one, adds the bias on
its way, and needs no packing of weights when a session opens. Threads share its work by output
channels and by height, so the rows are the height.

    [..., K] -> Reshape, Transpose -> [1, K, rows, 1] -> Conv -> Transpose, Reshape -> [..., N]

ONNX Runtime folds those Transposes into its own reorders. Elementwise operators move up in front of
the way back, so that a feed-forward block stays in one layout.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes.site import Undecided
from graphkiln.backend.lowering.fused import is_float
from graphkiln.ir import walk
from graphkiln.ir.operators import UNARY, constant, operand
from graphkiln.passes.gemm import is_scaled
from graphkiln.rewrite import Builder, Change, Const, Var, any_op, exact, op, rule

OPSET = 14
"""From here on, Reshape can restore an empty tensor."""

_MIN_WIDTH = 64
# Where even the narrower side is beyond the caches, the reorders cost more than the kernel gains.
_MAX_ELEMENTS = 1 << 20
_MARK = "graphkiln.rows"


class _Rows(NamedTuple):
    """A tensor with its last axis as channels, and the sizes of the axes that were before it."""

    image: ir.Value
    leading: ir.Value


def _as_rows(value: ir.Value | None) -> _Rows | None:
    """What `_restored` made `value` from, if it did."""
    node = walk.producer(value)
    if node is None or _MARK not in node.meta:
        return None
    transpose, concat = map(walk.producer, node.inputs)
    if transpose is None or concat is None or not transpose.inputs[0] or not concat.inputs[0]:
        return None
    return _Rows(transpose.inputs[0], concat.inputs[0])


def _flattened(x: ir.Value, width: int, g: Builder) -> _Rows:
    leading = g.Slice(g.Shape(x), starts=[0], ends=[-1])
    # Conv refuses a height of 0, so a tensor with no rows becomes a batch of no images.
    rows = g.Max(g.ReduceProd(leading), np.array([1]))
    target = g.Concat(np.array([-1]), rows, np.array([1, width]), axis=0)
    return _Rows(g.Transpose(g.Reshape(x, target), perm=[0, 3, 1, 2]), leading)


def _restored(rows: _Rows, g: Builder) -> ir.Value:
    target = g.Concat(rows.leading, np.array([g.shape(rows.image)[1]], np.int64), axis=0)
    moved = g.Transpose(rows.image, perm=[0, 2, 3, 1])
    node = g.node("Reshape", [moved, target], {"allowzero": 1})
    node.meta[_MARK] = True
    return node.outputs[0]


def _bias(value: ir.Value | None, count: int, g: Builder) -> np.ndarray | None:
    if value is None:
        return None
    if g.shape(value)[-1:] != (count,) or set(g.shape(value)[:-1]) - {1}:
        raise Undecided
    return g.array(value).reshape(-1)


@rule(any_op("Gemm", "MatMul")(Var("x"), Const("w")), changes=Change.ROUNDING)
def product_to_conv(node: ir.Node, x: ir.Value, w: ir.Value, g: Builder) -> ir.Value | None:
    """A matmul with a constant matrix is a 1x1 Conv over one column of pixels."""
    if g.opset.version < OPSET or g.rank(w) != 2 or g.rank(x) < 2 or not is_float(w, g):
        return None
    filters = g.array(w).T
    if node.op_type == "Gemm":
        if is_scaled(node, g.opset):
            return None
        filters = filters.T if g.attribute(node, "transB") else filters
    outputs, inputs = filters.shape
    if min(outputs, inputs) < _MIN_WIDTH or inputs % 4:
        return None
    fixed = math.prod(size for size in g.shape(x)[:-1] if isinstance(size, int))
    if fixed * min(outputs, inputs) >= _MAX_ELEMENTS:
        return None
    bias = _bias(operand(node, 2), outputs, g)
    rows = _as_rows(x) or _flattened(x, inputs, g)
    image = g.Conv(rows.image, filters[:, :, None, None], bias)
    return _restored(_Rows(image, rows.leading), g)


@rule(
    op.Add(op.Reshape(op.Transpose(op.Conv().named("conv"))).named("back"), Const("bias")),
    changes=Change.ROUNDING,
)
def bias_into_product_conv(
    node: ir.Node, back: ir.Node, conv: ir.Node, bias: ir.Value, g: Builder
) -> ir.Value | None:
    """The Conv that stands for a matmul adds its bias too."""
    rows, count = _as_rows(back.outputs[0]), g.shape(conv.outputs[0])[1]
    if rows is None or operand(conv, 2) is not None or not isinstance(count, int):
        return None
    if g.rank(bias) > g.rank(back.outputs[0]):
        return None
    image = g.like(conv, *conv.inputs[:2], _bias(bias, count, g))
    return _restored(_Rows(image, rows.leading), g)


@exact(any_op(UNARY, "Add", "Div", "Mul", "Pow")())
def activate_product_conv(node: ir.Node, g: Builder) -> ir.Value | None:
    """Do an activation, or a product of two, before the rows are restored."""
    sources = [_as_rows(value) for value in node.inputs]
    found = [rows for rows in sources if rows is not None]
    if not found:
        return None
    operands = []
    for value, rows in zip(node.inputs, sources, strict=True):
        if rows is not None and g.shape(value) == g.shape(node.outputs[0]):
            operands.append(rows.image)
        elif rows is None and constant(value) is not None and g.array(value).size == 1:
            operands.append(g.constant(g.array(value).reshape(())))
        else:
            return None
    return _restored(_Rows(g.like(node, *operands), found[0].leading), g)
