"""Everything that API processes and workers share, opened together."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from obstore.exceptions import BaseError as StoreError
from redis.exceptions import RedisError

from graphkiln.errors import Code, GraphkilnError, explaining
from graphkiln_workers.jobs import queue
from graphkiln_workers.jobs.records import Jobs
from graphkiln_workers.jobs.registry import Registry
from graphkiln_workers.settings import Settings
from graphkiln_workers.store.blobs import BlobStore
from graphkiln_workers.store.cache import ResultCache
from graphkiln_workers.store.opening import explaining_store, open_store
from graphkiln_workers.store.redis_client import Redis

OUTAGES = (RedisError, StoreError, OSError)
"""What a call raises while Redis or the store is away."""


@dataclass(frozen=True)
class Backend:
    url: str
    redis: Redis
    blobs: BlobStore
    cache: ResultCache
    jobs: Jobs
    registry: Registry


@contextlib.asynccontextmanager
async def open_backend(settings: Settings, url: str) -> AsyncIterator[Backend]:
    blobs = BlobStore(*open_store(settings))
    with explaining_store():
        await blobs.probe()
    async with queue.connect(url) as redis:
        jobs = Jobs(redis, settings.record_ttl, settings.max_queue)
        with explaining(Code.UNAVAILABLE, "cannot use Redis", RedisError):
            await jobs.counts()
        cache = ResultCache(redis, blobs, settings.record_ttl)
        yield Backend(url, redis, blobs, cache, jobs, Registry(redis, settings.worker_grace))


def as_error(error: Exception) -> GraphkilnError:
    """What to tell a caller about an exception. The server's paths and addresses stay out of it."""
    if isinstance(error, GraphkilnError):
        return error
    if isinstance(error, RedisError):
        return GraphkilnError(Code.UNAVAILABLE, "Redis is unavailable: try again shortly")
    if isinstance(error, StoreError | OSError):
        cause = "is full" if "No space left" in str(error) else "failed: see its log"
        return GraphkilnError(Code.UNAVAILABLE, f"the service's storage {cause}")
    return GraphkilnError(Code.INTERNAL, "the service failed unexpectedly: see its log")
