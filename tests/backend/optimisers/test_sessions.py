"""What the list of optimisers means for a whole compile."""

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.ir import protos
from graphkiln.ort.session import open_session
from graphkiln.runtime.host import host_isa
from graphkiln.runtime.manifest import Manifest
from tests.backend.optimisers.cases import QUANTISED_CONV
from tests.graphs import normal, run, write


def compiled(model, **options):
    out = model.with_name("out")
    return graphkiln.compile(model, out, measure=False, native=False, **options), out


def session_nodes(bundle):
    return list(protos.nodes(protos.read_graph(bundle / "session/model.onnx")))


def test_convolutions_stay_blocked_where_axes_of_one_name_broadcast(tmp_path):
    text = """g (float[N,16,4,4] x, float[N,16,4,4] z) => (float[N,16,4,4] y) {
        p = Conv(x, w) q = Conv(z, v) y = Add(p, q) }"""
    weights = {"w": normal(16, 16, 1, 1), "v": normal(16, 16, 1, 1, seed=1)}
    _, bundle = compiled(model := write(tmp_path / "m.onnx", text, **weights), verify=False)
    session = graphkiln.load_session(bundle)
    assert [arg.shape[0] for arg in (*session.get_inputs(), *session.get_outputs())] == ["N"] * 3
    for sizes in ((1, 2), (2, 1), (2, 2)):
        feed = {name: normal(size, 16, 4, 4) for name, size in zip("xz", sizes, strict=True)}
        np.testing.assert_allclose(session.run(None, feed), run(model, feed), atol=1e-4)
    if host_isa() in ("avx2", "avx512"):
        domains = {node.domain for node in session_nodes(bundle) if node.op_type == "Conv"}
        assert domains == {"com.microsoft.nchwc"}


def test_a_folded_constant_does_not_bloat_the_session(tmp_path):
    text = """g (int64[n] i) => (float[n,2048] y) <float k = {3}, int64[2] s = {2048, 2048}> {
        e = Expand(k, s) t = Trilu(e) y = Gather(t, i) }"""
    report, bundle = compiled(write(tmp_path / "m.onnx", text), verify=False)
    assert report.session_bytes < 10_000
    assert graphkiln.load_session(bundle).run(None, {"i": np.int64([1])})[0][0, :2].tolist() == [
        0,
        3,
    ]


@pytest.mark.parametrize("target", ["cpu", "cpu:generic"])
def test_a_quantised_model_keeps_its_integer_kernels(tmp_path, target):
    onnx.save(QUANTISED_CONV.model(), model := tmp_path / "m.onnx")
    report, bundle = compiled(model, target=target)
    assert (report.summary.verdict, report.blamed) == ("verified", [])
    assert "QLinearConv" in {node.op_type for node in session_nodes(bundle)}


@pytest.mark.parametrize("target", ["cpu", "cpu:generic"])
def test_a_branch_may_read_a_float16_that_is_read_outside(tmp_path, target):
    text = """g (float16[n,8] x, bool c) => (float16[n,8] y) { a = Softplus(x)
        y = If(c) <then_branch = yes () => (float16[n,8] p) { p = Erf(a) },
                   else_branch = no () => (float16[n,8] q) { q = Erf(x) }> }"""
    _, bundle = compiled(model := write(tmp_path / "m.onnx", text), target=target)
    for choice in (True, False):
        feed = {"x": normal(3, 8).astype(np.float16), "c": np.array(choice)}
        got = graphkiln.load_session(bundle).run(None, feed)
        np.testing.assert_allclose(got, run(model, feed), atol=2e-3)


def test_unrelated_axes_of_one_name_share_no_buffer(tmp_path):
    text = """g (float[N,16,4,4] x, float[N,16,4,4] z) => (float[N,16,4,4] y, float[N,16,4,4] u) {
        y = Conv(x, w) u = Conv(z, w) }"""
    _, bundle = compiled(model := write(tmp_path / "m.onnx", text, w=normal(16, 16, 1, 1)))
    feed, spec = (
        {"x": normal(1, 16, 4, 4), "z": normal(3, 16, 4, 4)},
        Manifest.read(bundle).fallback,
    )
    for session in (graphkiln.load_session(bundle), open_session(bundle, spec)):
        for got, want in zip(session.run(None, feed), run(model, feed), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-4)


def test_convolutions_are_blocked_in_a_branch_and_outside(tmp_path):
    text = """g (float[1,16,4,4] x, bool c) => (float[1,16,4,4] y) { a = Conv(x, w)
        y = If(c) <then_branch = yes () => (float[1,16,4,4] p) { p = Conv(a, v) },
                   else_branch = no () => (float[1,16,4,4] q) { q = Neg(a) }> }"""
    weights = {"w": normal(16, 16, 1, 1), "v": normal(16, 16, 1, 1, seed=1)}
    report, _ = compiled(write(tmp_path / "m.onnx", text, **weights))
    assert (report.summary.verdict, report.blamed) == ("verified", [])
