"""What only a real NVIDIA GPU can show. `make test-gpu` runs these."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime as ort
import pytest

import graphkiln
from graphkiln import targets
from graphkiln.runtime.manifest import Manifest
from graphkiln.runtime.providers import CUDA_PROVIDER
from graphkiln.tools.exports import triton
from graphkiln_workers.hosting.model import Model
from graphkiln_workers.hosting.tensors import Tensor
from tests.bundles import bundled
from tests.devices import assert_placed_as_reported
from tests.graphs import normal, run, write
from tests.search.precision.rigging import feed_forward, feeds, lowered, residual
from tests.targets.test_devices import FEEDS, MODEL
from tests.tools.test_triton import config_of

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True, scope="module")
def _gpu():
    try:
        targets.resolve("cuda")
    except graphkiln.GraphkilnError as error:
        pytest.skip(error.message)


@pytest.mark.parametrize("options", [{}, {"place": {"middle": "cpu"}}, {"segments": 3}])
def test_nodes_run_where_the_report_says(tmp_path, options):
    report = bundled(tmp_path, MODEL, FEEDS, target="cuda", **options)
    assert report.summary.target.startswith("cuda:sm_")
    assert [each.node for each in report.placement.back_offs] == list(options.get("place", ()))
    assert_placed_as_reported(tmp_path / "out", report)


def test_convolutions_stay_on_the_gpu_and_the_report_is_all_that_is_printed(tmp_path):
    line = [sys.executable, "-m", "graphkiln_cli", "compile", residual(tmp_path / "m.onnx")]
    flags = ["-o", tmp_path / "out", "--target", "cuda", "--json"]
    report = json.loads(subprocess.check_output([*line, *flags]))
    assert (report["summary"]["verdict"], report["placement"]["back_offs"]) == ("verified", [])


@pytest.mark.parametrize("asked", [{"precision": "fp16"}, {"provider_options": {"use_tf32": "1"}}])
def test_lower_precision_keeps_to_its_budget(tmp_path, asked):
    samples = feeds((8, 64, 64), (4, 128, 64))
    report, errors = lowered(
        feed_forward(tmp_path / "m.onnx"), 0.01, samples, target="cuda", **asked
    )
    assert set(report.precision.layers.values()) == {asked.get("precision", "tf32")}
    assert max(errors) <= 0.01


@pytest.mark.parametrize("session", [False, True])
def test_an_export_runs_with_the_options_of_its_configuration(tmp_path, session):
    bundled(tmp_path, MODEL, FEEDS, target="cuda")
    folder = triton.export(tmp_path / "out", tmp_path, "m", session=session).folder
    (cuda,) = config_of(folder).optimization.execution_accelerators.gpu_execution_accelerator
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    providers = [(CUDA_PROVIDER, dict(cuda.parameters))]
    opened = ort.InferenceSession(folder / "model.onnx", options, providers)
    assert opened.get_providers()[0] == CUDA_PROVIDER
    np.testing.assert_allclose(opened.run(None, FEEDS[0]), run(MODEL, FEEDS[0]), atol=1e-5)


def test_a_gpu_that_is_out_of_memory_is_known_for_that(tmp_path):
    text = "g (float[n,1] x) => (float[n,n] y) { t = Transpose(x) y = MatMul(x, t) }"
    limit = {"gpu_mem_limit": str(64 << 20)}
    model = write(tmp_path / "m.onnx", text)
    graphkiln.compile(model, tmp_path / "out", target="cuda", provider_options=limit, measure=False)
    assert limit.items() <= Manifest.read(tmp_path / "out").session.provider_options[0].items()
    x = normal(1 << 14, 1)
    with pytest.raises(graphkiln.GraphkilnError) as raised:
        Model(tmp_path / "out").run(
            [Tensor("x", "FP32", [*x.shape], x.tobytes())], [], ort.RunOptions()
        )
    assert raised.value.code == "memory_limit"
