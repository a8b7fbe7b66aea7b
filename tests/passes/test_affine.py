import numpy as np

from tests.graphs import normal
from tests.passes.cases import Fires, Stays, each_of

IMAGE, ROWS = "float[n,4,3,4] x", "float[n,3] x"
W, B, M = normal(4, 4, 2, 1), normal(4, seed=1), normal(3, 4)
CHANNELS = np.float32([2, -0.5, 0.3, 1.5]).reshape(4, 1, 1)
STATS = {"g": normal(4, seed=2), "o": normal(4, seed=3), "m": B, "v": [0.5, 1, 2, 3]}
NORM = " y = BatchNormalization(t, g, o, m, v)"
HALF, HALVES = "float16[1,2,2] x", np.float16([[[3], [-3.004]]])
SHARED = " ".join(f"t{i} = Conv<strides=[{i},1]>(x, w) y{i} = Mul(t{i}, k)" for i in range(1, 7))


CASES = [
    Fires("fuse_conv_batchnorm", IMAGE, "t = Conv(x, w, b)" + NORM, "Conv", w=W, b=B, **STATS),
    Fires(
        "fuse_conv_batchnorm",
        IMAGE,
        "t = Conv<group=2>(x, w)" + NORM,
        "Conv",
        w=W[:, :2],
        opset=7,
        **STATS,
    ),
    Fires(
        "fuse_conv_batchnorm",
        IMAGE,
        "t = ConvTranspose<group=2>(x, w, b)" + NORM,
        "ConvTranspose",
        w=W[:, :2],
        b=B,
        **STATS,
    ),
    Fires(
        "fuse_conv_batchnorm",
        ROWS,
        "t = Gemm<transB=1, alpha=2.0, beta=3.0>(x, w, b)" + NORM,
        "Gemm",
        w=M.T,
        b=B,
        **STATS,
    ),
    Stays(
        "fuse_conv_batchnorm",
        "training",
        IMAGE,
        "t = Conv(x, w) y, a, b = BatchNormalization<training_mode=1>(t, g, o, m, v)",
        w=W,
        feeds=[{}],
        **STATS,
    ),
    Stays(
        "fuse_conv_batchnorm",
        "result is read",
        IMAGE,
        "t = Conv(x, w) y2 = Neg(t)" + NORM,
        w=W,
        **STATS,
    ),
    Stays(
        "fuse_conv_batchnorm",
        "weights are a default",
        IMAGE + ", float[4,4,2,1] w",
        "t = Conv(x, w)" + NORM,
        w=W,
        **STATS,
    ),
    Stays(
        "fuse_conv_batchnorm",
        "negative variance",
        IMAGE,
        "t = Conv(x, w)" + NORM,
        w=W,
        **{**STATS, "v": [-1.0] * 4},
    ),
    Fires(
        "fuse_conv_scale_shift",
        IMAGE,
        "t = Conv(x, w) u = Div(t, k) y = Sub(u, k)",
        "Conv",
        w=W,
        k=CHANNELS,
    ),
    Fires(
        "fuse_conv_scale_shift",
        HALF,
        "t = Conv(x, w) y = Mul(t, k)",
        "Conv",
        w=HALVES,
        k=np.float16(2),
    ),
    Stays(
        "fuse_conv_scale_shift",
        "float16 terms that cancel",
        HALF,
        "t = Conv(x, w) y = Mul(t, k)",
        w=HALVES,
        k=np.float16(1.3),
        feeds=[{"x": np.full((1, 2, 2), 100)}],
    ),
    Stays(
        "fuse_conv_scale_shift", "along the width", IMAGE, "t = Conv(x, w) y = Mul(t, k)", w=W, k=B
    ),
    Stays(
        "fuse_conv_scale_shift",
        "subtracted from",
        IMAGE,
        "t = Conv(x, w) y = Sub(k, t)",
        w=W,
        k=CHANNELS,
    ),
    Stays(
        "fuse_conv_scale_shift",
        "divides by zero",
        IMAGE,
        "t = Conv(x, w) y = Div(t, k)",
        w=W,
        k=0.0,
    ),
    Stays(
        "fuse_conv_scale_shift",
        "would copy shared weights",
        IMAGE,
        SHARED,
        w=normal(4, 4, 3, 3),
        k=2.0,
    ),
    Stays(
        "fuse_conv_scale_shift",
        "bias for each row",
        "float[2,3] x",
        "t = Gemm(x, w, b) y = Mul(t, k)",
        w=M,
        b=[[1.0], [2.0]],
        k=B,
    ),
    Fires("fuse_matmul_batchnorm", ROWS, "t = MatMul(x, w)" + NORM, "Gemm", w=M, **STATS),
    Stays(
        "fuse_matmul_batchnorm",
        "channels are rows",
        "float[n,4,3] x",
        "t = MatMul(x, w)" + NORM,
        w=M,
        **STATS,
    ),
    Fires(
        "fuse_matmul_scale",
        "float[n,2,3] x",
        "t = MatMul(x, w) u = Add(b, t) y = Div(u, k)",
        "MatMul Add",
        w=M,
        b=B,
        k=B,
    ),
    Stays(
        "fuse_matmul_scale",
        "scales rows",
        "float[4,3] x",
        "t = MatMul(x, w) y = Mul(t, k)",
        w=M,
        k=B[:, None],
    ),
    Stays(
        "fuse_matmul_scale",
        "integers",
        "int32[n,1] x",
        "t = MatMul(x, w) y = Div(t, k)",
        w=np.int32([[3]]),
        k=np.int32(2),
    ),
    Stays(
        "fuse_matmul_scale",
        "is rounded",
        "float[3,1] x",
        "t = MatMul(x, w) u = Div(t, k) y = Floor(u)",
        w=[[1.0]],
        k=41.0,
        feeds=[{"x": [[41], [82], [123]]}],
    ),
    Fires(
        "fuse_batchnorm_scale_shift",
        IMAGE,
        "t = BatchNormalization(x, g, o, m, v) u = Mul(t, k) y = Add(u, k)",
        "BatchNormalization",
        k=CHANNELS,
        **STATS,
    ),
    Stays(
        "fuse_batchnorm_scale_shift",
        "along the width",
        IMAGE,
        "t = BatchNormalization(x, g, o, m, v) y = Mul(t, m)",
        **STATS,
    ),
    Fires(
        "fuse_scale_shift_conv",
        IMAGE,
        "t = Mul(x, k) y = Conv<pads=[1,0,1,0]>(t, w)",
        "Conv",
        w=W,
        k=CHANNELS,
    ),
    Fires(
        "fuse_scale_shift_conv",
        IMAGE,
        "t = BatchNormalization(x, g, o, m, v) y = Conv<group=2>(t, w)",
        "Conv",
        w=W[:, :2],
        **STATS,
    ),
    Stays(
        "fuse_scale_shift_conv",
        "padding is not shifted",
        IMAGE,
        't = Add(x, k) y = Conv<auto_pad="SAME_UPPER">(t, w)',
        w=W,
        k=CHANNELS,
    ),
    Stays(
        "fuse_scale_shift_conv", "large shift", IMAGE, "t = Sub(x, k) y = Conv(t, w)", w=W, k=1e4
    ),
    Stays(
        "fuse_scale_shift_conv",
        "widens the channels",
        "float[n,1,3,3] x",
        "t = Mul(x, k) y = Conv(t, w)",
        w=W,
        k=CHANNELS,
    ),
    Fires(
        "fuse_scale_gemm",
        ROWS,
        "t = Div(x, k) y = Gemm<alpha=3.0>(t, w, b)",
        "Gemm",
        w=M,
        b=B,
        k=8.0,
    ),
    Stays("fuse_scale_gemm", "divides by zero", ROWS, "t = Div(x, k) y = Gemm(t, w)", w=M, k=0.0),
    Fires("merge_scales", ROWS, "t = Mul(a, x) y = Div(t, b)", "Mul", a=3.0, b=7.0),
    Stays("merge_scales", "is rounded", ROWS, "t = Div(x, a) u = Mul(t, a) y = Floor(u)", a=41.0),
    Stays("merge_scales", "overflows", ROWS, "t = Mul(x, a) y = Div(t, a)", a=3e38),
    Stays("merge_scales", "integers", "int32[n] x", "t = Div(x, a) y = Mul(t, a)", a=np.int32(3)),
]


@each_of(CASES)
def test_rule(case):
    case.check()
