"""Write a kernel for each plan, and put a custom operator in the place of its nodes."""

from collections.abc import Collection
from dataclasses import dataclass, field

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.shapes.fact import is_static
from graphkiln.analysis.sizes import likely_shape
from graphkiln.backend.native import matmuls, nests, rows, support
from graphkiln.backend.native.builder import Builder, DeclinedError
from graphkiln.backend.native.elements import Elements, name_of
from graphkiln.backend.native.elementwise import OPERATORS
from graphkiln.backend.native.printer import Source, print_kernel
from graphkiln.backend.native.selection import Form, Plan, select
from graphkiln.backend.native.summary import Summary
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
from graphkiln.ir.tensors import Scratch

# Each kernel adds to the compile's time, and a loop gains the least in return.
MAX_LOOP_KERNELS = 256


@dataclass
class Kernels:
    """Those of one library, which may serve several graphs."""

    sources: dict[str, Source] = field(default_factory=dict)
    summary: Summary = field(default_factory=Summary)
    _loops: set[str] = field(default_factory=set)
    """The disabled ones count too, so that leaving one out does not let another in."""

    def substitute(
        self, facts: Facts, scratch: Scratch, disabled: Collection[str] = (), *, lifts: bool = False
    ) -> None:
        """Change the main graph that `facts` are about. `lifts` is as in `support.obstacles`."""
        graph = facts.root
        facts.infer_graph(graph)
        reasons = support.obstacles(graph, facts, lifts=lifts)
        editor = _Editor(facts, scratch)
        for plan in select(graph, facts, reasons):
            try:
                source, tensors = editor.write(plan)
                if plan.form == Form.NEST and source.name not in self._loops:
                    if len(self._loops) == MAX_LOOP_KERNELS:
                        raise DeclinedError(f"the model has over {MAX_LOOP_KERNELS} distinct loops")
                    self._loops.add(source.name)
                if source.name in disabled:
                    raise DeclinedError("graphkiln's kernel for it gave wrong results")
            except DeclinedError as reason:
                reasons.update(dict.fromkeys(plan.nodes, str(reason)))
                continue
            self.sources[source.name] = source
            self.summary.add_kernel(source.name, plan.nodes)
            editor.replace(plan, source.name, tensors)
        for node in graph:
            if node.domain != DOMAIN:
                self.summary.add_other(node, reasons.get(node, "it has too many operands to fuse"))


class _Editor:
    def __init__(self, facts: Facts, scratch: Scratch) -> None:
        self._facts, self._scratch, self._graph = facts, scratch, facts.root
        self._names = Names(facts.root)
        self._packed: dict[tuple[ir.Value | None, bool], ir.Value] = {}

    def write(self, plan: Plan) -> tuple[Source, Tensors]:
        tensors = Tensors(Builder(), self._facts)
        elements = Elements(tensors)
        match plan.form:
            case Form.NEST:
                nests.write_nest(elements, plan.nodes)
            case Form.SOFTMAX:
                rows.write_softmax(tensors, *plan.nodes)
            case Form.NORM:
                rows.write_norm(tensors, *plan.nodes)
            case Form.LINEAR:
                packed = self._pack(plan.matmuls[0].node)
                matmuls.write_linear(elements, plan.matmuls[0], packed, plan.nodes)
            case Form.MATMUL:
                matmuls.write_matmul(elements, plan.matmuls[0], plan.nodes)
            case Form.ATTENTION:
                scores, mix = plan.matmuls
                matmuls.write_attention(
                    elements, scores, mix, plan.nodes, is_guarded=plan.is_guarded
                )
        if not tensors.inputs or not tensors.outputs:
            raise DeclinedError("its result is constant, or is not used")
        inputs, outputs = (
            [int(self._facts.of(value).dtype or 0) for value in values]
            for values in (tensors.inputs, tensors.outputs)
        )
        return print_kernel(plan.form, tensors.builder.entry.body, inputs, outputs), tensors

    def _pack(self, node: ir.Node) -> ir.Value:
        key = weights, is_transposed = node.inputs[1], matmuls.is_transposed(node, 1)
        if key not in self._packed:
            tensor = constant(weights)
            assert tensor is not None
            packed = matmuls.pack(tensor.numpy().T if is_transposed else tensor.numpy())
            name = self._names.fresh("packed")
            self._packed[key] = ir.Value(name=name, const_value=self._scratch.tensor(packed))
        return self._packed[key]

    def replace(self, plan: Plan, op_type: str, tensors: Tensors) -> None:
        graph, last = self._graph, plan.nodes[-1]
        used = {value for node in plan.nodes for value in node.inputs if value is not None}
        depths = (likely_shape(self._facts.of(each.node.inputs[0]))[-1] for each in plan.matmuls)
        attributes = [ir.AttrInt64(MULTIPLICATIONS, sum(depths))]
        if lists := [n for n, value in enumerate(tensors.inputs) if value in tensors.size_lists]:
            attributes.append(ir.AttrInt64s(SIZE_LISTS, lists))
        if all(name_of(node) in OPERATORS or node.op_type in VIEWS for node in plan.nodes):
            attributes.append(ir.AttrInt64(IS_ELEMENTWISE, 1))
        if all(is_static(self._facts.of(value).shape) for value in tensors.outputs):
            attributes.append(ir.AttrInt64(HAS_FIXED_SHAPES, 1))
        for node in plan.nodes:
            walk.dissolve(node)
        for value in tensors.inputs:
            if value.graph is None and value.const_value is not None:
                graph.register_initializer(value)
        name = last.name or self._names.fresh(plan.form)
        call = ir.Node(
            DOMAIN, op_type, list(tensors.inputs), attributes, outputs=tensors.outputs, name=name
        )
        graph.insert_before(last, call)
        self._facts.promised[call] = list(map(self._facts.of, call.outputs))
        graph.opset_imports[DOMAIN] = 1
        for node in plan.nodes:
            walk.unlink(node)
        for value in used:
            if value.is_initializer() and not value.is_graph_input() and not walk.is_read(value):
                del graph.initializers[value.name or ""]
