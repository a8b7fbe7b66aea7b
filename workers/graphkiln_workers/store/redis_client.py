"""A Redis client that sends the commands of concurrent requests together."""

import asyncio
import contextlib
from typing import Any, TypeAlias

import redis.asyncio
from redis.asyncio.connection import DefaultParser
from redis.exceptions import ReadOnlyError, ResponseError

from graphkiln.errors import Code, GraphkilnError

# redis-py's asyncio client, or docket's embedded look-alike. They share no base class, and the
# second has only some of the commands, which is why the service's tests run on both.
Redis: TypeAlias = Any

IDLE_SECONDS = 15
"""How long a connection to Redis or to the store may stay open unused."""

# Those of a cache hit. Neither blocks, so neither holds up the others in its batch.
_BATCHED = ("GET", "EVAL")

_Waiting = tuple[tuple[Any, ...], dict[str, Any], "asyncio.Future[Any]"]


class _DemotedError(ReadOnlyError, redis.exceptions.ConnectionError):
    """After a failover, only a new connection to the same address reaches the new primary."""


# So redis-py drops the connection, also in docket's pools, which take no settings from us.
DefaultParser.EXCEPTION_CLASSES["READONLY"] = _DemotedError


class BatchingRedis(redis.asyncio.Redis):
    """A round trip costs this process far more than a command does."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._waiting: list[_Waiting] = []
        self._sending: set[asyncio.Task[None]] = set()

    async def execute_command(self, *args: Any, **options: Any) -> Any:
        try:
            return await self._execute(*args, **options)
        except ReadOnlyError:
            # The idle ones would go on answering reads, from a replica that may be behind.
            await self.connection_pool.disconnect(inuse_connections=False)
            raise

    async def _execute(self, *args: Any, **options: Any) -> Any:
        if args[0] not in _BATCHED:
            return await super().execute_command(*args, **options)  # type: ignore[no-untyped-call]
        if not self._waiting:
            # It starts once everything that is ready to run has had its turn.
            task = asyncio.create_task(self._send())
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)
        reply = asyncio.get_running_loop().create_future()
        self._waiting.append((args, options, reply))
        return await reply

    async def _send(self) -> None:
        batch, self._waiting = self._waiting, []
        try:
            pipeline = self.pipeline(transaction=False)
            for args, options, _ in batch:
                pipeline.execute_command(*args, **options)
            results = await pipeline.execute(raise_on_error=False)
        except Exception as error:  # Each caller raises it, or would wait for ever.
            results = [error] * len(batch)
        for (_, _, reply), result in zip(batch, results, strict=True):
            if reply.cancelled():
                continue
            if isinstance(result, Exception):
                reply.set_exception(result)
            else:
                reply.set_result(result)


async def keep_trimming(client: Redis) -> None:
    """Until cancelled, close the connections that a burst has left. The pool would keep them."""
    while isinstance(client, redis.asyncio.Redis):
        await asyncio.sleep(IDLE_SECONDS)
        # The pool's own `disconnect` can close one that a caller has just been given.
        idle = client.connection_pool._available_connections
        spare, idle[:] = idle[:-1], idle[-1:]
        for connection in spare:
            await connection.disconnect(nowait=True)


async def run_of(client: Redis) -> str:
    """It is another once the server has restarted, or another has taken its place."""
    if isinstance(client, redis.asyncio.Redis):
        with contextlib.suppress(ResponseError):  # A user may lack the right to ask.
            return str((await client.info("server")).get("run_id", ""))
    return ""


async def check_server(client: Redis) -> None:
    """Refuse a server that would take jobs and never hand them out."""
    with contextlib.suppress(ResponseError):  # A user may lack the right to ask.
        if (await client.info("cluster")).get("cluster_enabled"):
            message = "this Redis is a cluster: give the address of a single server"
            raise GraphkilnError(Code.INVALID_SETTINGS, message)
    try:
        await client.execute_command("XAUTOCLAIM")
    except ResponseError as error:  # One that has the command asks for its arguments.
        if "unknown command" in str(error):
            message = "this Redis lacks XAUTOCLAIM: use Redis 6.2 or later, or Valkey"
            raise GraphkilnError(Code.INVALID_SETTINGS, message) from None
