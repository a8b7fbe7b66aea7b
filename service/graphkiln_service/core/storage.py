"""The service's operations on blobs and on the cache as a whole."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence

from redis.exceptions import RedisError, ResponseError

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.protocol.wire import (
    MAX_FILES,
    MAX_SAMPLES,
    Blob,
    CacheUsage,
    Pruned,
    PruneRequest,
    Upload,
)
from graphkiln_service.core.collector import Collector
from graphkiln_service.core.metrics import Metrics
from graphkiln_service.core.readiness import Dispensable
from graphkiln_service.core.recovery import Recovery
from graphkiln_service.core.stalls import unless_stalled
from graphkiln_service.settings import ServiceSettings
from graphkiln_workers.backend import OUTAGES, Backend
from graphkiln_workers.store import notes, room, uploads
from graphkiln_workers.store.blobs import Download
from graphkiln_workers.store.names import EVERYONE, hashed, redis_key

_SWEEPER = redis_key(EVERYONE, "sweeper")
_MAKING_ROOM = f"{room.WANTED}:maker"

log = logging.getLogger(__name__)


class Storage:
    def __init__(
        self, backend: Backend, settings: ServiceSettings, metrics: Metrics, recovery: Recovery
    ) -> None:
        self._recovery, self._touches = recovery, Dispensable()
        self._blobs, self._redis = backend.blobs, backend.redis
        self._settings, self._metrics = settings, metrics
        self._stall = settings.stall_seconds
        self._collector = Collector(backend, settings)

    def check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_upload):
            message = f"the upload is over the limit of {limit:,} bytes (GRAPHKILN_MAX_UPLOAD)"
            raise GraphkilnError(Code.TOO_LARGE, message)

    async def _counted(self, chunks: AsyncIterable[bytes], size: int = 0) -> AsyncIterator[bytes]:
        arriving = aiter(chunks)
        while (chunk := await unless_stalled(anext(arriving, None), self._stall)) is not None:
            self.check_size(size := size + len(chunk))
            self._metrics.uploaded.inc(len(chunk))
            yield chunk

    async def put(
        self, tenant: str, chunks: AsyncIterable[bytes], digest: str | None = None
    ) -> Blob:
        async with self._asking_for_room():
            return await self._blobs.put(tenant, self._counted(chunks), digest)

    async def upload(self, tenant: str, digest: str) -> Upload:
        return await uploads.status(self._blobs, tenant, digest)

    async def put_part(
        self, tenant: str, digest: str, index: int, chunks: AsyncIterable[bytes]
    ) -> None:
        parts = (await self.upload(tenant, digest)).parts
        others = sum(parts.values()) - parts.get(index, 0)
        async with self._asking_for_room():
            counted = self._counted(chunks, others)
            await uploads.put_part(self._blobs, tenant, digest, index, counted)

    async def finish_upload(self, tenant: str, digest: str, count: int) -> Blob:
        self.check_size(sum((await self.upload(tenant, digest)).parts.values()))
        async with self._asking_for_room():
            return await uploads.finish(self._blobs, tenant, digest, count)

    @contextlib.asynccontextmanager
    async def _asking_for_room(self) -> AsyncIterator[None]:
        """The upload fails, and its next try finds more room."""
        try:
            yield
        except OUTAGES as error:
            if room.is_lacking(error):
                await room.ask(self._redis)
            raise

    async def touch(self, tenant: str, digests: Iterable[str]) -> None:
        """Say that blobs are in use, if Redis is there to hear it."""
        if self._touches.is_worth_trying:
            async with self._touches.briefly():
                await notes.touch(self._redis, tenant, digests)

    async def note_uploads(self, tenant: str, model: str, digests: Sequence[str]) -> None:
        """Let a purge of `model` find these, even if the request that brought them is refused."""
        await notes.note(self._blobs, tenant, hashed(model), model, digests)

    async def open(self, tenant: str, digest: str, offset: int = 0) -> Download:
        """While it is read, the collector spares the blob and the entries that have it."""
        download = await self._blobs.open(tenant, digest, offset)

        async def chunks() -> AsyncIterator[bytes]:
            due = 0.0
            async for chunk in download.chunks:
                if time.monotonic() >= due:
                    due = time.monotonic() + min(self._settings.cache_grace / 4, 60)
                    await self.touch(tenant, [digest])
                yield chunk

        return Download(download.size, chunks())

    async def size(self, tenant: str, digest: str) -> int | None:
        return await self._blobs.size(tenant, digest)

    async def missing(self, tenant: str, digests: Sequence[str]) -> list[str]:
        if len(digests) > (limit := 1 + MAX_FILES + MAX_SAMPLES):
            raise GraphkilnError(Code.TOO_LARGE, f"ask about at most {limit} digests at a time")
        return await self._blobs.missing(tenant, digests)

    async def claim(self, tenant: str, digests: Sequence[str]) -> None:
        """Keep the collector off these blobs, and raise `missing_blob` unless all are there."""
        await notes.touch(self._redis, tenant, digests)
        if missing := await self._blobs.missing(tenant, digests):
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise GraphkilnError(Code.MISSING_BLOB, f"upload {missing[0]}{more} first")

    async def usage(self, tenant: str) -> CacheUsage:
        return await self._collector.usage(tenant)

    async def prune(self, tenant: str, request: PruneRequest) -> Pruned:
        await self._recovery.catch_up()  # The collector asks Redis what jobs need.
        if request.model is None:
            return await self._collector.prune(tenant, request.max_bytes, request.max_age)
        # It waits for the workers that have the model, so it must know of them.
        while await self._recovery.is_starting_afresh():  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return await self._collector.purge(tenant, request.model)

    async def keep_within_limits(self) -> None:
        """Sweep the store from time to time, and on request. API processes take turns."""
        seconds, due = self._settings.cache_sweep, 0.0
        while True:
            try:
                if time.monotonic() >= due:
                    due = time.monotonic() + seconds
                    await self._collector.take_stock()
                    if await self._takes_turn(seconds):
                        await self._sweep(needs_room=False)
                with contextlib.suppress(RedisError):
                    if await self._is_room_wanted():
                        await self._sweep(needs_room=True)
                        await self._redis.delete(room.WANTED, _MAKING_ROOM)
            except (GraphkilnError, *OUTAGES) as error:  # The next sweep may fare better.
                log.warning("the cache was not swept: %s", one_line(error))
            await asyncio.sleep(min(seconds, 1))

    async def _is_room_wanted(self) -> bool:
        """Only one process is told so."""
        is_wanted = await self._redis.exists(room.WANTED)
        return bool(is_wanted and await self._redis.set(_MAKING_ROOM, "1", nx=True, ex=30))

    async def _sweep(self, *, needs_room: bool) -> None:
        with contextlib.suppress(ResponseError):
            await self._recovery.catch_up()
        removed = await self._collector.sweep(needs_room=needs_room)
        self._metrics.evicted.inc(removed.bytes)
        if removed.blobs:
            log.info("evicted from the cache", extra={"fields": removed.model_dump()})

    async def _takes_turn(self, seconds: float) -> bool:
        try:
            return bool(await self._redis.set(_SWEEPER, "1", nx=True, px=int(seconds * 900) + 1))
        except ResponseError:  # Redis takes no writes on a full disk, which only a sweep can mend.
            return True
