import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphkiln
from graphkiln.backend import lowering
from graphkiln.backend.optimisers import ALLOWED
from graphkiln.rewrite import Var, op, rule
from graphkiln.runtime.host import host_isa
from graphkiln.runtime.manifest import Manifest, digest_of
from graphkiln.runtime.session import choose
from tests.devices import need_webgpu
from tests.graphs import normal, run, write
from tests.needs import missing

FEED = {"image": normal(3, 1, 28, 28)}
# ONNX Runtime's DivMulFusion makes this b / a, which is wrong for integers.
MISCOMPILED = """g (int64[3] a, int64[3] b) => (int64[3] y) <int64 one = {1}> {
    r = Div (one, a) p = Mul (r, b) y = Neg (p) }"""


@pytest.fixture
def bundle(digits, tmp_path):
    graphkiln.compile(digits, tmp_path / "bundle", measure=False)
    return tmp_path / "bundle"


def edit_manifest(bundle, change):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def needing(bundle, library):
    """Make the best entry need a library, which does not load."""
    (bundle / library).parent.mkdir(exist_ok=True)
    (bundle / library).write_bytes(b"for another system")

    def change(manifest):
        manifest["files"][library] = digest_of(bundle / library)
        manifest["faster"][0]["session"]["library"] = library

    edit_manifest(bundle, change)


def assert_like_original(outputs, digits):
    np.testing.assert_allclose(outputs, run(digits, FEED), rtol=1e-4, atol=1e-5)


def domains(bundle):
    graph = onnx.load(bundle / "session" / "model.onnx").graph
    return {node.domain for node in graph.node}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("threads", "expected"), [(None, 0), (1, 1), (2, 2)])
def test_a_bundle_opens_as_a_finished_session(bundle, digits, threads, expected):
    session = graphkiln.load_session(bundle, threads=threads)
    assert type(session) is ort.InferenceSession
    options = session.get_session_options()
    assert options.intra_op_num_threads == expected
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert [(v.name, v.shape) for v in session.get_inputs()] == [("image", ["batch", 1, 28, 28])]
    assert_like_original(session.run(None, FEED), digits)


def open_plainly(bundle, spec):
    options = ort.SessionOptions()
    level = getattr(ort.GraphOptimizationLevel, spec["graph_optimization_level"])
    options.graph_optimization_level = level
    if spec["library"]:
        options.register_custom_ops_library(str(bundle / spec["library"]))
    off = spec["disabled_optimizers"]
    return ort.InferenceSession(
        bundle / spec["model"], options, spec["providers"], disabled_optimizers=off
    )


def test_plain_onnx_runtime_opens_each_session_from_the_manifest(bundle, digits, tmp_path):
    moved = bundle.rename(tmp_path / "moved élsewhere")
    manifest = json.loads((moved / "manifest.json").read_text())
    specs = [manifest["session"], *(entry["session"] for entry in manifest["faster"])]
    assert [spec["model"] for spec in specs] == ["model.onnx", "session/model.onnx"]
    for spec in specs:
        assert_like_original(open_plainly(moved, spec).run(None, FEED), digits)


def test_the_top_level_segments_are_the_portable_stages(digits, tmp_path):
    graphkiln.compile(digits, tmp_path / "out", segments=3)
    manifest, values = json.loads((tmp_path / "out/manifest.json").read_text()), dict(FEED)
    assert [each["session"]["model"] for each in manifest["segments"]] == manifest["stages"]
    for segment in manifest["segments"]:
        session = open_plainly(tmp_path / "out", segment["session"])
        outputs = session.run(segment["outputs"], {n: values[n] for n in segment["inputs"]})
        values.update(zip(segment["outputs"], outputs, strict=True))
    assert_like_original([values["log_probs"]], digits)


