"""`bench` and `check` on a bundle whose budget is not in l2."""

import pytest

from graphkiln import GraphkilnError
from graphkiln.runtime.check import check
from graphkiln.tools.bench import bench
from tests.graphs import normal
from tests.search.precision.rigging import FixedTimer, feed_forward, feeds
from tests.search.timers import compile_with


def test_an_original_is_told_from_a_stranger_whatever_the_metric(tmp_path):
    model, samples = feed_forward(tmp_path / "m.onnx"), feeds((2, 9, 64), (1, 30, 64))
    options = {"precision": "int8", "max_error": 0.05, "error_metric": "cosine", "measure": False}
    report = compile_with(FixedTimer(), model, bundle := tmp_path / "out", samples, **options)
    assert report.summary.verdict == "approximate"
    assert check(bundle, threads=1, fallback=False, native=True).verdict == "verified"
    # Another file with the same weights, and one whose outputs are a little off.
    (twin := tmp_path / "twin.onnx").write_bytes(model.read_bytes() + b"\x12\x01x")
    other = feed_forward(tmp_path / "other.onnx", b1=1.03 * normal(96, seed=2))
    assert bench(bundle, twin, samples, {}, 1, 0).relative_error > 1e-3
    with pytest.raises(GraphkilnError, match="was not compiled from"):
        bench(bundle, other, samples, {}, 1, 0)
