"""Small graphs for each kind of kernel, with the kernels that they must get, and feeds."""

from dataclasses import dataclass

import numpy as np
import onnx

from tests.backend.native.libraries import graph
from tests.graphs import normal

SPECIALS = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -2.5, 1e-40, 3e38, -3e38])
LENGTHS = 0, 1, 7, 16, 17, 70, 5000


@dataclass
class Case:
    model: onnx.ModelProto
    forms: list[str]
    feeds: list[dict]
    is_exact: bool


CASES = {}


def data(dtype, shape, seed):
    """Integers are small and never 0, so that they can be divisors and indices."""
    rng = np.random.default_rng(seed)
    if dtype.kind == "f":
        return normal(*shape, seed=seed)
    return np.asarray(rng.choice([0, 1] if dtype.kind == "b" else [-2, -1, 1], shape)).astype(dtype)


def feed_for(model, sizes):
    feed = {}
    for seed, value in enumerate(model.graph.input):
        tensor = value.type.tensor_type
        shape = [sizes[d.dim_param] if d.dim_param else d.dim_value for d in tensor.shape.dim]
        feed[value.name] = data(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape, seed)
    return feed


def case(name, forms, inputs, body, sizes, *, exact=False, **settings):
    """`sizes` names some dimensions, and then gives their sizes for each feed."""
    model, (names, *rows) = graph(inputs, body, **settings), sizes
    feeds = [feed_for(model, dict(zip(names, np.atleast_1d(row), strict=True))) for row in rows]
    CASES[name] = Case(model, forms.split(), feeds, exact)
    return CASES[name]


def elementwise(type, calls, exact):
    """One kernel for each call, on `x` and `z`. Floats also meet every pair of special values."""
    for call in calls.split(";"):
        name, sizes = f"{call.strip()} of {type}", ["n", *LENGTHS]
        made = case(name, "Loop", f"{type}[n] x, {type}[n] z", f"y = {call}", sizes, exact=exact)
        if type == "float" and "Cast <to=6>" not in call and "Cast <to=7>" not in call:
            x, z = np.meshgrid(*[SPECIALS if exact else SPECIALS[:-3]] * 2)
            made.feeds.append({"x": x.ravel(), "z": z.ravel()})


def calls(operators, operands):
    return ";".join(f"{each}({operands})" for each in operators.split())


ORDERED = "Add Sub Mul Div Equal Less Greater LessOrEqual GreaterOrEqual"
CASTS = "Cast <to=1> (x); Cast <to=6> (x); Cast <to=7> (x); Cast <to=9> (x)"
elementwise("float", calls(f"{ORDERED} Sum", "x, z"), True)
elementwise("float", calls("Abs Neg Sqrt Ceil Floor Round Reciprocal IsNaN IsInf", "x"), True)
elementwise("float", f"{CASTS}; IsInf <detect_negative=0> (x); Mod <fmod=1> (x, z)", True)
elementwise("float", calls("Max Min Mean Pow PRelu", "x, z"), False)
elementwise(
    "float",
    calls(
        "Relu LeakyRelu ThresholdedRelu Softsign Sign Shrink Elu Celu Selu HardSigmoid HardSwish "
        "Exp Log Erf Tanh Sigmoid Softplus Mish Gelu Sin Cos Tan Sinh Cosh Asin Acos Atan Asinh "
        "Acosh Atanh Clip",
        "x",
    )
    + '; Gelu <approximate="tanh"> (x)',
    False,
)
for integer in ("int32", "int64"):
    elementwise(
        integer, calls(f"{ORDERED} Max Min Mod BitwiseAnd BitwiseOr BitwiseXor", "x, z"), True
    )
    elementwise(integer, f"{calls('Abs Neg Sign BitwiseNot', 'x')}; {CASTS}", True)
elementwise("bool", f"{calls('And Or Xor Equal', 'x, z')}; Not(x); {CASTS}", True)
elementwise("uint8", "Cast <to=1> (x); Cast <to=9> (x)", True)
elementwise("int8", "Cast <to=1> (x); Cast <to=9> (x)", True)
for name in [name for name in CASES if name.startswith("Cast")]:  # To its own type, it is a copy.
    graph_ = CASES[name].model.graph
    if graph_.input[0].type.tensor_type.elem_type == graph_.output[0].type.tensor_type.elem_type:
        del CASES[name]


def ints(**lists):
    return {name: np.int64(each) for name, each in lists.items()}


