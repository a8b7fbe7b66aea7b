"""The steps that random graphs are made of: what rules match, and what nearly looks like it."""

import math

import numpy as np
import onnx
from onnx import helper

from tests.conformance.random_graphs import Growing, Reject

STEPS = []
INT_MAX = 2**63 - 1


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def random_model(seed, steps):
    """A valid model of about `steps` steps, and feeds of several sizes on which it runs."""
    g = Growing(seed)
    # A few kinds of step at a time meet each other far more often than all of them would.
    g.steps = g.random.sample(STEPS, g.choice((3, 6, 12, len(STEPS))))
    grow(g, steps)
    return g.finish()


def grow(g, steps):
    for _ in range(steps):
        any(g.attempt(g.choice(g.steps)) for _ in range(8))


def is_float(array):
    return array.dtype == np.float32


def is_number(array):
    return array.dtype != bool


def has_axes(array):
    return array.ndim > 0


def is_sizes(array):
    return array.dtype == np.int64 and array.ndim == 1 and 0 < array.size < 6


def spelled(g, axis, rank):
    """`axis`, from the front or from the back."""
    return axis - rank if g.opset >= 11 and g.chance(0.4) else axis


def some_axis(g, rank):
    return spelled(g, g.choice(range(rank)), rank)


def some_axes(g, rank):
    axes = g.random.sample(range(rank), min(rank, g.choice((1, 1, 2))))
    return [spelled(g, axis, rank) for axis in axes]


def broadcastable(g, shape):
    """A shape that broadcasts against `shape`, and that may widen it."""
    sizes = [g.choice((1, size, size if size != 1 else 2)) for size in shape]
    return g.choice(([], [], [1], sizes, sizes[1:], sizes[-1:], [1] * (len(shape) + 1)))


def factor(g, shape, dtype=np.float32):
    return g.numbers.choice([-2, -1, 0.5, 1, 2], tuple(shape)).astype(dtype)


@step(3)
def transpose(g):
    x, a = g.pick(has_axes)
    perm = g.random.sample(range(a.ndim), a.ndim)
    return g.add("Transpose", x, perm=None if g.chance(0.2) else perm)


@step(2)
def transposed_region(g):
    x, a = g.pick(lambda a: is_float(a) and a.ndim > 1)
    other, _ = g.pick(lambda b: is_float(b) and b.shape == a.shape)
    if any(p.shape != q.shape for p, q in zip(g.arrays[x], g.arrays[other], strict=True)):
        raise Reject
    perm = g.random.sample(range(a.ndim), a.ndim)
    x, other = (g.add("Transpose", each, perm=perm) for each in (x, other))
    for _ in range(g.choice((1, 2, 3))):
        kind = g.choice(("Relu", "Add", "Sub", "PRelu", "Softmax", "Concat"))
        if kind in ("Softmax", "Concat"):
            x = g.add(kind, *[x, other][: 1 + (kind == "Concat")], axis=some_axis(g, a.ndim))
        else:
            k = g.data(broadcastable(g, a.transpose(perm).shape))
            operands = {"Relu": [], "PRelu": [g.data([1])]}.get(kind, [g.choice((other, k))])
            x = g.add(kind, x, *operands)
    return g.add("Transpose", x, perm=g.choice((np.argsort(perm).tolist(), perm)))


@step(3)
def reshape(g):
    x, a = g.pick()
    sizes = list(a.shape)
    cut = g.choice(range(len(sizes) + 1))
    merged = [*sizes[:cut], math.prod(sizes[cut:])], [math.prod(sizes[:cut]), *sizes[cut:]]
    target = g.choice((sizes, sizes[::-1], [*sizes[:cut], 1, *sizes[cut:]], *merged))
    target = [0 if sizes[i : i + 1] == [n] and g.chance(0.5) else n for i, n in enumerate(target)]
    if target and g.chance(0.6):
        target[g.choice(range(len(target)))] = -1
    return g.add("Reshape", x, shape=target)


@step(1)
def swap_last_axes(g):
    x, a = g.pick(lambda a: a.ndim > 2)
    *leading, rows, columns = (one_size(g, x, axis) for axis in range(a.ndim))
    flat = g.add("Reshape", x, g.add("Concat", np.array([-1]), rows, columns, axis=0))
    target = g.add("Concat", *leading, columns, rows, axis=0)
    return g.add("Reshape", g.add("Transpose", flat, perm=[0, 2, 1]), target)


