import numpy as np
import pytest

import graphkiln
from graphkiln.verification.compare import Tolerance, compare
from tests.graphs import normal, write

X = normal(1000)


def passes(want, got, perturbed=(), **given):
    return not any(each.fault for each in compare(want, got, perturbed, Tolerance(**given)))


@pytest.mark.parametrize("scale", [1e-9, 1e-3, 1, 1e6])
def test_the_tolerance_follows_the_size_of_the_output(scale):
    want = X * np.float32(scale)
    assert passes(want, want * np.float32(1 + 2e-5))
    assert not passes(want, want * np.float32(1.5))


def test_a_huge_element_excuses_no_other():
    want = np.float32([-3e38, 1, 2])
    perturbed = [np.nextafter(want, 0)]
    assert not passes(want, np.float32([-3e38, 1, 2.01]), perturbed)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_must_match(odd):
    with_odd, plain = np.float32([odd, 1]), np.float32([0, 1])
    assert passes(with_odd, with_odd.copy())
    assert not passes(with_odd, plain)
    assert not passes(plain, with_odd)
    assert not passes(np.float32([np.inf]), np.float32([-np.inf]))


def test_noise_widens_the_tolerance_by_its_own_size():
    perturbed = [X + normal(1000, seed=1) / 100]
    assert not passes(X, X + normal(1000, seed=2) / 100)
    assert passes(X, X + normal(1000, seed=2) / 100, perturbed)
    assert not passes(X, X + normal(1000, seed=2) / 5, perturbed)


def test_one_noisy_element_excuses_no_error_in_all():
    perturbed = X.copy()
    perturbed[0] += 0.1
    assert not passes(X, X + np.float32(0.05), [perturbed])


def test_a_given_tolerance_is_taken_as_it_is():
    off = X + np.float32(0.01)
    assert passes(X, off, atol=0.02)
    assert not passes(X, off, [X + np.float32(0.01)], atol=0.005)
    assert not passes(X, np.nextafter(X, 9), rtol=0, atol=0)


def test_types_shapes_and_integers_are_exact():
    big = np.int64([2**53 + 1] * 100)
    assert not passes(big, big - np.arange(100) // 99)
    assert not passes(X, X.astype(np.float64))
    assert not passes(X[:1], X[:1].reshape(1, 1))


def test_sequences_and_maps_are_compared_inside():
    assert passes([{"a": 0.5}, X], [{"a": 0.5000001}, X])
    assert not passes([{"a": 0.5}], [{"a": 0.6}])
    assert not passes([{"a": 0.5}], [{"b": 0.5}])
    assert not passes([X], [X, X])
    assert not passes(None, X)


def test_the_report_gives_each_outputs_error_and_tolerance(tmp_path):
    text = (
        "g (float[8] x) => (float[8] y, float[8] z) <float k = {%s}> { y = Add (x, k) z = Neg (x) }"
    )
    a, b = write(tmp_path / "a.onnx", text % 1), write(tmp_path / "b.onnx", text % 1.25)
    result = graphkiln.verify(a, b, samples=[{"x": np.ones(8, np.float32)}], num_tests=2)
    y, z = result.outputs
    assert (bool(result), result.samples, result.generated) == (False, 1, 2)
    assert (y.passed, y.max_abs_error, y.rtol) == (False, pytest.approx(0.25, rel=1e-5), 1e-4)
    assert y.max_rel_error >= 0.125
    assert (z.passed, z.max_abs_error) == (True, 0)
    assert result.reason.endswith("the first tensor that diverges is 'y'")
    assert graphkiln.verify(a, b, atol=0.3)


def test_an_output_that_is_all_nan_proves_nothing(tmp_path):
    text = "g (float[4] x) => (float[4] y) { z = Sub (x, x) y = Div (z, z) }"
    result = graphkiln.verify(*[write(tmp_path / "m.onnx", text)] * 2)
    assert (result.verdict, "'y' is all NaN" in result.reason) == ("unverified", True)


def test_the_noise_floor_comes_from_the_weights(tmp_path):
    """Sums that cancel are right in any order, though the orders differ far beyond rounding."""
    weights = {"w": np.concatenate([normal(512, 16), -normal(512, 16)]) * 1000}
    head = "g (float[4,512] x) => (float[4,16] y) <int64[2] twice = {1, 2}> {"
    whole = head + "t = Tile (x, twice) p = MatMul (t, w) y = Add (p, b) }"
    a = write(tmp_path / "a.onnx", whole, b=normal(16) * 5, **weights)
    exact = "g (float[4,512] x) => (float[4,16] y) { p = MatMul (x, w) y = Add (p, b) }"
    zeros = np.zeros((512, 16), np.float32)
    right = write(tmp_path / "b.onnx", exact, w=zeros, b=normal(16) * 5)
    wrong = write(tmp_path / "c.onnx", exact, w=zeros, b=normal(16) * 5 + 1)
    result = graphkiln.verify(a, right)
    assert result.verdict == "verified"
    assert result.outputs[0].noise_floor > 1e-3
    assert graphkiln.verify(a, wrong).verdict == "different"


RANDOM = """g (float[64] x) => (float[64] y) {{ {padding}
    a = RandomNormalLike (x) b = RandomUniformLike <high = {high}> (x)
    s = Add (a, b) y = Add (s, x) }}"""


def test_random_models_are_compared_on_the_same_draws(tmp_path):
    a = write(tmp_path / "a.onnx", RANDOM.format(padding="unused = Neg (x)", high=1.0))
    renamed = RANDOM.replace(" a ", " p ").replace(" b ", " q ").replace("(a, b)", "(p, q)")
    same = write(tmp_path / "b.onnx", renamed.format(padding="", high=1.0))
    other = write(tmp_path / "c.onnx", RANDOM.format(padding="", high=1.01))
    assert graphkiln.verify(a, same).verdict == "verified"
    assert graphkiln.verify(a, other).verdict == "different"


def test_a_random_model_is_verified_and_stays_random(tmp_path):
    model = write(tmp_path / "a.onnx", RANDOM.format(padding="", high=1.0))
    report = graphkiln.compile(model, tmp_path / "out")
    assert (report.summary.verdict, report.blamed) == ("verified", [])
    for name in ("model.onnx", "session/model.onnx"):
        assert b"seed" not in (tmp_path / "out" / name).read_bytes()


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ("g (float[2] x) => (float[2] z) { z = Neg (x) }", "has no output 'y'"),
        ("g (float[2] v) => (float[2] y) { y = Neg (v) }", "has no input 'x'"),
        ("g (float[2] x, float[2] k) => (float[2] y) { y = Neg (x) }", "needs a further input"),
        ("g (float[3] x) => (float[3] y) { y = Neg (x) }", "does not run"),
    ],
)
def test_another_interface_is_a_difference(tmp_path, other, cause):
    a = write(tmp_path / "a.onnx", "g (float[2] x) => (float[2] y) { y = Neg (x) }")
    result = graphkiln.verify(a, write(tmp_path / "b.onnx", other))
    assert (result.verdict, cause in result.reason) == ("different", True)
