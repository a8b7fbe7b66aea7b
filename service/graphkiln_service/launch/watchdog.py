"""Replace the service's own workers when their heartbeats stop, though they have not exited."""

import asyncio
import logging

from redis.exceptions import RedisError

from graphkiln_service.launch.children import Child
from graphkiln_workers.jobs.registry import HEARTBEAT_SECONDS, Registry

# More than a worker needs to start another forkserver, during which it is silent.
_SILENT_BEATS = 8

log = logging.getLogger(__name__)


async def watch(registry: Registry, worker: str, child: Child) -> None:
    """Silence counts only while Redis takes writes. Each restart doubles the time for the next."""
    silent, allowed = 0, _SILENT_BEATS
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        try:
            is_alive = worker in await registry.alive()
        except RedisError:
            silent = 0
            continue
        silent, allowed = (0, _SILENT_BEATS) if is_alive else (silent + 1, allowed)
        if silent == allowed:
            log.warning("%s gives no sign of life; killing it", child.name)
            child.replace()
            silent, allowed = 0, 2 * allowed
