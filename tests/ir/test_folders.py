"""Which files of a folder are its graphs, and which go along with them."""

import os

import pytest

from graphkiln import GraphkilnError
from graphkiln.ir.folders import Folder
from tests.graphs import write


def read(root, names):
    for name in names.split():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".onnx"):
            write(path, "g (float[2] x) => (float[2] y) { y = Neg(x) }")
        else:
            path.write_text('{"format_version": 2}')
    return Folder.read(root, root)


@pytest.mark.parametrize(
    ("names", "graphs"),
    [
        ("model.onnx model_quantized.onnx other.onnx", "model"),
        ("net.onnx net_fp16.onnx net.quant.onnx net-int8.onnx net_O3.onnx", "net"),
        ("a.onnx a_qint8_avx512_vnni.onnx b.onnx b_q4f16.onnx b_merged.onnx", "a b b_merged"),
        ("onnx/a_quantized.onnx onnx/b_quantized.onnx onnx/old/c.onnx", "a_quantized b_quantized"),
        ("unet/model.onnx vae/model.onnx vae/model_fp16.onnx", "unet vae"),
        ("onnx/model.onnx out/model.onnx out/manifest.json", "model"),
        ("out/model.onnx out/manifest.json", "model"),
    ],
)
def test_variants_and_earlier_bundles_are_no_parts(tmp_path, names, graphs):
    assert list(read(tmp_path, names).graphs) == graphs.split()


@pytest.mark.parametrize(
    "names", ["model_fp16.onnx model_int8.onnx", "fp16/model.onnx int8/model.onnx"]
)
def test_the_user_chooses_among_variants_alone(tmp_path, names):
    with pytest.raises(GraphkilnError, match="holds 2 models; give one of them"):
        read(tmp_path, names)


def test_other_formats_samples_and_hidden_files_stay_behind(tmp_path):
    kept = "config.json merges.txt voice.bin 2_Dense/config.json 2_Dense/model.safetensors"
    left = "model.safetensors pytorch_model.bin openvino/openvino_model.xml a.npz .env .git/HEAD"
    folder = read(
        tmp_path, f"onnx/model.onnx onnx/model_q4.onnx onnx/model_q4.onnx_data {kept} {left}"
    )
    assert list(map(folder.place, folder.carried)) == kept.split()
    assert not folder.warnings


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        ("model.onnx config.json taxes.pdf", "config.json"),
        ("a.onnx b.onnx taxes.pdf labels.txt", "labels.txt"),
        ("model.onnx config.json vocab.txt notes.txt", "config.json notes.txt vocab.txt"),
    ],
)
def test_what_may_be_private_stays_behind(tmp_path, names, kept):
    private = "credentials.json id_rsa prod.env data/customers.csv venv/lib/config.json"
    folder = read(tmp_path, f"{names} {private}")
    assert list(map(folder.place, folder.carried)) == kept.split()
    assert all(repr(name) in " ".join(folder.warnings) for name in private.split())


def test_a_graph_that_is_no_variant_is_not_left_out_in_silence(tmp_path):
    folder = read(tmp_path, "config.json model.onnx model_w8a8.onnx vision.onnx")
    assert folder.warnings == ["not compiled: 'vision.onnx'"]


def test_odd_names_do_not_stop_a_compile(tmp_path):
    for name in ("Icon\r", "a\\b", os.fsdecode(b"caf\xe9")):
        (tmp_path / name).touch()
    folder = read(tmp_path, "model.onnx modules.json")
    assert folder.carried == [tmp_path / "modules.json"]
    assert "a name that not every system takes" in folder.warnings[0]
    assert folder.warnings[0].isprintable()


def test_a_working_directory_gives_only_its_graph(tmp_path):
    assert read(tmp_path, "model.onnx passwords.txt src/train.py").is_plain


def test_a_link_is_followed_into_a_download_cache_and_nowhere_else(tmp_path):
    read(tmp_path, "blobs/1.onnx blobs/2 private/key snapshots/main/.token")
    root = tmp_path / "snapshots/main"
    taken = {"model.onnx": "../../blobs/1.onnx", "modules.json": "../../blobs/2"}
    left = {"a": "../../private/key", "b": ".token", "c": "c", "d": "../../private"}
    for name, target in (taken | left).items():
        (root / name).symlink_to(target)
    folder = Folder.read(root, root)
    assert folder.carried == [root / "modules.json"]
    assert [each.rpartition(": ")[2] for each in folder.warnings] == ["'a', 'b', 'c', 'd'"]
