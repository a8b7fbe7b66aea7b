"""The layers of real networks, as exporters spell them, and what nearly looks like them.

These are what our recognisers, lowering rules and kernels match, and what ONNX Runtime fuses.
"""

import numpy as np
import onnx

from tests.conformance import random_steps as common
from tests.conformance.random_graphs import Reject
from tests.conformance.random_steps import broadcastable, has_axes, is_float

FLOAT = onnx.TensorProto.FLOAT


def nearly(g, usual, *others):
    """Mostly the constant that makes a formula what it seems to be."""
    return np.float32(g.choice(others) if g.chance(0.15) else usual)


def either(g, kind, a, b):
    return g.add(kind, *((a, b) if g.chance(0.7) else (b, a)))


def weights(g, *shape):
    return g.data(shape) / np.float32(2 ** round(np.log2(np.prod(shape[1:]) or 1) / 2))


def gelu(g, x):
    if g.chance(0.5):
        curve = g.add("Erf", g.add("Div", x, nearly(g, 2**0.5, 1.4, 2)))
    else:
        cube = either(g, "Mul", g.add("Pow", x, nearly(g, 3, 2)), nearly(g, 0.044715, 0.05))
        inner = either(g, "Mul", either(g, "Add", x, cube), nearly(g, (2 / np.pi) ** 0.5, 0.8))
        curve = g.add("Tanh", inner)
    factors = [x, either(g, "Add", curve, nearly(g, 1, 2)), nearly(g, 0.5, 0.25)]
    g.random.shuffle(factors)
    return either(g, "Mul", g.add("Mul", *factors[:2]), factors[2])


def swish(g, x):
    inner = either(g, "Mul", x, nearly(g, 1.702, -1, 0)) if g.chance(0.5) else x
    return either(g, "Mul", x, g.add("Sigmoid", inner))


def mish(g, x):
    return either(g, "Mul", x, g.add("Tanh", g.add("Softplus", x)))


def hard(g, x):
    y = g.add("Clip", g.add("Add", x, nearly(g, 3, 2)), min=np.float32(0), max=nearly(g, 6, 5))
    y = either(g, "Mul", x, y) if g.chance(0.5) else y
    return g.add("Div", y, nearly(g, 6, 3))


def leaky(g, x):
    is_above = g.add(g.choice(("Greater", "GreaterOrEqual")), x, nearly(g, 0, 1))
    return g.add("Where", is_above, x, either(g, "Mul", x, nearly(g, 0.1, 0, -1, 2)))


def clipped(g, x):
    x = g.add("Relu", x) if g.chance(0.5) else x
    return g.add("Clip", x, min=nearly(g, 0, -1, 1), max=nearly(g, 6, -0.5, np.inf))


def plain(g, x):
    return g.add(g.choice(("Relu", "Relu", "LeakyRelu", "Tanh", "Sigmoid", "HardSigmoid")), x)


def activated(g, x):
    return g.choice((gelu, swish, hard, leaky, clipped, plain, plain))(g, x) if g.chance(0.7) else x


def activation(g):
    x, a = g.pick(is_float)
    if g.chance(0.3):
        x = either(g, "Add", x, g.data(g.choice((a.shape[-1:], broadcastable(g, a.shape)))))
    return g.choice((gelu, gelu, swish, mish, hard, leaky, clipped))(g, x)


def norm(g):
    x, a = g.pick(lambda a: is_float(a) and has_axes(a))
    if g.chance(0.3):
        a = g.array(x := g.input(g.shapes([2, 3, g.choice((4, 16, 20))], [0, 1])))
    if g.chance(0.3):
        x = g.add("Add", x, g.like(x)) if g.chance(0.7) else g.add("Add", g.data(a.shape[-1:]), x)
    axes = g.choice(([-1], [-1], [-1], [-1], [-2, -1], common.some_axes(g, a.ndim)))
    row = a.shape[-len(axes) :]
    gain, bias = (g.data(row if g.chance(0.8) else broadcastable(g, a.shape)) for _ in range(2))
    epsilon = nearly(g, 1e-5, 1e-12, 0.5)
    if g.chance(0.3):
        kind, *lists = g.choice((("LayerNormalization", gain, bias), ("RMSNormalization", gain)))
        return g.add(kind, x, *lists, axis=-len(axes), epsilon=epsilon)
    if g.chance(0.6):
        x = g.add("Sub", x, g.add("ReduceMean", x, axes=axes))
    squares = g.add("Pow", x, nearly(g, 2, 4)) if g.chance(0.7) else g.add("Mul", x, x)
    mean = g.add("ReduceMean", squares, axes=axes if g.chance(0.9) else [0])
    root = g.add("Sqrt", either(g, "Add", mean, epsilon))
    y = g.add("Div", x, root) if g.chance(0.7) else g.add("Mul", x, g.add("Reciprocal", root))
    y = either(g, "Mul", y, gain) if g.chance(0.8) else y
    return either(g, "Add", y, bias) if g.chance(0.6) else y


