"""What each elementwise operator computes. Keyword parameters are the operator's attributes."""

import functools
import inspect
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphkiln.backend.native.index import Type
from graphkiln.backend.native.vectors import BYTES, TYPES, Vector

_FLOAT = frozenset({Type.F32})
_INTEGERS = frozenset({Type.I32, Type.I64})
_NUMBERS = _FLOAT | _INTEGERS
_BOOL = frozenset({Type.BOOL})
_ANY = frozenset(TYPES.values())
_RANGES = {Type.U8: (0, 255), Type.I8: (-128, 127)}
_FLOAT_MAX = float(np.finfo(np.float32).max)


Compute = Callable[..., Vector]


class Elementwise(NamedTuple):
    """An operator's arithmetic on vectors."""

    compute: Compute
    types: Collection[Type]
    """Those that its first input may have."""
    attributes: tuple[str, ...]


OPERATORS: dict[str, Elementwise] = {}
ON_GRIDS = frozenset(
    {"DequantizeLinear", "QuantizeLinear", "com.microsoft.QLinearAdd", "com.microsoft.QLinearMul"}
)
"""Those that are right only for bytes with one scale and one zero point."""


def _define(op_type: str, types: Collection[Type], compute: Compute) -> None:
    parameters = inspect.signature(compute).parameters.values()
    names = tuple(each.name for each in parameters if each.kind == each.KEYWORD_ONLY)
    OPERATORS[op_type] = Elementwise(compute, types, names)


def _operator(op_type: str, types: Collection[Type] = _FLOAT) -> Callable[[Compute], Compute]:
    def register(compute: Compute) -> Compute:
        _define(op_type, types, compute)
        return compute

    return register


def _direct(operation: str) -> Compute:
    """One operation of the vector layer, which folds over more than two inputs."""

    def compute(x: Vector, *others: Vector) -> Vector:
        if not others:
            return x if operation in ("add", "maximum", "minimum") else x.apply(operation)
        return functools.reduce(lambda a, b: a.apply(operation, b), others, x)

    return compute


