"""Kernels round the library's convolutions, pooling and statistics of images."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphkiln.backend.native import filters, winograd
from graphkiln.backend.native.builder import PANEL, DeclinedError
from graphkiln.backend.native.elements import Elements, misfit
from graphkiln.backend.native.index import ONE, Index, Indices, Variable, product
from graphkiln.backend.native.loops import Argument, Literal
from graphkiln.backend.native.pixels import Pixels
from graphkiln.backend.native.prefetching import prefetcher
from graphkiln.backend.native.reduced.formats import AT_POINTS, DIRECT, Site
from graphkiln.backend.native.reduced.schemes import CONVOLUTION
from graphkiln.backend.native.tensors import Tensors
from graphkiln.backend.native.vectors import Vector
from graphkiln.backend.native.windows import POOLS, Window, slide
from graphkiln.backend.native.winograd import Transform
from graphkiln.ir.operators import constant, operand
from graphkiln.ir.tensors import Array

FEW_COLUMNS = 8
"""With fewer, most lanes of an epilogue would be idle. A loop of its own then does the work."""
# What an open size is taken to be, by the number of axes. The library looks at the real one too.
_LIKELY_SIZE = {1: 256, 2: 32}

Arguments = dict[str, Argument | None]


@dataclass(frozen=True)
class Schedule:
    """What tuning may change about convolutions."""

    winograd: int = 4
    """The most results along an axis that one tile of that method gives. With 1 it is not used."""
    cache_share: int = 70
    """The percentage of the second-level cache that the input of one task may fill."""


@dataclass
class Layer:
    """A convolution or a pooling, with the nodes that are done to its result in the cache."""

    window: Window
    epilogue: list[ir.Node] = field(default_factory=list)
    may_mix_windows: bool = False
    """Whether a result's rounding may depend on pixels outside its window, without showing."""

    @property
    def own(self) -> ir.Value:
        """Its result before the epilogue."""
        return self.window.node.outputs[0]

    @property
    def result(self) -> ir.Value:
        """What the epilogue computes."""
        return self.epilogue[-1].outputs[0] if self.epilogue else self.own


def write_convolution(
    elements: Elements, layers: Sequence[Layer], nodes: Sequence[ir.Node], schedule: Schedule
) -> None:
    """Write the kernel of one layer, or of a filter and the pointwise convolution after it."""
    tensors, pixels, first, last = elements.tensors, Pixels(elements), layers[0], layers[-1]
    windows, axes = {layer.window.node: layer.window for layer in layers}, []
    for node in nodes:
        if node in windows:
            axes.append(slide(windows[node], tensors))
        else:
            elements.add(node)
    x = first.window.node.inputs[0]
    assert x is not None
    arguments: Arguments = dict(axes[0])
    is_given, is_planar = x.producer() not in nodes, False
    if is_given and tensors.has_channels_last(x):
        arguments["stored"] = tensors.stored(x)
    elif is_given and filters.can_be_planar(first.window):
        arguments["planes"], is_planar = tensors.input(x), True
    else:
        arguments |= {f"input.{name}": each for name, each in pixels.prologue(x).items()}
        is_planar = "input.is_transposed" in arguments and filters.can_be_planar(first.window)
    if first.window.is_filter:
        arguments |= _filter(first.window, tensors)
    if first.window.is_filter and (clamp := _clamp(first, first.epilogue, "filter.clamp")):
        arguments |= clamp
    elif first is not last and first.epilogue:
        if tensors.shape(first.result) != tensors.shape(first.own):
            raise DeclinedError("the result of its depthwise half is broadcast")
        arguments["filter.epilogue"] = pixels.in_tile(first.own, first.result)
    if not last.window.is_filter:
        arguments |= _weights(last, elements, schedule, is_planar=is_planar)
    columns = tensors.shape(last.own)[1]
    if last.epilogue or (columns.constant or FEW_COLUMNS) >= FEW_COLUMNS:
        arguments["epilogue"] = epilogue = pixels.epilogue(last.own, last.result)
        arguments["prefetch_epilogue"] = prefetcher(epilogue)
    residual = _residual(last, tensors, nodes)
    if (clamp := _clamp(last, last.epilogue[residual is not None :], "clamp")) is not None:
        arguments |= {"output": tensors.output(last.result), "residual": residual, **clamp}
    elements.builder.run(
        "ReducedConvolution" if DIRECT in arguments else "Convolution",
        images=tensors.shape(x)[0],
        channels=tensors.shape(x)[1],
        columns=columns,
        groups=ONE if last.window.is_filter else Index.of(last.window.groups),
        is_transposed=last.window.is_transposed,
        is_by_rows=pixels.needs_rows(*arguments.values()),
        cache_share=Index.of(schedule.cache_share),
        **arguments,
    )


