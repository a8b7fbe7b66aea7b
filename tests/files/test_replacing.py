"""Real processes put results in place, and are stopped before each of their steps in turn."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import onnxruntime
import pytest

import graphkiln
from graphkiln.files import output
from graphkiln.options import Options
from graphkiln.runtime.manifest import digest_of
from tests.service import models
from tests.service.harness import GRAPHKILN, environment, eventually

# For each step, a forked child installs the result over a copy of `start`, and gets a signal there.
STOPPED_AT_EACH_STEP = """
import itertools, os, shutil, signal, sys
from pathlib import Path
import graphkiln.ir.external, graphkiln.ir.save
from graphkiln.files import output
from graphkiln.options import Options

result, start, trials, name, emit, how = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)
for step in itertools.count():
    trial = shutil.copytree(start, Path(trials, str(step)), symlinks=True)
    if not os.fork():
        steps = itertools.count()
        def watch(event, arguments):
            if event in ("os.rename", "os.remove", "os.link") and next(steps) == step:
                signal.raise_signal(int(how))
        try:
            with output.installed(trial / name, Options(emit=emit)) as folder:
                shutil.copytree(result, folder, dirs_exist_ok=True)
                sys.addaudithook(watch)
        except KeyboardInterrupt:
            os._exit(130)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    if status not in (130, -signal.SIGKILL):
        sys.exit(status)
"""
X = np.ones((1, 4), np.float32)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Bundles and graphs with data files, which multiply the product by 1 and by 2."""
    folder = tmp_path_factory.mktemp("results")
    for factor in (1, 2):
        (source := folder / f"source{factor}").mkdir()
        (source / "model.onnx").write_bytes(models.external("weights"))
        (source / "weights").write_bytes((models.WEIGHTS * factor).tobytes())
        quick = {"measure": False, "native": False, "dump_ir": factor == 1}
        graphkiln.compile(source, folder / f"bundle{factor}", **quick)
        (graph := folder / f"graph{factor}").mkdir()
        model = onnx.load(source / "model.onnx")
        if factor == 2:  # So that one graph does not fit the other's data.
            model.graph.initializer.insert(0, onnx.numpy_helper.from_array(-models.WEIGHTS, "pad"))
        onnx.save(
            model, graph / "model.onnx", save_as_external_data=True, location="model.onnx.data"
        )
    return folder


def factor_of(session):
    (y,) = session.run(None, {"x": X})
    factor = round(float(y.sum() / models.WEIGHTS.sum()))
    np.testing.assert_allclose(y, X @ models.WEIGHTS * factor, rtol=1e-5)
    return factor


def install(result, out, emit="bundle"):
    with output.installed(out, Options(emit=emit)) as folder:
        shutil.copytree(result, folder, dirs_exist_ok=True)


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def stopped_at_each_step(result, start, name, emit, how):
    trials = start.with_name("trials")
    arguments = map(str, (result, start, trials, name, emit, int(how)))
    subprocess.run([sys.executable, "-c", STOPPED_AT_EACH_STEP, *arguments], check=True)
    return sorted(trials.iterdir(), key=lambda trial: int(trial.name))


@pytest.mark.parametrize(
    ("mine", "how"),
    [
        ("session/labels.txt", signal.SIGKILL),
        ("session/labels.txt", signal.SIGINT),
        ("tokenizer/vocabulary.txt", signal.SIGKILL),
    ],
)
def test_a_bundle_is_whole_wherever_its_writer_dies(results, tmp_path, mine, how):
    start = shutil.copytree(results / "bundle1", tmp_path / "start" / "out")
    (start / mine).parent.mkdir(exist_ok=True)
    (start / mine).write_text("mine")
    factors = []
    for trial in stopped_at_each_step(results / "bundle2", start.parent, "out", "bundle", how):
        out = trial / "out"
        listed = json.loads((out / "manifest.json").read_bytes())["files"]
        assert {name: digest_of(out / name) for name in listed} == listed
        factors.append(factor_of(graphkiln.load_session(out)))
        if mine.startswith("session"):  # The folder is exchanged, so even the paths are as ever.
            assert "model.onnx" in listed
        for graph in filter(os.path.exists, (out / "model.onnx", out / "session/model.onnx")):
            assert factor_of(onnxruntime.InferenceSession(graph)) in (1, 2)

        install(results / "bundle2", out)
        assert names_in(out) == names_in(results / "bundle2") | {mine, mine.partition("/")[0]}
        assert ((out / mine).read_text(), list(trial.iterdir())) == ("mine", [out])
    assert (factors == sorted(factors), set(factors)) == (True, {1, 2})


