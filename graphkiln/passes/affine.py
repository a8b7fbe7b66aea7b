"""Fold constant scales and shifts, BatchNormalization among them, into the weights next to them."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes.site import Undecided
from graphkiln.ir.operators import operand
from graphkiln.ir.tensors import Array
from graphkiln.passes.growth import may_copy
from graphkiln.passes.quantisers import may_quantise, would_lose_bits, would_untie
from graphkiln.rewrite import (
    Builder,
    Change,
    Const,
    Maybe,
    Scalar,
    Var,
    any_op,
    exact,
    one_of,
    op,
    rule,
)
from graphkiln.rewrite.pattern import Op, Pattern

x, w, k, bias = Var("x"), Const("w"), Const("k"), Const("bias")

_MAX_WEIGHT_BYTES = 128 << 20
_MAX_CANCELLATION = 128
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)


class Affine(NamedTuple):
    """`value * scale + shift`, with one entry of each for every channel."""

    scale: Array
    shift: Array


def _arithmetic(source: Pattern) -> Op:
    return any_op("Add", "Div", "Mul", "Sub")(source, k)


def _declare(scale: Array | float, shift: Array | float, g: Builder) -> None:
    """Say what moving a scale and a shift across a sum changes. A power of two rounds nothing."""
    if np.any(scale != 1):
        g.changes |= Change.OVERFLOW
    if np.any(shift) or not (np.abs(np.frexp(scale)[0]) == 0.5).all():
        g.changes |= Change.ROUNDING
    if np.any(np.less(scale, 0)):
        g.changes |= Change.SIGN_OF_ZERO


def _check_cancellation(terms: Array, total: Array) -> None:
    """Where large terms cancel, folding them changes the result by their rounding errors."""
    if not (np.abs(terms) <= _MAX_CANCELLATION * np.maximum(np.abs(total), 1)).all():
        raise Undecided


def _read_arithmetic(
    node: ir.Node, k: ir.Value, rank: int, axis: int, count: int, g: Builder
) -> Affine:
    """Read `node` as acting on the `count` channels along `axis` of a tensor of `rank`."""
    shape = (1,) * (rank - g.rank(k)) + g.shape(k)
    varies = [i for i, size in enumerate(shape) if size != 1]
    if len(shape) != rank or g.dtype(k) not in _FLOATS:
        raise Undecided
    if varies and (varies != [axis] or shape[axis] != count):
        raise Undecided
    values = np.broadcast_to(g.array(k).astype(np.float64).reshape(-1), (count,))
    ones, zeros = np.ones(count), np.zeros(count)
    with np.errstate(divide="ignore"):
        affine = {
            "Add": Affine(ones, values),
            "Sub": Affine(ones, -values),
            "Mul": Affine(values, zeros),
            "Div": Affine(1 / values, zeros),
        }[node.op_type]
    _declare(values if node.op_type == "Div" else affine.scale, affine.shift, g)
    return affine


def _read_batchnorm(node: ir.Node, count: int, g: Builder) -> Affine:
    # Training shows as an attribute or, before opset 14, as further outputs.
    is_training = g.attribute(node, "training_mode") or any(v.name for v in node.outputs[1:])
    if is_training or any(g.shape(value) != (count,) for value in node.inputs[1:]):
        raise Undecided
    gain, shift, mean, variance = (g.array(value).astype(np.float64) for value in node.inputs[1:])
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + g.attribute(node, "epsilon"))
        return Affine(scale, shift - mean * scale)


def _stored(exact: Array, like: ir.Value, g: Builder) -> ir.Value:
    """A constant of the type of `like`, which must hold `exact` without overflow or underflow."""
    dtype = g.dtype(like).numpy()
    largest = max(float(exact.max(initial=0)), -float(exact.min(initial=0)))
    limits = np.finfo(dtype)
    if not largest <= float(limits.max) or 0 < largest < float(limits.tiny / limits.eps) / 64:
        raise Undecided
    stored = exact.astype(dtype, copy=False)
    # Runtimes sum float16 in float, so rounding the terms anew shows wherever they cancel.
    if dtype == np.float16 and not np.array_equal(stored, exact):
        raise Undecided
    return g.constant(stored)


def _scaled(w: ir.Value, grouped: tuple[int, ...], scale: Array, g: Builder) -> ir.Value:
    """The weights, seen in the shape `grouped`, times `scale`."""
    if (scale == 1).all():
        return w
    if g.dtype(w) not in _FLOATS or math.prod(grouped) * g.dtype(w).itemsize > _MAX_WEIGHT_BYTES:
        raise Undecided
    if not may_copy(w) or would_untie(w, g):
        raise Undecided
    weights = g.array(w)
    with np.errstate(all="ignore"):
        factor = scale.astype(np.result_type(weights, np.float32))
        return _stored((weights.reshape(grouped) * factor).reshape(weights.shape), w, g)


def _weight_shape(w: ir.Value) -> tuple[int, ...]:
    assert w.const_value is not None
    return tuple(w.const_value.shape.numpy())


def _outputs_of(layer: ir.Node, w: ir.Value, g: Builder) -> tuple[int, int]:
    """The rank of a layer's result, and the number of channels along its second axis."""
    shape = _weight_shape(w)
    if layer.op_type == "Gemm":
        return 2, shape[not g.attribute(layer, "transB")]
    channels = shape[0] if layer.op_type == "Conv" else shape[1] * g.attribute(layer, "group")
    return len(shape), channels


