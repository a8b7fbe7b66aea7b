"""Trace the nodes and tensors of a session graph back to those that the user knows.

ONNX Runtime's optimiser keeps the name of a fused node's output, or of one of its nodes, with a
suffix at most. A node that has neither belongs to whatever reads it.
"""

import contextlib
import re
from collections.abc import Container
from typing import NamedTuple

import onnx_ir as ir

from graphkiln.errors import GraphkilnError
from graphkiln.ir import composites, inline, walk
from graphkiln.ir.load import Loaded
from graphkiln.ir.names import Names
from graphkiln.rewrite import prepare

_SUFFIX = re.compile(r"(_token_\d+|_nchwc|/again_\d+|/lowered_\d+)+$")


class Origin(NamedTuple):
    """A node of the portable graph, with its functions inlined."""

    name: str
    operator: str
    output: str
    composite: str | None = None
    """The name of the pattern that it was matched by."""
    call: str | None = None
    """The node that stands for that match."""
    parent: "Origin | None" = None
    """The node whose subgraph it is in."""
    default: str | None = None
    """An input that it reads, and that has a default value."""


def _name_nodes(graph: ir.Graph) -> None:
    names, seen = Names(graph), set[str]()
    for node in walk.nodes(graph):
        if not node.name or node.name in seen:
            node.name = names.claim(
                node.name or walk.first_output(node) or node.op_type, is_node=True
            )
        seen.add(node.name)


def with_ours_alone(loaded: Loaded) -> Loaded:
    """Inline all functions but composites and fusion groups, and give each node its own name."""
    with contextlib.suppress(GraphkilnError):  # ONNX Runtime inlines what we cannot.
        loaded = prepare.flatten(loaded, lambda function: not inline.is_ours(function))
    _name_nodes(loaded.model.graph)
    return loaded


class Origins:
    """Inlines all functions of `loaded`, which gives the same names whenever it is done."""

    def __init__(self, loaded: Loaded) -> None:
        model = self.model = with_ours_alone(loaded).model
        inline.inline(
            model, lambda f: inline.is_ours(f) and composites.COMPOSITE not in f.metadata_props
        )
        calls = []
        for call in walk.nodes(model.graph):
            if (function := model.functions.get(call.op_identifier())) and inline.is_ours(function):
                composite = function.metadata_props[composites.COMPOSITE]
                calls.append((composite, call.name, {*call.inputs}, [*call.outputs]))
        inline.inline(model, inline.is_ours)
        _name_nodes(model.graph)
        members: dict[ir.Node, tuple[str, str | None]] = {}
        for composite, name, operands, pending in calls:
            while pending:
                value = pending.pop()
                if value not in operands and (node := value.producer()) and node not in members:
                    members[node] = composite, name
                    pending += walk.reads(node)
        self.nodes: dict[str, Origin] = {}
        self._tensors: dict[str | None, Origin] = {}
        self._add(model.graph, members, None)

    def _add(
        self, graph: ir.Graph, members: dict[ir.Node, tuple[str, str | None]], parent: Origin | None
    ) -> None:
        for node in graph:
            composite, call = members.get(node, (None, None))
            origin = Origin(
                node.name or "", node.op_type, walk.first_output(node), composite, call, parent
            )
            defaults = (v for v in node.inputs if v and v.is_initializer() and v.is_graph_input())
            origin = origin._replace(default=next((value.name for value in defaults), None))
            self.nodes[origin.name] = origin
            self._tensors |= {value.name: origin for value in node.outputs if value.name}
            for subgraph in walk.subgraphs(node):
                self._add(subgraph, members, origin)

    def producer_of(self, tensor: str) -> Origin | None:
        """The node that makes a tensor of the portable graph."""
        return self._tensors.get(tensor)

    def trace(self, graph: ir.Graph) -> dict[ir.Node, Origin]:
        """The origin of each node under `graph` that has one."""
        found: dict[ir.Node, Origin] = {}
        for node in reversed(list(walk.nodes(graph))):
            name = node.name or ""
            clues = [self.nodes.get(name), *(self._tensors.get(v.name) for v in node.outputs)]
            clues.append(self.nodes.get(_SUFFIX.sub("", name)))
            clues += (found.get(consumer) for v in node.outputs for consumer in walk.consumers(v))
            if origin := next(filter(None, clues), None):
                found[node] = origin
        for node in walk.nodes(graph):
            for inner in walk.inside(node) if node in found else ():
                found.setdefault(inner, found[node])
        return found


def tensor_origins(graph: ir.Graph, known: Container[str]) -> dict[str, str]:
    """For each tensor that nodes make: the one among `known` that it is, or first leads to."""
    found: dict[str, str] = {}
    for node in reversed(list(graph)):
        for value in node.outputs:
            name = value.name or ""
            own = [name, _SUFFIX.sub("", name)]
            own += [_SUFFIX.sub("", node.name or "")] if node.domain.endswith("nchwc") else []
            later = (found.get(v.name or "") for r in walk.consumers(value) for v in r.outputs)
            found[name] = next((n for n in own if n in known), None) or next(
                filter(None, later), name
            )
    return found
