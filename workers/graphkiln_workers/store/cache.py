"""Finished compiles by cache key. The blob store holds the truth, and Redis an index of it."""

from pydantic import BaseModel, ValidationError

from graphkiln.protocol.wire import Digest
from graphkiln.report import Summary
from graphkiln_workers.store.blobs import BlobStore
from graphkiln_workers.store.names import redis_key, store_path
from graphkiln_workers.store.redis_client import Redis

RESULTS = "results"


class Result(BaseModel):
    files: dict[str, Digest]
    sizes: dict[Digest, int]
    summary: Summary
    is_provisional: bool = False
    """Such a result is recorded so that its files are kept, but answers no later request."""


def index_key(tenant: str, key: str) -> str:
    return redis_key(tenant, "result", key)


class ResultCache:
    def __init__(self, redis: Redis, blobs: BlobStore, index_ttl: int) -> None:
        self._redis = redis
        self._blobs = blobs
        self._index_ttl = index_ttl

    async def find(self, tenant: str, key: str) -> Result | None:
        """Return the result for `key` if all its files are still stored."""
        index = index_key(tenant, key)
        if indexed := await self._redis.get(index):
            if result := await self._intact(tenant, indexed):
                return result
            await self._redis.delete(index)
        if result := await self.stored(tenant, key):
            await self._redis.set(index, result.model_dump_json(), ex=self._index_ttl)
        return result

    async def stored(self, tenant: str, key: str) -> Result | None:
        """The same without Redis."""
        record = await self._blobs.read_record(_record_path(tenant, key))
        return await self._intact(tenant, record) if record else None

    async def publish(
        self, tenant: str, key: str, result: Result, *, replace: bool = False
    ) -> Result:
        """Record a result and return the one that stands: the first, unless it is replaced."""
        path, record = _record_path(tenant, key), result.model_dump_json().encode()
        if not await self._blobs.write_record(path, record, overwrite=replace):
            if earlier := await self.find(tenant, key):
                return earlier
            await self._blobs.write_record(path, record, overwrite=True)
        await self._redis.set(index_key(tenant, key), record, ex=self._index_ttl)
        return result

    async def _intact(self, tenant: str, record: bytes) -> Result | None:
        try:
            result = Result.model_validate_json(record)
        except ValidationError:
            return None
        if result.is_provisional:
            return None
        return result if await self._blobs.sizes(tenant, result.sizes) == result.sizes else None


def _record_path(tenant: str, key: str) -> str:
    return store_path(tenant, RESULTS, key[:2], f"{key}.json")
