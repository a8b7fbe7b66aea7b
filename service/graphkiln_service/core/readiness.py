"""Whether Redis and the store can be used, found out without waiting long for either."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from redis.exceptions import RedisError

from graphkiln.errors import Code, GraphkilnError
from graphkiln_workers.backend import Backend

_PROMPT_SECONDS = 1.8
_BRIEF_SECONDS, _REST_SECONDS = 0.5, 5.0
_HEDGE_SECONDS = 2.0
_LOOK_SECONDS = 2.0
# A bucket charges for each write.
_WRITE_SECONDS = 60.0

T = TypeVar("T")


@contextlib.asynccontextmanager
async def promptly(what: str, seconds: float = _PROMPT_SECONDS) -> AsyncIterator[None]:
    """Raise `unavailable` if the block, which waits only for `what`, takes too long."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        message = f"{what} gave no answer in {seconds:g} s"
        raise GraphkilnError(Code.UNAVAILABLE, message) from None


async def hedged(with_redis: Awaitable[T], without: Callable[[], Awaitable[T | None]]) -> T:
    """If Redis fails or is slow, the store's answer will do, if it has one."""
    task = asyncio.ensure_future(with_redis)
    try:
        await asyncio.wait([task], timeout=_HEDGE_SECONDS)
        if not task.done() and (found := await without()) is not None and not task.done():
            return found
        try:
            return await task
        except RedisError:
            if (found := await without()) is None:
                raise
            return found
    finally:
        task.cancel()


class Readiness:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._looked_at = self._written_at = -math.inf

    async def check(self) -> None:
        """Raise the cause unless a compile could run now."""
        causes = await asyncio.gather(self._store(), self._workers(), return_exceptions=True)
        for cause in filter(None, causes):
            raise cause

    async def _store(self) -> None:
        blobs, now = self._backend.blobs, time.monotonic()
        if now - self._looked_at < _LOOK_SECONDS:
            return
        async with promptly("the store"):
            if blobs.is_local or now - self._written_at > _WRITE_SECONDS:
                await blobs.probe()
                self._written_at = now
            else:
                await blobs.look()
        self._looked_at = now

    async def _workers(self) -> None:
        async with promptly("Redis"):
            alive = await self._backend.registry.alive()
        if not alive:
            raise GraphkilnError(Code.UNAVAILABLE, "no worker is running")


class Dispensable:
    """For calls to Redis that a request can do without. After one fails, it is left a while."""

    def __init__(self) -> None:
        self._failed_at = -math.inf

    @property
    def is_worth_trying(self) -> bool:
        return time.monotonic() - self._failed_at > _REST_SECONDS

    @contextlib.asynccontextmanager
    async def briefly(self) -> AsyncIterator[None]:
        """Cut the block short, and go on after it, if Redis fails or is slow."""
        try:
            async with asyncio.timeout(_BRIEF_SECONDS):
                yield
        except (RedisError, TimeoutError):
            self._failed_at = time.monotonic()
