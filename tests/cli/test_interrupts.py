"""Ctrl-C, sent to the command alone, at the stages where Python is not in charge.

Nothing may stay behind: no process, no staging folder and no temporary one.
"""

import contextlib
import functools
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.graphs import normal, write
from tests.ir.test_limits import nested
from tests.service.harness import environment

pytestmark = pytest.mark.slow

# `sum` stands in for a native call that never lets Python handle a signal.
STUCK = """
import graphkiln.driver.pipeline, graphkiln_cli.main
graphkiln.driver.pipeline.STEPS[0] = graphkiln.driver.pipeline.Step(
    None, lambda c: ((c.out / "stuck").touch(), sum(range(10**15)))
)
graphkiln_cli.main.main()
"""


def interrupt(folder, model, *flags, when, program=("-m", "graphkiln_cli"), **variables):
    """Compile until `when(process)`, send SIGINT, and return the exit status."""
    (temporary := folder / "tmp").mkdir()
    (place := folder / "place").mkdir()
    child = psutil.Popen(
        [sys.executable, *program, "compile", model, "-o", place / "out", *flags],
        env=environment(TMPDIR=temporary, **variables),
        stderr=subprocess.PIPE,
        # A test run in the background would hand down an ignored SIGINT.
        preexec_fn=functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    )
    family = [child]
    try:
        while True:
            assert child.poll() is None, child.stderr.read()
            with contextlib.suppress(psutil.NoSuchProcess):
                if when(child):
                    break
            time.sleep(0.02)
        family += child.children(recursive=True)
        child.send_signal(signal.SIGINT)
        assert b"Traceback" not in child.communicate(timeout=60)[1]
        if child.returncode == -signal.SIGKILL:  # Its watcher clears up after it.
            while any(map(is_running, family)):
                time.sleep(0.02)
        assert not any(map(is_running, family))
    finally:
        for process in filter(is_running, family):
            process.kill()
    assert [*place.iterdir(), *temporary.glob("*graphkiln*")] == []
    return child.returncode


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def runs(word):
    return lambda child: any(word in " ".join(p.cmdline()) for p in child.children(recursive=True))


def test_while_onnx_runtime_opens_a_session(tmp_path):
    def is_opening(child):
        return any(t.user_time > 1 for t in child.threads() if t.id != child.pid)

    assert interrupt(tmp_path, nested(tmp_path / "m.onnx", 19, 2), when=is_opening) == 130


def test_while_onnx_converts_the_opset(tmp_path):
    body = "".join(f"t{n + 1} = Softmax <axis = 0> (t{n}) " for n in range(6000))
    text = f"g (float[2,2] t0) => (float[2,2] t6000) {{ {body} }}"
    model = write(tmp_path / "m.onnx", text, opset=11)
    assert interrupt(tmp_path, model, "--opset=18", when=runs("convert_version")) == 130


def test_while_the_c_compiler_runs(tmp_path):
    text = "g (float[N,64] x) => (float[N,64] y) { m = MatMul (x, w) y = Relu (m) }"
    model = write(tmp_path / "m.onnx", text, w=normal(64, 64))
    cache = tmp_path / "cache"
    assert interrupt(tmp_path, model, when=runs("zig clang"), XDG_CACHE_HOME=cache) == 130


def test_a_command_that_cannot_answer_is_killed(tmp_path):
    def is_stuck(_):
        return any(tmp_path.glob("place/.graphkiln-*/*/result/stuck")) and not time.sleep(0.5)

    model = write(tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { y = Neg (x) }")
    assert interrupt(tmp_path, model, when=is_stuck, program=("-c", STUCK)) == -signal.SIGKILL
