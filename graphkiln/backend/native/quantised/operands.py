"""Read the operands of quantised layers. What does not suit our kernels is an `UnsuitedError`."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.backend.native.elements import name_of
from graphkiln.ir import walk
from graphkiln.ir.operators import constant, operand
from graphkiln.ir.tensors import Array

Q, DQ = "QuantizeLinear", "DequantizeLinear"
BYTES = ir.DataType.UINT8, ir.DataType.INT8
MAX_DEPTH = 2**15
"""Up to here, no sum of products of differences of bytes overflows 32 bits."""
# 255 times two weights fits into 16 bits if their sum is within this.
_SAFE_PAIR = 128


class Grid(NamedTuple):
    """The one scale and the one zero point of a tensor. Either may be left out."""

    scale: ir.Value | None
    zero: ir.Value | None


class UnsuitedError(Exception):
    """The node stays with ONNX Runtime."""


def require(condition: object) -> None:
    """Go on only if `condition` holds."""
    if not condition:
        raise UnsuitedError


def given(value: ir.Value | None) -> ir.Value:
    """An operand that must not be left out."""
    if value is None:
        raise UnsuitedError
    return value


def stored_as(value: ir.Value | None, *dtypes: ir.DataType) -> Array:
    """A constant of one of those types."""
    tensor = constant(value)
    if tensor is None or tensor.dtype not in dtypes:
        raise UnsuitedError
    return tensor.numpy()


def for_each_column(numbers: Array, columns: int) -> Array:
    """A list, from one or from a single number."""
    require(numbers.shape in ((), (1,), (columns,), (1, columns)))
    return np.broadcast_to(numbers.reshape(-1), columns)


def floats_of(value: ir.Value | None, columns: int) -> Array | None:
    """The same, from a constant of floats that may be left out."""
    return None if value is None else for_each_column(stored_as(value, ir.DataType.FLOAT), columns)


def grid_of(
    integers: ir.Value | None, scale: ir.Value | None, zero: ir.Value | None, facts: Facts
) -> Grid:
    """That of `integers`, which must be bytes."""
    dtype = facts.of(integers).dtype
    require(dtype in BYTES)
    for value, wanted in ((scale, ir.DataType.FLOAT), (zero, dtype)):
        fact = facts.of(value)
        require(value is None or (fact.dtype == wanted and fact.shape in ((), (1,))))
    return Grid(scale, zero)


def is_unblocked(node: ir.Node) -> bool:
    """Whether the scales of a quantiser or a dequantiser are not in blocks."""
    return not node.attributes.get_int("block_size", 0)


def dequantiser_of(value: ir.Value | None, facts: Facts) -> ir.Node:
    """The DequantizeLinear that makes the floats `value`."""
    node = walk.producer(value)
    if node is None or name_of(node) != "DequantizeLinear":
        raise UnsuitedError
    require(facts.opset.is_plain(node) and facts.of(value).dtype == ir.DataType.FLOAT)
    return node


def bias_of(value: ir.Value | None, columns: int, facts: Facts) -> Array | None:
    """Floats for each column, which may be stored as integers."""
    if walk.producer(value) is None:
        return floats_of(value, columns)
    node = dequantiser_of(value, facts)
    integers = stored_as(node.inputs[0], *BYTES, ir.DataType.INT32)
    scale, zero = stored_as(node.inputs[1], ir.DataType.FLOAT), operand(node, 2)
    zeros = np.zeros(1, np.int32) if zero is None else stored_as(zero, *BYTES, ir.DataType.INT32)
    require(is_unblocked(node))
    require(scale.size in (1, integers.size) and zeros.size in (1, integers.size))
    steps = integers.reshape(-1).astype(np.int32) - zeros.reshape(-1)
    bias = steps.astype(np.float32) * scale.reshape(-1)
    return for_each_column(bias.reshape(integers.shape), columns)


def has_safe_pairs(weights: Array) -> bool:
    """Whether the products of any bytes with each two rows of int8 `weights` fit into 16 bits."""
    pairs = np.add(weights[:-1:2], weights[1::2], dtype=np.int16)
    return bool(np.abs(pairs).max(initial=0) <= _SAFE_PAIR)
