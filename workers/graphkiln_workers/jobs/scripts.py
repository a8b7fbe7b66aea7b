"""The Lua scripts behind `records`. They keep to the commands that the embedded store has.

A script finds its keys in the table `keys` and its other arguments in `args`, both by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graphkiln_workers.store.names import EVERYONE, redis_key
from graphkiln_workers.store.redis_client import Redis

# The key of each compilation or job that changes is published here.
CHANGES = redis_key(EVERYONE, "changes")
COUNTS = redis_key(EVERYONE, "counts")
# The jobs that have not ended, by when their records expire. Each tenant has such a set too.
UNFINISHED = redis_key(EVERYONE, "unfinished")
# `TENANT:QUEUE` of each backlog.
BACKLOGS = redis_key(EVERYONE, "backlogs")
ALIVE = redis_key(EVERYONE, "alive", "")

_PRELUDE = f"""
local keys, args = {{}}, {{}}
for i = 1, #KEYS do keys[ARGV[i]] = KEYS[i] end
for i = #KEYS + 1, #ARGV, 2 do args[ARGV[i]] = ARGV[i + 1] end

local function unfinished(job)
  local state = redis.call('HGET', job, 'state')
  return state == 'queued' or state == 'running'
end

local function has_run(job)
  local state = redis.call('HGET', job, 'state')
  return state == 'succeeded' or state == 'failed'
end

local function changed(key)
  redis.call('PUBLISH', '{CHANGES}', key)
end

local function backlog(prefix, queue)
  return prefix .. ':backlog:' .. queue, string.match(prefix, '[^:]*$') .. ':' .. queue
end

-- Ids start with the time, so equal scores keep them in order.
local function keep_waiting(job)
  local prefix, id = string.match(job, '^(.*):job:(.*)$')
  local key, name = backlog(prefix, redis.call('HGET', job, 'queue'))
  redis.call('ZADD', key, 0, id)
  redis.call('SADD', '{BACKLOGS}', name)
end

local function is_whole(record, prefix)
  local job = redis.call('HGET', record, 'job')
  return redis.call('HGET', record, 'outcome')
    or (job and redis.call('HGET', prefix .. ':job:' .. job, 'state'))
end

local function finish(job, state, outcome, ttl)
  redis.call('HSET', job, 'state', state, 'outcome', outcome)
  redis.call('HDEL', job, 'spec')
  redis.call('EXPIRE', job, ttl)
  redis.call('DEL', redis.call('HGET', job, 'flight'))
  redis.call('ZREM', '{UNFINISHED}', job)
  redis.call('ZREM', string.match(job, '^(.*):job:') .. ':unfinished', job)
  redis.call('HINCRBY', '{COUNTS}', state, 1)
  changed(job)
end
"""


async def run(redis: Redis, script: str, keys: Mapping[str, str], /, **args: str | float) -> Any:
    """Run one of the scripts below."""
    pairs = (word for name, value in args.items() for word in (name, str(value)))
    return await redis.eval(_PRELUDE + script, len(keys), *keys.values(), *keys, *pairs)


@dataclass(frozen=True, kw_only=True)
class Admission:
    """The arguments of `ADMIT`. Times are in seconds."""

    id: str
    prefix: str
    """Of all the tenant's keys."""
    model: str
    label: str
    cache_key: str
    request_hash: str
    """Empty without an idempotency key."""
    outcome: str
    """Empty unless the request is a hit."""
    spec: str
    queue: str
    is_forced: bool
    restored_as: str
    """Empty unless Redis has lost the request, and then what its `cache` was."""
    job: str
    """The id that a new job gets. A worker may still be running one that is restored."""
    max_queue: int
    now: float
    ttl: int
    left: int
    """Of the request's own `ttl`."""
    score: int
    """The request's place in the tenant's list."""
    expired_score: int
    """From here on, the list names records that have expired."""


ADMIT = """
local record, prefix, ttl = keys.record, args.prefix, args.ttl
local queues = {prefix .. ':unfinished', keys.unfinished}
local is_new = args.restored_as == ''

if not is_new then
  if is_whole(record, prefix) or redis.call('EXISTS', keys.deleted) == 1 then
    return {'repeat', args.id}
  end
elseif args.request_hash ~= '' then
  local earlier = redis.call('HGET', keys.once, 'id')
  if earlier and redis.call('EXISTS', prefix .. ':compilation:' .. earlier) == 1 then
    local same = redis.call('HGET', keys.once, 'request') == args.request_hash
    return {same and 'repeat' or 'conflict', earlier}
  end
end

local cache, job = 'hit', ''
if args.outcome ~= '' then
  redis.call('HSET', record, 'cache', cache, 'outcome', args.outcome)
elseif not is_new and has_run(prefix .. ':job:' .. args.job) then
  redis.call('HSET', record, 'cache', args.restored_as, 'job', args.job)
else
  cache, job = 'joined', redis.call('GET', keys.flight)
  if not (job and unfinished(prefix .. ':job:' .. job)) then
    if is_new and args.is_forced == 'False' and redis.call('EXISTS', keys.result) == 1 then
      return {'published', ''}
    end
    for _, set in ipairs(queues) do redis.call('ZREMRANGEBYSCORE', set, 0, args.now) end
    if is_new and redis.call('ZCARD', queues[1]) >= tonumber(args.max_queue) then
      return {'full', ''}
    end
    cache, job = 'miss', args.job
    redis.call('HDEL', prefix .. ':job:' .. job, 'outcome')
    redis.call('HSET', prefix .. ':job:' .. job,
      'state', 'queued', 'spec', args.spec, 'queue', args.queue, 'flight', keys.flight)
  end
  redis.call('HINCRBY', prefix .. ':job:' .. job, 'waiting', 1)
  redis.call('EXPIRE', prefix .. ':job:' .. job, ttl)
  local ends = tostring(math.floor(tonumber(args.now) + tonumber(ttl)))
  for _, set in ipairs(queues) do redis.call('ZADD', set, ends, prefix .. ':job:' .. job) end
  redis.call('SET', keys.flight, job, 'EX', ttl)
  keep_waiting(prefix .. ':job:' .. job)
  redis.call('HSET', record, 'cache', is_new and cache or args.restored_as, 'job', job)
end
redis.call('HSET', record, 'model', args.model, 'label', args.label)
redis.call('EXPIRE', record, args.left)

redis.call('ZADD', prefix .. ':used', args.now, args.cache_key)
redis.call('ZADD', keys.list, args.score, args.id)
redis.call('ZREMRANGEBYSCORE', keys.list, args.expired_score, '+inf')
redis.call('EXPIRE', keys.list, ttl)
if args.request_hash ~= '' then
  redis.call('HSET', keys.once, 'id', args.id, 'request', args.request_hash)
  redis.call('EXPIRE', keys.once, ttl)
end
return {cache, args.id}
"""

