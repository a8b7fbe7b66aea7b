"""`Client` for asyncio."""

import asyncio
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Self, TypeVar, Unpack

from graphkiln.client.client import Client, RemoteReport
from graphkiln.files.samples import Sample
from graphkiln.options import File, OnProgress, OptionValues
from graphkiln.protocol.wire import CacheUsage, NamedModel, Pruned, Target

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

    from graphkiln.runtime.chain import Chain

T = TypeVar("T")

_MAX_CALLS = 64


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

    async def compile(
        self,
        model: File,
        out: File,
        *,
        samples: Sequence[Sample] = (),
        no_cache: bool = False,
        on_progress: OnProgress | None = None,
        **options: Unpack[OptionValues],
    ) -> RemoteReport:
        """As `Client.compile`."""
        tell = _on_the_loop(on_progress)
        return await self._run(
            lambda client: client.compile(
                model, out, samples=samples, no_cache=no_cache, on_progress=tell, **options
            )
        )

    async def session(
        self,
        model: File,
        *,
        samples: Sequence[Sample] = (),
        no_cache: bool = False,
        on_progress: OnProgress | None = None,
        **options: Unpack[OptionValues],
    ) -> "InferenceSession | Chain":
        """As `Client.session`."""
        tell = _on_the_loop(on_progress)
        return await self._run(
            lambda client: client.session(
                model, samples=samples, no_cache=no_cache, on_progress=tell, **options
            )
        )

    async def bind(self, name: str, compilation: str) -> NamedModel:
        """As `Client.bind`."""
        return await self._run(lambda client: client.bind(name, compilation))

    async def targets(self) -> list[Target]:
        """As `Client.targets`."""
        return await self._run(Client.targets)

    async def cache(self) -> CacheUsage:
        """As `Client.cache`."""
        return await self._run(Client.cache)

    async def prune(
        self, *, max_bytes: int | str | None = None, max_age: float | None = None
    ) -> Pruned:
        """As `Client.prune`."""
        return await self._run(lambda client: client.prune(max_bytes=max_bytes, max_age=max_age))

    async def purge(self, model: File) -> Pruned:
        """As `Client.purge`."""
        return await self._run(lambda client: client.purge(model))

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


def _on_the_loop(on_progress: OnProgress | None) -> OnProgress:
    """With any callback a client waits in short steps, and so notices soon that it is cancelled."""
    loop = asyncio.get_running_loop()

    def tell(step: str, done: int, total: int | None) -> None:
        if on_progress is not None:
            loop.call_soon_threadsafe(on_progress, step, done, total)

    return tell
