"""Simplify If nodes. The bodies of If, Loop and Scan get every other rule from the engine."""

from collections.abc import Iterator

import onnx_ir as ir

from graphkiln.ir import annotations, walk
from graphkiln.ir.operators import RUNTIME
from graphkiln.rewrite import (
    Builder,
    Const,
    Editor,
    Var,
    exact,
    exact_sweep,
    op,
)

_BRANCHES = {"then_branch": Var("then"), "else_branch": Var("otherwise")}
# The only rank that these operators accept for their first input.
_FIXED_RANKS = {"GRU": 3, "LSTM": 3, "RNN": 3}


@exact(op.If(Const("condition"), **_BRANCHES))
def inline_constant_if(
    condition: ir.Value, then: ir.Graph, otherwise: ir.Graph, g: Builder
) -> list[ir.Value] | None:
    """Replace an If whose condition is constant with the branch that it takes."""
    taken = g.array(condition)
    return g.inline(then if taken.item() else otherwise) if taken.size == 1 else None


@exact(op.If(**_BRANCHES))
def inline_only_viable_branch(
    node: ir.Node, then: ir.Graph, otherwise: ir.Graph, g: Builder
) -> list[ir.Value] | None:
    """Replace an If with one branch when the other gives a rank that its consumer refuses.

    PyTorch exports `squeeze(dim)` of a dynamic size as an If whose branches differ in rank.
    """
    for index, output in enumerate(node.outputs):
        rank = _needed_rank(output, g) if g.fact(output).shape is None else None
        if rank is not None:
            facts = {branch: g.fact(branch.outputs[index]) for branch in (then, otherwise)}
            viable = [
                b for b, f in facts.items() if f.least_rank <= rank and f.rank in (None, rank)
            ]
            if len(viable) == 1:
                return g.inline(viable[0])
    return None


def _needed_rank(value: ir.Value, g: Builder) -> int | None:
    """The rank that `value` must have for a consumer in its own graph, which always runs."""
    pending = [(value, 0)]
    while pending:
        value, added = pending.pop()
        for consumer, index in value.uses():
            if index or consumer.graph is not value.graph or not g.opset.is_plain(consumer):
                continue
            if consumer.op_type in _FIXED_RANKS:
                return _FIXED_RANKS[consumer.op_type] - added
            if consumer.op_type == "Conv" and (rank := g.fact(consumer.inputs[1]).rank) is not None:
                return rank - added
            if consumer.op_type == "Unsqueeze":
                axes = g.opset.attribute(consumer, "axes")
                if axes is not RUNTIME and isinstance(axes, list):
                    pending.append((consumer.outputs[0], added + len(axes)))
    return None


def _consumers_first(graph: ir.Graph) -> Iterator[ir.Node]:
    """Each node after those that read its outputs, and before those inside it."""
    for node in reversed(list(graph)):
        subgraphs = walk.subgraphs(node)
        yield node
        for subgraph in subgraphs:
            yield from _consumers_first(subgraph)


@exact_sweep
def remove_unused_branch_outputs(editor: Editor) -> None:
    """Stop the branches of an If from computing outputs that nothing reads."""
    for node in _consumers_first(editor.root):
        if node.op_type != "If" or node.graph is None or not editor.opset.is_plain(node):
            continue
        kept = [index for index, value in enumerate(node.outputs) if walk.is_read(value)]
        if not 0 < len(kept) < len(node.outputs) or not editor.may_fire(node.outputs[kept[0]]):
            continue
        dropped: list[ir.Value] = []
        for branch in walk.subgraphs(node):
            for index in reversed(range(len(branch.outputs))):
                if not walk.is_read(node.outputs[index]):
                    dropped.append(branch.outputs.pop(index))
        attributes = list(node.attributes.values())
        slim = ir.Node("", "If", node.inputs, attributes, num_outputs=len(kept), name=node.name)
        annotations.absorb(slim, node)
        for value in slim.outputs:
            value.name = editor.names.fresh("if")
        node.graph.insert_before(node, slim)
        node.attributes.clear()
        for index, value in zip(kept, slim.outputs, strict=True):
            editor.replace(node.outputs[index], value, is_fresh=True)
        editor.remove(node)
        editor.release(dropped)
