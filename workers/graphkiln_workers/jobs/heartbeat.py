"""A worker's signs of life, which also say what job it is running."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator

from redis.exceptions import RedisError

from graphkiln_workers.jobs.registry import HEARTBEAT_SECONDS, Announcement, Registry

# Longer than the gap between two beats, so that every worker that is alive beats in this time.
_SETTLE_SECONDS = 2.5 * HEARTBEAT_SECONDS


class Heartbeat:
    def __init__(self, registry: Registry, announcement: Announcement) -> None:
        self._registry, self._announcement = registry, announcement
        self._job = ""
        self._beating = asyncio.Lock()
        self._last = self._unbroken_since = -math.inf

    @property
    def worker(self) -> str:
        return self._announcement.worker

    @property
    def is_settled(self) -> bool:
        """Whether Redis has been there for so long that a silent worker is a dead one."""
        now = time.monotonic()
        return now - self._last < _SETTLE_SECONDS < now - self._unbroken_since

    async def keep_beating(self) -> None:
        while True:
            await self._beat()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    @contextlib.asynccontextmanager
    async def running(self, job: str) -> AsyncIterator[None]:
        self._job = job
        try:
            await self._beat()
            yield
        finally:
            self._job = ""
            await self._beat()

    async def _beat(self) -> None:
        with contextlib.suppress(RedisError):
            async with self._beating:
                await self._registry.announce(self._announcement, self._job)
            if (now := time.monotonic()) - self._last > _SETTLE_SECONDS:
                self._unbroken_since = now
            self._last = now
