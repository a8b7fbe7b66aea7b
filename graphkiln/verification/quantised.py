"""How far apart two right runs of a quantised model can be.

An integer kernel and its spelling in floats round a few values to neighbouring steps. An output
that is quantised may therefore be one step off, and what follows a quantiser moves with it.
"""

import numpy as np
import onnx_ir as ir

from graphkiln.ir import walk
from graphkiln.ir.operators import VIEWS, constant, operand

_KEEPS_STEPS = VIEWS | {"Cast", "Concat", "Gather", "Identity", "MaxPool", "Relu", "Slice"}
_KEEPS_STEPS |= {"Split", "Transpose"}


def steps_of(graph: ir.Graph) -> dict[str, float]:
    """The size of one step, for each tensor of the main graph that is a rounded sum."""
    steps: dict[ir.Value | None, float] = {}
    is_computed: set[ir.Value] = set()  # From what a DequantizeLinear gave.
    for node in graph:
        step = 0.0
        if node.op_type == "DequantizeLinear" or not is_computed.isdisjoint(node.inputs):
            is_computed.update(node.outputs)
        if node.op_type == "QuantizeLinear":
            source = walk.producer(node.inputs[0])
            is_kernel = source is not None and source.op_type != "DequantizeLinear"
            step = (
                float(is_kernel and node.inputs[0] in is_computed)
                or steps.get(node.inputs[0], 0) > 0
            )
        elif node.op_type == "DequantizeLinear" and node.inputs[0] in steps:
            scale = constant(node.inputs[1])
            step = 0 if scale is None else float(np.abs(scale.numpy()).max(initial=0))
        elif node.op_type in _KEEPS_STEPS:
            sources = node.inputs if node.op_type == "Concat" else node.inputs[:1]
            step = max(steps.get(value, 0) for value in sources)
        if step:
            steps.update(
                dict.fromkeys(node.outputs[: None if node.op_type == "Split" else 1], step)
            )
    return {value.name or "": float(step) for value, step in steps.items() if value is not None}


def scales_of(graph: ir.Graph) -> dict[ir.Value, bool]:
    """The constant scale of each quantiser, and whether it is a last one with floats to follow."""
    quantisers = [node for node in walk.nodes(graph) if node.op_type == "QuantizeLinear"]
    if not quantisers:
        return {}
    steps = steps_of(graph)
    pending = [value for value in graph.outputs if value.name not in steps]
    seen, last = set(pending), set()
    while pending:
        if (node := pending.pop().producer()) is not None and node.op_type == "QuantizeLinear":
            last.add(operand(node, 1))
        elif node is not None:
            new = set(walk.reads(node)) - seen
            pending += new
            seen |= new
    scales = (operand(node, 1) for node in quantisers if walk.producer(node.inputs[0]))
    return {scale: scale in last for scale in scales if scale and constant(scale) is not None}
