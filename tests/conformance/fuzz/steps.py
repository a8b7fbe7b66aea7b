"""The fuzzer's graph for a seed, and its steps of arithmetic, comparison and control flow."""

import numpy as np
import onnx
from onnx import helper

from tests.backend.native import steps as native
from tests.conformance import random_steps as common
from tests.conformance.fuzz import layers, leeway, quantised, recurrent, regions
from tests.conformance.fuzz.graphs import Wild
from tests.conformance.random_graphs import Reject
from tests.conformance.random_steps import broadcastable, has_axes, is_float, is_number, scalar

TYPES = onnx.TensorProto
COMPARISONS = "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"
FUNCTIONS = (
    *("Exp", "Log", "Sqrt", "Reciprocal", "Tanh", "Sigmoid", "Erf", "Sin", "Cos", "Softplus"),
    *("Softsign", "Elu", "Selu", "Celu", "LeakyRelu", "HardSigmoid", "HardSwish", "Gelu", "Mish"),
    *("Atan", "Asinh", "Relu", "Abs", "Neg"),
)
REDUCTIONS = "Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare"


def random_model(seed):
    """A valid model, and the feeds on which ONNX Runtime runs it."""
    g = Wild(seed)
    # A few kinds of step at a time meet each other far more often than all of them would.
    g.steps = [
        *g.random.sample(common.STEPS, g.choice((0, 2, 4, 8))),
        *g.random.sample(native.STEPS, g.choice((0, 0, 2, 4))),
        *g.random.sample(layers.STEPS, g.choice((0, 1, 2, 3, 4))),
        *[regions.region] * g.choice((0, 0, 0, 2, 4)),
        *g.random.sample(STEPS, g.choice((1, 2, 4))),
        *recurrent.now_and_then(seed),
        *quantised.now_and_then(seed),
    ]
    common.grow(g, g.choice((2, 3, 4, 6)))
    if g.chance(0.7):
        g.attempt(g.choice((probe, probe, probe, compare, round_)))
    return g.finish()


def is_real(array):
    return array.dtype.kind == "f"


def scaled(g, x, a):
    for _ in range(g.choice((1, 2, 2, 3))):
        k = g.choice((7, 1.1, 3, 0.1, 255, -0.3, 6, 1, 0, -0.0, 1e-9, 1e9, None, None))
        k = g.data(broadcastable(g, a.shape), a.dtype) if k is None else np.array(k, a.dtype)
        kind = g.choice(("Mul", "Mul", "Div", "Div", "Add", "Sub"))
        x = g.add(kind, *((k, x) if g.chance(0.15) else (x, k)))
    return x


def scales(g):
    return scaled(g, *g.pick(is_real))


def threshold(g, x):
    """One of the values that `x` has on some feed, or an input that equals it on all of them."""
    if g.chance(0.5):
        return g.given([each.copy() for each in g.arrays[x]])
    values = g.choice(each for each in g.arrays[x] if each.size)
    return np.array(g.choice((0, *[g.choice(values.flat)] * 3)), values.dtype)


def compare(g):
    x, a = g.pick(is_number)
    found = g.add(g.choice(COMPARISONS), x, threshold(g, x))
    if g.chance(0.2):
        found = g.add("Not", found)
    elif g.chance(0.2):
        found = g.add(g.choice(("And", "Or", "Xor")), found, g.like(x, dtype=bool))
    if g.chance(0.3):
        return g.add("Where", found, *g.random.sample([x, g.data([], a.dtype)], 2))
    return g.add("Cast", found, to=TYPES.FLOAT) if g.chance(0.5) else found


def probe(g):
    """Compare the last result that IEEE 754 fixes with itself, which shows any other rounding."""
    runs = leeway.Runs(g.model([]), g.feeds[0])
    for name in reversed(g.arrays):
        value = runs.value(name, 0) if is_real(g.array(name)) else None
        if value is not None and value.strict is not None and value.strict is not value.loose:
            return g.add(g.choice(COMPARISONS), name, g.given(g.arrays[name]))
    raise Reject


def round_(g):
    """A step in a function. Dividing by a value that `x` has puts one element right on it."""
    x, a = g.pick(is_real)
    kind = g.choice(
        ("Floor", "Ceil", "Round", "Sign", "Cast", "Mod", "Binarizer", "IsNaN", "IsInf")
    )
    if kind == "Binarizer":
        limit = float(g.choice(g.choice(g.arrays[x]).flat))
        name = g.name()
        g.nodes.append(helper.make_node(kind, [x], [name], domain="ai.onnx.ml", threshold=limit))
        return name
    if g.chance(0.6):
        x = g.add("Sub" if kind == "Sign" else g.choice(("Div", "Sub")), x, threshold(g, x))
    if kind == "Mod":
        return g.add(kind, x, np.array(g.choice((1, 0.3, -2)), a.dtype), fmod=1)
    if kind == "Cast":
        return g.add(kind, x, to=g.choice((TYPES.INT32, TYPES.INT64, TYPES.BOOL)))
    return g.add(kind, x)


