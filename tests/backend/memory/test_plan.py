import itertools
import random

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.backend.memory import arena
from graphkiln.backend.memory.lifetimes import Buffer
from graphkiln.backend.memory.program import ELEMENTWISE
from graphkiln.ir.operators import UNARY
from tests.backend.memory.execution import execute
from tests.bundles import bundled
from tests.conformance.judge import assert_same_values, try_run
from tests.conformance.random_steps import random_model
from tests.graphs import normal, parse, run

X = {"x": normal(4, 16)}


def planned(folder, model, feed=X, **options):
    """The plan's tensors by name, after it has given the right outputs and spared the inputs."""
    model = parse(model) if isinstance(model, str) else model
    memory, before = bundled(folder, model, [feed], **options).memory, repr(feed)
    expected = graphkiln.load_session(folder / "out").run(None, feed)
    assert_same_values(expected, execute(folder / "out", memory, feed))
    assert repr(feed) == before
    assert memory.lower_bound_bytes <= memory.peak_bytes
    return memory, {tensor.name: tensor for tensor in memory.tensors}


def graph(body, outputs="float[?,?] y", **weights):
    return parse(f"g (float[n,16] x) => ({outputs}) {{ {body} }}", **weights)


def in_place(tensors):
    return {name: tensor.overwrites for name, tensor in tensors.items() if tensor.overwrites}


def test_sizes_lifetimes_and_the_peak(tmp_path):
    body = "a = Sin(x) wide = Concat<axis=1>(a, x) b = Softmax(wide) c = ReduceMax(b) y = Mul(a, c)"
    memory, tensors = planned(tmp_path, graph(body))
    assert {name: (t.bytes, t.first, t.last) for name, t in tensors.items()} == {
        "a": (256, 0, 4),
        "wide": (512, 1, 2),
        "b": (512, 2, 3),
        "c": (4, 3, 4),
        "y": (256, 4, 5),
    }
    (only,) = memory.arenas
    assert (memory.peak_bytes, memory.lower_bound_bytes, only.peak_step) == (1280, 1280, 2)
    assert only.peak_tensors == ["wide", "b", "a"]
    assert (only.live_bytes, memory.input_shapes) == ([256, 768, 1280, 772, 260], {"x": [4, 16]})


@pytest.mark.parametrize(
    ("body", "native"),
    [
        ("a = Sin(x) v = Reshape(a, flat) b = Cos(v) u = Unsqueeze(b, axes) y = Exp(u)", False),
        # All of that is one native kernel, so here the chain starts later and ends in two outputs.
        ("a = Softmax(x) v = Reshape(a, flat) b = Cos(v) y = Unsqueeze(b, axes)", True),
    ],
)
def test_a_chain_of_views_and_elementwise_operators_needs_one_buffer(tmp_path, body, native):
    model = graph(body, "float[?,?] y" + ", float[?] b" * native, flat=[-1], axes=[0])
    memory, tensors = planned(tmp_path, model, native=native)
    assert memory.peak_bytes == 256
    assert in_place(tensors)
    assert any(tensor.view_of for tensor in tensors.values())


@pytest.mark.parametrize(
    ("body", "outputs", "options"),
    [
        ("y = Sin(x)", "", {}),
        ("v = Flatten<axis=0>(x) y = Add(v, row)", "", {}),
        ("a = Softmax(x) y = Sin(a)", ", float[?,?] a", {}),
        ("a = Softmax(x) y = Sin(a)", "", {"keep": ["a"]}),
        ("a = Softmax(x) v = Flatten<axis=0>(a) y = Sin(a)", ", float[?,?] v", {}),
        ("a = Softmax(x) b = Sin(a) y = Concat<axis=0>(a, b)", "", {}),
        ("a = ReduceMax(x) y = Add(a, x)", "", {}),
        ("a = Softmax(x) b = Cast<to=6>(a) y = Concat<axis=0>(a, a)", ", int32[?,?] b", {}),
    ],
    ids=["input", "its view", "output", "kept", "view out", "read later", "broadcast", "cast"],
)
@pytest.mark.parametrize("native", [True, False])
def test_what_must_not_be_written_over(tmp_path, body, outputs, options, native):
    model = graph(body, "float[?,?] y" + outputs, row=normal(1, 64))
    options = options | {"native": native}
    onnx.save(model, tmp_path / "m.onnx")
    memory = graphkiln.compile(tmp_path / "m.onnx", tmp_path / "out", samples=[X], **options).memory
    assert not any(tensor.overwrites for tensor in memory.tensors)
    assert_same_values(
        run(model, X), execute(tmp_path / "out", memory, X)[: len(model.graph.output)]
    )


