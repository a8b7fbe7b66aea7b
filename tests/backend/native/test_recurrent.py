"""LSTM and GRU against ONNX Runtime's."""

import numpy as np
import pytest

from tests.backend.native.libraries import Batch, graph
from tests.backend.native.recurrent_cases import LAYERS, Layer
from tests.conformance.judge import assert_same_values
from tests.graphs import normal, run

PLAIN = Layer("LSTM", 4, outputs="y last")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    batch = Batch(tmp_path_factory.mktemp("recurrent"))
    return {layer: batch.add(layer.model()) for layer in (*LAYERS, PLAIN)}


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_a_layer_gives_what_onnx_runtime_gives(made, layer):
    assert made[layer].forms == [layer.operator]
    sessions = [made[layer].session(threads) for threads in (1, 3)]
    for feed in layer.feeds():
        want = run(made[layer].original, feed)
        for session in sessions:
            assert_same_values(want, session.run(None, feed), str(feed["x"].shape))


@pytest.mark.parametrize("layer", [each for each in LAYERS if each.units < 50], ids=str)
def test_nan_and_infinity_go_where_they_do_in_onnx_runtime(made, layer):
    feed = layer.feed(3, 5)
    feed["x"][1, 0, 0], feed["x"][1, 1, 0], feed["x"][1, 2] = np.nan, -np.inf, np.inf
    feed.get("h", feed["x"])[0, 3, 0] = np.nan
    assert_same_values(run(made[layer].original, feed), made[layer].session().run(None, feed))


def test_no_steps_end_in_zeros_and_no_sequences_in_nothing(made):
    """ONNX Runtime aborts its process on an empty batch."""
    session = made[PLAIN].session()
    feed = PLAIN.feed(0, 2)
    assert_same_values(run(made[PLAIN].original, feed), session.run(None, feed))
    assert [y.shape for y in session.run(None, PLAIN.feed(3, 0))] == [(3, 1, 0, 4), (1, 0, 4)]


@pytest.mark.parametrize(
    ("name", "wrong", "cause"),
    [
        ("lengths", np.int32([4, 1]), "negative or too great"),
        ("lengths", np.int32([1, -1]), "negative or too great"),
        ("lengths", np.int32([1]), "do not fit"),
        ("h", normal(2, 1, 17), "do not fit"),
        ("c", normal(2, 3, 17), "do not fit"),
    ],
)
def test_lengths_and_states_are_checked_before_they_are_used(made, name, wrong, cause):
    layer = LAYERS[0]
    with pytest.raises(Exception, match=cause):
        made[layer].session().run(None, layer.feed(3, 2) | {name: wrong})


@pytest.mark.parametrize(
    ("inputs", "attributes", "cause"),
    [
        ("", ', activations=["HardSigmoid", "Tanh", "Tanh"]', "not the usual ones"),
        ("", ", input_forget=1", "not the usual ones"),
        ("", ", layout=1", "batch comes before its steps"),
        ("", ', direction="bidirectional"', "do not fit its attributes"),
        (", float[1,8,2] r", "", "not constant"),
    ],
)
def test_what_the_kernel_does_not_do_stays_with_onnx_runtime(tmp_path, inputs, attributes, cause):
    body = f"y = LSTM<hidden_size=2{attributes}>(x, w, r)"
    weights = {"w": normal(1, 8, 3), "r": normal(1, 8, 2)}
    model = graph(f"float[t,n,3] x{inputs}", body, "float[?,?,?,?] y", **weights)
    native = Batch(tmp_path).add(model)
    assert native.forms == []
    assert cause in native.reasons["LSTM"]
