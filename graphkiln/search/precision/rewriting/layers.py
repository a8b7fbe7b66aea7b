"""The layers whose precision can be lowered, and the values that samples give their tensors."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.ir import walk
from graphkiln.ir.load import Loaded
from graphkiln.ir.operators import constant
from graphkiln.ir.save import save
from graphkiln.ir.tensors import Array
from graphkiln.ort.session import Feed, open_plain
from graphkiln.rewrite import Builder, prepare
from graphkiln.search.precision.mixer import Layer

MATMULS, CONVOLUTIONS = "matmuls", "convolutions"
_MIN_WEIGHTS = 256


class Range(NamedTuple):
    """The least and the greatest value of a tensor, at each position of its last axis."""

    low: Array
    high: Array


@dataclass(frozen=True)
class Calibration:
    """What a scheme may know beyond the node that it replaces."""

    ranges: Mapping[str, Range]
    weight_sizes: Mapping[str, Array]
    """For the input of matmuls: the root mean square of the weights that each channel meets."""
    largest_weight: int
    """The greatest magnitude that an 8-bit weight may have."""
    unknown: frozenset[Layer] = frozenset()
    """The layers whose input has no range."""


Scheme = Callable[[ir.Node, ir.Value, Calibration, Builder], ir.Value]
"""Makes what a layer's node would make of another input, which has the same range."""


def matrix(node: ir.Node) -> Array:
    """The weights of a MatMul or a Gemm, scaled, as [inputs, outputs]."""
    tensor = constant(node.inputs[1])
    assert tensor is not None
    weights: Array = tensor.numpy()
    if (alpha := node.attributes.get_float("alpha", 1.0)) != 1:
        weights = weights * np.float32(alpha)
    return weights.T if node.attributes.get_int("transB") else weights


def _kind(node: ir.Node, facts: Facts) -> str | None:
    if node.op_type not in ("Conv", "Gemm", "MatMul") or not facts.opset.is_plain(node):
        return None
    x, w, *rest = node.inputs
    weights = constant(w)
    if weights is None or weights.dtype != ir.DataType.FLOAT or weights.size < _MIN_WEIGHTS:
        return None
    if constant(x) is not None or not np.isfinite(weights.numpy()).all():
        return None
    if node.op_type == "Conv":
        return CONVOLUTIONS if all(v is None or constant(v) is not None for v in rest) else None
    if node.op_type == "Gemm":
        biases = [facts.of(value).shape for value in rest if value is not None]
        is_shared = all(shape is not None and shape[:-1] in ((), (1,)) for shape in biases)
        return MATMULS if is_shared and not facts.opset.attribute(node, "transA") else None
    return MATMULS if len(weights.shape) == 2 and facts.of(x).rank != 1 else None


def find_layers(model: ir.Model) -> list[Layer]:
    """Those of the main graph: each Conv, and all the matmuls of one tensor with constants."""
    facts = Facts.inferred(model)
    groups: dict[tuple[str, ir.Value | None], list[ir.Node]] = {}
    for node in model.graph:
        if kind := _kind(node, facts):
            key = node.inputs[0] if kind == MATMULS else node.outputs[0]
            groups.setdefault((kind, key), []).append(node)
    return [
        Layer(
            kind,
            tuple(_name(node.outputs[0]) for node in nodes),
            tuple(facts.of(node.inputs[1]).shape for node in nodes),
        )
        for (kind, _), nodes in groups.items()
    ]


def _name(value: ir.Value | None) -> str:
    assert value is not None
    return value.name or ""


def after_relu(value: ir.Value) -> ir.Value:
    """What a Relu makes of `value` if nothing else reads it; otherwise `value` itself."""
    consumer = walk.sole_consumer(value)
    is_relu = consumer is not None and consumer.op_type == "Relu" and not consumer.domain
    return consumer.outputs[0] if consumer is not None and is_relu else value


def calibrate(
    loaded: Loaded, layers: Sequence[Layer], feeds: Sequence[Feed], work: Path, largest_weight: int
) -> Calibration:
    """Run the model on `feeds`, using `loaded` up. Tensors that are not finite get no range."""
    made = {_name(value): node for node in loaded.model.graph for value in node.outputs}
    inputs = {layer: _name(made[layer.name].inputs[0]) for layer in layers}
    sizes, names = {}, list(inputs.values())
    for layer in layers:
        if layer.kind == MATMULS:
            matrices = [matrix(made[name]) for name in layer.outputs]
            squares = sum(np.square(each, dtype=np.float64).sum(1) for each in matrices)
            sizes[inputs[layer]] = np.sqrt(squares / sum(each.shape[1] for each in matrices))
        else:
            result = made[layer.name].outputs[0]
            sums = [each.outputs[0] for each in result.consumers() if each.op_type == "Add"]
            names += (_name(after_relu(v)) for v in (result, *sums) if _name(v) in made)
    ranges = _ranges(loaded, list(dict.fromkeys(names)), sizes, feeds, work)
    unknown = frozenset(layer for layer in layers if inputs[layer] not in ranges)
    return Calibration(ranges, sizes, largest_weight, unknown)


def _ranges(
    loaded: Loaded, names: list[str], by_channel: Collection[str], feeds: Sequence[Feed], work: Path
) -> dict[str, Range]:
    prepare.expose(loaded.model, names)
    save(loaded.model, work / "calibration.onnx", external=True)
    session = open_plain(work / "calibration.onnx")
    found: dict[str, Range] = {}
    for feed in feeds:
        for name, array in zip(names, session.run(names, feed), strict=True):
            width = array.shape[-1] if name in by_channel else 1
            rows = array.reshape(math.prod(array.shape) // width, width)
            low, high = found.get(name, (0, 0))
            low = np.minimum(rows.min(0, initial=0), low)
            high = np.maximum(rows.max(0, initial=0), high)
            found[name] = Range(low, high)
    return {name: each for name, each in found.items() if np.isfinite(each).all()}