def test_a_native_loop_that_moves_elements_does_not_work_in_place(tmp_path):
    _, tensors = planned(tmp_path, graph("a = Softmax(x) t = Transpose(a) y = Sin(t)"))
    assert (list(tensors), in_place(tensors)) == (["a", "y"], {})


def test_a_native_elementwise_loop_is_right_in_place(tmp_path):
    """Its input is read twice, its result is a view, and its rows end in part of a vector."""
    body = "a = Softmax(x) b = Mul(a, row) c = Exp(b) d = Sub(c, a) y = Flatten<axis=0>(d)"
    model = parse(f"g (float[n,37] x) => (float[?,?] y) {{ {body} }}", row=normal(37))
    _, tensors = planned(tmp_path, model, {"x": normal(300, 37)})
    assert in_place(tensors) == {"y": "a"}


def test_every_elementwise_kernel_of_onnx_runtime_is_right_in_place(tmp_path):
    """On each operand, at a size that takes the vector loops and their tails."""
    overwritten = set()
    for operator in sorted(ELEMENTWISE):
        operands = ["a"] if operator in UNARY else ["a, x", "x, a"]
        operands = {"Where": ["c, a, x", "c, x, a"], "Clip": ["a, low"]}.get(operator, operands)
        settings = {"BitShift": '<direction="LEFT">', "Mod": "<fmod=1>"}.get(operator, "")
        for each, dtype in itertools.product(operands, ("float32", "uint32", "bool")):
            name, result = {"float32": "float"}.get(dtype, dtype), f"{operator}{settings}({each})"
            ends = f"({name}[33,33] x, bool[33,33] c) => ({name}[33,33] y)"
            text = f"g {ends} {{ a = Transpose(x) y = {result} }}"
            model = parse(text, opset=21, low=np.array(0.5, dtype))
            x = (
                normal(33, 33) > 0
                if dtype == "bool"
                else (abs(normal(33, 33)) * 3 + 1).astype(dtype)
            )
            feed = {"x": x / 12 if dtype == "float32" else x, "c": normal(33, 33, seed=1) > 0}
            if try_run(model, feed) is not None:
                onnx.save(model, tmp_path / "m.onnx")
                memory = graphkiln.compile(
                    tmp_path / "m.onnx", tmp_path / "out", verify=False, native=False
                ).memory
                assert_same_values(
                    run(model, feed), execute(tmp_path / "out", memory, feed), result
                )
                overwritten.update(operator for tensor in memory.tensors if tensor.overwrites)
    assert len(overwritten) >= 45


def test_blocked_layouts_have_sizes_and_the_names_of_the_original(digits, tmp_path):
    memory, _ = planned(tmp_path, onnx.load(digits), {"image": normal(2, 1, 28, 28)})
    original = {name for node in onnx.load(digits).graph.node for name in node.output}
    assert memory.unknown == []
    assert {tensor.origin for tensor in memory.tensors} <= original


