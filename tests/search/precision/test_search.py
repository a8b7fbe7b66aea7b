import numpy as np
import pytest

import graphkiln
from graphkiln.ir.regions import read_expanded
from graphkiln.runtime import manifest
from tests.graphs import normal, run, write
from tests.search.precision.rigging import (
    SAMPLES,
    SECONDS,
    FixedTimer,
    dense,
    feed_forward,
    feeds,
    l2,
    lowered,
    residual,
)
from tests.search.timers import compile_with


@pytest.fixture
def model(tmp_path):
    return feed_forward(tmp_path / "m.onnx")


def operators(model, file="session/model.onnx"):
    return [node.op_type for node in read_expanded(model.with_name("out") / file).graph.node]


def kept(model, cause, **arguments):
    report, errors = lowered(model, **arguments)
    assert (report.summary.verdict, report.summary.relative_error) == ("verified", None)
    assert cause in report.precision.reason
    assert report.precision.reason in report.warnings[0]
    assert report.precision.layers == {}
    assert max(errors) < 1e-5


def test_the_reported_error_is_that_of_the_session_on_held_out_samples(model):
    report, errors = lowered(model, require_verified=True)
    found = report.precision
    assert (found.search_samples, found.held_out_samples, found.inputs) == ([1], [2], "samples")
    assert report.summary.relative_error == pytest.approx(errors[1], rel=1e-3)
    assert 1e-3 < errors[1] <= 0.05
    assert report.summary.verdict == report.verification["session"].verdict == "approximate"
    assert found.layers == dict.fromkeys("puv", "int8")
    assert report.verification["graph"].verdict == "verified"
    assert set(operators(model, "model.onnx")) == {"MatMul", "Add", "Relu"}
    # Its kernels are right on any CPU that can load them.
    assert manifest.Manifest.read(model.with_name("out")).faster[0].session.needs == []
    session = graphkiln.load_session(model.with_name("out"))
    for batch, length in [(5, 1), (0, 3), (2, 0)]:
        assert session.run(None, {"x": normal(batch, length, 64)})[0].shape == (batch, length, 32)


def test_the_report_shows_what_other_budgets_would_buy(model):
    mixes = lowered(model, 0.001)[0].precision.mixes
    (chosen,) = (each for each in mixes if each.is_chosen)
    assert (chosen.layers, chosen.is_built, chosen.speed_up) == ({"int16": 3}, True, 2)
    (coarser,) = (each for each in mixes if each.layers == {"int8": 3})
    assert 0.005 < coarser.search_error < 0.03
    assert (coarser.is_built, coarser.speed_up) == (False, pytest.approx(10 / 3, rel=0.01))


def test_a_budget_between_two_schemes_gets_a_mix_of_both(model):
    # The error of int8 in all layers depends on the CPU, which gives weights 7 bits or 8.
    budget = 0.85 * float(max(lowered(model)[1]))
    report, errors = lowered(model, budget)
    assert set(report.precision.layers.values()) == {"int8", "int16"}
    assert max(errors) <= budget


@pytest.mark.parametrize("precision", ["int16", "int4"])
def test_a_precision_narrows_the_choice(model, precision):
    report, errors = lowered(model, 0.3, precision=precision)
    assert (set(report.precision.layers.values()), max(errors) <= 0.3) == ({precision}, True)


def test_narrow_weights_are_tried_where_a_layer_waits_for_memory(model):
    brief = FixedTimer(seconds={way: seconds * 1e-7 for way, seconds in SECONDS.items()})
    assert set(lowered(model, 0.3, timer=brief)[0].precision.layers.values()) == {"int4"}


@pytest.mark.parametrize("samples", [[], SAMPLES[:1]])
def test_generated_inputs_stand_in_for_samples(model, samples):
    found = lowered(model, samples=samples)[0].precision
    assert (found.search_samples, found.held_out_samples) == ([], [1] * len(samples))
    assert (found.inputs, len(found.layers)) == ("samples" if samples else "generated", 3)
    session, feed = graphkiln.load_session(model.with_name("out")), SAMPLES[1]
    assert 1e-3 < l2(session.run(None, feed)[0], run(model, feed)[0]) < 0.025


def test_without_samples_the_search_keeps_to_half_of_the_budget(model):
    (chosen,) = (m for m in lowered(model, 0.016, samples=[])[0].precision.mixes if m.is_chosen)
    assert 0 < chosen.search_error <= 0.008


