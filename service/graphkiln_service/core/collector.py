"""Removing entries from the store: the least recently used, the old, or all of one model."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Sequence

from redis.exceptions import ResponseError

from graphkiln.errors import Code, GraphkilnError
from graphkiln.protocol.wire import CacheUsage, Pruned, State
from graphkiln_service.settings import ServiceSettings
from graphkiln_workers.backend import Backend
from graphkiln_workers.jobs.records import Outcome
from graphkiln_workers.store import provenance, uploads
from graphkiln_workers.store.blobs import INCOMING, blob_path
from graphkiln_workers.store.cache import index_key
from graphkiln_workers.store.inventory import Entry, Inventory, used_key
from graphkiln_workers.store.names import store_path

# An upload that has made no progress for this long is given up.
_ABANDONED_SECONDS = 6 * 3600
_HINTS = ("graphs", "tunings", provenance.BUILT)


class Collector:
    """What was used in the grace period may be about to be submitted or downloaded."""

    def __init__(self, backend: Backend, settings: ServiceSettings) -> None:
        self._redis, self._blobs, self._jobs = backend.redis, backend.blobs, backend.jobs
        self._inventory = Inventory(backend.redis, backend.blobs)
        self._max_bytes, self._max_age = settings.cache_size, settings.cache_age
        self._grace = settings.cache_grace

    async def usage(self, tenant: str) -> CacheUsage:
        entries = await self._inventory.entries(tenant)
        sizes = {digest: size for entry in entries for digest, size in entry.blobs.items()}
        return CacheUsage(
            results=sum(entry.has_result for entry in entries),
            models=len({entry.model for entry in entries} - {None}),
            blobs=len(sizes),
            bytes=sum(sizes.values()),
            max_bytes=self._max_bytes,
            max_age=self._max_age,
        )

    async def sweep(self) -> Pruned:
        """Hold the whole store to its limits."""
        tenants = await self._blobs.tenants()
        return await self._prune(tenants, self._max_bytes, self._max_age, self._grace)

    async def prune(self, tenant: str, max_bytes: int | None, max_age: float | None) -> Pruned:
        """Hold one tenant to limits that it names. It is spared only what a job needs."""
        limit = self._max_bytes if max_bytes is None else max_bytes
        age = self._max_age if max_age is None else max_age
        return await self._prune([tenant], limit, age if limit else 0, 0)

    async def purge(self, tenant: str, model: str) -> Pruned:
        """Remove a model with its data, samples and results, and cancel its compiles."""
        found = [e for e in await self._inventory.entries(tenant) if model in (e.model, *e.graphs)]
        if names := ", ".join(repr(entry.name) for entry in found if entry.is_name):
            message = f"the model is hosted as {names}: delete that under /v1/models first"
            raise GraphkilnError(Code.IN_USE, message)
        await self._stop_compiles(found)
        entries = await self._inventory.entries(tenant)
        references, removed = _references(entries), Pruned()
        own = [
            entry
            for entry in entries
            if model in (entry.model, entry.name, *entry.graphs) and not entry.is_name
        ]
        for entry in own:
            await self._remove(entry, references, removed, math.inf)
        for path in {path for entry in own for path in entry.hints}:
            await self._blobs.delete(path)
        for digest in {model, *(d for entry in own for d in (*entry.blobs, *entry.expected))}:
            await uploads.discard(self._blobs, tenant, digest)
        return removed

    async def _stop_compiles(self, entries: Sequence[Entry]) -> None:
        """Cancel their jobs, and wait until workers have let go."""
        jobs = [
            (e.tenant, job) for e in entries for job in await self._jobs.in_flight(e.tenant, e.name)
        ]
        for tenant, job in jobs:
            await self._jobs.finish(tenant, job, Outcome(state=State.CANCELLED))
        for tenant, job in jobs:
            while await self._jobs.is_held(tenant, job):  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    async def _prune(
        self, tenants: Sequence[str], max_bytes: int, max_age: float, grace: float
    ) -> Pruned:
        now, removed = time.time(), Pruned()
        entries = [entry for tenant in tenants for entry in await self._inventory.entries(tenant)]
        references = _references(entries)
        total = sum({(e.tenant, d): size for e in entries for d, size in e.blobs.items()}.values())
        for entry in sorted((e for e in entries if not e.is_name), key=lambda each: each.used):
            if total - removed.bytes <= max_bytes and entry.used >= now - max_age:
                break
            cutoff = now - grace
            # A blob that many have, such as a sample, says nothing of the use of this one.
            own = [d for d in entry.blobs if references[entry.tenant, d] == 1 or d == entry.bulk]
            asked = [await self._last_asked(entry.tenant, name) for name in (entry.name, *own)]
            is_idle = max(entry.used, *asked) < cutoff
            if is_idle and not await self._jobs.in_flight(entry.tenant, entry.name):
                await self._remove(entry, references, removed, cutoff)
        for tenant in tenants:
            await self._tidy(tenant, now, max_age)
        return removed

    async def _last_asked(self, tenant: str, name: str) -> float:
        return float(await self._redis.zscore(used_key(tenant), name) or 0)

    async def _remove(
        self, entry: Entry, references: Counter[tuple[str, str]], removed: Pruned, cutoff: float
    ) -> None:
        """Records go first. A blob stays if it was asked for or written since `cutoff`."""
        tenant = entry.tenant
        for path in entry.records:
            await self._blobs.delete(path)
        # Redis refuses this on a full disk. A hit checks that the files are there.
        with contextlib.suppress(ResponseError):
            await self._redis.delete(index_key(tenant, entry.name))
        removed.results += entry.has_result
        for digest, size in entry.blobs.items():
            references[tenant, digest] -= 1
            if references[tenant, digest] or not (
                now := await self._blobs.find(blob_path(tenant, digest))
            ):
                continue
            if max(now.modified, await self._last_asked(tenant, digest)) < cutoff:
                await self._blobs.delete(now.path)
                removed.blobs, removed.bytes = removed.blobs + 1, removed.bytes + size

    async def _tidy(self, tenant: str, now: float, max_age: float) -> None:
        """Remove what broken uploads have left, and old hints for later compiles."""
        ages = dict.fromkeys(_HINTS, max_age)
        ages |= dict.fromkeys((INCOMING, uploads.PARTS), _ABANDONED_SECONDS)
        for folder, age in ages.items():
            listed = await self._blobs.under(store_path(tenant, folder))
            # The early parts of an upload stay for as long as later ones arrive.
            active = {_upload_of(each.path) for each in listed if each.modified >= now - age}
            for each in listed:
                if _upload_of(each.path) not in active:
                    await self._blobs.delete(each.path)
        for path in await asyncio.to_thread(self._blobs.leftovers, tenant):
            with contextlib.suppress(OSError):
                if path.stat().st_mtime < now - _ABANDONED_SECONDS:
                    path.unlink()
        forgotten = now - self._max_age - self._grace
        with contextlib.suppress(ResponseError):
            await self._redis.zremrangebyscore(used_key(tenant), 0, forgotten)


def _upload_of(path: str) -> str:
    return path.rpartition("/")[0] if path.split("/")[2] == uploads.PARTS else path


def _references(entries: Sequence[Entry]) -> Counter[tuple[str, str]]:
    return Counter((entry.tenant, digest) for entry in entries for digest in entry.blobs)
