"""Kernels for LSTM and GRU. The library runs the whole layer; here its weights are packed."""

import functools
import math

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.exactness import Change
from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.sizes import likely_shape
from graphkiln.backend.native.builder import PANEL, DeclinedError
from graphkiln.backend.native.elements import Elements, misfit, name_of
from graphkiln.backend.native.index import Index, Variable
from graphkiln.backend.native.plans import Plan, Site
from graphkiln.backend.native.weights import pack
from graphkiln.ir import walk
from graphkiln.ir.operators import constant, operand
from graphkiln.ir.tensors import Array

_GATES = {"GRU": 3, "LSTM": 4}
_ACTIVATIONS = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
_X, _W, _R, _BIAS, _LENGTHS, _HIDDEN, _CELL, _PEEPHOLES = range(8)
_RANKS = {_X: 3, _LENGTHS: 1, _HIDDEN: 3, _CELL: 3}
_UNIT_VECTORS = 7
"""As in `c/recurrent.h`."""


def claim(site: Site) -> list[Plan]:
    """A plan for each LSTM and GRU. One that must stay with ONNX Runtime says why when written."""
    plans = []
    for node in (each for each in site.graph if name_of(each) in _GATES):
        reason = _obstacle(node, site)
        write = functools.partial(_write, node, reason)
        cost = 0 if reason else _multiplications(node, site.facts)
        plans.append(Plan(node.op_type, [node], write=write, multiplications=cost))
    return plans


def _obstacle(node: ir.Node, site: Site) -> str | None:
    attributes, facts = node.attributes, site.facts
    directions = _DIRECTIONS.get(_direction(node), 0)
    usual = _ACTIVATIONS[node.op_type] * directions
    activations = [each.lower() for each in attributes.get_strings("activations", usual)]
    if (dtype := facts.of(node.inputs[_X]).dtype) != ir.DataType.FLOAT:
        return f"graphkiln has no kernel for {dtype.name.lower() if dtype else 'its element type'}"
    if not facts.opset.is_plain(node) or attributes.get_int("layout", 0) != 0:
        return "its batch comes before its steps, or its attributes are not the standard's"
    if activations != usual or attributes.get_int("input_forget", 0) != 0:
        return "its gates are not the usual ones"
    ranks = ((facts.of(v).rank, r) for place, r in _RANKS.items() if (v := operand(node, place)))
    if any(rank != wanted for rank, wanted in ranks):
        return "the rank or the type of one of its tensors is not known"
    if any(site.exactness.shows(Change.ROUNDING, value) for value in node.outputs if value.name):
        return "its result is rounded or compared, so its last digit counts"
    return _fault_of_weights(node, directions)


def _fault_of_weights(node: ir.Node, directions: int) -> str | None:
    given = {place: operand(node, place) for place in (_W, _R, _BIAS, _PEEPHOLES)}
    tensors = {place: constant(value) for place, value in given.items() if value is not None}
    shapes = {place: each.shape.numpy() for place, each in tensors.items() if each is not None}
    if len(shapes) < len(tensors):
        return "its weights are not constant"
    units, (*_, inputs) = node.attributes.get_int("hidden_size", 0), shapes.get(_W) or [0]
    rows = _GATES[node.op_type] * units
    wanted = {_W: (rows, inputs), _R: (rows, units), _BIAS: (2 * rows,), _PEEPHOLES: (3 * units,)}
    fits = all(shape == (directions, *wanted[place]) for place, shape in shapes.items())
    if not fits or _R not in shapes or 0 in (units, inputs):
        return "its weights are empty, or do not fit its attributes"
    return None


def _direction(node: ir.Node) -> str:
    return node.attributes.get_string("direction", "forward")


def _wanted(node: ir.Node) -> dict[str, ir.Value]:
    """The outputs that are used, by their members in `Recurrent`."""
    named = zip(("y", "last_hidden", "last_cell"), node.outputs, strict=False)
    return {name: value for name, value in named if value.name and walk.is_read(value)}


