"""Quantised layers in each of their spellings."""

from dataclasses import dataclass

import numpy as np
import onnx

from tests.backend.native.libraries import graph
from tests.graphs import normal

ROWS = 0, 1, 2, 3, 4, 5, 7, 140, 300
U8, S8 = np.uint8, np.int8


@dataclass
class Case:
    model: onnx.ModelProto
    forms: list[str]
    feeds: list[dict]
    is_exact: bool


CASES = {}


def integers(dtype, *shape, seed=0, spread=None):
    """From all over the type's range, or else normal round its middle."""
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    if spread is None:
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    middle = (limits.min + limits.max + 1) // 2
    return rng.normal(middle, spread, shape).round().clip(limits.min, limits.max).astype(dtype)


def scales(*shape, seed=0):
    return np.asarray(0.002 + np.abs(normal(*shape, seed=seed)) / 300, np.float32)


def narrow(depth, columns, seed=0):
    """Weights on which ONNX Runtime's own kernels are exact on every CPU."""
    return integers(S8, depth, columns, seed=seed, spread=25).clip(-64, 64)


def floats(depth):
    return [{"x": normal(2, rows, depth, seed=rows)[: 1 + (rows == 7)]} for rows in ROWS]


def bytes_(dtype, depth):
    return [{"x": integers(dtype, rows, depth, spread=s)} for rows in ROWS for s in (None, 9)]


def case(name, forms, inputs, body, feeds, *, exact=False, **settings):
    CASES[name] = Case(graph(inputs, body, **settings), forms.split(), feeds, exact)


def rescaled(name, weights="w", zeros="z"):
    """As ONNX Runtime's quantiser spells a matmul after `q, s, o = DynamicQuantizeLinear(x)`."""
    return f"""{name}i = MatMulInteger(q, {weights}, o, {zeros}) {name}f = Cast <to=1> ({name}i)
        {name}s = Mul(s, k) {name}m = Mul({name}f, {name}s) {name} = Add(b, {name}m) """


X = "float[a,n,100] x"
DYNAMIC = "q, s, o = DynamicQuantizeLinear(x) "
BIAS = normal(70)
PER_TENSOR = {"w": narrow(100, 70), "z": S8(0), "k": scales(), "b": BIAS}
PER_COLUMN = {"w": integers(U8, 100, 70), "z": integers(U8, 70), "k": scales(70), "b": BIAS}
PAIR = "Quantise IntegerLinear"

for kind, constants in {"signed": PER_TENSOR, "unsigned": PER_COLUMN}.items():
    body = DYNAMIC + rescaled("y")
    case(f"dynamic, {kind}", PAIR, X, body, floats(100), exact=True, **constants)
    case(
        f"DynamicQuantizeMatMul, {kind}",
        "IntegerLinear",
        X,
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, k, z, b)",
        floats(100)[1:],
        outputs="float[a,n,70] y",
        **constants,
    )
    case(
        f"MatMulIntegerToFloat, {kind}",
        PAIR,
        X,
        DYNAMIC + "t = com.microsoft.MatMulIntegerToFloat(q, w, s, k, o, z, b) y = Relu(t)",
        floats(100),
        outputs="float[a,n,70] y",
        **constants,
    )
case(
    "one quantiser for three",
    f"{PAIR} IntegerLinear IntegerLinear",
    X,
    DYNAMIC + rescaled("t") + rescaled("u", "v") + rescaled("r") + "e = Mul(t, u) y = Sub(e, r)",
    floats(100),
    exact=True,
    v=narrow(100, 70, seed=1),
    **PER_TENSOR,
)
case(
    "GELU, and a residual that repeats the rows",
    PAIR,
    f"{X}, float[c,m,70] r",
    DYNAMIC + rescaled("t") + "u = Gelu(t) y = Add(u, r)",
    [
        {"x": normal(*x, 100), "r": normal(*r, 70)}
        for x, r in (((2, 9), (2, 9)), ((1, 9), (3, 9)), ((2, 1), (1, 8)))
    ],
    **PER_TENSOR,
)

for left, right in ((U8, S8), (U8, U8), (S8, S8)):
    types, x = f"{left.__name__} by {right.__name__}", f"{left.__name__}[n,129] x"
    constants = {"s": np.float32(0.05), "o": left(99), "k": scales(33), "z": integers(right, 33)}
    constants |= {"w": narrow(129, 33) if right == S8 else integers(U8, 129, 33)}
    feeds, last = bytes_(left, 129), {"ys": np.float32(0.3), "yo": left(7)}
    body = "y = QLinearMatMul(x, s, o, w, k, z, ys, yo)"
    case(f"QLinearMatMul, {types}", "IntegerLinear", x, body, feeds, exact=True, **constants | last)
    body = "y = MatMulInteger(x, w, o, z)"
    case(f"MatMulInteger, {types}", "IntegerLinear", x, body, feeds, exact=True, **constants)

