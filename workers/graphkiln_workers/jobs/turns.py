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
from graphkiln_workers.jobs.registry import Member, Registry
from graphkiln_workers.store.names import redis_key
from graphkiln_workers.store.redis_client import Redis

_SWITCH_SECONDS = 0.1


class Turns:
    def __init__(self, redis: Redis, registry: Registry, queues: Queues) -> None:
        self._redis, self._registry, self._queues = redis, registry, queues

    async def advance(self, tenant: str, queue: str, *, after_job: bool = False) -> None:
        """Queue the tenant's jobs whose turn has come, now that `queue` has changed."""
        for job, own in await self._due(tenant, queue, await self._registry.members()):
            # A worker must first have read what waits in the queue that it has just served.
            delay = _SWITCH_SECONDS * (after_job and own != queue)
            await self._queues.add(own, tenant, job, delay)

    async def mend(self) -> None:
        """Queue every job that is due, even if the queue has lost it."""
        due, backlogs = defaultdict(set), await self._redis.smembers(scripts.BACKLOGS)
        members = await self._registry.members() if backlogs else []
        for name in backlogs:
            tenant, _, queue = name.decode().rpartition(":")
            for job, own in await self._due(tenant, queue, members):
                due[own].add((job, tenant))
        for queue, jobs in due.items():
            await self._queues.ensure(queue, [(tenant, job) for job, tenant in sorted(jobs)])

    async def _due(self, tenant: str, queue: str, members: list[Member]) -> list[tuple[str, str]]:
        """Jobs with their queues. The queues that the same workers read count as one."""
        workers = [member for member in members if member.reads(queue)]
        offered = {offer.queue for each in workers for offer in each.announcement.offers}
        alike = {q for q in offered if [m for m in members if m.reads(q)] == workers} | {queue}
        due, count = list[tuple[str, str]](), max(len(workers), 1)
        for own in alike:
            keys, prefix = {"backlogs": scripts.BACKLOGS}, redis_key(tenant)
            found = await scripts.run(
                self._redis, scripts.DUE, keys, prefix=prefix, queue=own, count=count
            )
            due += ((job.decode(), own) for job in found)
        return sorted(due)[:count]
