"""The job queues and the connection to Redis: the only module that knows pydocket.

Delivery is at least once. A task carries a tenant and a job's id, which are read from its key.
"""

import asyncio
import contextlib
import logging
import pickle
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from typing import TypeAlias

import redis.asyncio
from docket import Docket, Retry, TaskKey, Worker, _execution_result, execution, strikelist
from docket.dependencies import ForcedRetry
from redis.exceptions import RedisError

from graphkiln_workers.settings import EMBEDDED_URL
from graphkiln_workers.store.names import EVERYONE, redis_key
from graphkiln_workers.store.redis_client import BatchingRedis, Redis

# Takes a tenant and a job id. Returns False to give the job back to the queue.
Handler: TypeAlias = Callable[[str, str], Awaitable[bool]]

# A job whose worker stops renewing its lease for this long goes to another.
_LEASE = timedelta(seconds=8)
_RETRY_DELAY = timedelta(seconds=1)
_TASK_NAME = "compile"
_CONNECTIONS = 64
# Docket's pools keep every connection that they have ever needed.
_SENDERS = 2
_KEY = TaskKey()
# The keys of the tasks in a stream, and of those that wait to go back into it.
_HELD = """
local held = redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', '+inf')
for _, message in ipairs(redis.call('XRANGE', KEYS[1], '-', '+')) do
  local fields = message[2]
  for i = 1, #fields, 2 do
    if fields[i] == 'key' then held[#held + 1] = fields[i + 1] end
  end
end
return held
"""

# Docket unpickles arguments, results and strikes, which would let whoever can write to Redis run
# code here. It has no setting for that, and we need none of the three, so each is read as empty.
_NO_PICKLE = SimpleNamespace(loads=lambda data: {}, dumps=pickle.dumps)
vars(execution)["unpickling"] = _NO_PICKLE
vars(strikelist)["cloudpickle"] = vars(_execution_result)["cloudpickle"] = _NO_PICKLE


@contextlib.asynccontextmanager
async def connect(url: str) -> AsyncIterator[Redis]:
    if url == EMBEDDED_URL:
        async with _docket(url, "embedded") as docket, docket.redis() as embedded:
            yield embedded
    else:
        # In a burst a blocking pool makes callers wait their turn, where the default one fails.
        pool = redis.asyncio.BlockingConnectionPool.from_url(
            url, max_connections=_CONNECTIONS, socket_connect_timeout=5, socket_timeout=30
        )
        async with BatchingRedis.from_pool(pool) as client:
            yield client


class Queues:
    """The sending end of every queue."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._dockets: dict[str, Docket] = {}
        self._open = contextlib.AsyncExitStack()
        self._opening = asyncio.Lock()
        self._connections = asyncio.Semaphore(_SENDERS)

    async def add(self, queue: str, tenant: str, job: str, delay: float = 0) -> None:
        """Queue a job. Adding one that is already queued or running does nothing."""
        docket = await self._docket(queue)
        async with self._connections:
            when = datetime.now(UTC) + timedelta(seconds=delay)
            await docket.add(_TASK_NAME, when, f"{tenant}-{job}")(tenant, job)

    async def ensure(self, queue: str, jobs: Sequence[tuple[str, str]]) -> None:
        """Add jobs by tenant and id, even if Redis has lost the stream that they were added to."""
        docket = await self._docket(queue)
        async with self._connections:
            async with docket.redis() as client:
                held = await client.eval(_HELD, 2, docket.stream_key, docket.queue_key)
            for tenant, job in jobs:
                if (key := f"{tenant}-{job}").encode() not in held:
                    await docket.replace(_TASK_NAME, datetime.now(UTC), key)(tenant, job)

    async def _docket(self, queue: str) -> Docket:
        async with self._opening:
            if queue not in self._dockets:
                docket = _docket(self._url, queue)
                docket.register(_signature, names=[_TASK_NAME])
                self._dockets[queue] = await self._open.enter_async_context(docket)
        return self._dockets[queue]

    async def aclose(self) -> None:
        await self._open.aclose()


async def consume(url: str, queue: str, worker_name: str, handle: Handler) -> None:
    """Hand the jobs of a queue to `handle`, one at a time.

    When cancelled, it lets `handle` return first. A job whose handler raises is delivered again.
    """
    policy = Retry.forever(delay=_RETRY_DELAY)

    async def task(key: str = _KEY, retry: Retry = policy) -> None:
        tenant, _, job = key.rpartition("-")
        if not await handle(tenant, job):
            retry.after(_RETRY_DELAY)

    async with _docket(url, queue) as docket:
        docket.register(task, names=[_TASK_NAME])
        async with Worker(
            docket,
            name=worker_name,
            concurrency=1,
            redelivery_timeout=_LEASE,
            reconnection_delay=_RETRY_DELAY,
        ) as worker:
            await worker.run_forever()


def tidy_log(record: logging.LogRecord) -> bool:
    """A log filter: docket reports a job given back, or Redis being away, as if it had crashed."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, RedisError):
        record.msg, record.args, record.exc_info = f"{record.getMessage()}: {error}", None, None
    return not isinstance(error, ForcedRetry)


async def _signature(tenant: str, job: str) -> None:
    """Docket wants a function even to send a task by name; only a worker's is ever called."""


def _docket(url: str, queue: str) -> Docket:
    name = redis_key(EVERYONE, "queue", queue)
    return Docket(name=name, url=url, execution_ttl=timedelta(0))
