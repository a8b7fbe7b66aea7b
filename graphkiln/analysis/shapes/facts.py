"""The facts about every value under one graph, kept current node by node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphkiln.analysis.shapes import dims, extensions, standard
from graphkiln.analysis.shapes.fact import UNKNOWN, Fact, declared_type, join, of_input, of_tensor
from graphkiln.analysis.shapes.site import DECLINED, TRANSFERS, Site
from graphkiln.ir import walk
from graphkiln.ir.operators import Opset, constant


class Facts:
    """Infers on demand. A rewrite keeps values the same, so old facts stay true after it."""

    def __init__(self, model: ir.Model, root: ir.Graph, inputs: Sequence[Fact]) -> None:
        self.model = model
        self.root = root
        self.opset = Opset({**model.opset_imports, **root.opset_imports})
        self.loop_depth = 0
        self.calls: dict[ir.Node, Facts] = {}
        """For each call of a local function, the facts inside that call."""
        self.promised: dict[ir.Node, list[Fact]] = {}
        """For operators outside the standard, what was known of their outputs as they were made."""
        self._facts: dict[ir.Value, Fact] = dict(zip(root.inputs, inputs, strict=True))
        self._inferred_from: dict[ir.Node, tuple[Fact, ...]] = {}

    @classmethod
    def of_model(cls, model: ir.Model, shapes: Mapping[str, Sequence[int]] = {}) -> Facts:
        """Start on the main graph, with the inputs in `shapes` fixed. Nothing is inferred yet."""
        inputs = []
        for value in model.graph.inputs:
            fact, shape = of_input(value), shapes.get(value.name or "")
            inputs.append(fact if shape is None else fact._replace(shape=tuple(shape)))
        return cls(model, model.graph, inputs)

    @classmethod
    def inferred(cls, model: ir.Model) -> Facts:
        """All that is known in the main graph."""
        facts = cls.of_model(model)
        facts.infer_graph(model.graph)
        return facts

    @classmethod
    def of_function(cls, function: ir.Function, callers: Sequence[Facts]) -> Facts:
        """Start on a function's body, with what all of its calls have in common."""
        calls = [
            inner
            for caller in callers
            for node, inner in caller.calls.items()
            if inner.root is function.graph and node.graph is not None
        ]
        inputs = [
            _detached(join([call.of(value) for call in calls], value), value) if calls else UNKNOWN
            for value in function.inputs
        ]
        return cls(callers[0].model, function.graph, inputs)

    def of(self, value: ir.Value | None) -> Fact:
        """What is known about `value`."""
        if value is None:
            return UNKNOWN
        fact = self._facts.get(value)
        if fact is None:
            tensor = constant(value)
            fact = self._facts[value] = UNKNOWN if tensor is None else of_tensor(tensor)
        return fact

    def assume(self, facts: Mapping[ir.Value, Fact]) -> None:
        """State what the inputs of a subgraph are."""
        self._facts.update(facts)

    def disturb(self, node: ir.Node) -> None:
        """Note that an input of `node` was replaced, perhaps by a constant that tells more."""
        self._inferred_from.pop(node, None)

    def infer_graph(self, graph: ir.Graph) -> None:
        """Bring the facts about everything in `graph` up to date."""
        for node in graph:
            self.infer(node)

    def infer(self, node: ir.Node) -> None:
        """Bring the facts about the outputs of `node` up to date with those about its inputs."""
        inputs = tuple(map(self.of, node.inputs))
        if self._inferred_from.get(node) == inputs:
            return
        if not walk.subgraphs(node):  # Subgraphs also depend on what they capture.
            self._inferred_from[node] = inputs
        results = self._transfer(Site(self, node, inputs))
        for index, value in enumerate(node.outputs):
            fact = results[index] if index < len(results) else UNKNOWN
            if any(isinstance(size, int) and size < 0 for size in fact.shape or ()):
                fact = Fact(fact.dtype)  # The node fails whenever it runs.
            if (tensor := constant(value)) is not None:
                fact = of_tensor(tensor)
            elif fact.dtype is None and value.type is not None:
                declared = declared_type(value)
                fact = fact._replace(dtype=declared.dtype, is_tensor=declared.is_tensor)
            self._facts[value] = fact

    def _transfer(self, site: Site) -> list[Fact]:
        node = site.node
        if node in self.promised:
            return self.promised[node]
        signature = self.opset.signature(node)
        if signature is None:
            if (function := self.model.functions.get(node.op_identifier())) is not None:
                return self._call(site, function)
            return extensions.infer(site) or self._opaque(node)
        if not node.domain and node.op_type in TRANSFERS:
            try:
                results = TRANSFERS[node.op_type](site)
            except DECLINED:
                pass
            else:
                return [results] if isinstance(results, Fact) else results
            return self._opaque(node) or standard.infer(site, signature, sizes=False)
        return self._opaque(node) or standard.infer(site, signature, sizes=True)

    def _opaque(self, node: ir.Node) -> list[Fact]:
        """Infer inside the node's subgraphs, if it has any, knowing nothing of how they are run."""
        graphs = walk.subgraphs(node)
        for graph in graphs:
            self.assume({value: declared_type(value) for value in graph.inputs})
            self.infer_graph(graph)
        return [UNKNOWN] if graphs else []

    def _call(self, site: Site, function: ir.Function) -> list[Fact]:
        given = site.inputs[: len(function.inputs)]
        inputs = given + (UNKNOWN,) * (len(function.inputs) - len(given))
        # Atoms are keyed by the body's values, which all calls share: none may enter or leave.
        inner = Facts(self.model, function.graph, list(map(_detached, inputs, function.inputs)))
        inner.infer_graph(function.graph)
        self.calls[site.node] = inner
        outer_sizes = {
            inside: outside
            for value, fact in zip(function.inputs, inputs, strict=True)
            for inside, outside in zip(inner.of(value).shape or (), fact.shape or (), strict=True)
        }
        return [
            _detached(inner.of(inside), outside, outer_sizes)
            for inside, outside in zip(function.outputs, site.node.outputs, strict=False)
        ]


def _detached(fact: Fact, value: ir.Value, known: Mapping[dims.Dim, dims.Dim] = {}) -> Fact:
    """Restate `fact` about `value` without its atoms, translating those that are `known`."""
    if fact.shape is None:
        return fact
    shape = (
        size if isinstance(size, int) else known.get(size, dims.atom("axis", value, axis))
        for axis, size in enumerate(fact.shape)
    )
    return Fact(fact.dtype, tuple(shape))
