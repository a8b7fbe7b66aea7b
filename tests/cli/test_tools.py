"""inspect, bench, export, files of options, and what a terminal or a pipeline sees."""

import contextlib
import json
import os
import pty
import shutil
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import graphkiln as library
from graphkiln.tools.exports import triton
from tests.cli.test_commands import graphkiln
from tests.graphs import normal, parse, write
from tests.service import models
from tests.service.harness import GRAPHKILN, Service, environment


def rows(done):
    assert done.returncode == 0, done.stderr
    return [
        tuple(part.strip() for part in line.split("  ", 1)) for line in done.stdout.splitlines()
    ]


def test_inspect_a_model_that_cannot_be_compiled(tmp_path):
    model = onnx.load_from_string(models.external("gone.bin"))
    model.graph.node.add(op_type="Magic\x1b[2J", domain="vendor", input=["y"], output=["z"])
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    shown = dict(rows(graphkiln("inspect", tmp_path / "m.onnx", "--html", tmp_path / "m.html")))
    assert (shown["input"], shown["weights"]) == ("x: float[n, 4]", "4,096 float")
    assert shown["operators"] == "1 MatMul, 1 vendor.Magic\\x1b[2J"
    assert "'gone.bin' of tensor 'w' is missing" in shown["warning"]
    assert graphkiln("inspect", tmp_path / "m.onnx", "--html", tmp_path / "m.onnx").returncode == 1


def test_options_from_a_windows_file_with_flags_over_them(digits, tmp_path):
    text = '{\r\n\t"threads": 2,\r\n\t"keep": ["pooled"], "measure": false\r\n}\r\n'
    (file := tmp_path / "mes options é.json").write_text(text, encoding="utf-8-sig")
    flags = ["--options", file, "--threads", 1, "--overwrite-input-shape", "3x1x28x28"]
    assert "speed" not in dict(
        rows(graphkiln("compile", digits.parent, "-o", tmp_path / "o", *flags))
    )
    found = json.loads(graphkiln("inspect", tmp_path / "o", "--json").stdout)
    assert found["model"]["outputs"] == {
        "log_probs": "float[3, 10]",
        "pooled": "float[3, 8, 14, 14]",
    }
    assert found["report"]["summary"]["verdict"] == "verified"
    assert json.loads((tmp_path / "o/manifest.json").read_text())["session"]["threads"] == 1
    file.write_text("samples: []")
    done = graphkiln("compile", digits, "-o", tmp_path / "o", "--options", file, "--json")
    assert (done.returncode, json.loads(done.stdout)["error"]["code"]) == (2, "invalid_options")


def test_bench_finds_the_original_or_says_that_it_did_not(digits, tmp_path):
    library.compile(digits, tmp_path / "out", samples=[{"image": normal(5, 1, 28, 28)}])
    result = json.loads(graphkiln("bench", tmp_path / "out", "--seconds", 0, "--json").stdout)
    assert (result["original"], result["timing"]["rounds"]) == (str(digits), 5)
    assert result["timing"]["input_shapes"] == {"image": [5, 1, 28, 28]}
    assert result["relative_error"] < 1e-5
    shutil.make_archive(tmp_path / "out", "zip", tmp_path / "out")
    zipped = graphkiln("bench", tmp_path / "out.zip", "--seconds", 0, "--json")
    assert json.loads(zipped.stdout)["original"] == str(digits)
    other = onnx.load(digits)
    other.graph.initializer[-1].raw_data = normal(10).tobytes()
    onnx.save(other, digits)
    done = graphkiln("bench", tmp_path / "out.zip", "--seconds", 0, "--original", digits)
    assert (done.returncode, "its outputs differ" in done.stderr) == (1, True)
    shown = dict(
        rows(graphkiln("bench", tmp_path / "out", "--seconds", 0, "--test-shape", "2,1,28,28"))
    )
    assert shown["original"].startswith("not found")
    assert "image:2,1,28,28" in shown["speed"]


