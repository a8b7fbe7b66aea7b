"""Look up what a run of operators makes of one byte, in place of computing it for each element.

A quantiser puts a grid after each operator of an activation such as `x * Clip(x + 3) / 6`. However
many there are, they have only 256 results. The kernel computes those first, with the same code that
it would have used for the elements, so a table changes no bit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphkiln.backend.native import vectors
from graphkiln.backend.native.builder import Position
from graphkiln.backend.native.elements import Elements, name_of
from graphkiln.backend.native.elementwise import OPERATORS
from graphkiln.backend.native.index import ONE, ZERO, Index, Indices, Type
from graphkiln.backend.native.nests import over_columns
from graphkiln.backend.native.tensors import Tensors
from graphkiln.backend.native.vectors import BYTES, ELEMENTS, Vector
from graphkiln.ir.operators import constant

_ENTRIES = Index.of(256)
# To round once is quicker than to look up.
_LEAST_ROUNDINGS = 2


class _Function(NamedTuple):
    """How each element of a value follows from that of the bytes `of`, or from constants alone."""

    of: ir.Value | None
    nodes: frozenset[ir.Node] = frozenset()


def tabulate(elements: Elements, nodes: Sequence[ir.Node]) -> None:
    """Have `elements` look up the bytes that `nodes` make of other bytes in several steps.

    The shapes of `nodes` must be known.
    """
    tensors, functions = elements.tensors, dict[ir.Value, _Function]()

    def function_of(value: ir.Value) -> _Function | None:
        if (tensor := constant(value)) is not None:
            return _Function(None) if tensor.size == 1 else None
        return functions.get(value) or (_Function(value) if tensors.type(value) in BYTES else None)

    for node in (each for each in nodes if name_of(each) in OPERATORS):
        result, operands = node.outputs[0], [value for value in node.inputs if value is not None]
        known = [function for function in map(function_of, operands) if function is not None]
        sources = {function.of for function in known if function.of is not None}
        # Integers are left out: a byte that never occurs might be a division by zero.
        if len(known) < len(operands) or tensors.type(result) not in (Type.F32, *BYTES):
            continue
        if len(sources) > 1 or any(_shape(tensors, v) != _shape(tensors, result) for v in sources):
            continue
        members = frozenset([node]).union(*(function.nodes for function in known))
        functions[result] = _Function(next(iter(sources), None), members)
    tables = {
        value: function
        for value, function in functions.items()
        if tensors.type(value) in BYTES
        if sum(tensors.type(n.outputs[0]) in BYTES for n in function.nodes) >= _LEAST_ROUNDINGS
    }
    inner = {v for function in tables.values() for node in function.nodes for v in node.inputs}
    for value, (source, members) in tables.items():
        if source is not None and value not in inner:
            _look_up(elements, source, [each for each in nodes if each in members])


def _shape(tensors: Tensors, value: ir.Value) -> object:
    return tensors.facts.of(value).shape


def _look_up(elements: Elements, source: ir.Value, nodes: Sequence[ir.Node]) -> None:
    tensors, builder, result = elements.tensors, elements.builder, nodes[-1].outputs[0]
    type = tensors.type(result)
    table = builder.declare("room_for_table", f"{ELEMENTS[type]} *")
    apart = Elements(tensors)
    for node in nodes:
        apart.add(node)

    def fill(at: Position, _: Index) -> None:
        byte = Vector(builder, builder.in_lanes(at.column)).to(tensors.type(source))
        apart.given[source] = lambda _: byte
        vectors.store(table, at.column, apart.at(result, (ZERO,) * len(tensors.shape(result))))

    nest = over_columns(builder, f"table_{table.number}", ONE, _ENTRIES, fill)
    builder.run("Nest", nest=nest, rows=ONE, columns=_ENTRIES, cost=ONE)

    def entry(index: Indices) -> Vector:
        place = elements.at(source, index).to(Type.U8)
        return Vector(builder, builder.let("look_up", type, table, place.operand, can_fail=True))

    elements.given[result] = entry
