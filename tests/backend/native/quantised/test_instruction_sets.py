"""The quantised kernels for each instruction set, and each way in which it can multiply bytes."""

import subprocess
from pathlib import Path

import onnx
import pytest

from graphkiln.backend.native.quantised import regions
from tests.backend.native.libraries import Batch, assert_same_bits
from tests.backend.native.quantised.window_cases import WINDOWS
from tests.backend.native.test_instruction_sets import call, isa, sanitized  # noqa: F401
from tests.graphs import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize(
    "isa",
    ["avx2", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("avx512", "neon"))],
    indirect=True,
)
def test_the_library_agrees_with_scalar_loops(isa, tmp_path):  # noqa: F811
    command = sanitized(isa, tmp_path, Path(__file__).with_name("sweep.c"))
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) > 50_000  # The elements that it has compared.


def test_convolutions_are_right_and_stay_in_bounds(isa, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(regions, "outrun", lambda *_: set())
    batch = Batch(tmp_path)
    names = "QLinearConv, groups", "QLinearConv, depthwise", "QDQ, padded", "a table of int8"
    made = {name: batch.add(WINDOWS[name].model) for name in names}
    (tmp_path / "kernels.c").write_text(batch.code())
    runner = sanitized(
        isa, tmp_path, tmp_path / "kernels.c", Path(__file__).parents[1] / "runner.c"
    )
    for name, native in made.items():
        model = onnx.load(native.path, load_external_data=False)
        del model.graph.node[1:]  # What follows the kernel only brings the channels first.
        onnx.save(model, native.path)
        feeds = WINDOWS[name].feeds[::2]
        for feed, have in zip(feeds, call(runner, native, feeds), strict=True):
            assert_same_bits(run(native.original, feed)[0].transpose(0, 2, 3, 1), have, name)
