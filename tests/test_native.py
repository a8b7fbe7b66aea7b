"""Native sessions as a user meets them. `tests/backend/native/` has the kernels one by one."""

import json
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphkiln
from graphkiln.backend.native import elementwise, toolchain
from graphkiln.backend.native.regions import operations
from graphkiln.ir import protos, regions
from graphkiln.ir.native import DOMAIN
from graphkiln.runtime import host
from tests import decoder
from tests.bundles import assert_runs_like
from tests.cli.test_commands import graphkiln as command
from tests.cli.test_tools import rows
from tests.conformance.judge import assert_same_values
from tests.driver.test_fleet import pretend_cpu
from tests.graphs import normal, parse, run
from tests.runtime.test_session import open_plainly
from tests.transformer import LAYERS, sentences, transformer

FEED = sentences(2, 9)
EXPECTED = run(transformer(), FEED)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    onnx.save(transformer(), path := tmp_path_factory.mktemp("transformer") / "model.onnx")
    np.savez(path.with_name("sample.npz"), **FEED)
    return path


@pytest.fixture(scope="module")
def compiled(model):
    """The bundle that the command makes, its report, and what the command printed."""
    flags = "--sample", model.with_name("sample.npz"), "--dump-ir"
    shown = rows(command("compile", model, "-o", bundle := model.with_name("out"), *flags))
    report = graphkiln.Report.model_validate_json((bundle / "report.json").read_text())
    return SimpleNamespace(bundle=bundle, report=report, shown=shown)


@pytest.fixture
def bundle(compiled, tmp_path):
    """A copy, whose library no session has loaded."""
    return shutil.copytree(compiled.bundle, tmp_path / "copy")


def calls(bundle):
    """The kernel that each native node of the session calls."""
    graph = regions.read_expanded(bundle / "session/model.onnx").graph
    return [node.op_type for node in graph.node if node.domain == DOMAIN]


def has_loaded_a_library(bundle):
    return f"{bundle.resolve()}/session/kernels-" in Path("/proc/self/maps").read_text()


def assert_right_without_a_library(bundle, report):
    assert report.summary.verdict == "verified"
    assert (report.native.kernels, calls(bundle), list(bundle.rglob("*.so"))) == ([], [], [])
    assert_same_values(EXPECTED, graphkiln.load_session(bundle, fallback=False).run(None, FEED))


def test_a_transformer_is_native_and_verified_by_default(compiled, bundle):
    report, native = compiled.report, compiled.report.native
    assert (report.summary.verdict, report.blamed, report.warnings) == ("verified", [], [])
    kinds = [name.partition("_")[0] for name in calls(bundle)]
    counts = {kind: kinds.count(kind) for kind in ("Attention", "Linear", "Norm")}
    assert counts == {"Attention": LAYERS, "Linear": 6 * LAYERS, "Norm": 2 * LAYERS}
    assert {k.name: k.nodes for k in native.kernels} == {
        name: calls(bundle).count(name) for name in calls(bundle)
    }
    assert native.share + sum(each.share for each in native.others) == pytest.approx(1, abs=0.01)

    session = graphkiln.load_session(bundle, fallback=False)
    assert (type(session), has_loaded_a_library(bundle)) == (ort.InferenceSession, True)
    assert_runs_like(transformer(), bundle, [FEED, sentences(1, 1), sentences(3, 70)])


def test_a_transformer_is_one_call_and_is_reported_node_by_node(compiled):
    path, report = compiled.bundle / "session/model.onnx", compiled.report
    assert [node.op_type for node in protos.read_graph(path).graph.node] == ["Region"]
    assert report.native.regions == [len(regions.read_expanded(path).graph.node)]
    assert len(report.memory.steps) == report.native.regions[0]
    assert all(each.share is not None for each in report.native.kernels)


def test_a_wrong_region_is_blamed_and_the_kernels_stay(compiled, model, tmp_path, monkeypatch):
    def with_operands_swapped(node):
        (step := usual(node)).inputs.reverse()
        return step

    usual = operations._Node.step
    monkeypatch.setattr(
        operations._Node, "step", lambda node, *_, **__: with_operands_swapped(node)
    )
    report = graphkiln.compile(model, out := tmp_path / "out", samples=[FEED], measure=False)
    assert [(each.rule, each.owner) for each in report.blamed] == [("Region", "graphkiln")]
    assert (report.native.regions, calls(out)) == ([], calls(compiled.bundle))
    assert_runs_like(transformer(), out, [FEED])


