import json

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.files.samples import pack
from tests.graphs import normal, write

# The two models agree unless the first element of `x:0` is 12345, which only a sample will hit.
HEAD = 'g (float[N,2] "x:0", int64[1] k) => (float[N,2] y) <float magic = {12345}>'
PLAIN = HEAD + '{ g = Gather ("x:0", k) y = Add ("x:0", g) }'
SPIKED = (
    HEAD
    + """{ g = Gather ("x:0", k) s = Add ("x:0", g) e = Equal ("x:0", magic)
    y = Where (e, magic, s) }"""
)
FEED = {"x:0": np.float32([[12345, 1]]), "k": np.int64([0])}


def as_npz(folder):
    np.savez(folder / "s.npz", **FEED)
    return [folder / "s.npz"]


def as_unnamed_npz(folder):
    np.savez_compressed(folder / "s.npz", *FEED.values())
    return [str(folder / "s.npz")]


def as_npy(folder):
    for index, array in enumerate(FEED.values()):
        np.save(folder / f"a:{index}.npy", array)
    return [f"{name}:{folder}/a:{index}.npy" for index, name in enumerate(FEED)]


def as_test_data_set(folder, named=True):
    for index, (name, array) in enumerate(FEED.items()):
        tensor = onnx.numpy_helper.from_array(array, name if named else None)
        (folder / f"input_{index}.pb").write_bytes(tensor.SerializeToString())
    return [folder]


def as_folder_of_npz(folder):
    (folder / "samples").mkdir()
    as_npz(folder / "samples")
    (folder / "samples" / "._s.npz").write_text("what macOS adds")
    return [folder / "samples"]


def as_npy_named_after_inputs(folder):
    np.save(folder / "k.npy", FEED["k"])
    np.save(folder / "x_0.npy", FEED["x:0"])
    return [folder / "k.npy", folder / "x_0.npy"]


def as_folder_of_npy(folder):
    as_npy_named_after_inputs(folder)
    np.save(folder / "labels.npy", [1])
    return [folder]


def as_folder_of_numbered_npy(folder):
    for index, array in enumerate(FEED.values()):
        np.save(folder / f"input_{index}.npy", array)
    np.save(folder / "output_0.npy", [1])
    return [folder]


def as_folder_with_other_files(folder):
    np.savez(folder / "expected.npz", y=[1])
    (folder / "config.json").write_text('{"layers": 2}')
    return as_json(folder) and [folder]


def as_folder_of_test_data_sets(folder):
    (folder / "test_data_set_0").mkdir()
    as_test_data_set(folder / "test_data_set_0")
    return [folder]


def as_npz_with_other_keys(folder):
    np.savez(folder / "s.npz", **FEED, label=[3], notes=np.array([{}]))
    return [folder / "s.npz"]


def as_json(folder):
    text = json.dumps({name: array.tolist() for name, array in FEED.items()})
    (folder / "s.json").write_text(text, encoding="utf-16")
    return [folder / "s.json"]


@pytest.mark.parametrize(
    "spell",
    [
        as_folder_of_npz,
        as_npy_named_after_inputs,
        as_folder_of_npy,
        as_folder_of_numbered_npy,
        as_folder_with_other_files,
        as_folder_of_test_data_sets,
        as_npz_with_other_keys,
        as_json,
        lambda _: [{"x:0": np.float64([[12345.00001, 0.1]]), "k": np.int32([0]), "notes": {}}],
        lambda _: [{"x:0": [[12345, 1]], "k": [0.0]}],
        as_npz,
        as_unnamed_npz,
        as_npy,
        as_test_data_set,
        lambda folder: as_test_data_set(folder, named=False),
        lambda _: [FEED],
        lambda _: FEED,
        lambda _: [
            {name: array.astype(array.dtype.newbyteorder()) for name, array in FEED.items()}
        ],
    ],
)
def test_each_form_of_sample_is_what_the_models_run_on(tmp_path, spell):
    a, b = write(tmp_path / "a.onnx", PLAIN), write(tmp_path / "b.onnx", SPIKED)
    result = graphkiln.verify(a, b, samples=spell(tmp_path))
    assert (result.verdict, result.samples) == ("different", 1)
    assert "sample 1" in result.reason