def _apply_after(
    layer: ir.Node, w: ir.Value, bias: ir.Value | None, affine: Affine, g: Builder
) -> ir.Value:
    shape, (scale, shift) = _weight_shape(w), affine
    offset = np.zeros(1) if bias is None else g.array(bias).astype(np.float64)
    attributes: dict[str, None] = {}
    if layer.op_type == "Gemm":
        weights = _scaled(w, shape, scale[:, None] if g.attribute(layer, "transB") else scale, g)
        with np.errstate(invalid="ignore"):
            offset, attributes = offset * g.attribute(layer, "beta"), {"beta": None}
        if offset.shape[-1:] == (1,) and min(offset.size, scale.size) > 1:
            raise Undecided  # A bias for each row would become a whole matrix.
    elif layer.op_type == "Conv":
        weights = _scaled(w, (shape[0], math.prod(shape[1:])), scale[:, None], g)
    else:  # The weights of ConvTranspose are [inputs, outputs per group, ...].
        groups = g.attribute(layer, "group")
        grouped = groups, shape[0] // groups, shape[1], math.prod(shape[2:])
        weights = _scaled(w, grouped, scale.reshape(groups, 1, -1, 1), g)
    with np.errstate(all="ignore"):
        _check_cancellation(offset * scale, offset * scale + shift)
        offset = offset * scale + shift
    new_bias = None if bias is None and not offset.any() else _stored(offset, w, g)
    return g.like(layer, layer.inputs[0], weights, new_bias, **attributes)


_layer = any_op("Conv", "ConvTranspose", "Gemm")(x, w, Maybe(bias)).named("layer")


@rule(op.BatchNormalization(_layer), changes=Change.ARITHMETIC)
def fuse_conv_batchnorm(
    node: ir.Node, layer: ir.Node, w: ir.Value, bias: ir.Value | None, g: Builder
) -> ir.Value:
    """Fold BatchNormalization into the Conv, ConvTranspose or Gemm before it."""
    return _apply_after(layer, w, bias, _read_batchnorm(node, _outputs_of(layer, w, g)[1], g), g)


@exact(_arithmetic(_layer))
def fuse_conv_scale_shift(
    node: ir.Node, layer: ir.Node, w: ir.Value, bias: ir.Value | None, k: ir.Value, g: Builder
) -> ir.Value | None:
    """Fold a scale or shift of whole channels into the Conv, ConvTranspose or Gemm before it."""
    rank, count = _outputs_of(layer, w, g)
    affine = _read_arithmetic(node, k, rank, 1, count, g)
    return None if would_lose_bits(w, affine.scale, g) else _apply_after(layer, w, bias, affine, g)


@rule(op.BatchNormalization(op.MatMul(x, w)), changes=Change.ARITHMETIC)
def fuse_matmul_batchnorm(node: ir.Node, x: ir.Value, w: ir.Value, g: Builder) -> ir.Value | None:
    """A matmul of two matrices followed by BatchNormalization is a Gemm."""
    if g.rank(x) != 2 or g.rank(w) != 2:
        return None
    shape = _weight_shape(w)
    scale, shift = _read_batchnorm(node, shape[1], g)
    return g.Gemm(x, _scaled(w, shape, scale, g), _stored(shift, w, g))