def test_the_terminal_says_how_much_is_native(compiled):
    native = compiled.report.native
    row = "native", f"{native.share:.0%} of the time, in {len(native.kernels)} kernels"
    assert row in compiled.shown
    assert row in rows(command("inspect", compiled.bundle))


def test_the_dumps_have_each_kernel_as_loop_ir_and_as_c(compiled):
    folder, names = compiled.bundle / "ir/session", set(calls(compiled.bundle))
    loops, c = ((folder / f"kernels.{kind}").read_text() for kind in ("loops", "c"))
    assert set(re.findall(r"^kernel (\w+)", loops, re.MULTILINE)) == names
    assert set(re.findall(r"^static Error (\w+)\(Call", c, re.MULTILINE)) == names
    assert "run Attention" in loops
    assert "run_attention(" in c
    assert not re.search(r"\b(words|blocked|wq0)\b", c)


def test_no_native_leaves_every_node_to_onnx_runtime(model, tmp_path):
    flags = "--sample", model.with_name("sample.npz"), "--no-native", "--dump-ir"
    shown = dict(rows(command("compile", model, "-o", out := tmp_path / "out", *flags)))
    assert shown["native"] == "no kernels: they are switched off"
    assert not shown.keys() & {"warning", "rest"}
    report = graphkiln.Report.model_validate_json((out / "report.json").read_text())
    assert_right_without_a_library(out, report)
    assert list(out.glob("ir/session/kernels.*")) == []


def test_a_wrong_kernel_is_blamed_by_name_and_the_others_stay(
    compiled, model, tmp_path, monkeypatch
):
    gelu = elementwise.OPERATORS["Gelu"]
    wrong = gelu._replace(compute=lambda x, **given: gelu.compute(x, **given) * 1.5)
    monkeypatch.setitem(elementwise.OPERATORS, "Gelu", wrong)
    report = graphkiln.compile(model, out := tmp_path / "out", samples=[FEED])

    (blame,) = report.blamed
    assert (blame.owner, blame.tensor) == ("graphkiln", "f0b")
    assert re.fullmatch(r"Linear_[0-9a-f]+", blame.rule)
    right = {k.name for k in compiled.report.native.kernels if "Gelu" not in k.operators}
    assert set(calls(out)) == right != set(calls(compiled.bundle))
    assert any("gave wrong results" in each.reason for each in report.native.others)
    assert report.summary.verdict == "verified"
    assert_runs_like(transformer(), out, [FEED])


def without_ziglang(monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)


def on_macos(monkeypatch):
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform="darwin"))


def with_musl(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))


def on_an_old_cpu(monkeypatch):
    pretend_cpu(monkeypatch, "sse2")


@pytest.mark.parametrize(
    ("system", "cause"),
    [
        (without_ziglang, "the ziglang package, which has the C compiler, is not installed"),
        (on_macos, "Linux with glibc only"),
        (with_musl, "Linux with glibc only"),
        (on_an_old_cpu, "they need AVX2, AVX-512 or NEON"),
    ],
)
def test_a_system_that_we_cannot_build_for_goes_without(
    model, tmp_path, monkeypatch, system, cause
):
    system(monkeypatch)
    report = graphkiln.compile(model, tmp_path / "out", samples=[FEED], measure=False)
    assert cause in report.native.reason
    assert report.warnings == [f"the session has no native kernels: {report.native.reason}"]
    assert_right_without_a_library(tmp_path / "out", report)


def test_a_compiler_that_fails_costs_only_the_kernels(model, tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "SOURCES", tmp_path)
    report = graphkiln.compile(model, tmp_path / "out", samples=[FEED], measure=False)
    assert report.native.reason == "the C compiler has failed: 'library.h' file not found"
    assert_right_without_a_library(tmp_path / "out", report)


def test_a_changed_library_is_refused_before_it_is_loaded(bundle):
    (library,) = bundle.glob("session/*.so")
    library.write_bytes(library.read_bytes() + b"\0")
    with pytest.raises(graphkiln.GraphkilnError, match="is not the library") as caught:
        graphkiln.load_session(bundle)
    assert (caught.value.code, has_loaded_a_library(bundle)) == ("invalid_bundle", False)


