"""The C compiler and its cache, and the library's contract with ONNX Runtime and the CPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import graphkiln
from graphkiln.backend.native import toolchain
from tests.backend.native.libraries import Batch, graph, host_isa
from tests.conformance.judge import assert_same_values
from tests.graphs import normal, run
from tests.needs import TOOLS, missing, program

MODEL = graph("float[n,4] x", "t = MatMul(x, w) y = Tanh(t)", w=normal(4, 4))
FEED = {"x": normal(3, 4)}
HEADER = TOOLS.parents[1] / "onnxruntime/include/onnxruntime/core/session/onnxruntime_c_api.h"
MEMBERS = {
    "version": "version",
    "get_name": "GetName",
    "get_provider": "GetExecutionProviderType",
    "get_input_type": "GetInputType",
    "get_input_count": "GetInputTypeCount",
    "get_output_type": "GetOutputType",
    "get_output_count": "GetOutputTypeCount",
    "destroy_kernel": "KernelDestroy",
    "get_input_characteristic": "GetInputCharacteristic",
    "get_output_characteristic": "GetOutputCharacteristic",
    "get_input_memory_type": "GetInputMemoryType",
    "get_least_inputs": "GetVariadicInputMinArity",
    "are_inputs_alike": "GetVariadicInputHomogeneity",
    "get_least_outputs": "GetVariadicOutputMinArity",
    "are_outputs_alike": "GetVariadicOutputHomogeneity",
    "create_kernel_v2": "CreateKernelV2",
    "compute_v2": "KernelComputeV2",
    "infer_output_shape": "InferOutputShapeFn",
    "get_start_version": "GetStartVersion",
    "get_end_version": "GetEndVersion",
}


@pytest.fixture
def model(tmp_path):
    (tmp_path / "m.onnx").write_bytes(MODEL.SerializeToString())
    return tmp_path / "m.onnx"


def test_our_declarations_agree_with_the_real_header(tmp_path):
    if not HEADER.exists():
        missing("ONNX Runtime's C header is not installed; `make tools` does that")
    claims = [
        *(f"offsetof(CustomOp, {a}) == offsetof(OrtCustomOp, {b})" for a, b in MEMBERS.items()),
        "sizeof(CustomOp) == sizeof(OrtCustomOp)",
        "offsetof(ApiBase, get_api) == offsetof(OrtApiBase, GetApi)",
        "API_VERSION <= ORT_API_VERSION",
        "INVALID_ARGUMENT == ORT_INVALID_ARGUMENT && EP_FAIL == ORT_EP_FAIL",
        "CPU_MEMORY == OrtMemTypeDefault && REQUIRED == INPUT_OUTPUT_REQUIRED",
        "VARIADIC == INPUT_OUTPUT_VARIADIC",
    ]
    lines = [
        f'#include "{HEADER}"\n#include "{toolchain.SOURCES}/ort_api.h"',
        "#define SLOT(name, n, ...) static_assert(offsetof(OrtApi, name) == n * sizeof(Slot));",
        "FOR_EACH_FUNCTION(SLOT)",
        *(f"static_assert({claim});" for claim in claims),
    ]
    (tmp_path / "check.c").write_text("\n".join(lines))
    toolchain.compile_c([*host_isa().flags(), "-std=gnu23", "-c", "check.c"], tmp_path, tmp_path)


@pytest.mark.exhaustive
def test_racing_damaged_and_unusable_caches_give_the_same_library(tmp_path, monkeypatch):
    def library(name):
        (tmp_path / name).mkdir()
        (batch := Batch(tmp_path / name)).add(MODEL)
        return toolchain.build_library(batch.code(), host_isa(), batch.folder).read_bytes()

    usual = library("usual")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(library, ["one", "other"])) == {usual}

    entries = {path: path.read_bytes() for path in toolchain.cache_folder().glob("*.o")}
    cut, changed, *_ = sorted(entries, key=lambda path: len(entries[path]))
    cut.write_bytes(entries[cut][:100])
    changed.write_bytes(entries[changed][:200] + b"damage" + entries[changed][206:])
    assert library("healed") == usual
    assert {path: path.read_bytes() for path in entries} == entries

    # Permissions do not stop root, but no one can make a folder in a file.
    monkeypatch.setenv("XDG_CACHE_HOME", str(cut))
    assert library("uncached") == usual


def test_only_what_a_model_reaches_is_compiled_and_linked(tmp_path):
    (batch := Batch(tmp_path)).add(graph("float[n,4] x", "y = Softmax(x)"))
    library = toolchain.build_library(batch.code(), host_isa(), tmp_path)
    names = {path.stem for path in tmp_path.glob("*.o")}
    assert "rows" in names
    assert not names & {"attention", "recurrent", "tile"}
    # `rows.o` has the norms too.
    assert b"run_norm" in (tmp_path / "rows.o").read_bytes()
    size = library.stat().st_size
    used = batch.code() + '__attribute__((visibility("default"))) void *norm = run_norm;'
    assert toolchain.build_library(used, host_isa(), tmp_path).stat().st_size > size + 500


def test_a_definition_that_is_not_seen_is_linked_and_a_missing_one_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "_defined_in", lambda _: [])
    native = (batch := Batch(tmp_path)).add(MODEL)
    assert_same_values(run(MODEL, FEED), native.session().run(None, FEED))
    # The last attempt, with an empty cache, would take many seconds.
    real, cache = toolchain.compile_c, toolchain.cache_folder()
    monkeypatch.setattr(toolchain, "compile_c", lambda line, folder, _: real(line, folder, cache))
    code = batch.code() + "void lost(void); __attribute__((used, retain)) void *found = lost;"
    with pytest.raises(toolchain.ToolchainError, match="undefined symbol: lost"):
        toolchain.build_library(code, host_isa(), tmp_path)


@pytest.mark.parametrize(
    ("script", "cause"),
    [(None, "does not start"), ("echo 'error: no luck' >&2; exit 1", "no luck")],
)
def test_without_a_compiler_the_compile_succeeds_and_says_so(model, monkeypatch, script, cause):
    host_isa()
    compiler = model.with_name("zig")
    if script:
        compiler.write_text(f"#!/bin/sh\n{script}\n")
        compiler.chmod(0o755)
    monkeypatch.setattr(toolchain, "_zig", lambda: compiler)
    report = graphkiln.compile(model, out := model.with_name("out"))
    assert report.summary.verdict == "verified"
    assert not report.native.kernels
    assert cause in report.model_dump_json()
    assert_same_values(run(MODEL, FEED), graphkiln.load_session(out).run(None, FEED))


@pytest.mark.slow
def test_a_cpu_without_avx512_refuses_its_library_and_falls_back(model):
    if host_isa().name != "avx512":
        pytest.skip("this CPU lacks AVX-512, and so does QEMU")
    out = model.with_name("out")
    assert graphkiln.compile(model, out).native.kernels
    # QEMU shows the host's /proc/cpuinfo, so only the library can tell.
    script = f"""
import numpy as np, onnxruntime, graphkiln
try:
    onnxruntime.SessionOptions().register_custom_ops_library("{next(out.rglob("*.so"))}")
except Exception as error:
    print(error)
y = graphkiln.load_session("{out}", threads=1).run(None, {{"x": np.float32({FEED["x"].tolist()})}})
np.testing.assert_allclose(y[0], {run(MODEL, FEED)[0].tolist()}, 1e-5)
"""
    command = [program("qemu-x86_64-static"), "-cpu", "Haswell", sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "need AVX-512, which this CPU lacks" in done.stdout