def _residual(layer: Layer, tensors: Tensors, nodes: Sequence[ir.Node]) -> Variable | None:
    """The stored image that the epilogue adds first, if that is laid out as the result is."""
    if layer.window.is_filter or not layer.epilogue or layer.epilogue[0].op_type != "Add":
        return None
    others = [value for value in layer.epilogue[0].inputs if value is not layer.own]
    if len(others) != 1 or (other := others[0]) is None or other.producer() in nodes:
        return None
    is_alike = tensors.shape(other) == tensors.shape(layer.own) and tensors.has_twin(other)
    return tensors.stored(other) if is_alike else None


def _clamp(layer: Layer, rest: Sequence[ir.Node], field: str) -> Arguments | None:
    """The `rest` of the layer's epilogue as a `Clamp` in that field, if it is one."""
    if not rest:
        return {}
    node, *others = rest
    before = [layer.own, *(each.outputs[0] for each in layer.epilogue)][-2]
    if others or layer.window.node.op_type in POOLS or node.inputs[0] is not before:
        return None
    if node.op_type == "Relu":
        return {f"{field}.has_least": True, f"{field}.least": 0.0}
    bounds = [constant(operand(node, index)) for index in (1, 2)]
    if node.op_type != "Clip" or not all(each is not None and each.size == 1 for each in bounds):
        return None
    least, most = (float(each.numpy().item()) for each in bounds if each is not None)
    members = {"has_least": True, "has_most": True, "least": least, "most": most}
    return {f"{field}.{name}": each for name, each in members.items()}


def _key(window: Window, *, is_planar: bool = False) -> Hashable:
    """What the packed weights depend on."""
    strides, is_narrow = window.is_transposed and window.plane, filters.is_narrow(window)
    return window.node.inputs[1], window.groups, strides, window.is_filter, is_narrow, is_planar


def _packed(window: Window, tensors: Tensors, *, is_planar: bool = False) -> Variable:
    return tensors.packed(
        _key(window, is_planar=is_planar),
        lambda: filters.packed_weights(window, is_planar=is_planar),
    )


def _bias(window: Window, tensors: Tensors) -> Variable:
    key = filters.packed_bias, operand(window.node, 2), window.columns
    return tensors.packed(key, lambda: filters.packed_bias(window))


def _filter(window: Window, tensors: Tensors) -> Arguments:
    node = window.node
    if node.op_type not in POOLS:
        return {
            "filter.weights": _packed(window, tensors),
            "filter.bias": _bias(window, tensors),
            "filter.combination": Literal("WEIGHTED_SUM", "int"),
        }
    is_padded = bool(window.same) or any(axis.before + axis.after for axis in window.axes)
    counts_padding = node.attributes.get_int("count_include_pad", 0) != 0 and is_padded
    mean = "MEAN_WITH_PADDING" if counts_padding else "MEAN"
    return {"filter.combination": Literal("GREATEST" if node.op_type == "MaxPool" else mean, "int")}


def _transforms(layer: Layer, tensors: Tensors, schedule: Schedule) -> Sequence[Transform]:
    """Those of Winograd's method, down and across, if the layer gains by it."""
    window = layer.window
    if window.is_transposed or not layer.may_mix_windows:
        return ()
    axes = tensors.shape(layer.own)[2 : 4 - window.is_column]
    sizes = [1, *(size.constant or _LIKELY_SIZE[len(axes)] for size in axes)][-2:]
    return winograd.choose(filters.weights_of(window), window.plane, sizes, schedule.winograd) or ()


