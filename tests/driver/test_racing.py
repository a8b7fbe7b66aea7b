"""Races are decided by a stand-in timer, so that no test depends on the machine's speed."""

import numpy as np
import pytest

import graphkiln
from graphkiln.search.timing import Race, Timer
from graphkiln_cli.terminal import summary_rows
from tests.graphs import normal, run, write
from tests.search.precision.rigging import FixedTimer, feed_forward, feeds
from tests.search.timers import compile_with

MODEL = "g (float[N,16] x) => (float[N,16] y) { p = MatMul (x, w) y = Tanh (p) }"
FEED = {"x": normal(3, 16)}


class Scripted(Timer):
    """The session is this much faster in each race against the default, which really runs."""

    def __init__(self, *ratios, is_judged=True):
        self.left, self.is_judged = list(ratios), is_judged

    def once(self, baseline, candidate, length):
        np.testing.assert_allclose(baseline()(), candidate()()[0], rtol=1e-4, atol=1e-5)
        return Race([self.left.pop(0)] * 5, [1.0] * 5, self.is_judged)


@pytest.fixture
def first_session_stays():
    """Here it does not."""


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "m.onnx", MODEL, w=normal(16, 16))


def raced(model, timer, **options):
    out = model.with_name("out")
    report = compile_with(timer, model, out, [FEED], **options)
    assert (report.summary.verdict, timer.left) == ("verified", [])
    session = graphkiln.load_session(out)
    np.testing.assert_allclose(session.run(None, FEED), run(model, FEED), rtol=1e-4, atol=1e-5)
    return report, bool(list(out.glob("session/*.so")))


@pytest.mark.parametrize(
    ("ratios", "replaced", "is_native"),
    [
        ([1.2], None, True),
        ([0.8, 1.0], None, True),
        ([0.8, 0.8, 1.1], "0.80x, so the session is built without native kernels", False),
        ([0.8, 0.8, 0.9, 0.9, 1.0], "the original as ONNX Runtime optimises it", False),
    ],
)
def test_a_session_that_loses_twice_is_replaced(model, ratios, replaced, is_native):
    report, has_library = raced(model, Scripted(*ratios))
    assert (report.summary.speed_up, has_library) == (ratios[-1], is_native)
    assert replaced in report.timing.replaced if replaced else report.timing.replaced is None
    assert report.native.reason == (None if is_native else "the session is faster without them")
    assert (report.warnings, report.is_provisional) == ([], False)


def test_the_fastest_stays_if_none_keeps_up(model):
    report, _ = raced(model, Scripted(0.9, 0.9, 0.7, 0.7), native=False)
    assert (report.summary.speed_up, report.timing.replaced) == (0.9, None)
    assert "no session that is known to be right is faster" in report.warnings[0]


def test_a_default_that_is_wrong_is_no_bar(tmp_path):
    class Slower(Timer):
        def once(self, *_):
            return Race([0.5] * 5, [1.0] * 5)

    text = """g (int64[3] a, int64[3] b) => (int64[3] y) <int64 one = {1}> {
        r = Div (one, a) m = Mul (r, b) y = Neg (m) }"""
    model, feed = write(tmp_path / "m.onnx", text), {"a": np.array([2, 3, 4]), "b": np.full(3, 50)}
    report = compile_with(Slower(), model, tmp_path / "out", [feed], native=False)
    assert report.warnings[0].endswith("that gives wrong values for this model")
    assert graphkiln.load_session(tmp_path / "out").run(None, feed)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("ratios", "is_provisional"),
    [([1.2], False), ([0.8, 0.8, 1], True), ([0.9, 0.9, 0.8, 0.8], True)],
)
def test_a_race_on_a_busy_host_says_so(model, ratios, is_provisional):
    report, _ = raced(model, Scripted(*ratios, is_judged=False), native=False)
    assert (report.summary.speed_up, report.timing.is_judged) == (None, False)
    assert (report.is_provisional, bool(report.warnings)) == (is_provisional, is_provisional)
    assert dict(summary_rows(report))["speed"].startswith("not judged")


@pytest.mark.parametrize(
    ("timer", "fault"),
    [
        (Scripted(1.3, 1.25), "1.5x ONNX Runtime's default is required, but .* runs at 1.25x"),
        (Scripted(2, is_judged=False), "the race could not be judged"),
    ],
)
def test_too_small_a_speed_up_fails_the_compile(model, timer, fault):
    with pytest.raises(graphkiln.GraphkilnError, match=fault) as caught:
        raced(model, timer, native=False, min_speed_up=1.5)
    assert caught.value.code == "too_slow"


def test_a_speed_up_that_is_reached_passes(model):
    report, _ = raced(model, Scripted(1.4, 1.5), native=False, min_speed_up=1.5)
    assert report.summary.speed_up == 1.5


def test_a_failed_bar_leaves_the_earlier_bundle(model):
    graphkiln.compile(model, out := model.with_name("b"), native=False, measure=False)
    manifest = (out / "manifest.json").read_bytes()
    with pytest.raises(graphkiln.GraphkilnError, match="min_speed_up: 9000x"):
        graphkiln.compile(model, out, native=False, min_speed_up=9000)
    assert (out / "manifest.json").read_bytes() == manifest


def test_lower_precision_that_loses_is_given_up(tmp_path):
    class Losing(FixedTimer):
        left = (0.5, 0.5, 1.0)

        def once(self, *_):
            ratio, *self.left = self.left
            return Race([ratio] * 5, [1.0] * 5)

    model, samples = feed_forward(tmp_path / "m.onnx"), feeds((2, 9, 64), (1, 30, 64))
    options = {"precision": "int8", "max_error": 0.05, "native": False}
    report = compile_with(Losing(), model, tmp_path / "out", samples, **options)
    assert (report.summary.verdict, report.summary.relative_error) == ("verified", None)
    assert (report.precision.layers, report.precision.reason) == ({}, report.timing.replaced)


@pytest.mark.parametrize("off", ["verify", "measure"])
def test_a_bar_needs_a_race(off):
    with pytest.raises(graphkiln.GraphkilnError, match="min_speed_up needs"):
        graphkiln.Options.parse({"min_speed_up": 1, off: False})