@step(4)
def view(g):
    x, a = g.pick()
    kind = g.choice(("Unsqueeze", "Squeeze", "Flatten"))
    if kind == "Flatten":
        return g.add(kind, x, axis=spelled(g, g.choice(range(a.ndim + 1)), a.ndim))
    if kind == "Unsqueeze":
        return g.add(kind, x, axes=some_axes(g, a.ndim + g.choice((1, 2))))
    axis = g.choice(axis for axis, size in enumerate(a.shape) if size == 1)
    return g.add(kind, x, axes=None if g.chance(0.2) else [spelled(g, axis, a.ndim)])


@step(4)
def slice_(g):
    x, a = g.pick(has_axes)
    axes = some_axes(g, a.ndim)
    starts = [g.choice((0, 0, 0, 1, 2, -1, -2, -9)) for _ in axes]
    ends = [g.choice((1, 2, 3, -1, INT_MAX, INT_MAX, -INT_MAX, a.shape[i])) for i in axes]
    steps = [g.choice((1, 1, 2, -1, -2)) for _ in axes] if g.chance(0.4) else None
    if steps:  # ONNX Runtime and the standard disagree on going backwards to the largest end.
        ends = [-e if s < 0 and e == INT_MAX else e for e, s in zip(ends, steps, strict=True)]
    y = g.add("Slice", x, starts=starts, ends=ends, axes=axes, steps=steps)
    return g.add("Squeeze", y, axes=axes[:1]) if g.chance(0.2) else y


@step(2)
def gather(g):
    x, a = g.pick(has_axes)
    axis = some_axis(g, a.ndim)
    every = list(range(a.shape[axis]))
    indices = g.choice((0, -1, 1, [0], [-1], [[0]], every, every[::-1]))
    return g.add("Gather", x, np.array(indices, np.int64), axis=axis)


@step(3)
def concat(g):
    x, a = g.pick(has_axes)
    axis = g.choice(range(a.ndim))

    def fits(b):
        rests = (np.delete(each.shape, axis).tolist() for each in (a, b))
        return b.dtype == a.dtype and b.ndim == a.ndim and next(rests) == next(rests)

    parts = [x, *(g.pick(fits)[0] for _ in range(g.choice((0, 1, 1, 2))))]
    if g.chance(0.2):
        parts.append(g.data((*a.shape[:axis], g.choice((0, 1)), *a.shape[axis + 1 :]), a.dtype))
    g.random.shuffle(parts)
    for feed in range(len(g.feeds)):
        shapes = (g.arrays[p][feed].shape if isinstance(p, str) else p.shape for p in parts)
        # ONNX Runtime lets an empty part of any shape through, which the standard does not.
        if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
            raise Reject
    whole = g.add("Concat", *parts, axis=spelled(g, axis, a.ndim))
    sizes = [(g.array(p) if isinstance(p, str) else p).shape[axis] for p in parts]
    match g.choice(("Split", "Slice", "Gather", None, None, None)):
        case "Split":
            return g.add("Split", whole, outputs=len(sizes), axis=axis, split=sizes)
        case "Slice":
            return g.add("Slice", whole, starts=sizes[:1], ends=[sum(sizes[:2])], axes=[axis])
        case "Gather":
            return g.add("Gather", whole, np.int64(g.choice((0, -1))), axis=axis)
    return whole


@step(2)
def split(g):
    x, a = g.pick(has_axes)
    axis = some_axis(g, a.ndim)
    first = g.choice(range(a.shape[axis] + 1))
    even = {"num_outputs": 2} if g.opset >= 18 else {}
    settings = g.choice(({"split": [first, a.shape[axis] - first]}, even))
    parts = g.add("Split", x, outputs=2, axis=axis, **settings)
    if g.chance(0.4):
        return parts
    return g.add("Concat", *g.choice((parts, parts, parts[::-1])), axis=axis)


def one_size(g, x, axis):
    if g.opset >= 15 and g.chance(0.3):
        return g.add("Shape", x, start=axis, end=axis + 1)
    shape = g.add("Shape", x)
    if g.chance(0.3):
        return g.add("Slice", shape, starts=[axis], ends=[axis + 1])
    return g.add("Unsqueeze", g.add("Gather", shape, np.int64(axis)), axes=[0])


