"""The fuzzer's quantised convolutions, and quantised matmuls wide enough to get a kernel."""

import numpy as np

from tests.conformance.fuzz.layers import image
from tests.conformance.random_graphs import Reject


def now_and_then(seed):
    """The steps that the graph of this seed may take."""
    steps = {7: [dynamic, integer, qlinear, dequantised], 11: [convolutions] * 2}
    return steps.get(seed % 12, [])


def is_matrix(array):
    return array.dtype == np.float32 and array.ndim > 1


def integers(g, dtype, *shape):
    """Signed weights stay small, so that the original's own sums are exact on every CPU."""
    least, most = (0, 255) if dtype == np.uint8 else (-64, 64)
    return np.asarray(g.numbers.integers(least, most + 1, shape), dtype)


def weights(g, depth):
    """With their scales and zero points. The scales are powers of two, which round nothing."""
    dtype, columns = g.choice((np.uint8, np.int8)), g.choice((32, 33, 70))
    shape = g.choice(((), (columns,)))
    scales = np.asarray(2.0 ** g.numbers.integers(-8, -5, shape), np.float32)
    return integers(g, dtype, depth, columns), scales, integers(g, dtype, *shape)


def activations(g, dtype=np.uint8):
    """Bytes with their grid, and their depth."""
    x, a = g.pick(is_matrix)
    grid = np.float32(g.choice((0.25, 1 / 32))), dtype(g.choice((0, 3, 127)))
    return g.add("QuantizeLinear", x, *grid), grid, a.shape[-1]


def dynamic(g):
    """On finite inputs of its own: ONNX gives a range with a NaN or an infinity no meaning."""
    depth = g.choice((1, 5, 40))
    x = g.given([g.data([g.choice((1, 2, 7)), depth]) for _ in g.feeds])
    q, scale, zero = g.add("DynamicQuantizeLinear", x, outputs=3)
    w, scales, zeros = weights(g, depth)
    sums = g.add("Cast", g.add("MatMulInteger", q, w, zero, zeros), to=1)
    return g.add("Mul", sums, g.add("Mul", scale, scales))


def integer(g):
    x, (_, zero), depth = activations(g)
    w, _, zeros = weights(g, depth)
    return g.add("MatMulInteger", x, w, zero, zeros)


def qlinear(g):
    x, grid, depth = activations(g)
    if depth == 0:  # ONNX Runtime does not write the result of an empty sum.
        raise Reject
    y = g.add("QLinearMatMul", x, *grid, *weights(g, depth), *grid)
    return g.add("DequantizeLinear", y, *grid)


def dequantised(g):
    if g.chance(0.3):
        x, a = g.pick(is_matrix)
        depth = a.shape[-1]
    else:
        q, grid, depth = activations(g, g.choice((np.uint8, np.int8)))
        x = g.add("DequantizeLinear", q, *grid)
    return g.add("MatMul", x, g.add("DequantizeLinear", *weights(g, depth)))


def convolution(g, x, grid, spatial, channels, columns):
    """From bytes to floats. No sum is too large for the original's floats to hold it."""
    dtype, taps = g.choice((np.uint8, np.int8)), g.choice((1, 3, 3))
    groups = channels if channels == columns and g.chance(0.4) else 1
    w = integers(g, dtype, columns, channels // groups, *[taps] * spatial)
    zero = integers(g, dtype) if g.chance(0.7) else dtype(0)
    scales = np.asarray(2.0 ** g.numbers.integers(-11, -8, g.choice(((), (columns,)))), np.float32)
    settings = {"group": groups, "pads": [taps // 2] * 2 * spatial}
    settings["strides"] = [g.choice((1, 1, 1, 2))] * spatial
    is_unsigned = grid[1].dtype == np.uint8
    if is_unsigned and dtype == np.uint8 and g.chance(0.4):
        sums = g.add("ConvInteger", x, w, grid[1], zero, **settings)
        return g.add("Mul", g.add("Cast", sums, to=1), np.float32(2**-12))
    if (is_unsigned or dtype == np.int8) and g.chance(0.4):
        y = g.add("QLinearConv", x, *grid, w, scales, zero, *grid, **settings)
        return g.add("DequantizeLinear", y, *grid)
    floats = g.add("DequantizeLinear", w, scales, np.full(scales.shape, zero), axis=0)
    return g.add("Conv", g.add("DequantizeLinear", x, *grid), floats, **settings)


def convolutions(g):
    """The zero point is even: some of ONNX Runtime's kernels add it before they round a tie."""
    spatial, dtype = g.choice((1, 2, 2)), g.choice((np.uint8, np.int8))
    grid, columns = (np.float32(1 / 8), dtype(g.choice((0, 4, 126)))), g.choice((3, 16, 20))
    x = image(g, spatial + 2)
    y = convolution(
        g, g.add("QuantizeLinear", x, *grid), grid, spatial, g.array(x).shape[1], columns
    )
    for _ in range(g.choice((0, 1, 2, 3))):
        q = g.add("QuantizeLinear", y, *grid)
        x = g.add("DequantizeLinear", q, *grid)
        match g.choice(("layer", "residual", "square", "Relu", "pool")):
            case "layer":
                y = convolution(g, q, grid, spatial, columns, columns)
            case "residual":
                y = g.add("Add", x, convolution(g, q, grid, spatial, columns, columns))
            case "square":
                y = g.add("Mul", x, x)
            case "Relu":
                y = g.add("Relu", x)
            case "pool":
                y = g.add("MaxPool", x, kernel_shape=[3] * spatial, pads=[1] * 2 * spatial)
    return y
