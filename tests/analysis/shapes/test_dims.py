import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln.analysis.shapes import dims

n, m = dims.atom("axis", "n"), dims.atom("axis", "m")
data = dims.atom("element", "data", is_size=False)


def test_equal_polynomials_have_one_form():
    assert (n + 1) * (m - 1) == n * m - n + m - 1
    assert n + 2 - n == 2
    assert n != m


def test_division_cancels_only_what_divides_exactly():
    assert dims.quotient(6 * n * m, 2 * m) == 3 * n
    assert dims.quotient(3 * n, 2) * 2 != 3 * n
    assert dims.quotient(-7, 2) == -3


def test_either_of_two_unknown_sizes_may_be_the_one_that_is_broadcast():
    both = dims.broadcast(n, m)
    assert both not in (n, m)
    assert dims.broadcast(m, both) == both
    assert dims.broadcast(n, 3) == 3


@pytest.mark.parametrize(
    ("dim", "fits"),
    [
        (n, True),
        (dims.minimum(n, 512), True),
        (2**31, False),
        (n * m, False),
        (dims.maximum(data, 0), False),
        (dims.maximum(n * m, 1), False),
    ],
    ids=range(6),
)
def test_only_a_length_is_sure_to_fit_32_bits(dim, fits):
    assert dims.fits_32_bits(dim) is fits


small = st.integers(-3, 3)


@settings(derandomize=True, deadline=None)
@given(small, small, small, small, small)
def test_a_claimed_lower_bound_holds_for_all_sizes(a, b, c, d, bound):
    def polynomial(n, m, data):
        return a * n * m + b * n + c * data + d

    values = [polynomial(i, j, k) for i in (0, 1, 99) for j in (0, 99) for k in (-999, 999)]
    assert dims.at_least(polynomial(n, m, data), bound) == (min(values) >= bound)
