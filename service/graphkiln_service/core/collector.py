"""Removing entries from the store: the least recently used, the old, or all of one model."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence

from redis.exceptions import ResponseError

from graphkiln.errors import Code, GraphkilnError
from graphkiln.protocol.wire import CacheUsage, Pruned, State
from graphkiln_service.core.holdings import Entry, Holdings
from graphkiln_service.core.inventory import Inventory
from graphkiln_service.settings import ServiceSettings
from graphkiln_workers.backend import Backend
from graphkiln_workers.jobs.records import Outcome
from graphkiln_workers.store import room, uploads
from graphkiln_workers.store.blobs import INCOMING, blob_path
from graphkiln_workers.store.cache import index_key
from graphkiln_workers.store.names import kind_of, store_path
from graphkiln_workers.store.notes import used_key

# An upload that has made no progress for this long is given up.
_ABANDONED_SECONDS = 6 * 3600
_SWEEPS_PER_LISTING = 30
# Of a small disk, no more than this share is kept free.
_MOST_RESERVED = 0.1


class Collector:
    """What was used in the grace period may be about to be submitted or downloaded."""

    def __init__(self, backend: Backend, settings: ServiceSettings) -> None:
        self._redis, self._blobs, self._jobs = backend.redis, backend.blobs, backend.jobs
        self._registry = backend.registry
        self._inventory = Inventory(backend.blobs, backend.feed)
        self._max_bytes, self._max_age = settings.cache_size, settings.cache_age
        self._grace, self._reserve = settings.cache_grace, settings.cache_reserve
        self._listing_seconds = _SWEEPS_PER_LISTING * settings.cache_sweep

    async def usage(self, tenant: str) -> CacheUsage:
        await self._inventory.catch_up()
        own = self._inventory.of(tenant)
        return CacheUsage(
            results=own.results,
            models=len(own.models),
            blobs=len(own.sizes),
            bytes=own.bytes,
            max_bytes=self._max_bytes,
            max_age=self._max_age,
        )

    async def take_stock(self) -> None:
        """Keep up with the store, so that no request has to. Now and then, look at all of it."""
        is_due = time.monotonic() - self._inventory.listed_at > self._listing_seconds
        await self._inventory.catch_up(by_listing=is_due)
        for tenant in await self._blobs.tenants() if is_due else ():
            for path in await asyncio.to_thread(self._blobs.leftovers, tenant):
                with contextlib.suppress(OSError):
                    if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                        path.unlink()

    async def sweep(self, *, needs_room: bool = False) -> Pruned:
        """Hold the whole store to its limits, and keep room on its disk.

        Nobody knows how much a write that `needs_room` lacks, so the room is doubled each time.
        """
        now = time.time()
        await self._inventory.catch_up()
        tenants, limit = await self._blobs.tenants(), int(self._max_bytes)
        if disk := self._blobs.disk():
            wanted = min(self._reserve, int(_MOST_RESERVED * disk.total))
            if disk.free >= wanted:
                await asyncio.to_thread(room.keep_ballast, disk.folder)
            wanted += 2 * disk.free * needs_room
            limit = min(limit, sum(h.bytes for h in self._inventory.all()) + disk.free - wanted)
        return await self._prune(tenants, limit, self._max_age, self._grace, now)

    async def prune(self, tenant: str, max_bytes: int | None, max_age: float | None) -> Pruned:
        """Hold one tenant to limits that it names. It is spared only what a job needs."""
        limit = self._max_bytes if max_bytes is None else max_bytes
        age = self._max_age if max_age is None else max_age
        now = time.time()
        # Nothing may be left of a cache that is cleared.
        await self._inventory.catch_up(by_listing=not limit)
        return await self._prune([tenant], limit, age if limit else 0, 0, now)

    async def purge(self, tenant: str, model: str) -> Pruned:
        """Remove a model with its data, samples and results, and cancel its compiles."""
        await self._inventory.catch_up()
        await self._inventory.reread_names(tenant)
        holdings, removed = self._inventory.of(tenant), Pruned()
        found = holdings.of_model(model)
        if names := ", ".join(repr(e.name.removesuffix(".json")) for e in found if e.is_name):
            message = f"the model is hosted as {names}: delete that under /v1/models first"
            raise GraphkilnError(Code.IN_USE, message)
        await self._stop_compiles(tenant, found)
        await self._inventory.catch_up()
        own = [entry for entry in holdings.of_model(model) if not entry.is_name]
        hints = {path for entry in own for claim in entry.claims.values() for path in claim.hints}
        digests = {model, *(digest for entry in own for digest in entry.blobs)}
        for entry in own:
            await self._remove(holdings, entry, removed, math.inf)
        for path in hints:
            await self._inventory.delete(path)
        for digest in digests:
            await uploads.discard(self._blobs, tenant, digest)
        return removed

    async def _stop_compiles(self, tenant: str, entries: Sequence[Entry]) -> None:
        """Cancel their jobs, and wait until workers have let go."""
        jobs = [job for each in entries for job in await self._jobs.in_flight(tenant, each.name)]
        for job in jobs:
            await self._jobs.finish(tenant, job, Outcome(state=State.CANCELLED))
        while jobs and any(each.job in jobs for each in await self._registry.members()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def _prune(
        self, tenants: Sequence[str], max_bytes: int, max_age: float, grace: float, now: float
    ) -> Pruned:
        """`now` is from before the inventory was read, so what that lacks counts as used since."""
        removed, reread = Pruned(), set[str]()
        everyone = [self._inventory.of(tenant) for tenant in tenants]
        with contextlib.ExitStack() as spared:
            while oldest := [(entry, each) for each in everyone if (entry := each.oldest())]:
                entry, holdings = min(oldest, key=lambda pair: pair[0].used)
                fits = sum(each.bytes for each in everyone) <= max_bytes
                if entry.used >= now - (max(grace, max_age) if fits else grace):
                    break
                if holdings.tenant not in reread:
                    await self._inventory.reread_names(holdings.tenant)
                    reread.add(holdings.tenant)
                    continue
                holdings.set_oldest_aside()
                spared.callback(holdings.put_back, entry)
                if (asked := await self._last_asked(holdings, entry.name)) > entry.used:
                    holdings.was_used(entry, asked)
                elif await self._is_idle(holdings, entry, now - grace):
                    await self._remove(holdings, entry, removed, now - grace)
        for holdings in everyone:
            await self._tidy(holdings, now, max_age)
        return removed

    async def _is_idle(self, holdings: Holdings, entry: Entry, cutoff: float) -> bool:
        # A blob that many have, such as a sample, says nothing of the use of this one.
        own = [d for d in entry.blobs if holdings.owners(d) <= 1 or d == entry.bulk]
        if max([await self._last_asked(holdings, digest) for digest in own], default=0) >= cutoff:
            return False
        is_needed = await self._jobs.in_flight(holdings.tenant, entry.name)
        return not is_needed and holdings.has(entry) and entry.used < cutoff

    async def _last_asked(self, holdings: Holdings, name: str) -> float:
        return float(await self._redis.zscore(used_key(holdings.tenant), name) or 0)

    async def _remove(
        self, holdings: Holdings, entry: Entry, removed: Pruned, cutoff: float
    ) -> None:
        """Records go first. A blob stays if it was asked for or written since `cutoff`."""
        tenant, digests = holdings.tenant, entry.blobs
        removed.results += entry.bulk is not None
        for path in list(entry.claims):
            await self._inventory.delete(path)
        # Redis refuses this on a full disk. A hit checks that the files are there.
        with contextlib.suppress(ResponseError):
            await self._redis.delete(index_key(tenant, entry.name))
        for digest in digests:
            if holdings.owners(digest):
                continue
            now = await self._blobs.find(path := blob_path(tenant, digest))
            if not now or max(now.modified, await self._last_asked(holdings, digest)) < cutoff:
                await self._inventory.delete(path)
                removed.blobs += now is not None
                removed.bytes += now.size if now else 0

    async def _tidy(self, holdings: Holdings, now: float, max_age: float) -> None:
        """Remove what broken uploads have left, and old hints for later compiles."""
        while path := holdings.hint_before(now - max_age):
            await self._inventory.delete(path)
        for folder in INCOMING, uploads.PARTS:
            listed = await self._blobs.under(store_path(holdings.tenant, folder))
            # The early parts of an upload stay for as long as later ones arrive.
            active = {_upload_of(e.path) for e in listed if e.modified >= now - _ABANDONED_SECONDS}
            for each in listed:
                if _upload_of(each.path) not in active:
                    await self._blobs.delete(each.path)
        forgotten = now - self._max_age - self._grace
        with contextlib.suppress(ResponseError):
            await self._redis.zremrangebyscore(used_key(holdings.tenant), 0, forgotten)


def _upload_of(path: str) -> str:
    return path.rpartition("/")[0] if kind_of(path) == uploads.PARTS else path
