import hashlib
import json

import pytest

import graphkiln


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def refusal(model, out, **options):
    with pytest.raises(graphkiln.GraphkilnError) as caught:
        graphkiln.compile(model, out, **options)
    return caught.value


def test_the_manifest_has_the_digest_of_every_other_file(digits, tmp_path):
    graphkiln.compile(digits, tmp_path / "a" / "b")
    files = tree(tmp_path / "a" / "b")
    listed = json.loads(files.pop("manifest.json"))["files"]
    assert listed == {n: "sha256:" + hashlib.sha256(data).hexdigest() for n, data in files.items()}
    (library,) = tmp_path.glob("a/b/session/kernels-*.so")
    assert set(files) == {
        f"session/{library.name}",
        "answers.npz",
        "model.onnx",
        "report.json",
        "session/model.onnx",
        "session/model.onnx.data",
    }


def test_an_onnx_path_gets_the_portable_graph_alone(digits, tmp_path):
    report = graphkiln.compile(digits, tmp_path / "out" / "small.onnx")
    assert list(tree(tmp_path / "out")) == ["small.onnx"]
    assert (report.summary.target, list(report.verification)) == (None, ["graph"])


def test_a_bundle_is_replaced_and_files_beside_it_stay(digits, tmp_path):
    graphkiln.compile(digits, tmp_path / "out", dump_ir=True)
    (tmp_path / "out" / "labels.txt").write_text("mine")
    graphkiln.compile(digits, tmp_path / "out", target="cpu:generic")
    files = tree(tmp_path / "out")
    assert files.pop("labels.txt") == b"mine"
    manifest = json.loads(files.pop("manifest.json"))
    assert (manifest["target"], set(manifest["files"])) == ("cpu:generic", set(files))


@pytest.mark.parametrize("out", ["out", "out.onnx", "new/deeper/out"])
def test_a_failed_compile_changes_nothing(digits, tmp_path, out):
    if "/" not in out:
        graphkiln.compile(digits, tmp_path / out)
    before = tree(tmp_path), sorted(tmp_path.rglob("*"))
    assert refusal(digits, tmp_path / out, samples=[{"wrong": [1]}]).code == "invalid_sample"
    assert (tree(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_nothing_of_the_users_is_overwritten(digits, tmp_path):
    graphkiln.compile(digits, tmp_path / "bundle")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "model.onnx").write_text("mine")
    (tmp_path / "file").write_text("mine")
    (tmp_path / "folder.onnx").mkdir()
    before = tree(tmp_path)
    for model, out, cause in [
        (digits, digits, "it is the model itself"),
        (tmp_path / "bundle" / "model.onnx", tmp_path / "bundle", "is the model itself"),
        (digits, tmp_path / "theirs", "model.onnx that is not part of a bundle"),
        (digits, tmp_path / "file", "it is a file"),
        (digits, tmp_path / "file" / "below", "cannot write"),
        (digits, tmp_path / "folder.onnx", "it is a folder"),
    ]:
        error = refusal(model, out)
        assert (error.code, cause in error.message) == ("invalid_output", True)
    assert tree(tmp_path) == before


def test_arguments_of_the_wrong_kind_are_named(digits, tmp_path):
    assert "not as bytes" in refusal(digits.read_bytes(), tmp_path / "out").message
    assert "leave out the .zip" in refusal(digits, tmp_path / "out.zip").message
    assert refusal(digits, tmp_path / "out", samples=[[1.0]]).code == "invalid_sample"
    assert graphkiln.compile(digits, tmp_path / "out", samples=None).summary.verdict == "verified"