_matmul = op.MatMul(x, w)


@exact(any_op("Div", "Mul")(one_of(op.Add(_matmul, bias), _matmul), k))
def fuse_matmul_scale(
    node: ir.Node, x: ir.Value, w: ir.Value, bias: ir.Value | None, k: ir.Value, g: Builder
) -> ir.Value | None:
    """Fold a scale of the columns into the weights and the bias of a MatMul."""
    shape, rank = _weight_shape(w), max(g.fact(x).least_rank, 1)
    if len(shape) != 2 or (bias is not None and g.rank(bias) > 1):
        return None
    scale = _read_arithmetic(node, k, rank, rank - 1, shape[1], g).scale
    if would_lose_bits(w, scale, g):
        return None
    matmul = g.MatMul(x, _scaled(w, shape, scale, g))
    return matmul if bias is None else g.Add(matmul, _stored(g.array(bias) * scale, w, g))


@rule(_arithmetic(op.BatchNormalization(x).named("norm")), changes=Change.ARITHMETIC)
def fuse_batchnorm_scale_shift(
    node: ir.Node, norm: ir.Node, x: ir.Value, k: ir.Value, g: Builder
) -> ir.Value | None:
    """Fold a scale or shift of whole channels into the BatchNormalization before it."""
    _, gain, offset, mean, variance = norm.inputs
    assert gain is not None
    count = g.array(gain).size
    _read_batchnorm(norm, count, g)
    scale, shift = _read_arithmetic(node, k, g.rank(x), 1, count, g)
    with np.errstate(all="ignore"):
        gains, offsets = g.array(gain) * scale, g.array(offset) * scale + shift
    return g.like(norm, x, _stored(gains, gain, g), _stored(offsets, gain, g), mean, variance)


def _ends_composite(x: ir.Value) -> bool:
    """Whether a step on `x` may end a spelled-out GELU or layer norm, which runtimes look for."""
    frontier = [x]
    for _ in range(3):
        producers = [producer for value in frontier if (producer := value.producer()) is not None]
        if any(each.op_type in ("Erf", "Sqrt", "Tanh") for each in producers) and frontier != [x]:
            return True
        steps = (each for each in producers if each.op_type in ("Add", "Div", "Mul"))
        frontier = [value for each in steps for value in each.inputs if value is not None]
    return False


_step = one_of(_arithmetic(x).named("step"), op.BatchNormalization(x).named("step"))


def _read_step(
    step: ir.Node,
    x: ir.Value,
    w: ir.Value,
    k: ir.Value | None,
    rank: int,
    count: int,
    g: Builder,
) -> Affine:
    """Read the step before a layer that takes `count` channels."""
    if g.rank(x) != rank or g.shape(x)[1] != count or _ends_composite(x):
        raise Undecided
    if k is None:
        affine = _read_batchnorm(step, count, g)
        g.changes |= Change.ARITHMETIC
    else:
        affine = _read_arithmetic(step, k, rank, 1, count, g)
    if affine.shift.any():  # Where it cancels `x`, the layer was given exact zeros.
        g.changes |= Change.EXACT_ZEROS
    if would_lose_bits(w, affine.scale, g):
        raise Undecided
    # Centring before the sum is more exact than after it, which shows for a large shift.
    limit = 0 if g.dtype(x) == ir.DataType.FLOAT16 else 16
    if not np.abs(affine.shift).max(initial=0) <= limit:
        raise Undecided
    return affine


@exact(op.Conv(_step, w, Maybe(bias)))
def fuse_scale_shift_conv(
    node: ir.Node,
    step: ir.Node,
    x: ir.Value,
    w: ir.Value,
    bias: ir.Value | None,
    k: ir.Value | None,
    g: Builder,
) -> ir.Value | None:
    """Fold a scale into the Conv after it; a shift too, if the Conv does not pad."""
    shape, groups = _weight_shape(w), g.attribute(node, "group")
    scale, shift = _read_step(step, x, w, k, len(shape), shape[1] * groups, g)
    grouped = groups, shape[0] // groups, shape[1], math.prod(shape[2:])
    if shift.any():
        if any(g.attribute(node, "pads") or ()) or g.attribute(node, "auto_pad").startswith("SAME"):
            return None
        taps = g.array(w).reshape(grouped).sum(axis=3, dtype=np.float64)
        terms = taps * shift.reshape(groups, 1, -1)
        _check_cancellation(terms, np.zeros(1))
        offset = terms.sum(axis=2).reshape(-1)
        bias = _stored(offset if bias is None else offset + g.array(bias), w, g)
    return g.like(node, x, _scaled(w, grouped, scale.reshape(groups, 1, -1, 1), g), bias)