def test_a_first_bundle_that_was_cut_off_does_not_block_the_next(results, tmp_path):
    (tmp_path / "start/out/mine").mkdir(parents=True)
    result = results / "bundle2"
    for trial in stopped_at_each_step(result, tmp_path / "start", "out", "bundle", signal.SIGKILL):
        install(result, trial / "out")
        assert names_in(trial / "out") == names_in(result) | {"mine"}


@pytest.mark.parametrize("has_earlier", [True, False])
def test_a_model_and_its_data_match_wherever_their_writer_dies(results, tmp_path, has_earlier):
    (start := tmp_path / "start").mkdir()
    if has_earlier:
        install(results / "graph1", start / "m.onnx", "graph")
    factors = set()
    for trial in stopped_at_each_step(results / "graph2", start, "m.onnx", "graph", signal.SIGKILL):
        if has_earlier or (trial / "m.onnx").exists():
            factors.add(factor_of(onnxruntime.InferenceSession(trial / "m.onnx")))
        install(results / "graph1", trial / "m.onnx", "graph")
        assert names_in(trial) == {"m.onnx", "m.onnx.data"}
        assert factor_of(onnxruntime.InferenceSession(trial / "m.onnx")) == 1
    assert factors == ({1, 2} if has_earlier else {2})


@pytest.mark.parametrize("is_working_folder", [False, True])
def test_the_folder_stays_the_one_that_it_was(results, tmp_path, monkeypatch, is_working_folder):
    out = shutil.copytree(results / "bundle1", tmp_path / "out")
    out.chmod(0o750)
    (out / "link").symlink_to("absent")
    if is_working_folder:
        monkeypatch.chdir(out)
    before = out.stat()
    install(results / "bundle2", out)
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert names_in(out) == names_in(results / "bundle2") | {"link"}


def test_writers_into_one_folder_all_succeed(results, tmp_path):
    script = """
import pathlib, shutil, sys
from graphkiln.files import output
from graphkiln.options import Options
print(flush=True)
input()
for _ in range(15):
    with output.installed(pathlib.Path(sys.argv[2]), Options()) as folder:
        shutil.copytree(sys.argv[1], folder, dirs_exist_ok=True)
"""
    out, pipes = tmp_path / "out", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    lines = [[sys.executable, "-c", script, results / f"bundle{n}", out] for n in (1, 2, 1)]
    writers = [subprocess.Popen(line, **pipes) for line in lines]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        os.write(writer.stdin.fileno(), b"\n")
    assert [(writer.communicate(), writer.returncode)[1] for writer in writers] == [0, 0, 0]
    last = results / f"bundle{factor_of(graphkiln.load_session(out))}"
    assert (names_in(out), list(tmp_path.iterdir())) == (names_in(last), [out])


@pytest.mark.parametrize("how", [signal.SIGHUP, signal.SIGTERM, signal.SIGKILL])
def test_a_compile_that_is_ended_leaves_nothing_for_long(results, tmp_path, monkeypatch, how):
    (model := tmp_path / "endless.onnx").write_bytes(models.endless())
    (work := tmp_path / "work").mkdir()
    (temporary := tmp_path / "temporary").mkdir()

    def heed():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    line = [*GRAPHKILN, "compile", model, "-o", work / "out"]
    with subprocess.Popen(line, preexec_fn=heed, env=environment(TMPDIR=temporary)) as compiling:
        try:
            (staging,) = eventually(lambda: list(work.glob("*/files/result")), "it has begun")
            install(results / "bundle1", work / "other")
            assert staging.exists()
            compiling.send_signal(how)
            compiling.wait(60)
        finally:
            compiling.kill()
    assert staging.exists() == (how == signal.SIGKILL)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    graphkiln.compile(results / "source1", work / "out", measure=False, native=False)
    assert not list(temporary.iterdir())
    assert sorted(path.name for path in work.iterdir()) == ["other", "out"]
