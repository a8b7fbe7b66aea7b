"""Prove that a float32 value is finite on every run, by finding two numbers that it lies between.

Proofs start from constants, integers and booleans, since a float input may hold anything. They
carry through a network because a norm or a Softmax forgets how large its input was.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.roles import Role, data_operands, role_of
from graphkiln.analysis.shapes import Facts, dims
from graphkiln.ir import walk
from graphkiln.ir.operators import constant, operand

# Far more than what rounding adds to a sum or to an approximated function.
_SLACK = 2.0
_MAX_LENGTH = 2**31
# Below this, a sum of `_MAX_LENGTH` squares is finite.
_SQUARABLE = 1e14


class Interval(NamedTuple):
    """The least and the greatest that any element may be."""

    low: float
    high: float

    @property
    def size(self) -> float:
        """The greatest magnitude."""
        return max(-self.low, self.high)


_ANY = Interval(-math.inf, math.inf)
_SQUASHING = {
    **dict.fromkeys(("HardSigmoid", "Sigmoid", "Softmax"), Interval(0, _SLACK)),
    **dict.fromkeys(("Cos", "Erf", "Sin", "Softsign", "Tanh"), Interval(-_SLACK, _SLACK)),
}
_SHRINKING = frozenset({"FastGelu", "Gelu", "HardSwish", "Mish", "QuickGelu", "Swish"})
_NORMS = frozenset({"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"})
# These can give a number that is in none of their operands, or the maximum of nothing.
_NOT_ONLY_MOVING = frozenset(
    {"Dropout", "ReduceMax", "ReduceMin", "Scatter", "ScatterElements", "ScatterND"}
)


class Bounds:
    """Intervals for the values under one graph. They are kept by name, and so outlast edits."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._known: dict[str | None, Interval | None] = {}

    def is_within(self, value: ir.Value | None, limit: float = math.inf) -> bool:
        """Whether every element of `value` is certain to be finite, and at most `limit` in size."""
        pending = [] if value is None else [value]
        while pending:
            last = pending.pop()
            if last.name in self._known:
                continue
            needed = self._needed(last)
            # One operand with no bounds settles it, so weights after a float input are never read.
            first = next((v for v in needed if self._known.get(v.name) is None), None)
            if first is None:
                self._known[last.name] = self._interval(last, needed)
            elif first.name in self._known:
                self._known[last.name] = None
            else:
                pending += last, first
        found = None if value is None else self._known[value.name]
        return found is not None and found.size <= limit

    def _needed(self, value: ir.Value) -> Sequence[ir.Value]:
        node = value.producer()
        if node is None or self._facts.of(value).dtype != ir.DataType.FLOAT or _is_guard(node):
            return ()
        operands = node.inputs[:1] if node.op_type == "Cast" else data_operands(node)
        return sorted(filter(None, operands), key=lambda each: constant(each) is not None)

    def _interval(self, value: ir.Value, needed: Sequence[ir.Value]) -> Interval | None:
        dtype, node, tensor = self._facts.of(value).dtype, value.producer(), constant(value)
        if dtype is None or not (dtype == ir.DataType.FLOAT or dtype.numpy().kind in "biu"):
            return None
        if tensor is not None:
            array = tensor.numpy()
            found = Interval(float(array.min()), float(array.max())) if array.size else _around(0)
        elif dtype != ir.DataType.FLOAT:
            found = Interval(0, 1) if dtype == ir.DataType.BOOL else _around(2.0**dtype.bitwidth)
        elif node is not None and _is_guard(node):
            found = _SQUASHING["Softmax"]
        elif node is None or not needed or any(each.is_ref() for each in node.attributes.values()):
            return None
        else:
            found = self._of_node(node, value)
        with np.errstate(over="ignore"):  # Rounding is monotonic, so the ends round as results do.
            low, high = np.float32(found.low), np.float32(found.high)
        return Interval(float(low), float(high)) if np.isfinite([low, high]).all() else None

    def _of_node(self, node: ir.Node, value: ir.Value) -> Interval:
        role, name = role_of(node, ir.DataType.FLOAT), node.op_type
        if node.domain and role == Role.STEP:
            return _ANY
        parts = [found for v in data_operands(node) if (found := self._known[v.name]) is not None]
        if name in _SQUASHING:
            return _SQUASHING[name]
        if name in ("Max", "Min"):
            pick = max if name == "Max" else min
            return Interval(pick(each.low for each in parts), pick(each.high for each in parts))
        if role in (Role.MOVE, Role.CLAMP) and name not in _NOT_ONLY_MOVING:
            fills = (a.value for a in node.attributes.values() if a.type == ir.AttributeType.FLOAT)
            return _hull(0, *fills, *itertools.chain(*parts))
        if role == Role.SUM and value is node.outputs[0]:
            return self._of_sum(node, parts)
        if name in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            return self._of_layer(node, parts)
        return _of_arithmetic(node, parts)

    def _of_sum(self, node: ir.Node, parts: Sequence[Interval]) -> Interval:
        x, *others = parts
        sizes = [self._facts.of(value).shape for value in (node.inputs[0], node.outputs[0])]
        if node.op_type in _NORMS and node.attributes.get_float("epsilon", 1e-5) > 1e-30:
            is_by_rows = node.attributes.get_int("axis", -1) == -1 and sizes[0]
            width = sizes[0][-1] if sizes[0] and is_by_rows else None
            scale = math.sqrt(width if isinstance(width, int) else _MAX_LENGTH)
            size = scale * sum(each.size for each in others)
            return _around(_SLACK * size) if x.size < _SQUARABLE else _ANY
        if node.op_type == "ReduceSum":
            count = (
                None if None in sizes else dims.quotient(*(dims.product(s or ()) for s in sizes))
            )
            count = count if isinstance(count, int) else _MAX_LENGTH
            return _hull(0, *(_SLACK * count * end for end in x))
        is_mean = node.op_type in ("AveragePool", "ReduceMean") and x.size < _SQUARABLE
        return _hull(0, *(_SLACK * end for end in x)) if is_mean else _ANY

    def _of_layer(self, node: ir.Node, parts: Sequence[Interval]) -> Interval:
        left, right, *bias = parts
        shape = self._facts.of(node.inputs[1]).shape or ()
        summed = {"Conv": shape[1:], "MatMul": shape[-2:][:1]}.get(node.op_type, shape)
        terms = dims.product(summed) if shape else None
        if node.op_type == "MatMul" and self._adds_up_to_one(walk.producer(node.inputs[0])):
            terms = 1
        size = (terms if isinstance(terms, int) else _MAX_LENGTH) * left.size * right.size
        factors = (abs(node.attributes.get_float(name, 1.0)) for name in ("alpha", "beta"))
        return _around(_SLACK * max(1, *factors) * (size + sum(each.size for each in bias)))

    def _adds_up_to_one(self, node: ir.Node | None) -> bool:
        """Whether each row of the node's result does, at most."""
        if node is not None and _is_guard(node):
            node = walk.producer(node.inputs[2])
        if node is None or node.op_type != "Softmax" or not self._facts.opset.is_plain(node):
            return False
        last = self._facts.of(node.outputs[0]).least_rank - 1
        return self._facts.opset.attribute(node, "axis") in (-1, last)