# With powers of two for scales, and small sums, the original's floats are exact too.
GRIDS = {"s": np.float32(1 / 4), "k": np.float32(2.0 ** -(np.arange(40) % 3 + 6))}
GRIDS |= {"bs": np.float32(1 / 16), "bi": np.arange(-20, 20, dtype=np.int32), "ys": np.float32(2)}
SIDES = "l = DequantizeLinear(x, s, o) b = DequantizeLinear(bi, bs) "
BACK = " y = QuantizeLinear(t, ys, o)"
for name, (left, axis, body) in {
    "MatMul": (U8, 1, "y = MatMul(l, r) unread = Neg(b)"),
    "MatMul and bias": (S8, -1, "m = MatMul(l, r) a = Add(b, m) t = Relu(a)" + BACK),
    "Gemm": (U8, 0, "t = Gemm <transB=1> (l, r, b)" + BACK),
}.items():
    case(
        f"QDQ {name}",
        "IntegerLinear",
        f"{left.__name__}[n,64] x",
        f"{SIDES} r = DequantizeLinear <axis={axis}> (w, k, z) {body}",
        bytes_(left, 64)[2:],
        exact=True,
        w=integers(S8, *((64, 40) if axis else (40, 64))),
        z=integers(S8, 40, spread=5),
        o=left(100),
        **GRIDS,
    )


def nbits(bits, block, depth, columns, *, has_zeros, settings=""):
    """A MatMulNBits as `t`, and its constants."""
    blocks = -(-depth // block)
    constants = {"w": integers(U8, columns, blocks, block * bits // 8), "b": normal(columns)}
    constants["k"] = scales(columns * blocks) * np.float32(16 / 2**bits)
    if has_zeros:
        constants["z"] = integers(U8, columns * -(-blocks * bits // 8), seed=1)
    attributes = f"K={depth}, N={columns}, bits={bits}, block_size={block}{settings}"
    operands = 'x, w, k, z, "", b' if has_zeros else "x, w, k"
    return f"t = com.microsoft.MatMulNBits <{attributes}> ({operands})", constants


for bits, block, depth, has_zeros in (
    (4, 32, 96, False),
    (4, 16, 37, True),
    (4, 128, 600, True),
    (8, 32, 288, True),
    (8, 256, 50, False),
):
    body, constants = nbits(bits, block, depth, 83, has_zeros=has_zeros)
    residuals = [normal(1 + rows % 2, rows, 83) for rows in ROWS]
    case(
        f"MatMulNBits, {bits} bits in blocks of {block}",
        "BlockLinear",
        f"float[a,n,{depth}] x, float[c,n,83] r",
        body + " y = Add(t, r)",
        [feed | {"r": r} for feed, r in zip(floats(depth), residuals, strict=True)],
        outputs="float[?,n,83] y",
        **constants,
    )


def typed(array, dtype):
    """numpy has no integers of 4 bits, but onnx knows a package that has."""
    return array.astype(onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, dtype)))


for name, (dtype, settings, grid, matmul) in {
    "one scale": ("UINT8", "", (), "y = MatMul(x, r)"),
    "a scale for each column": ("INT8", "<axis=0>", (40,), "y = Gemm <transB=1> (x, r, b)"),
    "signed blocks": ("INT4", "<axis=0, block_size=32>", (5, 40), "t = MatMul(x, r) y = Add(t, b)"),
    "unsigned blocks": ("UINT4", "<block_size=16>", (40, 10), "y = Gemm <transB=1> (x, r)"),
}.items():
    shape, shift = (40, 150) if "transB" in matmul else (150, 40), 4 * dtype.endswith("4")
    wide, has_zeros = U8 if dtype.startswith("U") else S8, name != "signed blocks"
    case(
        f"quantised weights, {name}",
        "BlockLinear",
        "float[n,150] x",
        f"r = DequantizeLinear {settings} (w, k{', z' * has_zeros}) {matmul}",
        [{"x": normal(rows, 150)} for rows in ROWS[1:]],
        w=typed(integers(wide, *shape) >> shift, dtype),
        z=typed(np.asarray(integers(wide, *grid, seed=1) >> shift), dtype),
        k=scales(*grid) / np.float32(1 if shift else 16),
        b=normal(40),
    )
