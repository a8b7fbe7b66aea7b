import json
import shutil

import pytest

import graphkiln
from graphkiln.runtime.manifest import files_in
from graphkiln.tools.inspection import inspect
from tests.graphs import normal, write

DAMAGES = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "changed": lambda path: path.write_bytes(b"\x09" + path.read_bytes()[1:]),
    "missing": lambda path: path.unlink(),
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    text = "g (float[N,64] x) => (float[N,64] y) { y = MatMul (x, w) }"
    model = write(folder / "m.onnx", text, w=normal(64, 64))
    graphkiln.compile(model, folder / "out", native=False, measure=False)
    return folder / "out"


def assert_refused(given, cause):
    with pytest.raises(graphkiln.GraphkilnError, match=cause) as caught:
        inspect(given, drawn=False)
    assert caught.value.code == "invalid_bundle"


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_to_any_file_is_found(whole, tmp_path, damage):
    assert inspect(whole, drawn=False).report.summary.verdict == "verified"
    assert "session/model.onnx" in files_in(whole)
    for number, name in enumerate(files_in(whole)):
        copy = shutil.copytree(whole, tmp_path / str(number))
        DAMAGES[damage](copy / name)
        assert_refused(copy, name)
        assert_refused(tmp_path / shutil.make_archive(copy, "zip", copy), name)


def test_a_manifest_that_has_lost_a_file_is_found(whole, tmp_path):
    copy = shutil.copytree(whole, tmp_path / "copy")
    manifest = json.loads((copy / "manifest.json").read_text())
    del manifest["files"]["session/model.onnx"]
    (copy / "manifest.json").write_text(json.dumps(manifest))
    assert_refused(copy, "does not list session/model.onnx")
