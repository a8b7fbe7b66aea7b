"""A folder of graphs becomes one bundle, and that becomes what a deployment loads."""

import copy
import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphkiln
from graphkiln import GraphkilnError
from graphkiln.runtime import host
from graphkiln.runtime.manifest import Manifest, files_in
from graphkiln.tools.exports import pretrained, slim
from tests import decoder
from tests.backend.native.libraries import host_isa
from tests.conformance.judge import assert_same_values
from tests.decoder import FEEDS, assert_like_original
from tests.graphs import normal, run, write
from tests.needs import oldest_python
from tests.runtime.test_session import MISCOMPILED
from tests.service.harness import environment

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    host_isa()
    home = tmp_path_factory.mktemp("folder")
    source = decoder.write_folder(home / "source")
    graphkiln.compile(source, home / "out", samples=list(FEEDS.values()), measure=False, threads=1)
    slim.export(home / "out", home / "slim")
    pretrained.export(home / "out", home / "pretrained")
    return home


def command(*arguments, python=sys.executable):
    line = [python, "-m", "graphkiln_cli", *map(str, arguments)]
    return subprocess.run(
        line, env=environment(PYTHONPATH=f"{ROOT}:{ROOT / 'cli'}"), capture_output=True, text=True
    )


@pytest.mark.parametrize("bundle", ["out", "slim", "pretrained"])
@pytest.mark.parametrize("name", FEEDS)
def test_each_graph_opens_by_its_name(home, bundle, name):
    session = graphkiln.load_session(home / bundle, model=name, fallback=False, check=True)
    assert_like_original(session, home / "source", name)


@pytest.mark.parametrize("name", FEEDS)
def test_each_portable_graph_opens(home, name):
    assert_like_original(
        graphkiln.load_session(home / "out", model=name, native=False), home / "source", name
    )


@pytest.mark.parametrize(("model", "cause"), [(None, "has 2 graphs"), ("x", "has no graph 'x'")])
def test_the_names_are_listed(home, model, cause):
    with pytest.raises(
        GraphkilnError, match=f"{cause}: give `model` as one of 'decoder', 'scorer'"
    ):
        graphkiln.load_session(home / "out", model=model)


def test_weights_and_kernels_are_stored_once(home):
    files = files_in(home / "out")
    assert len([name for name in files if name.endswith(".so")]) == 1
    assert [name for name in files if name.startswith("files/")] == [
        "files/1_Pooling/config.json",
        "files/config.json",
    ]
    head = decoder.bfloats(decoder.WORDS, decoder.WIDTH, seed=99).T * 8
    packed = np.ascontiguousarray(head[:, :64]).view(np.uint16)[:, 1::2].tobytes()
    assert sum((home / "out" / name).read_bytes().count(packed) for name in files) == 1


def test_each_sample_goes_to_its_graph(home):
    report = graphkiln.Report.model_validate_json((home / "out/report.json").read_bytes())
    assert report.summary.verdict == "verified"
    assert {
        n: r.verification["session"].samples for n, r in report.models.items()
    } == dict.fromkeys(FEEDS, 1)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"samples": [{"input_ids": [[1]]}]}, "sample 1: no graph has all .* decoder lacks"),
        (
            {"samples": [FEEDS["scorer"], FEEDS["decoder"] | {"input_ids": [1]}]},
            "decoder: sample 2: ",
        ),
        ({"input_shapes": {"z": [1]}}, "input_shapes: no graph of the folder has 'z'"),
        ({"keep": ["z"]}, "keep: no graph of the folder has 'z'"),
    ],
)
def test_what_suits_no_graph_is_refused(home, tmp_path, given, cause):
    with pytest.raises(GraphkilnError, match=cause):
        graphkiln.compile(home / "source", tmp_path / "out", **given)
    assert not list(tmp_path.iterdir())


def test_a_zip_with_options_for_one_graph_and_stages_replaces_a_bundle(home, tmp_path):
    archive = shutil.make_archive(tmp_path / "m", "zip", home, "source")
    out = shutil.copytree(home / "out", tmp_path / "out")
    options = {"input_shapes": {"x": [3, 64]}, "segments": 2, "native": False, "measure": False}
    graphkiln.compile(archive, out, **options)
    assert not list(out.rglob("*.so"))
    assert graphkiln.load_session(out, model="scorer").get_inputs()[0].shape == [3, 64]
    for mode in ("whole", "segments", "operators"):
        assert_like_original(
            graphkiln.load_session(out, model="decoder", mode=mode), home / "source", "decoder"
        )


