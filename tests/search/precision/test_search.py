import dataclasses
import json

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln import targets
from graphkiln.runtime import manifest
from graphkiln.search.precision.mix_model import FULL
from tests.graphs import normal, run, write
from tests.search.precision.rigging import FixedTimer, dense, feed_forward, feeds, l2, residual
from tests.search.timers import compile_with

SAMPLES = feeds((2, 9, 64), (1, 30, 64))


@pytest.fixture
def model(tmp_path):
    return feed_forward(tmp_path / "m.onnx")


def lowered(model, max_error=0.05, samples=SAMPLES, precision="int8", timer=None, **options):
    """The report, and the errors of the bundle's session as a user would measure them."""
    out = model.with_name("out")
    options |= {"precision": precision, "max_error": max_error}
    report = compile_with(timer or FixedTimer(), model, out, samples=samples, **options)
    session = graphkiln.load_session(out, fallback=False)
    return report, [l2(session.run(None, feed)[0], run(model, feed)[0]) for feed in samples]


def operators(model, file="session/model.onnx"):
    return [node.op_type for node in onnx.load(model.with_name("out") / file).graph.node]


def kept(model, cause, **arguments):
    report, errors = lowered(model, **arguments)
    assert (report.summary.verdict, report.summary.relative_error) == ("verified", None)
    assert cause in report.precision.reason
    assert report.precision.reason in report.warnings[0]
    assert report.precision.layers == {}
    assert max(errors) < 1e-5


def test_the_reported_error_is_that_of_the_session_on_held_out_samples(model):
    report, errors = lowered(model, require_verified=True)
    assert (report.precision.search_samples, report.precision.held_out_samples) == ([1], [2])
    assert report.summary.relative_error == pytest.approx(errors[1], rel=1e-3)
    assert 1e-3 < errors[1] <= 0.05
    assert report.summary.verdict == report.verification["session"].verdict == "approximate"
    assert report.precision.layers == dict.fromkeys("puv", "int8 by tensor")


def test_the_portable_graph_keeps_its_precision(model):
    report, _ = lowered(model)
    assert report.verification["graph"].verdict == "verified"
    assert set(operators(model, "model.onnx")) == {"MatMul", "Add", "Relu"}


def test_each_matmul_runs_once_and_a_shared_input_is_quantised_once(model):
    kernels = {kernel.name: kernel.operators for kernel in lowered(model)[0].native.kernels}
    found = [each for name in operators(model) for each in kernels.get(name, [name])]
    shared = ["DynamicQuantizeLinear", "MatMulIntegerToFloat", "MatMulIntegerToFloat"]
    assert found == ["DynamicQuantizeMatMul", "Relu", *shared, "Add"]


def test_shapes_stay_dynamic(model):
    lowered(model)
    session = graphkiln.load_session(model.with_name("out"))
    for batch, length in [(5, 1), (0, 3), (2, 0)]:
        assert session.run(None, {"x": normal(batch, length, 64)})[0].shape == (batch, length, 32)


@pytest.mark.parametrize("budget", [0.004, 0.008, 0.012, 0.02, 0.1])
def test_no_sample_exceeds_the_budget(model, budget):
    assert max(lowered(model, budget)[1]) <= budget


def test_a_sensitive_layer_keeps_its_precision_and_the_others_do_not(model):
    # The second layer's output is the small difference of two large products.
    w2 = dense(96, 32, seed=3) * 100
    feed_forward(model, w2=w2, w3=dense(96, 32, seed=4) - w2)
    report, errors = lowered(model)
    assert (list(report.precision.layers), max(errors) <= 0.05) == (["p"], True)


@pytest.mark.parametrize(
    ("sizes", "scheme"),
    [(np.r_[[300] * 2, [1] * 62], "int8 balanced"), (np.c_[[300, *[1] * 39]], "int8 by row")],
)
def test_huge_activations_get_the_scheme_that_keeps_them_apart(model, sizes, scheme):
    text = "g (float[n,64] x) => (float[n,64] y) { p = MatMul(x, w) y = LpNormalization(p) }"
    sizes = sizes.astype(np.float32)
    write(model, text, w=dense(64, 64, seed=1) / (sizes[:, None] if sizes.ndim == 1 else 1))
    samples = [{"x": feed["x"] * sizes} for feed in feeds((40, 64), (40, 64))]
    report, errors = lowered(model, 0.15, samples)
    assert (report.precision.layers, max(errors) <= 0.15) == ({"p": scheme}, True)


def test_held_out_samples_only_veto(model):
    """One huge activation, which the search never sees, wipes out the other rows."""
    text = "g (float[n,64] x) => (float[n,64] y) { p = MatMul(x, w) y = LpNormalization(p) }"
    write(model, text, w=dense(64, 64, seed=1))
    samples = feeds((40, 64), (40, 64))
    samples[1]["x"][0, 0] = 1e4
    report, errors = lowered(model, samples=samples)
    first = report.precision.mixes[0]
    assert first.search_error < 0.05 < first.held_out_error
    assert "on sample 2" in first.rejected
    assert max(errors) <= 0.05


def test_convolutions_stay_in_int8_from_the_first_to_the_last(model):
    report, errors = lowered(residual(model), 0.1, feeds((2, 16, 12, 12), (1, 16, 9, 7)))
    found = operators(model)
    assert (report.summary.verdict, max(errors) <= 0.1) == ("approximate", True)
    counts = [found.count(each) for each in ("QuantizeLinear", "QLinearConv", "DequantizeLinear")]
    assert counts == [1, 3, 1]


@pytest.mark.parametrize("opset", [9, 13, 21])
def test_any_opset(model, opset):
    assert lowered(feed_forward(model, opset=opset))[0].summary.verdict == "approximate"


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


