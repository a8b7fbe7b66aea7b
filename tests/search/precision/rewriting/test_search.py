"""The search in a session that has no kernels of ours."""

import dataclasses
import json

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln import targets
from graphkiln.backend.optimisers import saturation
from graphkiln.ir.regions import read_expanded
from graphkiln.runtime import host, manifest
from tests.graphs import run, write
from tests.search.precision import rigging
from tests.search.precision.rigging import (
    SAMPLES,
    FixedTimer,
    dense,
    feed_forward,
    feeds,
    l2,
    residual,
)
from tests.search.timers import compile_with


@pytest.fixture
def model(tmp_path):
    return feed_forward(tmp_path / "m.onnx")


def lowered(model, *arguments, **options):
    return rigging.lowered(model, *arguments, native=False, **options)


def operators(model, file="session/model.onnx"):
    return [node.op_type for node in read_expanded(model.with_name("out") / file).graph.node]


def test_a_shared_input_is_quantised_once(model):
    report, errors = lowered(model)
    assert report.precision.layers == dict.fromkeys("puv", "int8 by row")
    assert report.summary.relative_error == pytest.approx(errors[1], rel=1e-3)
    found = operators(model)
    assert (found.count("QuantizeLinear"), found.count("MatMulIntegerToFloat")) == (2, 3)


def test_int8_is_not_calibrated_on_generated_inputs(model):
    report, _ = lowered(model, samples=SAMPLES[:1], precision="int8")
    assert report.precision.reason == "without native kernels, int8 needs two samples"


def test_layers_that_have_names_are_lowered_too(model):
    named = onnx.load(model)
    for node in named.graph.node:
        node.name = f"/layers/{node.output[0]}"
    onnx.save(named, model)
    assert lowered(model)[0].precision.layers == dict.fromkeys("puv", "int8 by row")


@pytest.mark.parametrize("sizes", [np.r_[[300] * 2, [1] * 62], np.c_[[300, *[1] * 39]]])
def test_huge_channels_and_huge_rows_are_kept_apart_from_the_others(model, sizes):
    text = "g (float[n,64] x) => (float[n,64] y) { p = MatMul(x, w) y = LpNormalization(p) }"
    sizes = sizes.astype(np.float32)
    write(model, text, w=dense(64, 64, seed=1) / (sizes[:, None] if sizes.ndim == 1 else 1))
    samples = [{"x": feed["x"] * sizes} for feed in feeds((40, 64), (40, 64))]
    report, errors = lowered(model, 0.15, samples)
    assert (report.precision.layers, max(errors) <= 0.15) == ({"p": "int8 by row"}, True)


def test_convolutions_stay_in_int8_from_the_first_to_the_last(model):
    report, errors = lowered(residual(model), 0.1, feeds((2, 16, 12, 12), (1, 16, 9, 7)))
    found = operators(model)
    assert (report.summary.verdict, max(errors) <= 0.1) == ("approximate", True)
    counts = [found.count(each) for each in ("QuantizeLinear", "QLinearConv", "DequantizeLinear")]
    assert counts == [1, 3, 1]


@pytest.mark.parametrize("opset", [9, 13, 21])
def test_any_opset(model, opset):
    assert lowered(feed_forward(model, opset=opset))[0].summary.verdict == "approximate"


@pytest.fixture
def vnni_host(monkeypatch):
    target = dataclasses.replace(
        targets.resolve("cpu"), features=frozenset({"vnni"}), largest_weight=127
    )
    monkeypatch.setattr(targets, "resolve", lambda _: target)
    monkeypatch.setattr(host, "saturates", lambda: False)
    monkeypatch.setattr(saturation, "saturates", lambda: False)
    monkeypatch.setattr(saturation, "is_x86", lambda: True)


@pytest.mark.usefixtures("vnni_host")
def test_a_host_without_the_needed_instructions_gets_the_portable_graph(model, monkeypatch):
    out = model.with_name("out")
    # The budget leaves room for sums that saturate, as they do if this CPU only pretends.
    settings = {"precision": "int8", "max_error": 0.5, "native": False}
    compile_with(FixedTimer(), model, out, samples=SAMPLES, **settings)
    monkeypatch.setattr(manifest, "lacks", lambda _: True)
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
