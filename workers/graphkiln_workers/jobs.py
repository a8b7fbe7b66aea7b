"""The records of requests, and of the jobs that they share.

    compilation A (miss)   --\\
    compilation B (joined) ---+--> job <-- flight:<cache key>, while the job is unfinished
    compilation C (hit): has its own outcome, and no job

A compilation shows its job's progress until it has an outcome of its own, which cancelling gives
it. The job counts who is waiting, and is cancelled when the last one leaves. Every change is one
Lua script, so any number of API processes and workers can share the records. The scripts keep to
the commands that the embedded store has.
"""

import functools
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import BaseModel

from graphkiln.errors import Code, GraphkilnError
from graphkiln.remote.identifiers import is_id
from graphkiln.remote.wire import Cache, Compilation, CompileRequest, Failure, State
from graphkiln.report import Summary
from graphkiln_workers.cache import Result, index_key
from graphkiln_workers.names import EVERYONE, hashed, redis_key
from graphkiln_workers.queue import Redis

# The key of each compilation or job that changes is published here.
CHANGES = redis_key(EVERYONE, "changes")
_COUNTS = redis_key(EVERYONE, "counts")
# The jobs that have not ended, by when their records expire. Each tenant has such a set too.
_UNFINISHED = redis_key(EVERYONE, "unfinished")
_ALIVE = redis_key(EVERYONE, "alive", "")
_EPOCH = datetime.fromtimestamp(0, UTC)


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


_PRELUDE = f"""
local function unfinished(job)
  local state = redis.call('HGET', job, 'state')
  return state == 'queued' or state == 'running'
end

local function changed(key)
  redis.call('PUBLISH', '{CHANGES}', key)
end

local function finish(job, state, outcome, ttl)
  redis.call('HSET', job, 'state', state, 'outcome', outcome)
  redis.call('HDEL', job, 'spec')
  redis.call('EXPIRE', job, ttl)
  redis.call('DEL', redis.call('HGET', job, 'flight'))
  redis.call('ZREM', '{_UNFINISHED}', job)
  redis.call('ZREM', string.match(job, '^(.*):job:') .. ':unfinished', job)
  redis.call('HINCRBY', '{_COUNTS}', state, 1)
  changed(job)
end
"""

_ADMIT = """
local record, list, flight, result, once = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local id, score, expired, ttl, prefix = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local request_hash, outcome, spec, queue = ARGV[6], ARGV[7], ARGV[8], ARGV[9]
local key, now, ends, most, forced = ARGV[10], ARGV[11], ARGV[12], tonumber(ARGV[13]), ARGV[14]
local queues = {prefix .. ':unfinished', KEYS[6]}

if request_hash ~= '' then
  local earlier = redis.call('HGET', once, 'id')
  if earlier and redis.call('EXISTS', prefix .. ':compilation:' .. earlier) == 1 then
    local same = redis.call('HGET', once, 'request') == request_hash
    return {same and 'repeat' or 'conflict', earlier}
  end
end

local cache, job = 'hit', ''
if outcome ~= '' then
  redis.call('HSET', record, 'cache', cache, 'outcome', outcome)
else
  cache, job = 'joined', redis.call('GET', flight)
  if not (job and unfinished(prefix .. ':job:' .. job)) then
    if forced == '0' and redis.call('EXISTS', result) == 1 then return {'published', ''} end
    for _, set in ipairs(queues) do redis.call('ZREMRANGEBYSCORE', set, 0, now) end
    if redis.call('ZCARD', queues[1]) >= most then return {'full', ''} end
    cache, job = 'miss', id
    redis.call('HSET', prefix .. ':job:' .. job,
      'state', 'queued', 'spec', spec, 'queue', queue, 'flight', flight)
  end
  redis.call('HINCRBY', prefix .. ':job:' .. job, 'waiting', 1)
  redis.call('EXPIRE', prefix .. ':job:' .. job, ttl)
  for _, set in ipairs(queues) do redis.call('ZADD', set, ends, prefix .. ':job:' .. job) end
  redis.call('SET', flight, job, 'EX', ttl)
  redis.call('HSET', record, 'cache', cache, 'job', job)
end
redis.call('HSET', record, 'model', ARGV[15], 'label', ARGV[16])
redis.call('EXPIRE', record, ttl)

redis.call('ZADD', prefix .. ':used', now, key)
redis.call('ZADD', list, score, id)
redis.call('ZREMRANGEBYSCORE', list, expired, '+inf')
redis.call('EXPIRE', list, ttl)
if request_hash ~= '' then
  redis.call('HSET', once, 'id', id, 'request', request_hash)
  redis.call('EXPIRE', once, ttl)
end
return {cache, id}
"""

_READ = """
local record, prefix = KEYS[1], ARGV[1]
local function field(key, name) return redis.call('HGET', key, name) or '' end
local cache, outcome = field(record, 'cache'), field(record, 'outcome')
local model, label = field(record, 'model'), field(record, 'label')
if cache == '' or outcome ~= '' then return {cache, outcome, '', '', '', '', model, label} end
local id = field(record, 'job')
local job = prefix .. ':job:' .. id
return {cache, field(job, 'outcome'), id, field(job, 'state'), field(job, 'stage'),
  field(job, 'queue'), model, label}
"""

