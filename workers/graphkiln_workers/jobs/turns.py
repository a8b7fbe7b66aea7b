"""Tenants take turns: each has only as many jobs in a queue as that has workers.

The rest wait in the tenant's backlog. When a job ends, the tenant's next goes to the back of the
queue, behind those of the others. So a backlog keeps every worker busy, and yet another tenant's
job is never behind more than one of its jobs for each worker.

The queue library's own limit on concurrency cannot do this. It sets a job aside only once a free
worker has read it, and a worker is free only when the tenant is below such a limit.
"""

from collections import defaultdict

from graphkiln_workers.jobs import scripts
from graphkiln_workers.jobs.queue import Queues
from graphkiln_workers.jobs.registry import Registry
from graphkiln_workers.store.names import redis_key
from graphkiln_workers.store.redis_client import Redis


class Turns:
    def __init__(self, redis: Redis, registry: Registry, queues: Queues) -> None:
        self._redis, self._registry, self._queues = redis, registry, queues

    async def advance(self, tenant: str, queue: str) -> None:
        """Queue the tenant's jobs whose turn has come."""
        for job in await self._due(tenant, queue):
            await self._queues.add(queue, tenant, job)

    async def mend(self) -> None:
        """Queue every job that is due, even if the queue has lost it."""
        due = defaultdict[str, list[tuple[str, str]]](list)
        for name in await self._redis.smembers(scripts.BACKLOGS):
            tenant, _, queue = name.decode().rpartition(":")
            due[queue] += ((tenant, job) for job in await self._due(tenant, queue))
        for queue, jobs in due.items():
            await self._queues.ensure(queue, jobs)

    async def _due(self, tenant: str, queue: str) -> list[str]:
        workers = max(len(await self._registry.reading(queue)), 1)
        found = await scripts.run(
            self._redis,
            scripts.DUE,
            {"backlogs": scripts.BACKLOGS},
            prefix=redis_key(tenant),
            queue=queue,
            count=workers,
        )
        return [job.decode() for job in found]