@exact(op.ConvTranspose(any_op("Div", "Mul")(x, k).named("step"), w))
def fuse_scale_conv_transpose(
    node: ir.Node, step: ir.Node, x: ir.Value, w: ir.Value, k: ir.Value, g: Builder
) -> ir.Value:
    """Fold a scale into the ConvTranspose after it. A shift would differ at the borders."""
    shape = _weight_shape(w)
    scale = _read_step(step, x, w, k, len(shape), shape[0], g).scale
    weights = _scaled(w, (shape[0], math.prod(shape[1:])), scale[:, None], g)
    return g.like(node, x, weights, operand(node, 2))


@exact(op.Gemm(any_op("Div", "Mul")(x, Scalar("factor")).named("step"), Var("b")))
def fuse_scale_gemm(
    node: ir.Node, step: ir.Node, x: ir.Value, factor: float, b: ir.Value, g: Builder
) -> ir.Value | None:
    """Fold a factor on the left operand of a Gemm into its `alpha`."""
    if may_quantise(b, g):
        return None  # Quantisers pass over such a Gemm, so the factor goes into its weights.
    if g.dtype(x) != ir.DataType.FLOAT or not _is_moderate(factor) or _ends_composite(x):
        return None
    _declare(factor, 0, g)
    alpha = g.attribute(node, "alpha") * (factor if step.op_type == "Mul" else 1 / factor)
    return g.like(node, x, b, operand(node, 2), alpha=alpha) if _is_moderate(alpha) else None


@exact(op.Gemm(_step, w, Maybe(bias), transA=0))
def fuse_scale_shift_gemm(
    node: ir.Node,
    step: ir.Node,
    x: ir.Value,
    w: ir.Value,
    bias: ir.Value | None,
    k: ir.Value | None,
    g: Builder,
) -> ir.Value | None:
    """Fold a scale or shift of the features into the Gemm after it."""
    shape, is_flipped = _weight_shape(w), bool(g.attribute(node, "transB"))
    if len(shape) != 2 or (bias is not None and set(g.shape(bias)[:-1]) - {1}):
        return None
    scale, shift = _read_step(step, x, w, k, 2, shape[is_flipped], g)
    weights = _scaled(w, shape, scale if is_flipped else scale[:, None], g)
    if not shift.any():
        return g.like(node, x, weights, bias)
    matrix = g.array(w).T if is_flipped else g.array(w)
    _check_cancellation(np.abs(matrix).max(axis=1, initial=0) * shift, np.zeros(1))
    offset = np.einsum("i,ij->j", shift, matrix) * g.attribute(node, "alpha")
    offset = offset if bias is None else offset + g.array(bias) * g.attribute(node, "beta")
    return g.like(node, x, weights, _stored(offset, w, g), beta=None)


def _is_moderate(factor: float) -> bool:
    return 1e-6 <= abs(factor) <= 1e6


@rule(
    any_op("Div", "Mul")(any_op("Div", "Mul")(x, Scalar("a")).named("inner"), Scalar("b")),
    changes=Change.ARITHMETIC,
)
def merge_scales(
    node: ir.Node, inner: ir.Node, x: ir.Value, a: float, b: float, g: Builder
) -> ir.Value | None:
    """Two moderate float factors are one, unless the result is rounded or compared."""
    if g.dtype(x) not in (ir.DataType.FLOAT, ir.DataType.DOUBLE) or _ends_composite(x):
        return None
    if not (_is_moderate(a) and _is_moderate(b)):
        return None
    a, b = (f if n.op_type == "Mul" else 1 / f for f, n in ((a, inner), (b, node)))
    if max(abs(a), abs(a * b)) > _MAX_CANCELLATION:  # It would magnify the change in rounding.
        return None
    return g.Mul(x, g.constant(a * b, like=x))
