"""Everything that API processes and workers share, opened together."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from obstore.exceptions import BaseError as StoreError
from redis.exceptions import OutOfMemoryError, ReadOnlyError, RedisError

from graphkiln.errors import Code, GraphkilnError, explaining, one_line
from graphkiln_workers.jobs import queue
from graphkiln_workers.jobs.records import Jobs
from graphkiln_workers.jobs.registry import Registry
from graphkiln_workers.jobs.turns import Turns
from graphkiln_workers.process.tasks import in_background, persistently
from graphkiln_workers.settings import EMBEDDED_URL, Settings
from graphkiln_workers.store import room
from graphkiln_workers.store.blobs import BlobStore
from graphkiln_workers.store.cache import ResultCache
from graphkiln_workers.store.feed import Feed
from graphkiln_workers.store.opening import explaining_store, open_store
from graphkiln_workers.store.redis_client import Redis, check_server, keep_trimming

OUTAGES = (RedisError, StoreError, OSError)
"""What a call raises while Redis or the store is away."""

_RETRY_SECONDS = 1
_TRIES = 3

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    url: str
    redis: Redis
    blobs: BlobStore
    cache: ResultCache
    jobs: Jobs
    registry: Registry
    turns: Turns
    feed: Feed

    async def outlasting(self, step: Callable[[], Awaitable[T]]) -> T:
        """Repeat `step` for as long as an outage lasts.

        If the store takes other writes, the step itself is at fault, and gets only a few tries.
        One that lacks room gets more for as long as eviction makes some.
        """
        own_faults, has_warned = 0, False
        while True:
            try:
                return await step()
            except OUTAGES as error:
                if not has_warned:
                    log.warning("a job waits, and will try again: %s", one_line(error))
                is_outage = isinstance(error, RedisError) or not await self._takes_writes()
                if not is_outage and room.is_lacking(error):
                    is_outage = await room.make(self.redis, self.blobs)
                own_faults, has_warned = 0 if is_outage else own_faults + 1, True
                if own_faults == _TRIES:
                    raise as_error(error) from None
            await asyncio.sleep(_RETRY_SECONDS)

    async def _takes_writes(self) -> bool:
        try:
            await self.blobs.probe()
        except OUTAGES:
            return False
        return True


@contextlib.asynccontextmanager
async def open_backend(settings: Settings, url: str) -> AsyncIterator[Backend]:
    blobs = BlobStore(*open_store(settings))
    with explaining_store():
        await blobs.probe()
        await blobs.check_conditional_writes()
    async with queue.connect(url) as redis, contextlib.aclosing(queue.Queues(url)) as queues:
        jobs = Jobs(redis, settings.record_ttl, settings.max_queue)
        with explaining(Code.UNAVAILABLE, "cannot use Redis", RedisError):
            if url != EMBEDDED_URL:
                await check_server(redis)
            await jobs.counts()
        cache = ResultCache(redis, blobs, settings.record_ttl)
        registry, feed = Registry(redis, settings.worker_grace), Feed(redis)
        turns, blobs.on_change = Turns(redis, registry, queues), feed.notice
        async with in_background(
            map(persistently, (feed.keep_sending, lambda: keep_trimming(redis)))
        ):
            yield Backend(url, redis, blobs, cache, jobs, registry, turns, feed)


def as_error(error: Exception) -> GraphkilnError:
    """What to tell a caller about an exception. The server's paths and addresses stay out of it."""
    if isinstance(error, GraphkilnError):
        return error
    if isinstance(error, RedisError):
        return GraphkilnError(Code.UNAVAILABLE, f"Redis {_state_of(error)}: try again shortly")
    if isinstance(error, StoreError | OSError):
        cause = "is full" if room.is_lacking(error) else "failed: see its log"
        return GraphkilnError(Code.UNAVAILABLE, f"the service's storage {cause}")
    return GraphkilnError(Code.INTERNAL, "the service failed unexpectedly: see its log")


def _state_of(error: RedisError) -> str:
    if isinstance(error, OutOfMemoryError):
        return "is over its maxmemory"
    if isinstance(error, ReadOnlyError):
        return "is a read-only replica"
    return "cannot write to its disk" if "MISCONF" in str(error) else "is unavailable"
