"""Transfer functions for elementwise operators, reductions and matmuls."""

import functools
import operator
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import dims
from graphkiln.analysis.shapes.dims import Dim, at_least
from graphkiln.analysis.shapes.fact import Fact, broadcast_shapes
from graphkiln.analysis.shapes.site import Site, from_front, transfer
from graphkiln.ir.operators import BROADCASTING, COMPARISONS, REDUCTIONS, UNARY, constant

_BOOL = ir.DataType.BOOL


def _decide(true: bool, false: bool, *key: object) -> Dim:
    return 1 if true else 0 if false else dims.atom("truth", *key)


def _less(a: Dim, b: Dim) -> Dim:
    return _decide(at_least(b - a, 1), at_least(a - b, 0), "less", a - b)


def _equal(a: Dim, b: Dim) -> Dim:
    return _decide(a == b, at_least(a - b, 1) or at_least(b - a, 1), "equal", a - b)


def _where(condition: Dim, a: Dim, b: Dim) -> Dim:
    if isinstance(condition, int) or a == b:
        return a if condition else b
    return dims.atom("where", condition, a, b, is_size=at_least(a, 0) and at_least(b, 0))


_ELEMENT_RULES: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": dims.quotient,
    "Neg": operator.neg,
    "Abs": lambda a: dims.maximum(a, -a),
    "Min": lambda *all_: functools.reduce(dims.minimum, all_),
    "Max": lambda *all_: functools.reduce(dims.maximum, all_),
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "GreaterOrEqual": lambda a, b: _less(b, a + 1),
    "Not": lambda a: _equal(a, 0),
    "And": operator.mul,
    "Where": _where,
}
_ARITHMETIC = frozenset({"Abs", "Add", "Div", "Max", "Min", "Mul", "Neg", "Sub"})


def _element(op_type: str, operands: tuple[Dim, ...]) -> Dim:
    """One element of a result. Arithmetic on data may wrap, so no algebra holds for it."""
    result = _ELEMENT_RULES[op_type](*operands)
    if op_type in _ARITHMETIC and not all(map(dims.is_moderate, (result, *operands))):
        return dims.atom(op_type, *operands, is_size=False)
    return result


def _with_elements(site: Site, result: Fact) -> Fact:
    kind = site.node.op_type
    if kind not in _ELEMENT_RULES or not site.has_content(result):
        return result
    operands = [site.elements(index).array() for index in range(len(site.inputs))]
    elements = [_element(kind, each) for each in np.broadcast(*operands)]
    if result.dtype == ir.DataType.INT32 and not all(map(dims.fits_32_bits, elements)):
        return result
    return result.holding(elements)


@transfer(UNARY, "Clip", "CumSum", "Hardmax", "LogSoftmax", "LpNormalization", "LRN", "Softmax")
@transfer("InstanceNormalization", "ScatterElements", "ScatterND", "Trilu")
def _like_first_input(site: Site) -> Fact:
    return _with_elements(site, site.inputs[0]._replace(content=None))


@transfer("BatchNormalization", "LayerNormalization", "RMSNormalization", "Dropout")
def _first_output_like_first_input(site: Site) -> list[Fact]:
    data = site.inputs[0]._replace(content=None)
    if site.node.op_type == "RMSNormalization":
        return [data._replace(dtype=site.inputs[1].dtype)]
    if site.node.op_type == "Dropout" and site.facts.opset.version >= 12:
        return [data, data._replace(dtype=_BOOL)]
    return [data]


@transfer("IsInf", "IsNaN")
def _predicate(site: Site) -> Fact:
    return Fact(_BOOL, site.inputs[0].shape)


@transfer(BROADCASTING, "PRelu")
def _broadcasting(site: Site) -> Fact:
    kind = site.node.op_type
    typed = {"Where": site.inputs[1:], "Pow": site.inputs[:1]}.get(kind, site.inputs)
    dtype = _BOOL if kind in COMPARISONS else next((f.dtype for f in typed if f.dtype), None)
    shape = broadcast_shapes([fact.shape for fact in site.inputs])
    if shape is None:
        return Fact(dtype, rank_floor=max(fact.least_rank for fact in site.inputs))
    return _with_elements(site, Fact(dtype, shape))


@transfer("Cast", "CastLike")
def _cast(site: Site) -> Fact:
    source = site.inputs[0]
    to = site.inputs[1].dtype if site.node.op_type == "CastLike" else site.attribute("to")
    result = source._replace(dtype=ir.DataType(to) if to else None, content=None)
    if source.content is None:
        return result
    if result.dtype == _BOOL:
        return result.holding(_equal(_equal(element, 0), 0) for element in source.content)
    if result.dtype == ir.DataType.INT32 and not all(map(dims.fits_32_bits, source.content)):
        return result
    return result.holding(source.content)


@transfer(REDUCTIONS)
def _reduce(site: Site) -> Fact:
    shape, listed = site.shape(), site.attribute("axes")
    if not listed and site.attribute("noop_with_empty_axes"):
        return Fact(site.dtype, shape)
    axes = {from_front(axis, len(shape)) for axis in listed or range(len(shape))}
    keep = site.attribute("keepdims")
    kept = (1 if i in axes else size for i, size in enumerate(shape) if keep or i not in axes)
    result, content = Fact(site.dtype, tuple(kept)), site.inputs[0].content
    is_count = site.node.op_type == "ReduceProd" and site.dtype == ir.DataType.INT64
    if is_count and content is not None and len(axes) == len(shape):
        return result.holding([dims.product(content)])
    return result


@transfer("MatMul", "MatMulInteger")
def _matmul(site: Site) -> Fact:
    a, b = site.shape(0), site.shape(1)
    batch = broadcast_shapes([a[:-2], b[:-2]])
    assert batch is not None
    dtype = ir.DataType.INT32 if site.node.op_type == "MatMulInteger" else site.dtype
    return Fact(dtype, (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ())))


@transfer("Gemm")
def _gemm(site: Site) -> Fact:
    a, b = (fact.shape for fact in site.inputs[:2])
    rows = a[bool(site.attribute("transA"))] if a else site.unknown(0)
    columns = b[not site.attribute("transB")] if b else site.unknown(1)
    return Fact(site.dtype or site.inputs[1].dtype, (rows, columns))


@transfer("DequantizeLinear")
def _dequantize(site: Site) -> Fact:
    declared = site.attribute("output_dtype")
    return Fact(ir.DataType(declared) if declared else site.inputs[1].dtype, site.inputs[0].shape)


@transfer("Range")
def _range(site: Site) -> Fact:
    if site.dtype == ir.DataType.FLOAT and None not in map(constant, site.node.inputs):
        first, last, delta = (np.float32(site.attribute(n)) for n in ("start", "limit", "delta"))
        # Only a range of whole numbers has a length that does not depend on rounding.
        if delta and all(
            float(each).is_integer() and abs(each) < 2**23 for each in (first, last, delta)
        ):
            return Fact(site.dtype, (len(range(int(first), int(last), int(delta))),))
    if any(fact.content is None for fact in site.inputs):
        return Fact(site.dtype, site.unknown_shape(1))
    start, limit, step = (site.elements(index).array().item() for index in range(3))
    if all(isinstance(each, int) for each in (start, limit, step)):
        count = max(0, -((start - limit) // step))
        result = Fact(site.dtype, (count,))
        return result.holding(range(start, limit, step))
    return Fact(site.dtype, (dims.maximum(limit - start, 0) if step == 1 else site.unknown(0),))