def _multiplications(node: ir.Node, facts: Facts) -> int:
    """For each element of the kernel's first output."""
    depth = sum(_weights(node, place).shape[-1] for place in (_W, _R))
    steps = 1 if "y" in _wanted(node) else likely_shape(facts.of(node.inputs[_X]))[0]
    return _GATES[node.op_type] * depth * steps


def _weights(node: ir.Node, place: int) -> Array:
    tensor = constant(node.inputs[place])
    assert tensor is not None
    return tensor.numpy()


def _in_blocks(array: Array) -> Array:
    """[direction, gate, unit, ...] as [direction, block, gate, PANEL, ...]. Spare units are 0."""
    directions, gates, units, *rest = array.shape
    padded = np.zeros((directions, gates, units + -units % PANEL, *rest), np.float32)
    padded[:, :, :units] = array
    return padded.reshape(directions, gates, -1, PANEL, *rest).swapaxes(1, 2)


def _packed_weights(weights: Array, gates: int) -> Array:
    directions, _, depth = weights.shape
    return pack(_in_blocks(weights.reshape(directions, gates, -1, depth)).reshape(-1, depth).T)


def _packed_vectors(node: ir.Node, *, is_linear: bool) -> Array:
    (directions, _, units), gates = _weights(node, _R).shape, _GATES[node.op_type]
    vectors = np.zeros((directions, _UNIT_VECTORS, units), np.float32)
    if operand(node, _BIAS) is not None:
        of_input, of_state = _weights(node, _BIAS).reshape(-1, 2, gates, units).swapaxes(0, 1)
        with np.errstate(all="ignore"):
            vectors[:, :gates] = of_input + of_state
        if is_linear:
            vectors[:, 2], vectors[:, 3] = of_input[:, 2], of_state[:, 2]
    if operand(node, _PEEPHOLES) is not None:
        vectors[:, gates:] = _weights(node, _PEEPHOLES).reshape(-1, 3, units)
    return np.ascontiguousarray(_in_blocks(vectors))


def _write(node: ir.Node, obstacle: str | None, elements: Elements) -> None:
    if obstacle is not None:
        raise DeclinedError(obstacle)
    tensors, error, gates = elements.tensors, misfit(node), _GATES[node.op_type]
    directions, _, units = map(Index.of, _weights(node, _R).shape)
    inputs = Index.of(_weights(node, _W).shape[-1])
    steps, batch, _ = tensors.shape(node.inputs[_X])
    state = directions, batch, units
    is_linear = bool(node.attributes.get_int("linear_before_reset", 0))

    def given(place: int, *shape: Index) -> Variable | None:
        if (value := operand(node, place)) is None:
            return None
        for size, wanted in zip(tensors.shape(value), shape, strict=True):
            tensors.builder.check_equal(size, wanted, error)
        return tensors.input(value)

    def weights(place: int) -> Variable:
        key = _packed_weights, node.inputs[place], gates
        return tensors.packed(key, lambda: _packed_weights(_weights(node, place), gates))

    operands = {
        "x": given(_X, steps, batch, inputs),
        "lengths": given(_LENGTHS, batch),
        "initial_hidden": given(_HIDDEN, *state),
        "initial_cell": given(_CELL, *state),
        "input_weights": weights(_W),
        "state_weights": weights(_R),
        "vectors": tensors.packed(
            (_packed_vectors, node), lambda: _packed_vectors(node, is_linear=is_linear)
        ),
    }
    for name, value in _wanted(node).items():
        tensors.set_shape(value, (steps, *state) if name == "y" else state, error)
        operands[name] = tensors.output(value)
    tensors.builder.run(
        "Recurrent",
        steps=steps,
        batch=batch,
        inputs=inputs,
        units=units,
        directions=directions,
        is_reversed=_direction(node) == "reverse",
        is_lstm=node.op_type == "LSTM",
        has_peepholes=operand(node, _PEEPHOLES) is not None,
        is_linear_before_reset=is_linear,
        clip=node.attributes.get_float("clip", math.inf),
        # ONNX Runtime does so where it adds a bias, so such a layer recovers from a NaN.
        clips_nan=operand(node, _BIAS) is not None,
        **operands,
    )
