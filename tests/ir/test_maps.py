import onnx

import graphkiln
from tests.graphs import write

CLASSIFIER = """<ir_version: 8, opset_import: ["" : 18, "ai.onnx.ml" : 1]>
    g (map(string, float) features) => (seq(map(int64, float)) scores) {
        x = ai.onnx.ml.DictVectorizer <string_vocabulary = ["height", "width"]> (features)
        same = Identity (x)
        p = %s (same)
        scores = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 9]> (p)
    }"""


def test_maps_go_in_and_come_out(tmp_path):
    model = write(tmp_path / "m.onnx", CLASSIFIER % "Neg")
    summary = graphkiln.compile(model, tmp_path / "out").summary
    assert (summary.verdict, summary.nodes_after) == ("verified", 3)
    before, after = (onnx.load(path).graph for path in (model, tmp_path / "out" / "model.onnx"))
    assert (after.input, after.output) == (before.input, before.output)
    session = graphkiln.load_session(tmp_path / "out")
    assert session.run(None, {"features": {"width": 2.0}}) == [[{7: 0, 9: -2}]]


def test_the_values_in_maps_are_compared(tmp_path):
    a, b = (write(tmp_path / f"{kind}.onnx", CLASSIFIER % kind) for kind in ("Relu", "Abs"))
    assert graphkiln.verify(a, b).verdict == "different"