def test_an_optimiser_that_is_wrong_on_the_portable_graph_alone_is_found(tmp_path, monkeypatch):
    @rule(op.MatMul(Var("a"), Var("b")))
    def hide_the_pattern(node, a, b, g):
        is_transposed = a.producer() is not None and a.producer().op_type == "Transpose"
        return g.Neg(g.like(node, g.Neg(a), b)) if is_transposed else None

    monkeypatch.setitem(lowering.GROUPS, "fused", [hide_the_pattern])
    monkeypatch.setattr(lowering, "_TIDY", [])
    monkeypatch.setitem(ALLOWED, "MatmulTransposeFusion", lambda _: True)
    text = "g (float[3,3] m, float[3] v) => (float[3] y) { t = Transpose(m) y = MatMul(t, v) }"
    report = graphkiln.compile(write(tmp_path / "m.onnx", text), tmp_path / "out", native=False)
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert [blame.rule for blame in report.blamed] == ["MatmulTransposeFusion"]
    assert "MatmulTransposeFusion" in manifest["session"]["disabled_optimizers"]
    feed = {"m": normal(3, 3), "v": normal(3)}
    (y,) = open_plainly(tmp_path / "out", manifest["session"]).run(None, feed)
    np.testing.assert_allclose(y, feed["m"].T @ feed["v"], rtol=1e-5)


@pytest.fixture
def refusing(bundle):
    """The bundle, whose best entry needs a library that does not load."""
    needing(bundle, "session/kernels.so")
    return bundle


def test_a_library_that_does_not_load_is_a_mismatch(refusing, digits):
    with pytest.warns(graphkiln.HostMismatchWarning, match=r"kernels\.so does not load"):
        assert_like_original(graphkiln.load_session(refusing).run(None, FEED), digits)


@pytest.mark.filterwarnings("error")
def test_without_native_code_such_an_entry_is_passed_over(refusing, digits):
    session = graphkiln.load_session(refusing, native=False, fallback=False)
    assert_like_original(session.run(None, FEED), digits)


@pytest.mark.filterwarnings("error")
def test_the_first_entry_that_fits_is_taken(bundle):
    (right,) = json.loads((bundle / "manifest.json").read_text())["faster"]
    fitting = [right | {"session": right["session"] | {"threads": count}} for count in (3, 4)]
    needing(bundle, "session/kernels.so")
    edit_manifest(bundle, lambda m: m["faster"].extend(fitting))
    assert graphkiln.load_session(bundle).get_session_options().intra_op_num_threads == 3


def test_a_host_fetches_the_portable_graph_only_if_it_may_need_it(digits, tmp_path):
    graphkiln.compile(digits, bundle := tmp_path / "plain", native=False, measure=False)
    manifest = Manifest.read(bundle)
    own = ["session/model.onnx", "session/model.onnx.data"]
    assert manifest.files_for([vars(manifest.fingerprint)]) == own
    assert manifest.files_for([]) == [*own, "model.onnx"]
    needing(bundle, "lib/kernels.so")
    edit_manifest(bundle, lambda m: m["files"].update({"session/notes.txt": "sha256:0"}))
    needed = Manifest.read(bundle).files_for([vars(manifest.fingerprint)])
    assert needed == [*own, "lib/kernels.so", "model.onnx"]


@pytest.mark.parametrize("fault", ["changed", "unlisted"])
def test_a_library_is_loaded_only_with_its_digest(refusing, fault):
    if fault == "changed":
        (refusing / "session/kernels.so").write_bytes(b"other code")
    else:
        edit_manifest(refusing, lambda m: m["files"].pop("session/kernels.so"))
    with pytest.raises(graphkiln.GraphkilnError, match="is not the library") as caught:
        graphkiln.load_session(refusing)
    assert caught.value.code == "invalid_bundle"


@pytest.mark.filterwarnings("error")
def test_a_generic_bundle_has_no_layout_of_this_cpu(digits, tmp_path, monkeypatch):
    graphkiln.compile(digits, bundle := tmp_path / "own", native=False)
    report = graphkiln.compile(digits, tmp_path / "generic", target="cpu:generic", native=False)
    assert (report.summary.target, report.summary.verdict) == ("cpu:generic", "verified")
    assert "com.microsoft.nchwc" not in domains(tmp_path / "generic")
    if host_isa() in ("avx2", "avx512"):
        assert "com.microsoft.nchwc" in domains(bundle)
    monkeypatch.setattr("graphkiln.runtime.host.host_isa", lambda: "another")
    session = graphkiln.load_session(tmp_path / "generic", fallback=False)
    assert_like_original(session.run(None, FEED), digits)


