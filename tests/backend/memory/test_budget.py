import itertools
import json
import random
import re

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.backend.memory import allocator, checkpoints
from graphkiln.backend.memory.program import Program, Step
from graphkiln.backend.memory.schedules import Flow
from graphkiln.ort.profiler import profile
from graphkiln.runtime.manifest import Manifest
from tests.backend.memory.execution import execute
from tests.bundles import bundled
from tests.conformance.judge import assert_same_values
from tests.graphs import normal, parse, run

X = {"h0": normal(32, 8)}
TENSOR = 32 * 8 * 4


def sweep(layers, first="Sin(h0)"):
    """The forward steps have an operator that does not fuse, so that each result is stored."""
    forward = [f"h{i + 1} = CumSum(h{i}, axis)" for i in range(1, layers)]
    backward = [f"g{i - 1} = Add(g{i}, h{i})" for i in range(layers, 0, -1)]
    body = " ".join([f"h1 = {first}", *forward, f"g{layers} = Cos(h{layers})", *backward])
    return parse(f"g (float[n,8] h0) => (float[n,8] g0) {{ {body} }}", axis=1)


def kernels_run(folder):
    spec = Manifest.read(folder / "out").faster[0].session
    return profile(folder / "out", spec, [X])[0]


def peak_as_run(folder):
    """From the order in which ONNX Runtime really runs the kernels. All tensors have one size."""
    graph = onnx.load(folder / "out/session/model.onnx").graph
    by_name = {node.name or f"{node.op_type}_{i}": node for i, node in enumerate(graph.node)}
    nodes = [by_name[kernel.node] for kernel in kernels_run(folder)]
    assert nodes == list(graph.node)
    last = {name: now for now, node in enumerate(nodes) for name in node.input}
    spans = [(now, last.get(node.output[0], len(nodes))) for now, node in enumerate(nodes)]
    return TENSOR * max(sum(a <= now <= b for a, b in spans) for now in range(len(nodes)))


@pytest.mark.parametrize("target", ["cpu", "cpu:generic"])
def test_the_session_really_repeats_and_stays_within_the_budget(tmp_path, target):
    report = bundled(tmp_path, sweep(24), [X], memory_budget=10 * TENSOR, target=target)
    (fit,) = report.budgets
    assert (fit.peak_bytes_before, fit.peak_bytes) == (26 * TENSOR, 10 * TENSOR)
    assert peak_as_run(tmp_path) == fit.peak_bytes >= report.memory.peak_bytes
    assert len(kernels_run(tmp_path)) == 49 + fit.repeated_nodes
    assert 16 <= fit.repeated_nodes <= 18
    assert set(fit.checkpoints) <= {f"h{i}" for i in range(25)}
    spec = json.loads((tmp_path / "out/manifest.json").read_text())["faster"][0]["session"]
    assert (spec["enable_mem_pattern"], spec["enable_mem_reuse"]) == (False, False)
    assert_same_values(run(sweep(24), X), execute(tmp_path / "out", report.memory, X))
    other = {"h0": normal(3, 8)}
    assert_same_values(
        run(sweep(24), other), graphkiln.load_session(tmp_path / "out").run(None, other)
    )


def test_native_kernels_are_repeated_too(tmp_path):
    forward = " ".join(f"z{i} = MatMul(h{i}, w) h{i + 1} = Tanh(z{i})" for i in range(12))
    backward = (f"p{i} = MatMul(g{i + 1}, w) g{i} = Add(p{i}, h{i})" for i in reversed(range(12)))
    body = f"{forward} g12 = Neg(h12) {' '.join(backward)}"
    model = parse(f"g (float[n,8] h0) => (float[n,8] g0) {{ {body} }}", w=normal(8, 8) / 3)
    report = bundled(tmp_path, model, [X], memory_budget=7 * TENSOR)
    (fit,) = report.budgets
    assert (fit.peak_bytes_before, report.warnings) == (13 * TENSOR, [])
    assert peak_as_run(tmp_path) == fit.peak_bytes <= 7 * TENSOR
    operators = [kernel.operator.partition("_")[0] for kernel in kernels_run(tmp_path)]
    assert operators == ["Linear"] * (24 + fit.repeated_nodes)
    assert all(re.fullmatch(r"[gh]\d+", name) for name in fit.checkpoints)


