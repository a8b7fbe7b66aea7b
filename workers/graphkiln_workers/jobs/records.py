"""The records of requests, and of the jobs that they share.

    compilation A (miss)   --\\
    compilation B (joined) ---+--> job <-- flight:<cache key>, while the job is unfinished
    compilation C (hit): has its own outcome, and no job

A compilation shows its job's progress until it has an outcome of its own, which cancelling gives
it. The job counts who is waiting, and is cancelled when the last one leaves. Every change is one
Lua script, so any number of API processes and workers can share the records.
"""

import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel

from graphkiln.errors import Code, GraphkilnError, invalid_request
from graphkiln.protocol.identifiers import is_id
from graphkiln.protocol.wire import Cache, Compilation, CompileRequest, Failure, State
from graphkiln.report import Summary
from graphkiln_workers.jobs import ids, scripts
from graphkiln_workers.store.cache import Result, index_key
from graphkiln_workers.store.names import hashed, redis_key
from graphkiln_workers.store.redis_client import Redis


class Spec(BaseModel):
    """What a job is to do. The request's options hold the resolved target."""

    key: str
    queue: str
    request: CompileRequest
    request_id: str = ""
    """Of the request that made the job, for the log."""


class Outcome(BaseModel):
    state: State
    files: dict[str, str] = {}
    summary: Summary | None = None
    error: Failure | None = None
    bytes: int | None = None

    @classmethod
    def of(cls, ending: Result | GraphkilnError) -> "Outcome":
        if isinstance(ending, Result):
            size = sum(ending.sizes[digest] for digest in ending.files.values())
            return cls(
                state=State.SUCCEEDED, files=ending.files, summary=ending.summary, bytes=size
            )
        return cls(state=State.FAILED, error=Failure(code=ending.code, message=ending.message))

    def as_compilation(
        self, id: str, cache: Cache, model: str, label: str, stage: str | None = None
    ) -> Compilation:
        return Compilation(
            id=id,
            cache=cache,
            stage=stage,
            created_at=ids.created_at(id),
            model=model or None,
            label=label,
            **dict(self),
        )


@dataclass(frozen=True)
class Idempotency:
    key: str
    request_hash: str


@dataclass(frozen=True)
class Record:
    """A compilation, and while it is unfinished the job that it waits for."""

    compilation: Compilation
    job: str = ""
    queue: str = ""
    is_written: bool = False
    """Whether the store is known to have its ending."""
    is_repeat: bool = False
    """Whether an idempotency key has led to an earlier request."""


def compilation_key(tenant: str, id: str) -> str:
    return redis_key(tenant, "compilation", id)


def job_key(tenant: str, job: str) -> str:
    return redis_key(tenant, "job", job)