def rank_values(g):
    x, a = g.pick(lambda a: is_float(a) and has_axes(a))
    axis, kind = common.some_axis(g, a.ndim), g.choice(("ArgMax", "ArgMin", "TopK", "Hardmax"))
    if kind == "TopK":
        return g.add(kind, x, np.array([1]), outputs=2, axis=axis)
    return g.add(kind, x, axis=axis)


def quantise(g):
    x, _ = g.pick(is_float)
    for _ in range(g.choice((1, 1, 2))):
        dtype = g.choice((np.uint8, np.int8))
        grid = np.float32(g.choice((0.25, 0.1, 0.03))), dtype(g.choice((0, 3, 127)))
        if g.chance(0.3):
            x = g.add("Relu", x) if g.chance(0.5) else g.add("Clip", x, max=np.float32(1.3))
        x = g.add("DequantizeLinear", g.add("QuantizeLinear", x, *grid), *grid)
    return x


def narrow(g):
    x, a = g.pick(is_number)
    through = (TYPES.FLOAT16, TYPES.FLOAT, TYPES.INT32) if is_real(a) else (TYPES.FLOAT, TYPES.INT8)
    back = helper.np_dtype_to_tensor_dtype(a.dtype)
    return g.add("Cast", g.add("Cast", x, to=g.choice(through)), to=g.choice((back, TYPES.FLOAT)))


def function(g):
    x, _ = g.pick(is_real)
    if g.chance(0.15):
        return g.add("Pow", x, np.float32(g.choice((2, 3, 4, 0.5, -0.5, -1, 1, 0, 1.5))))
    return g.add(g.choice(FUNCTIONS), x)


def other_operand(g, x):
    """An input whose axes have the same names, and which on some feeds has a 1 in one of them."""
    dynamic = [len(set(sizes)) > 1 for sizes in zip(*(a.shape for a in g.arrays[x]), strict=False)]

    def sizes(shape):
        pairs = zip(shape, dynamic, strict=True)
        return [
            (1 if n != 1 else 3) if is_dynamic and g.chance(0.3) else n for n, is_dynamic in pairs
        ]

    return g.like(x, sizes)


def combine(g):
    x, a = g.pick(is_number)
    kinds = ("Add", "Sub", "Mul", "Max", "Min", *("Div", "Mean", "PRelu") * is_real(a))
    return g.add(g.choice(kinds), *g.random.sample([x, other_operand(g, x)], 2))


def divide(g):
    x, a = g.pick(is_number)
    one = np.ones(g.choice(([], [1])), a.dtype)
    # No integer divisor is 0 or -1, on which a CPU may trap.
    divisor = x if is_real(a) else g.add("Max", x, one + g.choice((0, 1, 99_999)))
    if g.chance(0.5):
        return g.add("Mul", *g.random.sample([g.add("Div", one, divisor), g.like(x)], 2))
    return g.add("Div" if is_real(a) or g.chance(0.5) else "Mod", g.like(x), divisor)


def integers(g):
    x, a = g.pick()
    if a.dtype not in (np.int32, np.int64):
        x = g.like(x, dtype=g.choice((np.int32, np.int64)))
    dtype = g.array(x).dtype
    for _ in range(g.choice((1, 2, 3))):
        k = np.array(g.choice((2, 3, -3, 7, 1000, 2**24 + 1)), dtype)
        x = g.add(g.choice(("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min")), x, k)
    return x


def reduce(g):
    x, a = g.pick(lambda a: is_float(a) and has_axes(a))
    if g.chance(0.1):
        return g.add("CumSum", x, np.int64(common.some_axis(g, a.ndim)))
    axes, keeps = common.some_axes(g, a.ndim), g.choice((0, 1))
    return g.add(f"Reduce{g.choice(REDUCTIONS)}", x, axes=axes, keepdims=keeps)


def idle(g):
    """An operator that does nothing, or nothing but at the edges of its domain."""
    x, a = g.pick(is_float)
    match g.choice(("Clip", "Tile", "pool", "fill", "Neg", "Relu")):
        case "Clip":
            return g.add(
                "Clip", x, min=np.float32(-np.inf), max=g.choice((np.float32(np.inf), None))
            )
        case "Tile":
            return g.add("Tile", x, repeats=[1] * a.ndim)
        case "pool":
            wider = g.add("Unsqueeze", x, axes=[a.ndim])
            return g.add(g.choice(("GlobalAveragePool", "GlobalMaxPool")), wider)
        case "fill":
            value = onnx.numpy_helper.from_array(np.float32([g.choice((0, -0.0, 1, 2))]))
            filled = g.add("ConstantOfShape", g.add("Shape", x), value=value)
            wider = g.add("Expand", filled, g.add("Shape", other_operand(g, x)))
            return g.add(g.choice(("Add", "Mul", "Sub")), x, wider)
        case kind:
            return g.add(kind, g.add(kind, x))