def test_the_commands_take_such_a_bundle(home, tmp_path):
    assert command("check", home / "out").stdout.count("verified: it gives") == 2
    assert "graph    scorer: verified" in command("inspect", home / "out").stdout
    shown = command("inspect", home / "out", "--model", "decoder").stdout
    assert "4 x past_key_values.*: float" in shown
    assert command("verify", home / "source/scorer.onnx", home / "out").returncode == 0
    assert command("bench", home / "out", "--model", "scorer", "--seconds", "0").returncode == 0
    done = command("export", home / "out", "--triton", tmp_path, "--model", "scorer")
    assert_like_original(
        ort.InferenceSession(tmp_path / "scorer/1/model.onnx"), home / "source", "scorer"
    )
    assert done.returncode == 0


def test_a_slim_bundle_has_only_what_is_opened(home):
    tops = {name.partition("/")[0] for name in files_in(home / "slim")}
    assert tops == {"manifest.json", "session", "answers", "files"}
    assert [
        m["session"] for m in json.loads((home / "slim/manifest.json").read_text())["models"]
    ] == [None] * 2


def test_a_slim_bundle_says_when_the_host_does_not_fit(home, monkeypatch):
    monkeypatch.setattr(host, "host_isa", lambda: "sse2")
    with pytest.raises(GraphkilnError, match=r"this CPU is sse2. It is slim") as caught:
        graphkiln.load_session(home / "slim", model="scorer")
    assert caught.value.code == "host_mismatch"


@pytest.mark.parametrize("export", [slim.export, pretrained.export])
def test_an_export_replaces_only_an_earlier_one(home, tmp_path, export):
    with pytest.raises(GraphkilnError, match="it is the bundle itself"):
        export(home / "out", home / "out")
    for _ in range(2):
        export(home / "out", tmp_path / "e")
    before = files_in(source := shutil.copytree(home / "source", tmp_path / "source"))
    with pytest.raises(GraphkilnError, match="is not part of a bundle"):
        pretrained.export(home / "out", source)
    assert files_in(source) == before


@pytest.mark.parametrize("bundle", ["slim", "pretrained"])
def test_the_oldest_runtime_opens_the_native_session(home, bundle):
    """That environment has only numpy and onnxruntime."""
    done = command("check", home / bundle, "--no-fallback", "--json", python=oldest_python())
    result = json.loads(done.stdout)
    assert done.returncode == 0, result
    assert result["onnxruntime"].startswith("1.24.")
    assert [each["is_native"] for each in result["models"].values()] == [True, True]


def test_the_oldest_runtime_opens_an_export_with_no_options(home, tmp_path):
    np.savez(tmp_path / "feed.npz", **FEEDS["decoder"])
    program = """import sys, numpy, onnxruntime
outputs = onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load("feed.npz")))
numpy.savez("outputs.npz", *outputs)"""
    line = [oldest_python(), "-c", program, home / "pretrained/decoder.onnx"]
    subprocess.run(line, cwd=tmp_path, env=environment(), check=True)
    wanted = run(onnx.load(home / "source/decoder.onnx"), FEEDS["decoder"])
    assert_same_values(wanted, list(np.load(tmp_path / "outputs.npz").values()))


def test_an_export_is_checked_after_its_configuration_is_edited(home, tmp_path):
    folder = shutil.copytree(home / "pretrained", tmp_path / "e")
    (folder / "config.json").write_text("{}")
    assert command("check", folder).returncode == 0
    with (folder / "decoder.onnx_data").open("ab") as file:
        file.write(b"more")
    assert command("check", folder).returncode != 0


def test_an_export_does_not_run_by_operators(home):
    with pytest.raises(GraphkilnError, match="needs the bundle that this export is from"):
        graphkiln.load_session(home / "pretrained", model="scorer", mode="operators")


@pytest.mark.parametrize("other", ["y", "x"])
def test_an_output_may_be_listed_twice_or_be_an_input(tmp_path, other):
    text = f"g (float[n,64] x) => (float[n,64] y, float[n,64] {other}) {{ y = MatMul(x, w) }}"
    source = write(tmp_path / "m.onnx", text, w=normal(64, 64))
    assert graphkiln.compile(source, tmp_path / "out", measure=False).summary.verdict == "verified"
    pretrained.export(tmp_path / "out", tmp_path / "e")
    wanted = run(onnx.load(source), FEEDS["scorer"])
    assert_same_values(wanted, graphkiln.load_session(tmp_path / "e").run(None, FEEDS["scorer"]))


