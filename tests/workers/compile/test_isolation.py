"""A compile that hangs, crashes or eats memory fails alone, with the cause."""

import asyncio
import signal

import psutil
import pytest

from graphkiln import GraphkilnError
from graphkiln_workers.compile.isolation import Limits, start_compiler
from tests.service import models

AMPLE = Limits(seconds=600, memory=2**40)


def forked_children():
    ours = psutil.Process().children()
    servers = [
        p for p in ours if p.is_running() and "graphkiln_workers.compile.forkserver" in p.cmdline()
    ]
    return [child for server in servers for child in server.children()]


async def compile(compiler, folder, model, limits=AMPLE, on_stage=None):
    async def ignore(stage):
        pass

    (folder / "out").mkdir(parents=True)
    (folder / "model.onnx").write_bytes(model)
    path, out = folder / "model.onnx", folder / "out"
    return await compiler.compile(path, out, {}, [], limits, on_stage or ignore)


async def crash(stage):
    for child in forked_children():
        child.send_signal(signal.SIGSEGV)


@pytest.mark.parametrize(
    ("model", "details", "code", "cause"),
    [
        (models.endless, {"limits": Limits(0.3, 2**40)}, "time_limit", "0.3 s"),
        (models.hungry, {"limits": Limits(600, 300 << 20)}, "memory_limit", "300 MiB"),
        (models.endless, {"on_stage": crash}, "compile_failed", "crashed in the stage.*Segm"),
    ],
    ids=["time", "memory", "crash"],
)
def test_the_next_compile_is_unharmed(tmp_path, model, details, code, cause):
    async def scenario():
        async with start_compiler() as compiler:
            await compiler.offers([])
            with pytest.raises(GraphkilnError, match=cause) as caught:
                await compile(compiler, tmp_path / "bad", model(), **details)
            assert caught.value.code == code
            assert forked_children() == []
            summary = await compile(compiler, tmp_path / "good", models.small())
            assert summary.verdict == "verified"

    asyncio.run(scenario())


def test_a_target_that_this_host_lacks_is_refused():
    async def scenario():
        async with start_compiler() as compiler:
            with pytest.raises(GraphkilnError, match="tpu") as caught:
                await compiler.offers(["tpu"])
            assert caught.value.code == "unknown_target"

    asyncio.run(scenario())
