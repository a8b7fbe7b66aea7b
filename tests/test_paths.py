import pytest

from graphkiln.paths import find_fault


def test_ordinary_paths_pass():
    assert find_fault(["m.onnx.data", "a/b/c", "a/d", "é 1", "..a", "onnx::MatMul_12"]) is None


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["/etc/w"], "absolute"),
        (["C:/w"], "absolute"),
        ([".."], "leaves"),
        (["a/../../w"], "leaves"),
        (["..\\w"], "backslash"),
        (["a\0b"], "control"),
        (["a\x1b[2J"], "control"),
        (["\udcff"], "not valid text"),
        ([""], "empty"),
        (["a//b"], "empty"),
        (["a/"], "empty"),
        (["./a"], "'.'"),
        (["é" * 128], "255 bytes"),
        (["a/" * 300 + "a"], "512 bytes"),
        (["a", "a"], "twice"),
        (["a/b/c", "a/b"], "both a file and a folder"),
    ],
)
def test_a_fault_is_named_in_printable_text(paths, cause):
    fault = find_fault(paths)
    assert cause in fault
    assert fault.isprintable()
