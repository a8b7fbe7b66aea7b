"""Races are decided by a stand-in timer, so that no test depends on the machine's speed."""

import json

import numpy as np
import pytest

import graphkiln
from graphkiln.backend import lowering
from graphkiln.report import Tuning
from graphkiln.rewrite import Var, op, rule
from graphkiln.search import timing
from tests.graphs import normal, run, write
from tests.search.timers import compile_with

MODEL = """g (float[N,8] x) => (float[N,8] y) <float r = {1.4142135}, float one = {1},
    float half = {0.5}> { t = Transpose (x) u = Transpose (t) d = Div (u, r) e = Erf (d)
    a = Add (e, one) m = Mul (u, a) g = Mul (m, half) y = Tanh (g) }"""
FEED = {"x": normal(5, 8)}
DEFAULT = "ONNX Runtime's default"
# Ratios for the first race. A lowering rule sees the Tanh only once it is in no native kernel.
DROP_NATIVE, KEEP_NATIVE = 2, 0.5


@rule(op.Tanh(Var("x")))
def tanh_is_softsign(x, g):
    """Wrong."""
    return g.Softsign(x)


@rule(op.Tanh(Var("x")))
def tanh_is_odd(node, x, g):
    """Right, and needless."""
    return None if x.producer().op_type == "Neg" else g.Neg(g.like(node, g.Neg(x)))


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "m.onnx", MODEL)


class Scripted(timing.Timer):
    """The candidates of the first races are this much faster, and later ones slower."""

    def __init__(self, *ratios):
        self.left, self.races = list(ratios), 0

    def race(self, baseline, candidate):
        np.testing.assert_allclose(baseline()()[0], candidate()()[0], rtol=1e-4, atol=1e-5)
        self.races += 1
        return timing.Race([1.0] * 9, [1 / (self.left.pop(0) if self.left else 0.5)] * 9)


def tuned(model, timer=None, **options):
    out = model.with_name("out")
    report = compile_with(timer, model, out, [FEED], tune=True, **options)
    assert report.summary.verdict == "verified"
    session = graphkiln.load_session(out)
    np.testing.assert_allclose(session.run(None, FEED), run(model, FEED), rtol=1e-4, atol=1e-5)
    return report


@pytest.mark.parametrize(
    ("candidate", "wins"),
    [
        ([0.9] * 9, True),
        ([0.9] * 8 + [3], True),
        ([0.995] * 9, False),
        ([0.8, 1.1] * 4 + [0.8], False),
        ([1.1] * 9, False),
    ],
)
def test_a_candidate_must_win_by_more_than_the_noise(candidate, wins):
    assert timing.Race([1.0] * 9, candidate).is_faster == wins


def test_the_report_has_each_candidates_time_and_the_winners_profile(model):
    tuning = (report := tuned(model, threads=2)).tuning
    names = [candidate.name for candidate in tuning.candidates]
    assert (names[0], names[-1], tuning.untried) == ("graphkiln's default", DEFAULT, [])
    assert tuning.winner in names
    assert all(candidate.milliseconds > 0 for candidate in tuning.candidates)
    assert sum(tuning.time_by_operator.values()) == pytest.approx(1, abs=0.01)
    assert ("native Loop" if report.native.kernels else "Tanh") in tuning.time_by_operator
    options = graphkiln.load_session(model.with_name("out")).get_session_options()
    assert options.intra_op_num_threads == 2


@pytest.mark.parametrize(("ratio", "wins"), [(2, True), (1.001, False)])
def test_native_kernels_are_dropped_if_that_is_faster(model, ratio, wins):
    report = tuned(model, Scripted(ratio))
    assert (report.tuning.winner == "without native kernels") == wins
    assert report.native.reason == ("tuning has dropped them" if wins else None)
    assert len(list(model.parent.glob("out/session/*.so"))) == (not wins)


@pytest.mark.parametrize(("ratio", "wins"), [(2, True), (1.001, False)])
def test_the_winner_is_what_the_bundle_holds(model, monkeypatch, ratio, wins):
    monkeypatch.setitem(lowering.GROUPS, "attention", [tanh_is_odd])
    report = tuned(model, Scripted(DROP_NATIVE, ratio))
    assert (report.tuning.winner == "with group attention") == wins
    assert (b"Neg" in (model.with_name("out") / "session/model.onnx").read_bytes()) == wins


def test_a_session_option_that_wins_is_in_the_manifest(model):
    tuning = tuned(model, Scripted(KEEP_NATIVE, 0.5, 2)).tuning
    assert tuning.candidates[2].name == "without group fused"
    assert tuning.winner == "with flag session.disable_prepacking"
    manifest = json.loads((model.with_name("out") / "manifest.json").read_text())
    assert manifest["faster"][0]["session"]["config"] == {"session.disable_prepacking": "1"}


