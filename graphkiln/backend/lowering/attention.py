"""Attention: drop the guards that exporters put round its Softmax, and run it as one kernel."""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Fact, dims
from graphkiln.backend.lowering.fused import MICROSOFT, is_float
from graphkiln.ir.operators import constant
from graphkiln.rewrite import (
    Builder,
    Change,
    Scalar,
    Var,
    any_op,
    exact,
    one_of,
    op,
    rule,
)
from graphkiln.rewrite.pattern import OneOf, Pattern

# From about this many keys, the scores of a head no longer fit a core's cache.
_LONG = 512
# A number up to this size, added to any finite float, does not overflow.
_BESIDE_ANY_FLOAT = 1e30

_softmax = op.Softmax(Var("scores")).named("softmax")
_guarded = op.Where(op.IsNaN(_softmax), 0, _softmax)


@exact(_guarded)
def remove_nan_guard(softmax: ir.Node, scores: ir.Value, g: Builder) -> ir.Value | None:
    """A Softmax of scores that are proven to be finite gives no NaN."""
    is_safe = is_float(scores, g) and g.editor.bounds.is_within(scores)
    return softmax.outputs[0] if is_safe else None


@rule(op.MatMul(_guarded, Var("v")), changes=Change.SIGN_OF_ZERO)
def guard_in_mask(
    node: ir.Node, softmax: ir.Node, scores: ir.Value, v: ir.Value, g: Builder
) -> ir.Value | None:
    """With scores that are proven finite, the mask tells which rows are NaN, for all layers."""
    add = g.made_by(scores, "Add")
    if add is None or not _is_over_keys(softmax, scores, g):
        return None
    is_small = [g.editor.bounds.is_within(each, _BESIDE_ANY_FLOAT) for each in add.inputs]
    matmul, mask = add.inputs if is_small[0] else add.inputs[::-1]
    if not any(is_small) or g.rank(mask) < 2 or g.rank(v) < 2:
        return None
    g.editor.bounds.is_within(node.outputs[0])  # For later layers, while the guard still shows.
    last = [g.rank(mask) - 1]
    # As in the Softmax, the difference is NaN if a row has NaN or infinity, or is all -inf.
    is_spoilt = g.IsNaN(g.ReduceSum(g.Sub(mask, g.ReduceMax(mask, axes=last)), axes=last))
    weights = g.like(softmax, g.Add(matmul, g.Where(is_spoilt, np.float32(0), mask)))
    return g.Mul(g.MatMul(weights, v), g.Cast(g.Not(is_spoilt), to=ir.DataType.FLOAT))


def _is_over_keys(softmax: ir.Node, scores: ir.Value, g: Builder) -> bool:
    return is_float(scores, g) and g.attribute(softmax, "axis") in (-1, g.rank(scores) - 1)


@rule(op.MatMul(_guarded, Var("v")), changes=Change.SIGN_OF_ZERO)
def guard_after_product(
    softmax: ir.Node, scores: ir.Value, v: ir.Value, g: Builder
) -> ir.Value | None:
    """A row of a Softmax is NaN as a whole, so the narrower matmul can be guarded instead."""
    if not _is_over_keys(softmax, scores, g) or min(g.rank(scores), g.rank(v)) < 2:
        return None
    weights, fill = softmax.outputs[0], g.constant(np.float32(0))
    if not g.editor.bounds.is_within(v):  # Weights of zero still give NaN with an infinite value.
        fill = g.ReduceSum(g.Mul(v, fill), axes=[g.rank(v) - 2])
    is_spoilt = g.IsNaN(g.ReduceSum(weights, axes=[g.rank(scores) - 1]))
    return g.Where(is_spoilt, fill, g.MatMul(weights, v))


def _scaled(value: Pattern, name: str) -> OneOf:
    return one_of(any_op("Div", "Mul")(value, Scalar(f"{name}_factor")).named(name), value)


_scores = _scaled(op.MatMul(_scaled(Var("q"), "on_q"), _scaled(Var("keys"), "on_k")), "on_s")
_weights = op.Softmax(one_of(op.Add(_scores, Var("mask")), _scores), axis=Var("axis"))
_attention = op.MatMul(_weights, Var("v"))


def _heads_merged(value: ir.Value, perm: list[int], g: Builder) -> ir.Value:
    """[batch, length, heads * width], from a tensor that `perm` gives that order of axes."""
    moved = g.Transpose(value, perm=perm)
    return g.Reshape(moved, shape=[0, 0, dims.product(g.shape(moved)[2:])])


