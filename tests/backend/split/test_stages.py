import itertools
import math
import random
import shutil

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.backend.split import cuts
from graphkiln.patterns import op, pattern, wildcard
from tests.bundles import bundled
from tests.conformance.judge import assert_same_values
from tests.graphs import normal, parse, run


def test_cuts_are_the_cheapest_of_those_that_are_balanced():
    rng = random.Random(0)
    for _ in range(300):
        count, size = rng.randint(2, 4), rng.randint(4, 12)
        costs = [rng.choice([1, 2, 3, 20]) for _ in range(size)]
        prices = [rng.randint(1, 99) for _ in range(size)]

        def loads(ends, costs=costs):
            return [sum(costs[a:b]) for a, b in itertools.pairwise([0, *ends])]

        ways = [[*inner, size] for inner in itertools.combinations(range(1, size), count - 1)]
        chosen, limit = cuts.choose(costs, prices, count), min(max(loads(w)) for w in ways) * 1.1
        assert chosen in ways
        assert max(loads(chosen)) <= limit + 1e-6
        rivals = [w for w in ways if max(loads(w)) <= limit and min(loads(w)) >= min(loads(chosen))]
        tolls = [sum(prices[end] for end in way[:-1]) for way in (chosen, *rivals)]
        assert tolls[0] == min(tolls)


def test_a_cut_is_never_made_where_it_cannot_be():
    assert cuts.choose([1] * 4, [0, math.inf, math.inf, 5], 3) == [3, 4]


def run_files(folder, report, feed):
    """Each stage alone in a folder, valid, and in plain ONNX Runtime."""
    values = dict(feed)
    for stage in report.stage_files:
        alone = folder / "alone"
        shutil.rmtree(alone, ignore_errors=True)
        alone.mkdir()
        for file in (folder / "out").glob(f"{stage.file}*"):
            shutil.copy(file, alone)
        path = alone / stage.file.split("/")[1]
        onnx.checker.check_model(path, full_check=True)
        graph = onnx.load(path).graph
        results = run(path, {v.name: values[v.name] for v in graph.input if v.name in values})
        values |= zip((value.name for value in graph.output), results, strict=True)
    return values


def staged(folder, model, feeds, **options):
    report = bundled(folder, model, feeds, **options)
    for feed in feeds:
        values = run_files(folder, report, feed)
        assert_same_values(run(model, feed), [values[v.name] for v in model.graph.output])
    return report


def blocks(count):
    """Each widens and narrows again, so the cheap cuts are between them."""
    body = " ".join(
        f"u{i} = MatMul(h{i}, up{i}) a{i} = Tanh(u{i}) h{i + 1} = MatMul(a{i}, down{i})"
        for i in range(count)
    )
    weights = {f"up{i}": normal(8, 256, seed=i) / 3 for i in range(count)}
    weights |= {f"down{i}": normal(256, 8, seed=i) / 16 for i in range(count)}
    return parse(f"g (float[n,8] h0) => (float[n,8] h{count}) {{ {body} }}", **weights)


FEEDS = [{"h0": normal(64, 8)}, {"h0": normal(3, 8)}]


def test_stages_are_balanced_cheap_and_hold_their_own_weights(tmp_path):
    report = staged(tmp_path, blocks(8), FEEDS, segments=4)
    assert [(s.inputs, s.outputs) for s in report.stage_files] == [
        ([f"h{i}"], [f"h{i + 2}"]) for i in range(0, 8, 2)
    ]
    sizes = {(s.share, s.input_bytes, s.weight_bytes) for s in report.stage_files}
    assert sizes == {(0.25, 64 * 8 * 4, 4 * 8 * 256 * 4)}
    assert [(s.stage, s.depends_on) for s in report.segments] == [
        (0, []),
        (1, [0]),
        (2, [1]),
        (3, [2]),
    ]
    second = onnx.load(tmp_path / "out/segments/1.onnx").graph
    assert {tensor.name for tensor in second.initializer} == {"up2", "down2", "up3", "down3"}
    assert second.input[0].type.tensor_type.shape.dim[0].dim_param == "n"


