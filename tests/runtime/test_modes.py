import json
import weakref

import numpy as np
import pytest

import graphkiln
from graphkiln.runtime.chain import Part
from tests.bundles import assert_runs_like, bundled
from tests.graphs import normal, parse, run

each_mode = pytest.mark.parametrize("mode", ["segments", "operators"])
# No two of these fuse. The first three become native kernels.
CHAIN = """g (float[n,4] x, int64[1] pick) => (float[1,4] y) {
    [sine] a = Sin(x) b = Cos(a) c = Softmax(b) d = Einsum <equation = "ij,ij->ij"> (c, a)
    [choose] y = Gather(d, pick) }"""
FEED = {"x": normal(3, 4), "pick": np.array([1])}


@pytest.fixture
def bundle(tmp_path):
    bundled(tmp_path, CHAIN, [FEED], segments=5)
    return tmp_path / "out"


@each_mode
def test_the_interface_is_that_of_the_whole_session(bundle, mode):
    def ends(session):
        return [(a.name, a.type, a.shape) for a in (*session.get_inputs(), *session.get_outputs())]

    session = graphkiln.load_session(bundle, mode=mode)
    assert ends(session) == ends(graphkiln.load_session(bundle))
    listed = {name: value.tolist() for name, value in FEED.items()}
    np.testing.assert_array_equal(session.run(["y"], listed), session.run(None, FEED))


@each_mode
def test_inner_tensors_can_be_watched(bundle, mode):
    session = graphkiln.load_session(bundle, mode=mode)
    assert [list(tensors) for _, tensors in session.steps(FEED)] == [[name] for name in "abcdy"]
    np.testing.assert_allclose(session.run(["b"], FEED)[0], np.cos(np.sin(FEED["x"])), rtol=1e-6)


def test_a_native_kernel_is_one_step_unless_native_code_is_declined(tmp_path):
    text = """g (float[n,4] x, int64[1] pick) => (float[1,4] y) {
        a = Sin(x) b = Tanh(a) c = Exp(b) d = Add(c, a) [choose] y = Gather(d, pick) }"""
    bundled(tmp_path, text, [FEED])
    for native, names in ((True, "y"), (False, "abcdy")):
        session = graphkiln.load_session(tmp_path / "out", mode="operators", native=native)
        assert [list(tensors) for _, tensors in session.steps(FEED)] == [[name] for name in names]
        with pytest.raises(Exception, match=r"(?s)INVALID_ARGUMENT.*It happened in 'choose'"):
            session.run(None, FEED | {"pick": np.array([7])})


@each_mode
def test_a_tensor_is_freed_after_its_last_use(bundle, mode, monkeypatch):
    real, made, alive = Part.run, {}, []

    def watched(part, values, options):
        alive.append("".join(name for name, tensor in made.items() if tensor() is not None))
        results = real(part, values, options)
        made.update(zip(part.outputs, map(weakref.ref, results), strict=True))
        return results

    monkeypatch.setattr(Part, "run", watched)
    graphkiln.load_session(bundle, mode=mode).run(None, FEED)
    assert alive == ["", "a", "ab", "ac", "d"]


@each_mode
def test_a_wrong_call_says_what_is_wrong(bundle, mode):
    session = graphkiln.load_session(bundle, mode=mode)
    for names, feed, cause in (
        (None, {"x": FEED["x"]}, "missing.*'pick'"),
        (None, FEED | {"z": 1}, "no input 'z'"),
        (["z"], FEED, "no output 'z'"),
    ):
        with pytest.raises(ValueError, match=cause):
            session.run(names, feed)
    part = "choose" if mode == "operators" else "session/stage-4.onnx"
    with pytest.raises(Exception, match=f"(?s)out of data bounds.*It happened in '{part}'"):
        session.run(None, FEED | {"pick": np.array([7])})


def test_loops_sequences_strings_and_data_dependent_sizes_pass_between_parts(tmp_path):
    text = """g (float[n] x, int64 trips, string[2] words)
            => (int64[1,?] y, string[4] twice, float[?] all) {
        a = Relu(x)  list = SequenceConstruct(a, x)  same = Concat<axis=0>(words, words)
        last, more = Loop(trips, , a, list) <
            body = step (int64 i, bool on, float[?] v, seq(float[?]) s)
                => (bool still, float[?] w, seq(float[?]) t) {
            still = Identity(on)  w = Mul(v, a)  t = SequenceInsert(s, w) }>
        y = NonZero(last)  twice = Gather(same, order)  all = ConcatFromSequence<axis=0>(more) }"""
    model, words = parse(text, order=np.array([3, 2, 1, 0])), np.array(["a", "é"], object)
    feeds = [{"x": normal(n), "trips": np.array(n), "words": words} for n in (3, 6)]
    bundled(tmp_path, model, segments=4, require_verified=False, verify=False)
    assert_runs_like(model, tmp_path / "out", feeds)


def test_a_type_that_numpy_lacks_passes_between_parts(tmp_path):
    text = "g (float[4] x) => (float[4] y) { a = Cast<to=16>(x) c = Cast<to=1>(a) y = Neg(c) }"
    bundled(tmp_path, text, [{"x": normal(4)}], segments=3)


@each_mode
def test_another_host_runs_the_portable_stages(bundle, mode):
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["faster"][0]["oldest_onnxruntime"] = "99.0"
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    with pytest.warns(graphkiln.HostMismatchWarning):
        session = graphkiln.load_session(bundle, mode=mode)
    assert len(list(session.steps(FEED))) == 5
    np.testing.assert_allclose(session.run(None, FEED), run(parse(CHAIN), FEED), rtol=1e-6)


def test_a_bad_mode_or_a_missing_segment_is_refused(bundle):
    with pytest.raises(graphkiln.GraphkilnError, match="mode must be one of"):
        graphkiln.load_session(bundle, mode="ops")
    (bundle / "session/stage-2.onnx").unlink()
    with pytest.raises(graphkiln.GraphkilnError, match=r"stage-2\.onnx is missing"):
        graphkiln.load_session(bundle, mode="segments")
