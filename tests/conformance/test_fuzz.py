"""A slice of `make fuzz`, and proof that it finds what is planted."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from graphkiln import passes
from graphkiln.backend.native import elementwise
from graphkiln.backend.native.plans import Form
from graphkiln.rewrite import Const, Var, exact, op
from tests.backend.native.libraries import host_isa
from tests.conformance import text_models
from tests.conformance.fuzz import campaign
from tests.conformance.fuzz.checking import check
from tests.conformance.fuzz.oracle import Oracle
from tests.conformance.fuzz.steps import COMPARISONS, random_model
from tests.graphs import normal, parse, run

SLICE = 120


def test_a_slice_shows_no_miscompile(tmp_path):
    host_isa()
    tally = campaign.check_seeds(range(SLICE), tmp_path)
    assert not tally.failures
    assert tally.graphs["compared"] >= 0.9 * SLICE
    assert tally.outputs["excused"] <= 0.02 * tally.outputs["compared"]
    assert set(tally.kernels) >= set(Form)
    assert len(tally.rules) >= 45
    assert all(tally.graphs[operator] for operator in ("If", "Loop", "Scan"))


def test_the_command_reports_what_it_covered(tmp_path):
    options = "--first", "6", "--count", "3", "--jobs", "2", "--out", tmp_path
    command = [sys.executable, "-m", "tests.conformance.fuzz", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True)
    assert b"Graphs: 3 made" in done.stdout
    assert b"Failures: 0" in done.stdout


def test_a_seed_always_gives_the_same_graph():
    assert random_model(7)[0].SerializeToString() == random_model(7)[0].SerializeToString()


def is_at_comparison(model, operator):
    """Whether a node of that operator compares, or is compared."""
    made = {name: node.op_type for node in model.graph.node for name in node.output}
    comparisons = (node for node in model.graph.node if node.op_type in COMPARISONS)
    return any(operator in (node.op_type, made.get(node.input[0])) for node in comparisons)


def first_failure(folder, operator, subject):
    """The model and the feeds that the fuzzer saves first. To save time, it skips other graphs."""
    seeds = (n for n in range(400) if is_at_comparison(random_model(n)[0], operator))
    failures = (f for n in seeds for f in campaign.check_seeds(range(n, n + 1), folder).failures)
    message = next(each for each in failures if f"the {subject} is wrong" in each)
    return text_models.read(Path(message.partition(" (")[0]))


@exact(op.Div(Var("x"), Const("k")))
def multiply_by_reciprocal(x, k, g):
    """It claims to be exact, and is wrong in the last bit alone."""
    divisor = g.array(k)
    is_moderate = divisor.dtype == np.float32 and (abs(divisor) > 0.01).all()
    return g.Mul(x, np.asarray(1 / divisor)) if is_moderate else None


@pytest.mark.exhaustive
def test_a_rule_that_is_wrong_in_the_last_bit_is_found_and_saved(tmp_path, monkeypatch):
    with monkeypatch.context() as planted:
        planted.setitem(passes.PASSES, "fuse", [*passes.PASSES["fuse"], multiply_by_reciprocal])
        model, feeds = first_failure(tmp_path, "Div", "portable graph")
        assert len(model.graph.node) <= 6
        assert check(model, feeds, {"native": False}).faults
    assert not check(model, feeds, {"native": False}).faults


def test_a_kernel_that_is_wrong_on_a_threshold_is_found_and_saved(tmp_path, monkeypatch):
    host_isa()
    with monkeypatch.context() as planted:
        planted.setitem(elementwise.OPERATORS, "Less", elementwise.OPERATORS["LessOrEqual"])
        model, feeds = first_failure(tmp_path, "Less", "session")
        assert [node.op_type for node in model.graph.node if node.input] == ["Less"]
        assert check(model, feeds, {}).faults
    assert not check(model, feeds, {}).faults


X = np.float32([[1.5, 0.3, -0.0], [np.nan, 1, 2]])
ULP = 1 + 2**-23


@pytest.mark.parametrize(
    ("body", "change", "is_right"),
    [
        ("y = Neg(x)", lambda y: y * ULP, False),
        ("y = Transpose(x)", lambda y: y + 0, False),
        ("y = Mul(x, k)", lambda y: y * ULP, True),
        ("y = Mul(x, k)", lambda y: y * 1.00002, False),
        ("y = Mul(x, k)", np.nan_to_num, False),
        ("y = MatMul(x, w)", lambda y: y * 1.00002, True),
        ("y = MatMul(x, w)", lambda y: y * 1.001, False),
        ("y = MatMul(x, w)", lambda y: y * np.nan, False),
        ("y = MatMul(x, w)", lambda y: y[:1], False),
        # The first element lies on a step. Only after an approximation may it fall either way.
        ("t = Mul(x, k) u = Div(t, t) y = Floor(u)", lambda y: y - [[1, 0, 0], [0] * 3], False),
        ("t = Exp(x) u = Div(t, t) y = Floor(u)", lambda y: y - [[1, 0, 0], [0] * 3], True),
        ("t = Exp(x) y = Floor(t)", lambda y: y - [[1, 0, 0], [0] * 3], False),
        ("y = ReduceMax <axes=[1]> (x)", lambda _: [[1.5], [np.nan]], True),
        ("y = ReduceMax <axes=[1]> (x)", lambda _: [[1.5], [2]], True),
        ("y = ReduceMax <axes=[1]> (x)", lambda _: [[np.nan], [2]], False),
    ],
)
def test_the_oracle_allows_what_is_open_and_no_more(body, change, is_right):
    text = f"g (float[2,3] x) => (float[?,?] y) {{ {body} }}"
    model = parse(text, 17, k=np.float32(1.1), w=normal(3, 3))
    wanted = run(model, {"x": X})
    fault = Oracle(model, {"x": X}, wanted).fault(0, np.float32(change(wanted[0])))
    assert (fault is None) == is_right, fault
