import numpy as np

from tests.graphs import normal
from tests.passes.cases import Fires, Stays, each_of

X, W, B = "float[n,3] x", normal(3, 4), normal(4)
DENSE = "t = MatMul(x, w) y = Add(b, t)"
FLAT = """f = Reshape(x, flat) t = Gemm{}(f, w, b)
    s = Shape<end=2>(x) back = Concat<axis=0>(s, four) y = Reshape(t, back)"""
FLATTENING = {"flat": [-1, 3], "four": [4], "w": W, "b": B}


CASES = [
    Fires("fuse_matmul_add", X, DENSE, "Gemm", w=W, b=B),
    Fires("fuse_matmul_add", X, DENSE, "Gemm", w=W, b=1.0, opset=7),
    Fires("fuse_matmul_add", "float[2,n] x, float[n,4] w", DENSE, "Gemm", b=B),
    Fires(
        "fuse_matmul_add", X + ", float[4] b", "t = Gemm<beta=0.0>(x, w) y = Add(t, b)", "Gemm", w=W
    ),
    Stays("fuse_matmul_add", "batched", "float[2,n,3] x", DENSE, w=W, b=B),
    Stays("fuse_matmul_add", "may widen", X, DENSE, w=W, b=normal(3, 4)),
    Stays("fuse_matmul_add", "integers", "int32[n,1] x", DENSE, w=np.int32([[2]]), b=np.int32([1])),
    Stays("fuse_matmul_add", "added to itself", X, "t = MatMul(x, w) y = Add(t, t)", w=W),
    Fires("fuse_transpose_gemm", "float[3,n] x", "t = Transpose(x) y = MatMul(t, w)", "Gemm", w=W),
    Fires(
        "fuse_transpose_gemm",
        X + ", float[3,4] w",
        "t = Transpose(w) y = Gemm<transB=1>(x, t)",
        "Gemm",
    ),
    Stays(
        "fuse_transpose_gemm",
        "Gemm needs a bias",
        "float[3,n] x",
        "t = Transpose(x) y = MatMul(t, w)",
        w=W,
        opset=9,
    ),
    Stays(
        "fuse_transpose_gemm", "vector", "float[4,n] x", "t = Transpose(x) y = MatMul(t, b)", b=B
    ),
    Fires(
        "unflatten_matmul",
        "float[n,m,3] x",
        FLAT.format(""),
        "MatMul Add",
        feeds=[{}, {"x": np.ones((0, 2, 3))}],
        **FLATTENING,
    ),
    Stays("unflatten_matmul", "scaled", "float[n,2,3] x", FLAT.format("<alpha=2.0>"), **FLATTENING),
    Stays(
        "unflatten_matmul",
        "regroups",
        "float[2,3,2] x",
        "f = Reshape(x, a) t = MatMul(f, w) y = Reshape(t, b)",
        a=[4, 3],
        b=[2, 2, 4],
        w=W,
    ),
]


@each_of(CASES)
def test_rule(case):
    case.check()
