"""Fuse matmuls with their bias and their transposes."""

import onnx_ir as ir

from graphkiln.analysis.shapes import dims
from graphkiln.ir.operators import Opset, constant, operand
from graphkiln.passes.no_ops import keeps_shape
from graphkiln.passes.quantisers import may_quantise
from graphkiln.passes.transposes import permutation
from graphkiln.rewrite import (
    Builder,
    Change,
    Const,
    Maybe,
    Var,
    any_op,
    one_of,
    op,
    rule,
)

a, b = Var("a"), Var("b")
_matmul = any_op("Gemm", "MatMul")


def is_scaled(gemm: ir.Node, opset: Opset) -> bool:
    """Whether a Gemm has a factor, or transposes its left operand."""
    return [opset.attribute(gemm, name) for name in ("alpha", "beta", "transA")] != [1, 1, 0]


def _is_float_matmul(a: ir.Value, b: ir.Value, g: Builder) -> bool:
    return g.rank(a) == g.rank(b) == 2 and g.dtype(b).is_floating_point()


@rule(op.Add(_matmul(a, b).named("matmul"), Var("bias")), changes=Change.ROUNDING)
def fuse_matmul_add(
    node: ir.Node, matmul: ir.Node, a: ir.Value, b: ir.Value, bias: ir.Value, g: Builder
) -> ir.Value | None:
    """A matmul of two matrices plus an addend that does not widen it is a Gemm."""
    if operand(matmul, 2) is not None or bias is matmul.outputs[0]:
        return None
    if not _is_float_matmul(a, b, g) or not keeps_shape(g, node, matmul.outputs[0]):
        return None
    if constant(bias) is None and may_quantise(b, g):
        return None
    if matmul.op_type == "Gemm":
        return g.like(matmul, a, b, bias, beta=None)
    return g.Gemm(a, b, bias)


@rule(
    one_of(
        _matmul(op.Transpose(a).named("left"), b),
        _matmul(a, op.Transpose(b).named("right")),
    ),
    changes=Change.ROUNDING,
)
def fuse_transpose_gemm(
    node: ir.Node, left: ir.Node | None, right: ir.Node | None, a: ir.Value, b: ir.Value, g: Builder
) -> ir.Value | None:
    """Gemm transposes its own operands."""
    transpose, flag = (left, "transA") if left else (right, "transB")
    assert transpose is not None
    if not _is_float_matmul(a, b, g) or permutation(transpose, g) != [1, 0]:
        return None
    if may_quantise(b, g):
        return None
    if node.op_type == "MatMul":
        return g.Gemm(a, b, **{flag: 1})
    return g.like(node, a, b, operand(node, 2), **{flag: int(not g.attribute(node, flag))})


@rule(
    op.Reshape(
        _matmul(any_op("Flatten", "Reshape")(a), Const("w"), Maybe(Const("bias"))).named("matmul")
    ),
    changes=Change.ROUNDING,
)
def unflatten_matmul(
    node: ir.Node, matmul: ir.Node, a: ir.Value, w: ir.Value, bias: ir.Value | None, g: Builder
) -> ir.Value | None:
    """MatMul needs no flattening of its leading axes, nor the arithmetic that restores them."""
    if matmul.op_type == "Gemm" and (is_scaled(matmul, g.opset) or g.attribute(matmul, "transB")):
        return None
    if g.rank(w) != 2 or g.rank(a) < 3 or (bias is not None and g.rank(bias) > 1):
        return None
    (*leading, depth), (rows, columns) = g.shape(a), g.shape(w)
    if depth != rows or not dims.at_least(depth, 1):
        return None
    if g.shape(node.outputs[0]) != (*leading, columns):
        return None
    result = g.MatMul(a, w)
    return result if bias is None else g.Add(result, bias)
