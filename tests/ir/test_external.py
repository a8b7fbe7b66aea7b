import hashlib

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import graphkiln
from graphkiln.ir.external import data_files
from tests.graphs import normal, parse, run

WEIGHTS = normal(64, 64)
FEED = {"x": normal(2, 64, seed=1)}


def external(location, name="w", **entries):
    tensor = numpy_helper.from_array(WEIGHTS, name)
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def model_at(path, location, place="initializer", **entries):
    """A model whose one weight is external, and is stored in the given `place`."""
    model = parse("""
        <ir_version: 10, opset_import: ["" : 18, "f" : 1]>
        g (float[N,64] x) => (float[N,64] y) { t = MatMul (x, w) y = f.Same (t) }
        <domain: "f", opset_import: ["" : 18]> Same (v) => (r) { r = Identity (v) }""")
    tensor = external(location, **entries)
    node = onnx.helper.make_node("Constant", [], ["w"], value=tensor)
    if place == "initializer":
        model.graph.initializer.append(tensor)
    elif place == "constant":
        model.graph.node.insert(0, node)
    else:
        model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
        if place == "function":
            model.functions[0].node.insert(0, node)
        else:
            indices = numpy_helper.from_array(np.arange(WEIGHTS.size))
            model.graph.sparse_initializer.add(values=external(location, "s"), indices=indices)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def refusal(model, out):
    with pytest.raises(graphkiln.GraphkilnError) as caught:
        graphkiln.compile(model, out)
    assert caught.value.code == "invalid_model"
    assert not out.exists()
    return caught.value.message


@pytest.mark.parametrize("location", ["m.data", "./m.data", "weights/naïve 1.bin"])
def test_external_data_compiles_to_a_result_that_needs_nothing_else(tmp_path, location):
    model = model_at(tmp_path / "in" / "m.onnx", location, offset=3, length=WEIGHTS.nbytes)
    data = model.parent / location
    data.parent.mkdir(exist_ok=True)
    data.write_bytes(b"pad" + WEIGHTS.tobytes())
    assert data_files(model) == {location.removeprefix("./"): data}
    assert graphkiln.compile(model, tmp_path / "bundle").summary.verdict == "verified"
    graphkiln.compile(model, tmp_path / "small.onnx")
    data.unlink()
    assert (tmp_path / "bundle" / "model.onnx.data").exists()
    assert (tmp_path / "small.onnx.data").exists()
    session = graphkiln.load_session(tmp_path / "bundle")
    for (result,) in (run(tmp_path / "small.onnx", FEED), session.run(None, FEED)):
        np.testing.assert_allclose(result, FEED["x"] @ WEIGHTS, rtol=1e-4, atol=1e-5)


def test_a_bare_file_name_finds_its_data(tmp_path, monkeypatch):
    model_at(tmp_path / "m.onnx", "m.data")
    (tmp_path / "m.data").write_bytes(WEIGHTS.tobytes())
    monkeypatch.chdir(tmp_path)
    assert graphkiln.compile("m.onnx", "out").summary.verdict == "verified"


@pytest.mark.parametrize("place", ["initializer", "constant", "function", "sparse"])
@pytest.mark.parametrize("location", ["../secret", "a/../../secret", "..\\secret", "ABSOLUTE"])
def test_a_path_may_not_leave_the_folder(tmp_path, location, place):
    (tmp_path / "secret").write_bytes(WEIGHTS.tobytes())
    location = str(tmp_path / "secret") if location == "ABSOLUTE" else location
    model = model_at(tmp_path / "in" / "m.onnx", location, place)
    assert "outside the model's folder" in refusal(model, tmp_path / "out")


def test_a_link_may_not_leave_the_folder(tmp_path):
    (tmp_path / "secret").write_bytes(WEIGHTS.tobytes())
    model = model_at(tmp_path / "in" / "m.onnx", "m.data")
    (tmp_path / "in" / "m.data").symlink_to(tmp_path / "secret")
    assert "links to a place outside" in refusal(model, tmp_path / "out")


def test_the_links_of_a_download_cache_are_followed(tmp_path):
    model_at(tmp_path / "blobs" / "1f", "m.data")
    (tmp_path / "blobs" / "2e").write_bytes(WEIGHTS.tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "m.onnx").symlink_to("../blobs/1f")
    (tmp_path / "snapshot" / "m.data").symlink_to("../blobs/2e")
    report = graphkiln.compile(tmp_path / "snapshot" / "m.onnx", tmp_path / "out")
    assert report.summary.verdict == "verified"


def test_missing_data_is_named(tmp_path):
    message = refusal(model_at(tmp_path / "m.onnx", "m.data"), tmp_path / "out")
    assert "'m.data' of tensor 'w' is missing" in message


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"offset": 1}, "'m.data' is truncated"),
        ({"offset": -4}, "does not fit"),
        ({"offset": "soon"}, "does not fit"),
        ({"length": 8}, "does not fit"),
    ],
)
def test_a_wrong_span_is_refused(tmp_path, entries, cause):
    (tmp_path / "m.data").write_bytes(WEIGHTS.tobytes())
    assert cause in refusal(model_at(tmp_path / "m.onnx", "m.data", **entries), tmp_path / "out")


def test_data_that_is_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "m.data").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    assert "Git LFS pointer" in refusal(model_at(tmp_path / "m.onnx", "m.data"), tmp_path / "out")


def test_the_original_data_is_never_overwritten(tmp_path):
    model = model_at(tmp_path / "m.onnx", "out.onnx.data")
    (tmp_path / "out.onnx.data").write_bytes(b"x" * 64 + WEIGHTS.tobytes())
    with pytest.raises(graphkiln.GraphkilnError, match="the model itself needs it"):
        graphkiln.compile(model, tmp_path / "out.onnx", verify=False)
    assert (tmp_path / "out.onnx.data").read_bytes().startswith(b"x" * 64)


def test_a_data_file_is_replaced_only_with_its_own_model(tmp_path):
    model = model_at(tmp_path / "m.onnx", "m.data")
    (tmp_path / "m.data").write_bytes(WEIGHTS.tobytes())
    for _ in range(2):
        graphkiln.compile(model, tmp_path / "out.onnx", verify=False)
    (tmp_path / "other.onnx.data").write_text("mine")
    with pytest.raises(graphkiln.GraphkilnError, match=r"not the data of other\.onnx"):
        graphkiln.compile(model, tmp_path / "other.onnx", verify=False)
    assert (tmp_path / "other.onnx.data").read_text() == "mine"


@pytest.mark.parametrize("of", ["file", "tensor"])
def test_data_must_match_its_checksum(tmp_path, of):
    text = "g (float[300] x) => (float[300] y) { t = Mul (x, a) y = Add (t, b) }"
    model = parse(text, a=normal(300), b=normal(300, seed=1))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    data = (tmp_path / "m.data").read_bytes()
    for index, tensor in enumerate(model.graph.initializer):
        covered = data if of == "file" else data[1200 * index :][:1200]
        tensor.external_data.add(key="checksum", value=hashlib.sha1(covered).hexdigest().upper())
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert graphkiln.compile(tmp_path / "m.onnx", tmp_path / "o.onnx").summary.verdict == "verified"
    (tmp_path / "m.data").write_bytes(data[:-1] + b"\0")
    with pytest.raises(graphkiln.GraphkilnError, match=r"'m\.data'.* fails its checksum") as caught:
        graphkiln.compile(tmp_path / "m.onnx", tmp_path / "o.onnx", verify=False)
    assert caught.value.code == "invalid_model"
