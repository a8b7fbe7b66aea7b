"""Which workers are running, and what each of them offers.

A worker renews two keys: a short-lived one that says it is alive, and its announcement, which
lasts for a grace period so that requests are still taken while it restarts. Both expire by Redis's
clock, so hosts need not agree on the time.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel, Field

from graphkiln.runtime.host import AVX512, Fingerprint
from graphkiln_workers.store.names import EVERYONE, hashed, redis_key
from graphkiln_workers.store.redis_client import Redis

HEARTBEAT_SECONDS = 2
_ALIVE_SECONDS = 8
_MEMBERS = redis_key(EVERYONE, "workers")
_FEATURES = "features"
_IDLE = "idle"


class Offer(BaseModel):
    """One target of one compiler. Workers with equal offers give interchangeable results."""

    target: str
    compiler_version: str
    fingerprint: dict[str, str]
    """That of its sessions, and under `features` those of the CPU that change what is built."""

    @classmethod
    def of(
        cls, target: str, version: str, built_for: Fingerprint, features: Collection[str]
    ) -> Self:
        further = {_FEATURES: " ".join(sorted(features))} if features else {}
        return cls(target=target, compiler_version=version, fingerprint=vars(built_for) | further)

    @property
    def features(self) -> list[str]:
        return self.fingerprint.get(_FEATURES, "").split()

    @property
    def is_for_older_cpus(self) -> bool:
        """Whether the worker's own variant is a wider one, as with `cpu:avx2` on AVX-512."""
        return AVX512 in self.features

    @property
    def built_for(self) -> dict[str, str]:
        """The fingerprint as the manifest of a bundle has it."""
        return {name: text for name, text in self.fingerprint.items() if name != _FEATURES}

    @property
    def queue(self) -> str:
        return hashed(self.target, self.compiler_version, self.fingerprint)[:24]


class Endpoint(BaseModel):
    """Where a worker hosts sessions."""

    address: str
    token: str = Field(repr=False)
    user: int | None = None
    """The id of the worker's user on its host."""


class Announcement(BaseModel):
    worker: str
    started: float
    offers: list[Offer]
    endpoint: Endpoint | None = None


@dataclass(frozen=True)
class Member:
    announcement: Announcement
    alive: bool
    job: str = ""
    """What it is running, which for a moment may be a job that is cancelled."""

    def reads(self, queue: str) -> bool:
        return self.alive and any(offer.queue == queue for offer in self.announcement.offers)


class Registry:
    def __init__(self, redis: Redis, grace: int) -> None:
        self._redis = redis
        self._grace = grace

    async def announce(self, announcement: Announcement, job: str = "") -> None:
        """The key that says a worker is alive also holds the id of the job that it is running."""
        worker = announcement.worker
        lasts = _ALIVE_SECONDS + self._grace
        await self._redis.set(_alive_key(worker), job or _IDLE, ex=_ALIVE_SECONDS)
        await self._redis.set(_worker_key(worker), announcement.model_dump_json(), ex=lasts)
        await self._redis.sadd(_MEMBERS, worker)

    async def withdraw(self, worker: str) -> None:
        await self._redis.delete(_alive_key(worker))
        await self._redis.expire(_worker_key(worker), self._grace)

    async def alive(self) -> set[str]:
        """Their names. Raises if Redis takes no writes, as then no heartbeat can arrive."""
        await self._redis.set(redis_key(EVERYONE, "probe"), "ok", ex=_ALIVE_SECONDS)
        return {member.announcement.worker for member in await self.members() if member.alive}

    async def members(self) -> list[Member]:
        """The workers that are alive, or were within the grace period."""
        members = []
        for worker in sorted(name.decode() for name in await self._redis.smembers(_MEMBERS)):
            record, alive = await self._redis.mget(_worker_key(worker), _alive_key(worker))
            if record:
                announcement = Announcement.model_validate_json(record)
                job = (alive or b"").decode().removeprefix(_IDLE)
                members.append(Member(announcement, bool(alive), job))
            else:
                await self._redis.srem(_MEMBERS, worker)
        return members


def _worker_key(worker: str) -> str:
    return redis_key(EVERYONE, "worker", worker)


def _alive_key(worker: str) -> str:
    return redis_key(EVERYONE, "alive", worker)
