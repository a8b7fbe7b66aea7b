"""Laws that hold for every model, tried on random ones."""

import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, assume, given, note, settings
from hypothesis import strategies as st
from onnx import printer

from tests.conformance.judge import assert_faithful, assert_settled, compiled
from tests.conformance.length import LONG_EXAMPLES, is_long_run
from tests.conformance.observed import assert_facts_hold
from tests.conformance.random_steps import random_model
from tests.outlines import ARITHMETIC, fused

pytestmark = pytest.mark.timeout(3600)
seeds, lengths = st.integers(0, 2**32), st.integers(2, 12)


def seeded(share):
    count = (LONG_EXAMPLES if is_long_run() else 120) // share
    return settings(
        max_examples=count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )


def generate(seed, length):
    model, feeds = random_model(seed * 16 + length, length)
    assume(feeds)
    note(printer.to_text(model))
    return model, feeds


@seeded(share=1)
@given(seeds, lengths)
def test_a_compile_is_faithful_repeatable_and_final(seed, length):
    model, feeds = generate(seed, length)
    assert_facts_hold(model, feeds)
    result, _ = compiled(model)
    assert_faithful(model, result, feeds)
    assert compiled(model)[0].SerializeToString() == result.SerializeToString()
    assert_settled(result)


@seeded(share=5)
@given(seeds, lengths, st.integers(0, 100))
def test_no_rule_depends_on_another_to_be_right(seed, length, choice):
    model, feeds = generate(seed, length)
    fired = sorted(compiled(model)[1])
    assume(fired)
    skipped = fired[choice % len(fired)]
    result, fired = compiled(model, skip=[skipped])
    assert skipped not in fired
    assert_faithful(model, result, feeds)


@seeded(share=1)
@given(seeds, lengths, st.booleans())
def test_fusing_keeps_the_values_and_can_be_undone(seed, length, with_patterns):
    fused(*generate(seed, length), patterns=[ARITHMETIC] * with_patterns)


COMPILE_ALL = """
import pathlib, sys, graphkiln
for path in sorted(pathlib.Path(sys.argv[1]).glob("*.onnx")):
    graphkiln.compile(path, pathlib.Path(sys.argv[2], path.name), verify=False)
"""


def test_other_processes_write_the_same_bytes(tmp_path):
    expected = {}
    for seed in range(15):
        model, _ = random_model(seed, 12)
        (tmp_path / f"{seed}.onnx").write_bytes(model.SerializeToString())
        expected[f"{seed}.onnx"] = compiled(model)[0].SerializeToString()
    written = []
    for hash_seed in ("1", "2"):
        (out := tmp_path / hash_seed).mkdir()
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", COMPILE_ALL, tmp_path, out]
        subprocess.run(command, env=environment, check=True)
        written.append({name: (out / name).read_bytes() for name in expected})
    assert written == [expected, expected]
