"""Each scheme in each kind of layer, with no search to turn a faulty one down."""

import numpy as np
import pytest

from graphkiln.backend.native.reduced.schemes import FULL, SCHEMES
from tests.backend.native.image_cases import learned
from tests.backend.native.libraries import Batch, assert_same_bits, graph
from tests.backend.native.reduced.cases import ERRORS, LAYERS, Reduced, error
from tests.graphs import normal, run

DEPTH = 4096
SIGNS = np.sign(normal(DEPTH, 20, seed=3))
OTHERS = {
    # Each column is as long as it may be, and so is the row that equals it.
    "extremes": graph(f"float[n,{DEPTH}] x", "y = MatMul(x, w)", w=np.c_[SIGNS, np.abs(SIGNS)]),
    "huge": graph("float[n,64] x", "y = MatMul(x, w)", w=normal(64, 20) * np.float32(1e36)),
    "infinite": graph("float[n,8] x", "y = MatMul(x, w)", w=normal(8, 8) * np.float32("inf")),
    "residual": graph(
        "float[n,3,h,w] x",
        "a = Conv(x, u) b = Conv(a, v) s = Add(b, a) y = Relu(s)",
        u=learned(80, 3, 1, 1),
        v=learned(80, 80, 1, 1),
    ),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    batch = Batch(tmp_path_factory.mktemp("reduced"))
    models = {name: model for name, (model, _) in LAYERS.items()} | OTHERS
    return {name: Reduced.of(batch, model) for name, model in models.items()}


def runs(reduced, threads=1):
    """For each of the layer's schemes, a function from a feed to the output."""
    session = reduced.native.session(threads)
    for scheme in reduced.schemes:
        weights = reduced.weights(scheme)
        yield scheme.name, lambda feed, weights=weights: session.run(None, feed | weights)[0]


@pytest.mark.parametrize("name", LAYERS)
def test_each_scheme_has_the_error_of_its_numbers(made, name):
    model, feeds = LAYERS[name]
    wanted = [run(model, feed)[0] for feed in feeds]
    assert len(made[name].schemes) >= 3
    for scheme, output in runs(made[name]):
        errors = list(map(error, map(output, feeds), wanted))
        assert ERRORS[scheme] / 100 < max(errors) < ERRORS[scheme], scheme
    full = made[name].native.session().run(None, feeds[-1] | made[name].weights(FULL))[0]
    assert error(full, wanted[-1]) < 3e-6


@pytest.mark.parametrize("name", LAYERS)
def test_the_threads_change_no_bit(made, name):
    for (scheme, alone), (_, shared) in zip(runs(made[name]), runs(made[name], 5), strict=True):
        for feed in LAYERS[name][1]:
            assert_same_bits(alone(feed), shared(feed), scheme)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("factor", [1000, np.nan, np.inf])
def test_a_row_does_not_depend_on_its_batch(made, name, factor):
    feed = max(LAYERS[name][1], key=lambda each: each["x"][:1].size * bool(len(each["x"])))
    own = {key: array[:1] for key, array in feed.items()}
    others = {key: np.concatenate([array * np.float32(factor)] * 6) for key, array in own.items()}
    together = {key: np.concatenate([others[key], own[key]]) for key in own}
    for scheme, output in runs(made[name]):
        result = output(together)
        assert_same_bits(output(own), result[-1:], scheme)
        assert np.isfinite(result[:-1]).all() == np.isfinite(factor), scheme


@pytest.mark.parametrize("length", [140, 600])
def test_attention_does_not_depend_on_masked_keys(made, length):
    long = {"x": normal(1, 9, 20), "key": normal(1, 20, length, seed=1)}
    long |= {"value": normal(1, length, 37, seed=2), "mask": np.zeros((1, 1, length), np.float32)}
    short = {"x": long["x"], "key": long["key"][..., :11].copy()}
    short |= {"value": long["value"][:, :11].copy(), "mask": long["mask"][..., :11].copy()}
    long["mask"][..., 11:] = -1e4
    long["value"][:, 11:] *= 100
    for scheme, output in runs(made["attention"]):
        assert_same_bits(output(short), output(long), scheme)


def test_winograd_s_method_does_not_depend_on_the_size_of_the_padding(made):
    small = normal(1, 3, 3, 40)
    padded = np.pad(small, [(0, 0), (0, 20), (0, 20), (0, 0)])
    for scheme, output in runs(made["Winograd"]):
        assert_same_bits(output({"x": small}), output({"x": padded})[:, :3, :3], scheme)


@pytest.mark.parametrize("size", [1, 1e-25, 1e30])
def test_no_sum_overflows(made, size):
    rows = np.r_[SIGNS.T, -SIGNS.T, np.ones((1, DEPTH)), -np.ones((1, DEPTH)), np.eye(1, DEPTH)]
    feed = {"x": (rows * size).astype(np.float32)}
    want = rows @ np.c_[SIGNS, np.abs(SIGNS)]
    for scheme, output in runs(made["extremes"]):
        have = output(feed).astype(np.float64) / size
        assert np.abs(have - want).max() < ERRORS[scheme] * DEPTH, scheme


def test_huge_weights_do_not_overflow_in_4_bits(made):
    feed = {"x": normal(5, 64, seed=1) / 1000}
    have = dict(runs(made["huge"]))["int4"](feed)
    assert error(have / 1e33, run(OTHERS["huge"], feed)[0] / 1e33) < ERRORS["int4"]


def test_a_row_of_zeros_gives_zeros(made):
    for scheme, output in runs(made["extremes"]):
        assert not output({"x": np.zeros((2, DEPTH), np.float32)}).any(), scheme


def test_weights_for_a_cpu_without_vnni_have_seven_bits(made):
    layer = made["linear 133>70"]
    (packed,) = layer.weights(SCHEMES["int8"], largest=63).values()
    first_part = packed[16:].reshape(5, -1, 16)[:, 2:22]
    assert np.abs(np.ascontiguousarray(first_part).view(np.int8)).max() == 63


def test_a_residual_is_added_before_the_clamp(made):
    feed = {"x": normal(2, 3, 9, 11)}
    assert ".residual" in made["residual"].native.batch.code()
    for scheme, output in runs(made["residual"]):
        assert error(output(feed), run(OTHERS["residual"], feed)[0]) < ERRORS[scheme], scheme


def test_weights_that_are_not_finite_keep_their_precision(made):
    assert made["infinite"].formats.sites == {}
