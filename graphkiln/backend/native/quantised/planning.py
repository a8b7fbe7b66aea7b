"""Plan a kernel for each quantised layer, with the elementwise nodes after it as its epilogue."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.backend.native.convolutions import Layer as FloatLayer
from graphkiln.backend.native.convolutions import multiplications
from graphkiln.backend.native.elements import name_of
from graphkiln.backend.native.matmuls import Matmul
from graphkiln.backend.native.plans import Form, Plan, Site
from graphkiln.backend.native.quantised import kernels
from graphkiln.backend.native.quantised.layers import (
    IntegerLayer,
    Layer,
    layer_of,
    quantiser_after,
)
from graphkiln.backend.native.quantised.regions import Region
from graphkiln.backend.native.quantised.window_kernels import write_window_layer
from graphkiln.backend.native.quantised.windows import WindowLayer
from graphkiln.fusion.groups import find_groups
from graphkiln.fusion.kinds import Kind, kind_of
from graphkiln.ir import walk

INTEGER_LINEAR, BLOCK_LINEAR = "IntegerLinear", "BlockLinear"
"""The forms of these kernels."""

_MAX_GROUP_SIZE = 48


def claim(site: Site, region: Region) -> list[Plan]:
    """The plans for the layers of a graph, and for the dynamic quantisers that feed them."""
    graph, facts = site.graph, site.facts
    found = (layer_of(node, facts) for node in graph)
    layers: dict[ir.Node, Layer | WindowLayer] = {
        layer.nodes[-1]: layer for layer in found if layer is not None
    }
    layers |= region.layers
    if not layers:
        return []
    plans = [
        _plan_window(layer, epilogue, site)
        if isinstance(layer := layers[node], WindowLayer)
        else _plan(layer, epilogue, site)
        for node, epilogue in _epilogues(site, layers)
    ]
    # One quantisation serves all the layers that read it, such as query, key and value.
    for node in dict.fromkeys(walk.producer(layer.left) for layer in layers.values()):
        if node is not None and node.graph is graph and _is_dynamic_quantiser(node, facts):
            plans.append(Plan(Form.QUANTISE, [node], write=partial(kernels.write_quantise, node)))
    return plans


def _epilogues(site: Site, layers: Collection[ir.Node]) -> Iterator[tuple[ir.Node, list[ir.Node]]]:
    """Each of `layers`, with the other nodes of its fusion group."""
    kinds = {
        node: Kind.ELEMENTWISE if node.domain else kind_of(node, site.facts.opset)
        for node in site.fusable
    }
    kinds |= dict.fromkeys(layers, Kind.CONV_LIKE)
    for _, nodes in find_groups(site.graph, site.facts, _MAX_GROUP_SIZE, kinds):
        for node in filter(layers.__contains__, nodes):
            yield node, [each for each in nodes if each is not node]


def _is_dynamic_quantiser(node: ir.Node, facts: Facts) -> bool:
    if name_of(node) != "DynamicQuantizeLinear":
        return False
    return facts.of(node.inputs[0]).rank is not None and all(each.name for each in node.outputs)


def _plan(layer: Layer, epilogue: list[ir.Node], site: Site) -> Plan:
    matmul, facts, free = Matmul(layer.nodes[-1], epilogue), site.facts, site.fusable
    if (quantiser := quantiser_after(matmul.result, facts)) is not None and quantiser not in free:
        epilogue.append(quantiser)
    if isinstance(layer, IntegerLayer):
        form, write = INTEGER_LINEAR, partial(kernels.write_integer_linear, layer, matmul)
    else:
        form, write = BLOCK_LINEAR, partial(kernels.write_block_linear, layer, matmul)
    shared = _dequantisers(layer.nodes, layer.left)
    nodes = [*shared, *layer.nodes, *epilogue]
    return Plan(form, nodes, write=write, multiplications=layer.depth, shared=shared)


def _plan_window(layer: WindowLayer, epilogue: list[ir.Node], site: Site) -> Plan:
    shapes = [site.facts.of(n.outputs[0]).shape or () for n in (layer.node, *epilogue[-1:])]
    if len({(len(shape), shape[1:2]) for shape in shapes}) > 1:  # It would repeat the channels.
        epilogue = []
    shared = _dequantisers([layer.node], layer.left)
    nodes = [*shared, layer.node, *epilogue]
    form = Form.POOL if layer.node.op_type == "MaxPool" else Form.INTEGER_CONVOLUTION
    write = partial(write_window_layer, layer, nodes, site.schedule)
    count = multiplications([FloatLayer(layer.window)])
    return Plan(form, nodes, write=write, multiplications=count, shared=shared)


def _dequantisers(nodes: Sequence[ir.Node], left: ir.Value) -> set[ir.Node]:
    """Those whose operands the kernel reads in place of their results."""
    operands = {value for node in nodes for value in node.inputs} - {left}
    return {
        node
        for node in map(walk.producer, operands)
        if node is not None and node.op_type == "DequantizeLinear"
        if node.graph is nodes[0].graph
    }
