"""Guards of the optimisers that recognise spelled-out activations.

They check the constants and the operands of their formulas, but neither types nor ranks.
"""

import onnx_ir as ir

from graphkiln.analysis.exactness import Change
from graphkiln.backend.optimisers.subject import FLOATS, Subject, follower, readers, scalar, source

_ARITHMETIC = ("Add", "Cast", "Div", "Mul", "Pow")


def may_fuse_gelus(s: Subject) -> bool:
    """`x * (1 + Erf(x / sqrt(2))) / 2`"""
    return all(_is_plain(s, erf, 1) for erf in s.nodes("Erf") if _gates(erf, shifted=True))


def may_fuse_tanh_gelus(s: Subject) -> bool:
    """`x * (1 + Tanh(a * (x + b * x ** 3))) / 2`"""
    return all(_is_plain(s, tanh, 4) for tanh in s.nodes("Tanh") if _gates(tanh, shifted=True))


def may_fuse_swishes(s: Subject) -> bool:
    """`x * Sigmoid(a * x)`"""
    for sigmoid in s.nodes("Sigmoid"):
        scaling = source(sigmoid.inputs[0], "Mul")
        roots = {sigmoid.inputs[0], *(scaling.inputs if scaling else ())}
        is_swish = any(roots.intersection(gate.inputs) for gate in readers(sigmoid, "Mul"))
        if is_swish and not _is_plain(s, sigmoid, 1):
            return False
    return True


def may_fuse_gelu_biases(s: Subject) -> bool:
    """The kernel with a bias has a formula of its own. It also takes what the others have fused."""
    gelus = [node for node in s.nodes("FastGelu", "Gelu") if source(node.inputs[0], "Add")]
    return all(s.fact(n.inputs[0]).dtype in FLOATS and not s.shows(n) for n in gelus)


def _gates(curve: ir.Node, *, shifted: bool) -> list[ir.Node]:
    """The products in which `curve`, or `1 + curve`, is a factor."""
    factors = readers(curve, "Add") if shifted else [curve]
    return [product for factor in factors for product in readers(factor, "Mul")]


def _is_plain(s: Subject, curve: ir.Node, depth: int) -> bool:
    """Whether the formula round `curve`, which starts `depth` nodes before it, may be one node."""
    gates = _gates(curve, shifted=curve.op_type != "Sigmoid")
    last = [*gates, *(after for gate in gates for after in readers(gate, "Mul"))]
    inner, row = [curve, *readers(curve, "Add")], [curve]
    for _ in range(depth):
        row = [n for node in row for value in node.inputs if (n := source(value, *_ARITHMETIC))]
        inner += row
    factors = (source(value, "Mul") for gate in gates for value in gate.inputs)
    halves = [node for node in factors if node and 0.5 in map(scalar, node.inputs)]
    if not all(follower(half, "Mul") for half in halves):  # It would be removed all the same.
        return False
    for node in (*inner, *last, *halves):
        facts = [s.fact(value) for value in node.inputs]
        ranks = [f.least_rank for f, v in zip(facts, node.inputs, strict=True) if not s.is_fixed(v)]
        if s.fact(node.outputs[0]).dtype not in FLOATS or not max(ranks, default=1):
            return False
    return not any(s.shows(node, Change.ARITHMETIC) for node in last)
