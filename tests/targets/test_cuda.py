"""The `cuda` target over a mock of NVIDIA's driver. `test_gpu.py` has what needs a real one."""

import json
import runpy
import sys
from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest

import graphkiln
from graphkiln import targets
from graphkiln.runtime import providers
from graphkiln.runtime.host import Fingerprint
from graphkiln.runtime.manifest import Manifest, SessionSpec
from graphkiln.runtime.providers import CPU_PROVIDER, CUDA_PROVIDER
from graphkiln.targets import cuda
from graphkiln.targets.target import InexactOption, UnavailableError
from tests.devices import need_webgpu
from tests.graphs import write
from tests.search.precision.rigging import feed_forward, lowered

SIGNATURE = (
    "/onnxruntime_src/onnxruntime/core/providers/cuda/cuda_call.cc:129 std::conditional_t<THRW, "
    "void, onnxruntime::common::Status> onnxruntime::CudaCall(ERRTYPE, const char*, const char*, "
    "SUCCTYPE, const char*, const char*, int) [with ERRTYPE = cudaError; bool THRW = true] "
) * 2


class Host:
    """It has onnxruntime-gpu, whose sessions compute on the CPU, and it stands in for libcuda."""

    def __init__(self):
        self.gpus, self.driver, self.events, self.failures = [(9, 0)], 13000, [], {}

    def cuInit(self, _):
        return 0

    def cuDeviceGetCount(self, count):
        count._obj.value = len(self.gpus)

    def cuDeviceGetAttribute(self, number, name, device):
        number._obj.value = self.gpus[device][name - 75]

    def cuDriverGetVersion(self, number):
        number._obj.value = self.driver

    def preload_dlls(self):
        print("Failed to load libcublas.so.13")
        self.events.append("preload")


@pytest.fixture
def host(monkeypatch):
    made = Host()

    class Session(ort.InferenceSession):
        def __init__(self, graph, options, providers, **_):
            made.events.append(providers[0])
            self.failure = next((v for k, v in made.failures.items() if k in graph), None)
            super().__init__(graph, options, [CPU_PROVIDER])

        def get_providers(self):
            return [CUDA_PROVIDER, CPU_PROVIDER]

        def get_provider_graph_assignment_info(self):
            return []

        def run(self, *arguments):
            if self.failure:
                raise RuntimeError(self.failure)
            return super().run(*arguments)

    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA_PROVIDER, CPU_PROVIDER])
    monkeypatch.setattr(ort, "cuda_version", "13.0", raising=False)
    monkeypatch.setattr(ort, "preload_dlls", made.preload_dlls)
    monkeypatch.setattr(providers, "_cuda_driver", lambda: made)
    monkeypatch.setattr(providers, "_start", providers._start.__wrapped__)
    return made


def started():
    (target,) = cuda.variants.__wrapped__()
    return target


def test_loading_the_libraries_leaves_standard_output_alone(host, capsys):
    assert started().name == "cuda:sm_90"
    printed = capsys.readouterr()
    assert (printed.out, "libcublas" in printed.err) == ("", True)


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"gpus": []}, "driver is missing or shows no GPU"),
        ({"gpus": [(7, 0), (9, 0)]}, "CUDA 13, which needs sm_75 or later, .* is sm_70"),
        ({"driver": 12080}, "CUDA 13, which needs driver 580 or later, .* for CUDA 12"),
        (
            {
                "failures": {
                    b"MatMul": f"{SIGNATURE}CUDA failure 35: driver is insufficient ; GPU=0"
                }
            },
            "^CUDA failure 35: driver is insufficient$",
        ),
        (
            {"failures": {b"Conv": f"{SIGNATURE}cannot load libcudnn.so.9"}},
            "convolutions fail: .*libcudnn.so.9; they need cuDNN",
        ),
    ],
)
def test_a_host_is_told_what_it_lacks(host, state, reason):
    vars(host).update(state)
    with pytest.raises(UnavailableError, match=reason):
        started()


def test_an_older_build_takes_an_older_host(host, monkeypatch):
    monkeypatch.setattr(ort, "cuda_version", "12.8")
    host.gpus, host.driver = [(7, 0)], 12020
    assert started().name == "cuda:sm_70"


