"""A graph reduced to what its memory depends on."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from graphkiln.analysis.cost import cost
from graphkiln.analysis.sizes import Sizes
from graphkiln.ir import native, walk
from graphkiln.ir.operators import BROADCASTING, KERNEL_DOMAINS, MEASURING, UNARY, VIEWS, is_random

# Kernels for these commonly write a partial result, and then read their input again.
_IN_PASSES = {"Gelu", "HardSwish", "Mish", "Swish"}
ELEMENTWISE = frozenset(
    (UNARY | BROADCASTING | {"Clip"}) - _IN_PASSES - {"Max", "Mean", "Min", "Sum"}
)
"""Operators that may write over an input. One that accumulates might first clear its output."""

_ACTIVATIONS = frozenset(
    {"Celu", "Clip", "Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus"}
    | {"Softsign", "Tanh", "ThresholdedRelu"}
)


class Step(NamedTuple):
    """One node. Tensors go by their names."""

    name: str
    device: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    cost: float = 1
    view_of: str | None = None
    """The input whose bytes its output is."""
    may_overwrite: tuple[str, ...] = ()
    """The inputs that have its output's type and size, if it is elementwise."""
    is_measuring: bool = False
    """Whether it reads the shape alone."""
    can_repeat: bool = True
    is_activation: bool = False
    """Whether ONNX Runtime's own kernel works in place where it can."""


class Program(NamedTuple):
    """Steps in order. Weights are left out of what they read."""

    steps: list[Step]
    outputs: frozenset[str]
    sizes: dict[str, int | None]
    """The bytes of each input and of all that steps write."""


def program_of(
    graph: ir.Graph,
    sizes: Sizes,
    size_of: Callable[[ir.Value], int | None],
    device_of: Callable[[ir.Node], str],
) -> Program:
    """Describe the main graph."""
    values = [*graph.inputs, *(value for node in graph for value in node.outputs if value.name)]
    counted = {value.name or "": size_of(value) for value in values}
    steps = [_step(node, sizes, counted, device_of(node)) for node in graph]
    return Program(steps, frozenset(value.name or "" for value in graph.outputs), counted)


def _step(node: ir.Node, sizes: Sizes, counted: dict[str, int | None], device: str) -> Step:
    reads = {name: v for v in walk.reads(node) if (name := v.name or "") in counted}
    writes = tuple(value.name for value in node.outputs if value.name)
    operator = "" if node.domain else node.op_type
    step = Step(
        node.name or next(iter(writes), node.op_type),
        device,
        tuple(reads),
        writes,
        cost(node, sizes.facts),
        is_activation=operator in _ACTIVATIONS,
        is_measuring=operator in MEASURING,
        can_repeat=node.domain in KERNEL_DOMAINS
        and not (is_random(node) or walk.subgraphs(node) or "Dropout" in node.op_type),
    )
    if (operator in VIEWS or operator == "Identity") and node.inputs[0] is not None:
        return step._replace(view_of=node.inputs[0].name)
    is_elementwise = operator in ELEMENTWISE or native.IS_ELEMENTWISE in node.attributes
    if is_elementwise and writes and (size := counted[writes[0]]):
        dtype = sizes.facts.of(node.outputs[0]).dtype
        alike = (
            n for n, v in reads.items() if (counted[n], sizes.facts.of(v).dtype) == (size, dtype)
        )
        return step._replace(may_overwrite=tuple(alike))
    return step
