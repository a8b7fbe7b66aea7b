import json

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln import passes
from graphkiln.backend.optimisers import ALLOWED
from graphkiln.rewrite import Var, op, rule
from graphkiln.runtime.host import host_isa
from tests.graphs import normal, run, write

CUSTOM = """<ir_version: 10, opset_import: ["" : 18, "vendor" : 1]>
    g (float[2] x) => (float[2] y) { a = Identity (x) b = vendor.Magic <k = 3> (a) c = Identity (b)
    y = Neg (c) }"""


def fired(report):
    return {r.name: r.fired for stage in report.stages for r in stage.rules if r.fired}


def add_rule(monkeypatch, extra):
    monkeypatch.setitem(passes.PASSES, "fuse", [*passes.PASSES["fuse"], extra])


@rule(op.Relu(Var("x")))
def relu_is_abs(x, g):
    """Wrong for negative values only."""
    return g.Abs(x)


@rule(op.Gemm(Var("a"), Var("b"), Var("c")))
def bias_is_a_little_more(node, a, b, c, g):
    """Wrong by thousandths."""
    return g.Sum(g.like(node, a, b), g.constant(g.array(c) + 1e-3 * np.arange(10), like=c))


@rule(op.Reshape(Var("x"), shape=[0, 1568]))
def batch_is_two(x, g):
    """Right for one batch size only."""
    return g.Reshape(x, shape=[2, 1568])


def test_the_example_gives_every_pass_something_to_do(digits, tmp_path):
    report = graphkiln.compile(digits, tmp_path / "out")
    assert set(fired(report)) >= {
        "remove_dead_code",
        "remove_identity",
        "remove_dropout",
        "fold_constants",
        "merge_common_subexpressions",
        "fuse_conv_batchnorm",
        "fuse_matmul_add",
    }
    summary = report.summary
    assert (summary.verdict, summary.target) == ("verified", f"cpu:{host_isa()}")
    assert (summary.nodes_before, summary.nodes_after) == (19, 8)
    assert summary.bytes_after == (tmp_path / "out" / "model.onnx").stat().st_size
    assert [check.verdict for check in report.verification.values()] == ["verified"] * 3
    (segment,) = report.segments
    assert (segment.device, segment.inputs, segment.outputs) == ("cpu", ["image"], ["log_probs"])
    assert all(stage.seconds > 0 for stage in report.stages)
    assert graphkiln.Report(**json.loads((tmp_path / "out" / "report.json").read_text())) == report


@pytest.mark.parametrize(
    ("wrong", "tensor"),
    [(relu_is_abs, "active"), (bias_is_a_little_more, "logits"), (batch_is_two, "flat")],
)
def test_the_result_of_a_wrong_rule_is_not_handed_out(digits, tmp_path, monkeypatch, wrong, tensor):
    add_rule(monkeypatch, wrong)
    graphkiln.compile(digits, tmp_path / "unchecked.onnx", verify=False)
    assert graphkiln.verify(digits, tmp_path / "unchecked.onnx").verdict == "different"

    report = graphkiln.compile(digits, tmp_path / "out")
    assert [(b.owner, b.rule, b.tensor) for b in report.blamed] == [
        ("graphkiln", wrong.name, tensor)
    ]
    assert report.summary.verdict == "verified"
    assert wrong.name not in fired(report)
    assert "fuse_conv_batchnorm" in fired(report)
    feed = {"image": normal(5, 1, 28, 28)}
    session = graphkiln.load_session(tmp_path / "out")
    for outputs in (run(tmp_path / "out" / "model.onnx", feed), session.run(None, feed)):
        np.testing.assert_allclose(outputs, run(digits, feed), rtol=1e-4, atol=1e-5)


def test_two_wrong_rules_are_both_found(digits, tmp_path, monkeypatch):
    add_rule(monkeypatch, relu_is_abs)
    add_rule(monkeypatch, bias_is_a_little_more)
    report = graphkiln.compile(digits, tmp_path / "out.onnx")
    assert [blame.rule for blame in report.blamed] == ["relu_is_abs", "bias_is_a_little_more"]


