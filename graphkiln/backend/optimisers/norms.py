"""Guards of the optimisers that recognise norms.

They go by the operators' names, and overlook exponents, axes and the order of operands. So wherever
the operators of a norm follow each other, they must really be one, over the last axis.
"""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from graphkiln.analysis.exactness import Change
from graphkiln.backend.optimisers.subject import (
    FLOATS,
    Subject,
    other_operand,
    readers,
    scalar,
    source,
)
from graphkiln.ir.operators import operand


class _Chain(NamedTuple):
    """The operators of `x / Sqrt(ReduceMean(Pow(x, 2)) + epsilon) * gain`."""

    power: ir.Node
    mean: ir.Node
    guard: ir.Node
    root: ir.Node
    quotient: ir.Node
    product: ir.Node


def may_fuse_rms_norms(s: Subject) -> bool:
    """Each chain is an RMS norm, if only as the second half of a layer norm."""
    return all(_is_rms_norm(s, chain) for chain in _chains(s))


def may_fuse_layer_norms(s: Subject) -> bool:
    """Each chain between a Sub and an Add is a layer norm."""
    for chain in _chains(s):
        subs = (source(_uncast(value), "Sub") for value in chain.power.inputs)
        centring = next(filter(None, subs), None)
        if centring is None or not (shifts := readers(chain.product, "Add")):
            continue
        if not any(source(value, "ReduceMean") for value in centring.inputs):
            continue
        x, mean = centring.inputs[0], source(centring.inputs[1], "ReduceMean")
        if mean is None or _uncast(mean.inputs[0]) is not _uncast(x) or not _is_of_rows(s, mean):
            return False
        if not _is_rms_norm(s, chain) or not _are_inner(mean, centring, chain.product):
            return False
        for shift in shifts:
            bias = other_operand(shift, chain.product)
            if not _is_row(s, bias, x) or s.shows(shift, Change.ARITHMETIC):
                return False
    return True


def may_fuse_residuals(s: Subject) -> bool:
    """The kernel normalises the last axis alone, and its sum does not broadcast as Add does."""
    for norm in s.nodes("LayerNormalization", "ReduceMean"):
        if (add := source(_uncast(norm.inputs[0]), "Add")) is None:
            continue
        if norm.op_type == "ReduceMean" and not readers(norm, "Sub"):
            continue
        sums = [add, *filter(None, (source(value, "Add") for value in add.inputs))]
        if any(s.seem_alike(*each.inputs) or s.shows(each) for each in sums):
            return False
        x = norm.inputs[0]
        if s.fact(x).dtype not in FLOATS or s.shows(norm, Change.ARITHMETIC):
            return False
        if norm.op_type == "LayerNormalization":
            is_last = norm.attributes.get_int("axis", -1) in (-1, s.fact(x).least_rank - 1)
            weights = filter(None, (operand(norm, 1), operand(norm, 2)))
            if not is_last or len(norm.outputs) > 1 or not all(_is_row(s, w, x) for w in weights):
                return False
    return True


def _chains(s: Subject) -> Iterator[_Chain]:
    for root in s.nodes("Sqrt"):
        if (guard := source(root.inputs[0], "Add")) is None:
            continue
        means = filter(None, (source(value, "ReduceMean") for value in guard.inputs))
        for mean in means:
            power = source(_uncast(mean.inputs[0]), "Mul", "Pow")
            for quotient in readers(root, "Div") if power else ():
                for scaled in (quotient, *readers(quotient, "Cast")):
                    for product in readers(scaled, "Mul"):
                        assert power is not None
                        yield _Chain(power, mean, guard, root, quotient, product)


def _is_rms_norm(s: Subject, chain: _Chain) -> bool:
    power, mean, guard, root, quotient, product = chain
    x, epsilon = power.inputs[0], guard.inputs[1]
    is_square = scalar(power.inputs[1]) == 2 if power.op_type == "Pow" else power.inputs[1] is x
    gain = next((v for v in product.inputs if _uncast(v) is not quotient.outputs[0]), None)
    ends = (x, quotient.inputs[0], _uncast(x), _uncast(quotient.inputs[0]), product.outputs[0])
    return (
        is_square
        and _is_of_rows(s, mean)
        # Of any other type, or in the other place, it is replaced with the default.
        and s.fact(epsilon).dtype == ir.DataType.FLOAT
        and scalar(epsilon) is not None
        and s.fact(product.outputs[0]).rank == s.fact(x).rank
        and _uncast(quotient.inputs[0]) is _uncast(x)
        and all(s.fact(value).dtype in FLOATS for value in ends)
        and _is_row(s, gain, x)
        and _are_inner(power, mean, guard, root, quotient)
        and not s.shows(product, Change.ARITHMETIC)
    )


def _is_of_rows(s: Subject, mean: ir.Node) -> bool:
    last = [-1], [s.fact(mean.inputs[0]).least_rank - 1]
    axes = last if s.fact(mean.inputs[0]).rank else last[:1]
    return s.attribute(mean, "axes") in axes and s.attribute(mean, "keepdims") == 1


def _is_row(s: Subject, weights: ir.Value | None, x: ir.Value | None) -> bool:
    """Whether there is a weight for each element of a row, so that neither is broadcast."""
    rows = s.fact(x).shape
    return bool(rows) and s.fact(weights).shape == (rows or ())[-1:]


def _are_inner(*nodes: ir.Node) -> bool:
    return not any(node.outputs[0].is_graph_output() for node in nodes)


def _uncast(value: ir.Value | None) -> ir.Value | None:
    return cast.inputs[0] if (cast := source(value, "Cast")) else value