def test_a_repeated_name_starts_the_next_sample(tmp_path):
    first, second = pack(as_npy(tmp_path) * 2, tmp_path)
    assert set(np.load(first)) == set(FEED)
    assert first.read_bytes() == second.read_bytes()


def test_text_samples_are_accepted(tmp_path):
    model = write(tmp_path / "m.onnx", "g (string[2] x) => (string[2] y) { y = Identity (x) }")
    assert graphkiln.verify(model, model, samples=[{"x": np.array(["é", ""], dtype=object)}])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"k": None}, "input 'k' is missing"),
        ({"k": None, "z": [1]}, "it holds 'x:0', 'z', and the inputs are 'x:0', 'k'"),
        ({"x:0": None, "x0": [[1, 2]]}, "no input 'x0'; did you mean 'x:0'"),
        ({"x:0": [[1, 1e300]]}, r"takes float32, which cannot hold its value 1e\+300"),
        ({"k": [0.5]}, "is float64, but the model takes int64, which cannot hold its value 0.5"),
        ({"k": [np.nan]}, "cannot hold its value nan"),
        ({"k": np.uint64([2**64 - 1])}, "cannot hold its value 18446744073709551615"),
        ({"k": ["0"]}, "'k' is text, but the model takes int64"),
        ({"x:0": normal(1, 3)}, r"shape \[1, 3\], but the model takes \[N, 2\]"),
        ({"x:0": normal(2)}, r"shape \[2\], but"),
        ({"k": np.int64([7])}, "the original model fails on it"),
        ({"k": [{}]}, "not an array of numbers or text"),
    ],
)
def test_a_sample_that_does_not_fit_is_named(tmp_path, change, cause):
    sample = {name: array for name, array in (FEED | change).items() if array is not None}
    with pytest.raises(graphkiln.GraphkilnError, match=f"sample 2: .*{cause}") as caught:
        graphkiln.compile(write(tmp_path / "m.onnx", PLAIN), tmp_path / "o", samples=[FEED, sample])
    assert caught.value.code == "invalid_sample"
    assert not (tmp_path / "o").exists()


def test_a_file_that_is_no_sample_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = write(tmp_path / "m.onnx", PLAIN)
    np.savez("good.npz", **FEED)
    np.savez("pandas.npz", **FEED | {"k": np.array(["a"], object)})
    np.savez("fails.npz", **FEED | {"k": [7]})
    np.save("objects.npy", np.array(["a"], object))
    np.save("data.npy", FEED["x:0"])
    (tmp_path / "header.npy").write_bytes((tmp_path / "data.npy").read_bytes().replace(b"}", b"("))
    (tmp_path / "broken.npy").write_text("no")
    (tmp_path / "twice.json").write_text('{"k": [0], "k": [1]}')
    (tmp_path / "empty").mkdir()
    for sample, cause in [
        ("absent.npz", "no such file"),
        ("m.onnx", "not an .npz file"),
        ("pandas.npz", r"astype\(str\)"),
        ("objects.npy", r"astype\(str\)"),
        ("fails.npz", "the original model fails on it"),
        ("data.npy", "'k' is missing.*after its input"),
        ("header.npy", "not a readable .npy"),
        ("k:broken.npy", "not a readable .npy"),
        ("twice.json", "'k' is given twice"),
        ("empty", "no .npz"),
    ]:
        with pytest.raises(graphkiln.GraphkilnError, match=cause) as caught:
            graphkiln.verify(model, model, samples=["good.npz", sample])
        assert caught.value.code == "invalid_sample"
        assert repr(sample.removeprefix("k:")) in caught.value.message
        assert "good.npz" not in caught.value.message


def test_the_file_that_shows_a_difference_is_named(tmp_path):
    a, b = write(tmp_path / "a.onnx", PLAIN), write(tmp_path / "b.onnx", SPIKED)
    assert "s.npz" in graphkiln.verify(a, b, samples=as_npz(tmp_path)).reason


def test_a_folder_gives_its_samples_in_the_order_of_their_numbers(tmp_path):
    for number in (10, 2, 1):
        np.savez(tmp_path / f"{number}.npz", **FEED)
    assert [path.stem for path in pack([tmp_path], tmp_path)] == ["1", "2", "10"]