def _as_wide_as(
    mask: ir.Value, q: ir.Value, keys: ir.Value, v: ir.Value, g: Builder
) -> list[ir.Value]:
    """A mask from another input may have a larger batch, or more queries, than the operands."""
    rank = g.rank(mask)
    one = g.constant(np.array([1]))
    batch, queries = (
        g.Gather(g.Shape(mask), np.array([rank - back])) if rank >= back else one for back in (4, 2)
    )
    sizes = (q, queries), (keys, one), (v, one)
    return [g.Expand(value, g.Concat(batch, one, rows, one, axis=0)) for value, rows in sizes]


def _attend(
    node: ir.Node,
    q: ir.Value,
    keys: ir.Value,
    v: ir.Value,
    mask: ir.Value | None,
    scale: float,
    g: Builder,
) -> ir.Value | None:
    """MultiHeadAttention on heads that are split as [batch, heads, length, width]."""
    if not is_float(q, g) or not g.rank(q) == g.rank(keys) == g.rank(v) == 4:
        return None
    (batch, heads, width, length), queries = g.shape(keys), g.shape(q)[2]
    if not isinstance(heads, int) or not isinstance(width, int) or not 0 < scale < math.inf:
        return None
    if not isinstance(g.shape(q)[1], int):  # A Reshape with -1 hides whether it has them all.
        q = g.Expand(q, np.array([heads, 1, 1]))
    if (g.shape(q), g.shape(v)) != ((batch, heads, queries, width), (batch, heads, length, width)):
        return None
    if mask is not None:
        if g.rank(mask) > 4 or g.shape(node.outputs[0])[1] != heads:
            return None
        if g.shape(node.outputs[0]) != g.shape(q):
            q, keys, v = _as_wide_as(mask, q, keys, v, g)
            batch, _, queries, _ = g.shape(node.outputs[0])
        if g.rank(mask) != 4 or g.shape(mask)[2:] != (queries, length):
            sizes = (g.Gather(g.Shape(each), np.array([2])) for each in (q, v))
            mask = g.Expand(mask, g.Concat(np.array([1, 1]), *sizes, axis=0))
    orders = (q, [0, 2, 1, 3]), (keys, [0, 3, 1, 2]), (v, [0, 2, 1, 3])
    operands = [*(_heads_merged(value, perm, g) for value, perm in orders), None, None, mask]
    result = Fact(ir.DataType.FLOAT, (batch, queries, heads * width))
    kernel = "MultiHeadAttention"
    merged = g.extension(MICROSOFT, kernel, operands, result, num_heads=heads, scale=scale)
    return g.Transpose(g.Reshape(merged, shape=[0, 0, heads, width]), perm=[0, 2, 1, 3])


def _scale(steps: Iterable[ir.Node | None]) -> float:
    scale = 1.0
    for step in filter(None, steps):
        factor = next(t.numpy().item() for t in map(constant, step.inputs[::-1]) if t is not None)
        scale *= factor if step.op_type == "Mul" or not factor else 1 / factor
    return scale


@rule(_attention, changes=Change.ARITHMETIC)
def use_attention_kernel(
    node: ir.Node,
    q: ir.Value,
    keys: ir.Value,
    v: ir.Value,
    mask: ir.Value | None,
    axis: int,
    on_q: ir.Node | None,
    on_k: ir.Node | None,
    on_s: ir.Node | None,
    g: Builder,
) -> ir.Value | None:
    """Run scaled dot-product attention as MultiHeadAttention."""
    if axis not in (-1, 3):
        return None
    return _attend(node, q, keys, v, mask, _scale((on_q, on_k, on_s)), g)


@rule(op.MatMul(op.Softmax(_scores, axis=Var("axis")), Var("v")), changes=Change.ARITHMETIC)
def use_kernel_for_long_attention(
    node: ir.Node,
    q: ir.Value,
    keys: ir.Value,
    v: ir.Value,
    axis: int,
    on_q: ir.Node | None,
    on_k: ir.Node | None,
    on_s: ir.Node | None,
    g: Builder,
) -> ir.Value | None:
    """Without a mask, MultiHeadAttention works in tiles, which pays on long sequences."""
    if axis not in (-1, 3) or not dims.at_least(g.shape(keys)[-1], _LONG):
        return None
    return _attend(node, q, keys, v, None, _scale((on_q, on_k, on_s)), g)


GUARD_RULES = [remove_nan_guard, guard_in_mask, guard_after_product]