def _of_arithmetic(node: ir.Node, parts: Sequence[Interval]) -> Interval:
    name, a, b = node.op_type, parts[0], parts[-1]
    exponent = constant(operand(node, 1)) if name == "Pow" else None
    is_square = exponent is not None and (exponent.numpy() == 2).all()
    if is_square or (name == "Mul" and node.inputs[0] is node.inputs[1]):
        return Interval(0, a.size**2)
    if exponent is not None and (exponent.numpy() == 3).all():
        return _around(_SLACK * a.size**3)
    match name:
        case "Add":
            return Interval(a.low + b.low, a.high + b.high)
        case "Sub":
            return Interval(a.low - b.high, a.high - b.low)
        case "Mul":
            return _hull(*(p * q for p in a for q in b))
        case "Div" | "Reciprocal" if b.low > 0 or b.high < 0:
            return _hull(*(p / q for p in (a if name == "Div" else (1,)) for q in b))
        case "Sqrt" if a.low >= 0:
            return Interval(math.sqrt(a.low) / _SLACK, math.sqrt(a.high) * _SLACK)
        case "Abs" | "Relu":
            return Interval(0, a.size)
        case "Neg":
            return Interval(-a.high, -a.low)
        case "LeakyRelu":
            return _around(a.size * max(1, abs(node.attributes.get_float("alpha", 1.0))))
    is_shrinking = name in _SHRINKING and len(parts) == 1 and a.size < _SQUARABLE
    return _around(_SLACK * a.size) if is_shrinking else _ANY


def _is_guard(node: ir.Node) -> bool:
    """Whether the node is `Where(IsNaN(s), 0, s)` of a Softmax, which is finite for any scores."""
    if node.op_type != "Where" or node.domain:
        return False
    test, _, softmax = map(walk.producer, node.inputs)
    fill = constant(node.inputs[1])
    if test is None or softmax is None or fill is None or test.domain or softmax.domain:
        return False
    is_tested = test.op_type == "IsNaN" and test.inputs[0] is node.inputs[2]
    return is_tested and softmax.op_type == "Softmax" and not fill.numpy().any()


def _hull(*numbers: float) -> Interval:
    return _ANY if any(map(math.isnan, numbers)) else Interval(min(numbers), max(numbers))


def _around(size: float) -> Interval:
    return Interval(-size, size)
