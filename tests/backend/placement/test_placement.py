"""Back-offs and pins, on WebGPU."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphkiln
from graphkiln.patterns import op, pattern, wildcard
from graphkiln.runtime.manifest import Manifest
from graphkiln.targets import support
from tests.bundles import bundled
from tests.devices import assert_placed_as_reported, need_webgpu
from tests.graphs import normal, parse, run, write
from tests.search.precision import rigging
from tests.search.timers import compile_with

X = {"x": normal(8, 16)}
WEIGHTS = {"w": normal(16, 16, seed=1) / 4, "v": normal(16, 16, seed=2) / 4}


@pytest.fixture(autouse=True)
def _webgpu():
    need_webgpu()


def graph(body, **weights):
    return parse(f"g (float[n,16] x) => (float[?,?] y) {{ {body} }}", **WEIGHTS | weights)


def placed(folder, model, feeds=(X,), **options):
    report = bundled(folder, model, feeds, target="webgpu", **options)
    assert_placed_as_reported(folder / "out", report)
    return report


def reasons(report):
    return {each.output: each.reason for each in report.placement.back_offs}


def devices(report):
    return [segment.device for segment in report.segments]


LAYERS = "[first] a = MatMul(x, w) [act] b = Tanh(a) [second] c = MatMul(b, v) [last] y = Exp(c)"
# WebGPU has no Softsign.
SANDWICH = "a = MatMul(x, w) [odd] b = Softsign(a) y = MatMul(b, v)"


def test_a_model_that_the_device_runs_has_no_back_off(tmp_path):
    report = placed(tmp_path, graph(LAYERS), fallback=False)
    assert (report.placement.nodes, devices(report)) == ({"webgpu": 4}, ["webgpu"])
    session = graphkiln.load_session(tmp_path / "out")
    assert session.get_providers()[0] == "WebGpuExecutionProvider"


def test_segments_record_their_boundaries_and_weights(tmp_path):
    report = placed(tmp_path, graph(SANDWICH), [X, {"x": normal(3, 16)}])
    (back_off,) = report.placement.back_offs
    assert (back_off.node, back_off.operator, back_off.reason) == ("odd", "Softsign", "no_kernel")
    assert [
        (s.device, s.depends_on, s.inputs, s.outputs, s.moved_bytes, s.weight_bytes)
        for s in report.segments
    ] == [
        ("webgpu", [], ["x"], ["a"], 512, 1024),
        ("cpu", [0], ["a"], ["b"], 512, 0),
        ("webgpu", [1], ["b"], ["y"], 512, 1024),
    ]
    graphs = [onnx.load(tmp_path / "out" / segment.file).graph for segment in report.segments]
    assert [[tensor.name for tensor in g.initializer] for g in graphs] == [["w"], [], ["v"]]
    assert not report.placement.is_segmented


def test_an_element_type_is_told_from_a_missing_kernel(tmp_path):
    body = "d = Cast<to=11>(x) e = Neg(d) f = Cast<to=1>(e) y = MatMul(f, w)"
    report = placed(tmp_path, graph(body))
    assert reasons(report) == dict.fromkeys("def", "element_type")
    assert all("double" in each.detail for each in report.placement.back_offs)


def test_a_small_island_backs_off_and_a_large_one_stays(tmp_path):
    body = """a = MatMul(x, w) b = Softsign(a) small = Tanh(b) c = Softsign(small)
        large = MatMul(c, v) d = Softsign(large) y = Mul(d, d)"""
    report = placed(tmp_path, graph(body))
    assert reasons(report) == dict.fromkeys("bcd", "no_kernel") | {"small": "island"}
    assert devices(report) == ["webgpu", "cpu"] * 2 + ["webgpu"]
    assert "small" not in reasons(placed(tmp_path, graph(body), place={"Tanh": "webgpu"}))


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ({"act": "cpu"}, "b"),
        ({"MatMul": "cpu", "act": "webgpu"}, "ac"),
        ({"op:MatMul": "cpu", "name:second": "webgpu"}, "a"),
        ({"*st": "cpu"}, "ay"),
        ({"*": "cpu", "*st": "webgpu", "Tanh": "webgpu"}, "c"),
    ],
)
def test_pins_are_honoured_by_one_session(tmp_path, place, expected):
    report = placed(tmp_path, graph(LAYERS), place=place)
    assert reasons(report) == dict.fromkeys(expected, "pinned")
    assert not report.placement.is_segmented


CONV = """g (float[1,4,6,6] x) => (float[1,4,6,6] y) {
    [conv] a = Conv(x, k) [norm] b = BatchNormalization(a, s, s, s, s) [act] c = Relu(b)
    [same] d = Identity(c) [end] y = Conv(d, k) }"""


@pytest.mark.parametrize(("name", "output"), [("conv", "b"), ("norm", "b"), ("act", "c")])
def test_a_pin_follows_our_fusions_and_stops_those_of_the_runtime(tmp_path, name, output):
    model = parse(CONV, k=normal(4, 4, 1, 1), s=np.full(4, 2, np.float32))
    report = placed(tmp_path, model, [{"x": normal(1, 4, 6, 6)}], place={name: "cpu"})
    assert reasons(report) == {output: "pinned"}


def test_a_pin_on_what_is_removed_warns(tmp_path):
    model = parse(CONV, k=normal(4, 4, 1, 1), s=np.full(4, 2, np.float32))
    report = placed(tmp_path, model, [{"x": normal(1, 4, 6, 6)}], place={"same": "cpu"})
    assert (reasons(report), report.warnings) == (
        {},
        ["place: what 'same' matches is optimised away"],
    )


def test_pins_and_back_offs_reach_into_subgraphs(tmp_path):
    text = """g (float[8,16] x, bool c) => (float[8,16] y) { a = MatMul(x, w)
        y = If (c) <then_branch = t () => (float[8,16] p) { o = Abs(a) p = Sqrt(o) },
                    else_branch = e () => (float[8,16] q) { q = Softsign(a) }> }"""
    feeds = [X | {"c": np.array(each)} for each in (True, False)]
    report = placed(tmp_path, parse(text, **WEIGHTS), feeds, place={"Abs": "cpu"})
    assert reasons(report) == {"o": "pinned", "q": "no_kernel"}


PAIR = pattern("pair", op(["Softsign", "Tanh"], op("MatMul", wildcard())))


def test_a_composite_is_never_split(tmp_path):
    report = placed(tmp_path, graph(SANDWICH), patterns=[PAIR])
    assert reasons(report) == {"a": "composite", "b": "no_kernel"}
    for selector in ("pair", "Tanh"):
        report = placed(tmp_path, graph(LAYERS), patterns=[PAIR], place={selector: "cpu"})
        assert reasons(report) == dict.fromkeys("ab", "pinned")


def test_without_layer_annotations_a_pin_makes_the_bundle_segmented(tmp_path, monkeypatch):
    """As with a build of ONNX Runtime that ignores the setting."""
    monkeypatch.setattr(support, "LAYER_CONFIG", {"session.unknown": "1"})
    report = placed(tmp_path, graph(LAYERS), [X, {"x": normal(40, 16)}], place={"act": "cpu"})
    assert (report.placement.is_segmented, reasons(report)) == (True, {"b": "pinned"})
    assert devices(report) == ["webgpu", "cpu", "webgpu"]
    assert json.loads((tmp_path / "out/manifest.json").read_text())["session"] is None
    manifest = Manifest.read(tmp_path / "out")
    own = {path for path in manifest.files if path.startswith("session/")}
    assert set(manifest.files_for([vars(manifest.fingerprint)])) == own
    assert report.memory.unknown == []
    with pytest.raises(graphkiln.GraphkilnError, match="mode='segments'"):
        graphkiln.load_session(tmp_path / "out", mode="whole")


def test_a_kernel_that_is_wrong_backs_off(tmp_path):
    """The provider ignores `training_mode`."""
    text = """g (float[4,3,2,2] x) => (float[4,3,2,2] y) { a = Neg(x)
        b, mean, var = BatchNormalization<training_mode=1>(a, s, t, m, d) y = Abs(b) }"""
    model = parse(text, **{name: np.full(3, i, np.float32) for i, name in enumerate("stmd", 1)})
    report = placed(tmp_path, model, [{"x": normal(4, 3, 2, 2)}])
    assert reasons(report) == {"b": "wrong_result"}
    assert [(b.owner, b.rule) for b in report.blamed] == [
        ("webgpu", "kernel for BatchNormalization")
    ]


def test_stages_are_cut_by_device_too(tmp_path):
    body = SANDWICH.replace("y =", "c =") + " d = MatMul(c, w) y = MatMul(d, v)"
    report = placed(tmp_path, graph(body), segments=2)
    assert len(report.stage_files) == 2
    assert {s.stage for s in report.segments} == {0, 1}
    assert devices(report).count("cpu") == 1


def test_tensors_stay_on_the_device_between_parts(tmp_path, monkeypatch):
    placed(tmp_path, graph(LAYERS), segments=4)
    session, read_back = graphkiln.load_session(tmp_path / "out", mode="segments"), []
    bind, numpy = ort.IOBinding.bind_ortvalue_input, ort.OrtValue.numpy
    bound = {}

    def binding(self, name, value):
        bound[name] = value.device_name()
        bind(self, name, value)

    monkeypatch.setattr(ort.IOBinding, "bind_ortvalue_input", binding)
    monkeypatch.setattr(ort.OrtValue, "numpy", lambda v: read_back.append(v.shape()) or numpy(v))
    session.run(None, X)
    assert bound == {"x": "cpu"} | dict.fromkeys("abc", "webgpu")
    assert len(read_back) == 1


def test_each_device_has_an_arena_and_nothing_is_in_place_across_them(tmp_path):
    body = "a = MatMul(x, w) b = Softsign(a) c = Neg(b) d = Exp(c) y = MatMul(d, v)"
    memory = placed(tmp_path, graph(body)).memory
    assert {arena.device for arena in memory.arenas} == {"cpu", "webgpu"}
    assert {t.name: t.overwrites for t in memory.tensors if t.overwrites} == {"d": "c"}
    copies = {(t.name, t.copied_from, t.device) for t in memory.tensors if t.copied_from}
    assert copies == {("x", "cpu", "webgpu"), ("a", "webgpu", "cpu"), ("b", "cpu", "webgpu")}


def test_a_host_without_the_device_warns_or_refuses(tmp_path):
    placed(tmp_path, graph(LAYERS))
    manifest = json.loads((path := tmp_path / "out/manifest.json").read_text())
    manifest["fingerprint"]["plugin"] = "0.0.1"
    path.write_text(json.dumps(manifest))
    with pytest.warns(graphkiln.HostMismatchWarning, match="0.0.1.*on the CPU"):
        assert graphkiln.load_session(tmp_path / "out").get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(graphkiln.GraphkilnError, match="does not suit"):
        graphkiln.load_session(tmp_path / "out", fallback=False)


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        ({"fallback": False}, "placement_failed", "1 of 3 nodes.*Softsign 'odd'.*no kernel"),
        ({"place": {"odd": "webgpu"}}, "placement_failed", "'odd' cannot go to webgpu.*no kernel"),
        ({"place": {"Matmul": "cpu"}}, "invalid_options", "no node matches.*did you mean 'MatMul'"),
        ({"place": {"odd": "cuda"}}, "invalid_options", "it is webgpu or cpu"),
        ({"place": {"o*": "cpu", "*d": "webgpu"}}, "invalid_options", "on different devices"),
        ({"provider_options": {"dawnProcTable": "1"}}, "invalid_options", "has no option"),
        ({"provider_options": {"preferredLayout": "/x"}}, "invalid_options", "must match NCHW"),
        ({"precision": "int8", "max_error": 0.1}, "invalid_options", "webgpu offers fp16"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, options, code, cause):
    text = f"g (float[8,16] x) => (float[8,16] y) {{ {SANDWICH} }}"
    model = write(tmp_path / "m.onnx", text, **WEIGHTS)
    with pytest.raises(graphkiln.GraphkilnError, match=cause) as refusal:
        graphkiln.compile(model, tmp_path / "out", target="webgpu", **options)
    assert (refusal.value.code, (tmp_path / "out").exists()) == (code, False)


def test_fp16_runs_on_the_device(tmp_path):
    model, samples = (
        rigging.feed_forward(tmp_path / "m.onnx"),
        rigging.feeds((2, 5, 64), (1, 9, 64)),
    )
    options = {"precision": "fp16", "max_error": 0.01, "samples": samples, "segments": 2}
    report = compile_with(rigging.FixedTimer(), model, tmp_path / "out", target="webgpu", **options)
    assert (report.summary.verdict, report.placement.back_offs) == ("approximate", [])
    for mode in ("whole", "segments"):
        (actual,) = graphkiln.load_session(tmp_path / "out", mode=mode).run(None, samples[0])
        assert 1e-5 < rigging.l2(actual, run(model, samples[0])[0]) <= 0.01


def test_a_model_that_is_all_on_the_cpu_keeps_the_order_of_its_outputs(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "LAYER_CONFIG", {"session.unknown": "1"})
    text = "g (float[8,16] x) => (float[8,16] y, float[8,16] a) { a = Sin(x) y = Cos(a) }"
    report = placed(tmp_path, text, place={"*": "cpu"})
    assert report.warnings == ["no node runs on webgpu: all have backed off"]


BRANCHES = """g (float[8,16] x, bool c) => (float[8,16] y) { [choice] y = If (c) <
    then_branch = t () => (float[8,16] p) { a = MatMul(x, w) b = Tanh(a) p = MatMul(b, v) },
    else_branch = e () => (float[8,16] q) { q = Neg(x) }> }"""
EITHER = [X | {"c": np.array(each)} for each in (True, False)]


def test_a_pin_holds_for_every_part_of_an_if_that_stages_split(tmp_path):
    report = placed(tmp_path, parse(BRANCHES, **WEIGHTS), EITHER, place={"If": "cpu"}, segments=2)
    assert devices(report) == ["cpu", "cpu"]
    assert all(stage.back_offs for stage in report.stage_files)


def test_nothing_inside_a_node_on_the_cpu_can_be_pinned_to_the_device(tmp_path):
    with pytest.raises(graphkiln.GraphkilnError, match=r"'b' cannot go.*inside 'choice'"):
        placed(tmp_path, parse(BRANCHES, **WEIGHTS), EITHER, place={"If": "cpu", "b": "webgpu"})


def test_a_type_that_numpy_lacks_crosses_stages(tmp_path):
    placed(tmp_path, graph("a = Cast<to=16>(x) b = Cast<to=1>(a) y = MatMul(b, w)"), segments=3)
