"""Perturb weights and inputs by a rounding error, to see how far a correct run can move."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from graphkiln.ir import protos, walk
from graphkiln.ir.load import Loaded
from graphkiln.ir.operators import constant
from graphkiln.ir.read import read_proto
from graphkiln.ir.tensors import Array
from graphkiln.verification.quantised import scales_of

# Constants that other operators read are parameters (scales of a Resize, bounds), not weights.
_WEIGHTED = frozenset(
    {"Add", "BatchNormalization", "Conv", "ConvTranspose", "Div", "Einsum", "Gather", "Gemm"}
    | {"GRU", "InstanceNormalization", "LayerNormalization", "LSTM", "MatMul", "Mul", "PRelu"}
    | {"RMSNormalization", "RNN", "Sub", "Transpose", "Reshape", "Slice"}
)
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
# A perturbation changes the rounding of all that follows, so the largest weights can be left out.
_MAX_BYTES = 32 << 20


class Round(NamedTuple):
    """One measurement of the noise."""

    units: int
    """How far weights and inputs move, in the last place."""
    scales: float = 0
    """How far the scales of quantisers move, so that a few values round to the next step."""
    last_scales: float = 0
    """The same for the last quantisers, where few values are left to do so."""
    is_one_way: bool = False
    """Whether all inputs move away from zero. A long sum averages other moves out."""


ROUNDS = (
    Round(1),
    Round(1, 1e-5, 1e-4, is_one_way=True),
    Round(2, 5e-5, 1e-3),
    Round(4, 2e-4, 4e-3),
    Round(4, 2e-4, 4e-3, is_one_way=True),
)
"""The first is always made. The others come before a mismatch is believed: a quantised model moves
in rare jumps that one try can miss."""


class Weights(NamedTuple):
    """The constants to perturb, by their names in the model file."""

    plain: dict[str, ir.TensorProtocol]
    scales: dict[str, tuple[ir.TensorProtocol, bool]]
    """With whether each is a last one."""

    def perturbed(self, rng: np.random.Generator, how: Round) -> dict[str, Array]:
        """Their values in one round."""
        arrays = {name: perturb(w.numpy(), rng, how.units) for name, w in self.plain.items()}
        for name, (scale, is_last) in self.scales.items() if how.scales else ():
            factor = 1 + rng.choice([-1, 1]) * (how.last_scales if is_last else how.scales)
            arrays[name] = np.asarray(scale.numpy() * factor, scale.dtype.numpy())
        return arrays


def weights_of(loaded: Loaded) -> Weights:
    """Those of a model."""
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
    scales = {
        value.name: (value.const_value, is_last)
        for value, is_last in scales_of(loaded.model.graph).items()
        if value.name and uses[value.name] == 1 and value.const_value is not None
        if value.const_value.dtype in _FLOATS
    }
    return Weights(weights, scales)


def perturb(value: Any, rng: np.random.Generator, units: int, *, is_one_way: bool = False) -> Any:
    """Move each float by `units` in the last place, up or down.

    Whole numbers stay: they are exact, and often counts, masks or thresholds.
    """
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or value.dtype.itemsize < 2:
        return value
    bits = np.array(value).view(f"i{value.dtype.itemsize}")
    steps = rng.integers(0, 2, value.shape, np.int8) * np.int8(2 * units) - np.int8(units)
    moved: Array = np.asarray(bits + (np.abs(steps) if is_one_way else steps)).view(value.dtype)
    with np.errstate(invalid="ignore"):
        is_free = np.isfinite(moved) & np.isfinite(value) & (value != np.rint(value))
    return np.where(is_free, moved, value)
