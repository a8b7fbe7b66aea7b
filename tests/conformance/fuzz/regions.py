"""Stretches of a convolutional network: windows of any kind, and what lies between them."""

import numpy as np

from tests.conformance.fuzz.layers import either, hard, per_channel, plain, swish, weights
from tests.conformance.random_graphs import Reject

COORDINATES = "asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"
ROUNDINGS = "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"


def picks(g, count, *choices):
    return [g.choice(choices) for _ in range(count)]


def conv(g, x, channels, spatial, columns=None, *, keeps_size=False):
    """The result and its channels."""
    columns = columns or g.choice((1, 3, 8, 12, 16, 32, channels, channels))
    groups = g.choice([1, 1, 1, *(n for n in (2, 4, channels) if not channels % n + columns % n)])
    taps, dilations = picks(g, spatial, 1, 3, 3, 5, 7), picks(g, spatial, 1, 1, 1, 2, 3)
    taps = [1] * spatial if g.chance(0.3) else taps
    halves = [step * (count // 2) for count, step in zip(taps, dilations, strict=True)]
    settings = {"dilations": dilations, "pads": halves * 2}
    if not keeps_size and g.chance(0.5):
        taps, strides = picks(g, spatial, 1, 2, 3, 4), picks(g, spatial, 1, 2, 2, 3)
        settings = {"strides": strides, "pads": picks(g, 2 * spatial, 0, 1, 2)}
        if g.chance(0.3):
            settings = {"strides": strides, "auto_pad": g.choice(("SAME_UPPER", "SAME_LOWER"))}
    operands = [weights(g, columns, channels // groups, *taps), g.data([columns])]
    return g.add("Conv", x, *operands[: g.choice((1, 2, 2))], group=groups, **settings), columns


def transposed(g, x, channels, spatial):
    columns, strides = g.choice((1, 8, channels)), picks(g, spatial, 1, 2, 2, 3)
    groups = channels if columns == channels and g.chance(0.3) else 1
    w = weights(g, channels, columns // groups, *picks(g, spatial, 1, 2, 3, 4))
    extras = [g.choice(range(stride)) for stride in strides]
    settings = {"strides": strides, "pads": picks(g, 2 * spatial, 0, 0, 1), "group": groups}
    return g.add(
        "ConvTranspose", x, w, g.data([columns]), output_padding=extras, **settings
    ), columns


def enlarged(g, x, spatial):
    """So that pixels are left. What a window makes of an image with none is up to the runtime."""
    return g.add("Pad", x, pads=[0, 0, *[1] * spatial] * 2, mode="edge")


def pool(g, x, channels, spatial):
    kind, taps = g.choice(("MaxPool", "AveragePool")), picks(g, spatial, 1, 2, 3)
    settings = {"strides": picks(g, spatial, 1, 2), "pads": [g.choice(range(n)) for n in taps * 2]}
    # ONNX does not say what a window counts if it is larger than the padded image.
    if kind == "AveragePool" and g.chance(0.5):
        settings |= {"count_include_pad": 1, "pads": [n // 2 for n in taps * 2]}
    # ONNX Runtime 1.24 has another size for some windows that hang over.
    if g.chance(0.2):
        settings = {"strides": [min(2, n) for n in taps], "ceil_mode": 1}
    if any(sum(settings.get("pads", ())[axis::spatial]) < n - 1 for axis, n in enumerate(taps)):
        x = enlarged(g, x, spatial)
    return g.add(kind, x, kernel_shape=taps, **settings), channels


def resize(g, x, channels, spatial):
    settings = {
        "mode": g.choice(("nearest", "linear")),
        "coordinate_transformation_mode": g.choice(COORDINATES),
        "nearest_mode": g.choice(ROUNDINGS),
        "roi": np.float32([]) if g.opset in (11, 12) else None,
    }
    if g.opset < 13 or g.chance(0.6):
        scales = np.float32([1, 1, *picks(g, spatial, 1, 2, 2, 3, 0.5, 0.7)])
        x = enlarged(g, x, spatial) if scales.min() < 1 else x
        return g.add("Resize", x, scales=scales, **settings), channels
    front = g.add("Slice", g.add("Shape", x), starts=[0], ends=[2])
    sizes = g.add("Concat", front, np.int64(picks(g, spatial, 1, 2, 5, 9, 14)), axis=0)
    return g.add("Resize", x, "", "", sizes, **settings), channels


def pad(g, x, channels, spatial):
    pads = [0, 0, *picks(g, spatial, 0, 1, 2), 0, 0, *picks(g, spatial, 0, 1)]
    return g.add("Pad", x, pads=pads, mode=g.choice(("constant", "reflect", "edge"))), channels


def branches(g, x, channels, spatial):
    if channels < 2:
        raise Reject
    first = g.choice(range(1, channels))
    a, b = g.add("Split", x, outputs=2, axis=1, split=[first, channels - first])
    c, _ = conv(g, b, channels - first, spatial, channels - first, keeps_size=True)
    parts = [a, b, either(g, "Add", b, c) if g.chance(0.5) else c]
    g.random.shuffle(parts)
    return g.add("Concat", *parts, axis=1), 2 * channels - first


def residual(g, x, channels, spatial):
    y, _ = conv(g, plain(g, x), channels, spatial, channels, keeps_size=True)
    return either(g, "Add", x, y), channels


def gate(g, x, channels, spatial):
    whole = g.add(g.choice(("GlobalAveragePool", "GlobalAveragePool", "GlobalMaxPool")), x)
    y = g.add("Conv", whole, weights(g, channels, channels, *[1] * spatial))
    return either(g, "Mul", x, g.add("Sigmoid", y)), channels


def norm(g, x, channels, spatial):
    # Where all pixels are equal, ONNX Runtime's own result is off by hundreds of rounding errors.
    x = g.add("Pad", x, pads=[0, 0, *[1] * spatial, 0, 0, *[0] * spatial])
    groups = g.choice([n for n in (1, 2, 4, channels) if channels % n == 0])
    lists = g.data([groups]), g.data([groups])
    if groups == channels:
        return g.add("InstanceNormalization", x, *lists), channels
    y = g.add("InstanceNormalization", g.add("Reshape", x, np.int64([0, groups, -1])), *lists)
    return g.add("Reshape", y, g.add("Shape", x)), channels


def elementwise(g, x, channels, spatial):
    if g.chance(0.4):
        return per_channel(g, x, channels, spatial), channels
    return g.choice((plain, plain, hard, swish))(g, x), channels


def reduce(g, x, channels, spatial):
    axis, kind = g.choice(range(spatial + 2)), g.choice(("ReduceMean", "ReduceMax"))
    return either(g, "Sub", x, g.add(kind, x, axes=[axis])), channels


LAYERS = conv, conv, conv, transposed, pool, resize, pad, branches, residual, gate, norm, reduce


def region(g):
    spatial = g.choice((1, 2, 2))
    lengths = (7, 20, 61) if spatial == 1 else (1, 4, 7, 10)
    sizes = [g.choice((1, 2)), channels := g.choice((1, 3, 8, 32)), *picks(g, spatial, *lengths)]
    shapes = g.shapes(sizes, g.choice(([0], [0, spatial + 1], [])))
    # What a window makes of an image with no pixels is up to the runtime.
    x = g.input([[*each[:2], *(size or 3 for size in each[2:])] for each in shapes])
    y, channels = conv(g, x, channels, spatial)
    for _ in range(g.choice((1, 2, 3, 4))):
        y, channels = g.choice((*LAYERS, *[elementwise] * 4))(g, y, channels, spatial)
    return y
