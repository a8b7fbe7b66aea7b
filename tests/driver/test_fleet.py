"""Bundles for several kinds of CPU: `cpu:generic` and `cpu:avx2`."""

import json
import shutil
import subprocess
import sys

import onnx
import pytest

import graphkiln
from graphkiln.backend.native import toolchain
from graphkiln.runtime import host
from graphkiln.runtime.check import check
from graphkiln.runtime.manifest import Manifest
from graphkiln.runtime.session import choose
from graphkiln.targets import cpu
from graphkiln.tools.exports import triton
from graphkiln_cli.terminal import summary_rows
from tests.backend.native.libraries import graph
from tests.conformance.judge import assert_same_values
from tests.graphs import normal, run
from tests.needs import program

pytestmark = pytest.mark.filterwarnings("error::graphkiln.HostMismatchWarning")

LAYERS = graph(
    "float[n,64] x",
    "a = MatMul(x, w) b = Tanh(a) c = MatMul(b, v) y = Sin(c)",
    w=normal(64, 64) / 8,
    v=normal(64, 64, seed=1) / 8,
)
FEED = {"x": normal(7, 64)}
CONV = graph("float[1,16,4,4] x", "y = Conv(x, w)", w=normal(16, 16, 1, 1))
IMAGE = {"x": normal(1, 16, 4, 4)}
ELF_MACHINES = {"avx2": 62, "avx512": 62, "neon": 183}

on_x86 = pytest.mark.skipif(host.host_isa() not in ("avx2", "avx512"), reason="it takes AVX2")


def pretend_cpu(monkeypatch, isa):
    for module in ("runtime.host", "targets.cpu", "driver.fleet"):
        monkeypatch.setattr(f"graphkiln.{module}.host_isa", lambda: isa)


def compiled(folder, model, target, **options):
    onnx.save(model, folder / "m.onnx")
    report = graphkiln.compile(
        folder / "m.onnx", folder / "out", target=target, measure=False, **options
    )
    return folder / "out", report


def verdicts(report):
    return {each.isa: each.verdict for each in report.native.libraries}


@pytest.fixture(scope="module")
def generic(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("generic"), LAYERS, "cpu:generic", segments=2)


def test_each_instruction_set_has_its_libraries_over_the_same_graphs(generic):
    bundle, report = generic
    entries = Manifest.read(bundle).faster
    assert [each.fingerprint.isa for each in entries] == report.cpus
    assert (report.cpus[0], set(report.cpus)) == (host.host_isa(), ELF_MACHINES.keys())
    graphs = {tuple(spec.model for spec in each.all_specs) for each in entries}
    assert [len(each) for each in graphs] == [3]
    libraries = {path: each.fingerprint.isa for each in entries for path in each.libraries}
    assert len(libraries) == sum(len(each.libraries) for each in entries)
    assert {bundle / path for path in libraries} == set(bundle.rglob("*.so"))
    for path, isa in libraries.items():
        assert (bundle / path).read_bytes()[18] == ELF_MACHINES[isa]
    for mode in ("whole", "segments", "operators"):
        choice = choose(bundle, fallback=False, mode=mode)
        assert (choice.entry, choice.passed_over) == (entries[0], [])
        assert_same_values(run(LAYERS, FEED), choice.session.run(None, FEED))


def test_only_a_library_that_ran_is_called_verified(generic):
    _, report = generic
    ran = {host.host_isa(), *["avx2"] * (host.host_isa() == "avx512")}
    assert verdicts(report) == {i: "verified" if i in ran else "unverified" for i in ELF_MACHINES}
    other = report.native.libraries[-1].isa
    assert "unverified: it was not run on the compiling host" in dict(summary_rows(report))[other]


def test_a_worker_fetches_only_its_own_library(generic):
    manifest = Manifest.read(generic[0])
    needed = manifest.files_for([vars(manifest.fingerprint)])
    assert [path for path in needed if path.endswith(".so")] == [manifest.faster[0].session.library]


@pytest.mark.parametrize("system", ["old", "musl"])
def test_a_host_that_no_library_is_for_gets_the_portable_graph(generic, monkeypatch, system):
    if system == "old":
        pretend_cpu(monkeypatch, "sse2")
    else:
        monkeypatch.setattr("onnxruntime.SessionOptions.register_custom_ops_library", None)
        with pytest.warns(graphkiln.HostMismatchWarning, match="does not load"):
            graphkiln.load_session(generic[0])
        monkeypatch.setattr(host, "loads_libraries", lambda: False)
    choice = choose(generic[0], fallback=False)
    assert (choice.entry, choice.doubt) == (None, None)
    assert_same_values(run(LAYERS, FEED), choice.session.run(None, FEED))


def test_losing_a_budget_there_is_a_mismatch(tmp_path, monkeypatch):
    bundle, report = compiled(tmp_path, LAYERS, "cpu:generic", memory_budget=2**30, samples=[FEED])
    pretend_cpu(monkeypatch, "sse2")
    with pytest.raises(graphkiln.GraphkilnError, match=f"{' or '.join(report.cpus)} and this CPU"):
        graphkiln.load_session(bundle, fallback=False)


