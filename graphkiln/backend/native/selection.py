"""Decide which nodes make each kernel. This changes nothing.

It starts from the fusion groups. Two matmul groups with a Softmax between them are attention. A
matmul also takes the groups that only feed it, as prologues. Every other group is a loop nest.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial

import onnx_ir as ir

from graphkiln.analysis.exactness import Exactness
from graphkiln.analysis.shapes import Facts
from graphkiln.backend.native import images, quantised, recurrent
from graphkiln.backend.native.convolutions import Norm, Schedule
from graphkiln.backend.native.elements import name_of
from graphkiln.backend.native.elementwise import OPERATORS
from graphkiln.backend.native.matmuls import Matmul
from graphkiln.backend.native.movement import MOVEMENTS
from graphkiln.backend.native.plans import Claim, Form, Plan, Site
from graphkiln.backend.native.rows import NORMS, SOFTMAXES
from graphkiln.backend.native.weights import MATMULS, is_table
from graphkiln.backend.native.windows import CONVOLUTIONS
from graphkiln.fusion.groups import find_groups
from graphkiln.fusion.kinds import Kind, kind_of
from graphkiln.ir import walk
from graphkiln.ir.operators import VIEWS, constant

# Elements are computed by recursion from a group's last node.
_MAX_GROUP_SIZE = 48
_MAX_OPERANDS = 16


def has_weights(node: ir.Node) -> bool:
    """Whether a matmul's right operand is a constant matrix."""
    tensor = constant(node.inputs[1])
    return tensor is not None and len(tensor.shape) == 2


def select(
    graph: ir.Graph,
    facts: Facts,
    exactness: Exactness,
    reasons: dict[ir.Node, str],
    schedule: Schedule,
) -> list[Plan]:
    """Plan kernels for the nodes that have no entry in `reasons`, or give them one."""

    def site(free: Mapping[ir.Node, Kind]) -> Site:
        fusable = {node for node, kind in free.items() if kind <= Kind.INJECTIVE}
        return Site(graph, facts, exactness, fusable, schedule)

    kinds = {node: _kind(node, facts) for node in graph if node not in reasons}
    region = quantised.find_region(graph, facts)
    for node in quantised.last_dequantisers(graph, facts, _MAX_GROUP_SIZE, kinds, region):
        reasons[node] = "ONNX Runtime reads its floats, and kernels store only the bytes"
        del kinds[node]
    claims: list[Claim] = [partial(quantised.claim, region=region), recurrent.claim]
    claimed: list[Plan] = []
    for claim in claims:
        claimed += claim(site(kinds))
        for node in (node for plan in claimed for node in plan.nodes):
            kinds.pop(node, None)
    for node in [each for each in kinds if each.op_type in MATMULS]:
        kinds.update(dict.fromkeys(_views_in_epilogue(node, facts, kinds), Kind.ELEMENTWISE))
    convolutions = {node for node in kinds if node.op_type in CONVOLUTIONS}.union(region.layers)
    pictures = images.find_images(graph, facts, convolutions)
    means = [n for n in kinds if images.is_mean_of_pixels(n, facts) and n.inputs[0] in pictures]
    means = [node for node in means if node.predecessors()[0].op_type != "DequantizeLinear"]
    kinds.update(dict.fromkeys(means, Kind.OPAQUE))
    norms = _norms(facts, kinds, reasons)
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
    layers = images.plan_layers(site(kinds), groups)
    layers += map(images.plan_means, means)
    layers += (
        images.plan_norm(norms[n], nodes, facts) for nodes in groups for n in nodes if n in norms
    )
    free = dict(kinds)
    for node in (node for plan in (*plans, *layers) for node in plan.nodes):
        del free[node]
    for plan in plans:
        if plan.form != Form.LINEAR:
            _take_layout(plan, facts, free)
    for plan in plans:
        _take_prologues(plan, free)
    for node in images.take_feeders(site(free), layers):
        del free[node]
    for node in free:
        if node.op_type in SOFTMAXES or node.op_type in NORMS:
            plans.append(Plan(Form.SOFTMAX if node.op_type in SOFTMAXES else Form.NORM, [node]))
    free = {node: _kind(node, facts) for node in free}
    for _, nodes in find_groups(graph, facts, _MAX_GROUP_SIZE, free):
        if (reason := _gains_nothing(nodes, pictures)) is None:
            plans.append(Plan(Form.NEST, nodes))
        else:
            reasons.update(dict.fromkeys(nodes, reason))
    plans += claimed + layers
    quantised.share_dequantisers(plans, facts)
    order = {node: number for number, node in enumerate(graph)}
    for plan in plans:
        plan.nodes.sort(key=order.__getitem__)
    return sorted(plans, key=lambda plan: order[plan.nodes[-1]])


def _kind(node: ir.Node, facts: Facts) -> Kind:
    if max(len(node.inputs), len(node.outputs)) > _MAX_OPERANDS:
        return Kind.OPAQUE
    return Kind.ELEMENTWISE if node.domain else kind_of(node, facts.opset)


def _norms(
    facts: Facts, kinds: dict[ir.Node, Kind], reasons: dict[ir.Node, str]
) -> dict[ir.Node, Norm]:
    """The instance and group norms by their last node, which is made to attract an epilogue."""
    norms = {}
    for node in [each for each in kinds if each.op_type in images.IMAGE_NORMS]:
        if (norm := images.norm_round(node, facts)) and all(each in kinds for each in norm.head):
            kinds.update(dict.fromkeys(norm.head, Kind.OPAQUE) | {norm.head[-1]: Kind.CONV_LIKE})
            norms[norm.head[-1]] = norm
        else:
            reasons[node] = "its groups or its weights are not known"
            del kinds[node]
    return norms


def _gains_nothing(nodes: list[ir.Node], pictures: Collection[ir.Value]) -> str | None:
    work = [node for node in nodes if node.op_type not in (*VIEWS, "Identity")]
    if not work:
        return "it only changes a shape, which takes no copy"
    # ONNX Runtime could not make a view of an image whose channels are last without a copy.
    is_of_image = work[0].outputs[0] in pictures or (
        nodes[0] is not work[0] and nodes[0].inputs[0] in pictures
    )
    is_lookup = work[0].op_type == "Gather" and is_table(work[0].inputs[0])
    if len(work) == 1 and work[0].op_type in MOVEMENTS and not is_of_image and not is_lookup:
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
