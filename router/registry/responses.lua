-- The accounts of the stored responses. Their bytes never pass through a script, which would hold up every placement.
--
-- Keys, under `baton:1:{TOPIC}:responses:`:
--
--   body:NAME  text  a response. It is empty from its reservation until it is written, and expires by itself
--   expiries   zset  name, by the time at which it expires
--   sizes      hash  name -> bytes, and "total"

local BATCH = 256
-- A full Redis refuses the registry's own writes, or evicts its keys. So responses leave it the rest of `maxmemory`.
local SHARE = 0.75
local call, prefix = redis.call, KEYS[1]
local expiries, sizes = prefix .. 'expiries', prefix .. 'sizes'
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

local function body(name) return prefix .. 'body:' .. name end
local function total() return tonumber(call('HGET', sizes, 'total') or 0) end

local function drop(name)
  local found = call('DEL', body(name))
  local size = call('HGET', sizes, name)
  call('ZREM', expiries, name)
  if size then
    call('HDEL', sizes, name)
    call('HINCRBY', sizes, 'total', '-' .. size)
  end
  return found
end

-- The bytes that all responses together may have.
local function room(most)
  local info = redis.pcall('INFO', 'memory') -- an operator may have denied it
  local limit = type(info) == 'string' and tonumber(string.match(info, '\nmaxmemory:(%d+)')) or 0
  if limit == 0 then return most end
  local others = math.max(string.match(info, '\nused_memory:(%d+)') - total(), 0)
  return math.min(most, limit * SHARE - others)
end

local function enter(name, size, seconds)
  call('SET', body(name), '', 'PX', math.ceil(seconds * 1000))
  call('ZADD', expiries, now + seconds, name)
  call('HSET', sizes, name, size)
  call('HINCRBY', sizes, 'total', size)
  local last = call('ZRANGE', expiries, -1, -1, 'WITHSCORES')[2]
  for _, key in ipairs({expiries, sizes}) do call('PEXPIRE', key, math.ceil((last - now) * 1000)) end
end

-- Drops a batch at most, and then asks to be called again.
local function reserve(name, size, seconds, most)
  drop(name)
  local expired = call('ZRANGEBYSCORE', expiries, '-inf', now, 'LIMIT', 0, BATCH)
  for _, gone in ipairs(expired) do drop(gone) end
  if #expired == BATCH then return 'again' end
  if call('EXISTS', expiries) == 0 then call('DEL', sizes) end -- Redis may have evicted one without the other

  local spare = room(tonumber(most)) - size
  if spare < 0 then return 'too large' end
  for _ = 1, BATCH do
    local oldest = total() > spare and call('ZRANGE', expiries, 0, 0)[1]
    if not oldest then
      enter(name, size, seconds)
      return 'reserved'
    end
    drop(oldest)
  end
  return 'again'
end

return ({reserve = reserve, drop = drop})[ARGV[1]](unpack(ARGV, 2))
