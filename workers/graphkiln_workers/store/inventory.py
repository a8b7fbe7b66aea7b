"""What a tenant has in the store, as entries that are evicted whole."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from pydantic import BaseModel

from graphkiln.protocol.wire import Digest
from graphkiln_workers.store import bindings
from graphkiln_workers.store.blobs import BLOBS, BlobStore, Stored, digest_at
from graphkiln_workers.store.cache import RESULTS, Result
from graphkiln_workers.store.names import hashed, redis_key, store_path
from graphkiln_workers.store.redis_client import Redis

_REQUESTS = "requests"


class _Request(BaseModel):
    model: Digest
    blobs: list[Digest]
    hints: list[str] = []
    """The paths of records that later compiles of the model start from."""
    graphs: list[Digest] = []
    """The other graphs of the model's folder."""


@dataclass(eq=False)
class Entry:
    """A compile with its uploads and its result, under its cache key; or one blob of none.

    A name is an entry too, which holds its files and is never evicted.
    """

    tenant: str
    name: str
    used: float = 0
    model: str | None = None
    has_result: bool = False
    bulk: str | None = None
    """The largest file of its result, which a long download spends its time on."""
    is_name: bool = False
    blobs: dict[str, int] = field(default_factory=dict)
    """The size of each that is stored."""
    expected: set[str] = field(default_factory=set)
    """The blobs that it names, and that are not stored."""
    records: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    graphs: set[str] = field(default_factory=set)
    """`model`, and the other graphs of its folder."""


def used_key(tenant: str) -> str:
    """When each cache key and each blob was last asked for."""
    return redis_key(tenant, "used")


async def touch(redis: Redis, tenant: str, names: Iterable[str]) -> None:
    if times := dict.fromkeys(names, time.time()):
        await redis.zadd(used_key(tenant), times)


async def note(
    blobs: BlobStore,
    tenant: str,
    key: str,
    model: str,
    digests: Iterable[str],
    hints: Iterable[str] = (),
    graphs: Iterable[str] = (),
) -> None:
    """Record that blobs belong to a model's compile, whether or not that will succeed.

    Notes add up. So a result that was replaced, or never published, still goes with its model.
    """
    record = _Request(model=model, blobs=list(digests), hints=list(hints), graphs=list(graphs))
    name = f"{key}.{hashed(record.model_dump_json())[:16]}.json"
    await blobs.save(store_path(tenant, _REQUESTS, key[:2], name), record)


class Inventory:
    """It keeps the records that it has read, and reads again only those that have changed."""

    def __init__(self, redis: Redis, blobs: BlobStore) -> None:
        self._redis, self._blobs = redis, blobs
        self._known: dict[str, dict[Stored, _Request | Result | None]] = {}

    async def entries(self, tenant: str) -> list[Entry]:
        # Blobs come first: one that is stored later is not listed, and so is not taken as loose.
        stored = {digest_at(s.path): s for s in await self._blobs.under(store_path(tenant, BLOBS))}
        entries: dict[str, Entry] = {}
        for place, record in (await self._records(tenant)).items():
            key = place.path.rpartition("/")[2].partition(".")[0]
            entry = entries.setdefault(key, Entry(tenant, key))
            entry.records.append(place.path)
            entry.used = max(entry.used, place.modified)
            own: Iterable[str] = ()
            if isinstance(record, Result):
                entry.has_result, own = True, record.sizes
                entry.bulk = max(record.sizes, key=record.sizes.__getitem__, default=None)
            elif record is not None:
                entry.model, own = record.model, record.blobs
                entry.hints += record.hints
                entry.graphs |= {record.model, *record.graphs}
                entry.expected |= {digest for digest in own if digest not in stored}
            entry.blobs |= {digest: stored[digest].size for digest in own if digest in stored}
        for named in await bindings.read_all(self._blobs, tenant):
            sizes = {d: stored[d].size for d in named.files.values() if d in stored}
            held = Entry(tenant, named.name, model=named.model, blobs=sizes, is_name=True)
            entries[f"name:{named.name}"] = held
        owned = {digest for entry in entries.values() for digest in entry.blobs}
        for digest in stored.keys() - owned:
            blob = stored[digest]
            entries[digest] = Entry(tenant, digest, blob.modified, blobs={digest: blob.size})
        for name, when in await self._redis.zrange(used_key(tenant), 0, -1, withscores=True):
            if touched := entries.get(name.decode()):
                touched.used = max(touched.used, when)
        return list(entries.values())

    async def _records(self, tenant: str) -> dict[Stored, _Request | Result | None]:
        known, found = self._known.get(tenant, {}), {}
        kinds: dict[str, type[_Request | Result]] = {_REQUESTS: _Request, RESULTS: Result}
        for folder, kind in kinds.items():
            for place in await self._blobs.under(store_path(tenant, folder)):
                found[place] = known.get(place) or await self._blobs.load(place.path, kind)
        self._known[tenant] = found
        return found
