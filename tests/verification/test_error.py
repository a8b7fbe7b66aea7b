import numpy as np
import pytest

from graphkiln.verification.error import relative_error

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("expected", "actual", "error"),
    [
        ([3.0, 4.0], [3.0, 4.5], 0.1),
        ([3.0, 4.0, -INF, NAN], [3.0, 4.5, -INF, NAN], 0.1),
        ([3e200, 4e200], [3e200, 4.5e200], 0.1),
        ([3.0, 4.0], [3.0, NAN], INF),
        ([3.0, -INF], [3.0, 0.0], INF),
        ([3.0, 4.0], [3.0], INF),
        ([0.0], [0.0], 0),
        ([0.0], [1e-9], INF),
        ([], [], 0),
        ([900, 7, 7, 7], [901, 7, 7, 7], 0.25),
        (["a", "b"], ["a", "c"], 0.5),
    ],
)
def test_one_output(expected, actual, error):
    assert relative_error([np.array(expected)], [np.array(actual)]) == pytest.approx(error)


def test_a_large_output_does_not_hide_a_small_one():
    large, small = np.full(100, 1e6), np.ones(2)
    assert relative_error([large, small], [large, 1.5 * small]) == pytest.approx(0.5)


def test_sequences_and_maps():
    expected, actual = [[{"a": 3.0, "b": 4.0}]], [[{"b": 4.5, "a": 3.0}]]
    assert relative_error(expected, actual) == pytest.approx(0.1)
    assert relative_error(expected, [[]]) == INF