def config_of(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


def open_as_triton(folder, version):
    """Its backend registers each library by the path that the configuration gives."""
    config, options = config_of(folder), onnxruntime.SessionOptions()
    if config.optimization.graph.level == 2:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for path in config.model_operations.op_library_filename:
        options.register_custom_ops_library(path)
    return onnxruntime.InferenceSession(folder / f"{version}/model.onnx", options)


def test_export_adds_versions_that_run(tmp_path):
    (tmp_path / "m.onnx").write_bytes(models.external("w.bin"))
    (tmp_path / "w.bin").write_bytes(models.WEIGHTS.tobytes())
    library.compile(tmp_path / "m.onnx", tmp_path / "my bundle", threads=1)
    x, folder = normal(2, 4), tmp_path / "repo/my_bundle"
    for version, flags in enumerate(([], ["--session"]), 1):
        rows(graphkiln("export", tmp_path / "my bundle", "--triton", tmp_path / "repo", *flags))
        (y,) = open_as_triton(folder, version).run(None, {"x": x})
        np.testing.assert_allclose(y, x @ models.WEIGHTS, atol=1e-5)
        config = config_of(folder)
        assert (config.name, config.backend) == ("my_bundle", "onnxruntime")
        assert (config.input[0].dims, config.output[0].dims) == ([-1, 4], [-1, 1024])
        assert config.optimization.graph.level == 2
        assert len(config.model_operations.op_library_filename) == len(flags)
        assert config.parameters["intra_op_thread_count"].string_value == "1"
    assert sorted(path.name for path in folder.iterdir()) == ["1", "2", "config.pbtxt"]
    (folder / "config.pbtxt").write_text("dynamic_batching {}")
    with pytest.raises(library.GraphkilnError, match="not one of ours"):
        triton.export(tmp_path / "my bundle", tmp_path / "repo", "my_bundle", session=False)


def test_a_native_session_is_exported_with_its_library(digits, tmp_path):
    bundle, repository, feed = (
        tmp_path / "b",
        tmp_path / 'é "repo"',
        {"image": normal(2, 1, 28, 28)},
    )
    library.compile(digits, bundle, measure=False)
    (original,) = bundle.glob("session/*.so")
    expected = library.load_session(bundle).run(None, feed)

    shown = rows(graphkiln("export", "b", "--triton", repository.name, "--session", cwd=tmp_path))
    path = repository.resolve() / "b/1" / original.name
    assert config_of(repository / "b").model_operations.op_library_filename == [str(path)]
    assert any(str(path) in text and "--mounted-at" in text for _, text in shown)
    np.testing.assert_array_equal(open_as_triton(repository / "b", 1).run(None, feed), expected)

    mount = tmp_path / "models"
    rows(graphkiln("export", bundle, "--triton", repository, "--session", "--mounted-at", mount))
    repository.rename(mount)
    np.testing.assert_array_equal(open_as_triton(mount / "b", 2).run(None, feed), expected)

    with pytest.raises(library.GraphkilnError, match="is an absolute path"):
        triton.export(bundle, mount, "b", session=True, mounted_at="models")
    original.write_bytes(original.read_bytes() + b"\0")
    with pytest.raises(library.GraphkilnError, match="is not the library"):
        triton.export(bundle, mount, "b", session=True)
    assert not (mount / "b/3").exists()


def test_a_session_without_native_kernels_is_exported_without_a_library(digits, tmp_path):
    library.compile(digits, tmp_path / "b", native=False, measure=False)
    triton.export(tmp_path / "b", tmp_path, "m", session=True)
    assert not config_of(tmp_path / "m").HasField("model_operations")
    graph = (tmp_path / "m/1/model.onnx").read_bytes()
    assert graph == (tmp_path / "b/session/model.onnx").read_bytes()


def test_export_keeps_names_types_and_scalars(tmp_path):
    model = parse(
        "g (int64 k, string[2] s) => (int64 y, string[?] t) { y = Neg(k) t = Identity(s) }"
    )
    model.graph.input[0].name = model.graph.node[0].input[0] = name = 'é" } \n\\'
    onnx.save(model, tmp_path / "m.onnx")
    library.compile(tmp_path / "m.onnx", tmp_path / "b")
    triton.export(tmp_path / "b", tmp_path, "m", session=False)
    k, s = config_of(tmp_path / "m").input
    assert (k.name, k.dims, k.HasField("reshape")) == (name, [1], False)
    assert config_of(tmp_path / "m").output[1].dims == [2]
    assert (k.data_type, s.data_type) == (model_config_pb2.TYPE_INT64, model_config_pb2.TYPE_STRING)


def test_a_terminal_gets_bars_and_a_pipe_does_not(tmp_path):
    model = write(
        tmp_path / "m.onnx",
        "g (float[1,8] x) => (float[1,?] y) { y = MatMul(x, w) }",
        w=normal(8, 200_000),
    )
    with Service(tmp_path / "data", store="embedded") as service:
        arguments = ["compile", model, "-o", tmp_path / "out", "--server", service.grpc_url]
        ours, theirs = pty.openpty()
        line, variables = [*GRAPHKILN, *arguments, "--json"], environment(TERM="xterm", COLUMNS=100)
        with subprocess.Popen(
            line, stdout=subprocess.PIPE, stderr=theirs, env=variables
        ) as process:
            os.close(theirs)
            shown = b""
            with contextlib.suppress(OSError), os.fdopen(ours, "rb", 0) as terminal:
                while piece := terminal.read(4096):
                    shown += piece
            assert json.load(process.stdout)["compilation"]["label"] == "m.onnx"
        assert all(text in shown for text in (b"upload", b"of 6.4 MB", b"compile", b"download"))
        piped = graphkiln(*arguments, "--name", "wide")
        assert (piped.stderr, "\x1b" in piped.stdout, dict(rows(piped))["hosted"]) == (
            "",
            False,
            "wide",
        )
