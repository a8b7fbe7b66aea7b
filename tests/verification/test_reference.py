"""Samples add to generated inputs, and a verdict says no more than the tests have shown."""

import numpy as np
import pytest

import graphkiln
from tests.graphs import normal, write

ROWS = "g (float[N,4] x) => (float[N,4] y) {{ y = {} (x) }}"
QUICK = {"measure": False, "native": False}


def test_a_sample_does_not_replace_generated_inputs(tmp_path):
    a, b = (write(tmp_path / f"{kind}.onnx", ROWS.format(kind)) for kind in ("Relu", "Abs"))
    for sample in (np.ones((2, 4), np.float32), np.ones((0, 4), np.float32)):
        result = graphkiln.verify(a, b, samples=[{"x": sample}])
        assert (result.verdict, result.samples) == ("different", 1)
        assert "generated input" in result.reason


# Inference cannot follow a size through floats, so only a sample shows that it must be 7091.
PARTICULAR = """g (float[N] x) => (float[?,?] y) <float[2] f = {{7, 1013}}> {{
    m = ReduceMax (x) z = Sub (m, m) s = Add (f, z) t = Cast <to = 7> (s)
    r = Reshape (x, t) y = {} (r) }}"""


def test_a_sample_teaches_sizes_that_nothing_else_shows(tmp_path):
    a, b = (write(tmp_path / f"{kind}.onnx", PARTICULAR.format(kind)) for kind in ("Relu", "Abs"))
    alone = graphkiln.verify(a, b)
    assert alone.verdict == "unverified"
    assert "no generated input runs; give a sample" in alone.reason
    taught = graphkiln.verify(a, b, samples=[{"x": np.ones(7091, np.float32)}])
    assert taught.verdict == "different"
    assert "generated input" in taught.reason


def test_an_empty_sample_is_no_evidence(tmp_path):
    text = """g (float[N] x, float[M] none) => (float[?] y) {
        m = ReduceMax (x) z = Sub (m, m) t = Cast <to = 7> (z)
        r = Reshape <allowzero = 1> (none, t) y = Neg (r) }"""
    model = write(tmp_path / "m.onnx", text)
    sample = {"x": normal(3), "none": normal(0)}
    summary = graphkiln.compile(model, tmp_path / "out", samples=[sample], **QUICK).summary
    assert summary.verdict == "unverified"
    assert "output 'y' is empty" in summary.reason


@pytest.mark.parametrize("element", ["bfloat16", "float8e4m3fn", "int4", "uint4"])
def test_types_that_numpy_lacks_are_compared(tmp_path, element):
    to = {"bfloat16": 16, "float8e4m3fn": 17, "int4": 22, "uint4": 21}[element]
    text = f"""g ({element}[N,6] x) => ({element}[N,6] y) {{
        wide = Cast <to = 1> (x) t = %s (wide) y = Cast <to = {to}> (t) }}"""
    a, b = (write(tmp_path / f"{k}.onnx", text % k, opset=21) for k in ("Abs", "Sign"))
    assert graphkiln.compile(a, tmp_path / "out", native=False).summary.verdict == "verified"
    assert graphkiln.verify(a, b).verdict == "different"


@pytest.mark.parametrize("option", ["input_shapes", "test_shapes"])
@pytest.mark.parametrize("tail", ["y = MatMul (x, w)", "g = Gather <axis = 1> (x, i) y = Neg (g)"])
def test_shapes_at_which_the_original_fails_are_an_error(tmp_path, option, tail):
    text = f"g (float[N,F] x) => (float[N,2] y) <int64[2] i = {{0, 7}}> {{ {tail} }}"
    model = write(tmp_path / "m.onnx", text, w=normal(8, 2))
    with pytest.raises(graphkiln.GraphkilnError) as caught:
        graphkiln.compile(model, tmp_path / "out", **{option: {"x": [1, 5]}})
    assert caught.value.code == "invalid_options"
    assert f"{option}: the original model fails at x:1,5" in str(caught.value)
    assert str(tmp_path) not in str(caught.value)
