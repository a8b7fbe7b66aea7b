"""The error metrics, against figures that can be worked out on paper."""

import math

import numpy as np
import pytest

from graphkiln import GraphkilnError
from graphkiln.ir.load import load
from graphkiln.verification.padding import find_masks
from graphkiln.verification.reference import Reference
from tests.graphs import normal, write

INF, NAN, LOG3 = math.inf, math.nan, math.log(3)
# KL(3/4, 1/4 || 1/2, 1/2)
KL = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
MASK = np.array([[1, 1, 1], [1, 1, 0]])


def floats(values):
    return np.array(values, np.float32)


@pytest.fixture
def reference(tmp_path):
    def made(text, feeds, *metrics, tests=0, **weights):
        model = load(write(tmp_path / "m.onnx", text, **weights), tmp_path)
        return Reference(model, tmp_path, feeds, {}, tests=tests, metrics=metrics)

    return made


@pytest.fixture
def echo(reference):
    """The reference of a model whose output, in each test, is one of `values`."""

    def made(metric, *values, operator="Identity", **others):
        def declared(name, value):
            kind = "float" if value.dtype.kind == "f" else "int64"
            return f"{kind}[{','.join(f'{name}{axis}' for axis in range(value.ndim))}] {name}"

        feeds = [{"x": floats(value), **others} for value in values]
        inputs = ", ".join(declared(*each) for each in feeds[0].items())
        text = f"g ({inputs}) => ({declared('y', feeds[0]['x'])}) {{ y = {operator}(x) }}"
        return reference(text, feeds, metric)

    return made


@pytest.mark.parametrize(
    ("metric", "want", "got", "error"),
    [
        ("l2", [[3, 4]], [[3, 4.5]], 0.1),
        ("cosine", [[1, 0], [3, 4]], [[7, 0], [4, 3]], 1 - 24 / 25),
        ("cosine", [[1, 0]], [[0, 0]], 1),
        ("cosine", [1e30, 0], [-1e30, 0], 2),
        ("cosine", [[[2, 0], [0, 2]]], [[[0, 1], [1, 0]]], 0),
        ("top1", [[1, 2], [2, 1], [0, 5], [5, 0]], [[0, 9], [1, 2], [0, 1], [1, 0]], 0.25),
        ("kl", [[LOG3, 0], [1, 1]], [[5, 5], [-2, -2]], KL / 2),
        ("kl", [[LOG3, 0, -INF]], [[0, 0, -INF]], KL),
        ("kl", [[1000 + 1, 1000]], [[1, 0]], 0),
        ("kl", [[0.75, 0.25, 0]], [[0.5, 0.5, 0]], KL),
        ("rank", [1, 2, 3, 4], [10, 30, 20, 40], 1 / 6),
        ("rank", [[1], [1], [2]], [[1], [3], [2]], 1 / 2),
        ("rank", [1, 2], [0, 0], 1),
        ("rank", np.arange(3000), -np.arange(3000), 1),
    ],
)
def test_one_output(echo, metric, want, got, error):
    made, want = echo(metric, want), floats(want)
    assert made.metrics == {"y": metric}
    assert made.error_over({0: [floats(got)]}) == pytest.approx(error, abs=1e-7)
    assert made.error_over({0: [want]}) == 0
    assert made.error_over({0: [want[None]]}) == INF
    for bad in (NAN, INF):
        spoilt = want.copy()
        spoilt.flat[0] = bad
        assert made.error_over({0: [spoilt]}) == INF


def test_a_sigmoid_gives_a_choice_for_each_element(echo):
    made = echo("kl", [[LOG3], [0]], operator="Sigmoid")
    assert made.error_over({0: [floats([[0.5], [0.5]])]}) == pytest.approx(KL / 2, abs=1e-6)


