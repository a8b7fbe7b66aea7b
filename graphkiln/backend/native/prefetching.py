"""From a block function, derive one that only prefetches what it would read and write."""

from dataclasses import replace

from graphkiln.backend.native import loops
from graphkiln.backend.native.index import Index, Type, Variable
from graphkiln.backend.native.loops import Function, Instruction, Loop, Statement

_SCALARS = (Type.INDEX, Type.FLAG)


def prefetcher(function: Function) -> Function | None:
    """It covers the consecutive floats of each row. None if the function touches none.

    It loads nothing and checks nothing, so it cannot fail, whatever block it is called for.
    """
    own = {each.result for each in loops.statements(function.body) if isinstance(each, Instruction)}
    unknown: set[Variable] = set()
    """What would take a load to compute."""

    def strip(body: list[Statement], row: Variable | None) -> list[Statement]:
        kept: list[Statement] = []
        for each in body:
            if isinstance(each, Loop):
                kept.append(replace(each, body=strip(each.body, row or each.variable)))
            elif isinstance(each, Instruction):
                operands = {v for operand in each.operands for v in loops.variables_of(operand)}
                if each.operation in ("load", "store"):
                    tensor, offset = each.operands[:2]
                    assert isinstance(tensor, Variable)
                    assert isinstance(offset, Index)
                    is_floats = tensor not in own and tensor.type.endswith("float *")
                    if (
                        is_floats
                        and row in offset.variables
                        and unknown.isdisjoint(offset.variables)
                    ):
                        kept.append(Instruction("prefetch", (tensor, offset)))
                if each.result is not None:
                    if each.result.type in _SCALARS and unknown.isdisjoint(operands):
                        kept.append(each)
                    else:
                        unknown.add(each.result)
        return kept

    body = strip(function.body, None)
    instructions = (each for each in loops.statements(body) if isinstance(each, Instruction))
    is_useful = any(each.operation == "prefetch" for each in instructions)
    return Function(f"prefetch_{function.name}", body) if is_useful else None
