"""What the benchmarks check and count. How fast anything is, no test asks."""

import numpy as np

from benchmarks.contest import Contest
from benchmarks.corpus import phonemes, redrawn, tokens
from benchmarks.limit import count_operations
from benchmarks.race import BASELINE, Result, Trial, race, shown, shown_mean
from benchmarks.retrieval import agreement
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


def test_unseen_inputs_keep_their_masks_and_switch_off_noise():
    feed = tokens(3, 21, types=True) | phonemes(23) | {"image": normal(2, 8)}
    unseen = redrawn(feed, np.random.default_rng(1))
    changed = [name for name in feed if not np.array_equal(feed[name], unseen[name])]
    assert changed == ["input_ids", "input", "image"]
    assert all((unseen[n].shape, unseen[n].dtype) == (v.shape, v.dtype) for n, v in feed.items())


def test_only_a_session_with_no_more_error_beats_a_peer():
    figures = {"exact": (2, 0.001), "rough": (4, 0.05), "near": (3, 0.01), "far": (3, 0.05)}
    results = {name: Result(1, speed, 1, None, error) for name, (speed, error) in figures.items()}
    contest = Contest(search_seconds={"exact": 1, "rough": 1}, results=results)
    assert [contest.rival(peer) for peer in ("near", "far")] == ["exact", "rough"]
    assert [contest.is_ahead_of(peer) for peer in ("near", "far")] == [False, True]


def test_agreement_is_of_the_members_of_the_top_ten():
    scores = np.tile(np.arange(20.0), (2, 1))
    other = scores.copy()
    other[0, [18, 19]], other[1, 0] = (19, 18), 30
    assert agreement(scores, other) == 0.95


def test_the_operations_of_matmul_gemm_and_conv_are_counted(tmp_path):
    text = """g (float[n,4,5,5] x) => (float[?,?] y) {
        c = Conv<group=2>(x, kernel)  m = MatMul(c, w)  f = Flatten(m)  t = Transpose(f)
        y = Gemm<transA=1>(t, v) }"""
    weights = {"kernel": normal(6, 2, 3, 3), "w": normal(3, 7), "v": normal(126, 8)}
    np.savez(tmp_path / "x.npz", x=normal(2, 4, 5, 5))
    products = (2 * 6 * 3 * 3) * (2 * 3 * 3) + (2 * 6 * 3 * 7) * 3 + (2 * 8) * 126
    model = write(tmp_path / "model.onnx", text, **weights)
    assert count_operations(model, tmp_path / "x.npz") == 2 * products
