import itertools
import random

from graphkiln.backend.placement.segments import partition
from graphkiln.ir.load import load
from tests.graphs import normal, write


def segments_of(tmp_path, text, on_gpu, **weights):
    graph = load(write(tmp_path / "m.onnx", text, **weights), tmp_path).model.graph
    return partition(graph, lambda node: "gpu" if node.outputs[0].name in on_gpu else "cpu")


def outline(segment):
    made = "".join(node.outputs[0].name for node in segment.nodes)
    crossing = ("".join(v.name for v in values) for values in (segment.inputs, segment.outputs))
    return segment.device, made, segment.depends_on, *crossing


def test_one_device_gives_one_segment_without_its_weights(tmp_path):
    text = "g (float[2] x) => (float[2] b) { a = Mul (x, w) b = Neg (a) }"
    (segment,) = segments_of(tmp_path, text, "", w=normal(2))
    assert outline(segment) == ("cpu", "ab", [], "x", "b")


def test_nodes_round_another_device_are_not_merged_into_a_cycle(tmp_path):
    text = "g (float[2] x) => (float[2] c) { a = Neg (x) b = Abs (a) c = Add (a, b) }"
    assert list(map(outline, segments_of(tmp_path, text, "b"))) == [
        ("cpu", "a", [], "x", "a"),
        ("gpu", "b", [0], "a", "b"),
        ("cpu", "c", [0, 1], "ab", "c"),
    ]


def test_interleaved_branches_share_their_segments(tmp_path):
    text = """g (float[2] x) => (float[2] e) {
        a = Neg (x) b = Abs (a) c = Exp (x) d = Sin (c) e = Add (b, d) }"""
    assert [outline(s)[:2] for s in segments_of(tmp_path, text, "bde")] == [
        ("cpu", "ac"),
        ("gpu", "bde"),
    ]


def test_a_capture_is_a_dependency(tmp_path):
    text = """g (float[2] x, bool c) => (float[2] y) { a = Neg (x)
        y = If (c) <then_branch = t () => (float[2] p) { p = Abs (a) },
                    else_branch = e () => (float[2] q) { q = Abs (x) }> }"""
    assert outline(segments_of(tmp_path, text, "y")[1]) == ("gpu", "y", [0], "cax", "y")


def test_segments_of_random_graphs_cover_them_and_only_look_back(tmp_path):
    rng = random.Random(0)
    for _ in range(20):
        body = " ".join(
            f"v{i} = Add (v{rng.randrange(i)}, v{rng.randrange(i)})" for i in range(1, 40)
        )
        on_gpu = {f"v{i}" for i in range(40) if rng.random() < 0.5}
        segments = segments_of(tmp_path, f"g (float[1] v0) => (float[1] v39) {{ {body} }}", on_gpu)
        available = {"v0"}
        for index, segment in enumerate(segments):
            assert all(earlier < index for earlier in segment.depends_on)
            local = {value.name for value in segment.inputs}
            assert local <= available
            for node in segment.nodes:
                assert {value.name for value in node.inputs} <= local
                assert (node.outputs[0].name in on_gpu) == (segment.device == "gpu")
                local.add(node.outputs[0].name)
            available |= {value.name for value in segment.outputs}
        assert sum(len(segment.nodes) for segment in segments) == 39


def test_the_device_that_starts_is_the_one_that_gives_fewest_segments(tmp_path):
    text = "g (float[2] x) => (float[2] c) { a = Neg (x) b = Abs (x) c = Add (a, b) }"
    assert [outline(s)[:2] for s in segments_of(tmp_path, text, "b")] == [
        ("gpu", "b"),
        ("cpu", "ac"),
    ]


def test_no_assignment_to_segments_has_fewer(tmp_path):
    rng = random.Random(1)
    for _ in range(30):
        reads = {i: (rng.randrange(i), rng.randrange(i)) for i in range(1, 7)}
        body = " ".join(f"v{i} = Add (v{a}, v{b})" for i, (a, b) in reads.items())
        on_gpu = {i for i in reads if rng.random() < 0.5}
        text = f"g (float[1] v0) => (float[1] v6) {{ {body} }}"
        count = len(segments_of(tmp_path, text, {f"v{i}" for i in on_gpu}))
        for homes in itertools.product(range(count - 1), repeat=6):
            home = dict(enumerate((0, *homes)))
            is_sorted = all(home[each] <= home[i] for i in reads for each in reads[i])
            is_mixed = {home[i] for i in on_gpu} & {home[i] for i in reads.keys() - on_gpu}
            assert is_mixed or not is_sorted


def test_a_unit_waits_until_all_of_it_is_ready(tmp_path):
    text = "g (float[2] x) => (float[2] d) { a = Neg (x) b = Abs (a) c = Exp (x) d = Add (b, c) }"
    graph = load(write(tmp_path / "m.onnx", text), tmp_path).model.graph
    segments = partition(
        graph,
        lambda node: "cpu" if node.op_type == "Abs" else "gpu",
        lambda node: "unit" if node.op_type in ("Exp", "Add") else None,
    )
    assert [outline(segment)[1] for segment in segments] == ["a", "b", "cd"]
