"""Recognise the quantised matmuls that our kernels take. Their weights are constant matrices."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.backend.native.elements import name_of
from graphkiln.backend.native.quantised.operands import (
    BYTES,
    MAX_DEPTH,
    Grid,
    UnsuitedError,
    bias_of,
    dequantiser_of,
    floats_of,
    for_each_column,
    given,
    grid_of,
    has_safe_pairs,
    is_unblocked,
    require,
    stored_as,
)
from graphkiln.backend.native.quantised.packing import Blocks, blocks_of_matrix, blocks_of_nbits
from graphkiln.backend.native.weights import is_transposed
from graphkiln.ir import walk
from graphkiln.ir.operators import VIEWS, constant, operand
from graphkiln.ir.tensors import Array
from graphkiln.runtime import host

_BITS = {**dict.fromkeys(BYTES, 8), ir.DataType.UINT4: 4, ir.DataType.INT4: 4}
_MIN_BLOCK = 16
# Where a whole column shares a scale, that is repeated for blocks of this many rows.
_COLUMN_BLOCK = 128
# With fewer columns, most of each tile would be padding.
_MIN_COLUMNS = 32
_MAX_RANK = 8


@dataclass(frozen=True, kw_only=True)
class _Layer:
    """`left` times constant weights of `depth` by `columns`, plus a bias."""

    nodes: tuple[ir.Node, ...]
    """The matmul, and perhaps an Add of its bias."""
    left: ir.Value
    depth: int
    columns: int
    bias: Array | None = None


@dataclass(frozen=True, kw_only=True)
class IntegerLayer(_Layer):
    """One that multiplies bytes. Its lists have an entry for each column."""

    grid: Grid | None
    """That of `left`. Without one, `left` has floats, and is quantised as the model runs."""
    weights: ir.Value
    is_transposed: bool
    zeros: Array
    scales: Array | None
    """Without them, the result is the integer sum."""
    result_grid: Grid | None = None
    """If it has one, the result is in bytes again."""


@dataclass(frozen=True, kw_only=True)
class BlockLayer(_Layer):
    """One that multiplies floats, with weights that are stored in 4 or 8 bits."""

    bits: int
    block_depth: int
    sources: Hashable
    """What decides its `blocks`."""
    blocks: Callable[[], Blocks]


Layer = IntegerLayer | BlockLayer


def layer_of(node: ir.Node, facts: Facts) -> Layer | None:
    """The layer that starts at `node`, if our kernels take it."""
    if (read := _READERS.get(name_of(node))) is None:
        return None
    try:
        require(bool(node.domain) or facts.opset.is_plain(node))
        layer = read(node, facts)
    except UnsuitedError:
        return None
    left, result = facts.of(layer.left), facts.of(layer.nodes[-1].outputs[0])
    is_known = result.dtype is not None and left.rank == result.rank
    is_matrix = is_known and 2 <= left.least_rank <= _MAX_RANK
    fits = 0 < layer.depth <= MAX_DEPTH and layer.columns >= _MIN_COLUMNS
    return layer if is_matrix and fits and constant(layer.left) is None else None


def quantiser_after(value: ir.Value, facts: Facts) -> ir.Node | None:
    """The QuantizeLinear that alone reads `value`, if it makes bytes with one scale."""
    node = walk.sole_consumer(value)
    if node is None or name_of(node) != "QuantizeLinear" or node.inputs[0] is not value:
        return None
    try:
        require(facts.opset.is_plain(node) and is_unblocked(node))
        require(node.attributes.get_int("precision", 0) in (0, ir.DataType.FLOAT))
        require(facts.of(value).dtype == ir.DataType.FLOAT)
        grid_of(node.outputs[0], node.inputs[1], operand(node, 2), facts)
    except UnsuitedError:
        return None
    return node


def _integer_layer(
    node: ir.Node,
    left: ir.Value | None,
    grid: Grid | None,
    weights: ir.Value | None,
    weight_grid: Grid,
) -> IntegerLayer:
    matrix, turned = stored_as(weights, *BYTES), is_transposed(node, 1)
    require(matrix.ndim == 2)
    depth, columns = matrix.shape[:: -1 if turned else 1]
    zeros = np.zeros((), matrix.dtype)
    if weight_grid.zero is not None:
        zeros = stored_as(weight_grid.zero, ir.DataType.from_numpy(matrix.dtype))
    return IntegerLayer(
        nodes=(node,),
        left=given(left),
        weights=given(weights),
        depth=depth,
        columns=columns,
        grid=grid,
        is_transposed=turned,
        zeros=for_each_column(zeros, columns),
        scales=floats_of(weight_grid.scale, columns),
    )


def _unless_original_saturates(layer: IntegerLayer) -> IntegerLayer:
    """Without VNNI, x86 adds the products of each two rows in 16 bits in ONNX Runtime's kernels.

    The results that a compile verifies are theirs, so exact sums would be taken for wrong ones.
    """
    weights = stored_as(layer.weights, *BYTES)
    if host.saturates() and weights.dtype == np.int8:
        require(has_safe_pairs(weights))
    return layer


def _matmul_integer(node: ir.Node, facts: Facts) -> Layer:
    left, weights, zero, zeros = (operand(node, index) for index in range(4))
    layer = _integer_layer(node, left, grid_of(left, None, zero, facts), weights, Grid(None, zeros))
    return _unless_original_saturates(layer)


def _matmul_integer_to_float(node: ir.Node, facts: Facts) -> Layer:
    left, weights, scale, scales, zero, zeros, bias = (operand(node, index) for index in range(7))
    grid = grid_of(left, given(scale), zero, facts)
    layer = _integer_layer(node, left, grid, weights, Grid(given(scales), zeros))
    return _unless_original_saturates(replace(layer, bias=floats_of(bias, layer.columns)))


def _dynamic_quantize_matmul(node: ir.Node, facts: Facts) -> Layer:
    left, weights, scales, zeros, bias = (operand(node, index) for index in range(5))
    require(facts.of(left).dtype == ir.DataType.FLOAT)
    layer = _integer_layer(node, left, None, weights, Grid(given(scales), zeros))
    return _unless_original_saturates(replace(layer, bias=floats_of(bias, layer.columns)))


def _qlinear_matmul(node: ir.Node, facts: Facts) -> Layer:
    left, scale, zero, weights, scales, zeros, *result = node.inputs
    grid = grid_of(left, scale, zero, facts)
    layer = _integer_layer(node, left, grid, weights, Grid(scales, zeros))
    result_grid = grid_of(node.outputs[0], result[0], result[1], facts)
    return _unless_original_saturates(replace(layer, result_grid=result_grid))


def _between_dequantisers(node: ir.Node, facts: Facts) -> Layer:
    x, w = (dequantiser_of(value, facts) for value in node.inputs[:2])
    require(is_unblocked(x) and is_unblocked(w))
    grid = grid_of(x.inputs[0], x.inputs[1], operand(x, 2), facts)
    layer = _integer_layer(node, x.inputs[0], grid, w.inputs[0], Grid(w.inputs[1], operand(w, 2)))
    if any(facts.of(value).shape not in ((), (1,)) for value in w.inputs[1:] if value is not None):
        require(w.attributes.get_int("axis", 1) % 2 != layer.is_transposed)
    return layer


def _on_dequantised_weights(node: ir.Node, facts: Facts) -> Layer:
    w, turned = dequantiser_of(node.inputs[1], facts), is_transposed(node, 1)
    weights, scales, zeros = (constant(operand(w, index)) for index in range(3))
    if weights is None or scales is None or (zeros is None and operand(w, 2) is not None):
        raise UnsuitedError
    require(weights.dtype in _BITS and len(weights.shape) == 2)
    require(scales.dtype == ir.DataType.FLOAT and (zeros is None or zeros.size == scales.size))
    order = slice(None, None, -1 if turned else 1)
    depth, columns = weights.shape.numpy()[order]
    is_along_depth = w.attributes.get_int("axis", 1) % 2 == turned
    if block := w.attributes.get_int("block_size", 0):
        require(is_along_depth and _is_block(block))
        require(scales.shape.numpy()[order] == (-(-depth // block), columns))
    else:
        require(scales.size == 1 or (scales.shape == (columns,) and not is_along_depth))
    bits, block = _BITS[weights.dtype], block or _COLUMN_BLOCK

    def blocks() -> Blocks:
        arrays = [None if each is None else each.numpy() for each in (weights, scales, zeros)]
        matrix, factors, offsets = (a.T if turned and a is not None else a for a in arrays)
        assert matrix is not None
        assert factors is not None
        is_signed = weights.dtype in (ir.DataType.INT8, ir.DataType.INT4)
        return blocks_of_matrix(matrix, factors, offsets, bits, block, is_signed=is_signed)

    return BlockLayer(
        nodes=(node,),
        left=given(node.inputs[0]),
        depth=depth,
        columns=columns,
        bits=bits,
        block_depth=block,
        sources=(*w.inputs, turned, block),
        blocks=blocks,
    )


def _is_block(depth: int) -> bool:
    return depth >= _MIN_BLOCK and depth.bit_count() == 1


def _is_dequantised(value: ir.Value | None) -> bool:
    """Also through views, across which ONNX Runtime moves a quantiser."""
    while (node := walk.producer(value)) is not None and node.op_type in (*VIEWS, "Transpose"):
        value = node.inputs[0]
    return node is not None and node.op_type == "DequantizeLinear"


def _float_matmul(node: ir.Node, facts: Facts) -> Layer:
    read = _between_dequantisers if _is_dequantised(node.inputs[0]) else _on_dequantised_weights
    layer = read(node, facts)
    require(all(node.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta")))
    require(not is_transposed(node, 0))
    if (bias := operand(node, 2)) is not None:
        return replace(layer, bias=bias_of(bias, layer.columns, facts))
    add = walk.sole_consumer(node.outputs[0])
    if add is None or name_of(add) != "Add":
        return layer
    try:
        added = bias_of(add.inputs[add.inputs[0] is node.outputs[0]], layer.columns, facts)
    except UnsuitedError:
        return layer
    return replace(layer, nodes=(node, add), bias=added)


def _matmul_nbits(node: ir.Node, facts: Facts) -> Layer:
    left, weights, scales, zeros, order, bias = (operand(node, index) for index in range(6))
    depth, columns, block = (node.attributes.get_int(name, 0) for name in ("K", "N", "block_size"))
    bits = node.attributes.get_int("bits", 4)
    # The higher levels ask for narrower arithmetic, whose rounding is ONNX Runtime's own.
    require(node.attributes.get_int("accuracy_level", 0) <= 1 and order is None)
    require(not node.attributes.get_int("weight_prepacked", 0))
    require(bits in (4, 8) and _is_block(block) and facts.of(left).dtype == ir.DataType.FLOAT)
    count = -(-depth // block)
    stored, factors = stored_as(weights, ir.DataType.UINT8), stored_as(scales, ir.DataType.FLOAT)
    offsets = None if zeros is None else stored_as(zeros, ir.DataType.UINT8)
    require(stored.size == columns * count * block * bits // 8 and factors.size == columns * count)
    require(offsets is None or offsets.size == columns * -(-count * bits // 8))
    return BlockLayer(
        nodes=(node,),
        left=given(left),
        depth=depth,
        columns=columns,
        bias=floats_of(bias, columns),
        bits=bits,
        block_depth=block,
        sources=(weights, scales, zeros, columns, bits),
        blocks=lambda: blocks_of_nbits(stored, factors, offsets, bits, columns),
    )


_READERS: dict[str, Callable[[ir.Node, Facts], Layer]] = {
    "Gemm": _float_matmul,
    "MatMul": _float_matmul,
    "MatMulInteger": _matmul_integer,
    "QLinearMatMul": _qlinear_matmul,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "com.microsoft.MatMulIntegerToFloat": _matmul_integer_to_float,
    "com.microsoft.MatMulNBits": _matmul_nbits,
}
