"""Where it shows that equal windows give equal results.

In an even part of an image, such as its border, the plain sum gives the same bits at each place.
Winograd's method rounds differently from place to place, and so would break the ties.
"""

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.ir import walk
from graphkiln.ir.operators import COMPARISONS, MEASURING, RANKINGS, constant

# These leave no places to compare.
_FORGET_PLACES = MEASURING | {"Gemm", "GlobalAveragePool", "GlobalMaxPool"}


def before_ties(facts: Facts) -> set[ir.Node]:
    """The nodes whose results are ranked or compared across places, directly or later on."""
    pending = [node for node in walk.nodes(facts.root) if _sees_ties(node, facts)]
    found = set(pending)
    while pending:
        node = pending.pop()
        for before in (*map(walk.producer, walk.reads(node)), *walk.inside(node)):
            if before is not None and before not in found and before.op_type not in _FORGET_PLACES:
                found.add(before)
                pending.append(before)
    return found


def _sees_ties(node: ir.Node, facts: Facts) -> bool:
    if node.op_type in COMPARISONS:
        return all(constant(value) is None for value in node.inputs)
    if node.op_type not in RANKINGS:
        return False
    is_over_channels = facts.of(node.inputs[0]).rank == 4 and node.attributes.get_int("axis") == 1
    return not is_over_channels
