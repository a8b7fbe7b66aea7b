"""The worker's end of `forkserver`: one call at a time in a child, under time and memory limits."""

import asyncio
import contextlib
import errno
import json
import os
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path

from pydantic import JsonValue, TypeAdapter

from graphkiln.driver.resources import Limits, memory_below
from graphkiln.errors import Code, GraphkilnError
from graphkiln.protocol.wire import Failure
from graphkiln.report import Summary
from graphkiln.scratch import scratch_folder
from graphkiln_workers.compile import kernel_caches, messages
from graphkiln_workers.jobs.registry import Offer
from graphkiln_workers.process import children

_WATCH_SECONDS = 0.05
_FROZEN_SECONDS = 10
# Ending a child that holds much memory takes a while.
_KILL_SECONDS = 30

OnPhase = Callable[[str], Awaitable[None]]


class ForkserverLostError(Exception):
    """The forkserver has exited, so this `Compiler` can do no more."""


class Compiler:
    """Cancelling a call kills its child, and all that the child started."""

    def __init__(self, process: asyncio.subprocess.Process, cache_home: Path) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._process, self._cache_home = process, cache_home
        self._requests = process.stdin
        self._replies = process.stdout

    async def workplace(self, tenant: str, folder: Path) -> messages.Workplace:
        """For a job of `tenant` whose files are all in `folder`."""
        try:
            home = await asyncio.to_thread(kernel_caches.home_for, tenant, self._cache_home)
        except OSError:  # A cache on a full disk only costs time.
            home = None
        return messages.Workplace(folder=folder, cache_home=home)

    async def offers(self, targets: Sequence[str]) -> list[Offer]:
        """Those that start when confined as a compile is."""
        (writable := self._cache_home / "graphkiln").mkdir(mode=0o700, exist_ok=True)
        with scratch_folder(writable) as folder:
            workplace = messages.Workplace(folder=folder)
            request = messages.ListOffers(workplace=workplace, targets=list(targets))
            found = await self._call(request, Limits())
        return TypeAdapter(list[Offer]).validate_python(found)

    async def tuning_key(
        self, workplace: messages.Workplace, submission: messages.Submission, limits: Limits
    ) -> str | None:
        request = messages.FindTuningKey(workplace=workplace, submission=submission)
        key = await self._call(request, limits)
        return None if key is None else str(key)

    async def compile(
        self, request: messages.Compile, limits: Limits, on_phase: OnPhase
    ) -> Summary:
        return Summary.model_validate(await self._call(request, limits, on_phase))

    async def lost(self) -> None:
        """Return when the forkserver has exited. It is killed if it or its child stays stopped."""
        stopped = 0
        while self._process.returncode is None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), 1)
            stopped = stopped + 1 if children.has_stopped_member(self._process.pid) else 0
            if stopped >= _FROZEN_SECONDS:
                self._kill()

    def _kill(self) -> None:
        """The whole group, as a forkserver that was killed has left its child's family behind."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    async def aclose(self) -> None:
        self._kill()
        await self._process.wait()

    async def _call(
        self, request: messages.Request, limits: Limits, on_phase: OnPhase | None = None
    ) -> JsonValue:
        started, where = time.monotonic(), ""
        reply: messages.Reply | None = None
        ending: messages.Answered | messages.Failed | messages.LackedRoom | None = None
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
                    memory = memory_below(self._process.pid)
                    limits.enforce(time.monotonic() - started, memory, where)
        finally:
            if not isinstance(reply, messages.Exited) and not self._replies.at_eof():
                self._send(messages.KILL)
                while not isinstance(reply := await self._receive(_KILL_SECONDS), messages.Exited):
                    if reply is None:
                        self._kill()
        if ending is None:
            fate = children.describe_exit(reply.status, where)
            raise GraphkilnError(Code.COMPILE_FAILED, f"the compile process {fate}")
        if isinstance(ending, messages.LackedRoom):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if isinstance(ending, messages.Failed):
            raise GraphkilnError(ending.error.code, ending.error.message)
        return ending.value

    def _send(self, line: bytes) -> None:
        if self._requests.is_closing():
            raise ForkserverLostError
        self._requests.write(line)

    async def _receive(self, within: float) -> messages.Reply | None:
        try:
            async with asyncio.timeout(within):
                line = await self._replies.readline()
        except TimeoutError:
            return None
        if not line.endswith(b"\n"):
            raise ForkserverLostError
        return _reply_in(line)


def _reply_in(line: bytes) -> messages.Reply:
    if not line.startswith(messages.RELAYED):
        return messages.Exited.model_validate_json(line)
    with contextlib.suppress(ValueError, RecursionError):
        reply = messages.REPLIES.validate_python(json.loads(line.removeprefix(messages.RELAYED)))
        if not isinstance(reply, messages.Exited):
            return reply
    message = "the compile process sent a reply that makes no sense"
    return messages.Failed(error=Failure(code=Code.COMPILE_FAILED, message=message))


@contextlib.asynccontextmanager
async def start_compiler(cache_home: Path) -> AsyncIterator[Compiler]:
    module = "graphkiln_workers.compile.forkserver"
    process = await children.start_unconfined(module)
    async with contextlib.aclosing(Compiler(process, cache_home)) as compiler:
        yield compiler