def test_external_weights_are_split_with_the_stages(tmp_path):
    onnx.save(blocks(4), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    report = graphkiln.compile(tmp_path / "m.onnx", tmp_path / "out", segments=2)
    assert (tmp_path / "out/segments/1.onnx.data").stat().st_size == 4 * 8 * 256 * 4
    expected = run(blocks(4), FEEDS[0])
    assert_same_values(expected, [run_files(tmp_path, report, FEEDS[0])["h4"]])


def test_a_composite_stays_in_one_stage(tmp_path):
    half = pattern("half", op("Tanh", op("MatMul", wildcard())))
    report = staged(tmp_path, blocks(2), FEEDS, segments=6, patterns=[half])
    assert report.warnings == ["segments: 6 were asked for, but the graph allows only 4"]
    files = [onnx.load(tmp_path / "out" / stage.file) for stage in report.stage_files]
    assert [len(each.functions) for each in files] == [1, 0, 1, 0]


def test_work_inside_an_if_is_cut_too(tmp_path):
    text = """g (float[n,8] x, bool c) => (float[n,8] y, float[n,8] z) { y, z = If (c) <
        then_branch = t () => (float[n,8] p, float[n,8] e) {
            e = MatMul(x, w) f = Tanh(e) g = MatMul(f, w) h = Sin(g) i = Add(h, e)
            p = MatMul(i, w) },
        else_branch = e () => (float[n,8] q, float[n,8] r) { r = Neg(x) q = MatMul(r, w) }> }"""
    feeds = [{"x": normal(n, 8), "c": np.array(c)} for n, c in ((40, True), (5, False), (0, True))]
    report = staged(tmp_path, parse(text, w=normal(8, 8) / 3), feeds, segments=3)
    assert (len(report.stage_files), report.warnings) == (3, [])
    assert max(stage.share for stage in report.stage_files) < 0.45


def test_odd_inputs_and_outputs_pass_through_stages(tmp_path):
    text = """g (float[2] x, float[2] unused, float[2] scale)
        => (float[2] y, float[2] x, float[2] k, float[2] a) {
        a = Mul(x, scale) b = Sin(a) c = Mul(b, scale) y = Add(c, x) }"""
    model, feed = parse(text, scale=normal(2), k=normal(2)), {"x": normal(2), "unused": normal(2)}
    staged(tmp_path, model, [feed, feed | {"scale": normal(2, seed=5)}], segments=3)


INSIDE = """m = ReduceMin(x) k = Less(m, hundred) a = If (k) <
    then_branch = t () => (float[64] p) { p = RandomNormalLike(x) },
    else_branch = e () => (float[64] q) { q = Neg(x) }>"""


@pytest.mark.parametrize("mode", ["segments", "operators"])
@pytest.mark.parametrize("first", ["a = RandomNormalLike(x)", INSIDE], ids=["plain", "inside"])
def test_draws_in_different_parts_stay_independent(tmp_path, mode, first):
    text = f"""g (float[64] x) => (float[64] a, float[64] b) <float hundred = {{100}}> {{
        {first} b = RandomNormalLike(a) }}"""
    report = bundled(tmp_path, text, segments=4)
    first, second = graphkiln.load_session(tmp_path / "out", mode=mode).run(None, {"x": normal(64)})
    values = run_files(tmp_path, report, {"x": normal(64)})
    assert not np.array_equal(first, second)
    assert not np.array_equal(values["a"], values["b"])


def test_stages_whose_sessions_have_different_opsets(tmp_path):
    """Lowering raises the opset of the stage that has a product."""
    text = """g (float[n,64] x) => (float[?,?] y) {
        a = Pad<pads=[1,0,0,0]>(x) b = MatMul(a, w) c = Sin(b)
        d = Pad<pads=[0,1,0,0]>(c) y = Cos(d) }"""
    model = parse(text, opset=9, w=normal(64, 64) / 8)
    report = staged(tmp_path, model, [{"x": normal(4, 64)}], segments=5, threads=1)
    assert [segment.output_bytes for segment in report.segments] == [1280] * 3 + [1300] * 2
