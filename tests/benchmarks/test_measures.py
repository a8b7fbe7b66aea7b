"""What the benchmarks check and count. How fast anything is, no test asks."""

import numpy as np

from benchmarks.limit import count_operations
from benchmarks.race import BASELINE, Trial, race, shown, shown_mean
from tests.graphs import normal, write


def test_a_race_shows_a_small_error_in_any_output_and_a_failure(tmp_path):
    text = "g (float[4] x) => (float[4] y, float[4] z) { y = Neg(x)  z = Mul(x, k) }"
    model = write(tmp_path / "model.onnx", text, k=np.float32(2))
    off = write(tmp_path / "off.onnx", text, k=np.float32(2.002))
    np.savez(tmp_path / "x.npz", x=normal(4))
    candidates = {"same": model, "off": off, "absent": tmp_path / "absent.onnx"}

    (results,) = race(model, candidates, 1, [Trial(tmp_path / "x.npz", rounds=1, seconds=0)])

    assert results.keys() == {BASELINE, "same", "off"}
    assert results["same"].mismatch is None
    assert "output 'z'" in results["off"].mismatch
    assert shown(results["off"]).endswith("(mismatch)")
    assert shown_mean([results.get(name) for name in candidates]).endswith(
        "(1 failing, 1 mismatched)"
    )


def test_the_operations_of_matmul_gemm_and_conv_are_counted(tmp_path):
    text = """g (float[n,4,5,5] x) => (float[?,?] y) {
        c = Conv<group=2>(x, kernel)  m = MatMul(c, w)  f = Flatten(m)  t = Transpose(f)
        y = Gemm<transA=1>(t, v) }"""
    weights = {"kernel": normal(6, 2, 3, 3), "w": normal(3, 7), "v": normal(126, 8)}
    np.savez(tmp_path / "x.npz", x=normal(2, 4, 5, 5))
    products = (2 * 6 * 3 * 3) * (2 * 3 * 3) + (2 * 6 * 3 * 7) * 3 + (2 * 8) * 126
    model = write(tmp_path / "model.onnx", text, **weights)
    assert count_operations(model, tmp_path / "x.npz") == 2 * products
