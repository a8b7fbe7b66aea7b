"""No optimiser runs but those that a spec allows, whatever ONNX Runtime's version."""

import numpy as np
import pytest

from graphkiln.ort.session import open_session
from graphkiln.runtime import optimisers
from graphkiln.runtime.manifest import SessionSpec
from tests.graphs import write

# MatmulTransposeFusion forgets to transpose beside a vector, and DivMulFusion makes b / a.
TEXT = """g (float[2,2] m, float[2] v, int64[1] a, int64[1] b) => (float[2] y, int64[1] z)
    <int64 one = {1}> { t = Transpose<perm=[1,0]>(m) y = MatMul(t, v)
    i = Div(one, a) p = Mul(i, b) z = Neg(p) }"""
FEED = {"m": np.float32([[1, 2], [3, 4]]), "v": np.float32([0, 1])}
FEED |= {"a": np.int64([2]), "b": np.int64([6])}


@pytest.fixture
def unexamined(monkeypatch):
    monkeypatch.setattr(optimisers, "EXAMINED", ("0.",))
    optimisers._discovered.cache_clear()
    yield
    optimisers._discovered.cache_clear()


def results(folder, allowed):
    write(folder / "m.onnx", TEXT)
    spec = SessionSpec("m.onnx", "ORT_ENABLE_ALL", allowed_optimizers=allowed)
    y, z = open_session(folder, spec).run(None, FEED)
    return y[0], z[0]


def test_what_is_not_allowed_is_off(tmp_path):
    assert results(tmp_path, None) == (2, -3)
    assert results(tmp_path, ["MatmulTransposeFusion"]) == (2, 0)
    assert results(tmp_path, ["ConstantFolding"]) == (3, 0)


def test_an_optimiser_of_a_later_version_is_found_and_off(tmp_path, monkeypatch, unexamined):
    monkeypatch.setattr(optimisers, "KNOWN", optimisers.KNOWN - {"MatmulTransposeFusion"})
    assert results(tmp_path, ["ConstantFolding"]) == (3, 0)
    assert optimisers.unexamined("9.0.0") >= {"MatmulTransposeFusion", *optimisers.GROUPS}
    assert "ConstantFolding" not in optimisers.unexamined("9.0.0")


def test_a_version_that_cannot_be_asked_optimises_nothing(tmp_path, monkeypatch, unexamined):
    monkeypatch.setattr("sys.executable", str(tmp_path / "no-python"))
    assert results(tmp_path, ["MatmulTransposeFusion"]) == (3, 0)
