"""Narrow weights and shared tables change no bit, and grouped heads no value."""

import numpy as np
import onnx
import pytest

from graphkiln.backend.native import weights
from graphkiln.backend.native.narrow import Storage, narrowest
from tests.backend.native.libraries import Batch, assert_same_bits, graph
from tests.conformance.judge import assert_same_values
from tests.decoder import bfloats
from tests.graphs import normal, run


def halves(*shape):
    array = normal(*shape).astype(np.float16)
    array.flat[:4] = 6e-8, -0.0, 65504, -6e-5
    return array.astype(np.float32)


KINDS = {"bfloat16": bfloats, "float16": halves, "float32": normal}
SHAPES = (70, 115), (1601, 130), (3, 1400)
HEADS = """e = Unsqueeze(k, two) r = Expand(e, thrice) a = Reshape(r, six)
    t = Transpose <perm=[0,1,3,2]> (a)
    s = MatMul(q, t) m = Add(s, mask) p = Softmax(m) y = MatMul(p, VALUES)"""
VALUES = {"grouped": "a", "own values": "v"}


def linear(w):
    return graph(f"float[n,{len(w)}] x", "y = MatMul(x, w)", w=w)


def tied(table, layer):
    body = f"e = Gather(t, i) a = Neg(e) y = {layer}"
    return graph(
        "int64[n] i", body, "e y", t=table, **{"w": table.T.copy()} if "w" in layer else {}
    )


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    batch, models = Batch(tmp_path_factory.mktemp("weights")), {}
    for kind, make in KINDS.items():
        models |= {(kind, shape): batch.add(linear(make(*shape))) for shape in SHAPES}
        models[kind, "MatMul"] = batch.add(tied(make(75, 61), "MatMul(a, w)"))
        models[kind, "Gemm"] = batch.add(tied(make(75, 61), "Gemm <transB=1> (a, t)"))
        models[kind, "alone"] = batch.add(tied(make(75, 61), "Abs(a)"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "narrowest", lambda *_: Storage.FLOAT32)
        for kind, make in KINDS.items():
            models |= {(kind, shape, "wide"): batch.add(linear(make(*shape))) for shape in SHAPES}
    inputs = "float[1,6,n,8] q, float[1,2,m,8] k, float[6,n,m] mask"
    lists = {"two": [2], "thrice": [1, 1, 3, 1, 1], "six": [1, 6, -1, 8]}
    for name, values in VALUES.items():
        ends, body = (
            inputs + ", float[1,6,m,8] v" * (values == "v"),
            HEADS.replace("VALUES", values),
        )
        models[name] = batch.add(graph(ends, body, "float[1,6,n,8] y", **lists))
    return models


def stored_bytes(native):
    return sum(len(tensor.raw_data) for tensor in onnx.load(native.path).graph.initializer)


@pytest.mark.parametrize(
    ("change", "storage"),
    [
        (0.5, "BFLOAT16"),
        (1 + 2**-10, "FLOAT16"),
        (1 + 2**-11, "FLOAT32"),
        (2**-25 * 1.001, "FLOAT32"),
    ],
)
def test_one_weight_decides_the_type(change, storage):
    array = np.ones((600, 600), np.float32)
    array[-1, -1] = change
    assert narrowest(array) == Storage[storage]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", ["bfloat16", "float16"])
def test_narrow_weights_give_the_bits_of_wide_ones(made, kind, shape):
    narrow, wide = made[kind, shape], made[kind, shape, "wide"]
    assert stored_bytes(narrow) == shape[0] * -(-shape[1] // 64) * 128 < stored_bytes(wide)
    sessions = wide.session(), narrow.session(), narrow.session(threads=2)
    for rows in (0, 1, 2, 3, 4, 5, 13, 300):
        want, *others = (each.run(None, {"x": normal(rows, shape[0])})[0] for each in sessions)
        for have in others:
            assert_same_bits(want, have, str(rows))


@pytest.mark.parametrize("layer", ["MatMul", "Gemm", "alone"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_table_is_stored_once(made, kind, layer):
    native, feed = made[kind, layer], {"i": np.arange(-75, 75)}
    rows = 75 if layer == "alone" else 80 if kind == "float32" else 128
    assert stored_bytes(native) - rows * 61 * (4 if kind == "float32" else 2) in (0, 2)
    (rows, y), wanted = native.session().run(None, feed), run(native.original, feed)
    assert_same_bits(wanted[0], rows, kind)
    assert_same_values(wanted[1], y)
    with pytest.raises(Exception, match="bounds"):
        native.session().run(None, {"i": np.int64([75])})


@pytest.mark.parametrize("name", VALUES)
def test_heads_are_one_task_if_they_share_keys_and_values(made, name):
    native = made[name]
    assert native.forms.count("Attention") == 1
    for n, m in (1, 1), (1, 600), (7, 20), (300, 33):
        feed = {"q": normal(1, 6, n, 8), "k": normal(1, 2, m, 8, seed=1), "mask": normal(6, n, m)}
        feed |= {"v": normal(1, 6, m, 8, seed=2)} if name != "grouped" else {}
        assert_same_values(run(native.original, feed), native.session().run(None, feed))
    assert f".batches = {2 if name == 'grouped' else 6}," in native.batch.code()
