"""The manual's C program opens a native session, with the oldest ONNX Runtime and with ours."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.runtime.manifest import Manifest
from tests.backend.native.libraries import host_isa
from tests.graphs import normal, run, write
from tests.needs import missing, oldest_python, program

ROOT = Path(__file__).parents[2]
TEXT = "g (float[n,3,h,v] x) => (float[n,16,?,?] y) { c = Conv(x, w) y = Tanh(c) }"


def test_the_example_gives_what_the_original_gives(tmp_path):
    host_isa()
    if not (header := next(ROOT.glob(".devices/onnxruntime/**/onnxruntime_c_api.h"), None)):
        missing("ONNX Runtime's header is not there: make tools")
    model = write(tmp_path / "m.onnx", TEXT, w=normal(16, 3, 3, 3) / 9)
    graphkiln.compile(model, out := tmp_path / "out", measure=False)
    spec = Manifest.read(out).faster[0].session
    x = (np.arange(3 * 32 * 32, dtype="f") % 7 / 7).reshape(1, 3, 32, 32)
    (wanted,) = run(onnx.load(model), {"x": x})
    for number, python in enumerate([oldest_python(), Path(sys.executable)]):
        runtime = next(
            python.parents[1].glob("lib/*/site-packages/onnxruntime/capi/libonnxruntime.so*")
        )
        (folder := tmp_path / str(number)).mkdir()
        (folder / "libonnxruntime.so.1").symlink_to(runtime)
        flags = "-Wall", "-Werror", f"-I{header.parent}", runtime, f"-Wl,-rpath,{folder}"
        subprocess.run(
            [program("gcc"), ROOT / "examples/open_session.c", *flags, "-o", folder / "a"],
            check=True,
        )
        printed = subprocess.check_output([folder / "a", out / spec.model, out / spec.library])
        assert float(printed) == pytest.approx(wanted.flat[0], rel=1e-5)
