"""Small valid models on which optimisers go wrong. The first line of each says what must hold."""

from pathlib import Path

import onnx
import pytest

import graphkiln
from tests.bundles import assert_runs_like, bundled
from tests.conformance.judge import assert_faithful, assert_same_values, assert_settled, compiled
from tests.conformance.observed import assert_facts_hold
from tests.conformance.text_models import read
from tests.devices import assert_placed_as_reported, need_webgpu
from tests.graphs import run
from tests.outlines import ARITHMETIC, fused

TRAPS = sorted((Path(__file__).parent / "traps").glob("*.onnxtxt"))
each_trap = pytest.mark.parametrize("path", TRAPS, ids=lambda path: path.stem)


def test_all_traps_are_found():
    assert len(TRAPS) >= 70


@each_trap
def test_the_rules_alone_are_sound(path):
    model, feeds = read(path)
    result, _ = compiled(model)
    assert_faithful(model, result, feeds)
    assert_settled(result)
    assert_facts_hold(model, feeds)


@each_trap
@pytest.mark.parametrize("target", ["cpu", pytest.param("webgpu", marks=pytest.mark.exhaustive)])
def test_stages_segments_and_operators_are_right(path, target, tmp_path):
    if target == "webgpu":
        need_webgpu()
    model, feeds = read(path)
    report = bundled(tmp_path, model, target=target, segments=3, measure=False)
    assert not [warning for warning in report.warnings if "stages" in warning or "cut" in warning]
    assert_runs_like(model, tmp_path / "out", feeds)
    if target == "webgpu":
        assert_placed_as_reported(tmp_path / "out", report)


@each_trap
def test_fusing_keeps_the_values_and_can_be_undone(path):
    fused(*read(path))


@each_trap
@pytest.mark.exhaustive
def test_a_compile_with_composites_and_groups_is_right(path, tmp_path):
    model, feeds = read(path)
    onnx.save(model, tmp_path / "trap.onnx")
    options = {"patterns": [ARITHMETIC], "fuse_groups": True, "measure": False}
    report = graphkiln.compile(tmp_path / "trap.onnx", tmp_path / "bundle", **options)
    assert report.summary.verdict == "verified", report.summary.reason
    assert not [blame for blame in report.blamed if blame.owner == "graphkiln"]
    session = graphkiln.load_session(tmp_path / "bundle", threads=1)
    for feed in feeds:
        assert_same_values(run(model, feed), session.run(None, feed))
