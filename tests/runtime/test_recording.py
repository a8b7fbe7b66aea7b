"""`graphkiln.record`."""

import shutil

import numpy as np
import onnxruntime as ort
import pytest

import graphkiln
from tests.graphs import normal, write

TEXT = """g (float[n,3] "a/b:0", string[1] file) => (float[n,3] y, string[1] z) {
    y = Neg("a/b:0") z = Identity(file) }"""


@pytest.fixture
def session(tmp_path):
    return ort.InferenceSession(write(tmp_path / "m.onnx", TEXT))


def feed(rows):
    return {"a/b:0": normal(rows, 3), "file": np.array(["naïve"], object)}


def saved(folder):
    return [len(np.load(path)["a/b:0"]) for path in sorted(folder.iterdir())]


def test_real_runs_become_samples_for_a_compile(session, tmp_path):
    recorded = graphkiln.record(session, tmp_path / "samples")
    assert recorded.get_inputs()[0].name == "a/b:0"
    for rows in (1, 2, 1, 3):
        np.testing.assert_array_equal(
            recorded.run(["y"], input_feed=feed(rows))[0], -normal(rows, 3)
        )
    with pytest.raises(Exception, match="invalid dimensions"):
        recorded.run(None, feed(1) | {"a/b:0": normal(1, 4)})
    assert saved(tmp_path / "samples") == [1, 2, 3]
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "samples").iterdir()} == {0o600}
    report = graphkiln.compile(
        tmp_path / "m.onnx", tmp_path / "o.onnx", samples=[tmp_path / "samples"]
    )
    assert report.verification["graph"].samples == 3


def test_the_limits_hold_across_recordings(session, tmp_path):
    for sizes in (1, 5000, 2), (3, 4):
        recorded = graphkiln.record(session, tmp_path / "s", max_samples=3, max_bytes=10_000)
        for rows in sizes:
            recorded.run(None, feed(rows))
    assert saved(tmp_path / "s") == [1, 2, 3]


def test_a_run_does_not_fail_with_its_recording(session, tmp_path):
    recorded = graphkiln.record(session, tmp_path / "s")
    shutil.rmtree(tmp_path / "s")
    with pytest.warns(UserWarning, match="record has stopped"):
        assert len(recorded.run(None, feed(1))) == 2


@pytest.mark.parametrize(
    ("folder", "limits", "cause"),
    [("m.onnx", {}, "cannot record into"), ("s", {"max_samples": 0}, "1 or more")],
)
def test_bad_arguments_are_named(session, tmp_path, folder, limits, cause):
    with pytest.raises(graphkiln.GraphkilnError, match=cause):
        graphkiln.record(session, tmp_path / folder, **limits)
