"""A compile that hangs, crashes or eats memory fails alone, with the cause."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from graphkiln import GraphkilnError
from graphkiln.driver.resources import Limits
from graphkiln_workers.compile.isolation import ForkserverLostError, start_compiler
from graphkiln_workers.compile.messages import Compile, Submission
from tests.service import models
from tests.service.harness import all_exit, eventually, is_running

AMPLE = Limits()

# A tool starts another, which has `MEGABYTES` in use, and with `ESCAPES` leaves its session and
# its parent.
TOOL = """
import os, time
if os.fork() == 0:
    if os.environ["ESCAPES"] == "True":
        os.setsid()
        if os.fork():
            os._exit(0)
    with open(os.environ["PIDS"], "a") as pids:
        print(os.getpid(), file=pids)
    held = b"x" * (int(os.environ["MEGABYTES"]) << 20)
time.sleep(600)
"""
# Every child of the forkserver starts the tool, as a compile does a C compiler.
STARTS_TOOLS = f"""
import os, subprocess, sys
os.register_at_fork(after_in_child=lambda: subprocess.Popen([sys.executable, "-I", "-c", {TOOL!r}]))
"""


def forkservers():
    ours = psutil.Process().children()
    return [p for p in ours if is_running(p) and "compile.forkserver" in " ".join(p.cmdline())]


def forked_children():
    return [child for server in forkservers() for child in server.children(recursive=True)]


async def compile(compiler, folder, model, limits=AMPLE, on_phase=None):
    async def ignore(stage):
        pass

    (folder / "out").mkdir(parents=True)
    (folder / "model.onnx").write_bytes(model)
    request = Compile(
        workplace=await compiler.workplace("a", folder),
        submission=Submission(model=folder / "model.onnx"),
        folder=folder / "out",
    )
    return await compiler.compile(request, limits, on_phase or ignore)


async def crash(stage):
    for child in forked_children():
        child.send_signal(signal.SIGSEGV)


@pytest.mark.parametrize(
    ("model", "details", "code", "cause"),
    [
        (models.endless, {"limits": Limits(0.3, 2**40)}, "time_limit", "0.3 s"),
        (models.hungry, {"limits": Limits(600, 300 << 20)}, "memory_limit", "300 MiB"),
        (models.endless, {"on_phase": crash}, "compile_failed", "crashed in the stage.*Segm"),
    ],
    ids=["time", "memory", "crash"],
)
def test_the_next_compile_is_unharmed(tmp_path, model, details, code, cause):
    async def scenario():
        async with start_compiler(tmp_path) as compiler:
            await compiler.offers([])
            with pytest.raises(GraphkilnError, match=cause) as caught:
                await compile(compiler, tmp_path / "bad", model(), **details)
            assert caught.value.code == code
            assert forked_children() == []
            summary = await compile(compiler, tmp_path / "good", models.small())
            assert summary.verdict == "verified"

    asyncio.run(scenario())


def test_a_target_that_this_host_lacks_is_refused(tmp_path):
    async def scenario():
        async with start_compiler(tmp_path) as compiler:
            with pytest.raises(GraphkilnError, match="tpu") as caught:
                await compiler.offers(["tpu"])
            assert caught.value.code == "unknown_target"

    asyncio.run(scenario())


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Make compiles start tools. Returns a function that waits for them, and gives the family."""
    (tmp_path / "sitecustomize.py").write_text(STARTS_TOOLS)
    (pids := tmp_path / "pids").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    for name, value in {"PIDS": pids, "MEGABYTES": 0, "ESCAPES": True}.items():
        monkeypatch.setenv(name, str(value))

    def started():
        last = psutil.Process(int(eventually(pids.read_text, "the last tool runs")))

        def servers():
            with suppress(psutil.NoSuchProcess):  # The parent that the tool leaves may just end.
                return [p for p in last.parents() if "compile.forkserver" in " ".join(p.cmdline())]

        server = eventually(servers, "the tool has its final parent")[-1]
        family = server.children(recursive=True)
        assert last in family
        return family

    return started


@pytest.mark.parametrize("end", ["cancel", "crash", "timeout"])
def test_tools_end_with_their_compile(tmp_path, tools, end):
    async def scenario():
        async with start_compiler(tmp_path) as compiler:
            limits = Limits(seconds=600)
            running = asyncio.create_task(compile(compiler, tmp_path, models.endless(), limits))
            family = await asyncio.to_thread(tools)
            if end == "cancel":
                running.cancel()
            elif end == "crash":
                next(p for p in family if p.cmdline() == forkservers()[0].cmdline()).kill()
            else:  # Only now, so that the tools have started however slow the host is.
                object.__setattr__(limits, "seconds", 0)
            (error,) = await asyncio.gather(running, return_exceptions=True)
            codes = {"cancel": None, "crash": "compile_failed", "timeout": "time_limit"}
            assert getattr(error, "code", None) == codes[end]
            assert not any(process.is_running() for process in family)

    asyncio.run(scenario())


def test_the_memory_of_tools_counts(tmp_path, tools, monkeypatch):
    monkeypatch.setenv("MEGABYTES", "500")

    async def scenario():
        async with start_compiler(tmp_path) as compiler:
            with pytest.raises(GraphkilnError, match="over 400 MiB"):
                await compile(compiler, tmp_path, models.endless(), Limits(90, 400 << 20))
            assert not psutil.pid_exists(int((tmp_path / "pids").read_text()))

    asyncio.run(scenario())


def test_tools_end_when_the_forkserver_is_killed(tmp_path, tools, monkeypatch):
    monkeypatch.setenv("ESCAPES", "False")

    async def scenario():
        async with start_compiler(tmp_path) as compiler:
            running = asyncio.create_task(compile(compiler, tmp_path, models.endless()))
            family = await asyncio.to_thread(tools)
            forkservers()[0].kill()
            with pytest.raises(ForkserverLostError):
                await running
        all_exit(family)

    asyncio.run(scenario())


def test_tools_end_when_the_worker_is_killed(tmp_path, tools):
    worker = """
import asyncio, pathlib
from graphkiln_workers.compile.isolation import Limits, start_compiler
from graphkiln_workers.compile.messages import Compile, Submission
async def work():
    async with start_compiler(pathlib.Path.cwd()) as compiler:
        sent = Submission(model="model.onnx")
        request = Compile(workplace={"folder": "."}, submission=sent, folder="out")
        await compiler.compile(request, Limits(), None)
asyncio.run(work())
"""
    (tmp_path / "out").mkdir()
    (tmp_path / "model.onnx").write_bytes(models.endless())
    with subprocess.Popen([sys.executable, "-c", worker], cwd=tmp_path) as process:
        try:
            family = tools()
        finally:
            process.kill()
    all_exit(family)
