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


@pytest.mark.parametrize(
    "spell",
    [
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
    assert (result.verdict, result.samples, result.generated) == ("different", 1, 0)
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
        ({"z": [1]}, "no input 'z'; the inputs are 'x:0', 'k'"),
        ({"x:0": np.zeros((1, 2))}, "'x:0' is float64, but the model takes float32"),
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


def test_a_file_that_is_no_sample_is_named(tmp_path):
    model = write(tmp_path / "m.onnx", PLAIN)
    np.savez(tmp_path / "pickled.npz", k=np.array([{}]))
    (tmp_path / "broken.npy").write_text("no")
    for sample, cause in [
        (tmp_path / "absent.npz", "no such file"),
        (model, "not an .npz file"),
        (tmp_path / "pickled.npz", "cannot be read"),
        (f"k:{tmp_path}/broken.npy", "not a readable .npy"),
        (tmp_path, "no input_0.pb"),
    ]:
        with pytest.raises(graphkiln.GraphkilnError, match=cause) as caught:
            graphkiln.verify(model, model, samples=[sample])
        assert caught.value.code == "invalid_sample"