def test_a_fault_that_no_rule_explains_fails_the_compile(digits, tmp_path, monkeypatch):
    def spoil(self, **_):
        next(n for n in self._model.graph if n.op_type == "LogSoftmax").op_type = "Softmax"

    monkeypatch.setattr("graphkiln.rewrite.manager.PassManager.finish", spoil)
    with pytest.raises(graphkiln.GraphkilnError, match="before any rule") as caught:
        graphkiln.compile(digits, tmp_path / "out")
    assert caught.value.code == "verification_failed"
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_rule_that_crashes_is_named(digits, tmp_path, monkeypatch):
    @rule(op.Relu())
    def crashes():
        raise KeyError("oops")

    add_rule(monkeypatch, crashes)
    report = graphkiln.compile(digits, tmp_path / "out.onnx")
    assert report.summary.verdict == "verified"
    assert [(b.rule, "oops" in b.reason) for b in report.blamed] == [("crashes", True)]


def test_a_wrong_optimiser_of_onnx_runtime_is_named_with_its_tensor(tmp_path, monkeypatch):
    monkeypatch.setitem(ALLOWED, "MatmulTransposeFusion", lambda _: True)
    text = """g (float[3,3] m, float[3] v) => (float[3] z) {
        t = Transpose <perm = [1, 0]> (m) y = MatMul (t, v) z = Tanh (y) }"""
    report = graphkiln.compile(write(tmp_path / "m.onnx", text), tmp_path / "out")
    assert [(b.owner, b.rule, b.tensor) for b in report.blamed] == [
        ("onnxruntime", "MatmulTransposeFusion", "y")
    ]
    feed = {"m": normal(3, 3), "v": normal(3)}
    (z,) = graphkiln.load_session(tmp_path / "out").run(None, feed)
    np.testing.assert_allclose(z, np.tanh(feed["m"].T @ feed["v"]), rtol=1e-4)


def test_two_wrong_optimisers_of_onnx_runtime_are_both_found(tmp_path, monkeypatch):
    unguarded = {"MatmulTransposeFusion", "DoubleQDQPairsRemover"}
    for name in unguarded:
        monkeypatch.setitem(ALLOWED, name, lambda _: True)
    text = """g (float[3,3] m, float[3] v, float[64] a) => (float[3] y, float[64] z)
        <float coarse = {0.5}, float fine = {0.01}, uint8 zero = {128}> {
        t = Transpose <perm = [1, 0]> (m) y = MatMul (t, v)
        b = QuantizeLinear (a, coarse, zero) c = DequantizeLinear (b, coarse, zero)
        d = QuantizeLinear (c, fine, zero) e = DequantizeLinear (d, fine, zero) z = Neg (e) }"""
    report = graphkiln.compile(write(tmp_path / "m.onnx", text), tmp_path / "out")
    assert {blame.rule for blame in report.blamed} == unguarded
    assert report.summary.verdict == "verified"


def test_a_skipped_rule_does_not_fire(digits, tmp_path):
    report = graphkiln.compile(digits, tmp_path / "out.onnx", skip=["fuse_conv_batchnorm"])
    assert report.operators["after"]["BatchNormalization"] == 1


def test_dumps_show_the_graph_round_each_pass(digits, tmp_path):
    graphkiln.compile(digits, tmp_path / "out", dump_ir=True)
    graphkiln.compile(digits, tmp_path / "out.onnx", dump_ir=True)
    for folder in (tmp_path / "out" / "ir", tmp_path / "out.onnx.ir"):
        dumps = {path.stem: path.read_text() for path in sorted(folder.glob("*.onnxtxt"))}
        assert list(dumps) == ["0-load", "1-simplify", "2-recognise", "3-fuse"]
        assert ["Dropout" in text for text in dumps.values()] == [True, False, False, False]
        assert ["Gemm" in text for text in dumps.values()] == [False, False, False, True]
        assert str(tmp_path) not in "".join(dumps.values())


def test_a_custom_operator_passes_through_unverified(tmp_path):
    report = graphkiln.compile(write(tmp_path / "m.onnx", CUSTOM), tmp_path / "out")
    assert report.summary.verdict == "unverified"
    assert "Magic" in report.summary.reason
    assert str(tmp_path) not in report.model_dump_json()
    assert "only the portable graph" in report.warnings[0]
    nodes = onnx.load(tmp_path / "out" / "model.onnx").graph.node
    assert [(node.op_type, len(node.attribute)) for node in nodes] == [("Magic", 1), ("Neg", 0)]


