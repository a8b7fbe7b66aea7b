"""The paths in the store that have changed lately, which spare a reader listing all of it."""

import asyncio
import contextlib
import secrets
from typing import NamedTuple

from redis.exceptions import RedisError, ResponseError

from graphkiln_workers.store.names import EVERYONE, kind_of, redis_key
from graphkiln_workers.store.redis_client import Redis

KINDS = "blobs", "requests", "results", "models", "graphs", "tunings", "built"
"""The folders of a tenant that make up its cache."""

_KEYS = redis_key(EVERYONE, "feed"), redis_key(EVERYONE, "feed", "paths")
_KEPT = 50_000
_BATCH = 500
_SECONDS = 1.0

_APPEND = f"""
local count
for i = 1, #ARGV do
  count = redis.call('HINCRBY', KEYS[1], 'count', 1)
  redis.call('ZADD', KEYS[2], count, ARGV[i])
end
return redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', count - {_KEPT})
"""
_BEGIN = """
if not redis.call('HGET', KEYS[1], 'epoch') then redis.call('HSET', KEYS[1], 'epoch', ARGV[1]) end
return 1
"""
_READ = """
return {redis.call('HGET', KEYS[1], 'epoch') or '', redis.call('HGET', KEYS[1], 'count') or '0',
  redis.call('ZRANGEBYSCORE', KEYS[2], ARGV[1], '+inf')}
"""


class Cursor(NamedTuple):
    epoch: bytes
    """It is another once Redis has lost the feed."""
    number: int


class Feed:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._unsent: dict[str, object] = {}
        self._is_behind = False

    async def notice(self, path: str) -> None:
        """Call it after a change. The store does not wait for a Redis that is away."""
        if kind_of(path) in KINDS:
            self._unsent[path] = object()
            if not self._is_behind:
                await self._send([path])

    async def keep_sending(self) -> None:
        """Catch up after an outage, until cancelled."""
        while True:
            await asyncio.sleep(_SECONDS)
            while self._unsent and await self._send(list(self._unsent)[:_BATCH]):
                pass

    async def _send(self, paths: list[str]) -> bool:
        sent = {path: self._unsent[path] for path in paths}
        try:
            async with asyncio.timeout(_SECONDS):
                await self._redis.eval(_APPEND, len(_KEYS), *_KEYS, *paths)
        except (RedisError, TimeoutError):
            self._is_behind = True
            return False
        for path, change in sent.items():
            if self._unsent.get(path) is change:
                del self._unsent[path]
        self._is_behind = False
        return True

    async def since(self, cursor: Cursor | None) -> tuple[Cursor, set[str] | None]:
        """Where the feed is now, and what has changed; or None if that is not known."""
        unsent, first = set(self._unsent), cursor.number + 1 if cursor else "+inf"
        epoch, count, paths = await self._redis.eval(_READ, len(_KEYS), *_KEYS, str(first))
        if not epoch:
            with contextlib.suppress(ResponseError):  # As on a full disk.
                await self._redis.eval(_BEGIN, len(_KEYS), *_KEYS, secrets.token_hex(8))
                return await self.since(None)
        now = Cursor(epoch, int(count))
        if not (cursor and epoch and epoch == cursor.epoch):
            return now, None
        if not 0 <= now.number - cursor.number <= _KEPT:
            return now, None
        return now, unsent | {path.decode(errors="replace") for path in paths}
