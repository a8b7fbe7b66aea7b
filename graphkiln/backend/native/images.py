"""Plan the kernels of convolutions and of what lies between them, and choose their layouts.

A layer takes the elementwise nodes after it as its epilogue. It takes those that only serve layers
as prologues, so a Concat, a Split or a Resize between convolutions is never stored: each layer that
needs it gathers its part into the cache. A depthwise layer and the pointwise one after it are one
kernel.
"""

import functools
from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from graphkiln.analysis.exactness import Change
from graphkiln.analysis.shapes import Facts
from graphkiln.backend.native import convolutions
from graphkiln.backend.native.convolutions import FEW_COLUMNS, Layer, Norm
from graphkiln.backend.native.elements import name_of
from graphkiln.backend.native.elementwise import OPERATORS
from graphkiln.backend.native.filters import FEW_CHANNELS
from graphkiln.backend.native.layouts import has_two_layouts
from graphkiln.backend.native.nests import REDUCTIONS
from graphkiln.backend.native.plans import Form, Plan, Site
from graphkiln.backend.native.resampling import RESAMPLINGS, is_interpolated
from graphkiln.backend.native.rows import is_over_channels
from graphkiln.backend.native.ties import before_ties
from graphkiln.backend.native.windows import CONVOLUTIONS, POOLS, WINDOWS, window_of
from graphkiln.ir import walk
from graphkiln.ir.operators import VIEWS, constant

_CUTS = frozenset({"Concat", "Pad", "Slice", "Split"})
IMAGE_NORMS = frozenset({"GroupNormalization", "InstanceNormalization"})
KEEP_LAYOUT = frozenset({*OPERATORS, *_CUTS, *RESAMPLINGS, *POOLS, *IMAGE_NORMS})
"""The operators whose result has its channels where their operands have them."""
_LAYERS = Form.CONVOLUTION, Form.POOL, Form.INTEGER_CONVOLUTION
_READ_BY_PIXEL = KEEP_LAYOUT | WINDOWS | {"ConvInteger", "QLinearConv"}
_MAX_NODES, _MAX_REPEATS = 96, 4


def find_images(graph: ir.Graph, facts: Facts, convolutions: Collection[ir.Node]) -> set[ir.Value]:
    """The results of `convolutions`, and what is made of those in the same layout."""
    images: set[ir.Value] = set()
    for node in graph:
        is_within = name_of(node) in KEEP_LAYOUT and not images.isdisjoint(node.inputs)
        if node in convolutions or is_within:
            images.update(v for v in node.outputs if facts.of(v).rank in (3, 4))
        elif name_of(node) == "InstanceNormalization":
            norm = norm_round(node, facts)
            images.update([norm.own] if norm and norm.x in images else ())
    return images


def norm_round(node: ir.Node, facts: Facts) -> Norm | None:
    """One of `IMAGE_NORMS`, with its Reshapes if they make a group normalisation of it."""
    x, own, head = node.inputs[0], node.outputs[0], [node]
    before, after = walk.producer(x), walk.sole_consumer(own)
    is_grouped = before and after and before.op_type == after.op_type == "Reshape"
    is_whole = node.op_type == "GroupNormalization"
    if (
        is_grouped
        and not is_whole
        and before
        and after
        and walk.sole_consumer(before.outputs[0]) is node
    ):
        x, own, head = before.inputs[0], after.outputs[0], [before, node, after]
    shape, inner = (facts.of(value).shape or () for value in (x, node.inputs[0]))
    lists = {tensor and tensor.shape.numpy() for tensor in map(constant, node.inputs[1:])}
    if x is None or len(shape) not in (3, 4) or len(inner) < 3 or shape != facts.of(own).shape:
        return None
    channels, groups = shape[1], inner[1]
    if not (isinstance(channels, int) and isinstance(groups, int) and lists == {(groups,)}):
        return None
    if is_whole:  # Before opset 21, its lists mean something else.
        groups = node.attributes.get_int("num_groups", 0) * (facts.opset.version >= 21)
    fits = inner[0] == shape[0] and channels and groups > 0 and channels % groups == 0
    return Norm(node, x, own, head, channels, groups) if fits else None


def is_mean_of_pixels(node: ir.Node, facts: Facts) -> bool:
    """Whether it leaves one number for each image and channel."""
    if node.op_type != "ReduceMean":
        return node.op_type == "GlobalAveragePool"
    axes, rank = facts.opset.attribute(node, "axes"), facts.of(node.inputs[0]).least_rank
    return isinstance(axes, list) and sorted(a % max(rank, 1) for a in axes) == [*range(2, rank)]


