"""Compilations as the store keeps them, for when Redis has lost its own records or is away.

A request that waits for a job is in `accepted` before it is answered. It moves to `ended` before
anyone is told how it has ended. A hit is written nowhere, as its id leads to its result.
"""

from pydantic import BaseModel

from graphkiln.protocol.identifiers import is_id
from graphkiln.protocol.wire import Cache, Compilation
from graphkiln_workers.backend import Backend
from graphkiln_workers.jobs import ids
from graphkiln_workers.jobs.records import Idempotency, Outcome, Record, Spec
from graphkiln_workers.store import notes
from graphkiln_workers.store.names import store_path

ACCEPTED, ENDED = "accepted", "ended"


class Accepted(BaseModel):
    cache: Cache
    job: str
    spec: Spec
    once: Idempotency | None = None


class Ended(BaseModel):
    compilation: Compilation | None
    """None once it is deleted."""

    def as_record(self) -> Record | None:
        return Record(self.compilation, is_written=True) if self.compilation else None


class Journal:
    def __init__(self, backend: Backend, ttl: int) -> None:
        self._blobs, self._cache, self._ttl = backend.blobs, backend.cache, ttl

    async def accept(self, tenant: str, id: str, accepted: Accepted) -> None:
        await self._blobs.save(_path(tenant, ACCEPTED, id), accepted)

    async def end(self, tenant: str, compilation: Compilation) -> Compilation:
        """The first ending stands and is returned. A deletion stands too, but is not."""
        record = Ended(compilation=compilation).model_dump_json().encode()
        path = _path(tenant, ENDED, compilation.id)
        if not await self._blobs.write_record(path, record, overwrite=False):
            first = await self.ending(tenant, compilation.id)
            compilation = (first and first.compilation) or compilation
        await self.drop(tenant, ACCEPTED, compilation.id)
        return compilation

    async def delete(self, tenant: str, id: str) -> None:
        await self._blobs.save(_path(tenant, ENDED, id), Ended(compilation=None))
        await self.drop(tenant, ACCEPTED, id)

    async def drop(self, tenant: str, folder: str, id: str) -> None:
        await self._blobs.delete(_path(tenant, folder, id))

    async def listed(self, tenant: str, folder: str) -> list[str]:
        """The ids in a folder, the latest written first. Those that have expired are removed."""
        files = await self._blobs.under(store_path(tenant, folder))
        found = [notes.key_at(each.path) for each in sorted(files, key=lambda f: -f.modified)]
        for id in found:
            if not self._is_current(id):
                await self.drop(tenant, folder, id)
        return list(filter(self._is_current, found))

    async def ending(self, tenant: str, id: str) -> Ended | None:
        return await self._blobs.load(_path(tenant, ENDED, id), Ended)

    async def recall(self, tenant: str, id: str) -> Record | Accepted | None:
        """A compilation that has ended, or what is needed to take one up again."""
        if not (is_id(id) and self._is_current(id)):
            return None
        # In this order, one that is moving is found in either place.
        accepted = await self._blobs.load(_path(tenant, ACCEPTED, id), Accepted)
        if ended := await self.ending(tenant, id):
            return ended.as_record()
        if accepted is None:
            return await self._hit(tenant, id)
        request = accepted.spec.request
        if request.no_cache or not (result := await self._cache.stored(tenant, accepted.spec.key)):
            return accepted
        # The worker has stored its result, though it may not have told Redis.
        about = id, accepted.cache, request.model, request.label
        return Record(Outcome.of(result).as_compilation(*about))

    async def _hit(self, tenant: str, id: str) -> Record | None:
        if (found := await notes.find(self._blobs, tenant, ids.start_of_key(id))) is None:
            return None
        key, note = found
        if (result := await self._cache.stored(tenant, key)) is None:
            return None
        return Record(Outcome.of(result).as_compilation(id, Cache.HIT, note.model, ""))

    def _is_current(self, id: str) -> bool:
        # The clocks of hosts may differ a little.
        return abs(ids.age(id)) < self._ttl


def _path(tenant: str, folder: str, id: str) -> str:
    return store_path(tenant, folder, f"{id}.json")
