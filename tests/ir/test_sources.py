"""Models as people have them."""

import io
import json
import pickle
import zipfile

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln import GraphkilnError
from graphkiln.ir import sources
from tests.service import models

X = np.ones((2, 4), "f")
TEXT = """<ir_version: 9, opset_import: ["" : 17]>
g (float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }"""


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def lay_out(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def output_of(model, tmp_path):
    assert graphkiln.compile(model, tmp_path / "out").summary.verdict == "verified"
    return graphkiln.load_session(tmp_path / "out").run(None, {"x": X})[0]


def refusal(model, tmp_path):
    with pytest.raises(GraphkilnError) as caught:
        graphkiln.compile(model, tmp_path / "out")
    assert caught.value.code == "invalid_model"
    return caught.value.message


@pytest.mark.parametrize("form", ["folder", "zip", "windows zip", "unmarked zip"])
def test_a_folder_or_zip_with_data(tmp_path, form):
    files = {
        "mon modèle/onnx/Net.ONNX": models.external("poids é.bin"),
        "mon modèle/onnx/poids é.bin": models.WEIGHTS.tobytes(),
        "mon modèle/onnx/older/model.onnx": b"deeper",
        "__MACOSX/Net.onnx": b"resource fork",
        "._Net.onnx": b"resource fork",
    }
    given = tmp_path / "given"
    if form == "folder":
        lay_out(given, files)
    elif form == "unmarked zip":
        data = zipped({name.replace("é", "@@").replace("è", "e"): c for name, c in files.items()})
        given.write_bytes(data.replace(b"poids @@", "poids é".encode()))
    else:
        slash = "\\" if form == "windows zip" else "/"
        given.write_bytes(zipped({name.replace("/", slash): c for name, c in files.items()}))
    np.testing.assert_allclose(output_of(given, tmp_path), X @ models.WEIGHTS, rtol=1e-5)


def test_a_hugging_face_cache(tmp_path):
    repo = lay_out(
        tmp_path / "models--a--b",
        {"blobs/1": models.external("model.onnx_data"), "blobs/2": models.WEIGHTS.tobytes()},
    )
    (folder := repo / "snapshots/abc/onnx").mkdir(parents=True)
    for name, blob in {"model.onnx": 1, "model.onnx_data": 2, "model_int8.onnx": 2}.items():
        (folder / name).symlink_to(f"../../../blobs/{blob}")
    np.testing.assert_allclose(output_of(repo, tmp_path), X @ models.WEIGHTS, rtol=1e-5)


def test_a_choice_is_never_guessed(tmp_path):
    folder = lay_out(tmp_path / "two", {"m_int8.onnx": b"", "m_fp16.onnx": b""})
    assert "give one of them: 'm_fp16.onnx', 'm_int8.onnx'" in refusal(folder, tmp_path)


def test_a_zip_stays_in_its_folder_and_within_its_limit(tmp_path):
    (given := tmp_path / "m.zip").write_bytes(zipped({"../../m.onnx": bytes(1000)}))
    (work := tmp_path / "work").mkdir()
    with sources.opened(given, work) as model:
        assert model.resolve().is_relative_to(work)
    with pytest.raises(GraphkilnError, match="1,000 bytes"), sources.opened(given, work, 999):
        pass
    assert sorted(tmp_path.rglob("*")) == [given, work]
    given.write_bytes(given.read_bytes()[:-10])
    assert "cannot be unpacked" in refusal(given, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("syntax", ["onnxtxt", "textproto", "json"])
def test_text_under_any_name(tmp_path, syntax, encoding):
    text = f"# A note.\n{TEXT}"
    if syntax != "onnxtxt":
        text = (
            onnx.serialization.registry.get(syntax)
            .serialize_proto(onnx.parser.parse_model(TEXT))
            .decode()
        )
    (tmp_path / "model.onnx").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    np.testing.assert_array_equal(output_of(tmp_path / "model.onnx", tmp_path), -X)


HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
GRAPH_DEF = b"\x0a\x10\x0a\x01x\x12\x0bPlaceholder"


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("m.pt", zipped({"m/data.pkl": b"", "m/version": b"3"}), "torch.onnx.export"),
        (
            "pytorch_model.bin",
            pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps("x" * 50, 2),
            "PyTorch",
        ),
        ("model.safetensors", len(HEADER).to_bytes(8, "little") + HEADER + bytes(4), "no graph"),
        (
            "saved_model.pb",
            b"\x08\x01\x12\x14\x12\x12" + GRAPH_DEF,
            "tf2onnx.convert --saved-model",
        ),
        ("frozen.pb", GRAPH_DEF, "tf2onnx.convert --graphdef"),
        ("m.h5", b"\x89HDF\r\n\x1a\n" + bytes(50), "Keras"),
        ("m.keras", zipped({"config.json": b"{}", "model.weights.h5": b""}), "Keras"),
        ("m.tflite", b"\x1c\0\0\0TFL3" + bytes(50), "--tflite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_framework_is_recognised(tmp_path, name, content, advice):
    folder = lay_out(tmp_path / "folder", {name: content})
    (tmp_path / "renamed.onnx").write_bytes(content)
    for given in (folder / name, folder, tmp_path / "renamed.onnx"):
        assert advice in refusal(given, tmp_path)
