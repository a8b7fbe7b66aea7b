"""The gateway for every edit. It keeps names, outputs and facts right, and drops what dies."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import onnx_ir as ir

from graphkiln.analysis.bounds import Bounds
from graphkiln.analysis.exactness import Change
from graphkiln.analysis.shapes import Facts
from graphkiln.ir import annotations, tensors, walk
from graphkiln.ir.names import Names
from graphkiln.ir.operators import constant, find_signature
from graphkiln.ir.tensors import MappedTensor, Scratch
from graphkiln.ort import kernels
from graphkiln.rewrite.gate import Gate
from graphkiln.rewrite.trace import Trace

T = TypeVar("T")

LOWERED = "/lowered"


class Editor:
    """Edits the main graph, or one function's body, and the subgraphs in it.

    A name always stands for the same tensor as in the original: a new value that replaces an old
    one takes its name, and other new values get names that were never used.
    """

    def __init__(
        self,
        facts: Facts,
        scratch: Scratch,
        trace: Trace,
        gate: Gate | None = None,
        *,
        lowering: bool = False,
    ) -> None:
        self.is_lowering = lowering
        """Whether the graph is for a session, and so for no other tool to read."""
        self.facts = facts
        self.model = facts.model
        self.root = facts.root
        self.opset = facts.opset
        self.scratch = scratch
        self.trace = trace
        self.bounds = Bounds(facts)
        self.gate = gate or Gate(facts)
        self.changes = Change.ANYTHING
        """What the rule or sweep at work declares that it may change."""
        self.names = Names(self.root)
        self.touched: list[ir.Node] = []
        """Nodes whose inputs or consumers changed, for the driver to look at again."""
        self._small_constants: dict[Hashable, ir.Value] = {}
        self._positions: dict[ir.Value, list[int]] = {}
        self._analyses: dict[Callable[..., Any], Any] = {}

    def name_for(self, node: ir.Node, root: ir.Node) -> str:
        """Name a new value. In lowering, the name says which tensor it helps to compute."""
        if self.is_lowering and root.outputs[0].name:
            return self.names.fresh(root.outputs[0].name.partition(LOWERED)[0] + LOWERED)
        return self.names.fresh(node.op_type.lower())

    def may_fire(self, value: ir.Value) -> bool:
        """Ask before each change, naming the value that it concerns."""
        if not self.gate.hides(self.changes, value) or not self.trace.admit(value.name):
            return False
        self.gate.note_edit()
        return True

    def analysis(self, analyse: Callable[["Editor"], T]) -> T:
        """Run a whole-graph analysis once in each round of the driver."""
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self)
        result: T = self._analyses[analyse]
        return result

    def forget_analyses(self) -> None:
        """Start a new round."""
        self._analyses.clear()
        self.gate.start_round()

    def add_constant(self, value: ir.Value, graph: ir.Graph) -> ir.Value:
        """Store a new constant in `graph`. An equal small one, made before, is used instead."""
        tensor = value.const_value
        assert tensor is not None
        if not isinstance(tensor, MappedTensor):
            key = graph, tensors.outline(tensor)
            known = self._small_constants.get(key)
            if known is not None and known.is_initializer() and known.graph is graph:
                return known
            self._small_constants[key] = value
        graph.register_initializer(value)
        return value

    def is_literal(self, tensor: ir.TensorProtocol) -> bool:
        """Whether a Constant node of this opset can hold `tensor`."""
        signature = find_signature("", "Constant", self.opset.version)
        types = () if signature is None else signature.schema.outputs[0].types
        return kernels.type_name(tensor.dtype) in types

    def can_take_name(self, old: ir.Value, new: ir.Value) -> bool:
        """Whether `new` can become the graph output that `old` is, with no node in between."""
        producer = new.producer()
        return producer is not None and producer.graph is old.graph and not new.is_graph_output()

    def replace(self, old: ir.Value, new: ir.Value, *, is_fresh: bool = False) -> None:
        """Make everything that reads `old` read `new`. A fresh value also takes its name."""
        self.gate.note_replacement(old, new, is_fresh=is_fresh)
        for consumer, index in old.uses():
            walk.set_input(consumer, index, new)
            self.facts.disturb(consumer)
            self.touched.append(consumer)
        name = old.name
        assert name is not None
        if old.is_graph_output():
            graph = old.graph
            assert graph is not None
            if not self.can_take_name(old, new):
                new = self._copy_as_output(new, old)
            new.type, new.shape = old.type, old.shape
            self._positions[new] = self._take_positions(old, graph)
            for index in self._positions[new]:
                graph.outputs[index] = new
        elif not is_fresh:
            annotations.describe_like(new, old)
            if old.producer() is not None:
                self._rename_parameter(name, new.name or "")
            return
        annotations.take_over(new, old)
        self._rename_parameter(new.name or "", name)
        old.name = self.names.fresh("replaced")
        new.name = name

    def is_needed(self, value: ir.Value) -> bool:
        """Whether a node or the caller reads `value`, or an annotation names it as a parameter."""
        return walk.is_read(value) or value.name in self.analysis(_parameters)

    def _rename_parameter(self, old: str, new: str) -> None:
        parameters = self.analysis(_parameters)
        for entry in parameters.pop(old, ()):
            entry.update({role: new for role, name in entry.items() if name == old})
            parameters.setdefault(new, []).append(entry)

    def _take_positions(self, output: ir.Value, graph: ir.Graph) -> list[int]:
        """Where `graph` lists `output`. One search serves all its outputs, until some move."""
        found, outputs = self._positions.get(output), graph.outputs
        if not found or any(i >= len(outputs) or outputs[i] is not output for i in found):
            self._positions.update({value: [] for value in outputs})
            for index, value in enumerate(outputs):
                self._positions[value].append(index)
        return self._positions.pop(output)

    def _copy_as_output(self, source: ir.Value, output: ir.Value) -> ir.Value:
        """Outputs keep their names and are made in their own graph, which may take a node."""
        tensor = constant(source)
        if tensor is not None and not walk.is_read(source) and self.is_literal(tensor):
            node = ir.Node("", "Constant", [], [ir.AttrTensor("value", tensor)])
            node.outputs[0].const_value = tensor
        else:
            node = ir.Node("", "Identity", [source])
        node.name = self.names.fresh(node.op_type)
        node.outputs[0].name = node.name
        producer = output.producer()
        assert producer is not None
        assert producer.graph is not None
        producer.graph.insert_before(producer, node)
        self.facts.infer(node)
        self.release([source])
        return node.outputs[0]

    def is_dead(self, node: ir.Node) -> bool:
        """Whether nothing reads `node`. A custom operator may have effects, so it never is."""
        # The outputs of a wide Split lose their consumers in order, so the last is asked first.
        if any(map(self.is_needed, reversed(node.outputs))):
            return False
        return all(
            self.opset.signature(each) is not None
            or each in self.facts.promised
            or each.op_identifier() in self.model.functions
            for each in (node, *walk.inside(node))
        )

    def remove(self, node: ir.Node) -> None:
        """Remove a node that nothing reads, and whatever only it read."""
        self.release(self._detach(node))

    def release(self, values: Iterable[ir.Value]) -> None:
        """Drop those of `values` that nothing reads any more, and so on upwards."""
        pending = list(values)
        while pending:
            value = pending.pop()
            producer = value.producer()
            if producer is None:
                graph = value.graph
                is_unused = not value.is_graph_input() and not self.is_needed(value)
                if is_unused and graph is not None and value.name is not None:
                    del graph.initializers[value.name]
            elif producer.graph is not None and self.is_dead(producer):
                pending += self._detach(producer)

    def _detach(self, node: ir.Node) -> list[ir.Value]:
        """Unlink a node and those inside it; return the outer values that they read."""
        read = walk.reads(node)
        for each in (node, *walk.inside(node)):
            walk.clear_inputs(each)
            walk.unlink(each)
        return read


def _parameters(editor: Editor) -> dict[str, list[dict[str, str]]]:
    """For the name of each scale or zero point, the quantisation annotations that give it."""
    found: dict[str, list[dict[str, str]]] = {}
    for entry in annotations.quantisation_entries(editor.root):
        for name in entry.values():
            found.setdefault(name, []).append(entry)
    return found
