"""Compare a node's attribute with what a pattern asks for, by meaning and not by spelling."""

import math
from typing import Any

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.ir.attributes import FILLINGS, WINDOWED
from graphkiln.ir.operators import FORMER_NAMES

_AS_INPUTS = {(op_type, old): new for (op_type, new), old in FORMER_NAMES.items()}


def actual_value(node: ir.Node, name: str, facts: Facts) -> Any:
    """The attribute, or the input that plays its part, with what leaving it out implies."""
    if (signature := facts.opset.signature(node)) is None:
        attribute = node.attributes.get(name)
        value = None if attribute is None else attribute.value
        return list(value) if isinstance(value, tuple) else value
    if (newer := _AS_INPUTS.get((node.op_type, name), "")) in signature.inputs:
        value = facts.opset.attribute(node, newer)
        return value[0] if isinstance(value, list) else value or 0.0
    value = facts.opset.attribute(node, name)
    return _implied(node, name, facts) if value is None else value


def _implied(node: ir.Node, name: str, facts: Facts) -> Any:
    if node.op_type == "Transpose":
        return list(reversed(range(facts.of(node.inputs[0]).rank or 0))) or None
    if node.op_type not in WINDOWED:
        return None
    kernel = facts.opset.attribute(node, "kernel_shape")
    if kernel is None:
        weights = facts.of(node.inputs[3 if node.op_type == "QLinearConv" else 1]).shape
        kernel = weights and list(weights[2:])
    if not kernel or name not in FILLINGS:
        return kernel if name == "kernel_shape" else None
    if name == "pads":
        return None if "SAME" in facts.opset.attribute(node, "auto_pad") else [0, 0] * len(kernel)
    return [FILLINGS[name]] * len(kernel)


def has_value(node: ir.Node, name: str, wanted: Any, facts: Facts) -> bool:
    """Whether the attribute is `wanted`. Floats have 32 bits, and axes count from either end."""
    actual, rank = actual_value(node, name, facts), None
    if name in ("axis", "axes") and node.inputs:
        rank = facts.of(node.outputs[0] if node.op_type == "Unsqueeze" else node.inputs[0]).rank

    def is_same(have: Any, want: Any) -> bool:
        if isinstance(have, float) and not isinstance(want, str):
            return math.isclose(have, want, rel_tol=2e-7)
        if rank and isinstance(have, int) and isinstance(want, int):
            return have + rank * (have < 0) == want + rank * (want < 0)
        return bool(have == want)

    if name == "axes" and node.op_type != "Slice" and isinstance(actual, list):
        is_covered = all(any(is_same(have, want) for want in wanted) for have in actual)
        return is_covered and len(actual) == len(wanted)
    if isinstance(wanted, tuple):
        is_as_long = isinstance(actual, list) and len(actual) == len(wanted)
        return is_as_long and all(map(is_same, actual, wanted))
    return is_same(actual, wanted)
