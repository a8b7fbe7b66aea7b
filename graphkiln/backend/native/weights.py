"""How a matmul's weights and a table of embeddings are stored.

A language model often multiplies its last layer with the table that it looks its tokens up in, and
an export then has that table twice, once transposed. Here the lookup reads the matmul's weights.
"""

import functools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphkiln.backend.native import vectors
from graphkiln.backend.native.builder import PANEL
from graphkiln.backend.native.index import Index, Indices, Type, Variable
from graphkiln.backend.native.narrow import (
    BLOCK_COLUMNS,
    LEAST_ELEMENTS,
    Storage,
    narrowed,
    narrowed_panels,
    narrowest,
)
from graphkiln.backend.native.tensors import Tensors
from graphkiln.backend.native.vectors import Vector
from graphkiln.ir import walk
from graphkiln.ir.operators import constant
from graphkiln.ir.tensors import Array

MATMULS = frozenset({"Gemm", "MatMul"})

_STORAGE, _TABLE = "graphkiln.storage", "graphkiln.stored_table"
_COMPARED_ROWS = 256


def pack(weights: Array) -> Array:
    """[depth, columns] as panels, which every instruction set reads. Spare columns are zero."""
    depth, columns = weights.shape
    packed = np.zeros((-(-columns // PANEL), depth, PANEL), np.float32)
    for panel, start in zip(packed, range(0, columns, PANEL), strict=True):
        panel[:, : columns - start] = weights[:, start : start + PANEL]
    return packed


def is_transposed(node: ir.Node, side: int) -> bool:
    """Whether a Gemm is given the transpose of its left (0) or right (1) operand."""
    return bool(node.attributes.get_int(("transA", "transB")[side], 0))


@dataclass(frozen=True)
class Weights:
    """A constant matrix of floats, as kernels are given it. Equal ones are stored once."""

    value: ir.Value
    is_turned: bool = False
    in_panels: bool = True

    @classmethod
    def of(cls, matmul: ir.Node) -> "Weights":
        """The right operand of a matmul."""
        assert matmul.inputs[1] is not None
        return cls(matmul.inputs[1], is_transposed(matmul, 1))

    @property
    def matrix(self) -> Array:
        """For a matmul, [depth, columns]."""
        assert self.value.const_value is not None
        array = self.value.const_value.numpy()
        return array.T if self.is_turned else array

    @property
    def storage(self) -> Storage:
        """The type of the stored elements."""
        if (key := f"{_STORAGE}.{self.is_turned}.{self.in_panels}") not in self.value.meta:
            columns = self.matrix.shape[1] if self.in_panels else BLOCK_COLUMNS
            self.value.meta[key] = narrowest(self.matrix, columns)
        return Storage(self.value.meta[key])

    def panels(self) -> Array:
        """In float32."""
        return pack(self.matrix)

    def stored(self, tensors: Tensors) -> Variable:
        """As an input of a kernel."""
        if self.in_panels:
            return tensors.packed(self, lambda: narrowed_panels(self.panels(), self.storage))
        return tensors.packed(self, lambda: narrowed(self.matrix, self.storage))


def find_tables(root: ir.Graph) -> None:
    """Mark the tables that take less room if a kernel looks their rows up."""
    nodes = [node for node in walk.nodes(root) if not node.domain]
    layers = [Weights.of(n) for n in nodes if n.op_type in MATMULS and _is_large(n.inputs[1])]
    for node in nodes:
        table = node.inputs[0] if node.op_type == "Gather" else None
        if table is not None and not node.attributes.get_int("axis") and _is_large(table):
            own = Weights(table, in_panels=False)
            tied = next(filter(functools.partial(_is_transpose, own.matrix), layers), None)
            if tied is not None or own.storage != Storage.FLOAT32:
                table.meta[_TABLE] = tied or own


def _is_large(value: ir.Value | None) -> bool:
    tensor = constant(value)
    is_floats = tensor is not None and tensor.dtype == ir.DataType.FLOAT
    return (
        tensor is not None
        and is_floats
        and len(tensor.shape) == 2
        and tensor.size >= LEAST_ELEMENTS
    )


def _is_transpose(table: Array, layer: Weights) -> bool:
    assert layer.value.const_value is not None
    if layer.value.const_value.size != table.size:
        return False
    ours, theirs = table.view(np.uint32), layer.matrix.T.view(np.uint32)
    blocks = (slice(row, row + _COMPARED_ROWS) for row in range(0, len(ours), _COMPARED_ROWS))
    return ours.shape == theirs.shape and all(np.array_equal(ours[b], theirs[b]) for b in blocks)


def is_table(value: ir.Value | None) -> bool:
    """Whether `find_tables` has marked it."""
    return value is not None and _TABLE in value.meta


def look_up(tensors: Tensors, table: ir.Value, index: Indices) -> Vector:
    """An element of a marked table."""
    builder, weights = tensors.builder, table.meta[_TABLE]
    (row, column), width = index, tensors.shape(table)[1]
    offset = row * width + column
    if weights.in_panels:
        together = PANEL if weights.storage == Storage.FLOAT32 else BLOCK_COLUMNS
        offset = (builder.divide(row, Index.of(together)) * (width - 1) + column) * together + row
    stored, stride = weights.stored(tensors), builder.stride(offset)
    if weights.storage == Storage.FLOAT32:
        return vectors.load(builder, stored, offset, Type.F32)
    operation, places = (
        ("gather", [builder.in_lanes(offset)])
        if stride is None
        else ("load_narrow", [offset, stride])
    )
    operands = stored, Index.of(int(weights.storage)), *places, builder.active
    return Vector(builder, builder.let(operation, Type.F32, *operands, can_fail=True))