MATRICES = ["nm", (2, 2), (3, 17), (33, 70), (130, 300)]
WITH_EMPTY = [*MATRICES, (1, 1), (0, 4), (4, 0)]
for name, (call, sizes, constants) in {
    "transpose": ("Transpose(x)", WITH_EMPTY, {}),
    "transposed rows": ("Transpose <perm=[1,0,2]> (x)", WITH_EMPTY, {}),
    "reshape": ("Reshape(x, a)", MATRICES, ints(a=[2, -1])),
    "flatten": ("Flatten <axis=2> (x)", WITH_EMPTY, {}),
    "unsqueeze": ("Unsqueeze(x, a)", WITH_EMPTY, ints(a=[-1, 1])),
    "expand": ("Expand(x, a)", WITH_EMPTY, ints(a=[2, 1, 1, 4])),
    "tile": ("Tile(x, a)", WITH_EMPTY, ints(a=[2, 1, 3])),
    "slice": ("Slice(x, a, b)", WITH_EMPTY, ints(a=[1, -3], b=[99, -1])),
    "backward slice": ("Slice(x, a, b, c, d)", MATRICES, ints(a=[-1], b=[-99], c=[1], d=[-2])),
    "split": ("Split <axis=2, num_outputs=2> (x)", WITH_EMPTY, {}),
    "concat": ("Concat <axis=1> (x, x, x)", WITH_EMPTY, {}),
    "pad": ("Pad(x, a, b)", MATRICES, ints(a=[1, 0, 20, 0, 2, 1]) | {"b": np.float32(-0.0)}),
    "triangle": ("Trilu <upper=0> (x, a)", WITH_EMPTY, ints(a=1)),
    "gather": ("Gather <axis=1> (x, a)", MATRICES, ints(a=[[1, -1, 0]])),
    "gather elements": ("GatherElements(x, a)", MATRICES, ints(a=[[[1, -1, 0]]])),
    "gather points": ("GatherND(x, a)", MATRICES, ints(a=[[1, -1], [0, 1]])),
}.items():
    body = f"t{', u' * (name == 'split')} = {call} y = Neg(t)"
    case(name, "Loop", "float[n,m,4] x", body, sizes, exact=True, **constants)

BROADCASTS = ["nmpq", (3, 17, 3, 17), (1, 17, 3, 1), (3, 1, 1, 40), (1, 1, 1, 1), (0, 1, 1, 5)]
case("broadcast", "Loop", "float[n,m] x, float[p,q] z", "y = Sub(x, z)", BROADCASTS, exact=True)
case(
    "batch norm",
    "Loop",
    "float[n,3,m] x",
    "y = BatchNormalization(x, a, a, a, b)",
    MATRICES,
    a=normal(3),
    b=np.float32([1, 2, 3]),
)
for operator in ("Sum", "Mean", "L1", "L2", "SumSquare", "LogSum", "Prod", "Max", "Min"):
    for axes in ([-1], [0], [0, 2]):
        body = f"t = {'Abs' if operator == 'LogSum' else 'Cos'}(x) y = Reduce{operator}(t, a)"
        case(
            f"{operator} over {axes}", "Loop", "float[n,3,m] x", body, MATRICES[:4], **ints(a=axes)
        )

# Round the heights of a tile and a block, and the depths of a slice.
ROWS = ["n", 0, 1, 5, 6, 7, 13, 257, 259, 520]
for depth, columns in ((1, 4), (17, 63), (64, 65), (513, 16), (1100, 130)):
    weights = normal(depth, columns, seed=7) / np.float32(depth**0.5)
    case(
        f"linear {depth}x{columns}",
        "Linear",
        f"float[n,{depth}] x",
        "y = MatMul(x, w)",
        ROWS,
        w=weights,
    )
