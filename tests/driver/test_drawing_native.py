"""Which kernel and region a drawn node is given."""

from graphkiln.backend.native.summary import Home, add_sources
from graphkiln.driver.drawing import draw
from graphkiln.report import KernelRecord, Native
from tests.graphs import write


def test_a_node_that_lowering_has_merged_goes_with_its_reader(tmp_path):
    graph = "g (float[4] x) => (float[4] y) { a = Tan(x)  b = Sigmoid(a)  y = Mul(a, b) }"
    model = write(tmp_path / "m.onnx", graph)
    drawn = draw(model, tmp_path, homes={"a": Home(), "y": Home("Loop_0", 0)})
    assert [(each.operator, each.kernel, each.region) for each in drawn] == [
        ("input", None, None),
        ("Tan", None, None),
        ("Sigmoid", "Loop_0", 0),
        ("Mul", "Loop_0", 0),
        ("output", None, None),
    ]


def test_a_report_has_room_for_only_so_much_source():
    native = Native(kernels=[KernelRecord(name=name, operators=[], nodes=1) for name in "abc"])
    add_sources(native, {"a": "a" * 600_000, "b": "b" * 600_000, "c": "c"})
    assert [each.source is not None for each in native.kernels] == [True, False, True]
