import pytest

import graphkiln
from tests.devices import need_webgpu
from tests.graphs import normal, write

TWICE = """g (float[n, 4] x) => (float[n, 4] y) {
    a = Sin(x) b = Exp(a) c = Softmax(b) d = Sin(c) y = Exp(d) }"""


def edges(report):
    return [(node.name, [report.drawing[n].name for n in node.reads]) for node in report.drawing]


@pytest.mark.parametrize("fuse_groups", [False, True])
def test_groups_look_the_same_whether_or_not_they_are_functions(tmp_path, fuse_groups):
    report = graphkiln.compile(
        write(tmp_path / "m.onnx", TWICE), tmp_path / "o", fuse_groups=fuse_groups
    )
    assert [node.reads for node in report.drawing] == [[], [0], [1], [2], [3], [4], [5]]
    assert [node.operator for node in report.drawing][1:4] == ["Sin", "Exp", "Softmax"]
    _, a, b, c, d, y, _ = (node.group for node in report.drawing)
    assert a == b != d == y
    assert None not in (a, d)
    assert c != a
    assert report.drawing[5].makes == "y: float[?, 4]"


def test_branches_lead_to_their_node(tmp_path):
    text = """g (float[4] x, bool c) => (float[4] y) { y = If(c) <
        then_branch = t () => (float[4] a) { a = Sin(x) },
        else_branch = e () => (float[4] b) { b = Cos(x) }> }"""
    report = graphkiln.compile(write(tmp_path / "m.onnx", text), tmp_path / "o")
    assert edges(report)[2:5] == [("a", ["x"]), ("b", ["x"]), ("y", ["c", "a", "b"])]


def test_nodes_have_their_devices(tmp_path):
    need_webgpu()
    text = "g (float[64, 64] x) => (float[64, 64] y) { a = MatMul(x, w) y = Softmax(a) }"
    model = write(tmp_path / "m.onnx", text, w=normal(64, 64))
    report = graphkiln.compile(
        model, tmp_path / "o", target="webgpu", place={"MatMul": "webgpu", "Softmax": "cpu"}
    )
    assert [node.device for node in report.drawing] == [None, "webgpu", "cpu", None]


def test_the_race_is_reported_on_the_sample_unless_it_is_off(digits, tmp_path):
    report = graphkiln.compile(digits, tmp_path / "o", samples=[{"image": normal(3, 1, 28, 28)}])
    timing = report.timing
    assert (timing.is_sample, timing.input_shapes) == (True, {"image": [3, 1, 28, 28]})
    assert timing.low <= timing.speed_up <= timing.high
    assert report.summary.speed_up == (timing.speed_up if timing.is_judged else None)
    assert timing.original_ms / timing.compiled_ms == pytest.approx(timing.speed_up, rel=0.01)
    assert sum(timing.time_by_operator.values()) == pytest.approx(1, abs=0.01)
    for off in ({"measure": False}, {"verify": False}):
        assert graphkiln.compile(digits, tmp_path / "o", **off).summary.speed_up is None
