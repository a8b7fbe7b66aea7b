"""Which quantised convolutions ONNX Runtime does faster than we do.

It has a kernel that reads windows in place and rounds its sums in registers, for int8 weights whose
zero point is 0. Our tiles multiply no faster unless they can keep their sums in 16 bits, and they
have more to prepare. So against that kernel we win only by those runs, or by what follows a layer.

On x86 that kernel takes uint8 activations alone. ONNX Runtime makes int8 ones unsigned where one
operator reads them, and computes a layer beside any others in floats. It cannot convert the bytes
of a kernel of ours, so the layers of signed activations all go to the same side.
"""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.sizes import likely_shape
from graphkiln.backend.native.elements import name_of
from graphkiln.backend.native.elementwise import OPERATORS
from graphkiln.backend.native.quantised.operands import BYTES, DQ, Q
from graphkiln.backend.native.quantised.windows import WindowLayer
from graphkiln.ir import walk
from graphkiln.ir.operators import constant
from graphkiln.runtime import host

# From this depth and this many columns on, runs gain more than their planning costs.
_RUNS_GAIN = 512
# A pass of ONNX Runtime over the result takes as long as we lose on this much depth.
_DEPTH_OF_A_PASS = 64
# A table takes as long as one such pass.
_LEAST_PASSES = 2
# ONNX Runtime must make larger weights unsigned where its sums would saturate.
_SAFE_WEIGHT = 64
# On a layer that misses that kernel we gain as much as we lose on this many that get it.
_GAIN_TO_LOSS = 6


def outrun(layers: Iterable[WindowLayer], facts: Facts) -> set[ir.Node]:
    """The nodes of those layers of one graph that are faster in ONNX Runtime."""
    convolutions = [layer for layer in layers if layer.stored is not None]
    theirs = {layer.node for layer in convolutions if _is_outrun(layer, facts)}
    signed = [each for each in convolutions if facts.of(each.left).dtype == ir.DataType.INT8]
    if not host.is_x86():
        return theirs
    gain = 0
    for layer in signed:
        sides = layer.left, _bytes_of(layer.node)
        is_lost = layer.node in theirs and all(map(_can_be_unsigned, sides))
        gain += _products(layer, facts) * (-1 if is_lost else _GAIN_TO_LOSS)
    nodes = {layer.node for layer in signed}
    return theirs - nodes if gain >= 0 else theirs | nodes


def _products(layer: WindowLayer, facts: Facts) -> int:
    assert layer.stored is not None
    return layer.stored.size * math.prod(likely_shape(facts.of(layer.node.outputs[0]))[2:])


def _can_be_unsigned(integers: ir.Value | None) -> bool:
    source = walk.producer(integers)
    if source is None or source.op_type != Q or "output_dtype" in source.attributes:
        return False
    reader = walk.sole_consumer(source.outputs[0])
    return (
        reader is not None and reader.op_type == DQ and walk.consumer_count(reader.outputs[0]) <= 1
    )


def _is_outrun(layer: WindowLayer, facts: Facts) -> bool:
    """Whether the layer, with the operators on its bytes, is faster with that kernel."""
    result, weights = _bytes_of(layer.node), layer.stored
    if result is None or weights is None or not _has_fast_kernel(layer):
        return False
    depth, passes = math.prod(weights.shape[1:]), _passes_after(result, facts)
    if passes >= _LEAST_PASSES and depth <= passes * _DEPTH_OF_A_PASS:
        return False
    return not host.saturates() or min(depth, len(weights) // layer.window.groups) < _RUNS_GAIN


def _bytes_of(node: ir.Node) -> ir.Value | None:
    """What the integer kernel would give. Without a quantiser, ONNX Runtime computes in floats."""
    if node.op_type != "Conv":
        return node.outputs[0] if node.op_type == "QLinearConv" else None
    reader = walk.sole_consumer(node.outputs[0])
    while reader is not None and reader.op_type in ("Clip", "Relu"):
        reader = walk.sole_consumer(reader.outputs[0])
    return reader.outputs[0] if reader is not None and reader.op_type == Q else None


def _has_fast_kernel(layer: WindowLayer) -> bool:
    weights = layer.stored
    if weights is None or weights.dtype != np.int8 or layer.zeros is None or layer.zeros.any():
        return False
    is_large = max(-int(weights.min()), int(weights.max())) > _SAFE_WEIGHT
    return not (is_large and layer.node.op_type == "Conv" and host.saturates())


def _passes_after(integers: ir.Value, facts: Facts) -> int:
    """How many tensors of bytes are made of `integers` and constants alone, element by element."""
    derived = [integers]
    for value in derived:
        for node in walk.consumers(value):
            operands = (each for each in node.inputs if each is not None)
            is_derived = all(each in derived or _is_fixed(each) for each in operands)
            if is_derived and name_of(node) in OPERATORS and node.outputs[0] not in derived:
                derived.append(node.outputs[0])
    return sum(facts.of(value).dtype in BYTES for value in derived[1:])


def _is_fixed(value: ir.Value) -> bool:
    node = value.producer()
    return (
        constant(node.inputs[0] if node is not None and node.op_type == DQ else value) is not None
    )