for _types, _operations in {
    _NUMBERS: {"Abs": "magnitude", "Add": "add", "Max": "maximum", "Min": "minimum"}
    | {"Mul": "multiply", "Neg": "negate", "Sub": "subtract", "Sum": "add"},
    _BOOL: {"And": "and", "Not": "not", "Or": "or", "Xor": "xor"},
    _INTEGERS: {"BitwiseAnd": "and", "BitwiseNot": "not", "BitwiseOr": "or", "BitwiseXor": "xor"},
    _FLOAT: {"Ceil": "ceil", "Floor": "floor", "Round": "roundeven", "Sqrt": "sqrt"}
    | {op: f"vector_{op.lower()}" for op in ("Cos", "Erf", "Exp", "Log", "Sigmoid", "Sin")}
    | {op: f"vector_{op.lower()}" for op in ("Softplus", "Tanh")}
    | {op: f"libm_{op.lower()}" for op in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh")}
    | {op: f"libm_{op.lower()}" for op in ("Cosh", "Sinh", "Tan")},
}.items():
    for _op_type, _operation in _operations.items():
        _define(_op_type, _types, _direct(_operation))

_define("Identity", _ANY, lambda x: x)
_define("Where", _BOOL, lambda condition, a, b: condition.choose(a, b))
_define("Equal", _NUMBERS | _BOOL, lambda a, b: a.compare("equal", b))
_define("Less", _NUMBERS, lambda a, b: a < b)
_define("Greater", _NUMBERS, lambda a, b: a > b)
_define("LessOrEqual", _NUMBERS, lambda a, b: a.compare("at_most", b))
_define("GreaterOrEqual", _NUMBERS, lambda a, b: b.compare("at_most", a))
_define("IsNaN", _FLOAT, lambda x: x.compare("unequal", x))
_define("Mean", _FLOAT, lambda *xs: _direct("add")(*xs) * (1 / len(xs)))
_define("Reciprocal", _FLOAT, lambda x: x.like(1) / x)
_define("LeakyRelu", _FLOAT, lambda x, *, alpha: (x < 0).choose(x * alpha, x))
_define("PRelu", _FLOAT, lambda x, slope: (x < 0).choose(x * slope, x))
_define("ThresholdedRelu", _FLOAT, lambda x, *, alpha: (x > alpha).choose(x, 0))
_define("Softsign", _FLOAT, lambda x: x / (x.apply("magnitude") + 1))
_define("Swish", _FLOAT, lambda x, *, alpha: x * (x * alpha).apply("vector_sigmoid"))
_define("Mish", _FLOAT, lambda x: x * x.apply("vector_softplus").apply("vector_tanh"))


@_operator("Cast", _ANY)
def _cast(x: Vector, *, to: int) -> Vector:
    return x.to(TYPES[ir.DataType(to)])


@_operator("Div", _NUMBERS)
def _div(a: Vector, b: Vector) -> Vector:
    if a.type == Type.F32:
        return a / b
    b.compare("unequal", 0).check("integer division by zero")
    return a.apply("quotient", b)


@_operator("Mod", _NUMBERS)
def _mod(a: Vector, b: Vector, *, fmod: int) -> Vector:
    rest = a.apply("libm_fmod", b) if a.type == Type.F32 else a - _div(a, b) * b
    if fmod:
        return rest
    is_across = (rest < 0).apply("xor", b < 0) & rest.compare("unequal", 0)
    return is_across.choose(rest + b, rest)


@_operator("Pow")
def _pow(x: Vector, exponent: Vector) -> Vector:
    if exponent.number in (1, 2, 3, 4):
        return functools.reduce(Vector.__mul__, [x] * int(exponent.number))
    if exponent.number == -1:
        return x.like(1) / x
    if exponent.number in (0.5, -0.5):
        # Unlike the square root, the power is positive at -0 and -inf.
        root = x.compare("equal", -math.inf).choose(math.inf, x.apply("sqrt") + 0)
        return root if exponent.number > 0 else x.like(1) / root
    return x.apply("libm_pow", exponent.to(Type.F32))


@_operator("Relu", _NUMBERS)
def _relu(x: Vector) -> Vector:
    return x.like(0).apply("above" if x.type == Type.F32 else "maximum", x)


@_operator("Clip", _NUMBERS)
def _clip(x: Vector, low: Vector | None = None, high: Vector | None = None) -> Vector:
    if x.type == Type.F32:  # A bound that is left out is the largest finite number.
        low, high = low or x.like(-_FLOAT_MAX), high or x.like(_FLOAT_MAX)
        return high.apply("below", low.apply("above", x))
    x = x if low is None else x.apply("maximum", low)
    return x if high is None else x.apply("minimum", high)


@_operator("HardSigmoid")
def _hard_sigmoid(x: Vector, *, alpha: float, beta: float) -> Vector:
    return _clip(x * alpha + beta, x.like(0), x.like(1))


@_operator("Sign", _NUMBERS)
def _sign(x: Vector) -> Vector:
    return (x > 0).choose(1, (x < 0).choose(-1, x + 0))


@_operator("Shrink")
def _shrink(x: Vector, *, bias: float, lambd: float) -> Vector:
    return (x < -lambd).choose(x + bias, (x > lambd).choose(x - bias, 0))


@_operator("IsInf")
def _is_inf(x: Vector, *, detect_negative: int, detect_positive: int) -> Vector:
    # Nothing equals NaN.
    low, high = (
        -math.inf if detect_negative else math.nan,
        math.inf if detect_positive else math.nan,
    )
    return x.compare("equal", low).apply("or", x.compare("equal", high))


def _expm1(x: Vector) -> Vector:
    return x.like(88).apply("below", x).apply("vector_expm1")


@_operator("Elu")
def _elu(x: Vector, *, alpha: float) -> Vector:
    return (x < 0).choose(_expm1(x) * alpha, x)


@_operator("Gelu")
def _gelu(x: Vector, *, approximate: str) -> Vector:
    if approximate == "tanh":
        return _fast_gelu(x)
    return x * (x * math.sqrt(0.5)).apply("vector_erf").apply("multiply_add", 0.5, 0.5)


@_operator("com.microsoft.FastGelu")
def _fast_gelu(x: Vector, bias: Vector | None = None) -> Vector:
    # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), which is shorter and does not cancel.
    x, scale = x if bias is None else x + bias, -2 * math.sqrt(2 / math.pi)
    exponent = x * (x * x).apply("multiply_add", 0.044715 * scale, scale)
    return x / (exponent.apply("vector_exp") + 1)


@_operator("BatchNormalization")
def _batch_norm(
    x: Vector, gain: Vector, bias: Vector, mean: Vector, variance: Vector, *, epsilon: float
) -> Vector:
    scale = x.like(1) / (variance + epsilon).apply("sqrt") * gain
    return x * scale + (bias - mean * scale)


@dataclass(frozen=True, kw_only=True)
class _Rounded(Vector):
    """Bytes that the kernel has made. One that goes on in floats need not convert them back."""

    zero: Vector
    steps: Vector
    """The bytes less `zero`, as floats."""


def rounded_to_bytes(steps: Vector, zero: Vector) -> Vector:
    """As QuantizeLinear rounds what is already divided by its scale, to the type of `zero`."""
    bounds = (Vector.literal(steps.builder, n, Type.I32) for n in _RANGES[zero.type])
    grid = zero.to(Type.I32), *bounds
    result = steps.apply("quantise_steps", *grid, type=Type.I32)
    result = result.apply("low_bytes", type=Type.U8).to(zero.type)
    whole = steps.apply("whole_steps", *grid)
    return _Rounded(steps.builder, result.operand, zero=zero, steps=whole)


def less_zero(x: Vector, zero: Vector | None) -> Vector:
    """Bytes less their zero point, as floats."""
    zero = zero or x.like(0)
    if isinstance(x, _Rounded):
        return x.steps if x.zero == zero else x.steps + less_zero(x.zero, zero)
    return (x.to(Type.I32) - zero.to(Type.I32)).to(Type.F32)


@_operator("QuantizeLinear")
def _quantise(
    x: Vector, scale: Vector, zero: Vector | None = None, *, output_dtype: int | None
) -> Vector:
    type = Type.I8 if output_dtype == ir.DataType.INT8 else Type.U8
    return rounded_to_bytes(x / scale, zero or Vector.literal(x.builder, 0, type))


@_operator("DequantizeLinear", BYTES)
def _dequantise(x: Vector, scale: Vector, zero: Vector | None = None) -> Vector:
    return less_zero(x, zero) * scale


# These two round as ONNX Runtime's kernels for AVX2 do, since nothing else defines them.
@_operator("com.microsoft.QLinearAdd", BYTES)
def _qlinear_add(*operands: Vector) -> Vector:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = (
        less_zero(each, None) if each.type in BYTES else each for each in operands
    )
    terms = [(a, a_scale / scale, a_zero), (b, b_scale / scale, b_zero)]
    (a, a_ratio, a_zero), (b, b_ratio, b_zero) = terms[:: 1 if operands[0].number is None else -1]
    fixed = zero - a_ratio.apply("multiply_add", a_zero, b_ratio * b_zero)
    total = a.apply("multiply_add", a_ratio, b.apply("multiply_add", b_ratio, fixed))
    return rounded_to_bytes(total, operands[0].like(0))


@_operator("com.microsoft.QLinearMul", BYTES)
def _qlinear_mul(*operands: Vector) -> Vector:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    product = less_zero(a, a_zero) * less_zero(b, b_zero) * (a_scale * b_scale / scale)
    return rounded_to_bytes(product + zero.to(Type.F32), a.like(0))


_define("HardSwish", _FLOAT, lambda x: x * _hard_sigmoid(x, alpha=1 / 6, beta=0.5))
_define("Celu", _FLOAT, lambda x, *, alpha: (x < 0).choose(_expm1(x / alpha) * alpha, x))
_define("Selu", _FLOAT, lambda x, *, alpha, gamma: _elu(x, alpha=alpha) * gamma)
_define("com.microsoft.Gelu", _FLOAT, lambda x: _gelu(x, approximate="none"))
