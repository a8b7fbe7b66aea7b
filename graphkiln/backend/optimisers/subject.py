"""A graph as ONNX Runtime's optimisers will see it, and what guards ask about it."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from graphkiln.analysis.exactness import Change, Exactness
from graphkiln.analysis.shapes import Facts, dims
from graphkiln.analysis.shapes.dims import Dim
from graphkiln.analysis.shapes.fact import UNKNOWN, Fact, Shape, of_input
from graphkiln.ir import protos, walk
from graphkiln.ir.load import load
from graphkiln.ir.operators import MEASURING, Opset, constant, is_random
from graphkiln.ir.read import read_proto
from graphkiln.ir.tensors import Array
from graphkiln.rewrite.prepare import flatten

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
"""The types whose precision fused kernels and their float attributes keep."""

_DOMAINS = ("", "com.microsoft")


class Subject:
    """The model at `path`, with its functions inlined. Each analysis runs once a guard needs it."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self._path = path
        self.model = flatten(load(path, scratch)).model
        self._opset = Opset(self.model.opset_imports)
        self._by_operator: defaultdict[str, list[ir.Node]] = defaultdict(list)
        for node in walk.nodes(self.model.graph):
            if node.domain in _DOMAINS:
                self._by_operator[node.op_type].append(node)

    def nodes(self, *operators: str) -> list[ir.Node]:
        """The nodes of these operators, those in subgraphs included."""
        return [node for operator in operators for node in self._by_operator[operator]]

    def attribute(self, node: ir.Node, name: str) -> Any:
        """An attribute of a standard operator, or the input that plays its part."""
        return self._opset.attribute(node, name)

    def fact(self, value: ir.Value | None) -> Fact:
        """What is proven about `value`."""
        return self._proven.of(value)

    def believed(self, value: ir.Value | None) -> Shape | None:
        """The shape that ONNX Runtime may take `value` to have, since it trusts declarations."""
        return self._believed.of(value).shape

    def seem_alike(self, a: ir.Value | None, b: ir.Value | None) -> bool:
        """Whether ONNX Runtime may take the two for equal along their last axes, without proof."""
        shapes = self.fact(a).shape, self.fact(b).shape
        if shapes[0] is not None and shapes[0] == shapes[1]:
            return False
        if (first := self.believed(a)) is None or (second := self.believed(b)) is None:
            return False
        axes = range(-min(len(first), len(second)), 0)
        unproven = [
            axis
            for axis in axes
            if shapes[0] is None or shapes[1] is None or shapes[0][axis] != shapes[1][axis]
        ]
        return all(first[axis] == second[axis] for axis in unproven) and any(
            isinstance(first[axis], int) or first[axis] in self._doubtful for axis in unproven
        )

    def shows(self, node: ir.Node, change: Change = Change.ROUNDING) -> bool:
        """Whether such a change in the node's result may be seen."""
        return self._exactness.shows(change, node.outputs[0])

    def is_fixed(self, value: ir.Value | None) -> bool:
        """Whether `value` is a constant, or becomes one when ONNX Runtime folds constants."""
        return constant(value) is not None or walk.producer(value) in self.foldable

    @functools.cached_property
    def foldable(self) -> dict[ir.Node, None]:
        """The nodes that ONNX Runtime may replace with their results, in order."""
        found: dict[ir.Node, None] = {}
        for node in walk.nodes(self.model.graph):
            given = (value for value in node.inputs if value is not None)
            if node.domain not in _DOMAINS or (is_random(node) and node.op_type != "Dropout"):
                continue
            if node.op_type == "DequantizeLinear":  # It is left for the integer kernels.
                continue
            if all(constant(value) is not None or value.producer() in found for value in given) or (
                node.op_type in MEASURING and self._seems_static(node)
            ):
                found[node] = None
        return found

    def _seems_static(self, node: ir.Node) -> bool:
        shape = self.believed(node.inputs[0])
        ends = (node.attributes.get_int(name) for name in ("start", "end"))
        return shape is not None and all(isinstance(size, int) for size in shape[slice(*ends)])

    @functools.cached_property
    def _exactness(self) -> Exactness:
        return Exactness(self.model, self._proven)

    @functools.cached_property
    def _doubtful(self) -> set[Dim]:
        """The names of axes that promise what nothing checks. Those that we gave are proven."""
        read = (value for value in _ends(self.model.graph) if walk.consumer_count(value))
        return self.shared_names | {size for value in read for size in _named(value)}

    @functools.cached_property
    def shared_names(self) -> set[Dim]:
        """The names that several axes of the inputs have."""
        counts = Counter(size for value in self.model.graph.inputs for size in _named(value))
        return {size for size, count in counts.items() if count > 1}

    @functools.cached_property
    def _proven(self) -> Facts:
        graph = self.model.graph
        of_inputs = {
            _name(size.value): known
            for value in graph.inputs
            for size, known in zip(value.shape or (), of_input(value).shape or (), strict=False)
            if isinstance(size, ir.SymbolicDim)
        }

        def size(value: ir.Value, axis: int, name: Dim) -> Dim:
            is_doubtful = name in self._doubtful
            return dims.atom("axis", value, axis) if is_doubtful else of_inputs.get(name, name)

        return self._inferred(Facts.of_model(self.model), size)

    @functools.cached_property
    def _believed(self) -> Facts:
        inputs = [_as_declared(of_input(value), value) for value in self.model.graph.inputs]
        facts = _Credulous(self.model, self.model.graph, inputs)
        return self._inferred(facts, lambda value, axis, name: name)

    def _inferred(self, facts: Facts, size: Callable[[ir.Value, int, Dim], Dim]) -> Facts:
        """Operators outside the standard have the outputs that were declared as they were made."""

        def promise(value: ir.Value) -> Fact:
            declared = self._declared.get(value.name or "")
            if declared is None or not declared.elem_type:
                return UNKNOWN
            shape = tuple(
                each.dim_value
                if each.HasField("dim_value")
                else size(value, axis, _name(each.dim_param))
                if each.dim_param
                else dims.atom("axis", value, axis)
                for axis, each in enumerate(declared.shape.dim)
            )
            has_shape = declared.HasField("shape")
            return Fact(ir.DataType(declared.elem_type), shape if has_shape else None)

        for node in walk.nodes(self.model.graph):
            if self._opset.signature(node) is None:
                facts.promised[node] = list(map(promise, node.outputs))
        facts.infer_graph(self.model.graph)
        return facts

    @functools.cached_property
    def _declared(self) -> dict[str, onnx.TypeProto.Tensor]:
        bodies = protos.bodies(read_proto(self._path))
        return {each.name: each.type.tensor_type for body in bodies for each in body.value_info}


