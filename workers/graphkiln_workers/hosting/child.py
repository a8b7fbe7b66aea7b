"""The worker's end of one runner process, which has several runs under way."""

import asyncio
import contextlib
import enum
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from graphkiln.errors import Code, GraphkilnError
from graphkiln_workers.hosting import protocol
from graphkiln_workers.hosting.protocol import Message
from graphkiln_workers.process import children

# A profiler stops a process too, for a moment.
_FROZEN_SECONDS = 2.0
# ONNX Runtime stops a run only between two operators.
_STOPPING_SECONDS = 5.0


class Cause(enum.Enum):
    CRASH = enum.auto()
    STUCK = enum.auto()
    MEMORY = enum.auto()
    DEVICE_MEMORY = enum.auto()
    CLOSED = enum.auto()


class EndedError(GraphkilnError):
    """The process ended before it replied."""

    def __init__(self, error: GraphkilnError, cause: Cause, *, had_company: bool) -> None:
        super().__init__(error.code, error.message)
        self.cause, self.had_company = cause, had_company


@dataclass
class _Run:
    reply: asyncio.Future[Message]
    on_end: Callable[[], None]
    unwanted_since: float | None = None


class Child:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._numbers = itertools.count(protocol.OPENING + 1)
        self.opening: asyncio.Future[Message] = asyncio.Future()
        self._runs = {protocol.OPENING: _Run(self.opening, lambda: None)}
        self._verdict: tuple[Cause, GraphkilnError] | None = None
        self._frozen_since: float | None = None
        self._reader = asyncio.create_task(self._read())

    @property
    def is_running(self) -> bool:
        return self._verdict is None and self._process.returncode is None

    @property
    def memory(self) -> int:
        """Mapped weights count, as a warm session keeps them in memory."""
        with contextlib.suppress(psutil.Error):
            if self.is_running:
                return psutil.Process(self._process.pid).memory_info().rss
        return 0

    async def run(self, request: Message, on_end: Callable[[], None]) -> Message:
        """Cancelling stops the run. `on_end` is called once the process has let go of it."""
        if self._reader.done():
            on_end()
            raise self._ended(had_company=False)
        number = next(self._numbers)
        run = self._runs[number] = _Run(asyncio.Future(), on_end)
        try:
            self._send(number, request)
            return await run.reply
        finally:
            if number in self._runs:
                run.reply.cancel()
                run.unwanted_since = time.monotonic()
                self._send(number, [])
            del run  # Its error's traceback has this frame, and the cycle would keep the request.

    def kill_if_stuck(self, patience: float) -> None:
        """A run that will not stop may go on for `patience` seconds, while others are wanted."""
        if not self.is_running:
            return
        now = time.monotonic()
        is_frozen = children.is_stopped(self._process.pid)
        self._frozen_since = (self._frozen_since or now) if is_frozen else None
        unwanted = [run.unwanted_since for run in self._runs.values() if run.unwanted_since]
        others_need_it = len(unwanted) < min(len(self._runs), protocol.MAX_RUNS)
        allowed = _STOPPING_SECONDS + patience * others_need_it
        if (
            now - (self._frozen_since or now) > _FROZEN_SECONDS
            or now - min(unwanted, default=now) > allowed
        ):
            self.kill(Cause.STUCK, _unavailable("stopped answering"))

    def kill(self, cause: Cause, error: GraphkilnError) -> None:
        """`error` is what those who wait for a reply are told."""
        self._verdict = self._verdict or (cause, error)
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def close(self) -> None:
        self.kill(Cause.CLOSED, _unavailable("was closed"))
        await asyncio.shield(self._reader)

    def _send(self, number: int, message: Message) -> None:
        pipe = self._process.stdin
        assert pipe is not None
        if not pipe.is_closing():  # Or else the reader is about to tell every run.
            pipe.writelines([protocol.FRAME.pack(number, sum(map(len, message))), *message])

    async def _read(self) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                await self._read_reply()
        fate = children.describe_exit(await self._process.wait(), "")
        self._verdict = self._verdict or (Cause.CRASH, _unavailable(fate))
        runs, self._runs = self._runs, {}
        for run in runs.values():
            run.on_end()
            if not run.reply.done():
                run.reply.set_exception(self._ended(had_company=len(runs) > 1))

    async def _read_reply(self) -> None:
        pipe, step = self._process.stdout, protocol.PIECE_BYTES
        assert pipe is not None
        number, size = protocol.FRAME.unpack(await pipe.readexactly(protocol.FRAME.size))
        reply = [await pipe.readexactly(min(step, size - at)) for at in range(0, size, step)]
        if (error := protocol.error_in(reply)) is not None and error.code == Code.MEMORY_LIMIT:
            # Its arena would keep all that it has taken of the device's memory.
            self.kill(Cause.DEVICE_MEMORY, error)
        elif run := self._runs.pop(number, None):
            run.on_end()
            if not run.reply.done():
                run.reply.set_result(reply)

    def _ended(self, *, had_company: bool) -> EndedError:
        assert self._verdict is not None
        cause, error = self._verdict
        return EndedError(error, cause, had_company=had_company)


def _unavailable(fate: str) -> GraphkilnError:
    message = f"the session's process {fate}; the next request starts another"
    return GraphkilnError(Code.UNAVAILABLE, message)
