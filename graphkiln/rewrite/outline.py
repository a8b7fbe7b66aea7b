"""Move nodes into a local function, and leave a call in their place.

Weights are the call's inputs, so layers that differ in their weights alone share a function.
"""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence

import onnx_ir as ir

from graphkiln.model import composites, walk
from graphkiln.model.attributes import attribute_key

_MAX_NAME = 64


def in_order(root: ir.Node, members: Collection[ir.Node]) -> list[ir.Node]:
    """`members`, depth first from `root`: an order that depends on their structure alone."""
    done: dict[ir.Node, None] = {}
    path = [(root, iter(root.inputs))]
    while path:
        producers = map(walk.producer, path[-1][1])
        node = next((each for each in producers if each in members and each not in done), None)
        if node is None:
            done[path.pop()[0]] = None
        else:
            path.append((node, iter(node.inputs)))
    return list(done)


class Outliner:
    """Adds functions to one model, each body once."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._functions: dict[Hashable, ir.Function] = {}
        self._counts: dict[str, int] = {}
        self._ir_version = model.ir_version

    def outline(
        self,
        scope: ir.Graph,
        nodes: Sequence[ir.Node],
        stem: str,
        tags: Mapping[str, str] = {},
        first_inputs: Sequence[ir.Value] = (),
    ) -> ir.Node:
        """Replace `nodes`, which lie under the root graph `scope`, and return the call.

        They are as `in_order` gives them, and only the last has readers outside.
        """
        root, graph = nodes[-1], nodes[-1].graph
        assert graph is not None
        made = [value for node in nodes for value in node.outputs]
        read = dict.fromkeys((*first_inputs, *(v for node in nodes for v in node.inputs if v)))
        inner = set(made)
        inputs = [value for value in read if value not in inner]
        numbers = {value: number for number, value in enumerate((*inputs, *made))}
        imports = {**self._model.opset_imports, **scope.opset_imports}
        imports = {node.domain: imports.get(node.domain, 1) for node in nodes}
        key = (*tags.items(), *imports.items(), *(_node_key(node, numbers) for node in nodes))
        if key not in self._functions:
            body = _body(nodes, inputs, imports)
            self._functions[key] = self._add_function(stem, body, tags)
        scope.opset_imports.setdefault(composites.DOMAIN, 1)
        results = [value for value in root.outputs if value.name]
        for node in nodes:
            walk.dissolve(node)
        name = self._functions[key].name
        call = ir.Node(composites.DOMAIN, name, inputs, outputs=results, name=root.name or "")
        composites.keep_labels(call, nodes)
        graph.insert_before(root, call)
        for node in nodes:
            walk.unlink(node)
        return call

    def _add_function(self, stem: str, body: ir.Graph, tags: Mapping[str, str]) -> ir.Function:
        model = self._model
        name = stem = re.sub(r"\W+|^(?=\d)", "_", stem, flags=re.ASCII)[:_MAX_NAME]
        while (composites.DOMAIN, name, "") in model.functions:
            self._counts[stem] = self._counts.get(stem, 1) + 1
            name = f"{stem}_{self._counts[stem]}"
        function = ir.Function(composites.DOMAIN, name, graph=body, attributes=[])
        function.metadata_props.update(tags)
        if self._ir_version < composites.FUNCTIONS_IR_VERSION:
            function.metadata_props[composites.FORMER_IR_VERSION] = str(self._ir_version)
            model.ir_version = composites.FUNCTIONS_IR_VERSION
        model.functions[function.identifier()] = function
        model.opset_imports.setdefault(composites.DOMAIN, 1)
        return function


def _node_key(node: ir.Node, numbers: Mapping[ir.Value, int]) -> Hashable:
    settings = frozenset((a.name, a.type, attribute_key(a)) for a in node.attributes.values())
    inputs = tuple(value and numbers[value] for value in node.inputs)
    return node.op_identifier(), settings, inputs, tuple(bool(v.name) for v in node.outputs)


def _body(
    nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], imports: dict[str, int]
) -> ir.Graph:
    copies = {value: ir.Value(name=f"input_{number}") for number, value in enumerate(inputs)}
    parameters, body = list(copies.values()), []
    for node in nodes:
        for value in node.outputs:
            name = f"{node.op_type.lower()}_{len(copies)}" if value.name else ""
            copies[value] = ir.Value(name=name)
        body.append(
            ir.Node(
                node.domain,
                node.op_type,
                [value and copies[value] for value in node.inputs],
                node.attributes.values(),
                overload=node.overload,
                outputs=[copies[value] for value in node.outputs],
                name="",
            )
        )
    results = [value for value in body[-1].outputs if value.name]
    return ir.Graph(parameters, results, nodes=body, opset_imports=imports)