def test_graphs_with_one_input_name_get_their_own_recorded_samples(tmp_path):
    (source := tmp_path / "source").mkdir()
    for name, width in (("find", 4), ("read", 6)):
        text = f"g (float[n,{width}] x) => (float[n,?] y) {{ y = Neg(x) }}"
        path = write(source / f"{name}.onnx", text)
        session = graphkiln.record(ort.InferenceSession(path), tmp_path / "s", max_samples=1)
        copy.copy(session).run(None, {"x": normal(2, width)})
    report = graphkiln.compile(source, tmp_path / "out", samples=[tmp_path / "s"], measure=False)
    assert [each.verification["graph"].samples for each in report.models.values()] == [1, 1]


def operators_run(path, options, feed, folder):
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    (session := ort.InferenceSession(path, options)).run(None, feed)
    events = json.loads((folder / session.end_profiling()).read_text())
    return session, {event["args"].get("op_name") for event in events}


@pytest.mark.parametrize("name", FEEDS)
def test_an_exported_graph_is_native_with_the_options_and_portable_without(home, tmp_path, name):
    folder = home / "pretrained"
    assert (folder / "1_Pooling/config.json").is_file()
    for options, is_native in (
        (graphkiln.session_options(folder), True),
        (ort.SessionOptions(), False),
    ):
        session, operators = operators_run(folder / f"{name}.onnx", options, FEEDS[name], tmp_path)
        assert_like_original(session, home / "source", name)
        assert any("Region" in str(each) for each in operators) == is_native
        assert operators.isdisjoint({"MatMul", "FusedMatMul", "Gemm", "FusedGemm"}) == is_native


def test_on_another_host_the_options_open_the_portable_graphs(home, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "host_isa", lambda: "sse2")
    with pytest.warns(graphkiln.HostMismatchWarning, match="this CPU is sse2"):
        options = graphkiln.session_options(home / "pretrained")
    session, operators = operators_run(
        home / "pretrained/decoder.onnx", options, FEEDS["decoder"], tmp_path
    )
    assert_like_original(session, home / "source", "decoder")
    assert "Region" not in str(operators)


def test_those_options_leave_unsound_optimisers_off(tmp_path):
    graphkiln.compile(
        write(tmp_path / "m.onnx", MISCOMPILED), tmp_path / "out", verify=False, native=False
    )
    pretrained.export(tmp_path / "out", tmp_path / "e")
    feed = {"a": np.int64([1, 2, 3]), "b": np.int64([6, 6, 6])}
    options = graphkiln.session_options(tmp_path / "e")
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    assert ort.InferenceSession(tmp_path / "e/model.onnx", options).run(None, feed)[0].tolist() == [
        -6,
        0,
        0,
    ]


def test_the_options_are_not_for_a_plain_bundle_or_a_changed_library(home, tmp_path):
    with pytest.raises(GraphkilnError, match="export --pretrained"):
        graphkiln.session_options(home / "out")
    folder = shutil.copytree(home / "pretrained", tmp_path / "e")
    next(folder.rglob("*.so")).write_bytes(b"other code")
    with pytest.raises(GraphkilnError, match="is not the library that its manifest lists"):
        graphkiln.session_options(folder)


@pytest.mark.parametrize(
    ("version", "opens"), [("1.23.2", False), ("1.24.1", True), ("2.0.0", True)]
)
def test_a_session_opens_from_its_oldest_version_on(home, monkeypatch, version, opens):
    assert Manifest.read(home / "out", "scorer").faster[0].oldest_onnxruntime == "1.24"
    monkeypatch.setattr(ort, "__version__", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graphkiln.load_session(home / "out", model="scorer").run(None, {"x": normal(1, 64)})
    assert ["needs ONNX Runtime 1.24 or later" in str(each.message) for each in caught] == [
        True
    ] * (not opens)


def test_a_pin_goes_to_the_graphs_that_have_its_node(tmp_path):
    (source := tmp_path / "source").mkdir()
    for name in "Tanh", "Relu":
        write(source / f"{name}.onnx", f"g (float[4] x) => (float[4] y) {{ y = {name}(x) }}")
    options = {"measure": False, "native": False}
    report = graphkiln.compile(source, tmp_path / "out", place={"Tanh": "cpu"}, **options)
    assert report.summary.verdict == "verified"
    with pytest.raises(GraphkilnError, match="no node matches 'Sin'"):
        graphkiln.compile(source, tmp_path / "other", place={"Sin": "cpu"}, **options)