@pytest.mark.parametrize(
    "blank", [normal(0, 3, 64), normal(1, 3, 64) * np.nan, normal(1, 3, 64) * 0]
)
def test_a_sample_that_cannot_show_an_error_is_not_used_to_measure_one(model, blank):
    write(
        model,
        "g (float[b,s,64] x) => (float[b,s,64] y) { y = MatMul(x, w) }",
        w=dense(64, 64, seed=1),
    )
    asked, out = {"precision": "int8", "max_error": 0.05}, model.with_name("out")
    report = compile_with(FixedTimer(), model, out, samples=[*SAMPLES, {"x": blank}], **asked)
    assert (report.precision.held_out_samples, report.summary.relative_error > 1e-3) == ([2], True)
    report = compile_with(FixedTimer(), model, out, samples=[SAMPLES[0], {"x": blank}], **asked)
    assert "fewer than two samples" in report.precision.reason


def test_nothing_fits_the_budget(model):
    kept(model, "would exceed an error of 0.0001", max_error=1e-4)


def test_a_mix_that_loses_the_race_is_not_handed_out(model):
    kept(model, "0.90x as fast", timer=FixedTimer(speed_up=0.9))


def test_no_layer_is_faster(model):
    kept(model, "no layer is faster", timer=FixedTimer(seconds={FULL: 5}))


def test_a_model_without_layers(model):
    kept(write(model, "g (float[b,s,64] x) => (float[b,s,64] y) { y = Tanh(x) }"), "has no Conv")


def test_random_operators_leave_no_room_for_an_error(model):
    text = """g (float[b,s,64] x) => (float[b,s,64] y) {
        p = MatMul(x, w) r = RandomNormalLike(p) y = Add(p, r) }"""
    report, _ = lowered(write(model, text, w=dense(64, 64, seed=1)))
    assert (report.summary.verdict, "random operators" in report.precision.reason) == (
        "verified",
        True,
    )


def test_a_host_without_the_needed_instructions_gets_the_portable_graph(model, monkeypatch):
    target = dataclasses.replace(targets.resolve("cpu"), features=frozenset({"vnni"}))
    monkeypatch.setattr(targets, "resolve", lambda _: target)
    out = model.with_name("out")
    compile_with(FixedTimer(), model, out, samples=SAMPLES, precision="int8", max_error=0.05)
    monkeypatch.setattr(manifest, "has_feature", lambda _: False)
    with pytest.warns(graphkiln.HostMismatchWarning, match="it needs vnni"):
        session = graphkiln.load_session(out)
    assert l2(session.run(None, SAMPLES[0])[0], run(model, SAMPLES[0])[0]) < 1e-5


def test_weights_for_any_cpu_cannot_overflow_16_bit_sums(model):
    assert lowered(model, target="cpu:generic")[0].summary.verdict == "approximate"
    out = model.with_name("out")
    stored = map(
        onnx.numpy_helper.to_array, onnx.load(out / "session/model.onnx").graph.initializer
    )
    assert {np.abs(each).max() for each in stored if each.dtype == np.int8} == {63}
    assert json.loads((out / "manifest.json").read_text())["faster"][0]["session"]["needs"] == []


@pytest.fixture
def half_target(monkeypatch):
    """The CPU provider runs float16 too, only slowly."""
    target = dataclasses.replace(
        targets.resolve("cpu"), precisions=("fp16",), features=frozenset({"vnni"})
    )
    monkeypatch.setattr(targets, "resolve", lambda _: target)


@pytest.mark.usefixtures("half_target")
def test_fp16_is_held_to_the_same_budget(model):
    report, errors = lowered(model, 0.01, precision="fp16")
    assert report.precision.layers == dict.fromkeys("puv", "fp16")
    assert 1e-5 < max(errors) <= 0.01
    assert manifest.Manifest.read(model.with_name("out")).faster[0].session.needs == []
    assert report.summary.relative_error == pytest.approx(errors[1], rel=1e-3)


@pytest.mark.usefixtures("half_target")
def test_fp16_leaves_out_a_layer_whose_weights_overflow(model):
    feed_forward(model, w2=dense(96, 32, seed=3) * 1e6)
    report, errors = lowered(model, 0.01, precision="fp16")
    assert (list(report.precision.layers), max(errors) <= 0.01) == (["p"], True)


ASKED = {"precision": "int8", "max_error": 0.05, "samples": SAMPLES}


@pytest.mark.parametrize(
    ("out", "options", "cause"),
    [
        ("out", ASKED | {"samples": []}, "at least two samples, not 0"),
        ("out", ASKED | {"samples": SAMPLES[:1]}, "at least two samples, not 1"),
        ("out", ASKED | {"samples": SAMPLES[:1] * 2}, "same as sample 1"),
        ("out", ASKED | {"precision": "fp16"}, "fp16 is for GPU targets"),
        ("out", ASKED | {"precision": "int4"}, "'int8' or 'fp16'"),
        ("out", ASKED | {"precision": None}, "max_error needs precision"),
        ("out", ASKED | {"max_error": None}, "precision needs max_error"),
        ("out", ASKED | {"max_error": 0}, "greater than 0"),
        ("out", ASKED | {"max_error": 5}, "less than 1"),
        ("out", ASKED | {"max_error": float("nan")}, "max_error"),
        ("out", ASKED | {"verify": False}, "precision needs verification"),
        ("out.onnx", ASKED, "only the graph"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(model, out, options, cause):
    with pytest.raises(graphkiln.GraphkilnError, match=cause):
        graphkiln.compile(model, model.with_name(out), **options)
    assert not model.with_name(out).exists()
