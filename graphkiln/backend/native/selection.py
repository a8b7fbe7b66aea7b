"""Decide which nodes make each kernel. This changes nothing.

It starts from the fusion groups. Two matmul groups with a Softmax between them are attention. A
matmul also takes the groups that only feed it, as prologues. Every other group is a loop nest.
"""

import enum
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.backend.native.elements import name_of
from graphkiln.backend.native.elementwise import OPERATORS
from graphkiln.backend.native.matmuls import MATMULS, Matmul
from graphkiln.backend.native.movement import MOVEMENTS
from graphkiln.backend.native.rows import NORMS, SOFTMAXES
from graphkiln.fusion.groups import find_groups
from graphkiln.fusion.kinds import Kind, kind_of
from graphkiln.ir import walk
from graphkiln.ir.operators import VIEWS, constant

# Elements are computed by recursion from a group's last node.
_MAX_GROUP_SIZE = 48
_MAX_OPERANDS = 16


class Form(enum.StrEnum):
    """The kinds of kernel. Each is named after its own."""

    NEST = "Loop"
    LINEAR = "Linear"
    MATMUL = "MatMul"
    ATTENTION = "Attention"
    SOFTMAX = "Softmax"
    NORM = "Norm"


@dataclass
class Plan:
    """The nodes of one kernel. Only the last has consumers outside it."""

    form: Form
    nodes: list[ir.Node]
    matmuls: list[Matmul] = field(default_factory=list)
    is_guarded: bool = False


def has_weights(node: ir.Node) -> bool:
    """Whether a matmul's right operand is a constant matrix."""
    tensor = constant(node.inputs[1])
    return tensor is not None and len(tensor.shape) == 2


def select(graph: ir.Graph, facts: Facts, reasons: dict[ir.Node, str]) -> list[Plan]:
    """Plan kernels for the nodes that have no entry in `reasons`, or give them one."""
    kinds = {node: _kind(node, facts) for node in graph if node not in reasons}
    for node in [each for each in kinds if each.op_type in MATMULS]:
        kinds.update(dict.fromkeys(_views_in_epilogue(node, facts, kinds), Kind.ELEMENTWISE))
    groups = [nodes for _, nodes in find_groups(graph, facts, _MAX_GROUP_SIZE, kinds)]
    matmuls = {
        node: Matmul(node, [each for each in nodes if each is not node])
        for nodes in groups
        for node in nodes
        if node.op_type in MATMULS
    }
    by_result = {each.result: each for each in matmuls.values()}
    plans: list[Plan] = []
    for node in kinds:
        if (attention := _attention(node, facts, kinds, matmuls, by_result)) is not None:
            plans.append(attention)
    plans += (
        Plan(Form.LINEAR if has_weights(node) else Form.MATMUL, each.nodes, [each])
        for node, each in matmuls.items()
    )
    free = dict(kinds)
    for node in (node for plan in plans for node in plan.nodes):
        del free[node]
    for plan in plans:
        if plan.form != Form.LINEAR:
            _take_layout(plan, facts, free)
    for plan in plans:
        _take_prologues(plan, free)
    for node in free:
        if node.op_type in SOFTMAXES or node.op_type in NORMS:
            plans.append(Plan(Form.SOFTMAX if node.op_type in SOFTMAXES else Form.NORM, [node]))
    free = {node: _kind(node, facts) for node in free}
    for _, nodes in find_groups(graph, facts, _MAX_GROUP_SIZE, free):
        if (reason := _gains_nothing(nodes)) is None:
            plans.append(Plan(Form.NEST, nodes))
        else:
            reasons.update(dict.fromkeys(nodes, reason))
    order = {node: number for number, node in enumerate(graph)}
    for plan in plans:
        plan.nodes.sort(key=order.__getitem__)
    return sorted(plans, key=lambda plan: order[plan.nodes[-1]])


def _kind(node: ir.Node, facts: Facts) -> Kind:
    if max(len(node.inputs), len(node.outputs)) > _MAX_OPERANDS:
        return Kind.OPAQUE
    return Kind.ELEMENTWISE if node.domain else kind_of(node, facts.opset)


def _gains_nothing(nodes: list[ir.Node]) -> str | None:
    work = [node for node in nodes if node.op_type not in (*VIEWS, "Identity")]
    if not work:
        return "it only changes a shape, which takes no copy"
    if len(work) == 1 and work[0].op_type in MOVEMENTS:
        return "it only copies, and has nothing beside it to fuse with"
    return None


def _sole_consumer(value: ir.Value) -> ir.Node | None:
    consumers = set(walk.consumers(value))
    return consumers.pop() if len(consumers) == 1 and not value.is_graph_output() else None