def test_the_metric_decides(model):
    """A cosine is half the square of a relative error."""
    report, errors = lowered(model, 0.001, error_metric="cosine")
    assert (report.precision.metrics, report.precision.error < 0.001) == ({"y": "cosine"}, True)
    assert (set(report.precision.layers.values()), errors[1] > 0.005) == ({"int8"}, True)


def sensitive_and_faint(model):
    text = """g (float[b,s,64] x) => (float[b,s,64] y) {
        p = MatMul(x, w) q = MatMul(x, v) t = Mul(q, k) y = Add(p, t) }"""
    return write(model, text, w=dense(64, 64, seed=1), v=dense(64, 64, seed=2), k=np.float32(0.01))


def test_a_sensitive_layer_gets_a_finer_scheme(model):
    layers = lowered(sensitive_and_faint(model), 0.001)[0].precision.layers
    assert layers == {"p": "int16", "t": "int8"}


def test_no_error_is_spent_on_a_gain_under_one_percent(model):
    class BriefLayerTimer(FixedTimer):
        def _of(self, key, feed):
            return super()._of(key, feed) * (0.01 if getattr(key, "name", "") == "t" else 1)

    layers = lowered(sensitive_and_faint(model), 0.001, timer=BriefLayerTimer())[0].precision.layers
    assert (layers["p"], "int8" in layers.values()) == ("int16", False)


def test_held_out_samples_only_veto(model):
    """A huge channel that the weights ignore, and the search never sees, wipes out the others."""
    text = "g (float[n,64] x) => (float[n,64] y) { p = MatMul(x, w) y = LpNormalization(p) }"
    write(model, text, w=dense(64, 64, seed=1) * np.c_[np.arange(64) > 0])
    samples = feeds((40, 64), (40, 64))
    samples[1]["x"][:, 0] = 1e4
    report, errors = lowered(model, samples=samples)
    first = report.precision.mixes[-1]
    assert first.search_error < 0.05 < first.held_out_error
    assert (first.is_built, "held-out error" in first.rejected) == (False, True)
    assert max(errors) <= 0.05


def test_unlike_errors_on_few_samples_leave_a_margin(model):
    text = "g (float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }"
    write(model, text, w=dense(64, 64, seed=1) * np.c_[np.arange(64) > 0])
    samples = feeds((40, 64), (40, 64))
    samples[1]["x"][:, 0] = 15
    coarse = lowered(model, 0.5, samples, precision="int8")[0].precision
    found = lowered(model, 1.1 * coarse.error, samples)[0].precision
    assert "other inputs may well exceed" in found.mixes[-1].rejected
    assert (coarse.layers, found.layers) == ({"y": "int8"}, {"y": "int16"})


def test_like_errors_leave_a_margin_that_more_samples_narrow(model):
    write(
        model, "g (float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=dense(64, 64, seed=1)
    )
    samples = feeds(*[(400, 64)] * 9)
    budget = 1.15 * lowered(model, 0.5, samples, precision="int8")[0].precision.error
    assert lowered(model, budget, samples)[0].precision.layers == {"y": "int8"}
    assert lowered(model, budget, samples[:2])[0].precision.layers == {"y": "int16"}


@pytest.mark.parametrize("native", [True, False])
def test_a_layer_that_decides_a_size_keeps_its_precision(model, native):
    """No sample is near the threshold, so the search alone would see no harm."""
    text = """g (float[b,s,64] x) => (float[?,64] y) {
        p = MatMul(x, w) scores = ReduceMax<keepdims=0>(p, last) over = Greater(scores, low)
        at = NonZero(over) places = Transpose(at) rows = GatherND(x, places)
        y = MatMul(rows, v) }"""
    constants = {"w": dense(64, 64, seed=1), "last": np.array([2]), "low": np.float32(0)}
    write(model, text, v=dense(64, 64, seed=2), **constants)
    assert set(lowered(model, native=native)[0].precision.layers) == {"y"}
    write(model, text.replace("MatMul(rows, v)", "Neg(rows)"), **constants)
    kept(model, "decide the size of an output", native=native)


def test_convolutions(model):
    report, errors = lowered(residual(model), 0.1, feeds((2, 16, 12, 12), (1, 16, 9, 7)))
    assert (set(report.precision.layers), max(errors) <= 0.1) == (set("acy"), True)


