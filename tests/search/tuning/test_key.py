import numpy as np
import pytest

from graphkiln.options import Options
from graphkiln.search.tuning import key
from tests.graphs import normal, write

TEXT = """g (float[n,32] x) => (float[?,?] y) {
    p = MatMul(x, w) s = Add(p, b) a = LeakyRelu<alpha=0.1>(s) y = Reshape(a, to) }"""


@pytest.fixture
def key_of(tmp_path):
    def make(text=TEXT, rows=3, seed=0, width=16, to=(-1, 4), **options):
        weights = {"w": normal(32, width, seed=seed), "b": normal(1, seed=seed), "to": to}
        np.savez(tmp_path / "s.npz", x=normal(rows, 32, seed=seed))
        model = write(tmp_path / "m.onnx", text, **weights)
        return key.tuning_key(model, [tmp_path / "s.npz"], Options(tune=True, **options))

    return make


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"text": TEXT.replace("p = ", "[renamed] q = ").replace("(p,", "(q,")},
        {"precision": "int8", "max_error": 0.1},
        {"tune_seconds": 5},
    ],
)
def test_the_same(key_of, change):
    assert key_of(**change) == key_of()


@pytest.mark.parametrize(
    "change",
    [
        {"rows": 4},
        {"width": 32},
        {"to": (-1, 8)},
        {"threads": 777},
        {"target": "cpu:generic"},
        {"input_shapes": {"x": (3, 32)}},
        {"text": TEXT.replace("Add", "Sub")},
        {"text": TEXT.replace("0.1", "0.2")},
        {"text": TEXT.replace("Reshape(a", "Reshape(s")},
    ],
)
def test_another(key_of, change):
    assert key_of(**change) != key_of()


@pytest.mark.parametrize("name", ["cpu_model", "compiler_version"])
def test_another_host_or_release(key_of, monkeypatch, name):
    before = key_of()
    monkeypatch.setattr(key, name, lambda: "another")
    assert key_of() != before
