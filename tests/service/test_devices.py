"""Workers with different devices behind one service."""

import json
import subprocess

import numpy as np
import pytest

import graphkiln
from tests.devices import SOFTWARE_ADAPTER, assert_placed_as_reported, need_webgpu, openvino_python
from tests.graphs import normal, run, write
from tests.service.callers import RestCaller
from tests.service.harness import GRAPHKILN, eventually
from tests.service.test_minilm import INPUTS, minilm


def names(client):
    return [target.name for target in client.targets()]


def attempts(service):
    return service.metric("graphkiln_attempts_total")


@pytest.mark.exhaustive
def test_minilm_goes_to_the_worker_with_webgpu_and_reuses_the_graph(cluster, tmp_path):
    need_webgpu()
    model, (_, serve, work) = minilm(), cluster
    service, cpu_worker = serve(), work()
    with graphkiln.Client(service.grpc_url) as client:
        with pytest.raises(graphkiln.GraphkilnError, match=r"'webgpu'.*offers cpu:") as refusal:
            client.compile(model, tmp_path / "gpu", target="webgpu")
        assert (refusal.value.code, attempts(service)) == ("unknown_target", 0)
        assert service.metric("graphkiln_uploaded_bytes_total") == 0
        first = client.compile(model, tmp_path / "cpu", samples=[INPUTS])

        gpu_worker = work("--target", "webgpu", **{SOFTWARE_ADAPTER: 1})
        eventually(lambda: "webgpu" in names(client), "webgpu is offered")
        second = client.compile(model, tmp_path / "gpu", samples=[INPUTS], target="webgpu")
    assert (first.graph_reused, second.graph_reused) == (False, True)
    assert first.compilation.files["model.onnx"] == second.compilation.files["model.onnx"]
    assert [check.verdict for check in second.verification.values()] == ["verified"] * 2
    assert second.placement.nodes["webgpu"] > 10 * len(second.placement.back_offs) > 0
    assert_placed_as_reported(tmp_path / "gpu", second)
    for worker in (cpu_worker, gpu_worker):
        assert len(eventually(lambda w=worker: w.output.split(" succeeded")[1:], "it logs")) == 1
    listed = subprocess.check_output(
        [*GRAPHKILN, "targets", "--server", service.rest_url, "--json"]
    )
    offered = [target["name"] for target in json.loads(listed)["targets"]]
    # A host with AVX-512 offers `cpu:avx2` beside its own target.
    assert [name for name in offered[1:] if name != "cpu:avx2"] == ["webgpu", "cpu:generic"]


def test_a_job_waits_for_its_device_while_the_cpu_worker_is_idle(cluster, digits):
    need_webgpu()
    _, serve, work = cluster
    service = serve()
    work("--target", "webgpu", **{SOFTWARE_ADAPTER: 1}).stop()
    work()
    with RestCaller(service) as api:
        waiting = api.submit(api.request(digits.read_bytes(), target="webgpu"))
        assert api.compile(digits.read_bytes()).state == "succeeded"
        assert (api.get(waiting.id).state, attempts(service)) == ("queued", 1)
        work("--target", "webgpu", **{SOFTWARE_ADAPTER: 1})
        assert api.get(waiting.id, 120).summary.target == "webgpu"


def test_openvino_works_from_an_environment_of_its_own(cluster, digits, tmp_path):
    python, (_, serve, work) = openvino_python(), cluster
    service = serve()
    work("--target", "openvino", python=python)
    with graphkiln.Client(service.rest_url) as client:
        (target,) = client.targets()
        report = client.compile(digits, tmp_path / "out", target="openvino")
    assert (target.name, target.fingerprint["onnxruntime"][:4]) == ("openvino:cpu", "1.24")
    assert (report.summary.verdict, report.summary.target) == ("verified", "openvino:cpu")
    assert report.placement.nodes["openvino"] > 0


def test_the_graph_is_reused_only_where_it_is_the_same_and_whole(services, tmp_path):
    service = services("redis")
    text = "reused (float[n,4] x) => (float[n,4] y) { a = Identity(x) b = Sin(a) y = Neg(b) }"
    model, out = write(tmp_path / "m.onnx", text), tmp_path / "out"
    with graphkiln.Client(service.rest_url) as client:
        first = client.compile(model, out, dump_ir=True)
        second = client.compile(model, out, dump_ir=True, segments=2, samples=[{"x": normal(2, 4)}])
        assert (first.graph_reused, second.graph_reused) == (False, True)
        assert second.verification["graph"].samples == 1
        assert second.operators == first.operators
        rules = [[s.rules for s in each.stages if s.name == "simplify"] for each in (first, second)]
        assert rules[0] == rules[1] != [[]]
        assert (out / "ir/0-load.onnxtxt").exists()
        assert not client.compile(model, out, dump_ir=True, keep=["b"]).graph_reused

        service.blob_path(first.compilation.files["model.onnx"]).write_bytes(b"damaged")
        assert not client.compile(model, out, dump_ir=True, threads=1).graph_reused
    feed = {"x": normal(3, 4)}
    np.testing.assert_allclose(graphkiln.load_session(out).run(None, feed), run(model, feed))