def test_another_cpu_gets_the_portable_graph_and_a_warning(bundle, digits):
    edit_manifest(bundle, lambda m: m["faster"][0]["fingerprint"].update(isa="vector9000"))
    shutil.rmtree(bundle / "session")
    with pytest.warns(graphkiln.HostMismatchWarning, match="built for vector9000 .* sound for it"):
        session = graphkiln.load_session(bundle)
    assert_like_original(session.run(None, FEED), digits)
    with pytest.raises(graphkiln.GraphkilnError, match="built for vector9000") as caught:
        graphkiln.load_session(bundle, fallback=False)
    assert caught.value.code == "host_mismatch"


@pytest.mark.filterwarnings("ignore::graphkiln.HostMismatchWarning")
@pytest.mark.parametrize("target", ["cpu", "cpu:generic"])
@pytest.mark.parametrize("version", [ort.__version__, "1.0.0"])
def test_an_unsound_optimiser_is_off_on_every_host(tmp_path, target, version):
    graphkiln.compile(
        write(tmp_path / "m.onnx", MISCOMPILED), tmp_path / "out", target=target, verify=False
    )
    edit_manifest(
        tmp_path / "out", lambda m: m["faster"][0]["fingerprint"].update(onnxruntime=version)
    )
    feed = {"a": np.int64([1, 2, 3]), "b": np.int64([6, 6, 6])}
    assert graphkiln.load_session(tmp_path / "out").run(None, feed)[0].tolist() == [-6, 0, 0]


def test_fields_of_a_later_release_are_ignored(bundle, digits):
    edit_manifest(bundle, lambda m: (m.update(new=1), m["session"].update(new=2)))
    assert_like_original(graphkiln.load_session(bundle).run(None, FEED), digits)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "no such folder"),
        (lambda b: (b / "manifest.json").unlink(), "has no manifest.json"),
        (lambda b: (b / "manifest.json").write_text("{"), "manifest.json is damaged"),
        (lambda b: (b / "manifest.json").write_text("[]"), "manifest.json is damaged"),
        (lambda b: edit_manifest(b, lambda m: m.update(format_version=3)), "upgrade graphkiln"),
        (lambda b: edit_manifest(b, lambda m: m["session"].update(model="../x")), "outside it"),
        (lambda b: edit_manifest(b, lambda m: m["session"].update(library="/x.so")), "outside it"),
        (lambda b: edit_manifest(b, lambda m: m["session"].update(needs=None)), "needs cannot be"),
        (lambda b: edit_manifest(b, lambda m: m["fallback"].update(providers=[])), "providers"),
        (lambda b: edit_manifest(b, lambda m: m["fingerprint"].update(isa=[])), "isa cannot be"),
        (lambda b: edit_manifest(b, lambda m: m.update(files={"a": 1})), "files cannot be"),
        (lambda b: (b / "session/model.onnx.data").unlink(), "model.onnx.data is missing"),
        (lambda b: (b / "session/model.onnx.data").write_bytes(b"x"), "refuses session/model"),
    ],
)
def test_a_damaged_bundle_is_refused(bundle, damage, cause):
    damage(bundle)
    with pytest.raises(graphkiln.GraphkilnError, match=cause) as caught:
        graphkiln.load_session(bundle)
    assert caught.value.code == "invalid_bundle"


OLD_HOST = """
import importlib.util, json, sys, warnings
import numpy, onnxruntime, graphkiln
assert not any(map(importlib.util.find_spec, ["onnx", "onnx_ir", "pydantic"]))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    session = graphkiln.load_session(sys.argv[1], threads=2)
outputs = session.run(None, dict(numpy.load(sys.argv[2])))
said = [str(w.message) for w in caught if w.category is graphkiln.HostMismatchWarning]
print(json.dumps([onnxruntime.__version__, said, [o.tolist() for o in outputs]]))
"""


