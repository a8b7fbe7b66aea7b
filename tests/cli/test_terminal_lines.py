"""Lines that stay short and true for models with many inputs, or with their work in a branch."""

from graphkiln.report import Decoding, Memory, Report, Timing
from graphkiln_cli.terminal import summary_rows
from tests.cli.test_terminal import SUMMARY

SHAPES = {f"past_{'k' * n}": [1, n] for n in range(60)}
TIMING = Timing(
    speed_up=1.29,
    low=0.9,
    high=1.4,
    original_ms=1.29,
    compiled_ms=1,
    rounds=9,
    input_shapes=SHAPES,
    is_sample=False,
)


def rows(**parts):
    return dict(summary_rows(Report(summary=SUMMARY, **parts)))


def memory(peak, unplanned):
    sizes = dict.fromkeys(("peak_bytes", "lower_bound_bytes", "unshared_bytes"), peak)
    lists = {name: [] for name in ("unknown", "arenas", "steps", "tensors")}
    return Memory(input_shapes=SHAPES, unplanned=unplanned, **sizes, **lists)


def test_many_inputs_that_are_not_alike_are_counted():
    shown = rows(timing=TIMING, memory=memory(8, []))
    for label in ("speed", "memory"):
        assert "past_kkkkk:1,5 and 54 more" in shown[label]


def test_work_in_a_branch_is_not_said_to_need_no_memory():
    assert rows(memory=memory(0, ["If_0"]))["memory"].startswith("not planned")


def test_noise_is_no_speed_up_of_decoding():
    assert "(about the same)" in rows(decoding=Decoding(tokens=4, step=TIMING))["decoding"]