class _Credulous(Facts):
    """Takes the declared shapes of outputs, and of subgraphs' inputs, at their word."""

    def of(self, value: ir.Value | None) -> Fact:
        fact = super().of(value)
        is_end = value is not None and (value.is_graph_output() or value.is_graph_input())
        return _as_declared(fact, value) if value is not None and is_end else fact


def _as_declared(fact: Fact, value: ir.Value) -> Fact:
    if value.shape is None or not fact.is_tensor or fact.rank not in (None, len(value.shape)):
        return fact
    inferred = fact.shape or [dims.atom("axis", value, axis) for axis in range(len(value.shape))]

    def merged(known: Dim, declared: int | ir.SymbolicDim) -> Dim:
        if isinstance(known, int):
            return known
        if isinstance(declared, int):
            return declared if declared >= 0 else known
        return _name(declared.value) if declared.value else known

    return fact._replace(shape=tuple(map(merged, inferred, value.shape)))


def _ends(graph: ir.Graph) -> Iterator[ir.Value]:
    for each in walk.graphs(graph):
        yield from each.outputs
        yield from () if each is graph else each.inputs


def _name(text: str | None) -> Dim:
    return dims.atom("name", text)


def _named(value: ir.Value) -> list[Dim]:
    sizes = (size for size in value.shape or () if isinstance(size, ir.SymbolicDim))
    return [_name(size.value) for size in sizes if size.value]


def source(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """The node that makes `value`, if it is one of `operators`."""
    node = walk.producer(value)
    return node if node is not None and node.op_type in operators else None


def readers(node: ir.Node, *operators: str) -> list[ir.Node]:
    """Those of `operators` that read the node's first output."""
    return [each for each in node.outputs[0].consumers() if each.op_type in operators]


def follower(node: ir.Node, *operators: str) -> ir.Node | None:
    """The only reader of the node's first output, if it is one of `operators`."""
    found = walk.sole_consumer(node.outputs[0])
    return found if found is not None and found.op_type in operators else None


def other_operand(node: ir.Node, before: ir.Node) -> ir.Value | None:
    """The operand of a binary operator that does not come from the node `before` it."""
    return node.inputs[node.inputs[0] is before.outputs[0]]


def numbers(value: ir.Value | None) -> Array | None:
    """The elements of a constant."""
    tensor = constant(value)
    return None if tensor is None else tensor.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """The element of a constant that has just one."""
    tensor = constant(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None
