"""The Lua scripts behind `jobs`. They keep to the commands that the embedded store has."""

from graphkiln_workers.store.names import EVERYONE, redis_key

# The key of each compilation or job that changes is published here.
CHANGES = redis_key(EVERYONE, "changes")
COUNTS = redis_key(EVERYONE, "counts")
# The jobs that have not ended, by when their records expire. Each tenant has such a set too.
UNFINISHED = redis_key(EVERYONE, "unfinished")
ALIVE = redis_key(EVERYONE, "alive", "")

PRELUDE = f"""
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
  redis.call('ZREM', '{UNFINISHED}', job)
  redis.call('ZREM', string.match(job, '^(.*):job:') .. ':unfinished', job)
  redis.call('HINCRBY', '{COUNTS}', state, 1)
  changed(job)
end
"""

ADMIT = """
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

READ = """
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

LEAVE = """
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

START = f"""
local job, id, worker, is_sure = KEYS[1], ARGV[1], ARGV[2], ARGV[3] == '1'
if not unfinished(job) then return {{}} end
local deaths, owner = 0, redis.call('HGET', job, 'worker')
if redis.call('HGET', job, 'state') == 'running' and owner and owner ~= worker then
  local doing = redis.call('GET', '{ALIVE}' .. owner)
  if doing == id or not (doing or is_sure) then return {{'', 0}} end
  if not doing then deaths = 1 end
end
redis.call('HSET', job, 'state', 'running', 'stage', '', 'worker', worker)
redis.call('HINCRBY', '{COUNTS}', 'started', 1)
changed(job)
return {{redis.call('HGET', job, 'spec'), redis.call('HINCRBY', job, 'deaths', deaths)}}
"""

PROGRESS = """
local job, state, stage, deaths = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
if not unfinished(job) then return 0 end
redis.call('HSET', job, 'state', state, 'stage', stage)
redis.call('HINCRBY', job, 'deaths', deaths)
changed(job)
return 1
"""

FINISH = """
if unfinished(KEYS[1]) then finish(KEYS[1], ARGV[1], ARGV[2], ARGV[3]) end
return 1
"""

PAGE = "return redis.call('ZRANGEBYSCORE', KEYS[1], ARGV[1], ARGV[2], 'LIMIT', 0, ARGV[3])"