W = {"w": normal(20, 20, seed=7) / 4, "b": normal(20, seed=8)}
case(
    "gemm",
    "Linear",
    "float[n,20] x",
    "y = Gemm <transB=1, alpha=0.5, beta=2.0> (x, w, b)",
    ROWS,
    **W,
)
case("gemm of a transpose", "Linear", "float[20,n] x", "y = Gemm <transA=1> (x, w, b)", ROWS, **W)
case(
    "prologue that the epilogue reads",
    "Linear",
    "float[2,n,20] x",
    "p = Tanh(x) t = MatMul(p, w) u = Add(t, b) g = Gelu(u) y = Add(g, p)",
    ROWS,
    **W,
)
case(
    "residual that is larger at run time",
    "Linear",
    "float[n,m,20] x, float[p,q,20] z",
    "t = MatMul(x, w) y = Add(t, z)",
    BROADCASTS[:-1],
    w=W["w"],
)
PRODUCTS = ["nkm", (1, 1, 1), (7, 0, 5), (0, 3, 4), (6, 16, 64), (193, 257, 15), (13, 65, 257)]
case("matmul", "MatMul", "float[2,1,n,k] x, float[3,k,m] z", "y = MatMul(x, z)", PRODUCTS)
case(
    "gemm of inputs",
    "MatMul",
    "float[k,n] x, float[m,k] z",
    "y = Gemm <transA=1, transB=1> (x, z)",
    PRODUCTS,
)
case("square", "MatMul", "float[n,m] x", "t = Transpose(x) y = MatMul(x, t)", MATRICES[:4])

ROW_SIZES = ["nm", (0, 4), (3, 1), (2, 15), (2, 16), (5, 17), (2, 511), (300, 513), (1, 5000)]
for operator in ("Softmax", "LogSoftmax"):
    made = case(operator, "Softmax", "float[n,m] x", f"y = {operator}(x)", ROW_SIZES)
CASES["Softmax"].feeds.append({"x": np.float32([[0, -np.inf, 1], [1e30, 0, -1e30]])})
for call in ("LayerNormalization(x, g, g)", "RMSNormalization(x, g)"):
    for m in (2, 15, 16, 17, 511, 513, 5000):
        inputs = f"float[n,{m}] x, float[{m}] g"
        case(f"{call} on {m}", "Norm", inputs, f"y = {call}", ["n", 0, 1, 70], opset=23)

HEADS = "float[2,2,n,8] q, float[2,2,m,8] k, float[2,2,m,20] v"
SCORES = "t = Transpose <perm=[0,1,3,2]> (k) s = MatMul(q, t)"
PLAIN, GUARDED = "p = Softmax(a)", "w = Softmax(a) bad = IsNaN(w) p = Where(bad, zero, w)"
LENGTH_PAIRS = ["nm", (1, 1), (0, 3), (5, 17), (7, 512), (13, 1100), (390, 33)]
NUMBERS = {"zero": np.float32(0), "low": np.float32(-np.inf), "cap": np.float32(3)}
for name, (inputs, adjust, softmax) in {
    "no mask": ("", "a = Div(s, cap)", PLAIN),
    "a bias for each head": (", float[2,n,m] mask", "a = Add(s, mask)", PLAIN),
    "a guard": (", float[2,n,m] mask", "a = Add(s, mask)", GUARDED),
    "a boolean mask": (", bool[2,1,n,m] mask", "a = Where(mask, s, low)", GUARDED),
    "a soft cap": ("", "c = Tanh(s) a = Mul(c, cap)", PLAIN),
}.items():
    body = f"{SCORES} {adjust} {softmax} o = MatMul(p, v) y = Transpose <perm=[0,2,1,3]> (o)"
    made = case(
        f"attention with {name}", "Attention", HEADS + inputs, body, LENGTH_PAIRS, **NUMBERS
    )
    if "float" in inputs:
        made.feeds.append(feed := feed_for(made.model, {"n": 6, "m": 600}))
        mask = feed["mask"]
        mask[0] = np.triu(np.full((6, 600), -np.inf), 1)
        mask[1, 0] = mask[1, 1, :550] = -np.inf
        mask[1, 2, 3], mask[1, 3, 580] = np.nan, np.inf
        feed["v"][0, 1, 2, 3] = np.nan
case(
    "attention with grouped queries and past keys",
    "Attention",
    "float[2,3,n,8] q, float[2,1,n,8] new, float[2,1,m,8] past, float[2,1,k,8] v",
    f"k = Concat <axis=2> (past, new) {SCORES} p = Softmax(s) y = MatMul(p, v)",
    ["nmk", (1, 0, 1), (1, 40, 41), (9, 510, 519)],
)
case(
    "rotary attention of rank 3",
    "Attention",
    "float[2,n,8] x, float[2,8,m] k, float[2,m,8] v, float[n,8] c",
    "l, r = Split <axis=2, num_outputs=2> (x) e = Neg(r) h = Concat <axis=2> (e, l) g = Mul(h, c) "
    "q = Add(x, g) s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)",
    LENGTH_PAIRS,
)
