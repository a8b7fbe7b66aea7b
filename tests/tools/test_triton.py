"""An export keeps what its bundle was verified with."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import graphkiln
from graphkiln.ort.session import OrtError, open_session
from graphkiln.runtime.host import Fingerprint
from graphkiln.runtime.providers import CPU_PROVIDER, CUDA_PROVIDER
from graphkiln.tools.exports import triton, triton_graph
from tests.graphs import normal, run, write
from tests.needs import oldest_python


@pytest.fixture
def bundle(tmp_path):
    model = write(tmp_path / "m.onnx", "g (float[n,4] x) => (float[n,4] y) { y = Relu(x) }")
    graphkiln.compile(model, tmp_path / "b", target="cpu:generic", measure=False, native=False)
    return tmp_path / "b"


@pytest.fixture
def for_cuda(bundle):
    """The manifest as a compile for a GPU writes it."""
    manifest = json.loads((bundle / "manifest.json").read_text())
    session = manifest["faster"].pop()["session"]
    session |= {
        "providers": [CUDA_PROVIDER, CPU_PROVIDER],
        "provider_options": [{"use_tf32": "0"}, {}],
    }
    manifest["session"], manifest["fingerprint"]["provider"] = session, CUDA_PROVIDER
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    return bundle


@pytest.fixture
def gpu(for_cuda, monkeypatch):
    """The CPU stands in for the bundle's GPU. The list gets each spec that is opened."""
    opened = []

    def on_the_cpu(folder, spec, graph):
        opened.append(spec)
        spec = replace(spec, providers=[CPU_PROVIDER], provider_options=[{}])
        return open_session(folder, spec, graph)

    monkeypatch.setattr(Fingerprint, "differences", lambda *_: [])
    monkeypatch.setattr(triton_graph, "open_session", on_the_cpu)
    return opened


def config_of(version):
    text = (version.parent / triton.CONFIG).read_text()
    return text_format.Parse(text, model_config_pb2.ModelConfig())


def exported(bundle, *, session):
    return config_of(triton.export(bundle, bundle.parent, "m", session=session).folder)


def compiled(folder, text, weights=None, **options):
    model = write(folder / "m.onnx", text, **weights or {})
    graphkiln.compile(model, folder / "b", **{"measure": False, "native": False} | options)
    return folder / "b"


def loaded(version):
    """The session, once it has passed what the server and the backend ask of an interface."""
    config, options = config_of(version), ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(version / "model.onnx", options)
    for given, ends in (config.input, session.get_inputs()), (config.output, session.get_outputs()):
        assert all(end.type.startswith("tensor(") for end in ends)
        sizes = {e.name: [s if isinstance(s, int) else -1 for s in e.shape] or [1] for e in ends}
        assert {each.name: list(each.dims) for each in given} == sizes
        assert all(0 not in each.dims for each in given)
    return session