_LEAVE = """
local record, list = KEYS[1], KEYS[2]
local id, prefix, cancelled, ttl, delete = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
if redis.call('EXISTS', record) == 0 then return 0 end
if not redis.call('HGET', record, 'outcome') then
  local job = prefix .. ':job:' .. redis.call('HGET', record, 'job')
  if unfinished(job) then
    redis.call('HSET', record, 'outcome', cancelled)
    if redis.call('HINCRBY', job, 'waiting', -1) == 0 then
      finish(job, 'cancelled', cancelled, ttl)
    end
  end
end
if delete == '1' then
  redis.call('DEL', record)
  redis.call('ZREM', list, id)
end
changed(record)
return 1
"""

_START = f"""
local job, id, worker, is_sure = KEYS[1], ARGV[1], ARGV[2], ARGV[3] == '1'
if not unfinished(job) then return {{}} end
local deaths, owner = 0, redis.call('HGET', job, 'worker')
if redis.call('HGET', job, 'state') == 'running' and owner and owner ~= worker then
  local doing = redis.call('GET', '{_ALIVE}' .. owner)
  if doing == id or not (doing or is_sure) then return {{'', 0}} end
  if not doing then deaths = 1 end
end
redis.call('HSET', job, 'state', 'running', 'stage', '', 'worker', worker)
redis.call('HINCRBY', '{_COUNTS}', 'started', 1)
changed(job)
return {{redis.call('HGET', job, 'spec'), redis.call('HINCRBY', job, 'deaths', deaths)}}
"""

_PROGRESS = """
local job, state, stage, deaths = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
if not unfinished(job) then return 0 end
redis.call('HSET', job, 'state', state, 'stage', stage)
redis.call('HINCRBY', job, 'deaths', deaths)
changed(job)
return 1
"""

_FINISH = """
if unfinished(KEYS[1]) then finish(KEYS[1], ARGV[1], ARGV[2], ARGV[3]) end
return 1
"""

_PAGE = "return redis.call('ZRANGEBYSCORE', KEYS[1], ARGV[1], ARGV[2], 'LIMIT', 0, ARGV[3])"


def compilation_key(tenant: str, id: str) -> str:
    return redis_key(tenant, "compilation", id)


def job_key(tenant: str, job: str) -> str:
    return redis_key(tenant, "job", job)