def test_layers_in_branches_and_loops(model):
    text = """g (float[b,s,64] x) => (float[b,s,64] y) {
        n = Size(x) big = Greater(n, limit)
        a = If(big) <then_branch = t () => (float[?,?,64] p) { p = MatMul(x, w) },
                     else_branch = e () => (float[?,?,64] q) { q = Neg(x) }>
        y = Loop(two, "", a) <body = l (int64 i, bool c, float[?,?,64] h)
            => (bool d, float[?,?,64] r) { d = Identity(c) r = MatMul(h, v) }> }"""
    weights = {"w": dense(64, 64, seed=1), "v": dense(64, 64, seed=2)}
    report, errors = lowered(write(model, text, limit=np.int64(500), two=np.int64(2), **weights))
    assert (report.precision.layers, max(errors) <= 0.05) == ({"p": "int8", "r": "int8"}, True)


@pytest.fixture
def branched(model):
    """Inputs of over 1,000 elements take one layer, and the others another."""
    text = """g (float[b,s,64] x) => (float[b,s,64] y) {
        n = Size(x) big = Greater(n, limit)
        y = If(big) <then_branch = t () => (float[?,?,64] p) { p = MatMul(x, w) },
                     else_branch = e () => (float[?,?,64] q) { q = MatMul(x, v) }> }"""
    weights = {"w": dense(64, 64, seed=1), "v": dense(64, 64, seed=2)}
    return write(model, text, limit=np.int64(1000), **weights)


def test_each_branch_that_a_searched_sample_takes_is_lowered(branched):
    report, _ = lowered(branched, samples=feeds((1, 30, 64), (1, 5, 64), (1, 9, 64)))
    assert (set(report.precision.layers), report.warnings) == ({"p", "q"}, [])


def test_a_held_out_sample_that_misses_the_lowered_layers_is_no_evidence(branched):
    report, errors = lowered(branched, samples=feeds((1, 30, 64), (1, 5, 64)))
    assert (errors[1] < 1e-6, set(report.precision.layers)) == (True, {"p"})
    assert report.summary.relative_error == pytest.approx(errors[0], rel=1e-3)
    assert "no held-out input reaches" in report.warnings[0]


def test_a_sample_that_one_metric_cannot_judge_still_holds_the_other_outputs(model):
    text = """g (float[n,64] x) => (float[n,64] y, float[n,1] score) {
        y = MatMul(x, w) score = ReduceMean(x, axes) }"""
    write(model, text, w=dense(64, 64, seed=1) * np.c_[np.arange(64) > 0], axes=[1])
    samples = feeds((40, 64), (40, 64), (1, 64))
    samples[2]["x"][:, 0] = 100
    report, errors = lowered(model, samples=samples, error_metric="score:rank")
    assert (report.precision.held_out_samples, max(errors) <= 0.05) == ([2, 3], True)


def test_a_veto_by_a_metric_that_counts_leads_to_a_finer_scheme(model):
    text = "g (float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }"
    write(model, text, w=dense(64, 64, seed=1))
    report, _ = lowered(model, 0.002, feeds((2, 64), (400, 64)), error_metric="top1")
    vetoed = report.precision.mixes[-1]
    assert (vetoed.layers, vetoed.search_error, vetoed.is_built) == ({"int8": 1}, 0, False)
    assert report.precision.layers == {"y": "int16"}
    assert "only 400 held-out cases in 'y', and needs 500" in report.warnings[0]


@pytest.mark.exhaustive
def test_stages_and_any_cpu(model):
    report, errors = lowered(model, segments=2, target="cpu:generic")
    assert (report.summary.verdict, 1e-3 < max(errors) <= 0.05) == ("approximate", True)
    out, feed = model.with_name("out"), SAMPLES[0]
    whole, staged = (graphkiln.load_session(out, mode=mode) for mode in ("whole", "segments"))
    assert l2(staged.run(None, feed)[0], whole.run(None, feed)[0]) < 1e-6


def test_layers_in_local_functions(model):
    text = """<ir_version: 10, opset_import: ["" : 18, "f" : 1]>
        g (float[b,s,64] x) => (float[b,s,8] y) { y = f.Dense(x, w) }
        <domain: "f", opset_import: ["" : 18]> Dense (a, b) => (c) { c = MatMul(a, b) }"""
    write(model, text, w=dense(64, 8, seed=1))
    assert lowered(model)[0].summary.verdict == "approximate"


