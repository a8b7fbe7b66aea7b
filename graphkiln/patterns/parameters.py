"""A composite's parameters: one for each wildcard, constant or number of its pattern.

They follow from the pattern alone, so a back end can go by position even where two of them happen
to be the same tensor.
"""

from collections.abc import Hashable

import onnx_ir as ir

from graphkiln.ir.operators import operand
from graphkiln.rewrite.matcher import Bindings
from graphkiln.rewrite.outline import Slot
from graphkiln.rewrite.pattern import Absent, Maybe, Named, Number, OneOf, Op, Output, Pattern, Var


def parameters(pattern: Pattern, root: ir.Node, bound: Bindings) -> list[list[Slot]]:
    """For each, from left to right, the inputs of matched nodes that it feeds."""
    found: dict[Hashable, list[Slot]] = {}
    seen: set[Op] = set()

    def visit(each: Pattern, value: ir.Value | None, slot: Slot) -> None:
        if value is None:
            return
        if isinstance(each, Maybe | Named | Output):
            visit(each.pattern, value, slot)
        elif isinstance(each, OneOf):
            visit(
                next(choice for choice in each.choices if _took(choice, value, bound)), value, slot
            )
        elif isinstance(each, Var | Number):
            found.setdefault(each.name if isinstance(each, Var) else slot, []).append(slot)
        elif isinstance(each, Op) and each not in seen:
            seen.add(each)
            node, order = bound[each], list(range(len(each.operands)))
            if not all(_took(each.operands[i], operand(node, i), bound) for i in order):
                order.reverse()  # The two operands commute.
            for inner, index in zip(each.operands, order, strict=True):
                visit(inner, operand(node, index), (node, index))

    visit(pattern, root.outputs[0], (root, 0))
    return list(found.values())


def _took(pattern: Pattern, value: ir.Value | None, bound: Bindings) -> bool:
    """Whether `pattern` can be what matched `value`."""
    if value is None or isinstance(pattern, Absent):
        return value is None and isinstance(pattern, Absent | Maybe)
    if isinstance(pattern, Named | Var):
        return bound.get(pattern.name) is value
    if isinstance(pattern, Maybe):
        return _took(pattern.pattern, value, bound)
    if isinstance(pattern, Op | Output):
        own, index = (pattern, 0) if isinstance(pattern, Op) else (pattern.pattern, pattern.index)
        return own in bound and bound[own] is value.producer() and value.index() == index
    return isinstance(pattern, Number) and value.const_value is not None
