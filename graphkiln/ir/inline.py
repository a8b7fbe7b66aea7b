"""Replace calls of local functions with their bodies.

The libraries' inliners make up new names for all inner nodes and values. This one gives back those
that outlining has noted, and works on weights that stay on disk.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence

import onnx_ir as ir

from graphkiln.ir import composites, walk
from graphkiln.ir.names import Names
from graphkiln.ir.operators import is_same_in
from graphkiln.ir.validate import GraphError, callers_first

Values = MutableMapping[ir.Value, ir.Value | None]


def is_ours(function: ir.Function) -> bool:
    """Whether it is a composite or a fusion group."""
    return function.domain == composites.DOMAIN


def inline(model: ir.Model, wanted: Callable[[ir.Function], bool] = lambda _: True) -> int:
    """Inline and remove the functions that are `wanted`, and return the number of calls."""
    chosen = {key: function for key, function in model.functions.items() if wanted(function)}
    if not chosen:
        return 0
    for key in chosen:
        del model.functions[key]
    count = sum(_Inliner(model, root, chosen).run() for root in walk.roots(model))
    gone = {function.domain for function in chosen.values()} - {""}
    gone -= {node.domain for node in walk.model_nodes(model)}
    for root in walk.roots(model):
        for domain in gone:
            root.opset_imports.pop(domain, None)
    former = [each.metadata_props.get(composites.FORMER_IR_VERSION, "") for each in chosen.values()]
    if not model.functions and model.ir_version == composites.FUNCTIONS_IR_VERSION:
        known = [int(each) for each in former if each in tuple("34567")]
        model.ir_version = min(known, default=model.ir_version)
    return count


def drop_unused_functions(model: ir.Model) -> None:
    """Remove the functions that no call leads to."""
    if model.functions:
        called = {node.op_identifier() for node in walk.nodes(model.graph)}
        for function in callers_first(model):
            if function.identifier() in called:
                called.update(node.op_identifier() for node in walk.nodes(function.graph))
            else:
                del model.functions[function.identifier()]


class _Inliner:
    def __init__(
        self,
        model: ir.Model,
        root: ir.Graph,
        functions: Mapping[ir.OperatorIdentifier, ir.Function],
    ) -> None:
        self._model, self._root, self._functions = model, root, functions
        self._names = Names(root)
        self._constants: dict[tuple[ir.Graph, ir.Value], ir.Value] = {}
        self._imported: set[ir.Function] = set()

    def run(self) -> int:
        # The last comes first, so calls within a call's own subgraphs are gone when it is copied.
        pending, count = list(walk.nodes(self._root)), 0
        while pending:
            call = pending.pop()
            if (function := self._functions.get(call.op_identifier())) is not None:
                for node in self._expand(call, function):
                    pending += [node, *walk.inside(node)]
                count += 1
        return count

    def _import_opsets(self, function: ir.Function) -> None:
        if function in self._imported:
            return
        self._imported.add(function)
        for node in walk.nodes(function.graph):
            own = function.opset_imports.get(
                node.domain, self._model.opset_imports.get(node.domain, 1)
            )
            outer = self._model.opset_imports.setdefault(node.domain, own)
            outer = self._root.opset_imports.setdefault(node.domain, outer)
            if not is_same_in(node.domain, node.op_type, own, outer):
                raise GraphError(
                    f"{function.name!r} uses {node.op_type} of opset {own}, which differs from "
                    f"that of the model's opset, {outer}"
                )

    def _expand(self, call: ir.Node, function: ir.Function) -> list[ir.Node]:
        graph, body = call.graph, list(function.graph)
        assert graph is not None
        if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
            raise GraphError(f"{walk.describe(call)} has more inputs or outputs than its function")
        self._import_opsets(function)
        values: Values = dict.fromkeys(function.inputs)
        values.update(zip(function.inputs, call.inputs, strict=False))
        for value in function.graph.initializers.values():
            if (graph, value) not in self._constants:
                self._constants[graph, value] = self._like(value)
                graph.register_initializer(self._constants[graph, value])
            values[value] = self._constants[graph, value]
        defaults = {a.name: a for a in function.attributes.values() if a.value is not None}
        passed, labels = {**defaults, **call.attributes}, composites.kept_labels(call, body)
        results, copies = walk.dissolve(call), []
        # The call's own values become the results, so that their names and consumers stay.
        for inner, outer in zip(function.outputs, results, strict=False):
            if outer.name and inner.producer() is not None and inner not in values:
                values[inner] = outer
            elif outer.name:
                copies.append((inner, outer))
        self._names.release(call)
        nodes = [self._copy(node, values, passed, labels.get(node)) for node in body]
        nodes += (ir.Node("", "Identity", [values[a]], outputs=[b], name="") for a, b in copies)
        graph.insert_before(call, nodes)
        for node in walk.inside(call):
            walk.dissolve(node)
        walk.unlink(call)
        return nodes

    def _like(self, value: ir.Value, name: str | None = None) -> ir.Value:
        name = self._names.claim(name or value.name) if value.name else ""
        return ir.Value(name=name, const_value=value.const_value)

    def _copy(
        self,
        node: ir.Node,
        values: Values,
        passed: Mapping[str, ir.Attr],
        label: composites.Label | None = None,
    ) -> ir.Node:
        inputs = [value and values.get(value, value) for value in node.inputs]
        attributes = [self._attribute(each, values, passed) for each in node.attributes.values()]
        outputs = []
        for index, value in enumerate(node.outputs):
            made = values.get(value) or self._like(value, label and label.outputs[index])
            values[value] = made
            outputs.append(made)
        name = label.name if label else node.name
        return ir.Node(
            node.domain,
            node.op_type,
            inputs,
            [each for each in attributes if each is not None],
            overload=node.overload,
            outputs=outputs,
            name=self._names.claim(name, is_node=True) if name else "",
            doc_string=(label.doc_string if label else node.doc_string) or None,
            metadata_props=dict(label.metadata if label else node.metadata_props),
        )

    def _attribute(
        self, attribute: ir.Attr, values: Values, passed: Mapping[str, ir.Attr]
    ) -> ir.Attr | None:
        name = attribute.name
        if attribute.ref_attr_name is not None:
            if (given := passed.get(attribute.ref_attr_name)) is None:
                return None
            # A graph that the caller gave reads the caller's values.
            attribute, values = given, {}
        if attribute.is_ref():
            return ir.Attr(name, attribute.type, None, attribute.ref_attr_name)
        if attribute.type == ir.AttributeType.GRAPH:
            return ir.AttrGraph(name, self._subgraph(attribute.value, values, passed))
        if attribute.type == ir.AttributeType.GRAPHS:
            return ir.AttrGraphs(name, [self._subgraph(g, values, passed) for g in attribute.value])
        return ir.Attr(name, attribute.type, attribute.value)

    def _subgraph(self, graph: ir.Graph, values: Values, passed: Mapping[str, ir.Attr]) -> ir.Graph:
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values())):
            values[value] = self._like(value)
        nodes = [self._copy(node, values, passed) for node in graph]

        def copies(originals: Sequence[ir.Value]) -> list[ir.Value]:
            made = [values[value] or value for value in originals]
            for old, new in zip(originals, made, strict=True):
                new.type, new.shape = old.type, old.shape
            return made

        initializers = copies(list(graph.initializers.values()))
        ends = copies(graph.inputs), copies(graph.outputs)
        return ir.Graph(*ends, nodes=nodes, initializers=initializers, name=graph.name)