def count(g):
    """Sums of whole numbers are exact in any order."""
    x, a = g.pick(has_axes)
    mask = g.add("Cast", g.like(x, dtype=bool), to=TYPES.FLOAT)
    if a.ndim > 1 and g.chance(0.6):
        total = g.add("MatMul", mask, np.ones((a.shape[-1], g.choice((1, 4, 5))), np.float32))
    else:
        total = g.add(g.choice(("ReduceSum", "ReduceMean")), mask, axes=[a.ndim - 1])
    if g.chance(0.4):
        return total
    divisor, part = np.float32(g.choice((3, 7, 10, 49))), np.float32(g.choice((0, 1, 2, 3)))
    return g.add(g.choice(COMPARISONS), g.add("Div", total, divisor), part / divisor)


def condition(g):
    """A scalar that depends on a size, on an input of its own, or on data."""
    x, a = g.pick(has_axes)
    match g.choice(("size", "input", "data")):
        case "size":
            size = g.add("Gather", g.add("Shape", x), np.int64(g.choice(range(a.ndim))))
            return g.add(g.choice(COMPARISONS), size, np.int64(g.choice((0, 1, 2, 4))))
        case "input":
            return g.like(x, lambda _: (), bool)
    first = g.add("Gather", g.add("Reshape", x, shape=[-1]), np.int64(0))
    values = g.choice(each for each in g.arrays[x] if each.size)
    return g.add(g.choice(COMPARISONS), first, np.array(values.flat[0]))


def branch(g):
    if g.opset < 11:
        raise Reject
    test, branches, ranks = condition(g), [], set()
    for _ in range(2):
        nodes, result = common.body(g)
        ranks.add(g.last_rank)
        branches.append(helper.make_graph(nodes, "branch", [], [result]))
    g.has_open_ranks |= len(ranks) > 1
    return g.add("If", test, then_branch=branches[0], else_branch=branches[1])


def update(g, state, other):
    """What a loop's body does to its state. Returns the new state, and a comparison of it."""
    like = np.zeros((), np.float32)
    mixed = g.add(g.choice(("Add", "Mul", "Max", "Sub")), scaled(g, state, like), other)
    new = g.add(g.choice(("Identity", "Tanh", "Relu", "Floor", "Neg")), mixed)
    seen = g.choice((state, mixed, new))
    return new, g.add(g.choice(COMPARISONS), seen, g.choice((other, g.data([]))))


def subgraph(g, start, inputs, outputs):
    nodes, g.nodes[start:] = g.nodes[start:], []
    return helper.make_graph(nodes, "body", inputs, outputs)


def tensor(name, element=TYPES.FLOAT):
    return helper.make_tensor_value_info(name, element, None)


def loop(g):
    """It carries a state, reads an outer value, gathers a result each time, and may end early."""
    x, _ = g.pick(is_float)
    other = threshold(g, x)
    trips = g.choice((np.int64(1), np.int64(3), g.add("Min", common.some_size(g), np.int64(4))))
    start, (index, going, state) = len(g.nodes), (g.name() for _ in range(3))
    new, found = update(g, state, other)
    still = g.add("Less", index, np.int64(1)) if g.chance(0.3) else g.add("Identity", going)
    inputs = [scalar(index, TYPES.INT64), scalar(going, TYPES.BOOL), tensor(state)]
    outputs = [scalar(still, TYPES.BOOL), tensor(new), tensor(found, TYPES.BOOL)]
    body = subgraph(g, start, inputs, outputs)
    g.has_open_ranks = True
    last, gathered = g.add("Loop", trips, np.array(True), x, outputs=2, body=body)
    # No size of what no iteration has gathered is known, but for its first.
    return [g.add("Reshape", gathered, shape=[-1]), last]


def scan(g):
    x, _ = g.pick(lambda a: is_float(a) and has_axes(a))
    if g.opset < 9:
        raise Reject
    if any(not each.size or not each.ndim for each in g.arrays[x]):  # ONNX Runtime scans no such.
        x = g.like(x, lambda shape: [size or 1 for size in shape])
    first = g.like(x, lambda shape: shape[1:])
    start, state, row = len(g.nodes), g.name(), g.name()
    new, found = update(g, state, row)
    body = subgraph(
        g, start, [tensor(state), tensor(row)], [tensor(new), tensor(found, TYPES.BOOL)]
    )
    return g.add("Scan", first, x, outputs=2, body=body, num_scan_inputs=1)[::-1]


STEPS = [
    *(scales, scales, scales, compare, compare, round_, round_, rank_values, quantise, narrow),
    *(function, function, combine, combine, divide, integers, reduce, count, branch, branch),
    *(loop, scan, idle),
]
