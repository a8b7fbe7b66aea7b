"""`verify` with an error budget."""

import numpy as np
import pytest

import graphkiln
from tests.cli.test_commands import graphkiln as command
from tests.graphs import normal, write

TEXT = "g (float[n,4] x) => (float[n,4] y, float[n,4] z) { y = Mul(x, k)  z = Neg(x) }"
SAMPLES = [{"x": normal(3, 4)}]


@pytest.fixture
def pair(tmp_path):
    """The second's `y` is a tenth larger."""
    factors = {"a.onnx": 1, "b.onnx": 1.1}
    return [write(tmp_path / name, TEXT, k=np.float32(k)) for name, k in factors.items()]


def test_the_budget_and_the_metric_decide(pair):
    within = graphkiln.verify(*pair, samples=SAMPLES, max_error=0.11)
    assert (bool(within), within.verdict) == (True, "approximate")
    assert (within.samples, within.generated) == (1, 0)
    assert [each.error for each in within.errors] == pytest.approx([0.1, 0], abs=1e-6)
    beyond = graphkiln.verify(*pair, samples=SAMPLES, max_error=0.09)
    assert (bool(beyond), beyond.verdict) == (False, "different")
    assert [each.passed for each in beyond.errors] == [False, True]
    assert graphkiln.verify(*pair, samples=SAMPLES, max_error=1e-9, error_metric=["y:cosine"])


def test_without_samples_it_says_what_it_used(pair):
    result = graphkiln.verify(*pair, max_error=0.11, num_tests=2)
    assert (result.verdict, result.samples, result.generated) == ("approximate", 0, 2)
    assert "on generated inputs only" in result.reason


def test_outputs_of_zeros_prove_nothing(pair):
    result = graphkiln.verify(*pair, samples=[{"x": np.zeros((1, 4), "f")}], max_error=0.01)
    assert (bool(result), result.verdict) == (False, "unverified")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"error_metric": ["kl"]}, "error_metric needs max_error"),
        ({"max_error": 0}, "greater than 0"),
        ({"max_error": 0.1, "atol": 1}, "atol has no effect with max_error"),
        ({"max_error": 0.1, "num_tests": 2, "samples": SAMPLES}, "the samples decide"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused(pair, given, cause):
    with pytest.raises(graphkiln.GraphkilnError, match=cause):
        graphkiln.verify(*pair, **given)


def test_a_pipeline_checks_a_bundle(pair, tmp_path):
    graphkiln.compile(pair[1], tmp_path / "out", native=False, measure=False)
    np.savez(tmp_path / "s.npz", **SAMPLES[0])
    flags = "--sample", tmp_path / "s.npz", "--max-error", "11%", "--error-metric", "z:top1"
    done = command("verify", pair[0], tmp_path / "out", *flags)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "y  ok: l2 error 0.1, allowed 0.11",
        "z  ok: top1 error 0, allowed 0.11",
        "approximate: the l2 error of 'y' is 0.1 on the samples, within the 0.11 allowed",
    ]