def _weights(layer: Layer, elements: Elements, schedule: Schedule, *, is_planar: bool) -> Arguments:
    window, tensors, is_narrow = layer.window, elements.tensors, filters.is_narrow(layer.window)
    arguments: Arguments = {"bias": _bias(window, tensors)}
    if window.groups > 1 or is_narrow or is_planar:
        weights = _packed(window, tensors, is_planar=is_planar)
        return arguments | {"weights": weights, "is_narrow": is_narrow, "is_planar": is_planar}
    transforms = _transforms(layer, tensors, schedule)
    for name, transform in zip(("down", "across"), transforms, strict=False):
        arguments |= {f"{name}.{k}": Index.of(v) for k, v in transform._asdict().items()}
    key = _key(window), window.is_column, transforms
    by_channel = -1, filters.weights_of(window).shape[1], PANEL

    def transformed() -> Array:
        return winograd.transformed(filters.weights_of(window), *transforms)

    makers = {DIRECT: lambda: filters.packed_weights(window, is_planar=False).reshape(by_channel)}
    if transforms:
        makers[AT_POINTS] = lambda: transformed().reshape(by_channel)
    if formats := elements.formats(Site.at(CONVOLUTION, window.node, key, **makers)):
        return arguments | formats
    arguments["transformed"] = tensors.packed(key, transformed) if transforms else None
    return arguments | {"weights": _packed(window, tensors)}


def multiplications(layers: Sequence[Layer]) -> int:
    """For each element of the result, by the direct method."""
    window = layers[-1].window
    taps = math.prod(axis.taps for axis in window.axes)
    if window.is_transposed:
        taps = -(-taps // math.prod(axis.stride for axis in window.axes))
    return taps * (window.channels or window.groups) // window.groups


def _with_channels_last(tensors: Tensors, x: ir.Value) -> Argument:
    if not tensors.has_channels_last(x):
        raise DeclinedError("its input does not have its channels last")
    return tensors.stored(x)


def write_means(elements: Elements, node: ir.Node) -> None:
    """Write the kernel of a mean over the pixels of images whose channels are last."""
    tensors, x, result = elements.tensors, node.inputs[0], node.outputs[0]
    assert x is not None
    images, channels, *sizes = tensors.shape(x)
    rank = tensors.facts.of(result).least_rank
    tensors.set_shape(result, [images, channels, ONE, ONE][:rank], misfit(node))
    elements.builder.run(
        "Means",
        x=_with_channels_last(tensors, x),
        y=tensors.output(result),
        images=images,
        pixels=product(sizes),
        channels=channels,
    )


@dataclass
class Norm:
    """An instance or group normalisation of `x`. The second may be the first between Reshapes."""

    node: ir.Node
    x: ir.Value
    own: ir.Value
    """The result, in the shape of `x`."""
    head: list[ir.Node]
    """The nodes from `x` to `own`."""
    channels: int
    groups: int


def write_norm(elements: Elements, norm: Norm, nodes: Sequence[ir.Node]) -> None:
    """Write the kernel of `norm`, whose input has its channels last, with its epilogue."""
    tensors, builder = elements.tensors, elements.builder
    shape = tensors.shape(norm.x)
    tensors.set_shape(norm.own, shape, misfit(norm.node))
    for node in nodes:
        if node not in norm.head:
            elements.add(node)
    size = norm.channels // norm.groups if norm.node.op_type == "InstanceNormalization" else 1

    def scaled(x: Vector, index: Indices) -> Vector:
        gain, bias = (
            tensors.listed(value, size, index[1]) for value in norm.node.inputs[1:] if value
        )
        return x * gain + bias

    pixels = Pixels(elements)
    epilogue = pixels.epilogue(norm.own, nodes[-1].outputs[0], scaled)
    builder.run(
        "GroupNorm",
        x=_with_channels_last(tensors, norm.x),
        images=shape[0],
        pixels=product(shape[2:]),
        row=shape[-1] if pixels.needs_rows(epilogue) else product(shape[2:]),
        channels=shape[1],
        groups=Index.of(norm.groups),
        epsilon=norm.node.attributes.get_float("epsilon", 1e-5),
        epilogue=epilogue,
    )
