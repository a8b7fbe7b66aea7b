"""Transfer functions for convolution, pooling and resizing."""

from collections.abc import Iterator

import onnx_ir as ir

from graphkiln.analysis.shapes import dims
from graphkiln.analysis.shapes.dims import Dim
from graphkiln.analysis.shapes.fact import Fact, Shape, is_static
from graphkiln.analysis.shapes.site import Site, Undecided, transfer


def _axes(site: Site, kernel: Shape) -> Iterator[tuple[Dim, int, int, int]]:
    """For each spatial axis: the input's size, the window's extent, the stride and the padding."""
    if not is_static(kernel):
        raise Undecided
    count = len(kernel)
    sizes = site.inputs[0].shape or site.unknown_shape(count + 2)
    dilations = site.attribute("dilations") or [1] * count
    strides = site.attribute("strides") or [1] * count
    explicit = site.attribute("auto_pad") in (None, "", "NOTSET")
    pads = (explicit and site.attribute("pads")) or [0] * (2 * count)
    for i in range(count):
        extent = dilations[i] * (kernel[i] - 1) + 1
        yield sizes[2 + i], extent, strides[i], pads[i] + pads[count + i]


def _slid(site: Site, kernel: Shape) -> Shape:
    """The spatial sizes after sliding a window."""
    if site.inputs[0].shape is None:
        return site.unknown_shape(len(kernel) + 2)[2:]
    same = (site.attribute("auto_pad") or "").startswith("SAME")
    rounds_up = bool(site.attribute("ceil_mode"))
    sizes: list[Dim] = []
    for axis, (size, extent, stride, padding) in enumerate(_axes(site, kernel)):
        room = size - 1 if same else size + padding - extent
        # Runtimes disagree on a last window that hangs over, and on dilation with SAME.
        is_exact = not rounds_up or (isinstance(room, int) and room % stride == 0 and not padding)
        if not is_exact or (same and extent != kernel[axis]):
            sizes.append(site.unknown(axis + 2))
        elif stride == 1:
            sizes.append(room + 1)
        elif isinstance(room, int):
            sizes.append(room // stride + 1 if room >= 0 else site.unknown(axis + 2))
        else:
            sizes.append(dims.atom("windows", site.node.op_type, room, stride))
    return tuple(sizes)


def _batch(site: Site) -> Dim:
    shape = site.inputs[0].shape
    return shape[0] if shape else site.unknown(0)


@transfer("Conv", "ConvInteger")
def _conv(site: Site) -> Fact:
    weights = site.shape(1)
    dtype = ir.DataType.INT32 if site.node.op_type == "ConvInteger" else site.inputs[1].dtype
    return Fact(dtype, (_batch(site), weights[0], *_slid(site, weights[2:])))


@transfer("QLinearConv")
def _qlinear_conv(site: Site) -> Fact:
    weights = site.shape(3)
    return Fact(site.inputs[7].dtype, (_batch(site), weights[0], *_slid(site, weights[2:])))


@transfer("ConvTranspose")
def _conv_transpose(site: Site) -> Fact:
    weights = site.shape(1)
    sizes = site.unknown_shape(len(weights))[2:]
    is_explicit = site.attribute("auto_pad") in ("NOTSET", "VALID")
    if is_explicit and not site.attribute("output_shape") and site.inputs[0].shape is not None:
        extras = site.attribute("output_padding") or [0] * len(sizes)
        axes = zip(_axes(site, weights[2:]), extras, strict=True)
        sizes = tuple((n - 1) * step + span - pad + extra for (n, span, step, pad), extra in axes)
    return Fact(site.inputs[1].dtype, (_batch(site), weights[1] * site.attribute("group"), *sizes))


@transfer("AveragePool", "LpPool", "MaxPool")
def _pool(site: Site) -> list[Fact]:
    shape = (*site.shape()[:2], *_slid(site, tuple(site.attribute("kernel_shape"))))
    return [Fact(site.dtype, shape), Fact(ir.DataType.INT64, shape)]


@transfer("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def _global_pool(site: Site) -> Fact:
    shape = site.shape()
    return Fact(site.dtype, (*shape[:2], *[1] * (len(shape) - 2)))


@transfer("Resize", "Upsample")
def _resize(site: Site) -> Fact:
    source, shape = site.shape(), list(site.shape())
    axes = site.attribute("axes") or range(len(shape))
    if sizes := site.sizes("sizes"):
        if site.attribute("keep_aspect_ratio_policy") not in (None, "stretch"):
            raise Undecided
        for axis, size in zip(axes, sizes, strict=True):
            shape[axis] = size
        return Fact(site.dtype, tuple(shape))
    if site.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Undecided
    for axis, scale in zip(axes, site.attribute("scales") or (), strict=True):
        size = source[axis]
        if float(scale).is_integer():
            shape[axis] = size * int(scale)
        elif isinstance(size, int) and (size * scale).is_integer():
            shape[axis] = int(size * scale)
        else:
            shape[axis] = dims.atom("scaled", size, scale)
    return Fact(site.dtype, tuple(shape))
