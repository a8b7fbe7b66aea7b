"""Which nodes between quantised convolutions our kernels take, and which kernel computes each.

A QDQ model has a QuantizeLinear and a DequantizeLinear round every operator. After a layer of ours
they are elementwise nodes like any other, but for two things. Only bytes are stored, so each kernel
that reads a DequantizeLinear computes it anew. And an operator that stays with ONNX Runtime keeps
both, since they make its integer kernel.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.backend.native.elements import name_of
from graphkiln.backend.native.elementwise import ON_GRIDS
from graphkiln.backend.native.images import IMAGE_NORMS, KEEP_LAYOUT, is_mean_of_pixels
from graphkiln.backend.native.plans import Form, Plan
from graphkiln.backend.native.quantised.operands import DQ, Q, UnsuitedError, grid_of, is_unblocked
from graphkiln.backend.native.quantised.rivals import outrun
from graphkiln.backend.native.quantised.windows import WindowLayer, window_layers
from graphkiln.fusion.groups import find_groups
from graphkiln.fusion.kinds import Kind
from graphkiln.ir import walk
from graphkiln.ir.operators import operand

_READ_BYTES = Form.NEST, Form.CONVOLUTION, Form.POOL, Form.INTEGER_CONVOLUTION


def has_single_grids(node: ir.Node, facts: Facts) -> bool:
    """Whether one of `ON_GRIDS` is between floats and bytes, with one scale for each tensor."""
    result = node.outputs[0]
    if node.op_type in (Q, DQ):
        integers, floats = (result, node.inputs[0])[:: 1 if node.op_type == Q else -1]
        grids = [(integers, node.inputs[1], operand(node, 2))]
        is_plain = facts.opset.is_plain(node) and is_unblocked(node)
        is_rounded_as_floats = node.attributes.get_int("precision", 0) in (0, ir.DataType.FLOAT)
        if not (is_plain and is_rounded_as_floats and facts.of(floats).dtype == ir.DataType.FLOAT):
            return False
    else:
        a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = (operand(node, n) for n in range(8))
        if None in (a_zero, b_zero, zero):
            return False
        grids = [(a, a_scale, a_zero), (b, b_scale, b_zero), (result, scale, zero)]
    try:
        is_known = all(facts.of(integers).rank is not None for integers, *_ in grids)
        return is_known and all(grid_of(*each, facts).scale is not None for each in grids)
    except UnsuitedError:
        return False


@dataclass(frozen=True)
class Region:
    """The quantised convolutions of one graph, and what works on their images."""

    layers: dict[ir.Node, WindowLayer]
    declined: dict[ir.Node, str]
    """The layers that stay with ONNX Runtime, each with the reason."""
    between: set[ir.Node]
    """The nodes after `layers` that could keep the images as bytes, with their channels last."""


def find_region(graph: ir.Graph, facts: Facts) -> Region:
    """That of `graph`. It is empty if no quantised convolution suits our kernels."""
    found, region, reached = window_layers(graph, facts), Region({}, {}, set()), set[ir.Value]()
    theirs = outrun((each for each in found.values() if not isinstance(each, str)), facts)
    for node in graph if found else ():
        is_reached = not reached.isdisjoint(node.inputs)
        if isinstance(layer := found.get(node), str):
            region.declined[node] = layer
        elif node in theirs:
            region.declined[node] = "ONNX Runtime's kernel for symmetric int8 weights is faster"
        elif layer is not None and (is_reached or node.op_type != "MaxPool"):
            region.layers[node] = layer
        elif is_reached and _keeps_images(node, facts):
            region.between.add(node)
        # ONNX Runtime's own operators on bytes keep the channels last too.
        is_passed = is_reached and bool(node.domain) and node.op_type.startswith("QLinear")
        if node in region.layers or node in region.between or is_passed:
            reached.update(node.outputs)
    return region


def _keeps_images(node: ir.Node, facts: Facts) -> bool:
    if (name := name_of(node)) in ON_GRIDS:
        return has_single_grids(node, facts)
    return (name in KEEP_LAYOUT and name not in IMAGE_NORMS) or is_mean_of_pixels(node, facts)


def last_dequantisers(
    graph: ir.Graph, facts: Facts, size: int, kinds: Mapping[ir.Node, Kind], region: Region
) -> list[ir.Node]:
    """Those of `kinds` that would end a group of up to `size`, and so have their floats stored."""
    if not region.layers:
        return []
    groups = find_groups(
        graph, facts, size, {**kinds, **dict.fromkeys(region.layers, Kind.CONV_LIKE)}
    )
    return [nodes[-1] for _, nodes in groups if nodes[-1].op_type == DQ]


def share_dequantisers(plans: Sequence[Plan], facts: Facts) -> None:
    """Have each plan compute the dequantisers that it reads and that no plan stores."""
    stored = {plan.nodes[-1] for plan in plans}
    for plan in (each for each in plans if each.form in _READ_BYTES):
        graph = plan.nodes[-1].graph
        for source in [walk.producer(value) for node in plan.nodes for value in node.inputs]:
            if source is None or name_of(source) != DQ or source.graph is not graph:
                continue
            if (
                source not in stored
                and source not in plan.nodes
                and has_single_grids(source, facts)
            ):
                plan.nodes.insert(0, source)
                plan.shared.add(source)