RESTORE = """
if redis.call('EXISTS', keys.deleted) == 1 then return 0 end
redis.call('HSET', keys.record, 'cache', args.cache, 'outcome', args.outcome,
  'model', args.model, 'label', args.label, 'written', args.written)
redis.call('EXPIRE', keys.record, args.left)
redis.call('ZADD', keys.list, args.score, args.id)
redis.call('EXPIRE', keys.list, args.ttl)
return 1
"""

KEEP_WAITING = """
if unfinished(keys.job) then keep_waiting(keys.job) end
return 1
"""

# The first `count` jobs of a backlog. Those that have ended or moved leave it here.
DUE = """
local key, name = backlog(args.prefix, args.queue)
local due = {}
while #due < tonumber(args.count) do
  local id = redis.call('ZRANGEBYSCORE', key, 0, 0, 'LIMIT', #due, 1)[1]
  if not id then break end
  local job = args.prefix .. ':job:' .. id
  if unfinished(job) and redis.call('HGET', job, 'queue') == args.queue then
    due[#due + 1] = id
  else
    redis.call('ZREM', key, id)
  end
end
if #due == 0 then redis.call('SREM', keys.backlogs, name) end
return due
"""

READ = """
local function field(key, name) return redis.call('HGET', key, name) or '' end
local cache, outcome = field(keys.record, 'cache'), field(keys.record, 'outcome')
local model, label = field(keys.record, 'model'), field(keys.record, 'label')
local written = field(keys.record, 'written')
if cache == '' or outcome ~= '' then
  return {cache, outcome, '', '', '', '', model, label, written}
end
local id = field(keys.record, 'job')
local job = args.prefix .. ':job:' .. id
return {cache, field(job, 'outcome'), id, field(job, 'state'), field(job, 'stage'),
  field(job, 'queue'), model, label, written}
"""

LEAVE = """
local record = keys.record
if args.delete == 'True' then redis.call('SET', keys.deleted, '1', 'EX', args.ttl) end
if redis.call('EXISTS', record) == 0 then return 0 end
if not redis.call('HGET', record, 'outcome') then
  local job = args.prefix .. ':job:' .. redis.call('HGET', record, 'job')
  if unfinished(job) then
    redis.call('HSET', record, 'outcome', args.cancelled)
    if redis.call('HINCRBY', job, 'waiting', -1) == 0 then
      finish(job, 'cancelled', args.cancelled, args.ttl)
    end
  end
end
if args.delete == 'True' then
  redis.call('DEL', record)
  redis.call('ZREM', keys.list, args.id)
end
changed(record)
return 1
"""

START = f"""
local job = keys.job
if not unfinished(job) then return {{}} end
local deaths, owner = 0, redis.call('HGET', job, 'worker')
if redis.call('HGET', job, 'state') == 'running' and owner and owner ~= args.worker then
  local doing = redis.call('GET', '{ALIVE}' .. owner)
  if doing == args.id or not (doing or args.is_sure == 'True') then return {{'', 0}} end
  if not doing then deaths = 1 end
end
redis.call('HSET', job, 'state', 'running', 'stage', '', 'worker', args.worker)
redis.call('HINCRBY', '{COUNTS}', 'started', 1)
changed(job)
return {{redis.call('HGET', job, 'spec'), redis.call('HINCRBY', job, 'deaths', deaths)}}
"""

# Deleting a field that no job has changes nothing, but only a primary does it.
STATE = """
redis.call('HDEL', keys.job, 'none')
return redis.call('HGET', keys.job, 'state') or ''
"""

PROGRESS = """
if not unfinished(keys.job) then return 0 end
redis.call('HSET', keys.job, 'state', args.state, 'stage', args.stage, 'worker', args.worker)
redis.call('HINCRBY', keys.job, 'deaths', args.deaths)
changed(keys.job)
return 1
"""

MOVE = """
if not unfinished(keys.job) or redis.call('HGET', keys.job, 'queue') ~= args.old then return 0 end
redis.call('HSET', keys.job, 'state', 'queued', 'stage', '', 'spec', args.spec, 'queue', args.queue)
keep_waiting(keys.job)
changed(keys.job)
return 1
"""

FINISH = """
if unfinished(keys.job) then finish(keys.job, args.state, args.outcome, args.ttl) end
return 1
"""

PAGE = """
return redis.call('ZRANGEBYSCORE', keys.list, args.least, args.most, 'LIMIT', 0, args.count)
"""
