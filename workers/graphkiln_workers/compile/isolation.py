"""The worker's end of `forkserver`: one call at a time in a child, under time and memory limits."""

import asyncio
import contextlib
import json
import math
import os
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue, TypeAdapter

from graphkiln.errors import Code, GraphkilnError
from graphkiln.report import Summary
from graphkiln_workers.compile import messages
from graphkiln_workers.jobs.registry import Offer
from graphkiln_workers.process import children

_WATCH_SECONDS = 0.05

OnPhase = Callable[[str], Awaitable[None]]


class ForkserverLostError(Exception):
    """The forkserver has exited, so this `Compiler` can do no more."""


@dataclass(frozen=True)
class Limits:
    """What one call may use, with all the processes that it starts."""

    seconds: float = math.inf
    memory: float = math.inf


class Compiler:
    """Cancelling a call kills its child, and all that the child started."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._process = process
        self._requests = process.stdin
        self._replies = process.stdout

    async def offers(self, targets: Sequence[str]) -> list[Offer]:
        found = await self._call(messages.ListOffers(targets=list(targets)), Limits())
        return TypeAdapter(list[Offer]).validate_python(found)

    async def tuning_key(self, submission: messages.Submission, limits: Limits) -> str | None:
        key = await self._call(messages.FindTuningKey(submission=submission), limits)
        return None if key is None else str(key)

    async def compile(
        self, request: messages.Compile, limits: Limits, on_phase: OnPhase
    ) -> Summary:
        return Summary.model_validate(await self._call(request, limits, on_phase))

    async def lost(self) -> None:
        """Return when the forkserver has exited."""
        await self._process.wait()

    async def _call(
        self, request: messages.Request, limits: Limits, on_phase: OnPhase | None = None
    ) -> JsonValue:
        started, where = time.monotonic(), ""
        reply: messages.Reply | None = None
        ending: messages.Answered | messages.Failed | None = None
        self._send(messages.line_of(request))
        try:
            while not isinstance(reply := await self._receive(_WATCH_SECONDS), messages.Exited):
                if isinstance(reply, messages.Began):
                    where = f" in the stage {reply.phase!r}"
                    if on_phase:
                        await on_phase(reply.phase)
                elif reply is not None:
                    ending = reply
                if ending is None:
                    self._enforce(limits, time.monotonic() - started, where)
        finally:
            if not isinstance(reply, messages.Exited) and not self._replies.at_eof():
                self._send(messages.KILL)
                while not isinstance(await self._receive(None), messages.Exited):
                    pass
        if ending is None:
            fate = children.describe_exit(reply.status, where)
            raise GraphkilnError(Code.COMPILE_FAILED, f"the compile process {fate}")
        if isinstance(ending, messages.Failed):
            raise GraphkilnError(ending.error.code, ending.error.message)
        return ending.value

    def _enforce(self, limits: Limits, seconds: float, where: str) -> None:
        if seconds > limits.seconds:
            limit = f"{limits.seconds:g} s (GRAPHKILN_COMPILE_TIMEOUT)"
            raise GraphkilnError(Code.TIME_LIMIT, f"the compile ran past {limit}{where}")
        if children.memory_below(self._process.pid) > limits.memory:
            limit = f"{limits.memory / 2**20:.0f} MiB (GRAPHKILN_COMPILE_MEMORY)"
            raise GraphkilnError(Code.MEMORY_LIMIT, f"the compile needed over {limit}{where}")

    def _send(self, line: bytes) -> None:
        if self._requests.is_closing():
            raise ForkserverLostError
        self._requests.write(line)

    async def _receive(self, within: float | None) -> messages.Reply | None:
        try:
            async with asyncio.timeout(within):
                line = await self._replies.readline()
        except TimeoutError:
            return None
        if not line.endswith(b"\n"):
            raise ForkserverLostError
        return messages.REPLIES.validate_python(json.loads(line))


@contextlib.asynccontextmanager
async def start_compiler(cache_home: Path) -> AsyncIterator[Compiler]:
    module = "graphkiln_workers.compile.forkserver"
    process = await children.start(module, XDG_CACHE_HOME=str(cache_home))
    try:
        yield Compiler(process)
    finally:
        # The whole group, as a forkserver that was killed has left its child's family behind.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