def test_kernels_are_dropped_only_if_the_budget_needs_that(tmp_path):
    """The whole backward sweep is one kernel, which needs all forward results at once."""
    report = bundled(tmp_path, sweep(8), [X], memory_budget=9 * TENSOR)
    assert (report.native.reason, report.warnings) == (None, [])
    report = bundled(tmp_path, sweep(8), [X], memory_budget=8 * TENSOR)
    assert report.native.reason == f"with them the lowest budget is {9 * TENSOR} bytes"
    assert report.warnings == [f"the session has no native kernels: {report.native.reason}"]
    assert peak_as_run(tmp_path) <= 8 * TENSOR


def test_another_order_comes_before_any_repeat():
    wide = [Step(f"w{i}", "", (), (f"w{i}",)) for i in range(4)]
    narrow = [Step(f"n{i}", "", (f"w{i}",), (f"n{i}",)) for i in range(4)]
    last = Step("y", "", tuple(f"n{i}" for i in range(4)), ("y",))
    sizes = {step.name: 100 if step in wide else 1 for step in (*wide, *narrow, last)}
    flow = Flow(Program([*wide, *narrow, last], frozenset("y"), sizes))
    assert checkpoints.within(flow, 401, flow.peak) == list(range(9))
    schedule = checkpoints.within(flow, 104, flow.peak)
    assert (sorted(schedule), flow.peak(schedule)) == (list(range(9)), 104)


def test_the_lowest_budget_is_named_and_can_be_met(tmp_path):
    with pytest.raises(graphkiln.GraphkilnError, match="at h0:32,8") as refusal:
        bundled(tmp_path, sweep(24), [X], memory_budget="1kB")
    assert (refusal.value.code, (tmp_path / "out").exists()) == ("over_budget", False)
    lowest = int(re.search(r"the lowest that can is (\d+) bytes", refusal.value.message)[1])
    assert lowest <= 4 * TENSOR
    bundled(tmp_path, sweep(24), [X], memory_budget=lowest)
    assert peak_as_run(tmp_path) == lowest
    with pytest.raises(graphkiln.GraphkilnError, match=f"is {lowest} bytes"):
        bundled(tmp_path, sweep(24), [X], memory_budget=lowest - 1)


def test_a_draw_is_never_repeated(tmp_path):
    model = sweep(12, first="RandomNormalLike(h0)")
    (fit,) = bundled(tmp_path, model, test_shapes={"h0": [32, 8]}, memory_budget=6 * TENSOR).budgets
    operators = [kernel.operator for kernel in kernels_run(tmp_path)]
    assert (operators.count("RandomNormalLike"), fit.repeated_nodes > 0) == (1, True)


def test_a_subgraph_reads_the_repeated_tensor(tmp_path):
    text = """g (float[32,8] h0, bool c) => (float[32,8] y) {
        a = Sin(h0) b = Softmax(a) d = Softmax(b) e = Softmax(d) f = Add(d, e) g = Mul(f, h0)
        y = If (c) <then_branch = t () => (float[32,8] p) { p = Add(g, a) },
                    else_branch = e () => (float[32,8] q) { q = Sub(g, a) }> }"""
    feeds = [X | {"c": np.array(each)} for each in (True, False)]
    (fit,) = bundled(tmp_path, text, feeds, memory_budget=3 * TENSOR).budgets
    assert fit.repeated_nodes == 1


def test_each_stage_meets_the_budget(tmp_path):
    model = sweep(16)
    report = bundled(tmp_path, model, [X], memory_budget=18 * TENSOR, segments=2)
    assert [fit.session for fit in report.budgets] == [
        f"session/{name}.onnx" for name in ("model", "stage-0", "stage-1")
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"memory_budget": "1MB"}, "give a sample, or test_shapes"),
        ({"memory_budget": "a lot"}, "option 'memory_budget'"),
        ({"memory_budget": 0}, "greater than 0"),
    ],
)
def test_a_budget_needs_a_size_and_shapes(tmp_path, options, cause):
    with pytest.raises(graphkiln.GraphkilnError, match=cause):
        bundled(tmp_path, sweep(3), **options)


def chain(costs, sizes):
    """Forward steps of these costs and sizes, and a backward sweep that reads each result."""
    count = len(costs)
    steps = [Step("", "", (f"h{i - 1}",), (f"h{i}",), costs[i]) for i in range(count)]
    for i in reversed(range(count)):
        steps.append(Step("", "", (f"g{i + 1}", f"h{i}"), (f"g{i}",), 0))
    named = {f"h{i}": sizes[i] for i in range(count)} | {f"g{i}": 1 for i in range(count)}
    return Flow(Program(steps, frozenset({"g0"}), named))