def can_take_epilogue(own: ir.Value, epilogue: Sequence[ir.Node], facts: Facts) -> bool:
    """Whether the nodes keep the channels of `own`, and those fill enough lanes."""
    shape, result = (facts.of(value).shape or () for value in (own, epilogue[-1].outputs[0]))
    is_few = isinstance(shape[1], int) and shape[1] < FEW_COLUMNS
    return len(shape) == len(result) and shape[1] == result[1] and not is_few


def plan_layers(site: Site, groups: Sequence[list[ir.Node]]) -> list[Plan]:
    """The plans of the fusion groups that have a convolution or a pooling."""
    facts, stacks = site.facts, dict[ir.Value | None, list[Layer]]()
    has_windows = any(node.op_type in CONVOLUTIONS for nodes in groups for node in nodes)
    tied = before_ties(facts) if has_windows else set()
    for nodes in groups:
        if (node := next((each for each in nodes if each.op_type in WINDOWS), None)) is None:
            continue
        epilogue, own = [each for each in nodes if each is not node], node.outputs[0]
        if epilogue and not can_take_epilogue(own, epilogue, facts):
            epilogue = []
        layer = Layer(window_of(node, facts), epilogue)
        shows = site.exactness.shows(Change.EXACT_ZEROS | Change.OVERFLOW, own)
        layer.may_mix_windows = not shows and node not in tied
        before = stacks.get(node.inputs[0], [])
        if len(before) == 1 and _is_separable(before[0], layer, facts):
            stacks[layer.result] = [*stacks.pop(before[0].result), layer]
        else:
            stacks[layer.result] = [layer]
    return [_plan(layers, site) for layers in stacks.values()]


def _is_separable(first: Layer, second: Layer, facts: Facts) -> bool:
    is_private = walk.sole_consumer(first.result) is second.window.node
    is_same = facts.of(first.result).shape == facts.of(first.own).shape
    return first.window.is_filter and second.window.is_pointwise and is_private and is_same


def _plan(layers: list[Layer], site: Site) -> Plan:
    is_convolution = any(layer.window.node.op_type in CONVOLUTIONS for layer in layers)
    nodes = [node for layer in layers for node in (layer.window.node, *layer.epilogue)]
    write = functools.partial(
        convolutions.write_convolution, layers=layers, nodes=nodes, schedule=site.schedule
    )
    form = Form.CONVOLUTION if is_convolution else Form.POOL
    return Plan(form, nodes, write=write, multiplications=convolutions.multiplications(layers))


def plan_norm(norm: Norm, nodes: list[ir.Node], facts: Facts) -> Plan:
    """`nodes` are the fusion group of the last node of its head."""
    epilogue = [node for node in nodes if node not in norm.head]
    fits = epilogue and can_take_epilogue(norm.own, epilogue, facts)
    nodes = [*norm.head, *(epilogue if fits else ())]
    write = functools.partial(convolutions.write_norm, norm=norm, nodes=nodes)
    return Plan(Form.GROUP_NORM, nodes, write=write)


def plan_means(node: ir.Node) -> Plan:
    """That of a node for which `is_mean_of_pixels`."""
    return Plan(Form.MEANS, [node], write=functools.partial(convolutions.write_means, node=node))


def take_feeders(site: Site, plans: Sequence[Plan]) -> Iterator[ir.Node]:
    """Add to the layers' plans the nodes that only serve them, and yield those."""
    takers: dict[ir.Node, list[Plan]] = {
        node: [plan] for plan in plans if plan.form in _LAYERS for node in plan.nodes
    }
    prologues = {node for node in takers if node.op_type in WINDOWS}
    for node in reversed(site.graph):
        consumers = [each for value in node.outputs for each in walk.consumers(value)]
        if node not in site.fusable or any(value.is_graph_output() for value in node.outputs):
            continue
        if not consumers or not all(each in takers for each in consumers):
            continue
        served = list({id(plan): plan for each in consumers for plan in takers[each]}.values())
        is_cut = node.op_type in _CUTS or (
            node.op_type in RESAMPLINGS and not is_interpolated(node)
        )
        is_for_prologues = prologues.issuperset(consumers)
        if len(served) > (_MAX_REPEATS if is_cut else 1) or _is_repeated(node, site.facts):
            continue
        if not (is_for_prologues or name_of(node) in KEEP_LAYOUT or node.op_type in VIEWS):
            continue
        if all(len(plan.nodes) < _MAX_NODES for plan in served):
            takers[node] = served
            prologues.update([node] * is_for_prologues)
            for plan in served:
                plan.nodes.append(node)
                plan.shared.add(node)
            yield node


