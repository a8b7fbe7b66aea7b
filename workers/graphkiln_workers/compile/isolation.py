"""The worker's end of `forkserver`: one call at a time in a child, under time and memory limits."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from graphkiln.errors import Code, GraphkilnError
from graphkiln.report import Summary, Tuning
from graphkiln_workers.jobs.registry import Offer

_WATCH_SECONDS = 0.05
_MAX_MESSAGE_BYTES = 64 << 20

OnStage = Callable[[str], Awaitable[None]]


class ForkserverLostError(Exception):
    """The forkserver has exited, so this `Compiler` can do no more."""


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory: int
    model: tuple[int, int, int] | None = None
    """The most nodes, levels of nesting, and bytes of one tensor."""


class Compiler:
    """Cancelling a call kills its child."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._process = process
        self._requests = process.stdin
        self._replies = process.stdout

    async def offers(self, targets: Sequence[str]) -> list[Offer]:
        """Describe the named targets, or with none named, all that this host has."""
        found = await self._call({"op": "offers", "targets": list(targets)})
        return [Offer.model_validate(offer) for offer in found]

    async def tuning_key(
        self, model: Path, options: dict[str, Any], samples: Sequence[Path], limits: Limits
    ) -> str | None:
        """The name of what decides the outcome of tuning; None if the files cannot be read."""
        request = {"model": str(model), "options": options, "samples": list(map(str, samples))}
        key: str | None = await self._call(
            {"op": "tuning_key", "limits": limits.model, **request}, limits
        )
        return key

    async def compile(
        self,
        model: Path,
        folder: Path,
        options: dict[str, Any],
        samples: Sequence[Path],
        limits: Limits,
        on_stage: OnStage,
        earlier: Tuning | None = None,
        cached: Path | None = None,
    ) -> Summary:
        request = {
            "op": "compile",
            "model": str(model),
            "folder": str(folder),
            "options": options,
            "samples": [str(sample) for sample in samples],
            "earlier": earlier and earlier.model_dump(mode="json"),
            "limits": limits.model,
            "cached": cached and str(cached),
        }
        return Summary.model_validate(await self._call(request, limits, on_stage))

    async def lost(self) -> None:
        """Return when the forkserver has exited."""
        await self._process.wait()

    async def _call(
        self, request: dict[str, Any], limits: Limits | None = None, on_stage: OnStage | None = None
    ) -> Any:
        started = time.monotonic()
        heard: dict[str, Any] = {}
        self._send(request)
        try:
            while "exit" not in heard:
                message: dict[str, Any] = {}
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_WATCH_SECONDS):
                        message = await self._receive()
                heard |= message
                if on_stage and "stage" in message:
                    await on_stage(message["stage"])
                if limits and heard.keys().isdisjoint({"value", "error", "exit"}):
                    _enforce(limits, time.monotonic() - started, heard)
        finally:
            if "exit" not in heard and not self._replies.at_eof():
                self._send({"op": "kill"})
                while "exit" not in await self._receive():
                    pass
        if "error" in heard:
            raise GraphkilnError(*heard["error"])
        if "value" not in heard:
            fate = describe_exit(heard["exit"], _where(heard))
            raise GraphkilnError(Code.COMPILE_FAILED, f"the compile process {fate}")
        return heard["value"]

    def _send(self, message: dict[str, Any]) -> None:
        if self._requests.is_closing():
            raise ForkserverLostError
        self._requests.write(json.dumps(message).encode() + b"\n")

    async def _receive(self) -> dict[str, Any]:
        line = await self._replies.readline()
        if not line.endswith(b"\n"):
            raise ForkserverLostError
        return dict(json.loads(line))


def child_environment() -> dict[str, str]:
    """What runs a model needs no credentials, and a model must not choose its session options."""
    withheld = ("AWS_", "GRAPHKILN_", "ORT_LOAD_CONFIG_FROM_MODEL")
    inherited = {name: text for name, text in os.environ.items() if not name.startswith(withheld)}
    # Importing numpy would otherwise start threads, which a process that forks must not have.
    return {**inherited, "ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}


@contextlib.asynccontextmanager
async def start_compiler() -> AsyncIterator[Compiler]:
    process = await asyncio.create_subprocess_exec(
        # -P keeps a stray onnx.py in the working folder from being imported.
        *(sys.executable, "-P", "-m", "graphkiln_workers.compile.forkserver"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=child_environment(),
        limit=_MAX_MESSAGE_BYTES,
        # Ctrl-C in a terminal must reach only the worker, or it would pass for a crash.
        start_new_session=True,
    )
    try:
        yield Compiler(process)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def _enforce(limits: Limits, seconds: float, heard: dict[str, Any]) -> None:
    if seconds > limits.seconds:
        limit = f"{limits.seconds:g} s (GRAPHKILN_COMPILE_TIMEOUT)"
        raise GraphkilnError(Code.TIME_LIMIT, f"the compile ran past {limit}{_where(heard)}")
    if "pid" in heard and _private_memory(heard["pid"]) > limits.memory:
        limit = f"{limits.memory / 2**20:.0f} MiB (GRAPHKILN_COMPILE_MEMORY)"
        raise GraphkilnError(Code.MEMORY_LIMIT, f"the compile needed over {limit}{_where(heard)}")


def _private_memory(pid: int) -> int:
    """Resident memory less mapped files, which the system can drop.

    It is watched rather than capped, because ONNX Runtime hangs under RLIMIT_AS.
    """
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))


def _where(heard: dict[str, Any]) -> str:
    return f" in the stage {heard['stage']!r}" if "stage" in heard else ""


def describe_exit(status: int, where: str) -> str:
    if status == -signal.SIGKILL:
        return f"was killed{where}, perhaps because the host ran out of memory"
    if status < 0:
        return f"crashed{where}: {signal.strsignal(-status)}"
    return f"exited{where} with status {status}"
