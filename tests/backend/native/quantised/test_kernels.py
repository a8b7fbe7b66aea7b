"""The kernels of quantised layers in ONNX Runtime, against the nodes that they stand for."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from graphkiln.runtime import host
from tests.backend.native.libraries import Batch, assert_same_bits, graph
from tests.backend.native.quantised import cases
from tests.backend.native.quantised.cases import CASES, DYNAMIC, S8, U8, integers, narrow, nbits
from tests.conformance.judge import assert_same_values
from tests.graphs import normal, run

SIGNS = np.random.default_rng(0).choice([-1, 1], (600, 1))
WEIGHTS = {
    "normal": integers(S8, 600, 48, spread=40),
    "narrow": narrow(600, 48),
    "all alike": (SIGNS * np.arange(80, 128)).astype(S8),
    "narrow and all alike": (SIGNS * np.arange(17, 65)).astype(S8),
    "extreme": np.tile(S8([127, -128]), (600, 24)),
    "equal": np.full((600, 48), 255, U8),
}
QUANTISER = graph(
    "float[n,3] x",
    DYNAMIC + "y = MatMulInteger(q, w, o)",
    "uint8[n,3] q, float s, uint8 o, int32[n,32] y",
    w=narrow(3, 32),
)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    batch = Batch(tmp_path_factory.mktemp("kernels"))
    made = {name: batch.add(case.model) for name, case in CASES.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "saturates", lambda: False)  # As if another CPU had compiled them.
        for name, weights in WEIGHTS.items():
            model = graph("uint8[n,k] x, uint8 o", "y = MatMulInteger(x, w, o)", w=weights)
            made[name] = batch.add(model)
    return made | {"quantiser": batch.add(QUANTISER)}


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_gives_what_its_nodes_give(made, name):
    case, session = CASES[name], made[name].session()
    assert made[name].forms == case.forms, made[name].reasons
    for feed in case.feeds:
        (have,), where = session.run(None, feed), str([each.shape for each in feed.values()])
        (want,) = run(case.model, feed)
        (assert_same_bits if case.is_exact else assert_same_values)(want, have, where)


@pytest.mark.parametrize(
    "name", ["dynamic, signed", "QDQ MatMul and bias", "QDQ Gemm", "quantised weights, one scale"]
)
def test_nothing_of_a_layer_is_left(made, name):
    saved = onnx.load(made[name].path).graph
    assert len(saved.node) == len(made[name].forms)
    assert "w" not in {each.name for each in saved.initializer}


def test_a_region_holds_a_quantiser_and_its_layers(made):
    native, case = made["one quantiser for three"], CASES["one quantiser for three"]
    assert native.joined()[1] == [4]
    session = native.joined_session()
    for feed in case.feeds:
        assert_same_bits(run(case.model, feed)[0], session.run(None, feed)[0])


@pytest.mark.parametrize("name", WEIGHTS)
def test_sums_are_exact_however_large_they_get(made, name):
    """Rows that point the way of the weights reach the bound on what 16 bits can hold."""
    session, weights = made[name].session(), WEIGHTS[name].astype(np.float64)
    assert made[name].forms == ["IntegerLinear"]
    along = weights[:, -1] / np.abs(weights[:, -1]).max() * np.arange(-128, 129)[:, None]
    spikes = np.where(normal(60, 600) > 2, 255, integers(U8, 60, 600, spread=4) - U8(100))
    levels = np.arange(256)[:, None] + np.zeros(600)
    for rows in (np.repeat(128 + along, 6, 0), spikes, 255 - spikes, levels, integers(U8, 9, 600)):
        x = rows.clip(0, 255).astype(U8)
        (have,) = session.run(None, {"x": x, "o": np.array(3, U8)})
        assert_same_bits(((x - 3.0) @ weights).astype(np.int32), have)


def test_dynamic_quantisation_is_the_same_bit_for_bit(made):
    session = made["quantiser"].session()
    assert made["quantiser"].forms == ["Quantise", "IntegerLinear"]
    x, ties = normal(30_000, 3), np.arange(-102, 408, dtype=np.float32).reshape(-1, 3) / 2
    ties[-1] = 204
    inputs = x, x[:1], x[:11], abs(x), -abs(x), x * 0, x[:0], x * 1e-40, x * 1e37, ties
    for each in (*inputs, *(ties * np.float32(factor) for factor in (0.1, 0.7, 1 / 3))):
        for pair in zip(run(QUANTISER, {"x": each}), session.run(None, {"x": each}), strict=True):
            assert_same_bits(*pair)


def test_rows_of_another_depth_are_an_error(made):
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*do not fit"):
        made["normal"].session().run(None, {"x": integers(U8, 2, 599), "o": np.array(0, U8)})


@pytest.mark.parametrize("name", ["dynamic, unsigned", "MatMulNBits, 4 bits in blocks of 128"])
def test_many_callers_and_threads_get_the_same_bits(made, name):
    feeds, alone, shared = CASES[name].feeds * 3, made[name].session(), made[name].session(3)
    with ThreadPoolExecutor(4) as pool:
        for feed, have in zip(feeds, pool.map(lambda f: shared.run(None, f), feeds), strict=True):
            assert_same_bits(alone.run(None, feed)[0], have[0])


def square(body, inputs="", **constants):
    constants = {"w": narrow(32, 32), "s": np.float32(0.5), "k": cases.scales(32)} | constants
    return graph(f"uint8[32,32] x {inputs}", body, **constants)


def qdq(left="(x, s)", right="(w, k)", matmul="MatMul", **constants):
    body = f"l = DequantizeLinear {left} r = DequantizeLinear {right} y = {matmul} (l, r)"
    return square(body, **constants)


def weights_alone(settings, scales):
    body = f"r = DequantizeLinear <{settings}> (w, k) y = MatMul(x, r)"
    return graph("float[n,32] x", body, w=narrow(32, 32), k=cases.scales(*scales))


def blocks(bits=4, settings=""):
    body, constants = nbits(bits, 32, 64, 32, has_zeros=False, settings=settings)
    return graph("float[n,64] x", body, "float[n,32] t", **constants)


LOOK_ALIKES = {
    "a scale for each row of the weights": qdq(right="<axis=0> (w, k)"),
    "the same, transposed": qdq(matmul="Gemm <transB=1>"),
    "scales in blocks": qdq(right="<axis=1, block_size=32> (w, k)", k=cases.scales(32, 1)),
    "a scale for each activation": qdq(left="(x, k)"),
    "transposed activations": qdq(matmul="Gemm <transA=1>"),
    "a factor": qdq(matmul="Gemm <alpha=2.0>"),
    "weights of 16 bits": qdq(w=narrow(32, 32).astype(np.int16)),
    "few columns": qdq(right="(w, s)", w=narrow(32, 8)),
    "a zero point for each row": square("y = MatMulInteger(x, w, o)", o=integers(U8, 32)),
    "weights that can be fed": square("y = MatMulInteger(x, w)", ", int8[32,32] w"),
    "a batch of weights": square("y = MatMulInteger(x, w)", w=narrow(64, 32).reshape(2, 32, 32)),
    "activations in 8 bits": blocks(settings=", accuracy_level=4"),
    "floats, and a scale for each row of the weights": weights_alone("axis=0", [32]),
    "floats, and blocks across the columns": weights_alone("axis=1, block_size=32", [32, 1]),
    "floats, and short blocks": weights_alone("axis=0, block_size=8", [4, 32]),
    "two bits": blocks(bits=2),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_stays(tmp_path, name):
    assert not Batch(tmp_path).add(LOOK_ALIKES[name]).forms


@pytest.mark.parametrize(
    "model", [qdq(), weights_alone("axis=1", [32]), blocks(settings=", accuracy_level=1")]
)
def test_what_those_look_like_is_taken(tmp_path, model):
    assert len(Batch(tmp_path).add(model).forms) == 1


@pytest.mark.parametrize(("second", "is_taken"), [(1, True), (2, False)])
def test_a_layer_stays_where_the_original_saturates(tmp_path, monkeypatch, second, is_taken):
    monkeypatch.setattr(host, "saturates", lambda: True)
    weights = np.zeros((32, 32), S8)
    weights[4:6, 7] = 127, second
    model = square("y = MatMulInteger(x, w)", w=weights)
    assert bool(Batch(tmp_path).add(model).forms) == is_taken


@pytest.mark.parametrize(("outputs", "left"), [("y t", 0), ("y t l", 1)])
def test_a_shared_dequantiser_goes_once_nothing_reads_it(tmp_path, outputs, left):
    body = "l = DequantizeLinear(x, s) r = DequantizeLinear(w, s) t = MatMul(l, r) y = Gemm(l, r)"
    model = graph("uint8[n,32] x", body, outputs, w=narrow(32, 32), s=np.float32(0.5))
    operators = [node.op_type for node in onnx.load(Batch(tmp_path).add(model).path).graph.node]
    assert (len(operators), operators.count("DequantizeLinear")) == (2 + left, left)