@pytest.mark.filterwarnings("error")
def test_a_program_can_decline_native_code(bundle):
    session = graphkiln.load_session(bundle, native=False, fallback=False)
    assert_same_values(EXPECTED, session.run(None, FEED))
    assert not has_loaded_a_library(bundle)


def test_the_top_level_session_opens_in_plain_onnx_runtime(bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    with pytest.raises(Exception, match="is not a registered function/op"):
        open_plainly(bundle, manifest["faster"][0]["session"] | {"library": None})
    shutil.rmtree(bundle / "session")
    assert manifest["session"]["library"] is None
    assert_same_values(EXPECTED, open_plainly(bundle, manifest["session"]).run(None, FEED))


DEPLOYED = """
import importlib.util, json, sys
import numpy, graphkiln
assert not any(map(importlib.util.find_spec, ["ziglang", "onnx", "onnx_ir", "pydantic"]))
session = graphkiln.load_session(sys.argv[1], fallback=False)
assert "/session/kernels-" in open("/proc/self/maps").read()
print(json.dumps(session.run(None, dict(numpy.load(sys.argv[2])))[0].tolist()))
"""


def test_a_deployment_host_needs_only_numpy_and_onnx_runtime(bundle, model, tmp_path):
    (site := tmp_path / "host").mkdir()
    for package in (np, ort, graphkiln):
        folder = Path(package.__file__).parent
        for each in (folder, *folder.parent.glob(f"{folder.name}.libs")):
            (site / each.name).symlink_to(each)
    line = [sys.executable, "-S", "-E", "-c", DEPLOYED, bundle, model.with_name("sample.npz")]
    printed = subprocess.check_output(line, cwd=site, env={"ORT_DISABLE_TELEMETRY": "1"})
    assert_same_values(EXPECTED, [np.float32(json.loads(printed))])


def test_two_sizes_of_a_session_never_share_a_name(tmp_path):
    """ONNX Runtime gives a tensor the buffer of another whose declared shape is the same."""
    text = """<ir_version: 10, opset_import: ["" : 18]>
        g (float[n,8] x) => (float[a,8] y, float[b,8] z) {
        twice = Concat<axis=0>(x, x) y = CumSum(twice, axis)
        minus = Neg(x) thrice = Concat<axis=0>(x, minus, x) z = CumSum(thrice, axis) }"""
    onnx.save(parse(text, axis=np.array(0)), tmp_path / "m.onnx")
    report = graphkiln.compile(tmp_path / "m.onnx", tmp_path / "out", verify=False)
    assert [each.operators for each in report.native.kernels] == [["Neg", "Concat"]]
    declared = regions.read_expanded(tmp_path / "out/session/model.onnx").graph.value_info
    rows = {
        each.name: each.type.tensor_type.shape.dim[0].dim_param
        for each in declared
        if each.name != "axis"
    }
    assert "" != rows["twice"] != rows["thrice"] != ""


def test_a_node_that_no_kernel_takes_does_not_cost_its_neighbours_theirs(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 18]> g (float[n,8] x) => (float[n,8] y) {
        wide = Pad<mode="reflect">(x, pads) bent = Tanh(wide) y = MatMul(bent, w) }"""
    onnx.save(parse(text, pads=np.array([0, 1, 0, 1]), w=normal(10, 8)), tmp_path / "m.onnx")
    native = graphkiln.compile(tmp_path / "m.onnx", tmp_path / "out", measure=False).native
    assert [each.operators for each in native.kernels] == [["Tanh", "MatMul"]]
    assert [(each.operator, each.reason) for each in native.others] == [
        ("Pad", "it is not next to a native convolution, so its channels are not last")
    ]


def test_nodes_without_names_keep_their_own_time_and_reason(tmp_path):
    onnx.save(decoder.build(), tmp_path / "m.onnx")
    native = graphkiln.compile(tmp_path / "m.onnx", tmp_path / "out", threads=1).native
    concats = {each.reason: each.nodes for each in native.others if each.operator == "Concat"}
    assert concats.pop("it is arithmetic on shapes") == 4
    assert sum(concats.values()) == 4  # The keys and values of two layers.
