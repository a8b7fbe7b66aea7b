"""The list of build steps, and what a step that brings kernels of its own can rely on."""

import dataclasses

import numpy as np
import onnx_ir as ir
import pytest

import graphkiln
from graphkiln.backend import build
from graphkiln.backend.artifact import add_library
from graphkiln.backend.native.elementwise import OPERATORS
from graphkiln.backend.recipe import Recipe
from graphkiln.ir.load import load
from graphkiln.ort.session import OrtError
from tests.graphs import normal, run, write
from tests.sessions import built

MODEL = (
    "g (float[n,4] x) => (float[n,4] y) { a = Sin(x) b = LeakyRelu <alpha = 0.5> (a) y = Exp(b) }"
)


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "m.onnx", MODEL)


def edited(made):
    (graph,) = made.graphs
    graph.model = load(graph.file(), made.scratch).model
    return graph.model


def add_step(monkeypatch, step):
    steps = list(build.STEPS)
    steps.insert(steps.index(build.optimise), step)
    monkeypatch.setattr(build, "STEPS", steps)


def test_an_artifact_takes_its_files_with_it(model):
    artifact = built(model, Recipe())
    (graph,) = artifact.graphs
    assert graph.is_file()
    del artifact
    assert list(model.parent.iterdir()) == [model]


def test_the_key_covers_attributes_and_options_that_act_on_load(model, monkeypatch):
    key = built(model, Recipe()).key
    assert built(model, Recipe(disabled_optimisers=frozenset({"ConvAddFusion"}))).key == key
    assert built(model, Recipe(prepack=False)).key != key

    def steeper(made):
        edited(made).graph[1].attributes["alpha"] = ir.AttrFloat32("alpha", 0.75)

    add_step(monkeypatch, steeper)
    assert built(model, Recipe()).key != key


def test_the_key_covers_the_library(model):
    artifact, keys = built(model, Recipe()), set()
    specs = [dataclasses.replace(artifact.specs[0], library="kernels.so")]
    for content in (b"one", b"two"):
        (artifact.folder / "kernels.so").write_bytes(content)
        keys.add(dataclasses.replace(artifact, specs=specs).key)
    assert len(keys) == 2


def test_a_step_is_timed_and_dumped(model, monkeypatch):
    def note(made):
        made.dumps["note.txt"] = " ".join(node.op_type for node in edited(made).graph)

    add_step(monkeypatch, note)
    report = graphkiln.compile(model, out := model.with_name("out"), dump_ir=True)
    (kernel,) = report.native.kernels
    assert (out / "ir/session/note.txt").read_text() == kernel.name
    assert kernel.name in (out / "ir/session/note-0.onnxtxt").read_text()
    assert any("note" in phase.steps for phase in report.stages)


def test_a_wrong_kernel_is_blamed_and_the_others_stay(tmp_path, monkeypatch):
    body = "a = Sin(x) b = Softmax(a) y = Exp(b)"
    model = write(tmp_path / "m.onnx", f"g (float[n,4] x) => (float[n,4] y) {{ {body} }}")
    monkeypatch.setitem(OPERATORS, "Exp", OPERATORS["Cosh"])
    wrong = built(model, Recipe(native=True)).kernels.by_name.values()
    names = {kernel.operators[0]: kernel.name for kernel in wrong}
    report = graphkiln.compile(model, out := model.with_name("out"))
    blamed = [(b.owner, b.rule, b.tensor) for b in report.blamed]
    assert blamed == [("graphkiln", names["Exp"], "y")]
    assert {kernel.name for kernel in report.native.kernels} == {names["Sin"], names["Softmax"]}
    feed = {"x": normal(3, 4)}
    np.testing.assert_allclose(graphkiln.load_session(out).run(None, feed), run(model, feed), 1e-6)


def test_a_library_that_does_not_load_is_left_out(model, monkeypatch):
    def broken_library(made):
        if made.recipe.native:
            (file := made.scratch / "kernels.so").write_bytes(b"no library")
            made.library = add_library(made.folder, file)

    add_step(monkeypatch, broken_library)
    with pytest.raises(OrtError, match=r"session/kernels-\w+\.so does not load"):
        built(model, Recipe(native=True))
    report = graphkiln.compile(model, model.with_name("out"))
    assert [blame.rule for blame in report.blamed] == ["native kernels"]
    assert report.summary.verdict == "verified"


def test_a_bug_in_a_step_is_not_taken_for_a_wrong_session(model, monkeypatch):
    def buggy(made):
        raise KeyError("oops")

    add_step(monkeypatch, buggy)
    phases = []
    with pytest.raises(graphkiln.GraphkilnError, match="a bug in graphkiln: KeyError") as caught:
        graphkiln.compile(model, model.with_name("out"), on_progress=lambda p, *_: phases.append(p))
    assert (caught.value.code, phases[-1]) == ("internal", "build session")