@step(4)
def computed_reshape(g):
    x, a = g.pick(has_axes)
    like = x if g.chance(0.7) else g.pick(lambda b: b.shape == a.shape)[0]
    sizes = [one_size(g, like, axis) for axis in range(a.ndim)]
    if g.chance(0.4):
        g.random.shuffle(sizes)
    if len(sizes) > 1 and g.chance(0.4):
        sizes[:2] = [g.add("Mul", *sizes[:2])]
    if g.chance(0.3):
        sizes.insert(g.choice(range(len(sizes))), np.array([1]))
    literal = g.opset >= 14 and g.chance(0.3)
    if g.chance(0.4) and not literal:
        sizes[g.choice(range(len(sizes)))] = np.array([-1])
    return g.add("Reshape", x, g.add("Concat", *sizes, axis=0), allowzero=literal or None)


@step(3)
def sizes(g):
    x, a = g.pick(has_axes)
    kind = g.choice(("Shape", "Shape", "Size", "one"))
    return one_size(g, x, g.choice(range(a.ndim))) if kind == "one" else g.add(kind, x)


@step(4)
def size_arithmetic(g):
    x, a = g.pick(is_sizes)
    other = g.pick(lambda b: is_sizes(b) and b.size in (1, a.size))[0]
    k = np.array([g.choice((-3, -1, 1, 2, 3, 2**31))])
    kind = g.choice(("Add", "Sub", "Mul", "Div", "Min", "Max", "Abs", "Neg", "Equal", "Less"))
    if kind in ("Abs", "Neg"):
        return g.add(kind, x)
    y = g.add(kind, x, k if kind == "Div" or g.chance(0.6) else other)
    return g.add("Where", y, other, x) if kind in ("Equal", "Less") and g.chance(0.7) else y


@step(3)
def use_sizes(g):
    sizes, values = g.pick(lambda a: is_sizes(a) and 0 <= a.min() <= a.max() < 7)
    if any(np.abs(each).max(initial=0) > 9 for each in g.arrays[sizes]):
        raise Reject
    x, a = g.pick(has_axes)
    kind = g.choice(("Expand", "ConstantOfShape", "Slice", "Range", "Reshape", "Tile"))
    if kind == "ConstantOfShape":
        fill = onnx.numpy_helper.from_array(g.data([1], a.dtype))
        return g.add(kind, sizes, value=fill if g.chance(0.7) else None)
    if kind == "Range":
        return g.add(kind, np.int64(0), g.add("Gather", sizes, np.int64(0)), np.int64(1))
    if kind == "Slice":
        bounds = g.choice(([values * 0, sizes], [sizes, values * 0 + INT_MAX]))
        return g.add(kind, x, *bounds)
    return g.add(kind, x, sizes)


@step(2)
def repeat(g):
    x, a = g.pick()
    if g.chance(0.3):
        return g.add("Tile", x, repeats=[g.choice((1, 1, 2)) for _ in a.shape])
    other, _ = g.pick(lambda b: b.dtype == a.dtype)
    target = g.add("Shape", other) if g.chance(0.5) else np.array(broadcastable(g, a.shape), int)
    y = g.add("Expand", x, target)
    return g.add(g.choice(("Add", "Max")), y, other) if g.chance(0.5) else y


@step(3)
def cast(g):
    x, _ = g.pick(exact=True)
    kinds = onnx.TensorProto
    types = [kinds.FLOAT, kinds.FLOAT, kinds.DOUBLE, kinds.INT32, kinds.INT64, kinds.BOOL]
    if g.chance(0.15):
        return g.add("CastLike", x, g.pick()[0])
    if g.chance(0.5):
        x = g.add("Cast", x, to=g.choice(types))
    return g.add("Cast", x, to=g.choice(types))


@step(5)
def constant_arithmetic(g):
    x, a = g.pick(is_number)
    kind, shape = g.choice(("Add", "Sub", "Mul", "Div", "Max", "Min")), broadcastable(g, a.shape)
    if g.chance(0.4):
        k = np.full(shape, kind in ("Mul", "Div"), a.dtype)
    else:
        k = factor(g, shape, a.dtype) if a.dtype.kind == "f" else np.full(shape, 2, a.dtype)
    return g.add(kind, *((k, x) if kind != "Div" and g.chance(0.3) else (x, k)))


