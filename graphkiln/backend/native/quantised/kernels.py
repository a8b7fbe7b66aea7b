"""Write the kernels of quantised layers. Each float operation rounds as the original's does."""

import functools
from collections.abc import Callable, Hashable

import numpy as np
import onnx_ir as ir

from graphkiln.backend.native import vectors
from graphkiln.backend.native.builder import DeclinedError, Position
from graphkiln.backend.native.elements import Elements, misfit
from graphkiln.backend.native.elementwise import rounded_to_bytes
from graphkiln.backend.native.index import (
    ONE,
    ZERO,
    Index,
    Indices,
    Type,
    Variable,
    flatten,
    product,
)
from graphkiln.backend.native.loops import Argument, Function
from graphkiln.backend.native.matmuls import Matmul, Writer
from graphkiln.backend.native.prefetching import prefetcher
from graphkiln.backend.native.quantised import packing
from graphkiln.backend.native.quantised.layers import BlockLayer, IntegerLayer, Layer
from graphkiln.backend.native.quantised.operands import Grid
from graphkiln.backend.native.tensors import Tensors
from graphkiln.backend.native.vectors import Vector
from graphkiln.ir.operators import constant, operand
from graphkiln.ir.tensors import Array

Rescale = Callable[[Vector, Index], Vector]
"""From what a tile has for a column, to the matmul's result."""


def write_quantise(node: ir.Node, elements: Elements) -> None:
    """Write the kernel of a DynamicQuantizeLinear. Its bytes are in the layout of its floats."""
    tensors, x = elements.tensors, node.inputs[0]
    assert x is not None
    shape, floats = tensors.shape(x), tensors.stored(x)
    for value, sizes in zip(node.outputs, (shape, (), ()), strict=True):
        tensors.set_shape(value, sizes, misfit(node))
    y, scale, zero = map(tensors.output, node.outputs)
    tensors.builder.run("Quantise", x=floats, count=product(shape), y=y, scale=scale, zero=zero)


class _LayerWriter(Writer):
    """The shapes and the block functions of one layer. All leading axes are its rows."""

    def __init__(self, elements: Elements, layer: Layer, matmul: Matmul, rescale: Rescale) -> None:
        self._layer, self._rescale = layer, rescale
        tensors, error = elements.tensors, misfit(layer.nodes[0])
        *leading, depth = tensors.shape(layer.left)
        self._leading = tuple(leading)
        tensors.builder.check_equal(depth, Index.of(layer.depth), error)
        tensors.set_shape(matmul.node.outputs[0], (*leading, Index.of(layer.columns)), error)
        for node in matmul.epilogue:
            _add_node(elements, node)
        super().__init__(elements, matmul, 1)
        if self.shape[-1] != Index.of(layer.columns):
            raise DeclinedError("its epilogue changes the number of columns")
        self.rows, self.left_rows = product(self.shape[:-1]), product(leading)

    def _operand_shape(self, side: int) -> Indices:
        sizes = Index.of(self._layer.depth), Index.of(self._layer.columns)
        return sizes if side else (*self._leading, sizes[0])

    def locate(self, at: Position) -> Indices:
        return *self.builder.unflatten(at.row, self.shape[:-1]), at.column

    def left_row(self, row: Index) -> Index:
        """The row of the left operand that the epilogue's `row` comes from."""
        return flatten(self.source(self.locate(Position(ZERO, row, ZERO)))[:-1], self._leading)

    def finished(self, at: Position, index: Indices) -> Vector:
        def from_tile(_: Indices) -> Vector:
            tile = vectors.load(self.builder, *self.builder.in_tile(at), Type.F32)
            x, bias = self._rescale(tile, at.column), self._layer.bias
            return x if bias is None else x + of_column(self.tensors, bias, at.column)

        self.elements.given[self.node.outputs[0]] = from_tile
        return self.elements.at(self.matmul.result, index)

    def common_arguments(self) -> dict[str, Argument | None]:
        """Those that both kinds of layer give the library."""
        epilogue = self.epilogue(self.rows, self.locate)
        return {
            "rows": self.rows,
            "depth": self.depth,
            "columns": self.shape[-1],
            "epilogue": epilogue,
            "prefetch_epilogue": prefetcher(epilogue),
        }


def _add_node(elements: Elements, node: ir.Node) -> None:
    tensors, result = elements.tensors, node.outputs[0]
    if node.op_type == "QuantizeLinear":
        x, grid = node.inputs[0], Grid(node.inputs[1], operand(node, 2))
        tensors.set_shape(result, tensors.shape(x), misfit(node))
        elements.given[result] = lambda index: _rounded(
            tensors, elements.at(x, index) / _single(tensors, grid.scale), grid, result
        )
        return
    elements.add(node)
    if node.op_type == "Mul" and product(tensors.shape(result)) == ONE:  # Of two scales.
        for value in node.inputs:
            if value is not None and constant(value) is not None:
                elements.given[value] = _never_literal(tensors, value)