def least_extra_work(flow, count, budget):
    """By trying every set of checkpoints, with each of the other tensors made once more."""
    works = []
    for kept in itertools.product([False, True], repeat=count - 1):
        schedule, present = list(range(count)), {i for i, k in enumerate((*kept, True)) if k}
        for place, i in enumerate(reversed(range(count))):
            again = range(max((k for k in present if k <= i), default=-1) + 1, i + 1)
            present.update(again)
            schedule += [*again, count + place]
        if flow.peak(schedule) <= budget:
            works.append(flow.work(schedule) - flow.work(range(count)))
    return min(works, default=None)


def test_checkpoints_cost_no_more_than_the_best_of_all_sets():
    rng, found, best = random.Random(0), [], []
    for _ in range(40):
        costs, sizes = ([rng.choice([1, 2, 5, 20]) for _ in range(9)] for _ in range(2))
        flow = chain(costs, sizes)
        budget = int(sum(sizes) * rng.uniform(0.55, 0.95))
        if (least := least_extra_work(flow, 9, budget)) is not None:
            schedule = checkpoints.within(flow, budget, flow.peak)
            assert flow.peak(schedule) <= budget
            found.append(flow.work(schedule) - sum(costs))
            best.append(least)
    assert len(best) >= 25
    assert [(a, b) for a, b in zip(found, best, strict=True) if a > b] == []


def test_the_lowest_budget_covers_the_stages_too(tmp_path):
    with pytest.raises(graphkiln.GraphkilnError, match="for a stage") as refusal:
        bundled(tmp_path, sweep(24), [X], memory_budget=1, segments=4)
    lowest = int(re.search(r"can is (\d+)", refusal.value.message)[1])
    report = bundled(tmp_path, sweep(24), [X], memory_budget=lowest, segments=4)
    assert max(fit.peak_bytes for fit in report.budgets) == lowest


def test_a_budget_warns_of_what_it_does_not_cover(tmp_path):
    text = """g (float[32,8] h0, bool c) => (float[32,8] y, int64[2,?] i) { i = NonZero(h0)
        [choice] y = If (c) <then_branch = t () => (float[32,8] p) { p = Sin(h0) },
                             else_branch = e () => (float[32,8] q) { q = Cos(h0) }> }"""
    data, inner = bundled(tmp_path, text, [X | {"c": np.array(True)}], memory_budget="1MB").warnings
    assert "such as 'i', are not known" in data
    assert "such as 'choice', are not counted" in inner


def test_every_free_input_needs_a_size(tmp_path):
    text = "g (float[n] x, float[m] z) => (float[n] a, float[m] b) { a = Sin(x) b = Sin(z) }"
    with pytest.raises(graphkiln.GraphkilnError, match="for each"):
        bundled(tmp_path, text, test_shapes={"x": [9]}, memory_budget="1MB")


def test_a_lowered_graph_is_described_in_the_names_of_the_original(tmp_path):
    forward = " ".join(f"z{i} = MatMul(h{i}, w) h{i + 1} = Tanh(z{i})" for i in range(6))
    backward = " ".join(f"g{i} = Mul(g{i + 1}, h{i + 1})" for i in reversed(range(6)))
    text = f"g (float[32,64] h0) => (float[32,64] g0) {{ {forward} g6 = Neg(h6) {backward} }}"
    model = parse(text, w=normal(64, 64) / 8)
    (arena,) = bundled(tmp_path, model, threads=1, native=False).memory.arenas
    assert {f"h{i}" for i in range(1, 7)} <= set(arena.peak_tensors)
    (fit,) = bundled(tmp_path, model, threads=1, memory_budget=5 * 32 * 64 * 4).budgets
    assert fit.checkpoints
    assert all(re.fullmatch(r"[ghz]\d", name) for name in fit.checkpoints)


def test_gaps_that_the_allocator_cannot_fill_count_towards_the_budget():
    """Each layer frees a tensor that is a little too small for the next."""
    steps, sizes = [], {}
    for i in range(12):
        steps += [Step("", "", (f"h{i - 1}",), (f"z{i}",)), Step("", "", (f"z{i}",), (f"h{i}",))]
        sizes |= {f"z{i}": 256 * (100 + i), f"h{i}": 256 * (100 + i), f"g{i}": 256}
    steps += [Step("", "", (f"g{i + 1}", f"h{i}"), (f"g{i}",)) for i in reversed(range(12))]
    flow, given = Flow(Program(steps, frozenset({"g0"}), sizes)), range(len(steps))
    assert (flow.peak(given), allocator.footprint(flow, given)) == (256 * 1377, 256 * 2532)
    schedule = checkpoints.within(flow, 256 * 1377, lambda each: allocator.footprint(flow, each))
    assert len(schedule) > len(steps)
    assert flow.peak(schedule) <= allocator.footprint(flow, schedule) <= 256 * 1377