def test_a_short_budget_tries_layers_of_one_shape_together(model):
    nodes = " ".join(f"p{i} = MatMul(h{i}, w{i}) h{i + 1} = Tanh(p{i})" for i in range(6))
    text = f"g (float[b,s,64] x) => (float[b,s,64] h6) {{ h0 = Neg(x) {nodes} }}"
    write(model, text, **{f"w{i}": dense(64, 64, seed=i) for i in range(6)})
    report, errors = lowered(model, 0.02, tune_seconds=1e-6)
    assert (report.summary.verdict, max(errors) <= 0.02) == ("approximate", True)


def test_after_tuning(model):
    report, errors = lowered(model, tune=True)
    assert (report.summary.verdict, max(errors) <= 0.05) == ("approximate", True)
    assert report.tuning.candidates


def test_a_sample_that_cannot_show_an_error_is_not_used_to_measure_one(model):
    text = "g (float[b,s,64] x) => (float[b,s,64] y) { y = MatMul(x, w) }"
    write(model, text, w=dense(64, 64, seed=1))
    blanks = [{"x": x} for x in (normal(0, 3, 64), normal(1, 3, 64) * np.nan, normal(1, 3, 64) * 0)]
    out = model.with_name("out")
    report = compile_with(FixedTimer(), model, out, samples=[*SAMPLES, *blanks], max_error=0.05)
    assert (report.precision.held_out_samples, report.summary.relative_error > 1e-3) == ([2], True)


def test_nothing_fits_the_budget(model):
    kept(model, "would exceed an error of 8.3e-06", max_error=1e-5)


def test_an_output_of_few_rows_lowers_the_aim(model):
    text = """g (float[n,s,64] x) => (float[n,s,64] y, float[n,64] pooled) {
        y = MatMul(x, w) pooled = ReduceMean<keepdims=0>(y, axes) }"""
    write(model, text, w=dense(64, 64, seed=1), axes=np.array([1]))
    samples = feeds((1, 50, 64), (3, 50, 64))
    kept(model, "would exceed an error of 1e-05", max_error=1.5e-5, samples=samples)


def test_a_mix_that_loses_the_race_is_not_handed_out(model):
    kept(model, "0.90x as fast", timer=FixedTimer(speed_up=0.9))


def test_no_layer_is_faster(model):
    kept(model, "no layer is faster", timer=FixedTimer(seconds={}))


def test_a_model_without_layers(model):
    kept(
        write(model, "g (float[b,s,64] x) => (float[b,s,64] y) { y = Tanh(x) }"),
        "no native",
    )


def test_random_operators_leave_no_room_for_an_error(model):
    text = """g (float[b,s,64] x) => (float[b,s,64] y) {
        p = MatMul(x, w) r = RandomNormalLike(p) y = Add(p, r) }"""
    report, _ = lowered(write(model, text, w=dense(64, 64, seed=1)))
    assert (report.summary.verdict, "random operators" in report.precision.reason) == (
        "verified",
        True,
    )


ASKED = {"max_error": 0.05, "samples": SAMPLES}


@pytest.mark.parametrize(
    ("out", "options", "cause"),
    [
        ("out", ASKED | {"samples": SAMPLES[:1] * 2}, "same as sample 1"),
        ("out", ASKED | {"precision": "fp16"}, "fp16 is for GPU targets"),
        ("out", ASKED | {"precision": "bf16", "target": "cpu:generic"}, "with BF16 instructions"),
        ("out", ASKED | {"precision": "int16", "native": False}, "needs native kernels"),
        ("out", {"precision": "int8"}, "precision needs max_error"),
        ("out", ASKED | {"max_error": 0}, "greater than 0"),
        ("out", ASKED | {"max_error": 5}, "less than 1"),
        ("out", ASKED | {"max_error": float("nan")}, "max_error"),
        ("out", ASKED | {"verify": False}, "max_error needs verification"),
        ("out.onnx", ASKED, "only the graph"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(model, out, options, cause):
    with pytest.raises(graphkiln.GraphkilnError, match=cause):
        graphkiln.compile(model, model.with_name(out), **options)
    assert not model.with_name(out).exists()
