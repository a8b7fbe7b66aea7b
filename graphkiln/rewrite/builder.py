"""What a rule works with: the facts about its match, and a way to describe the replacement."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Fact, Shape
from graphkiln.analysis.shapes.site import Site, Undecided
from graphkiln.ir import annotations, walk
from graphkiln.ir.operators import RUNTIME, Signature, constant, find_signature
from graphkiln.ir.tensors import Array
from graphkiln.rewrite import support
from graphkiln.rewrite.editor import Editor

Operand = ir.Value | Array | np.generic | None

# These only move elements, so where the type is unknown they are taken to run on it.
_ANY_TYPE = frozenset(
    {"Concat", "Gather", "Identity", "Reshape", "Shape", "Slice", "Split", "Squeeze", "Transpose"}
    | {"Unsqueeze", "SequenceConstruct"}
)
# Tools that quantise or place a model are told of these by name.
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Builder:
    """Collects new nodes, which enter the graph only if the rule returns a replacement.

    `g.Relu(x)` makes a node. Its keywords become attributes or constant inputs, whichever
    the graph's opset wants. Asking for something that is not known, or for an operator that the
    opset lacks or the CPU cannot run, raises `Undecided`, and the rule does not fire.
    """

    def __init__(self, editor: Editor, root: ir.Node, matched: Sequence[ir.Node]) -> None:
        self.editor = editor
        self.opset = editor.opset
        self.changes = editor.changes
        """How the replacement may differ in floating point."""
        self._facts = editor.facts
        self._root = root
        self._matched = matched
        self._nodes: list[ir.Node] = []
        self._constants: list[ir.Value] = []
        self._originals: dict[ir.Node, ir.Node] = {}
        self._branch: ir.Graph | None = None

    @property
    def made(self) -> Sequence[ir.Node]:
        """The nodes made so far."""
        return self._nodes

    def fact(self, value: ir.Value | None) -> Fact:
        """All that is known about `value`."""
        return self._facts.of(value)

    def shape(self, value: ir.Value | None) -> Shape:
        """The shape of `value`."""
        shape = self._facts.of(value).shape
        if shape is None:
            raise Undecided
        return shape

    def rank(self, value: ir.Value | None) -> int:
        """The number of axes of `value`."""
        return len(self.shape(value))

    def dtype(self, value: ir.Value | None) -> ir.DataType:
        """The element type of `value`."""
        dtype = self._facts.of(value).dtype
        if dtype is None:
            raise Undecided
        return dtype

    def array(self, value: ir.Value | None) -> Array:
        """The data of a constant."""
        tensor = constant(value)
        if tensor is None:
            raise Undecided
        return tensor.numpy()

    def attribute(self, node: ir.Node, name: str) -> Any:
        """A constant attribute of `node`; its default, or None, if it is left out."""
        value = self.opset.attribute(node, name)
        if value is RUNTIME:
            raise Undecided
        return value

    def made_by(self, value: ir.Value | None, *op_types: str) -> ir.Node | None:
        """The producer of `value`, if it is a standard operator: one of `op_types`, or any."""
        node = walk.producer(value)
        if node is None or (op_types and node.op_type not in op_types):
            return None
        return node if self.opset.is_plain(node) else None

    def site(self, node: ir.Node) -> Site:
        """`node` as shape inference sees it."""
        return Site(self._facts, node, tuple(map(self._facts.of, node.inputs)))

    def has(self, op_type: str) -> bool:
        """Whether the graph's opset has this operator."""
        return find_signature("", op_type, self.opset.version) is not None

    def constant(self, data: Any, like: ir.Value | None = None) -> ir.Value:
        """A new constant, with the element type of `like` if that is given."""
        array = np.asarray(data, None if like is None else self.dtype(like).numpy())
        tensor = self.editor.scratch.tensor(array)
        # A function has no initializers: its constants are saved as Constant nodes.
        if self.editor.root is not self.editor.model.graph and not self.editor.is_literal(tensor):
            raise Undecided
        value = ir.Value(name=self.editor.names.fresh("constant"), const_value=tensor)
        self._constants.append(value)
        return value

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return lambda *operands, **attributes: self.node(op_type, operands, attributes).outputs[0]

    def like(self, node: ir.Node, *operands: Operand, **attributes: Any) -> ir.Value:
        """A copy of `node` with other operands, and with `attributes` in place of its own."""
        kept = [attribute for name, attribute in node.attributes.items() if name not in attributes]
        return self.node(node.op_type, operands, attributes, kept=kept, like=node).outputs[0]

    def node(
        self,
        op_type: str,
        operands: Sequence[Operand],
        attributes: dict[str, Any],
        *,
        outputs: int = 1,
        kept: Sequence[ir.Attr] = (),
        like: ir.Node | None = None,
    ) -> ir.Node:
        """Make a standard operator's node."""
        signature = find_signature("", op_type, self.opset.version)
        if signature is None:
            raise Undecided
        inputs = list(map(self._value_of, operands))
        spelled = [*kept, *self._spell(signature, attributes, inputs)]
        while inputs and inputs[-1] is None:
            inputs.pop()
        dtypes = [self._facts.of(value).dtype for value in inputs]
        is_proven = any(op_type == each.op_type for each in self._matched) or (
            op_type in _ANY_TYPE and not any(dtypes[:1])
        )
        if not is_proven and not support.runs(signature, self.opset.version, dtypes):
            raise Undecided
        if len(inputs) < signature.schema.min_input:
            raise Undecided
        node = ir.Node("", op_type, inputs, spelled, num_outputs=outputs)
        if like is not None:
            self._originals[node] = like
        return self._add(node, like.name if like and like.name else op_type)

    def extension(
        self,
        domain: str,
        op_type: str,
        operands: Sequence[Operand],
        result: Fact,
        **attributes: Any,
    ) -> ir.Value:
        """Make one of ONNX Runtime's own operators, of whose output `result` is known."""
        inputs = list(map(self._value_of, operands))
        while inputs[-1] is None:
            inputs.pop()
        node = ir.Node(domain, op_type, inputs, ir.convenience.convert_attributes(attributes))
        self._facts.promised[node] = [result]
        return self._add(node, op_type).outputs[0]

    def choose(
        self, condition: ir.Value, then: Callable[[], ir.Value], otherwise: Callable[[], ir.Value]
    ) -> ir.Value:
        """Make an If. Each function makes the nodes of its branch, and returns the last value."""
        branches = {}
        for name, make in (("then_branch", then), ("else_branch", otherwise)):
            start = len(self._nodes)
            result = make()
            result.type = ir.TensorType(self.dtype(result))
            branches[name] = ir.Graph([], [result], nodes=self._nodes[start:], name=name)
            del self._nodes[start:]
        node = ir.Node("", "If", [condition], ir.convenience.convert_attributes(branches))
        return self._add(node, "If").outputs[0]

    def _value_of(self, operand: Operand) -> ir.Value | None:
        return self.constant(operand) if isinstance(operand, np.ndarray | np.generic) else operand

    def _add(self, node: ir.Node, name: str) -> ir.Node:
        node.name = self.editor.names.fresh(name)
        for value in node.outputs:
            value.name = self.editor.name_for(node, self._root)
        self._nodes.append(node)
        self._facts.infer(node)
        return node

    def _spell(
        self, signature: Signature, attributes: dict[str, Any], inputs: list[ir.Value | None]
    ) -> list[ir.Attr]:
        """Return those that this opset spells as attributes, and put the others among `inputs`."""
        spelled = []
        for name, value in attributes.items():
            if value is None:
                continue
            name = signature.spelling(name)
            if name in signature.attribute_types:
                kind = signature.attribute_types[name]
                spelled.append(ir.convenience.convert_attribute(name, value, kind))
            elif name in signature.inputs:
                index = signature.inputs[name]
                inputs += [None] * (index + 1 - len(inputs))
                formals = signature.schema.inputs
                is_data = index > 0 and formals[index].type_str == formals[0].type_str
                data = value if is_data else np.asarray(value, np.int64)
                inputs[index] = self.constant(data, like=inputs[0] if is_data else None)
            else:
                raise Undecided
        return spelled

    def inline(self, branch: ir.Graph) -> list[ir.Value]:
        """Take over the nodes of one of the root's subgraphs, and return its outputs."""
        self._branch = branch
        return list(branch.outputs)

    def commit(self, replacements: Sequence[ir.Value | None]) -> list[ir.Node]:
        """Put the new nodes in, redirect the root's consumers, and return those nodes."""
        editor, root, graph = self.editor, self._root, self._root.graph
        assert graph is not None
        stored = {value: editor.add_constant(value, graph) for value in self._constants}
        for value, same in stored.items():
            if same is not value:
                for consumer, index in value.uses():
                    walk.set_input(consumer, index, same)
        made = {value for node in self._nodes for value in node.outputs}
        fresh = made | {value for value, same in stored.items() if same is value}
        nodes = [*self._take_branch(graph), *self._nodes]
        graph.insert_before(root, nodes)
        for old, new in zip(root.outputs, replacements, strict=False):
            if new is not None and editor.is_needed(old):
                editor.replace(old, stored.get(new, new), is_fresh=new in fresh)
                fresh.discard(new)
        editor.remove(root)
        editor.release([*(node.outputs[0] for node in nodes), *stored.values()])
        self._hand_down(replacements)
        return nodes

    def _hand_down(self, replacements: Sequence[ir.Value | None]) -> None:
        """Give the new nodes the names and the descriptions of those that they stand for.

        A copy stands for its original, and another node for one of its own type that is gone. The
        last node absorbs the rest, and if it stands for none yet, is named after their layer.
        """
        made = [node for node in self._nodes if node.graph is not None]
        known = (self._root, *self._matched, *self._originals.values())
        gone = {node: None for node in known if node.graph is None}
        last = next((node for node in map(walk.producer, replacements) if node in made), None)
        for node in sorted(made, key=lambda each: (each not in self._originals, each is last)):
            kinds = [node.op_type, *((*_LAYERS, self._root.op_type) if node is last else ())]
            alike = (each for kind in kinds for each in gone if each.op_type == kind)
            if (original := self._originals.get(node) or next(alike, None)) is None:
                continue
            annotations.absorb(node, original)
            if original in gone:
                del gone[original]
                node.name = original.name or node.name
        for node in gone:
            if last is not None:
                annotations.absorb(last, node)

    def discard(self) -> None:
        """Forget the new nodes, which still count as consumers of their inputs."""
        for node in self._nodes:
            for each in (node, *walk.inside(node)):
                walk.clear_inputs(each)

    def _take_branch(self, graph: ir.Graph) -> list[ir.Node]:
        branch = self._branch
        if branch is None:
            return []
        for value in branch.outputs:
            value.shape = None
        branch.outputs.clear()
        for name in list(branch.initializers):
            value = branch.initializers.pop(name)
            value.type = None  # The tensor says it.
            graph.register_initializer(value)
        nodes = list(branch)
        for node in nodes:
            walk.unlink(node)
        return nodes
