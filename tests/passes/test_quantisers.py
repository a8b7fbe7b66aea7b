"""ONNX Runtime's quantisers do as well on the portable graph as on the original."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import CalibrationDataReader, quantize_dynamic, quantize_static

from graphkiln.backend.recipe import Recipe
from tests.conformance.judge import compiled
from tests.graphs import normal, run
from tests.passes.cases import Stays, each_of
from tests.sessions import built

X, W, SPREAD = "float[32,64] x", normal(64, 64), np.geomspace(0.01, 1, 64, dtype=np.float32)
CASES = [
    Stays("fuse_scale_gemm", "alpha", X, "s = Mul(x, k) y = Gemm(s, w)", k=0.125, w=W),
    Stays(
        "fuse_transpose_gemm", "transA", "float[64,32] x", "t = Transpose(x) y = MatMul(t, w)", w=W
    ),
    Stays(
        "fuse_transpose_gemm",
        "a tied table",
        "int64[32] x",
        "e = Gather(w, x) h = Tanh(e) t = Transpose(w) y = MatMul(h, t)",
        w=W,
    ),
    Stays("fuse_matmul_add", "a residual is no bias", X, "p = MatMul(x, w) y = Add(p, x)", w=W),
    Stays(
        "fuse_matmul_scale",
        "tied",
        X,
        "p = MatMul(x, w) s = Mul(p, k) y = MatMul(s, w)",
        k=0.3,
        w=W,
    ),
    Stays(
        "fuse_matmul_scale", "uneven columns", X, "p = MatMul(x, w) y = Mul(p, k)", k=SPREAD, w=W
    ),
    Stays(
        "fuse_scale_shift_gemm", "uneven features", X, "s = Mul(x, k) y = Gemm(s, w)", k=SPREAD, w=W
    ),
]


class Samples(CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


@each_of(CASES)
@pytest.mark.parametrize("is_static", [False, True])
def test_the_result_is_as_small_and_as_exact(case, is_static, tmp_path):
    model, feeds = case.build()
    result, fired = compiled(model)
    assert case.rule not in fired
    (wanted,), sizes, errors = run(model, feeds[0]), [], []
    for each in (model, result):
        source, target = tmp_path / "float.onnx", tmp_path / "int8.onnx"
        onnx.save(each, source)
        if is_static:
            quantize_static(source, target, Samples(feeds))
        else:
            quantize_dynamic(source, target)
        sizes.append(target.stat().st_size)
        errors.append(np.linalg.norm(run(onnx.load(target), feeds[0])[0] - wanted))
    assert sizes[1] <= 1.1 * sizes[0]
    assert errors[1] <= 1.1 * errors[0]


@each_of(CASES[1:])
def test_the_session_still_gets_the_fusion(case, tmp_path):
    onnx.save(compiled(case.build()[0])[0], tmp_path / "m.onnx")
    artifact = built(tmp_path / "m.onnx", Recipe(threads=1, groups=frozenset({"fused"})))
    assert case.rule in {firing.rule for firing in artifact.trace.firings}