def _is_repeated(node: ir.Node, facts: Facts) -> bool:
    """Whether a consumer broadcasts its result, and so would compute each element many times."""
    shape = facts.of(node.outputs[0]).shape or ()
    for consumer in walk.consumers(node.outputs[0]):
        whole = facts.of(consumer.outputs[0]).shape or ()
        padded = (1,) * (len(whole) - len(shape)) + shape
        is_smaller = any(a == 1 and b != 1 for a, b in zip(padded, whole, strict=False))
        if is_smaller and (name_of(consumer) in OPERATORS or consumer.op_type == "Expand"):
            return node.op_type not in VIEWS
    return False


def choose_layouts(plans: Sequence[Plan], facts: Facts) -> list[ir.Value]:
    """The tensors of `plans`, which are in order, that are stored with their channels last."""
    forms = {node: plan.form for plan in plans for node in plan.nodes}
    wanted = {value for plan in plans if plan.form in _LAYERS for value in _read_by_pixel(plan)}
    quantisers = (plan.nodes[0] for plan in plans if plan.form == Form.QUANTISE)
    wanted.update([x for node in quantisers if node.outputs[0] in wanted and (x := node.inputs[0])])
    chosen = dict.fromkeys(_bytes_of_the_runtime(plans, facts))
    for plan in plans:
        operands = {value for node in plan.nodes for value in node.inputs}
        keeps = all(name_of(n) in KEEP_LAYOUT or n.op_type in REDUCTIONS for n in plan.nodes)
        for value in filter(lambda v: has_two_layouts(facts.of(v)), plan.nodes[-1].outputs):
            users = {forms.get(node) for node in walk.consumers(value) if node.op_type != "Shape"}
            users |= {None} if value.is_graph_output() else set()
            rank = facts.of(value).rank
            follows = keeps and any(v in chosen and facts.of(v).rank == rank for v in operands)
            if plan.form == Form.NEST:
                resamples = any(node.op_type in RESAMPLINGS for node in plan.nodes)
                is_wanted = value in wanted and None not in users
                is_for_last = resamples or _is_bytes(value, facts) or users != {None}
                is_last = is_wanted or (follows and is_for_last)
                is_last |= not users.isdisjoint((Form.MEANS, Form.GROUP_NORM))
            elif plan.form == Form.QUANTISE:
                is_last = plan.nodes[0].inputs[0] in chosen
            elif plan.form == Form.SOFTMAX:
                is_last = plan.nodes[0].inputs[0] in chosen and is_over_channels(
                    plan.nodes[0], facts
                )
            else:
                is_last = plan.form in (*_LAYERS, Form.GROUP_NORM)
            if is_last:
                chosen[value] = None
    return list(chosen)


def _is_bytes(value: ir.Value, facts: Facts) -> bool:
    return facts.of(value).dtype in (ir.DataType.UINT8, ir.DataType.INT8)


def _bytes_of_the_runtime(plans: Sequence[Plan], facts: Facts) -> Iterator[ir.Value]:
    """The images of bytes that ONNX Runtime makes for our kernels among quantised convolutions.

    Its integer kernels have their channels last too, so the Transposes round them cancel.
    """
    if all(plan.form != Form.INTEGER_CONVOLUTION for plan in plans):
        return
    planned = {node for plan in plans for node in plan.nodes}
    readers = (plan for plan in plans if plan.form in (*_LAYERS, Form.NEST))
    for node in (node for plan in readers for node in plan.nodes):
        for value in filter(None, node.inputs if name_of(node) in _READ_BY_PIXEL else ()):
            fact, source = facts.of(value), value.producer()
            if source is None or source in planned or source.graph is not node.graph:
                continue
            if _is_bytes(value, facts) and has_two_layouts(fact):
                channels = (fact.shape or ())[1]
                yield from [value] * (isinstance(channels, int) and channels > FEW_CHANNELS)


def _read_by_pixel(plan: Plan) -> set[ir.Value]:
    """What a layer's kernel reads with its lanes along the second axis."""
    values = set(plan.nodes[-1].outputs)
    for node in reversed(plan.nodes):
        if name_of(node) in _READ_BY_PIXEL and not values.isdisjoint(node.outputs):
            values.update(filter(None, node.inputs))
    return values