def test_a_bundle_runs_on_an_older_onnx_runtime_with_only_numpy(bundle, digits, tmp_path):
    host = tmp_path / "host"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
    wanted = ["--only-binary=:all:", "--target", host, "onnxruntime<1.23", "numpy"]
    installed = subprocess.run([*pip, *wanted], capture_output=True, text=True, check=False)
    if installed.returncode:
        missing(f"an older onnxruntime from pip: {installed.stderr[-200:]}")
    shutil.copytree(Path(graphkiln.__file__).parent, host / "graphkiln")
    np.savez(tmp_path / "feed.npz", **FEED)
    command = [sys.executable, "-S", "-c", OLD_HOST, bundle, tmp_path / "feed.npz"]
    version, said, outputs = json.loads(subprocess.check_output(command, cwd=host))
    assert len(said) == 1
    assert f"or later and this is {version}" in said[0]
    assert_like_original(outputs, digits)


FORMAT_1 = """{
  "format_version": 1, "compiler": "0.1.0+0", "target": "cpu:generic",
  "fingerprint": {"provider": "CPUExecutionProvider", "isa": "generic", "onnxruntime": "%s"},
  "session": {"model": "session/model.onnx", "graph_optimization_level": "ORT_ENABLE_ALL",
    "providers": ["CPUExecutionProvider"], "provider_options": [{}], "disabled_optimizers": [],
    "config": {"session.disable_prepacking": "1"}, "threads": 2},
  "fallback": {"model": "model.onnx", "graph_optimization_level": "ORT_ENABLE_ALL",
    "providers": ["CPUExecutionProvider"], "provider_options": [{}], "disabled_optimizers": [],
    "config": {}, "threads": null},
  "files": {"session/model.onnx": "sha256:0"}
}"""


def test_a_bundle_of_format_1_opens(digits, tmp_path):
    (tmp_path / "session").mkdir()
    shutil.copy(digits, tmp_path / "session" / "model.onnx")
    (tmp_path / "manifest.json").write_text(FORMAT_1 % ort.__version__)
    session = graphkiln.load_session(tmp_path, fallback=False)
    options = session.get_session_options()
    assert options.intra_op_num_threads == 2
    assert options.get_session_config_entry("session.disable_prepacking") == "1"
    assert_like_original(session.run(None, FEED), digits)


def test_the_portable_graph_of_format_1_is_not_optimised(tmp_path):
    write(tmp_path / "model.onnx", MISCOMPILED)
    (tmp_path / "manifest.json").write_text(FORMAT_1 % "1.0.0")
    with pytest.warns(graphkiln.HostMismatchWarning, match="with no optimisers"):
        session = graphkiln.load_session(tmp_path)
    feed = {"a": np.int64([1, 2, 3]), "b": np.int64([6, 6, 6])}
    assert session.run(None, feed)[0].tolist() == [-6, 0, 0]


def test_a_choice_says_what_was_passed_over(refusing):
    choice = choose(refusing)
    ((entry, reasons),) = choice.passed_over
    assert (choice.entry, entry.libraries) == (None, {"session/kernels.so"})
    assert "does not load" in reasons[0]
    assert reasons[0] in choice.doubt


def test_a_session_for_another_adapter_is_not_opened(tmp_path):
    need_webgpu()
    model = write(tmp_path / "m.onnx", "g (float[4] x) => (float[4] y) { y = Relu(x) }")
    graphkiln.compile(model, bundle := tmp_path / "out", target="webgpu", measure=False)
    assert choose(bundle).entry.fingerprint.adapter
    edit_manifest(bundle, lambda m: m["fingerprint"].update(adapter="GPU 10de:0000"))
    with pytest.warns(graphkiln.HostMismatchWarning, match="checked on GPU 10de:0000"):
        assert graphkiln.load_session(bundle).get_providers() == ["CPUExecutionProvider"]
