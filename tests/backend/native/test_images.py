"""Convolutions and their neighbours in ONNX Runtime, against the nodes that they stand for."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.backend.native.winograd import transformed
from tests.backend.native.image_cases import CONV, IMAGES, WINOGRAD, W, X, learned
from tests.backend.native.libraries import Batch, assert_same_bits, graph
from tests.conformance.judge import assert_same_values
from tests.graphs import normal, run

WIDE = "float[N,32,H,W] x"
LEFT = {
    "more than two spatial axes": graph(
        "float[N,3,D,H,W] x", "y = Conv(x, w)", w=learned(8, 3, 1, 1, 1)
    ),
    "computed at run time": graph(f"{X}, float[8,3,1,1] w", "y = Conv(x, w)"),
    "graphkiln leaves alone": graph(
        X, "y = ConvTranspose <dilations=[2,2]> (x, w)", w=learned(3, 8, 2, 2)
    ),
    "mostly gaps": graph(X, "y = Conv <dilations=[12,12]> (x, w)", w=W),
    "its last digit counts": graph(X, "c = Conv(x, w) y = Floor(c)", w=np.ones((8, 3, 3, 3), "f")),
    "channels are not last": graph(X, "y = MaxPool <kernel_shape=[2,2]> (x)"),
    "looks for one": graph(X, f"{CONV} p = MaxPool <kernel_shape=[2,2]> (c) y = IsNaN(p)", w=W),
}
ZEROS = graph(WIDE, f"{CONV} a = Abs(c) y = Sqrt(a)", w=learned(32, 32, 3, 3))
PEAKS = graph(
    WIDE,
    "c = Conv(x, w, b) p = MaxPool <kernel_shape=[3,3], pads=[1,1,1,1]> (c) y = Equal(c, p)",
    w=learned(32, 32, 3, 3),
    b=normal(32),
)
PLAIN = graph(WIDE, CONV.replace("c =", "y ="), w=learned(32, 32, 3, 3))
DEEP = graph("float[1,512,24,24] x", CONV.replace("c =", "y ="), w=learned(64, 512, 3, 3))
BOTH = graph(
    X, f"{CONV} y = Conv(c, v) z = Softmax <axis=2> (c)", "y z c", w=W, v=learned(8, 20, 1, 1)
)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    batch = Batch(tmp_path_factory.mktemp("images"))
    models = {name: case.model for name, case in IMAGES.items()}
    models |= LEFT | {"zeros": ZEROS, "peaks": PEAKS, "plain": PLAIN, "deep": DEEP, "both": BOTH}
    return {name: batch.add(model) for name, model in models.items()}


def code_of(native):
    nodes = onnx.load(native.path, load_external_data=False).graph.node
    return "".join(
        native.batch.sources[n.op_type].c for n in nodes if n.op_type in native.batch.sources
    )


@pytest.mark.parametrize("name", IMAGES)
def test_the_kernels_give_what_their_nodes_give(made, name):
    case, session = IMAGES[name], made[name].session()
    assert made[name].forms == case.forms, made[name].reasons
    assert name not in WINOGRAD or ".transformed" in code_of(made[name])
    for feed in case.feeds:
        where = str([each.shape for each in feed.values()])
        assert_same_values(run(case.model, feed)[0], session.run(None, feed)[0], where)


@pytest.mark.parametrize("reason", LEFT)
def test_what_stays_with_onnx_runtime_has_its_reason(made, reason):
    assert any(reason in each for each in made[reason].reasons.values()), made[reason].reasons


def test_a_tensor_is_there_in_both_layouts_if_both_are_needed(made):
    feed = {"x": normal(2, 3, 5, 7)}
    for want, have in zip(run(BOTH, feed), made["both"].session().run(None, feed), strict=True):
        assert_same_values(want, have, "")


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e9, -1e4, 500])
def test_an_outlier_spoils_only_the_windows_that_it_is_in(made, value):
    assert ".transformed" in code_of(made["plain"])
    x = normal(2, 32, 30, 30)
    x[1, 5, 17, 29] = value
    (have,), (want,) = made["plain"].session().run(None, {"x": x}), run(PLAIN, {"x": x})
    np.testing.assert_allclose(have, want, rtol=1e-4, atol=1e-5)


def test_a_clamp_keeps_a_nan(made):
    x = normal(1, 3, 20, 20)
    x[0, 1, 9, 9] = np.nan
    (y,) = made["clamps"].session().run(None, {"x": x})
    assert np.isnan(y[0, :, 9, 9]).all()
    assert np.isfinite(y[0, :, :5]).all()


def test_a_deep_layer_rounds_within_the_tolerance(made):
    assert ".transformed" in code_of(made["deep"])
    feed = {"x": normal(1, 512, 24, 24)}
    (have,), (want,) = made["deep"].session().run(None, feed), run(DEEP, feed)
    np.testing.assert_allclose(have, want, rtol=0, atol=1e-5)


def test_threads_do_not_change_what_is_an_outlier(made):
    ramp = np.geomspace(1, 1000, 40, dtype=np.float32)[:, None]
    feed = {"x": normal(1, 32, 40, 40) * ramp}
    assert_same_bits(*(made["plain"].session(threads=n).run(None, feed)[0] for n in (1, 3)))


def test_zeros_that_would_show_stay_exact(made):
    x = normal(1, 32, 30, 30)
    x[:, :, :15] = 0
    assert made["zeros"].forms == ["Conv"]
    assert not made["zeros"].session().run(None, {"x": x})[0][:, :, :14].any()


def test_an_even_image_still_ties(made):
    assert made["peaks"].forms[0] == "Conv"
    assert made["peaks"].session().run(None, {"x": np.full((1, 32, 30, 30), 0.3, "f")})[0].all()


def test_a_window_that_does_not_fit_is_an_error(made):
    name = next(name for name in IMAGES if "VALID" in name)
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*Conv: the shapes"):
        made[name].session().run(None, {"x": normal(1, 2, 9, 6)})


@pytest.mark.parametrize("name", ["plain", "separable", "small Winograd", "instance norm", "gate"])
def test_threads_do_not_change_a_result(made, name):
    feed = IMAGES[name].feeds[-1] if name in IMAGES else {"x": normal(2, 32, 40, 40)}
    (want,), session = made[name].session().run(None, feed), made[name].session(threads=3)
    with ThreadPoolExecutor(3) as callers:
        for (have,) in callers.map(lambda _: session.run(None, feed), range(6)):
            assert_same_bits(want, have)


def test_rounding_that_verification_refuses_costs_only_the_large_tiles(tmp_path, monkeypatch):
    def rough(weights, down, across):
        return transformed(weights, down, across) * np.float32(1 + 1e-3 * (across.outputs > 2))

    monkeypatch.setattr("graphkiln.backend.native.winograd.transformed", rough)
    onnx.save(PLAIN, tmp_path / "m.onnx")
    samples = [{"x": normal(1, 32, 30, 30)}]
    report = graphkiln.compile(tmp_path / "m.onnx", tmp_path / "o", samples=samples, measure=False)
    assert [each.rule for each in report.blamed] == ["Winograd's method in large tiles"]
    assert (report.summary.verdict, len(report.native.kernels)) == ("verified", 1)
