"""Write the kernel of a plan, and put a custom operator in the place of its nodes."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.shapes.fact import is_static
from graphkiln.analysis.sizes import likely_shape
from graphkiln.backend.native import attention, matmuls, nests, rows
from graphkiln.backend.native.builder import Builder, DeclinedError
from graphkiln.backend.native.constants import Constants
from graphkiln.backend.native.elements import Elements, name_of
from graphkiln.backend.native.elementwise import OPERATORS
from graphkiln.backend.native.images import choose_layouts
from graphkiln.backend.native.layouts import Twins, has_two_layouts
from graphkiln.backend.native.plans import Form, Plan
from graphkiln.backend.native.printer import Source, print_kernel
from graphkiln.backend.native.reduced.formats import Formats
from graphkiln.backend.native.tensors import Tensors
from graphkiln.ir import walk
from graphkiln.ir.names import Names
from graphkiln.ir.native import (
    DOMAIN,
    HAS_FIXED_SHAPES,
    IS_ELEMENTWISE,
    MULTIPLICATIONS,
    SIZE_LISTS,
)
from graphkiln.ir.operators import VIEWS, constant


class Editor:
    """Changes one graph."""

    def __init__(
        self,
        graph: ir.Graph,
        facts: Facts,
        names: Names,
        constants: Constants,
        plans: Sequence[Plan],
        formats: Formats | None,
    ) -> None:
        self._facts, self._graph, self._formats = facts, graph, formats
        self._names, self._constants = names, constants
        self._twins = Twins(graph, facts, self._names)
        for value in choose_layouts(plans, facts):
            self._twins.add(value)
        self._shared: set[ir.Node] = set()

    def write(self, plan: Plan) -> tuple[Source, Tensors]:
        """The kernel of `plan`, and its tensors. This changes nothing."""
        tensors = Tensors(Builder(), self._facts, self._constants, self._twins.of)
        elements = Elements(tensors, self._formats)
        match plan.form:
            case Form.NEST:
                nests.write_nest(elements, plan.nodes)
            case Form.SOFTMAX:
                rows.write_softmax(tensors, *plan.nodes)
            case Form.NORM:
                rows.write_norm(tensors, *plan.nodes)
            case Form.LINEAR:
                matmuls.write_linear(elements, plan.matmuls[0], plan.nodes)
            case Form.MATMUL:
                matmuls.write_matmul(elements, plan.matmuls[0], plan.nodes)
            case Form.ATTENTION:
                scores, mix = plan.matmuls
                attention.write_attention(
                    elements, scores, mix, plan.nodes, is_guarded=plan.is_guarded
                )
            case _:
                assert plan.write is not None
                plan.write(elements)
        if not tensors.inputs or not tensors.outputs:
            raise DeclinedError("its result is constant, or is not used")
        inputs, outputs = (
            [int(self._facts.of(value).dtype or 0) for value in values]
            for values in (tensors.inputs, tensors.outputs)
        )
        return print_kernel(plan.form, tensors.builder.entry.body, inputs, outputs), tensors

    def replace(self, plan: Plan, op_type: str, tensors: Tensors) -> None:
        """Call the kernel in place of the nodes of `plan`."""
        graph, last = self._graph, plan.nodes[-1]
        used = {value for node in plan.nodes for value in node.inputs if value is not None}
        depths = (likely_shape(self._facts.of(each.node.inputs[0]))[-1] for each in plan.matmuls)
        attributes = [ir.AttrInt64(MULTIPLICATIONS, sum(depths, plan.multiplications))]
        if lists := [n for n, value in enumerate(tensors.inputs) if value in tensors.size_lists]:
            attributes.append(ir.AttrInt64s(SIZE_LISTS, lists))
        if self._is_elementwise(plan, tensors):
            attributes.append(ir.AttrInt64(IS_ELEMENTWISE, 1))
        if all(is_static(self._facts.of(value).shape) for value in tensors.outputs):
            attributes.append(ir.AttrInt64(HAS_FIXED_SHAPES, 1))
        own = [node for node in plan.nodes if node not in plan.shared]
        self._shared |= plan.shared
        for node in own:
            walk.dissolve(node)
        for value in tensors.inputs:
            if value.graph is None and value.const_value is not None:
                graph.register_initializer(value)
        name = last.name or self._names.fresh(f"native_{plan.form}")
        call = ir.Node(
            DOMAIN, op_type, list(tensors.inputs), attributes, outputs=tensors.outputs, name=name
        )
        graph.insert_before(last, call)
        self._facts.promised[call] = list(map(self._facts.of, call.outputs))
        self._facts.root.opset_imports[DOMAIN] = 1
        for node in own:
            walk.unlink(node)
        self._drop_constants(used)

    def _is_elementwise(self, plan: Plan, tensors: Tensors) -> bool:
        """A region lets such a kernel write over an input, so it must not change the layout."""
        computed = [
            value for value in (*tensors.inputs, *tensors.outputs) if constant(value) is None
        ]
        twins = set(self._twins.of.values()).intersection(computed)
        views = () if twins else VIEWS
        if not all(name_of(node) in OPERATORS or node.op_type in views for node in plan.nodes):
            return False
        facts = {value: self._facts.of(value) for value in computed}
        is_alike = all(v in twins or not has_two_layouts(fact) for v, fact in facts.items())
        return not twins or (is_alike and len({fact.rank for fact in facts.values()}) == 1)

    def finish(self) -> None:
        """Make the graph whole again, after the last kernel."""
        for node in reversed(self._graph):
            if node in self._shared and not any(map(walk.is_read, node.outputs)):
                used = list(filter(None, node.inputs))
                walk.dissolve(node)
                walk.unlink(node)
                self._drop_constants(used)
        self._twins.join()

    def _drop_constants(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            if value.is_initializer() and not value.is_graph_input() and not walk.is_read(value):
                assert value.graph is not None
                del value.graph.initializers[value.name or ""]