def with_session(bundle, **fields):
    manifest = json.loads((bundle / "manifest.json").read_text())
    for entry in manifest["faster"] or [manifest]:
        entry["session"] |= fields
    (bundle / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("session", [False, True])
def test_triton_runs_no_optimiser(bundle, session):
    assert exported(bundle, session=session).optimization.graph.level == 2


@pytest.mark.parametrize("session", [False, True])
def test_a_gpu_keeps_its_options_and_is_checked_with_them(for_cuda, gpu, session):
    config = exported(for_cuda, session=session)
    (checked,) = gpu
    assert (checked.providers[0], checked.provider_options[0]) == (CUDA_PROVIDER, {"use_tf32": "0"})
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": "0"})
    assert config.instance_group[0].kind == model_config_pb2.ModelInstanceGroup.KIND_GPU


def test_the_portable_graph_stays_off_a_gpu_that_it_was_not_checked_on(for_cuda):
    made = triton.export(for_cuda, for_cuda.parent, "m", session=False)
    (group,) = config_of(made.folder).instance_group
    assert group.kind == model_config_pb2.ModelInstanceGroup.KIND_CPU
    assert any("cannot check it on the GPU" in note for note in made.notes)


def test_a_graph_that_the_gpu_does_not_open_is_refused(for_cuda, gpu, monkeypatch):
    def refuse(*_):
        raise OrtError("no kernel")

    monkeypatch.setattr(triton_graph, "open_session", refuse)
    with pytest.raises(graphkiln.GraphkilnError, match="Triton's settings: no kernel"):
        exported(for_cuda, session=False)
    assert not (for_cuda.parent / "m").exists()


@pytest.mark.parametrize("reason", ["pinned", "wrong_result", "island"])
def test_a_node_that_must_stay_off_the_gpu_does(for_cuda, gpu, reason):
    report = json.loads((for_cuda / "report.json").read_text())
    back_off = {
        "node": "y",
        "session_node": "y",
        "operator": "Relu",
        "reason": reason,
        "detail": "why",
    }
    report["placement"]["back_offs"] = [back_off | {"output": "y"}]
    (for_cuda / "report.json").write_text(json.dumps(report))
    (group,) = exported(for_cuda, session=False).instance_group
    assert (group.kind == model_config_pb2.ModelInstanceGroup.KIND_CPU) == (reason != "island")
    with pytest.raises(graphkiln.GraphkilnError, match="cannot keep 'y' off the GPU"):
        exported(for_cuda, session=True)


def test_options_that_the_backend_overwrites_are_given_where_it_reads_them(for_cuda, gpu):
    options = {"cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}
    options |= {"gpu_mem_limit": "4096", "use_tf32": "1"}
    with_session(for_cuda, provider_options=[options, {}], enable_mem_pattern=False)
    for session in False, True:
        config = exported(for_cuda, session=session)
        (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
        assert cuda.parameters["use_tf32"] == str(int(session))
    assert {name: each.string_value for name, each in config.parameters.items()} == {
        "cudnn_conv_algo_search": "1",
        "arena_extend_strategy": "1",
        "gpu_mem_limit": "4096",
        "enable_mem_pattern": "0",
    }


def test_unsigned_weights_become_a_need_for_vnni(bundle):
    with_session(bundle, config={"session.x64quantprecision": "1"})
    assert "have VNNI" in triton.export(bundle, bundle.parent, "m", session=True).notes[0]


def test_a_session_with_a_memory_budget_is_refused(tmp_path):
    text = "g (float[2,4] x) => (float[2,4] y) { a = Tanh(x)  y = Add(a, x) }"
    bundle = compiled(tmp_path, text, memory_budget=2**20)
    with pytest.raises(graphkiln.GraphkilnError, match="memory budget would not hold"):
        exported(bundle, session=True)
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize("session", [False, True])
def test_an_export_says_if_its_answers_were_not_checked(for_cuda, session):
    notes = triton.export(for_cuda, for_cuda.parent, "m", session=session).notes
    assert any("could not be checked" in note for note in notes) == session


def test_a_session_that_is_too_new_for_triton_says_what_to_do(for_cuda):
    notes = triton.export(for_cuda, for_cuda.parent, "m", session=True).notes
    assert any("compile with its version of ONNX Runtime" in note for note in notes)


def test_a_native_session_runs_on_the_oldest_onnx_runtime(tmp_path):
    text = "g (float[n,64] x) => (float[n,64] y) { p = MatMul(x, w) y = Tanh(p) }"
    python, bundle = oldest_python(), compiled(tmp_path, text, {"w": normal(64, 64)}, native=True)
    made = triton.export(bundle, tmp_path, "m", session=True)
    assert made.notes[0].endswith("1.24 or later")
    (library,) = config_of(made.folder).model_operations.op_library_filename
    script = """import sys, numpy, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
options.register_custom_ops_library(sys.argv[2])
session = ort.InferenceSession(sys.argv[1], options)
print(session.run(None, {"x": numpy.ones((1, 64), "f")})[0].tolist())"""
    y = subprocess.check_output([python, "-c", script, made.folder / "model.onnx", library])
    (expected,) = run(tmp_path / "m.onnx", {"x": np.ones((1, 64), "f")})
    np.testing.assert_allclose(json.loads(y), expected, atol=1e-5)


def test_axes_that_share_a_name_share_no_buffer(tmp_path):
    """ONNX Runtime expands these operators, and names the axes inside them after the inputs'."""
    text = """g (float[n,4] x, float[n,4] z) => (float[?,4] y) {
        a = MeanVarianceNormalization<axes=[1]>(x) b = Mish(z) c = Mish(x)
        y = Concat<axis=0>(a, b, c) }"""
    bundle = compiled(tmp_path, text)
    feeds = [{"x": normal(x, 4), "z": normal(z, 4)} for x, z in ((2, 5), (5, 2))]
    with pytest.raises(Exception, match="re-use buffer"):
        run(bundle / "model.onnx", feeds[0])
    ours = graphkiln.load_session(bundle)
    for session in False, True:
        theirs = loaded(triton.export(bundle, tmp_path, "m", session=session).folder)
        for feed in feeds:
            np.testing.assert_allclose(theirs.run(None, feed), ours.run(None, feed), atol=1e-5)


def test_outputs_that_the_backend_refuses_are_cut_from_the_graph(tmp_path):
    text = """g (float[n,4] x, int64[k] sizes) => (float[n,4] y, seq(float[?,4]) parts,
            float[] rankless, float[0,4] empty) {
        y = Relu(x) parts = SplitToSequence(x) rankless = Reshape(x, sizes)
        empty = Slice(x, zero, zero) }"""
    feed = {"x": normal(2, 4), "sizes": np.array([8])}
    bundle = compiled(tmp_path, text, {"zero": np.array([0])}, samples=[feed])
    for session in False, True:
        made = triton.export(bundle, tmp_path, "m", session=session)
        np.testing.assert_array_equal(loaded(made.folder).run(None, feed), [feed["x"].clip(0)])
        left_out = [note.split("'")[1] for note in made.notes if note.endswith("left out")]
        assert left_out == ["parts", "rankless", "empty"]


@pytest.mark.parametrize(
    ("interface", "body", "reason"),
    [
        ("(float[] x) => (float[] y)", "Relu(x)", "'x', which has no known rank; give it a shape"),
        ("(seq(float[2]) x) => (int64 y)", "SequenceLength(x)", "'x', which is no tensor"),
        ("(float[2] x) => (seq(float[1]) y)", "SplitToSequence(x)", "'y', which is no tensor"),
    ],
)
def test_what_triton_cannot_serve_is_refused_and_nothing_written(tmp_path, interface, body, reason):
    bundle = compiled(tmp_path, f"g {interface} {{ y = {body} }}", verify=False)
    with pytest.raises(graphkiln.GraphkilnError, match=reason):
        exported(bundle, session=False)
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize("graph", ["model.onnx", "session/model.onnx"])
def test_a_graph_that_does_not_give_the_answers_is_refused(bundle, graph):
    write(bundle / graph, "g (float[n,4] x) => (float[n,4] y) { y = Abs(x) }")
    with pytest.raises(graphkiln.GraphkilnError, match="goes wrong with Triton's settings"):
        exported(bundle, session=graph != "model.onnx")


def test_two_quantisations_in_a_row_keep_their_values(tmp_path):
    text = """g (float[n,4] x) => (float[n,4] y) {
        a = QuantizeLinear(x, coarse, zero) b = DequantizeLinear(a, coarse, zero)
        c = QuantizeLinear(b, fine, zero) y = DequantizeLinear(c, fine, zero) }"""
    weights = {"coarse": np.float32(0.5), "fine": np.float32(0.03), "zero": np.uint8(128)}
    version = triton.export(compiled(tmp_path, text, weights), tmp_path, "m", session=False).folder
    feed = {"x": normal(8, 4)}
    np.testing.assert_array_equal(loaded(version).run(None, feed), run(tmp_path / "m.onnx", feed))
