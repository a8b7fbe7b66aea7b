"""`Client` for asyncio."""

import asyncio
import functools
import inspect
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from graphkiln.client.client import Client
from graphkiln.options import OnProgress

T = TypeVar("T")

P = ParamSpec("P")
_MAX_CALLS = 64


def _awaitable(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    """A method of `Client` as one of `AsyncClient`, with the same signature and docstring."""
    reports_progress = "on_progress" in inspect.signature(method).parameters

    @functools.wraps(method)
    async def call(self: "AsyncClient", /, *args: P.args, **keywords: P.kwargs) -> T:
        if reports_progress:
            keywords["on_progress"] = _on_the_loop(keywords.get("on_progress"))
        return await self._run(lambda client: method(client, *args, **keywords))

    return call


class AsyncClient:
    """Has the arguments and methods of `Client`, and takes many calls at once.

    Much of a call is reading, hashing and writing files, so each has a thread and a connection of
    its own; beyond 64, calls wait. Cancelling a call cancels its compilation and writes nothing.
    `on_progress` is called on the event loop.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        self._connect = functools.partial(
            Client, url, api_key=api_key, ca_file=ca_file, timeout=timeout
        )
        self._idle = [self._connect()]
        self._slots = asyncio.Semaphore(_MAX_CALLS)

    compile = _awaitable(Client.compile)
    session = _awaitable(Client.session)
    bind = _awaitable(Client.bind)
    targets = _awaitable(Client.targets)
    cache = _awaitable(Client.cache)
    prune = _awaitable(Client.prune)
    purge = _awaitable(Client.purge)

    async def close(self) -> None:
        """Wait for the calls that are under way, and close the connections."""
        for _ in range(_MAX_CALLS):  # Calls that wait for a slot are ahead in its line.
            await self._slots.acquire()
        for _ in range(_MAX_CALLS):
            self._slots.release()
        while self._idle:
            self._idle.pop().close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, call: Callable[[Client], T]) -> T:
        loop = asyncio.get_running_loop()
        async with self._slots:
            # Making a connection reads the trusted certificates, which takes a while.
            client = self._idle.pop() if self._idle else await asyncio.to_thread(self._connect)
            thread = ThreadPoolExecutor(1, "graphkiln")  # The loop's own few are for short work.
            running = loop.run_in_executor(thread, call, client)
            thread.shutdown(wait=False)
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                client._link.is_abandoned = True
                await asyncio.gather(running, return_exceptions=True)
                raise
            finally:
                if running.done() and not running.cancelled():
                    client._link.is_abandoned = False
                    self._idle.append(client)


def _on_the_loop(on_progress: Any) -> OnProgress:
    """With any callback a client waits in short steps, and so notices soon that it is cancelled."""
    loop = asyncio.get_running_loop()

    def tell(step: str, done: int, total: int | None) -> None:
        if on_progress is not None:
            loop.call_soon_threadsafe(on_progress, step, done, total)

    return tell
