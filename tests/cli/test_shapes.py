import pytest

from graphkiln import GraphkilnError
from graphkiln_cli.shapes import parse_shapes, spread
from tests.graphs import write


@pytest.mark.parametrize(
    ("entry", "name", "sizes"),
    [
        ("x:1,3,224,224", "x", [1, 3, 224, 224]),
        ("x:[1, 3, 224, 224]", "x", [1, 3, 224, 224]),
        ("x: (5,)", "x", [5]),
        ("1x3x224x224", "image", [1, 3, 224, 224]),
        ("[-1,3]", "image", [-1, 3]),
        ("input:0:1,3", "input:0", [1, 3]),
        ("k:[]", "k", []),
    ],
)
def test_spellings(digits, entry, name, sizes):
    assert parse_shapes("--flag", [entry], digits) == {name: sizes}


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("1,3", "the inputs are 'a', 'b'"),
        ("a:1.5", "NAME:SIZES"),
        ("a:n,3", "NAME:SIZES"),
        ("", "NAME:SIZES"),
    ],
)
def test_nothing_is_guessed(tmp_path, entry, cause):
    model = write(
        tmp_path / "m.onnx", "g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"
    )
    with pytest.raises(GraphkilnError, match=cause):
        parse_shapes("--flag", [entry], model)


def test_one_flag_takes_several_shapes_as_in_onnxsim():
    flag = "--overwrite-input-shape"
    assert spread([flag, "a:1", "b:2,3", "c:4", "m.onnx", "-o", "d:1"]) == [
        *(flag, "a:1", flag, "b:2,3", flag, "c:4", "m.onnx", "-o", "d:1")
    ]


def test_samples_may_follow_one_flag():
    assert spread(["--sample", "a.npz", "b.npz", "m"]) == [
        "--sample",
        "a.npz",
        "--sample",
        "b.npz",
        "m",
    ]


def test_zero_leaves_an_axis_as_it_is_only_under_onnxsims_flag():
    flag = "--overwrite-input-shape"
    assert spread([flag, "x0:0:10,0,0", "0:0x3"]) == [flag, "x0:0:10,-1,-1", flag, "0:-1x3"]
    assert spread([f"{flag}=1,0"]) == [f"{flag}=1,-1"]
    assert spread(["--input-shape", "past:1,0"]) == ["--input-shape", "past:1,0"]