@pytest.mark.parametrize("out", ["out", "out.onnx"])
def test_require_verified_makes_unverified_a_failure(tmp_path, out):
    with pytest.raises(graphkiln.GraphkilnError, match="Magic") as caught:
        graphkiln.compile(write(tmp_path / "m.onnx", CUSTOM), tmp_path / out, require_verified=True)
    assert caught.value.code == "verification_failed"
    assert not (tmp_path / out).exists()


def test_without_verification_the_verdict_says_so(digits, tmp_path):
    summary = graphkiln.compile(digits, tmp_path / "out", verify=False).summary
    assert (summary.verdict, summary.reason) == ("unverified", "verification was switched off")


@pytest.mark.parametrize("verify", [True, False])
def test_a_model_that_onnx_runtime_refuses_is_invalid(tmp_path, verify):
    text = "g (float[2] x, int64[2] n) => (float[2] y) { y = Add (x, n) }"
    with pytest.raises(graphkiln.GraphkilnError, match=r"m\.onnx: ONNX Runtime refuses") as caught:
        graphkiln.compile(write(tmp_path / "m.onnx", text), tmp_path / "out", verify=verify)
    assert caught.value.code == "invalid_model"
    assert str(tmp_path) not in caught.value.message


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        ({"traget": "cpu"}, "invalid_options", "unknown option 'traget': did you mean 'target'"),
        ({"verify": "perhaps"}, "invalid_options", "option 'verify'"),
        ({"skip": ["remove_idenity"]}, "invalid_options", "did you mean 'remove_identity'"),
        ({"emit": "graph"}, "invalid_options", "must end in .onnx"),
        ({"verify": False, "require_verified": True}, "invalid_options", "needs verification"),
        ({"target": "tpu"}, "unknown_target", "'tpu': this host offers cpu:"),
        ({"target": "cpu:vector9000"}, "unknown_target", "cpu:generic"),
    ],
)
def test_a_wrong_option_is_named(digits, tmp_path, options, code, cause):
    with pytest.raises(graphkiln.GraphkilnError, match=cause) as caught:
        graphkiln.compile(digits, tmp_path / "out", **options)
    assert caught.value.code == code


def test_equal_options_are_spelled_alike():
    first = graphkiln.Options(skip=["b", "a", "a"], verify=True, input_shapes={"x": [1], "y": [2]})
    second = graphkiln.Options(input_shapes={"y": (2,), "x": (1,)}, skip=("a", "b"))
    assert first.canonical() == second.canonical() != graphkiln.Options().canonical()


def test_optimisers_that_fail_on_rare_inputs_are_always_off(tmp_path):
    text = """g (float[6] x, int64 a) => (float[?] y) <int64 two = {2}, int64 one = {1}> {
        r = Range (a, two, one) y = Gather (x, r) }"""
    x = np.arange(6, dtype=np.float32)
    sample = {"x": x, "a": np.array(0)}
    graphkiln.compile(write(tmp_path / "m.onnx", text), tmp_path / "out", samples=[sample])
    (y,) = graphkiln.load_session(tmp_path / "out").run(None, {"x": x, "a": np.array(-2)})
    assert y.tolist() == [4, 5, 0, 1]


@pytest.mark.parametrize("text", [b"title", b"Relu"])
def test_a_name_that_is_not_text_is_blamed_on_the_file(tmp_path, text):
    source = '<ir_version: 9, opset_import: ["": 17]> title (float[4] x) => (float[4] y) {'
    data = onnx.parser.parse_model(source + "y = Relu(x) }").SerializeToString()
    (tmp_path / "m.onnx").write_bytes(data.replace(text, b"\xff" + text[1:]))
    with pytest.raises(graphkiln.GraphkilnError, match="is not UTF-8") as caught:
        graphkiln.compile(tmp_path / "m.onnx", tmp_path / "out")
    assert caught.value.code == "invalid_model"