@step(3)
def arithmetic(g):
    x, a = g.pick(is_number)
    other, _ = g.pick(lambda b: b.dtype == a.dtype)
    return g.add(g.choice(("Add", "Sub", "Mul", "Max", "Min", "Sum")), x, other)


@step(3)
def unary(g):
    kind = g.choice(("Relu", "Neg", "Abs", "Tanh", "Identity", "Dropout", "Floor", "Sum"))
    x, _ = g.pick(exact=kind == "Floor")
    return g.add(kind, g.add(kind, x) if g.chance(0.3) else x)


@step(2)
def clip(g):
    x, _ = g.pick(is_float)
    low, high = (np.float32(g.choice((-np.inf, -1, 0, 0.5, 1, np.inf))) for _ in range(2))
    if g.chance(0.4):
        return g.add("Min", g.add("Max", x, low), high)
    return g.add("Clip", x, min=g.choice((low, low, None)), max=g.choice((high, high, None)))


@step(1)
def where(g):
    x, a = g.pick(is_number, exact=True)
    fixed = np.full(broadcastable(g, a.shape), g.chance(0.5))
    condition = fixed if g.chance(0.4) else g.add("Greater", x, np.zeros((), a.dtype))
    scaled = g.add("Mul", x, factor(g, [], a.dtype))
    return g.add("Where", condition, x, g.choice((x, scaled, scaled)))