def test_only_the_first_gpu_can_match_a_fingerprint(host):
    built = Fingerprint(CUDA_PROVIDER, "sm_90", ort.__version__)
    host.gpus = [(9, 0), (8, 6)]
    assert built.differences() == []
    host.gpus.reverse()
    assert built.differences() == ["it was built for sm_90 and this host has sm_86"]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_child_that_lists_optimisers_loads_the_libraries_first(host, monkeypatch, tmp_path):
    write(tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { y = Relu(x) }")
    spec = SessionSpec("m.onnx", providers=[CUDA_PROVIDER], provider_options=[{}])
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), json.dumps(vars(spec))])
    monkeypatch.setattr(ort, "set_default_logger_severity", lambda _: None)
    runpy.run_module("graphkiln.ort.optimisers", run_name="__main__")
    assert host.events == ["preload", CUDA_PROVIDER]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "so it needs max_error"),
        ({"max_error": 0.1, "precision": "fp16"}, "leave out precision"),
    ],
)
def test_tf32_takes_a_budget_of_its_own(host, monkeypatch, tmp_path, options, reason):
    target, model = started(), feed_forward(tmp_path / "m.onnx")
    monkeypatch.setattr(targets, "resolve", lambda _: target)
    with pytest.raises(graphkiln.GraphkilnError, match=reason):
        graphkiln.compile(model, tmp_path / "out", provider_options={"use_tf32": "1"}, **options)


@pytest.fixture
def _rounding_device(monkeypatch):
    """WebGPU, with an option that keeps ten bits of each input."""
    need_webgpu()
    target = replace(
        targets.resolve("webgpu"),
        precisions=(),
        provider_options=cuda.EXACT,
        settable={"use_tf32": "0|1"},
        inexact_option=InexactOption("use_tf32", "1", "tf32"),
    )

    class Session(ort.InferenceSession):
        def __init__(self, *arguments, **keywords):
            self.rounds = keywords.get("provider_options", [{}])[0].get("use_tf32") == "1"
            super().__init__(*arguments, **keywords)

        def run(self, names, feed, *rest):
            if self.rounds:
                feed = {k: v.astype(np.float16).astype(v.dtype) for k, v in feed.items()}
            return super().run(names, feed, *rest)

    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(targets, "resolve", lambda _: target)


@pytest.mark.usefixtures("_rounding_device")
@pytest.mark.parametrize(
    ("given", "budget", "is_used"),
    [({}, 0.01, True), ({"use_tf32": "1"}, 1e-5, False), ({"use_tf32": "0"}, 0.01, False)],
)
def test_tf32_is_used_within_the_budget_unless_it_is_off(tmp_path, given, budget, is_used):
    report, errors = lowered(feed_forward(tmp_path / "m.onnx"), budget, provider_options=given)
    (options, _) = Manifest.read(tmp_path / "out").session.provider_options
    assert options == {"use_tf32": str(int(is_used))}
    assert report.summary.verdict == ("approximate" if is_used else "verified")
    assert set(report.precision.layers.values()) == ({"tf32"} if is_used else set())
    assert (max(errors) > 1e-5, max(errors) <= budget) == (is_used, True)


@pytest.mark.usefixtures("_rounding_device")
def test_tf32_and_float16_are_both_tried_and_one_is_kept(tmp_path, monkeypatch):
    target = replace(targets.resolve("webgpu"), precisions=("fp16",))
    monkeypatch.setattr(targets, "resolve", lambda _: target)
    report, errors = lowered(feed_forward(tmp_path / "m.onnx"), 0.01)
    mixes = report.precision.mixes
    assert {scheme for mix in mixes for scheme in mix.layers} == {"fp16", "tf32"}
    (chosen,) = (mix for mix in mixes if mix.is_chosen)
    assert (set(chosen.layers), max(errors) <= 0.01) == ({*report.precision.layers.values()}, True)


@pytest.mark.usefixtures("_rounding_device")
def test_stages_have_tf32_too(tmp_path):
    lowered(feed_forward(tmp_path / "m.onnx"), 0.01, segments=2)
    segments = Manifest.read(tmp_path / "out").segments
    assert [each.session.provider_options[0] for each in segments] == [{"use_tf32": "1"}] * 2