def guarded(g, shares):
    return g.add("Where", g.add("IsNaN", shares), nearly(g, 0, 1), shares)


def softmax(g):
    x, a = g.pick(lambda a: is_float(a) and has_axes(a))
    if g.chance(0.4):
        x = g.add("MatMul", x, g.data((a.shape[-1], g.choice((3, 5)))))
    axis = a.ndim - 1 if g.chance(0.7) else common.some_axis(g, a.ndim)
    y = g.add(g.choice(("Softmax", "Softmax", "LogSoftmax")), x, axis=axis)
    return guarded(g, y) if g.chance(0.5) else y


def heads(g):
    """[batch, heads, length, width]"""
    if g.chance(0.3):
        return g.pick(lambda a: is_float(a) and a.ndim == 4)[0]
    sizes = [g.choice((1, 2)), g.choice((1, 2, 3)), g.choice((1, 3, 6)), g.choice((4, 8))]
    return g.input(g.shapes(sizes, g.choice(([0, 2], [0, 2], [2], []))))


def attention(g):
    q = heads(g)
    count = g.choice((None, None, None, 1, 5, 18, 512, 512))
    k, v = (g.like(q, lambda s: (*s[:2], count or s[2], s[3])) for _ in range(2))
    scaled = g.add("Mul", q, np.float32(0.35)) if g.chance(0.3) else q
    scores = g.add("MatMul", scaled, g.add("Transpose", k, perm=[0, 1, 3, 2]))
    if g.chance(0.6):
        scores = g.add(g.choice(("Div", "Mul")), scores, nearly(g, 8**0.5, -1, 0.125))
    rows = g.chance(0.5)
    sizes = lambda s: (s[0], 1, s[2] if rows else 1, count or s[2])  # noqa: E731
    low = np.float32(g.choice((-np.inf, -np.inf, -1e4, np.finfo(np.float32).min)))
    match g.choice((None, "bias", "added", "chosen")):
        case "bias":
            scores = g.add("Add", scores, g.like(q, sizes))
        case "added":
            mask = g.add("Where", g.like(q, sizes, bool), np.float32(0), low)
            scores = either(g, "Add", scores, mask)
        case "chosen":
            scores = g.add("Where", g.like(q, sizes, bool), scores, low)
    shares = g.add("Softmax", scores, axis=3 if g.chance(0.9) else 2)
    y = g.add("MatMul", guarded(g, shares) if g.chance(0.5) else shares, v)
    return g.add("Transpose", y, perm=[0, 2, 1, 3]) if g.chance(0.5) else y


def rotary(g):
    x = heads(g)
    half, shared = g.array(x).shape[3] // 2, g.chance(0.5)
    angles = g.like(x, lambda s: (1 if shared else s[0], 1, s[2], half))
    other = angles if g.chance(0.85) else g.like(angles)
    both = g.add("Concat", angles, other, axis=3)
    low, high = (g.add("Slice", x, starts=[n], ends=[n + half], axes=[3]) for n in (0, half))
    turned = g.add("Concat", g.add("Neg", high), low if g.chance(0.9) else high, axis=3)
    parts = g.add("Mul", x, g.add("Cos", both)), g.add("Mul", turned, g.add("Sin", both))
    return g.add("Add", *parts)


def dense(g):
    x, a = g.pick(lambda a: is_float(a) and a.ndim > 1)
    depth, y = a.shape[-1], x
    if g.chance(0.3):
        y = g.add(g.choice(("Mul", "Div", "Add")), y, g.data(g.choice(([], [depth]))) + 3)
    for count in g.choice(([4], [5], [20], [17, depth], [64, 64, 4])):
        if g.chance(0.2):
            y = g.add("MatMul", y, g.add("Transpose", weights(g, count, depth)))
        else:
            y = g.add("MatMul", y, weights(g, count, depth).T)
        y = either(g, "Add", y, g.data([count])) if g.chance(0.7) else y
        y = g.add(g.choice(("Mul", "Div")), y, np.float32(0.3)) if g.chance(0.2) else y
        y, depth = activated(g, y) if g.chance(0.5) else y, count
    if depth == a.shape[-1] and g.chance(0.7):
        y = g.add("Add", y, x)
    if a.ndim > 2 and g.chance(0.3):
        y = g.add("Gather", y, np.int64(g.choice((0, -1))), axis=1)
    return y


def table(g):
    like, _ = g.pick(lambda a: a.ndim < 4)
    rows = g.data((g.choice((3, 9)), g.choice((1, 4, 6))))
    ids = g.like(like, dtype=np.int64)
    if g.chance(0.4):
        last = g.add("Unsqueeze", ids, axes=[g.array(ids).ndim])
        classes = np.arange(len(rows)) + g.chance(0.15)
        return g.add("MatMul", g.add("Cast", g.add("Equal", last, classes), to=FLOAT), rows)
    y = g.add("Gather", rows, g.add("Mod", ids, np.int64(len(rows))))
    return activated(g, g.add(g.choice(("Mul", "Div", "Add")), y, g.data(rows.shape[1:]) + 3))