class Jobs:
    def __init__(self, redis: Redis, ttl: int, max_queue: int) -> None:
        self._max_queue = max_queue
        self._redis = redis
        self._ttl = ttl

    async def admit(
        self, tenant: str, spec: Spec, hit: Result | None, once: Idempotency | None = None
    ) -> Record | None:
        """Record a request: as a hit, as one more waiting for the job in flight, or with a new job.

        Returns None, having recorded nothing, if a result was published since the caller looked.
        """
        now = time.time_ns() // 1000
        id = f"{now:014x}{secrets.token_hex(9)}"
        outcome = Outcome.of(hit) if hit else None
        keys = [
            compilation_key(tenant, id),
            redis_key(tenant, "compilations"),
            _flight_key(tenant, spec.key, forced=spec.request.no_cache),
            index_key(tenant, spec.key),
            redis_key(tenant, "idempotency", hashed(once.key) if once else ""),
            _UNFINISHED,
        ]
        reply = await self._run(
            _ADMIT,
            keys,
            *(id, _score(id), -(now - self._ttl * 10**6), self._ttl, redis_key(tenant)),
            once.request_hash if once else "",
            outcome.model_dump_json() if outcome else "",
            "" if outcome else spec.model_dump_json(),
            *(spec.queue, spec.key, now / 1e6, now // 10**6 + self._ttl, self._max_queue),
            *(int(spec.request.no_cache), spec.request.model, spec.request.label),
        )
        verdict, id = (part.decode() for part in reply)
        if verdict == "conflict":
            message = "this idempotency key was already used for a different request"
            raise GraphkilnError(Code.IDEMPOTENCY_CONFLICT, message)
        if verdict == "full":
            limit = f"{self._max_queue:,} unfinished jobs (GRAPHKILN_MAX_QUEUE)"
            raise GraphkilnError(Code.QUEUE_FULL, f"the tenant is at its limit of {limit}")
        if outcome and verdict == Cache.HIT:
            return Record(
                _compilation(id, Cache.HIT, outcome, spec.request.model, spec.request.label)
            )
        return await self.read(tenant, id)

    async def read(self, tenant: str, id: str) -> Record | None:
        if not is_id(id):
            return None
        reply = await self._run(_READ, [compilation_key(tenant, id)], redis_key(tenant))
        cache, outcome, job, state, stage, queue, model, label = (part.decode() for part in reply)
        if not cache:
            return None
        about = functools.partial(_compilation, id, Cache(cache), model=model, label=label)
        if outcome:
            return Record(about(Outcome.model_validate_json(outcome)))
        if not state:
            lost = GraphkilnError(Code.UNAVAILABLE, "the job's record was lost: submit it again")
            return Record(about(Outcome.of(lost)))
        progress = Outcome(state=State(state))
        return Record(about(progress, stage=stage or None), job, queue)

    async def newest(self, tenant: str, count: int, after: str | None = None) -> list[str]:
        """The ids of up to `count` compilations, newest first, continuing `after` an id."""
        keys = [redis_key(tenant, "compilations")]
        if after is None:
            ids = await self._run(_PAGE, keys, "-inf", "+inf", count)
        elif is_id(after):
            score = _score(after)
            ties = await self._run(_PAGE, keys, score, score, 1000)
            older = await self._run(_PAGE, keys, score + 1, "+inf", count)
            ids = [id for id in ties if id.decode() > after] + older
        else:
            raise GraphkilnError(Code.INVALID_REQUEST, f"{after[:100]!r} is not a page token")
        return [id.decode() for id in ids[:count]]

    async def leave(self, tenant: str, id: str, *, delete: bool) -> bool:
        """Cancel a compilation if it is unfinished, and maybe delete it. Say whether it existed."""
        if not is_id(id):
            return False
        keys = [compilation_key(tenant, id), redis_key(tenant, "compilations")]
        cancelled = Outcome(state=State.CANCELLED).model_dump_json()
        arguments = (id, redis_key(tenant), cancelled, self._ttl, int(delete))
        return bool(await self._run(_LEAVE, keys, *arguments))

    async def start(
        self, tenant: str, job: str, worker: str, *, is_sure: bool = True
    ) -> tuple[Spec, int] | None:
        """Begin an attempt. Return the job, and how many workers have died on it.

        Returns None if it has finished, or another worker is at it: after an outage of Redis the
        queue hands out running jobs again. Unless the caller `is_sure` that workers have had time
        to announce themselves since, one that is silent counts as alive.
        """
        reply = await self._run(_START, [job_key(tenant, job)], job, worker, int(is_sure))
        return (Spec.model_validate_json(reply[0]), int(reply[1])) if reply and reply[0] else None

    async def is_held(self, tenant: str, job: str) -> bool:
        """Whether a worker is running the job, which it does for a moment after a cancel."""
        worker = await self._redis.hget(job_key(tenant, job), "worker")
        return bool(worker) and await self._redis.get(_ALIVE + worker.decode()) == job.encode()

    async def set_stage(self, tenant: str, job: str, stage: str) -> None:
        await self._run(_PROGRESS, [job_key(tenant, job)], State.RUNNING, stage, 0)

    async def give_back(self, tenant: str, job: str, *, as_death: bool = False) -> None:
        """Undo `start`. That a worker is shutting down is no fault of the job's."""
        await self._run(_PROGRESS, [job_key(tenant, job)], State.QUEUED, "", int(as_death))

    async def is_wanted(self, tenant: str, job: str) -> bool:
        return await self._redis.hget(job_key(tenant, job), "state") in (b"queued", b"running")

    async def finish(self, tenant: str, job: str, outcome: Outcome) -> None:
        """End a job, unless it has already ended."""
        arguments = (outcome.state, outcome.model_dump_json(), self._ttl)
        await self._run(_FINISH, [job_key(tenant, job)], *arguments)

    async def in_flight(self, tenant: str, key: str) -> list[str]:
        """The unfinished jobs for a cache key."""
        keys = (_flight_key(tenant, key, forced=forced) for forced in (False, True))
        return [job.decode() for job in await self._redis.mget(*keys) if job]

    async def unfinished(self, tenant: str = EVERYONE) -> int:
        """How many jobs are queued or running."""
        return int(await self._redis.zcount(redis_key(tenant, "unfinished"), time.time(), 2**53))

    async def count(self, amounts: Mapping[str, int]) -> None:
        """Add to the totals that `counts` gives."""
        for name, amount in amounts.items():
            await self._redis.hincrby(_COUNTS, name, amount)

    async def counts(self) -> dict[str, int]:
        """Attempts `started`, jobs by their last state, `failure:CODE`, and `stage:NAME:UNIT`."""
        return {name.decode(): int(n) for name, n in (await self._redis.hgetall(_COUNTS)).items()}

    async def _run(self, script: str, keys: list[str], *arguments: str | float) -> Any:
        return await self._redis.eval(_PRELUDE + script, len(keys), *keys, *map(str, arguments))


def _flight_key(tenant: str, key: str, *, forced: bool) -> str:
    """A forced compile joins no ordinary job, which might end with the cached result."""
    return redis_key(tenant, "forced" if forced else "flight", key)


def _microseconds(id: str) -> int:
    """An id starts with the time of its request, so it is also a place in the list."""
    return int(id[:14], 16)


def _score(id: str) -> int:
    # Negative, as the embedded store reads a sorted set only upwards.
    return -_microseconds(id)


def _compilation(
    id: str, cache: Cache, outcome: Outcome, model: str, label: str, stage: str | None = None
) -> Compilation:
    created_at = _EPOCH + timedelta(microseconds=_microseconds(id))
    return Compilation(
        id=id,
        cache=cache,
        stage=stage,
        created_at=created_at,
        model=model or None,
        label=label,
        **dict(outcome),
    )
