"""Recognise activations that were exported as arithmetic, where the opset has an operator."""

import math

import onnx_ir as ir

from graphkiln.rewrite import Builder, Change, Scalar, Var, exact, one_of, op, rule
from graphkiln.rewrite.pattern import OneOf, Pattern

x, low, high, slope = Var("x"), Scalar("low"), Scalar("high"), Scalar("slope")


def _times(value: Pattern, factor: float) -> OneOf:
    return one_of(op.Mul(value, factor), op.Div(value, 1 / factor))


def _gated(gate: Pattern, factor: float) -> OneOf:
    """`x * gate * factor`, grouped in any way."""
    return one_of(
        _times(op.Mul(x, gate), factor),
        op.Mul(_times(x, factor), gate),
        op.Mul(x, _times(gate, factor)),
    )


def _is_single_precision(x: ir.Value, g: Builder) -> bool:
    """Float attributes and the kernels' own constants have no more precision than this."""
    return g.dtype(x) in (ir.DataType.FLOAT, ir.DataType.FLOAT16)


@exact(one_of(op.Min(op.Max(x, low), high), op.Max(op.Min(x, high), low)))
def fuse_clip(x: ir.Value, low: float, high: float, g: Builder) -> ir.Value | None:
    """A Max and a Min with ordered bounds are a Clip."""
    if 0 in (low, high):  # Each of these operators has its own choice between 0.0 and -0.0.
        g.changes |= Change.SIGN_OF_ZERO
    is_exact = g.opset.version >= 11 or _is_single_precision(x, g)
    return g.Clip(x, min=low, max=high) if low <= high and is_exact else None


def _bounds(node: ir.Node, g: Builder) -> tuple[float | None, float | None]:
    if node.op_type == "Relu":
        return 0, math.inf
    return g.attribute(node, "min"), g.attribute(node, "max")


@exact(
    one_of(
        op.Clip(one_of(op.Clip(x).named("inner"), op.Relu(x).named("inner"))),
        op.Relu(op.Clip(x).named("inner")),
    )
)
def merge_clips(node: ir.Node, inner: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
    """Two Clips, or a Clip and a Relu, whose ranges overlap are one Clip."""
    lows, highs = zip(_bounds(inner, g), _bounds(node, g), strict=True)
    if any(each and math.isnan(each) for each in (*lows, *highs)):
        return None
    # A bound that is left out is the largest finite number, which is tighter than infinity.
    lowest = max((each for each in lows if each is not None), default=None)
    highest = min((each for each in highs if each is not None), default=None)
    lowest = None if lowest == -math.inf and None in lows else lowest
    highest = None if highest == math.inf and None in highs else highest
    if lowest is not None and highest is not None and lowest > highest:
        return None
    return g.Clip(x, min=lowest, max=highest)


@exact(
    one_of(
        op.Where(one_of(op.Greater(x, 0), op.GreaterOrEqual(x, 0)), x, op.Mul(x, slope)),
        op.Where(one_of(op.Less(x, 0), op.LessOrEqual(x, 0)), op.Mul(x, slope), x),
        op.Max(x, op.Mul(x, slope)),
    )
)
def fuse_leaky_relu(x: ir.Value, slope: float, g: Builder) -> ir.Value | None:
    """Choosing between `x` and a fraction of it by its sign is LeakyRelu."""
    return g.LeakyRelu(x, alpha=slope) if 0 < slope < 1 and _is_single_precision(x, g) else None


_relu6_of_shifted = op.Clip(op.Add(x, 3), min=0, max=6)


@rule(_times(_relu6_of_shifted, 1 / 6), changes=Change.ARITHMETIC)
def fuse_hard_sigmoid(x: ir.Value, g: Builder) -> ir.Value | None:
    """`clip(x + 3, 0, 6) / 6` is HardSigmoid."""
    return g.HardSigmoid(x, alpha=1 / 6, beta=0.5) if _is_single_precision(x, g) else None


@rule(
    one_of(
        _gated(_relu6_of_shifted, 1 / 6),
        op.Mul(x, op.HardSigmoid(x, alpha=Var("alpha"), beta=0.5)),
    ),
    changes=Change.ARITHMETIC,
)
def fuse_hard_swish(x: ir.Value, alpha: float | None, g: Builder) -> ir.Value | None:
    """`x * clip(x + 3, 0, 6) / 6` is HardSwish or, before opset 14, `x * HardSigmoid(x)`."""
    if not _is_single_precision(x, g):
        return None
    if alpha is not None:
        return g.HardSwish(x) if math.isclose(alpha, 1 / 6, rel_tol=3e-7) else None
    return g.Mul(x, g.HardSigmoid(x, alpha=1 / 6, beta=0.5))


@rule(op.Mul(x, op.Sigmoid(one_of(x, op.Mul(x, slope)))), changes=Change.ARITHMETIC)
def fuse_swish(x: ir.Value, slope: float | None, g: Builder) -> ir.Value | None:
    """`x * sigmoid(a * x)` is Swish, from opset 24."""
    return g.Swish(x, alpha=slope) if _is_single_precision(x, g) else None


@rule(op.Mul(x, op.Tanh(op.Softplus(x))), changes=Change.ARITHMETIC)
def fuse_mish(x: ir.Value, g: Builder) -> ir.Value:
    """`x * tanh(softplus(x))` is Mish, from opset 18."""
    return g.Mish(x)


_CUBIC, _SQRT_2_OVER_PI = 0.044715, math.sqrt(2 / math.pi)
_square = one_of(op.Mul(x, x), op.Pow(x, 2))
_scaled_square = one_of(op.Mul(_square, _CUBIC), op.Mul(x, op.Mul(x, _CUBIC)))
_scaled_cube = one_of(
    op.Mul(one_of(op.Pow(x, 3), op.Mul(x, _square)), _CUBIC), op.Mul(x, _scaled_square)
)
_tanh_argument = one_of(
    op.Mul(op.Add(x, _scaled_cube), _SQRT_2_OVER_PI),
    _gated(op.Add(_scaled_square, 1), _SQRT_2_OVER_PI),
)
GELU = _gated(
    op.Add(one_of(op.Erf(_times(x, math.sqrt(0.5))), op.Tanh(_tanh_argument).named("tanh")), 1),
    0.5,
)


@rule(GELU, changes=Change.ARITHMETIC)
def fuse_gelu(x: ir.Value, tanh: ir.Node | None, g: Builder) -> ir.Value | None:
    """The erf and tanh formulas of GELU are Gelu, from opset 20."""
    if not _is_single_precision(x, g):
        return None
    return g.Gelu(x, approximate=None if tanh is None else "tanh")