def image(g, rank):
    if g.chance(0.3):
        x, _ = g.pick(lambda a: is_float(a) and a.ndim == rank)
        if all(each.ndim == rank and all(each.shape[1:]) for each in g.arrays[x]):
            return x
    sizes = [g.choice((1, 2)), g.choice((1, 3, 4, 16)), *[g.choice((3, 4, 6))] * (rank - 2)]
    shapes = g.shapes(sizes, g.choice(([0], [0], [0, rank - 1], [])))
    # What a window makes of an image with no pixels is up to the runtime.
    return g.input([[*each[:2], *(size or 3 for size in each[2:])] for each in shapes])


def conv(g, x, inputs, outputs, spatial):
    size = g.choice((1, 1, 3))
    groups = inputs if inputs == outputs and g.chance(0.3) else 1
    operands = [weights(g, outputs, inputs // groups, *[size] * spatial), g.data([outputs])]
    pads = [size // 2] * 2 * spatial
    if size > 1 and g.chance(0.3):
        x, pads = g.add("Pad", x, pads=[0, 0, *pads[:spatial]] * 2), None
    return g.add("Conv", x, *operands[: g.choice((1, 2))], group=groups, pads=pads)


def per_channel(g, x, count, spatial):
    if g.chance(0.4):
        lists = g.data([count]), g.data([count]), g.data([count]), np.abs(g.data([count])) + 0.1
        return g.add("BatchNormalization", x, *lists)
    k = g.data(g.choice(([], [count] + [1] * spatial)))
    return g.add(g.choice(("Add", "Sub", "Mul", "Div")), x, k)


def convolutions(g):
    spatial = g.choice((1, 2, 2, 2))
    x = image(g, spatial + 2)
    inputs, count = g.array(x).shape[1], g.choice((3, 8, 16, 16))
    y = conv(g, x, inputs, count, spatial)
    for _ in range(g.choice((0, 1, 2, 3))):
        match g.choice(("channels", "channels", "activation", "activation", "sum", "gate", "pool")):
            case "channels":
                y = per_channel(g, y, count, spatial)
            case "activation":
                y = g.choice((plain, plain, clipped, hard, swish))(g, y)
            case "sum":
                batch = lambda s: (g.choice((s[0], 1 if s[0] != 1 else 2)), *s[1:])  # noqa: E731
                other = g.like(x, batch) if g.chance(0.6) else x
                y = either(g, "Add", y, conv(g, other, inputs, count, spatial))
            case "gate":
                gate = g.add(
                    "Sigmoid", conv(g, g.add("GlobalAveragePool", y), count, count, spatial)
                )
                gated = g.add("Mul", y, gate)
                y = g.add("Add", y, gated) if g.chance(0.5) else gated
            case "pool":
                pads = [0, 0, *[1] * spatial] * 2
                kind = g.choice(("MaxPool", "AveragePool"))
                y = g.add(kind, g.add("Pad", y, pads=pads), kernel_shape=[3] * spatial)
    return conv(g, y, count, g.choice((2, count)), spatial) if g.chance(0.6) else y


def upsample(g):
    spatial = g.choice((1, 2, 2))
    x = image(g, spatial + 2)
    inputs, count, size = g.array(x).shape[1], g.choice((2, 4, 16)), g.choice((2, 2, 2, 4))
    y = g.add("Pad", x, pads=[0, 0, *[1] * spatial] * 2) if g.chance(0.3) else x
    y = g.add("Mul", y, np.float32(0.3)) if g.chance(0.2) else y
    operands = weights(g, inputs, count, *[size] * spatial), g.data([count])
    pads = [g.choice((0, size // 2 - 1, size - 2))] * 2 * spatial
    y = g.add("ConvTranspose", y, *operands, strides=[2] * spatial, pads=pads)
    y = plain(g, y) if g.chance(0.5) else y
    return conv(g, y, count, g.choice((1, 3)), spatial) if g.chance(0.5) else y


def wide_conv(g):
    """Large enough for Winograd's method, and so rare. On a mask, it looks for the holes."""
    if not g.chance(0.06):
        raise Reject
    shapes, ones = [(1, 192, 23, 23)] * len(g.feeds), np.ones((192, 192, 3, 3), np.float32)
    if is_mask := g.chance(0.5):
        mask = np.ones(shapes[0], np.float32)
        mask[:, :, 5:15, 6:19] = 0
    x = g.given([mask] * len(shapes)) if is_mask else g.input(shapes)
    del g.arrays[x]
    y = g.add("Conv", x, ones if is_mask else weights(g, *ones.shape), pads=[1] * 4)
    y = g.add("Slice", y, starts=[0], ends=[2], axes=[1])
    return g.add("Equal", y, np.float32(0)) if is_mask else y


STEPS = [
    *(
        activation,
        activation,
        norm,
        norm,
        norm,
        softmax,
        attention,
        attention,
        rotary,
        dense,
        dense,
    ),
    *(table, convolutions, convolutions, convolutions, upsample, wide_conv),
]
