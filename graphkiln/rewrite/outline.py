"""Move nodes into a local function, and leave a call in their place.

Weights are the call's inputs, so layers that differ in their weights alone share a function.
"""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence

import onnx_ir as ir

from graphkiln.ir import composites, walk
from graphkiln.ir.attributes import attribute_key

_MAX_NAME = 64

Slot = tuple[ir.Node, int]
"""One input of a node."""
Sources = tuple[int | None, ...]
"""For each input of a node: `n` for the function's parameter n, or `~n` for its n-th own value."""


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
        parameters: Sequence[Sequence[Slot]] | None = None,
    ) -> ir.Node:
        """Replace `nodes`, which lie under the root graph `scope`, and return the call.

        They are as `in_order` gives them, and only the last has consumers outside. Given
        `parameters`, each further input gets one of its own. Otherwise each tensor gets one.
        """
        root, graph = nodes[-1], nodes[-1].graph
        assert graph is not None
        inputs, wiring = _wire(nodes, parameters)
        imports = {**self._model.opset_imports, **scope.opset_imports}
        imports = {node.domain: imports.get(node.domain, 1) for node in nodes}
        key = (*tags.items(), *imports.items(), len(inputs), *map(_node_key, nodes, wiring))
        if key not in self._functions:
            body = _body(nodes, len(inputs), wiring, imports)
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


def _wire(
    nodes: Sequence[ir.Node], parameters: Sequence[Sequence[Slot]] | None
) -> tuple[list[ir.Value | None], list[Sources]]:
    """The call's inputs, and where each node's come from."""
    made = {value: number for number, value in enumerate(v for n in nodes for v in n.outputs)}
    inputs = [node.inputs[index] for (node, index), *_ in parameters or ()]
    places: dict[Hashable, int] = {}
    for number, slots in enumerate(parameters or ()):
        places = dict.fromkeys(slots, number) | places

    def source(node: ir.Node, index: int) -> int | None:
        value = node.inputs[index]
        if value is None or value in made:
            return None if value is None else ~made[value]
        key = value if parameters is None else (node, index)
        if places.setdefault(key, len(inputs)) == len(inputs):
            inputs.append(value)
        return places[key]

    return inputs, [tuple(source(node, i) for i in range(len(node.inputs))) for node in nodes]


def _node_key(node: ir.Node, sources: Sources) -> Hashable:
    attributes = frozenset((a.name, a.type, attribute_key(a)) for a in node.attributes.values())
    return node.op_identifier(), attributes, sources, tuple(bool(v.name) for v in node.outputs)


def _body(
    nodes: Sequence[ir.Node], count: int, wiring: Sequence[Sources], imports: dict[str, int]
) -> ir.Graph:
    inputs = [ir.Value(name=f"input_{number}") for number in range(count)]
    made: list[ir.Value] = []
    body = []
    for node, sources in zip(nodes, wiring, strict=True):
        operands = [None if n is None else inputs[n] if n >= 0 else made[~n] for n in sources]
        outputs = [
            ir.Value(name=f"{node.op_type.lower()}_{count + number}" if value.name else "")
            for number, value in enumerate(node.outputs, len(made))
        ]
        made += outputs
        attributes = node.attributes.values()
        body.append(
            ir.Node(node.domain, node.op_type, operands, attributes, outputs=outputs, name="")
        )
    results = [value for value in body[-1].outputs if value.name]
    return ir.Graph(inputs, results, nodes=body, opset_imports=imports)
