"""Where an output hides what comes before it, the tensors before it are compared."""

import numpy as np
import pytest

import graphkiln
from tests.graphs import normal, write

QUICK = {"measure": False, "native": False}
DETECTOR = """g (float[1,32,8] x) => (float[K,4] kept)
    <int64[1] most = {{9}}, float[1] iou = {{0.5}}, float[1] least = {{{least}}}, int64 two = {{2}},
     float prior = {{-9}}, int64[1] first = {{0}}> {{
    t = Tanh (x) {boxes} = MatMul (t, w) s = MatMul (t, v) low = Add (s, prior) p = Sigmoid (low)
    scores = Transpose <perm = [0, 2, 1]> (p)
    chosen = NonMaxSuppression ({boxes}, scores, most, iou, least)
    index = Gather <axis = 1> (chosen, two) {boxes}_2d = Squeeze ({boxes}, first)
    kept = Gather ({boxes}_2d, index) }}"""


def detector(path, seed=0, least=0.6, boxes="boxes"):
    text = DETECTOR.format(least=least, boxes=boxes)
    return write(path, text, w=normal(8, 4, seed=seed), v=normal(8, 1) / 2)


def test_a_detector_that_finds_nothing_is_compared_before_its_nms(tmp_path):
    a = detector(tmp_path / "a.onnx")
    report = graphkiln.compile(a, tmp_path / "out", **QUICK)
    assert (report.summary.verdict, report.blamed) == ("verified", [])
    for check in report.verification.values():
        assert {"boxes", "scores"} <= {each.name for each in check.inner}
    assert graphkiln.verify(a, tmp_path / "out").verdict == "verified"
    other = graphkiln.verify(a, detector(tmp_path / "b.onnx", seed=1))
    assert (other.verdict, "tensor 'boxes" in other.reason) == ("different", True)


@pytest.mark.parametrize("change", [{"seed": 1, "boxes": "other"}, {"least": 0.95}])
def test_detectors_that_differ_out_of_sight_are_not_verified(tmp_path, change):
    a, b = detector(tmp_path / "a.onnx"), detector(tmp_path / "b.onnx", **change)
    result = graphkiln.verify(a, b)
    assert result.verdict == "unverified"
    assert "output 'kept' is empty" in result.reason
    assert "chosen" in result.unreached[0].nodes


@pytest.mark.parametrize(
    ("kind", "tail"),
    [
        ("int64[N,1]", "s = Add (m, lead) y = ArgMax <axis = 1> (s)"),
        ("bool[N,3]", "s = Add (m, lead) y = Greater (s, nine)"),
        ("float[N,3]", "s = Sub (m, far) y = Relu (s)"),
        ("float[N,3]", "s = Add (m, far) y = Sigmoid (s)"),
    ],
)
def test_an_output_that_never_moves_hides_no_difference(tmp_path, kind, tail):
    text = f"""g (float[N,4] x) => ({kind} y) <float[3] lead = {{0, 50, 0}}, float far = {{50}},
        float nine = {{20}}> {{ t = Tanh (x) m = MatMul (t, w) {tail} }}"""
    a, b = (write(tmp_path / f"{i}.onnx", text, w=normal(4, 3, seed=i)) for i in range(2))
    assert graphkiln.verify(a, b).verdict == "different"
    assert graphkiln.compile(a, tmp_path / "out", measure=False).summary.verdict == "verified"


def test_labels_that_agree_do_not_vouch_for_scores_that_differ(tmp_path):
    text = "g (float[1,4] x) => (int64[1,1] y) { m = MatMul (x, w) y = ArgMax <axis = 1> (m) }"
    w = normal(4, 3)
    a, b = (write(tmp_path / f"{f}.onnx", text, w=w + np.float32(f)) for f in (0, 0.01))
    result = graphkiln.verify(a, b)
    assert (result.verdict, "tensor 'm'" in result.reason) == ("unverified", True)


# The scores of all rows are equal but for rounding, which the order of the sum decides.
TIES = """g (float[1,400,1] x) => (float[1,50,1] y) <int64[1] k = {{50}}> {{
    t = Tanh (x) level = ReduceMean (t) a = Add ({}) b = Sub (a, {}) c = Sub (b, {})
    scores = Add (c, level) best, index = TopK <axis = 1> (scores, k)
    kept = GatherElements <axis = 1> (boxes, index) y = {} (kept) }}"""


def test_near_ties_in_a_topk_fall_the_same_way_at_a_cut(tmp_path):
    weights = {"w": normal(1, 400, 1), "boxes": normal(1, 400, 1, seed=1)}
    a, reordered, wrong = (
        write(tmp_path / f"{i}.onnx", TIES.format("t, w", *parts), **weights)
        for i, parts in enumerate([("t", "w", "Neg"), ("w", "t", "Neg"), ("w", "t", "Abs")])
    )
    result = graphkiln.verify(a, reordered)
    assert (result.verdict, [each.name for each in result.inner]) == ("verified", ["scores"])
    assert result.outputs[0].atol < 1e-3
    assert graphkiln.verify(a, wrong).verdict == "different"


def test_a_sigmoid_near_zero_is_no_evidence_either_way(tmp_path):
    head = "g (float[64] x) => (float[64] y) <float k = {17}, float one = {1}> { t = Tanh(x)"
    own = write(tmp_path / "a.onnx", head + " s = Sub(t, k) y = Sigmoid(s) }")
    exact = head + " s = Sub(k, t) e = Exp(s) d = Add(e, one) y = Div(one, d) }"
    assert graphkiln.verify(own, write(tmp_path / "b.onnx", exact)).verdict == "unverified"
    wrong = write(tmp_path / "c.onnx", head + " y = Sigmoid(t) }")
    assert graphkiln.verify(own, wrong).verdict == "different"


def test_noise_does_not_excuse_everything(tmp_path):
    text = """g (float[400] x) => (float[400] y) <float k = {{1e7}}> {{ t = Tanh (x)
        {0}a = Add (t, w) {0}b = Sub ({0}a, {1}) {0}c = Sub ({0}b, {2}) y = Mul ({0}c, k) }}"""
    a, b = (
        write(tmp_path / f"{i}.onnx", text.format(*parts), w=normal(400))
        for i, parts in enumerate([("p", "t", "w"), ("q", "w", "t")])
    )
    result = graphkiln.verify(a, b)
    assert (result.verdict, "'y' is lost in noise" in result.reason) == ("unverified", True)


def test_a_constant_of_the_model_needs_no_evidence(tmp_path):
    text = """g (float[N] x) => (int64[1] size, float[2] k, float[N] none) <float[2] c = {1, 2}> {
        size = Shape (x) k = Neg (c) none = Sub (x, x) }"""
    report = graphkiln.compile(write(tmp_path / "m.onnx", text), tmp_path / "out", **QUICK)
    assert report.summary.verdict == "verified"