class Jobs:
    def __init__(self, redis: Redis, ttl: int, max_queue: int) -> None:
        self._max_queue = max_queue
        self._redis = redis
        self._ttl = ttl
        self._run = functools.partial(scripts.run, redis)

    async def admit(
        self, tenant: str, spec: Spec, hit: Result | None, once: Idempotency | None = None
    ) -> Record | None:
        """Record a request: as a hit, as one more waiting for the job in flight, or with a new job.

        Returns None, having recorded nothing, if a result was published since the caller looked.
        """
        outcome = Outcome.of(hit) if hit else None
        verdict, id = await self._admit(tenant, ids.new(spec.key), spec, outcome, once)
        if verdict == "conflict":
            message = "this idempotency key was already used for a different request"
            raise GraphkilnError(Code.IDEMPOTENCY_CONFLICT, message)
        if verdict == "full":
            limit = f"{self._max_queue:,} unfinished jobs (GRAPHKILN_MAX_QUEUE)"
            raise GraphkilnError(Code.QUEUE_FULL, f"the tenant is at its limit of {limit}")
        if outcome and verdict == Cache.HIT:
            request = spec.request
            return Record(outcome.as_compilation(id, Cache.HIT, request.model, request.label))
        record = await self.read(tenant, id)
        if record is None and verdict == "repeat":
            raise GraphkilnError(Code.UNAVAILABLE, "Redis has lost the job: try again shortly")
        return record and replace(record, is_repeat=verdict == "repeat")

    async def readmit(
        self, tenant: str, id: str, cache: Cache, job: str, spec: Spec, once: Idempotency | None
    ) -> None:
        """Record an unfinished request again, unless Redis still has it or it is deleted."""
        await self._admit(tenant, id, spec, None, once, restored_as=cache, job=job)

    async def restore(self, tenant: str, ended: Compilation, *, is_written: bool) -> None:
        """Record how a request has ended, whatever Redis says of it, unless it is deleted."""
        await self._run(
            scripts.RESTORE,
            _keys_of(tenant, ended.id),
            id=ended.id,
            written="1" * is_written,
            cache=ended.cache,
            outcome=ended.model_dump_json(include=set(Outcome.model_fields)),
            model=ended.model or "",
            label=ended.label,
            score=_score(ended.id),
            ttl=self._ttl,
            left=self._left(ended.id),
        )

    def _left(self, id: str) -> int:
        return max(self._ttl - int(ids.age(id)), 1)

    async def _admit(
        self,
        tenant: str,
        id: str,
        spec: Spec,
        outcome: Outcome | None,
        once: Idempotency | None,
        restored_as: str = "",
        job: str = "",
    ) -> tuple[str, str]:
        keys = _keys_of(tenant, id) | {
            "flight": _flight_key(tenant, spec.key, forced=spec.request.no_cache),
            "result": index_key(tenant, spec.key),
            "once": redis_key(tenant, "idempotency", hashed(once.key) if once else ""),
            "unfinished": scripts.UNFINISHED,
        }
        admission = scripts.Admission(
            id=id,
            prefix=redis_key(tenant),
            model=spec.request.model,
            label=spec.request.label,
            cache_key=spec.key,
            request_hash=once.request_hash if once else "",
            outcome=outcome.model_dump_json() if outcome else "",
            spec="" if outcome else spec.model_dump_json(),
            queue=spec.queue,
            is_forced=spec.request.no_cache,
            restored_as=restored_as,
            job=job or id,
            max_queue=self._max_queue,
            now=time.time(),
            ttl=self._ttl,
            left=self._left(id),
            score=_score(id),
            expired_score=_score(id) + self._ttl * 10**6,
        )
        verdict, own = await self._run(scripts.ADMIT, keys, **vars(admission))
        return verdict.decode(), own.decode()

    async def read(self, tenant: str, id: str) -> Record | None:
        if not is_id(id):
            return None
        keys = {"record": compilation_key(tenant, id)}
        reply = await self._run(scripts.READ, keys, prefix=redis_key(tenant))
        cache, outcome, job, state, stage, queue, model, label, written = map(bytes.decode, reply)
        if not cache or not (outcome or state):
            return None
        about = id, Cache(cache), model, label
        if outcome:
            ended = Outcome.model_validate_json(outcome).as_compilation(*about)
            return Record(ended, is_written=bool(written))
        return Record(Outcome(state=State(state)).as_compilation(*about, stage or None), job, queue)

    async def newest(self, tenant: str, count: int, after: str | None = None) -> list[str]:
        """The ids of up to `count` compilations, newest first, continuing `after` an id."""
        page = functools.partial(self._run, scripts.PAGE, {"list": _list_key(tenant)})
        if after is None:
            found = await page(least="-inf", most="+inf", count=count)
        elif is_id(after):
            score = _score(after)
            ties = await page(least=score, most=score, count=1000)
            older = await page(least=score + 1, most="+inf", count=count)
            found = [id for id in ties if id.decode() > after] + older
        else:
            raise invalid_request(f"{after[:100]!r} is not a page token")
        return [id.decode() for id in found[:count]]

    async def leave(self, tenant: str, id: str, *, delete: bool) -> bool:
        """Cancel a compilation if it is unfinished, and maybe delete it. Say whether it existed."""
        if not is_id(id):
            return False
        existed = await self._run(
            scripts.LEAVE,
            _keys_of(tenant, id),
            id=id,
            prefix=redis_key(tenant),
            cancelled=Outcome(state=State.CANCELLED).model_dump_json(),
            ttl=self._ttl,
            delete=delete,
        )
        return bool(existed)

    async def is_deleted(self, tenant: str, id: str) -> bool:
        return bool(await self._redis.exists(_keys_of(tenant, id)["deleted"]))

    async def start(
        self, tenant: str, job: str, worker: str, *, is_sure: bool = True
    ) -> tuple[Spec, int] | None:
        """Begin an attempt. Return the job, and how many workers have died on it.

        Returns None if it has finished, or another worker is at it: after an outage of Redis the
        queue hands out running jobs again. Unless the caller `is_sure` that workers have had time
        to announce themselves since, one that is silent counts as alive.
        """
        reply = await self._on_job(
            scripts.START, tenant, job, id=job, worker=worker, is_sure=is_sure
        )
        return (Spec.model_validate_json(reply[0]), int(reply[1])) if reply and reply[0] else None

    async def set_phase(self, tenant: str, job: str, worker: str, phase: str) -> None:
        running = {"state": State.RUNNING, "worker": worker, "stage": phase}
        await self._on_job(scripts.PROGRESS, tenant, job, **running, deaths=0)

    async def give_back(self, tenant: str, job: str, *, as_death: bool = False) -> None:
        """Undo `start`. That a worker is shutting down is no fault of the job's."""
        await self._on_job(
            scripts.PROGRESS,
            tenant,
            job,
            state=State.QUEUED,
            worker="",
            stage="",
            deaths=int(as_death),
        )

    async def state(self, tenant: str, job: str) -> State | None:
        """A job is dropped unless it is unfinished, so only that may come from a replica."""
        state = await self._redis.hget(job_key(tenant, job), "state")
        if state not in (b"queued", b"running"):
            state = await self._on_job(scripts.STATE, tenant, job)
        return State(state.decode()) if state else None

    async def is_wanted(self, tenant: str, job: str) -> bool:
        return await self.state(tenant, job) in (State.QUEUED, State.RUNNING)

    async def keep_waiting(self, tenant: str, job: str) -> None:
        """See to it that an unfinished job is in its tenant's backlog."""
        await self._on_job(scripts.KEEP_WAITING, tenant, job)

    async def finish(self, tenant: str, job: str, outcome: Outcome) -> None:
        """End a job, unless it has already ended."""
        text = outcome.model_dump_json()
        await self._on_job(
            scripts.FINISH, tenant, job, state=outcome.state, outcome=text, ttl=self._ttl
        )

    async def spec(self, tenant: str, job: str) -> Spec | None:
        """What a job is to do, until it ends."""
        text = await self._redis.hget(job_key(tenant, job), "spec")
        return Spec.model_validate_json(text) if text else None

    async def move(self, tenant: str, job: str, old_queue: str, spec: Spec) -> None:
        """Make a job wait in the queue of `spec`, unless it has left `old_queue` by now."""
        text = spec.model_dump_json()
        await self._on_job(scripts.MOVE, tenant, job, old=old_queue, queue=spec.queue, spec=text)

    async def in_flight(self, tenant: str, key: str) -> list[str]:
        """The unfinished jobs for a cache key."""
        keys = (_flight_key(tenant, key, forced=forced) for forced in (False, True))
        return [job.decode() for job in await self._redis.mget(*keys) if job]

    async def unfinished(self) -> int:
        """How many jobs are queued or running."""
        return int(await self._redis.zcount(scripts.UNFINISHED, time.time(), 2**53))

    async def count(self, amounts: Mapping[str, int]) -> None:
        """Add to the totals that `counts` gives."""
        for name, amount in amounts.items():
            await self._redis.hincrby(scripts.COUNTS, name, amount)

    async def counts(self) -> dict[str, int]:
        """Attempts `started`, jobs by their last state, `failure:CODE`, and `stage:NAME:UNIT`."""
        return {
            name.decode(): int(n) for name, n in (await self._redis.hgetall(scripts.COUNTS)).items()
        }

    async def _on_job(self, script: str, tenant: str, job: str, **args: str | float) -> Any:
        return await self._run(script, {"job": job_key(tenant, job)}, **args)


def _keys_of(tenant: str, id: str) -> dict[str, str]:
    """`deleted` stops those who read the store before a deletion from putting the request back."""
    return {
        "record": compilation_key(tenant, id),
        "list": _list_key(tenant),
        "deleted": redis_key(tenant, "deleted", id),
    }


def _list_key(tenant: str) -> str:
    return redis_key(tenant, "compilations")


def _flight_key(tenant: str, key: str, *, forced: bool) -> str:
    """A forced compile joins no ordinary job, which might end with the cached result."""
    return redis_key(tenant, "forced" if forced else "flight", key)


def _score(id: str) -> int:
    # Negative, as the embedded store reads a sorted set only upwards.
    return -ids.microseconds(id)