def test_a_wrong_candidate_may_not_race(model, monkeypatch):
    monkeypatch.setitem(lowering.GROUPS, "attention", [tanh_is_softsign])
    candidates = tuned(model, Scripted(9, 9, 9)).tuning.candidates
    (wrong,) = (c for c in candidates if c.name == "with group attention")
    assert (wrong.milliseconds, "elements differ" in wrong.rejected) == (None, True)


def test_the_default_of_onnx_runtime_races_whatever_the_budget(model):
    tuning = tuned(model, Scripted(2), tune_seconds=1e-9).tuning
    assert (tuning.winner, len(tuning.candidates)) == (DEFAULT, 2)
    assert "without group fused" in tuning.untried


@pytest.mark.parametrize(
    ("ratios", "wins"), [([1.03, 1.03], True), ([1.03, 1], False), ([2], True)]
)
def test_a_narrow_win_must_be_repeated(ratios, wins):
    left = list(ratios)

    class Fixed(timing.Timer):
        def once(self, *_):
            return timing.Race([left.pop(0)] * 9, [1.0] * 9)

    assert (Fixed().race(list, list).is_faster, left) == (wins, [])


def repeated(model, earlier):
    folder = model.with_name("again")
    report = compile_with(timer := Scripted(), model, folder, earlier=earlier, tune=True)
    assert (timer.races == 0) == report.tuning.reused
    assert report.summary.verdict == "verified"
    return report.tuning, (folder / "session/model.onnx").read_bytes()


@pytest.mark.parametrize("seconds", [120, 1e-9])
def test_earlier_choices_are_made_again_without_a_race(model, monkeypatch, seconds):
    monkeypatch.setitem(lowering.GROUPS, "attention", [tanh_is_odd])
    earlier = tuned(model, Scripted(DROP_NATIVE, 2), tune_seconds=seconds).tuning
    tuning, session = repeated(model, earlier)
    assert (tuning.reused, tuning.winner) == (True, earlier.winner)
    assert session == (model.with_name("out") / "session/model.onnx").read_bytes()


def test_earlier_choices_that_no_longer_verify_are_raced_anew(model, monkeypatch):
    monkeypatch.setitem(lowering.GROUPS, "attention", [tanh_is_odd])
    earlier = tuned(model, Scripted(DROP_NATIVE, 2)).tuning
    monkeypatch.setitem(lowering.GROUPS, "attention", [tanh_is_softsign])
    tuning, session = repeated(model, earlier)
    assert (tuning.reused, b"Softsign" in session) == (False, False)


def test_choices_that_this_release_does_not_have_are_raced_anew(model):
    """Release 0.1.0 stored them without `with` or `without`."""
    stored = {"winner": "with group products", "switched": ["group products"], "candidates": []}
    tuning, _ = repeated(model, Tuning(**stored, untried=[], time_by_operator={}))
    assert (tuning.reused, tuning.winner) == (False, "graphkiln's default")


def test_a_lowering_rule_that_crashes_is_named(model, monkeypatch):
    @rule(op.Tanh())
    def crashes():
        raise KeyError("oops")

    monkeypatch.setitem(lowering.GROUPS, "fused", [crashes])
    report = graphkiln.compile(model, model.with_name("out"))
    assert [(b.owner, b.rule, "oops" in b.reason) for b in report.blamed] == [
        ("graphkiln", "crashes", True)
    ]


def test_a_wrong_lowering_rule_is_blamed_like_any_other(model, monkeypatch):
    monkeypatch.setitem(lowering.GROUPS, "fused", [*lowering.GROUPS["fused"], tanh_is_softsign])
    report = graphkiln.compile(model, model.with_name("out"))
    assert [(b.owner, b.rule, b.tensor) for b in report.blamed] == [
        ("graphkiln", "tanh_is_softsign", "y")
    ]
    (stage,) = (stage for stage in report.stages if stage.name == "build session")
    assert [each.name for each in stage.rules] == ["use_gelu_kernel"]


def test_a_lowering_rule_can_be_skipped(model):
    report = graphkiln.compile(model, model.with_name("out"), skip=["use_gelu_kernel"])
    assert not any(stage.rules for stage in report.stages if stage.name == "build session")


@pytest.mark.parametrize(
    ("out", "options", "cause"),
    [
        ("out", {"tune": True, "verify": False}, "tune needs verification"),
        ("out.onnx", {"tune": True}, "only the graph"),
        ("out.onnx", {"threads": 2}, "only the graph"),
        ("out", {"tune_seconds": 5}, "tune_seconds needs tune"),
        ("out", {"threads": 0}, "option 'threads'"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(model, out, options, cause):
    with pytest.raises(graphkiln.GraphkilnError, match=cause):
        graphkiln.compile(model, model.with_name(out), **options)
