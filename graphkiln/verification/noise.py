"""Perturb weights and inputs by a rounding error, to see how far a correct run can move."""

from collections import Counter
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphkiln.ir import protos, walk
from graphkiln.ir.load import Loaded
from graphkiln.ir.operators import constant
from graphkiln.ir.read import read_proto
from graphkiln.ir.tensors import Array

# Constants that other operators read are parameters (scales of a Resize, bounds), not weights.
_WEIGHTED = frozenset(
    {"Add", "BatchNormalization", "Conv", "ConvTranspose", "Div", "Einsum", "Gather", "Gemm"}
    | {"GRU", "InstanceNormalization", "LayerNormalization", "LSTM", "MatMul", "Mul", "PRelu"}
    | {"RMSNormalization", "RNN", "Sub", "Transpose", "Reshape", "Slice"}
)
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
# A perturbation changes the rounding of all that follows, so the largest weights can be left out.
_MAX_BYTES = 32 << 20


def weights_of(loaded: Loaded) -> dict[str, ir.TensorProtocol]:
    """The weights to perturb, by their names in the model file."""
    uses = Counter[str]()
    for body in protos.bodies(read_proto(loaded.path)):
        if isinstance(body, onnx.GraphProto):
            uses.update(tensor.name for tensor in body.initializer)
            uses.update(node.output[0] for node in body.node if node.op_type == "Constant")
    found = [
        (value.name, tensor)
        for graph in walk.graphs(loaded.model.graph)
        for value in graph.initializers.values()
        if (tensor := constant(value)) is not None and value.name and uses[value.name] == 1
        if tensor.dtype in _FLOATS and tensor.size > 1
        if all(consumer.op_type in _WEIGHTED for consumer in value.consumers())
    ]
    weights, total = {}, 0
    for name, tensor in sorted(found, key=lambda entry: entry[1].nbytes):
        total += tensor.nbytes
        if total <= _MAX_BYTES:
            weights[name] = tensor
    return weights


def perturb(value: Any, rng: np.random.Generator, units: int) -> Any:
    """Move each float by `units` in the last place, up or down.

    Whole numbers stay: they are exact, and often counts, masks or thresholds.
    """
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or value.dtype.itemsize < 2:
        return value
    bits = np.array(value).view(f"i{value.dtype.itemsize}")
    steps = rng.integers(0, 2, value.shape, np.int8) * np.int8(2 * units) - np.int8(units)
    moved: Array = np.asarray(bits + steps).view(value.dtype)
    with np.errstate(invalid="ignore"):
        is_free = np.isfinite(moved) & np.isfinite(value) & (value != np.rint(value))
    return np.where(is_free, moved, value)