@step(2)
def reduce(g):
    x, a = g.pick(lambda a: has_axes(a) and is_number(a))
    kind = g.choice(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceProd"))
    axes = some_axes(g, a.ndim) if g.chance(0.8) else None
    return g.add(kind, x, axes=axes, keepdims=g.choice((0, 1, 1)))


@step(1)
def normalise(g):
    x, a = g.pick(lambda a: is_float(a) and has_axes(a), exact=True)
    axes = g.choice(([-1], [-1], some_axes(g, a.ndim)))
    if g.chance(0.7):
        x = g.add("Sub", x, g.add("ReduceMean", x, axes=axes))
    mean = g.add("ReduceMean", g.add("Pow", x, np.float32(2)), axes=axes)
    y = g.add("Div", x, g.add("Sqrt", g.add("Add", mean, np.float32(0.25))))
    return g.add("Add", g.add("Mul", y, g.data(a.shape[-1:])), g.data(broadcastable(g, a.shape)))


def zero_pad(g, x, rank):
    spatial = [[g.choice((0, 0, 1, 1, -1)) for _ in range(rank - 2)] for _ in range(2)]
    lead = [0, int(g.chance(0.1))][:rank]
    mode = "edge" if g.chance(0.1) else None
    return g.add("Pad", x, pads=[*lead, *spatial[0], *[0, 0][:rank], *spatial[1]], mode=mode)


@step(1)
def pad(g):
    x, a = g.pick(has_axes)
    return zero_pad(g, x, a.ndim)


def batchnorm(g, x, count):
    variance = np.abs(factor(g, [count])) ** 2
    statistics = factor(g, [count]), g.data([count]), g.data([count]), variance
    return g.add("BatchNormalization", x, *statistics, epsilon=0.0)


def affine(g, x, count, rank):
    for _ in range(g.choice((0, 1, 1, 2))):
        kind = g.choice(("Add", "Sub", "Mul", "Div", "norm"))
        shape = g.choice(([], [count] + [1] * (rank - 2), [count] + [1] * (rank - 2), [count]))
        x = batchnorm(g, x, count) if kind == "norm" else g.add(kind, x, factor(g, shape))
    return x


@step(4)
def window(g):
    x, a = g.pick(lambda a: is_float(a) and a.ndim in (3, 4))
    if any(0 in each.shape[1:] for each in g.arrays[x]):
        raise Reject
    count, spatial = a.shape[1], a.ndim - 2
    x = zero_pad(g, x, a.ndim) if g.chance(0.3) else affine(g, x, count, a.ndim)
    kernel = [g.choice((1, 1, 2, 3)) for _ in range(spatial)]
    pads = [g.choice(range(size)) for size in kernel * 2]
    settings = g.choice(({}, {"pads": pads}, {"auto_pad": g.choice(("SAME_UPPER", "VALID"))}))
    settings["strides"] = g.choice((None, None, [2] * spatial))
    kind = g.choice(("Conv", "Conv", "Conv", "ConvTranspose", "AveragePool", "MaxPool"))
    if kind == "MaxPool" and g.has_specials:
        raise Reject  # What it makes of NaN and of minus infinity is up to the runtime.
    if kind.endswith("Pool"):
        extra = g.choice(({}, {"ceil_mode": 1}, {"count_include_pad": 1}))
        return g.add(kind, x, kernel_shape=kernel, **settings, **extra)
    groups, each = g.choice((1, count)), g.choice((1, 2))
    shape = (groups * each, count // groups) if kind == "Conv" else (count, each)
    operands = [g.data((*shape, *kernel)), g.data([groups * each])][: g.choice((1, 2))]
    return affine(g, g.add(kind, x, *operands, group=groups, **settings), groups * each, a.ndim)


@step(4)
def product(g):
    x, a = g.pick(lambda a: is_float(a) and has_axes(a))
    depth, count = a.shape[-1], g.choice((1, 2, 3))
    if a.ndim > 2 and g.chance(0.5):
        flat = g.add("MatMul", g.add("Reshape", x, shape=[-1, depth]), g.data((depth, count)))
        leading = [one_size(g, x, axis) for axis in range(a.ndim - 1)]
        return g.add("Reshape", flat, g.add("Concat", *leading, np.array([count]), axis=0))
    if a.ndim == 2 and g.chance(0.5):
        flip, scale = g.choice((0, 1)), g.choice((1.0, 0.5))
        bias = [g.data(broadcastable(g, (len(a), count)))][: g.choice((0, 1, 1))]
        weights = g.data((count, depth) if flip else (depth, count))
        y = g.add("Gemm", x, weights, *bias, transB=flip, alpha=scale, beta=g.choice((1.0, 2.0)))
    elif g.chance(0.3):
        other, _ = g.pick(lambda b: is_float(b) and b.ndim == 2 and b.shape[1] == depth)
        y = g.add("MatMul", x, g.add("Transpose", other))
    else:
        y = g.add("MatMul", x, g.data(g.choice(((depth, count), (depth, count), (depth,)))))
    return affine(g, y, count, 2)


@step(1)
def resize(g):
    x, _ = g.pick(lambda a: is_float(a) and a.ndim == 4)
    scales = np.float32([1, 1, g.choice((1, 1, 2, 0.5, 1.25)), g.choice((1, 1, 2))])
    roi = np.float32([]) if g.opset in (11, 12) else None
    return g.add("Resize", x, roi=roi, scales=scales, mode=g.choice(("nearest", "linear")))


@step(3)
def sequence(g):
    x, a = g.pick(has_axes)
    alike = [g.pick(lambda b: (b.dtype, b.shape) == (a.dtype, a.shape))[0] for _ in range(3)]
    if any(len({g.arrays[n][i].shape for n in (x, *alike)}) > 1 for i in range(len(g.feeds))):
        raise Reject
    start = g.choice(("SequenceConstruct", "SequenceEmpty", "SplitToSequence"))
    if start == "SplitToSequence":
        settings = g.choice(({"keepdims": 0}, {}, {"split": 2}, {"split": [1, 1]}))
        items = g.add(start, x, axis=some_axis(g, a.ndim), **settings)
    else:
        dtype = helper.np_dtype_to_tensor_dtype(a.dtype)
        items = g.add(start, dtype=dtype) if start == "SequenceEmpty" else g.add(start, x, alike[0])
        for item in alike[: g.choice((0, 1, 2, 3))]:
            items = g.add("SequenceInsert", items, item, position=g.choice((None, None, 0, -1)))
    if g.chance(0.2):
        items = g.add("SequenceErase", items, position=g.choice((None, 0, -2)))
    stack = {"axis": some_axis(g, a.ndim), "new_axis": g.choice((0, 1))}
    readers = [
        ("SequenceAt", {"position": g.choice((0, 1, -1))}),
        ("ConcatFromSequence", stack),
        ("SequenceLength", {}),
    ]
    return [g.add(kind, items, **each) for kind, each in g.random.sample(readers, g.choice((1, 2)))]


def body(g):
    """Grow a few steps, then take their nodes out; return those and their last value's name."""
    if g.depth == 2:
        raise Reject
    start, known = len(g.nodes), set(g.arrays)
    g.depth += 1
    grow(g, g.choice((1, 2, 3)))
    g.depth -= 1
    inner = [name for name in g.arrays if name not in known]
    nodes, g.nodes[start:] = g.nodes[start:], []
    if not inner:
        raise Reject
    result = g.typed(inner[-1])
    g.last_rank = g.array(inner[-1]).ndim
    for name in inner:
        del g.arrays[name]
    return nodes, result


def scalar(name, element):
    return helper.make_tensor_value_info(name, element, [])


def some_size(g):
    return g.add("Gather", g.add("Shape", g.pick(has_axes)[0]), np.int64(0))


@step(3)
def branch(g):
    if g.opset < 11:
        raise Reject  # Until then both branches must give the same shapes.
    branches, ranks = [], set()
    for _ in range(2):
        nodes, result = body(g)
        ranks.add(g.last_rank)
        extra = g.name()
        nodes.append(helper.make_node("Size", [result.name], [extra]))
        outputs = [result, scalar(extra, onnx.TensorProto.INT64)]
        branches.append(helper.make_graph(nodes, "branch", [], outputs))
    g.has_open_ranks |= len(ranks) > 1
    size = g.add("Cast", some_size(g), to=onnx.TensorProto.FLOAT)
    condition = g.choice((np.array(g.chance(0.5)), *[g.add("Less", size, np.float32(2))] * 2))
    results = g.add("If", condition, outputs=2, then_branch=branches[0], else_branch=branches[1])
    return results[: g.choice((1, 2))]


def carried(g):
    """A body in which a formal input stands for one of the outer values that it reads."""
    nodes, result = body(g)
    source = g.choice(name for node in nodes for name in node.input if name in g.arrays)
    formal = g.typed(g.name(), like=source)
    for node in nodes:
        node.input[:] = [formal.name if name == source else name for name in node.input]
    return source, formal, nodes, result


# A body runs on values that its steps have not seen, so only those are used that need no care.
CARELESS = [transpose, reshape, view, slice_, gather, sizes, constant_arithmetic, clip, pad]


def careless(make):
    def with_careless_steps(g):
        steps, g.steps = g.steps, CARELESS
        try:
            return make(g)
        finally:
            g.steps = steps

    return with_careless_steps


@step(2)
@careless
def loop(g):
    source, formal, nodes, result = carried(g)
    index, going, still = g.name(), g.name(), g.name()
    nodes.append(helper.make_node("Identity", [going], [still]))
    inputs = [scalar(index, onnx.TensorProto.INT64), scalar(going, onnx.TensorProto.BOOL), formal]
    graph = helper.make_graph(nodes, "loop", inputs, [scalar(still, onnx.TensorProto.BOOL), result])
    g.has_open_ranks |= g.last_rank != g.array(source).ndim
    trips = g.choice((np.int64(0), np.int64(2), np.int64(3), some_size(g)))
    return g.add("Loop", trips, np.array(True), source, body=graph)


@step(1)
@careless
def scan(g):
    source, formal, nodes, result = carried(g)
    if g.opset < 9 or any(0 in each.shape or not each.ndim for each in g.arrays[source]):
        raise Reject
    graph = helper.make_graph(nodes, "scan", [formal], [result])
    return g.add("Scan", source, body=graph, num_scan_inputs=1)


def names_read(nodes):
    made = {name for node in nodes for name in node.output}
    read = [name for node in nodes for name in node.input]
    for graph in (a.g for node in nodes for a in node.attribute if a.HasField("g")):
        read += [n for n in names_read(graph.node) if n not in {v.name for v in graph.input}]
    return [name for name in dict.fromkeys(read) if name and name not in made]


def call(g):
    nodes, result = body(g)
    name, formals = f"f{g.name()}", names_read(nodes)
    g.functions.append(
        helper.make_function("local", name, formals, [result.name], nodes, g.imports())
    )
    results = []
    for index in range(g.choice((1, 2)) if g.steps is CARELESS else 1):
        actuals = [
            g.pick(lambda b, each=each: b.dtype == g.array(each).dtype)[0]
            if index and each in g.arrays
            else each
            for each in formals
        ]
        results.append(g.name())
        g.nodes.append(helper.make_node(name, actuals, results[-1:], domain="local"))
    return results


STEPS += [call, careless(call)]
