"""What a Where, a Slice or a window does only for some inputs is tested, or said not to be."""

import numpy as np
import pytest

import graphkiln
from tests.graphs import normal, write

HEAD = """g (float[N,4] x, bool a, bool b, bool c) => (float[?,?] y) <int64 zero = {0},
    int64 one = {1}, int64 k = {100}, int64[1] start = {0},
    float far = {100000}, float odd = {1234.567}>"""
LENGTH = "s = Shape (x) n = Gather (s, zero)"

PAIRS = {
    "a size": f"{LENGTH} g = Greater (n, k) t = Tanh (x) y = Where (g, t, x)",
    "positions": f"""{LENGTH} r = Range (zero, n, one) p = Unsqueeze (r, start) q = Transpose (p)
        g = Greater (q, k) t = Tanh (x) y = Where (g, t, x)""",
    "flags": "n = Not (b) d = And (a, n) g = And (d, c) t = Tanh (x) y = Where (g, t, x)",
    "a sum": "s = ReduceSum (x) g = Greater (s, far) t = Tanh (x) y = Where (g, t, x)",
}


def verdict(tmp_path, body, old, new, first={}, second={}):  # noqa: B006
    a = write(tmp_path / "a.onnx", f"{HEAD} {{ {body} }}", **first)
    b = write(tmp_path / "b.onnx", f"{HEAD} {{ {body.replace(old, new)} }}", **first | second)
    assert graphkiln.verify(a, a).verdict == "verified"
    return graphkiln.verify(a, b).verdict


@pytest.mark.parametrize("name", PAIRS)
def test_a_rare_side_is_selected(tmp_path, name):
    assert verdict(tmp_path, PAIRS[name], "Tanh", "Neg") == "different"


@pytest.mark.parametrize(
    ("body", "shape"),
    [("y = Slice (x, start, end)", [1]), ("t = Transpose (x) y = Trilu <upper = 0> (t, end)", [])],
)
def test_an_input_is_longer_than_a_window(tmp_path, body, shape):
    ends = ({"end": np.full(shape, size)} for size in (256, 128))
    assert verdict(tmp_path, body, "", "", *ends) == "different"


def test_a_table_of_positions_is_read_to_its_end(tmp_path):
    body = "n = Shape <end = 1> (x) p = Slice (t, start, n) y = Add (x, p)"
    table = normal(200, 4)
    tables = {"t": table}, {"t": np.concatenate([table[:-1], table[:1]])}
    assert verdict(tmp_path, body, "", "", *tables) == "different"


def test_a_side_that_nothing_selects_is_named(tmp_path):
    body = "s = ReduceSum (x) g = Equal (s, odd) e = Erf (x) [rare] t = Neg (e) y = Where (g, t, x)"
    model = write(tmp_path / "a.onnx", f"{HEAD} {{ {body} }}")
    result = graphkiln.verify(model, model)
    assert (result.verdict, len(result.unreached[0].nodes)) == ("unverified", 2)
    assert "no test selects the true side of" in result.reason
    flags = dict.fromkeys("abc", np.array(True))
    sample = {"x": np.float32([[1234.567, 0, 0, 0]]), **flags}
    assert graphkiln.verify(model, model, samples=[sample]).verdict == "verified"


def test_text_that_is_read_as_a_number_is_one(tmp_path):
    text = "g (string[N] x) => (float[N] y) { f = Cast <to = 1> (x) y = Tanh (f) }"
    model = write(tmp_path / "a.onnx", text)
    assert graphkiln.verify(model, model).verdict == "verified"
