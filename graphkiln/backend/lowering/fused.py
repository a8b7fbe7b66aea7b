"""Use ONNX Runtime's own fused kernels where the graph's opset has no such operator."""

import onnx_ir as ir

from graphkiln.ir import walk
from graphkiln.passes import activations, normalisation
from graphkiln.rewrite import Builder, Change, Const, op, rule

MICROSOFT = "com.microsoft"


def is_float(value: ir.Value, g: Builder) -> bool:
    """Whether `value` is float32, the type that the CPU's fast kernels are for."""
    return g.dtype(value) == ir.DataType.FLOAT


@rule(activations.GELU, changes=Change.ARITHMETIC)
def use_gelu_kernel(x: ir.Value, tanh: ir.Node | None, g: Builder) -> ir.Value | None:
    """Run a spelled-out GELU as one kernel."""
    if not is_float(x, g) or (tanh is not None and not g.fact(x).least_rank):
        return None  # FastGelu refuses a scalar.
    return g.extension(MICROSOFT, "Gelu" if tanh is None else "FastGelu", [x], g.fact(x))


@rule(
    op.Add(op.Mul(normalisation.fuse_layer_norm.pattern, Const("gain")), Const("bias")),
    changes=Change.ARITHMETIC,
)
def use_layer_norm_kernel(
    x: ir.Value,
    axes: list[int] | None,
    square_axes: list[int] | None,
    epsilon: float,
    gain: ir.Value,
    bias: ir.Value,
    g: Builder,
) -> ir.Value | None:
    """Run a spelled-out layer norm over the last axis as one kernel."""
    if not _is_last_axis(x, axes, g) or not _is_last_axis(x, square_axes, g):
        return None
    if not g.shape(gain) == g.shape(bias) == g.shape(x)[-1:]:
        return None
    return g.extension("", "LayerNormalization", [x, gain, bias], g.fact(x), epsilon=float(epsilon))


@rule(op.Mul(normalisation.fuse_rms_norm.pattern, Const("gain")), changes=Change.ARITHMETIC)
def use_rms_norm_kernel(
    x: ir.Value, square_axes: list[int] | None, epsilon: float, gain: ir.Value, g: Builder
) -> ir.Value | None:
    """Run a spelled-out RMS norm over the last axis as one kernel."""
    if not _is_last_axis(x, square_axes, g) or g.shape(gain) != g.shape(x)[-1:]:
        return None
    centring = walk.producer(x)
    if centring is not None and centring.op_type == "Sub":
        return None  # It may be the middle of a layer norm.
    kernel = "SimplifiedLayerNormalization"
    return g.extension("", kernel, [x, gain], g.fact(x), epsilon=float(epsilon))


def _is_last_axis(x: ir.Value, axes: list[int] | None, g: Builder) -> bool:
    return is_float(x, g) and axes in ([-1], [g.rank(x) - 1])
