"""An export keeps what its bundle was verified with."""

import json

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import graphkiln
from graphkiln.runtime.providers import CPU_PROVIDER, CUDA_PROVIDER
from graphkiln.tools.exports import triton
from tests.graphs import write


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


def exported(bundle, *, session):
    folder = triton.export(bundle, bundle.parent, "m", session=session).folder
    text = (folder.parent / triton.CONFIG).read_text()
    return text_format.Parse(text, model_config_pb2.ModelConfig())


@pytest.mark.parametrize("session", [False, True])
def test_triton_runs_no_optimiser(bundle, session):
    assert exported(bundle, session=session).optimization.graph.level == 2


@pytest.mark.parametrize("session", [False, True])
def test_a_gpu_keeps_its_options(for_cuda, session):
    config = exported(for_cuda, session=session)
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": "0"})
    assert config.instance_group[0].kind == model_config_pb2.ModelInstanceGroup.KIND_GPU


@pytest.mark.parametrize("reason", ["pinned", "wrong_result"])
def test_a_node_that_must_stay_off_the_gpu_does(for_cuda, reason):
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
    assert group.kind == model_config_pb2.ModelInstanceGroup.KIND_CPU
    with pytest.raises(graphkiln.GraphkilnError, match="cannot keep 'y' off the GPU"):
        exported(for_cuda, session=True)
