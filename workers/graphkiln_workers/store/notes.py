"""What ties blobs to a model's compile, and when each was last asked for."""

import time
from collections.abc import Iterable

from pydantic import BaseModel

from graphkiln.protocol.wire import Digest
from graphkiln_workers.store.blobs import BlobStore
from graphkiln_workers.store.names import hashed, redis_key, store_path
from graphkiln_workers.store.redis_client import Redis

REQUESTS = "requests"


class Note(BaseModel):
    model: Digest
    blobs: list[Digest]
    hints: list[str] = []
    """The paths of records that later compiles of the model start from."""
    graphs: list[Digest] = []
    """The other graphs of the model's folder."""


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
    record = Note(model=model, blobs=list(digests), hints=list(hints), graphs=list(graphs))
    name = f"{key}.{hashed(record.model_dump_json())[:16]}.json"
    await blobs.save(store_path(tenant, REQUESTS, key[:2], name), record)


async def find(blobs: BlobStore, tenant: str, start: str) -> tuple[str, Note] | None:
    """The one cache key that starts so, and a note of its compile."""
    listed = await blobs.under(store_path(tenant, REQUESTS, start[:2]))
    own = {key_at(each.path): each.path for each in listed if key_at(each.path).startswith(start)}
    if len(own) != 1:
        return None
    key, path = own.popitem()
    return (key, found) if (found := await blobs.load(path, Note)) else None


def key_at(path: str) -> str:
    """The cache key of a note or a result."""
    return path.rpartition("/")[2].partition(".")[0]