@pytest.mark.parametrize(
    ("body", "unknown"),
    [
        ("p = Relu(x) i = NonZero(p) y = Cast<to=1>(i)", {"i", "y"}),
        ("i = NonZero(x) f = Cast<to=1>(i) y = ReduceLogSumExp(f)", {"i", "f"}),
        ("i = NonZero(x) f = Cast<to=1>(i) y = ReduceSum(f)", {"i"}),  # `f` is inside a kernel.
        ("m = ArgMax(x) k = ReduceMin(m) e = Reshape(k, flat) y = Slice(x, e, ends)", {"y"}),
        ("i = NonZero(x) s = Shape(i) y = ConstantOfShape(s)", {"i", "y"}),
        (
            "s = Shape(x) f = Cast<to=1>(s) r = Sqrt(f) t = Cast<to=7>(r) y = ConstantOfShape(t)",
            set(),
        ),
    ],
)
def test_sizes_that_depend_on_data_are_unknown(tmp_path, body, unknown):
    memory, tensors = planned(tmp_path, graph(body, flat=[-1], ends=[9]))
    assert set(memory.unknown) == unknown
    assert all((tensors[name].bytes, tensors[name].offset) == (None, None) for name in unknown)


def test_a_subgraph_keeps_what_it_captures_alive(tmp_path):
    text = """g (float[4,16] x, bool c) => (float[4,16] y) { a = Softmax(x) b = Sin(a)
        [choice] y = If (c) <then_branch = t () => (float[4,16] p) { p = Add(a, b) },
                             else_branch = e () => (float[4,16] q) { q = Neg(b) }> }"""
    memory, tensors = planned(tmp_path, text, X | {"c": np.array(True)})
    assert (tensors["a"].last, in_place(tensors), memory.unplanned) == (2, {}, ["choice"])


def test_the_plan_is_for_the_test_shapes_or_the_largest_sample(tmp_path):
    samples = [{"x": normal(n, 16)} for n in (2, 9, 3)]
    assert bundled(tmp_path, graph("y = Sin(x)"), samples).memory.peak_bytes == 9 * 64
    report = bundled(tmp_path, graph("y = Sin(x)"), samples, test_shapes={"x": [5, 16]})
    assert report.memory.peak_bytes == 5 * 64
    assert (
        bundled(tmp_path, graph("y = Sin(x)"), verify=False, require_verified=False).memory is None
    )


@pytest.mark.exhaustive
def test_plans_of_random_graphs_run_in_one_buffer(tmp_path):
    shared = 0
    for seed in range(40):
        model, feeds = random_model(seed, 12)
        if feeds and not any("Sequence" in node.op_type for node in model.graph.node):
            onnx.save(model, tmp_path / "m.onnx")
            options = {"samples": feeds[:1], "measure": False}
            memory = graphkiln.compile(tmp_path / "m.onnx", tmp_path / "out", **options).memory
            expected = graphkiln.load_session(tmp_path / "out").run(None, feeds[0])
            assert_same_values(
                expected, execute(tmp_path / "out", memory, feeds[0]), f"seed {seed}"
            )
            shared += memory.peak_bytes < memory.unshared_bytes
    assert shared >= 15


def test_offsets_never_overlap_and_come_near_the_lower_bound():
    rng, ratios = random.Random(0), []
    for _ in range(40):
        buffers = [
            Buffer(
                rng.choice([3, 640, 4096, 9000, 65536]), i, min(i + rng.choice([1, 1, 2, 9]), 59)
            )
            for i in range(60)
        ]
        bound = max(arena.live_bytes([(b.size, b.first, b.last) for b in buffers], 60))
        offsets = arena.place(buffers, bound)
        for (a, at), (b, bt) in itertools.combinations(zip(buffers, offsets, strict=True), 2):
            assert a.last < b.first or at + a.size <= bt or bt + b.size <= at
        assert all(at % 64 == 0 for b, at in zip(buffers, offsets, strict=True) if b.size >= 64)
        ratios.append(arena.extent(buffers, offsets) / bound)
    assert 1 <= min(ratios) <= max(ratios) <= 1.05