def _never_literal(tensors: Tensors, scale: ir.Value) -> Callable[[Indices], Vector]:
    return lambda _: _single(tensors, scale)


def _single(tensors: Tensors, value: ir.Value | None) -> Vector:
    """A scale or a zero point. It is never a literal, so that layers can share a kernel."""
    assert value is not None
    return vectors.load(tensors.builder, tensors.input(value), ZERO, tensors.type(value))


def of_column(tensors: Tensors, numbers: Array, column: Index) -> Vector:
    """The element for `column` of a list of floats or of 32-bit integers."""
    type = Type.I32 if numbers.dtype == np.int32 else Type.F32
    stored = tensors.packed((of_column, type, numbers.tobytes()), numbers.copy)
    return vectors.load(tensors.builder, stored, column, type)


def _rounded(tensors: Tensors, steps: Vector, grid: Grid, result: ir.Value) -> Vector:
    if grid.zero is None:
        return rounded_to_bytes(steps, Vector.literal(tensors.builder, 0, tensors.type(result)))
    return rounded_to_bytes(steps, _single(tensors, grid.zero))


def write_integer_linear(layer: IntegerLayer, matmul: Matmul, elements: Elements) -> None:
    """Write the kernel of a layer that multiplies bytes."""
    tensors, builder, grid = elements.tensors, elements.builder, layer.grid
    found_scale = builder.declare("room_for_scale", "float *") if grid is None else None

    def rescale(tile: Vector, column: Index) -> Vector:
        sums = tile.apply("as_integers", type=Type.I32)
        if layer.scales is None:
            return sums
        if found_scale is None:
            scale = _single(tensors, grid and grid.scale)
        else:
            scale = vectors.load(builder, found_scale, ZERO, Type.F32)
        scale *= of_column(tensors, layer.scales, column)
        if (result_grid := layer.result_grid) is None:
            return sums.to(Type.F32) * scale
        steps = sums.to(Type.F32) * (scale / _single(tensors, result_grid.scale))
        return _rounded(tensors, steps, result_grid, matmul.node.outputs[0])

    writer, stored = _LayerWriter(elements, layer, matmul, rescale), constant(layer.weights)
    assert stored is not None
    weights = stored.numpy().T if layer.is_transposed else stored.numpy()
    key = layer.weights, layer.is_transposed, layer.zeros.tobytes()
    builder.run(
        "Qgemm",
        **writer.common_arguments(),
        left_rows=writer.left_rows,
        source=None if writer.left_rows == writer.rows else _source(writer),
        left=tensors.input(layer.left),
        is_signed=tensors.type(layer.left) == Type.I8,
        zero=None if grid is None or grid.zero is None else tensors.input(grid.zero),
        found_scale=found_scale,
        **packed(tensors, key, packing.pack_integers(weights, layer.zeros)),
    )


def _source(writer: _LayerWriter) -> Function:
    builder = writer.builder
    with builder.function("source") as function, builder.rows(writer.rows) as row:
        builder.do("set_source", builder.of_block("tile", "float *"), writer.left_row(row))
    return function


def packed(
    tensors: Tensors, key: Hashable, members: packing.PackedIntegers | packing.Blocks
) -> dict[str, Variable]:
    """Packed weights as the library's arguments."""
    return {
        name: tensors.packed((name, key), functools.partial(np.asarray, array))
        for name, array in members._asdict().items()
        if array is not None
    }


def write_block_linear(layer: BlockLayer, matmul: Matmul, elements: Elements) -> None:
    """Write the kernel of a layer that multiplies floats with quantised weights."""
    tensors, builder = elements.tensors, elements.builder
    writer = _LayerWriter(elements, layer, matmul, lambda tile, _: tile)
    left = tensors.input(layer.left)
    with builder.function("prologue") as prologue, builder.block(writer.rows, writer.depth) as at:
        offset = writer.left_row(at.row) * writer.depth + at.column
        vectors.store(*builder.in_tile(at), vectors.load(builder, left, offset, Type.F32))
    builder.run(
        "Nbits",
        **writer.common_arguments(),
        is_in_place=builder.index("is_equal", writer.left_rows, writer.rows),
        left=left,
        prologue=prologue,
        bits=Index.of(layer.bits),
        block_depth=Index.of(layer.block_depth),
        **packed(tensors, layer.sources, layer.blocks()),
    )
