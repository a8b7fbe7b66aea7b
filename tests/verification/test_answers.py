"""The stored answers of a session in lower precision."""

import numpy as np
import pytest

from graphkiln.ir.load import load
from graphkiln.ort.session import open_plain
from graphkiln.verification import answers
from graphkiln.verification.reference import Reference
from tests.graphs import write

TEXT = "g (float[n,4] x) => (float[n,4] y) { y = Mul(x, k) }"


@pytest.mark.parametrize(
    ("budgets", "accepted", "refused"),
    [({"y": 0.05}, 1.11, 1.12), ({}, 1.05, 1.06)],
    ids=["twice an l2 budget", "four times its own error"],
)
def test_how_far_another_host_may_be(tmp_path, budgets, accepted, refused):
    def scaled(k):
        return write(tmp_path / f"{k}.onnx", TEXT, k=np.float32(k))

    reference = Reference(load(scaled(1), tmp_path), tmp_path, [], {}, tests=2)
    chosen = answers.choose(reference.without_samples(), is_stepped=False)
    lowered = answers.Approximate(open_plain(scaled(1.01)), budgets)
    found = answers.answers_of(chosen, open_plain(scaled(1)), lowered, is_random=False)
    assert found.difference(open_plain(scaled(accepted)), is_portable=False) is None
    assert "differ" in found.difference(open_plain(scaled(refused)), is_portable=False)
