"""Write the kernels of quantised convolutions, by either method. Both share their epilogue."""

from collections.abc import Sequence

import onnx_ir as ir

from graphkiln.backend.native import filters
from graphkiln.backend.native.convolutions import Layer, Schedule, write_convolution
from graphkiln.backend.native.elements import Elements, misfit
from graphkiln.backend.native.elementwise import less_zero, rounded_to_bytes
from graphkiln.backend.native.index import ZERO, Index, Indices, Type
from graphkiln.backend.native.pixels import Pixels
from graphkiln.backend.native.prefetching import prefetcher
from graphkiln.backend.native.quantised import packing
from graphkiln.backend.native.quantised.kernels import of_column, packed
from graphkiln.backend.native.quantised.operands import DQ
from graphkiln.backend.native.quantised.regions import has_single_grids
from graphkiln.backend.native.quantised.tables import tabulate
from graphkiln.backend.native.quantised.windows import Method, WindowLayer
from graphkiln.backend.native.vectors import Vector
from graphkiln.backend.native.windows import slide


def write_window_layer(
    layer: WindowLayer, nodes: Sequence[ir.Node], schedule: Schedule, elements: Elements
) -> None:
    """`nodes` are those of its plan, in order."""
    tensors, stand_in, error = elements.tensors, layer.window.node, misfit(layer.node)
    whole, own = stand_in.inputs[0], layer.node.outputs[0]
    assert whole is not None
    tensors.set_shape(whole, tensors.shape(layer.left), error)
    axes = slide(layer.window, tensors)
    tensors.set_shape(own, tensors.shape(stand_in.outputs[0]), error)
    elements.given[own] = lambda index: _result(layer, elements, index)
    # The other dequantisers are those of the layer's weights and bias.
    others = [n for n in nodes if n.op_type != DQ or has_single_grids(n, tensors.facts)]
    others.remove(layer.node)
    for node in others:
        elements.add(node)
    tabulate(elements, others)
    if layer.method is Method.BYTES:
        _write_with_bytes(layer, nodes[-1].outputs[0], axes, elements)
    else:
        floats = Layer(layer.window, [nodes[-1]], may_mix_windows=False)  # Winograd's would round.
        write_convolution(elements, [floats], [_feed(layer, elements), stand_in], schedule)


def _single(elements: Elements, value: ir.Value) -> Vector:
    return elements.at(value, (ZERO,) * len(elements.tensors.shape(value)))


def _result(layer: WindowLayer, elements: Elements, index: Indices) -> Vector:
    tensors, column = elements.tensors, index[1]
    sums, type = (
        elements.at(layer.window.node.outputs[0], index),
        tensors.type(layer.node.outputs[0]),
    )
    if layer.offsets is not None:
        sums = sums.to(Type.I32) + of_column(tensors, layer.offsets, column)
    if layer.scales is None:
        return sums.to(Type.I32).to(type)
    x = sums.to(Type.F32) * of_column(tensors, layer.scales, column)
    if layer.result_zero is not None:
        return rounded_to_bytes(x, _single(elements, layer.result_zero))
    return x if layer.bias is None else x + of_column(tensors, layer.bias, column)


def _feed(layer: WindowLayer, elements: Elements) -> ir.Node:
    """Give the stand-in its whole numbers, and return the node through which they come."""
    (identity,) = layer.window.node.predecessors()
    source = identity.inputs[0]
    assert source is not None
    elements.tensors.set_shape(source, elements.tensors.shape(layer.left), misfit(layer.node))
    elements.given[source] = lambda index: less_zero(
        elements.at(layer.left, index),
        None if layer.zero is None else _single(elements, layer.zero),
    )
    return identity


def _write_with_bytes(
    layer: WindowLayer, result: ir.Value, axes: dict[str, Index], elements: Elements
) -> None:
    tensors, window, pixels = elements.tensors, layer.window, Pixels(elements)
    sums = window.node.outputs[0]
    finish = pixels.epilogue(sums, result, lambda x, _: x.apply("as_integers", type=Type.I32))
    assert layer.zeros is not None
    weights = packing.pack_windows(filters.weights_of(window), layer.zeros, window.groups)
    images, channels, *_ = tensors.shape(layer.left)
    elements.builder.run(
        "Qconv",
        images=images,
        channels=channels,
        columns=tensors.shape(sums)[1],
        groups=Index.of(window.groups),
        **axes,
        input=tensors.stored(layer.left),
        is_planar=not tensors.has_channels_last(layer.left),
        is_signed=tensors.type(layer.left) == Type.I8,
        zero=None if layer.zero is None else tensors.input(layer.zero),
        **packed(tensors, window.node, weights),
        epilogue=finish,
        prefetch_epilogue=prefetcher(finish),
        is_by_rows=pixels.needs_rows(finish),
    )
