"""Random graphs that are rich in what kernels take."""

import numpy as np

from tests.conformance import random_steps as common
from tests.conformance.random_graphs import Growing
from tests.conformance.random_steps import broadcastable, has_axes, is_float, some_axis


def new_input(g, like, sizes):
    """An input of `sizes(shape of like)` on each feed. Those that never change are declared."""
    name, arrays = g.name(), [g.data(sizes(each.shape)) for each in g.arrays[like]]
    for feed, array in zip(g.feeds, arrays, strict=True):
        feed[name] = array
    if len({array.ndim for array in arrays}) > 1:
        raise common.Reject
    dims = zip(*(array.shape for array in arrays), strict=True)
    declared = [each[0] if len(set(each)) == 1 and g.chance(0.8) else None for each in dims]
    g.inputs.append(common.helper.make_tensor_value_info(name, 1, declared))
    g.arrays[name] = arrays
    return name


def is_matrix(array):
    return is_float(array) and array.ndim > 1


def widen(g):
    x, a = g.pick(has_axes)
    return g.add("Tile", x, repeats=[1] * (a.ndim - 1) + [g.choice((3, 5, 9))])


def linear(g):
    x, a = g.pick(is_matrix)
    return g.add("MatMul", x, g.data((a.shape[-1], g.choice((4, 6, 17)))) / 4)


def matmul(g):
    x, _ = g.pick(is_matrix)
    columns, start = g.choice((4, 6, 17)), g.choice((0, 0, 1))
    return g.add("MatMul", x, new_input(g, x, lambda s: (*s[start:-2], s[-1], columns)))


def two_matmuls(g):
    x, a = g.pick(is_matrix)
    both = [new_input(g, x, lambda s: (*s[:-2], s[-1], 4)), g.data((a.shape[-1], 4))]
    g.random.shuffle(both)
    first, second = (g.add("MatMul", x, each) for each in both)
    y = g.add("Reshape", g.add("Add", first, second), shape=g.choice(([-1, 4], [-1, 1, 4])))
    return g.add("Add", y, first) if g.chance(0.3) else y


def attention(g):
    x, _ = g.pick(is_matrix)
    keys = g.choice((4, 5, 18))
    y = g.add("MatMul", x, new_input(g, x, lambda s: (*s[:-2], s[-1], keys)))
    if g.chance(0.6):
        y = g.add("Add", y, new_input(g, x, lambda s: (s[-2], keys)))
    y = g.add("Softmax", y, axis=g.array(x).ndim - 1)
    if g.chance(0.4):
        y = g.add("Where", g.add("IsNaN", y), np.float32(0), y)
    return g.add("MatMul", y, new_input(g, x, lambda s: (*s[:-2], keys, 5)))


def wider_operand(g):
    x, _ = g.pick(is_float)
    other = new_input(g, x, lambda s: [g.choice((1, n, n if n != 1 else 3)) for n in s])
    return g.add(g.choice(("Add", "Mul", "Sub")), x, other)


def look_up(g):
    x, a = g.pick(has_axes)
    indices = g.add("Cast", g.add("Greater", g.pick(is_float, True)[0], np.float32(0)), to=7)
    kind = g.choice(("Gather", "Gather", "GatherElements"))
    return g.add(kind, x, g.add("Neg", indices), axis=some_axis(g, a.ndim))


def triangle(g):
    x, _ = g.pick(lambda a: a.ndim > 1)
    return g.add("Trilu", x, np.int64(g.choice((-1, 0, 1))), upper=g.choice((0, 1)))


def wide_pad(g):
    x, a = g.pick(has_axes)
    return g.add("Pad", x, pads=[g.choice((0, 0, 1, 9)) for _ in range(2 * a.ndim)])


def masked(g):
    x, a = g.pick(is_float)
    return g.add("Where", g.data(broadcastable(g, a.shape)) > 0, x, np.float32(-1))


STEPS = [
    *(widen, widen, linear, matmul, two_matmuls, attention, wider_operand, look_up, triangle),
    *(wide_pad, masked, common.transpose, common.transpose, common.reshape, common.reshape),
    *(common.view, common.slice_, common.gather, common.concat, common.split, common.repeat),
    *(common.computed_reshape, common.cast, common.constant_arithmetic, common.arithmetic),
    *(common.unary, common.clip, common.where, common.reduce, common.reduce, common.product),
    *(common.swap_last_axes, common.transposed_region, common.use_sizes, common.sizes),
]


def random_model(seed):
    """A valid model, and feeds on which it runs. One in five has every kind of operator."""
    if seed % 5 == 0:
        return common.random_model(seed, 8)
    g = Growing(seed)
    g.steps = g.random.sample(STEPS, g.choice((4, 8, len(STEPS))))
    common.grow(g, g.choice((3, 6, 9)))
    return g.finish()
