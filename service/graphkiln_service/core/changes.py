"""Wakes the requests that wait on a record, over one subscription for the whole process."""

import asyncio
import contextlib
from collections.abc import Iterator

from redis.exceptions import RedisError

from graphkiln_workers.jobs.scripts import CHANGES
from graphkiln_workers.store.redis_client import Redis

_RECONNECT_SECONDS = 0.5


class Changes:
    """A notice can be lost, so a waiter must also read its record again from time to time."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._waiters: dict[str, set[asyncio.Event]] = {}

    @contextlib.contextmanager
    def notice(self, *keys: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set whenever one of the records at `keys` changes."""
        event = asyncio.Event()
        for key in keys:
            self._waiters.setdefault(key, set()).add(event)
        try:
            yield event
        finally:
            for key in keys:
                self._waiters[key].remove(event)
                if not self._waiters[key]:
                    del self._waiters[key]

    def wake_all(self) -> None:
        for events in self._waiters.values():
            for event in events:
                event.set()

    async def listen(self) -> None:
        """Pass on notices until cancelled."""
        task = asyncio.current_task()
        assert task is not None
        # A read from a subscription can swallow a cancellation, so the loops look for one too.
        while not task.cancelling():
            with contextlib.suppress(RedisError):
                async with contextlib.aclosing(self._redis.pubsub()) as subscription:
                    await subscription.subscribe(CHANGES)
                    self.wake_all()
                    while not task.cancelling():
                        message = await subscription.get_message(timeout=1.0)
                        if message and message["type"] == "message":
                            for event in self._waiters.get(message["data"].decode(), ()):
                                event.set()
                    return
            await asyncio.sleep(_RECONNECT_SECONDS)