def test_shares_are_pooled_and_distances_are_of_the_worst_test(echo):
    wants = [[LOG3, 0]], [[LOG3, 0]] * 3
    runs = {0: [floats([[0, 1e-9]])], 1: [floats(wants[1])]}
    assert echo("top1", *wants).error_over(runs) == 1 / 4
    assert echo("kl", *wants).error_over(runs) == pytest.approx(KL)
    ranked = echo("rank", [1, 2], [1, 2, 3], [5])
    assert ranked.error_over({0: [floats([2, 1])], 1: [floats([1, 2, 3])]}) == 1 / 4
    assert list(map(ranked.shows_errors, range(3))) == [True, True, False]


@pytest.mark.parametrize("metric", ["cosine", "top1", "kl", "y:rank"])
@pytest.mark.parametrize(
    "others",
    [
        {"attention_mask": MASK},
        {"key_padding_mask": 1 - MASK},
        {"attention_mask": np.c_[np.ones((2, 5), int), MASK], "past": normal(2, 1, 5, 4)},
    ],
)
def test_padding_is_left_out(echo, metric, others):
    made = echo(metric, want := normal(2, 3, 4), **others)
    padded, real = want.copy(), want.copy()
    padded[1, 2] *= -9
    real[1, 1] *= -9
    assert made.error_over({0: [padded]}) == 0
    assert made.error_over({0: [real]}) > 0.05
    assert made.error(0, [padded]) > 1


def test_padding_is_no_candidate_for_the_top_position(echo):
    made = echo("top1", [[1, 2, 3], [1, 2, 3]], attention_mask=MASK)
    assert made.error_over({0: [floats([[1, 2, 3], [1, 2, 0]])]}) == 0
    assert made.error_over({0: [floats([[1, 2, 3], [2, 1, 3]])]}) == 0.5


def test_a_mask_is_found_by_its_use(tmp_path):
    text = """g (int64[b,s] p, int64[b,s] q, float[b,s] r) => (float[b,s] y) {
        e = Gather(table, p)  f = Cast<to=1>(q)  l = Log(f)  m = MatMul(r, w)
        a = Add(e, l)  t = Add(a, m)  y = Softmax(t) }"""
    model = write(tmp_path / "m.onnx", text, table=normal(2), w=normal(3, 3))
    assert find_masks(load(model, tmp_path).model.graph) == ["q"]


SEVERAL = """g (float[n,4] x) => (float[n,4] "y:0", float[n,1] score, int64[n,1] label,
    float[1,1,n,4] cache) {
    "y:0" = Neg(x)  score = ReduceMax<axes=[1]>(x)  label = ArgMax<axis=1>(x)
    cache = Unsqueeze(x, axes) }"""
SETTINGS = {"axes": np.array([0, 1]), "opset": 17}


@pytest.mark.parametrize(
    ("entries", "metrics"),
    [
        ((), "l2 l2 l2 l2"),
        (("top1",), "top1 l2 l2 l2"),
        (("rank", "y:0:l2"), "l2 rank l2 l2"),
        (("cache:kl", "cosine"), "cosine l2 l2 kl"),
    ],
)
def test_each_output_gets_a_metric_that_fits(reference, entries, metrics):
    made = reference(SEVERAL, [], *entries, tests=3, **SETTINGS)
    names = "y:0", "score", "label", "cache"
    assert made.metrics == dict(zip(names, metrics.split(), strict=True))


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (["scores:kl"], "no output 'scores'; did you mean 'score'"),
        (["score:top1"], r"'score' has the shape \[1, 1\], and top1 needs .* two or more columns"),
        (["label:kl"], "'label' is not a tensor of floats"),
        (["rank"], "rank fits no output on the samples: .* two rows .* takes cache:rank"),
    ],
)
def test_a_metric_that_cannot_fail_is_refused(reference, entries, cause):
    with pytest.raises(GraphkilnError, match=cause) as raised:
        reference(SEVERAL, [{"x": normal(1, 4)}], *entries, tests=3, **SETTINGS)
    assert raised.value.code == "invalid_options"