def _views_in_epilogue(
    node: ir.Node, facts: Facts, kinds: Mapping[ir.Node, Kind]
) -> Iterator[ir.Node]:
    """The views after a matmul that only regroup its batch, so that its tiles stay whole."""
    axes, value = 1 if has_weights(node) else 2, node.outputs[0]
    for _ in range(_MAX_GROUP_SIZE):
        if (consumer := _sole_consumer(value)) not in kinds or consumer is None:
            return
        if consumer.op_type in VIEWS:
            before, after = (facts.of(each).shape or () for each in (value, consumer.outputs[0]))
            if before[-axes:] != after[-axes:] or len(after) < 2:
                return
            yield consumer
        elif name_of(consumer) not in OPERATORS:
            return
        value = consumer.outputs[0]


def _attention(
    softmax: ir.Node,
    facts: Facts,
    kinds: Mapping[ir.Node, Kind],
    matmuls: dict[ir.Node, Matmul],
    by_result: dict[ir.Value, Matmul],
) -> Plan | None:
    """The attention round `softmax`, if there is one. Its matmuls are taken out of `matmuls`."""
    if softmax.op_type != "Softmax" or (given := softmax.inputs[0]) is None:
        return None
    scores, weights = by_result.get(given), softmax.outputs[0]
    is_over_keys = facts.opset.attribute(softmax, "axis") in (-1, facts.of(given).least_rank - 1)
    guard = _guard(weights)
    if any(node not in kinds for node in guard):
        return None
    mix = matmuls.get(_sole_consumer(guard[-1].outputs[0] if guard else weights))  # type: ignore[arg-type]
    if scores is None or mix is None or not is_over_keys or _sole_consumer(given) is not softmax:
        return None
    uses = sum(
        v is (guard[-1].outputs[0] if guard else weights) for n in mix.nodes for v in n.inputs
    )
    is_left = walk.producer(mix.node.inputs[0]) is (guard or [softmax])[-1] and uses == 1
    is_plain = (
        mix.node.op_type == "MatMul" and not has_weights(mix.node) and not has_weights(scores.node)
    )
    if not is_left or not is_plain or scores.node not in matmuls:
        return None
    del matmuls[scores.node], matmuls[mix.node]
    return Plan(
        Form.ATTENTION, [*scores.nodes, softmax, *guard, *mix.nodes], [scores, mix], bool(guard)
    )


def _guard(weights: ir.Value) -> list[ir.Node]:
    """The nodes of `Where(IsNaN(weights), 0, weights)`, if they alone use `weights`."""
    consumers = {name_of(node): node for node in walk.consumers(weights)}
    if walk.consumer_count(weights) != 2 or set(consumers) != {"IsNaN", "Where"}:
        return []
    test, where = consumers["IsNaN"], consumers["Where"]
    zero = constant(where.inputs[1])
    is_zero = zero is not None and zero.size == 1 and zero.numpy().item() == 0
    is_guard = _sole_consumer(test.outputs[0]) is where and where.inputs[2] is weights
    return [test, where] if is_zero and is_guard and not weights.is_graph_output() else []


def _take_layout(plan: Plan, facts: Facts, free: dict[ir.Node, Kind]) -> None:
    matmul = plan.matmuls[-1]
    while (node := _sole_consumer(matmul.output)) is not None and node in free:
        if matmul.layout:
            fits = node.op_type in VIEWS
        else:
            perm = facts.opset.attribute(node, "perm") if node.op_type == "Transpose" else None
            fits = perm is not None and perm[-1:] == [len(perm) - 1]
        if not fits:
            return
        matmul.layout.append(node)
        plan.nodes.append(node)
        del free[node]


def _take_prologues(plan: Plan, free: dict[ir.Node, Kind]) -> None:
    """Take the nodes that only serve the operands. No library kernel repeats a prologue much."""
    members = set(plan.nodes)
    pending = [value for each in plan.matmuls for value in each.node.inputs[:2]]
    for node in map(walk.producer, pending):
        if node is None or free.get(node, Kind.OPAQUE) > Kind.INJECTIVE:
            continue
        if len(plan.nodes) < 2 * _MAX_GROUP_SIZE and _only_used_by(node.outputs, members):
            members.add(node)
            plan.nodes.append(node)
            del free[node]
            pending += node.inputs


def _only_used_by(values: Iterable[ir.Value], nodes: set[ir.Node]) -> bool:
    return all(not v.is_graph_output() and nodes.issuperset(walk.consumers(v)) for v in values)