def test_another_onnx_runtime_is_the_only_difference_that_is_named(generic, monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "1.23.9")
    with pytest.warns(graphkiln.HostMismatchWarning, match="host: it needs ONNX Runtime 1.24"):
        graphkiln.load_session(generic[0])


@on_x86
def test_triton_gets_the_library_for_any_x86_and_the_others_beside_it(generic, tmp_path):
    exported = triton.export(generic[0], tmp_path, "m", session=True)
    entries = Manifest.read(generic[0]).faster
    names = {each.fingerprint.isa: each.session.library.split("/")[1] for each in entries}
    assert {path.name for path in exported.folder.glob("*.so")} == set(names.values())
    assert names["avx2"] in (tmp_path / "m" / triton.CONFIG).read_text()
    assert "must be cpu:avx2 or cpu:avx512" in exported.notes[0]
    assert f"for cpu:neon, name {names['neon']} in config.pbtxt instead" in exported.notes


@on_x86
@pytest.mark.slow
def test_haswell_runs_the_native_session(generic):
    command = [program("qemu-x86_64-static"), "-cpu", "Haswell", sys.executable]
    printed = subprocess.check_output(
        [*command, "-m", "graphkiln_cli", "check", generic[0], "--json"], stderr=subprocess.DEVNULL
    )
    result = json.loads(printed)
    assert (result["isa"], result["is_native"], result["verdict"]) == ("avx2", True, "verified")


@on_x86
def test_a_library_that_is_wrong_or_does_not_compile_is_left_out(tmp_path, monkeypatch):
    real, sets = toolchain.build_library, dict(toolchain.INSTRUCTION_SETS)
    wide = toolchain.InstructionSet("avx512", "x86_64", ())

    def build_library(code, isa, folder):
        if isa.name == "neon":
            raise toolchain.ToolchainError("no luck")
        return real(code if isa is wide else code.replace("_sin(", "_cos("), sets["avx2"], folder)

    pretend_cpu(monkeypatch, "avx512")
    monkeypatch.setitem(toolchain.INSTRUCTION_SETS, "avx512", wide)
    monkeypatch.setattr(toolchain, "build_library", build_library)
    bundle, report = compiled(tmp_path, LAYERS, "cpu:generic")
    assert (verdicts(report), report.cpus) == ({"avx512": "verified"}, ["avx512"])
    assert len(list(bundle.rglob("*.so"))) == 1
    wrong, failed = report.warnings
    assert wrong.startswith("avx2 CPUs get the portable graph, not the session: their library is")
    assert failed == "neon CPUs get the portable graph, not the session: no luck"


@on_x86
@pytest.mark.parametrize("builder", ["avx2", "avx512"])
def test_an_avx2_bundle_runs_natively_on_any_x86_server(tmp_path, monkeypatch, builder):
    pretend_cpu(monkeypatch, builder)
    bundle, report = compiled(tmp_path, LAYERS, "cpu:avx2")
    assert (report.summary.target, verdicts(report)) == ("cpu:avx2", {"avx2": "verified"})
    for isa in ("avx2", "avx512"):
        pretend_cpu(monkeypatch, isa)
        result = check(bundle, threads=1, fallback=False, native=True)
        assert (result.is_native, result.verdict) == (True, "verified")
    pretend_cpu(monkeypatch, "neon")
    with pytest.warns(graphkiln.HostMismatchWarning, match="avx2 or avx512 and this CPU is neon"):
        graphkiln.load_session(bundle)


@on_x86
def test_a_wider_host_leaves_its_layout_out_of_an_avx2_bundle(tmp_path, monkeypatch):
    pretend_cpu(monkeypatch, "avx512")
    bundle, report = compiled(tmp_path, CONV, "cpu:avx2", native=False)
    assert {node.domain for node in onnx.load(bundle / "session/model.onnx").graph.node} == {""}
    assert report.cpus == ["avx2", "avx512"]
    assert_same_values(run(CONV, IMAGE), graphkiln.load_session(bundle).run(None, IMAGE))


@on_x86
def test_a_graph_that_is_laid_out_for_avx2_is_kept_from_wider_cpus(tmp_path, monkeypatch):
    pretend_cpu(monkeypatch, "avx2")
    bundle, report = compiled(tmp_path, CONV, "cpu:avx2", native=False)
    assert dict(summary_rows(report))["suits"].startswith("CPUs with AVX2 alone")
    pretend_cpu(monkeypatch, "avx512")
    # A worker there offers `cpu:avx2` too, and yet must fetch the portable graph.
    manifest = Manifest.read(bundle)
    assert manifest.files_for([vars(manifest.fingerprint)]) == ["model.onnx"]
    shutil.rmtree(bundle / "session")
    with pytest.warns(graphkiln.HostMismatchWarning, match="for avx2 and this CPU is avx512"):
        graphkiln.load_session(bundle)


def test_a_host_that_cannot_run_avx2_does_not_offer_it(monkeypatch):
    pretend_cpu(monkeypatch, "neon")
    assert [each.name for each in cpu.variants()] == ["cpu:neon", "cpu:generic"]
