-- The registry's operations in Redis. Each is atomic, and all expiry is on Redis's clock.
--
-- Keys, under `baton:1:{TOPIC}:`, where 1 is the version of this layout:
--
--   alive      zset  worker, by the time at which it dies
--   kinds      set   role, state, whether it holds streams, and fingerprints
--   load:KIND  zset  worker, by its load with claims
--   claims     zset  "worker attempt", by the time at which it lapses
--   index      hash  block key -> "worker worker", the latest few to have stored it
--   dead       zset  worker whose entries are still in `index`, by the time at which `held` must be prolonged
--   worker:ID  hash  report, kind, score, claimed (µs), streams, tokens, made, turn, batches, and for each claim
--                    ">attempt" (µs) and, if it is of a stream, "=attempt" (tokens)
--   held:ID    set   block key
--   leader     text  the ingress that runs the autoscaler
--   attending  zset  ingress, by the time at which its report lapses
--   ingresses  hash  ingress -> report
--   failing    zset  replica that cannot start, by the time at which its failure lapses
--   failures   hash  replica -> failure
--   doc:NAME   hash  revision, document. Those of a named topic never expire, and others a week after their last use
--
-- A snapshot of a recurrent state is in `index` and `held` under its last block's key, written backwards.
--
-- Shared keys last one TTL from the last report. A worker's own last two, so that a survivor finds them and can take
-- its entries out of the shared ones. All refill from the workers if Redis restarts empty.

local KEY_BYTES, BATCH, MOST_HOLDERS, MOST_LISTED, MOST_LOOKED_UP = 8, 2048, 8, 4, 128
local call, prefix, operation, ttl = redis.call, KEYS[1], ARGV[1], tonumber(ARGV[2])
local alive, kinds, claims = prefix .. 'alive', prefix .. 'kinds', prefix .. 'claims'
local index, dead = prefix .. 'index', prefix .. 'dead'
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

local function own(worker) return prefix .. 'worker:' .. worker end
local function held(worker) return prefix .. 'held:' .. worker end
local function prolong(key, ttls) call('PEXPIRE', key, math.ceil(ttl * ttls * 1000)) end

-- Of workers with equal loads, the one whose turn was longest ago comes first.
local function rank_as(worker, kind, score, claimed, turn)
  call('ZADD', prefix .. 'load:' .. kind, score + (claimed or 0) / 1e3 + (turn or 0) * 1e-13, worker)
end

local function rank(worker) rank_as(worker, unpack(call('HMGET', own(worker), 'kind', 'score', 'claimed', 'turn'))) end

local function unrank(worker)
  local kind = call('HGET', own(worker), 'kind')
  if kind then call('ZREM', prefix .. 'load:' .. kind, worker) end
end

local function count_stream(worker, sign, tokens)
  call('HINCRBY', own(worker), 'streams', sign)
  call('HINCRBY', own(worker), 'tokens', sign * tokens)
end

local function drop_stream(worker, attempt)
  local tokens = call('HGET', own(worker), '=' .. attempt)
  if tokens then
    call('HDEL', own(worker), '=' .. attempt)
    count_stream(worker, -1, tokens)
  end
end

local function drop_claim(worker, attempt)
  call('ZREM', claims, worker .. ' ' .. attempt)
  local cost = call('HGET', own(worker), '>' .. attempt)
  if cost then
    call('HDEL', own(worker), '>' .. attempt)
    call('HINCRBY', own(worker), 'claimed', 0 - cost)
    drop_stream(worker, attempt)
  end
  return cost
end

local function keep_for_sweep(worker)
  call('ZADD', dead, now + ttl, worker)
  prolong(dead, 1)
  prolong(held(worker), 2)
end

local function bury(worker)
  unrank(worker)
  call('ZREM', alive, worker)
  call('DEL', own(worker))
  keep_for_sweep(worker)
end

local function expire()
  for _, worker in ipairs(call('ZRANGEBYSCORE', alive, '-inf', now)) do bury(worker) end
  for _, claim in ipairs(call('ZRANGEBYSCORE', claims, '-inf', now)) do
    local worker, attempt = string.match(claim, '(%S+) (.*)')
    if drop_claim(worker, attempt) then rank(worker) end
  end
end

local function names(holders)
  local found = {}
  for name in string.gmatch(holders or '', '%S+') do found[#found + 1] = name end
  return found
end

-- Take a worker off these keys' holders, and put it back as the latest if it `stores` them.
local function reindex(worker, keys, stores)
  local changed, emptied = {}, {}
  for i, before in ipairs(#keys > 0 and call('HMGET', index, unpack(keys)) or {}) do
    local holders = {stores and worker or nil}
    for _, name in ipairs(names(before)) do
      if name ~= worker and #holders < MOST_HOLDERS then holders[#holders + 1] = name end
    end
    if #holders > 0 then
      changed[#changed + 1] = keys[i]
      changed[#changed + 1] = table.concat(holders, ' ')
    else
      emptied[#emptied + 1] = keys[i]
    end
  end
  if #changed > 0 then call('HSET', index, unpack(changed)) end
  if #emptied > 0 then call('HDEL', index, unpack(emptied)) end
  return #keys
end

local function unindex_some(worker) return reindex(worker, call('SPOP', held(worker), BATCH), false) == BATCH end

-- A batch at a time, so that a death holds up nobody.
local function sweep()
  for _, worker in ipairs(call('ZRANGEBYSCORE', dead, '-inf', now)) do keep_for_sweep(worker) end
  local worker = call('ZRANGE', dead, 0, 0)[1]
  if worker and not unindex_some(worker) then call('ZREM', dead, worker) end
end

local function split(joined)
  local keys = {}
  for at = 1, #joined, KEY_BYTES do keys[#keys + 1] = string.sub(joined, at, at + KEY_BYTES - 1) end
  return keys
end

local function follow(worker, number, stored, evicted)
  if number == '0' then
    while unindex_some(worker) do end
    call('ZREM', dead, worker)
  elseif number ~= call('HGET', own(worker), 'batches') then
    return 0
  end
  call('HSET', own(worker), 'batches', number + 1)
  if reindex(worker, evicted, false) > 0 then call('SREM', held(worker), unpack(evicted)) end
  if reindex(worker, stored, true) > 0 then call('SADD', held(worker), unpack(stored)) end
  return 1
end

local function publish(worker, report, kind, score, number, stored, evicted)
  expire()
  unrank(worker)
  call('HSET', own(worker), 'report', report, 'kind', kind, 'score', score)
  call('ZADD', alive, now + ttl, worker)
  call('SADD', kinds, kind)
  for i = 10, #ARGV do drop_claim(worker, ARGV[i]) end
  rank(worker)
  local followed = number == '' and 1 or follow(worker, number, split(stored), split(evicted))
  sweep()
  for _, key in ipairs({alive, kinds, claims, index, dead, prefix .. 'load:' .. kind}) do prolong(key, 1) end
  prolong(own(worker), 2)
  prolong(held(worker), 2)
  return followed
end

-- A msgpack array of `Member`s. Reports are msgpack already, and one string is quicker to read than many.
local function members(workers, depths, seen)
  local packed = {}
  for _, worker in ipairs(workers) do
    local fields = call('HMGET', own(worker), 'report', 'claimed', 'made', 'streams', 'tokens')
    local report, claimed, made, streams, tokens = unpack(fields)
    if report then
      local numbers = cmsgpack.pack((claimed or 0) / 1e3, tonumber(made or 0), depths[worker] or 0, seen[worker] or 0)
      packed[#packed + 1] = '\151' .. report .. numbers .. cmsgpack.pack(tonumber(streams or 0), tonumber(tokens or 0))
    end
  end
  return struct.pack('>BI4', 0xdd, #packed) .. table.concat(packed)
end

-- Those of the first `most` keys after which any worker has a snapshot, the deepest first.
local function find_snapshots(key, most)
  local found = {}
  for last = most, 1, -BATCH do
    local asked = {}
    for depth = last, math.max(last - BATCH + 1, 1), -1 do asked[#asked + 1] = string.reverse(key(depth)) end
    for i, holders in ipairs(call('HMGET', index, unpack(asked))) do
      if holders then found[#found + 1] = {depth = last - i + 1, entry = asked[i], holders = holders} end
    end
  end
  return found
end

local function last_snapshot(worker, snapshots, most)
  for _, found in ipairs(snapshots) do
    if found.depth <= most and call('SISMEMBER', held(worker), found.entry) == 1 then return found.depth end
  end
  return 0
end

local function shortlist(joined, each, needs_snapshots)
  expire()
  local total, listed, depths, asked = #joined / KEY_BYTES, {}, {}, {}
  local function key(depth) return string.sub(joined, (depth - 1) * KEY_BYTES + 1, depth * KEY_BYTES) end

  -- A cache loses a prefix from its end, so whoever has a block has those before it, and depths can be bisected.
  local function list(worker, least, most)
    while least < most do
      local middle = least == 0 and 1 or math.ceil((least + most) / 2)
      if call('SISMEMBER', held(worker), key(middle)) == 1 then least = middle else most = middle - 1 end
    end
    listed[#listed + 1], depths[worker] = worker, least
  end

  local stride = math.max(math.ceil(total / MOST_LOOKED_UP), 1)
  for depth = total, 1, -stride do asked[#asked + 1] = key(depth) end
  local entries = total > 0 and call('HMGET', index, unpack(asked)) or {}
  for i, holders in ipairs(entries) do
    local depth = total - (i - 1) * stride
    for _, worker in ipairs(holders and holders ~= entries[i - 1] and #listed < MOST_LISTED and names(holders) or {}) do
      if not depths[worker] and #listed < MOST_LISTED then list(worker, depth, math.min(depth + stride - 1, total)) end
    end
  end
  for _, kind in ipairs(call('SMEMBERS', kinds)) do
    local idlest = call('ZRANGE', prefix .. 'load:' .. kind, 0, each - 1)
    if #idlest == 0 then call('SREM', kinds, kind) end
    for _, worker in ipairs(idlest) do
      if not depths[worker] then list(worker, 0, total) end
    end
  end
  if needs_snapshots == '0' then return members(listed, depths, {}) end

  local deepest, most_listed, hits = 0, #listed + MOST_LISTED, {}
  for _, depth in pairs(depths) do deepest = math.max(deepest, depth) end
  local snapshots = find_snapshots(key, deepest)
  for _, found in ipairs(snapshots) do
    for _, worker in ipairs(#listed < most_listed and names(found.holders) or {}) do
      if not depths[worker] and #listed < most_listed then list(worker, 0, total) end
    end
  end
  for _, worker in ipairs(listed) do hits[worker] = last_snapshot(worker, snapshots, depths[worker]) end
  return members(listed, hits, depths)
end

local function claim(attempt, seconds)
  local found = {}
  for i = 5, #ARGV, 4 do
    found[i] = call('HMGET', own(ARGV[i]), 'made', 'kind', 'score', 'claimed', '>' .. attempt)
    if ARGV[i + 2] ~= '' and ARGV[i + 2] ~= (found[i][1] or '0') then return 0 end
  end
  for i, fields in pairs(found) do
    local worker, cost, made, kind, score, claimed, repeated = ARGV[i], ARGV[i + 1], unpack(fields)
    if kind then
      claimed = (claimed or 0) + cost - (repeated or 0)
      call('HSET', own(worker), '>' .. attempt, cost, 'turn', now, 'claimed', claimed, 'made', (made or 0) + 1)
      if repeated then drop_stream(worker, attempt) end
      if ARGV[i + 3] ~= '0' then
        call('HSET', own(worker), '=' .. attempt, ARGV[i + 3])
        count_stream(worker, 1, ARGV[i + 3])
      end
      call('ZADD', claims, now + seconds, worker .. ' ' .. attempt)
      rank_as(worker, kind, score, claimed, now)
    end
  end
  prolong(claims, 1)
  return 1
end

local function snapshot()
  expire()
  return members(call('ZRANGE', alive, 0, -1), {}, {})
end

local function attend(ingress, report, seconds)
  local leader, attending, reports = prefix .. 'leader', prefix .. 'attending', prefix .. 'ingresses'
  for _, gone in ipairs(call('ZRANGEBYSCORE', attending, '-inf', now)) do
    call('ZREM', attending, gone)
    call('HDEL', reports, gone)
  end
  call('ZADD', attending, now + seconds, ingress)
  call('HSET', reports, ingress, report)
  if not call('ZSCORE', attending, call('GET', leader) or '') then call('SET', leader, ingress) end
  for _, key in ipairs({leader, attending, reports}) do prolong(key, 1) end
  return {call('GET', leader), unpack(call('HVALS', reports))}
end

local function agree(name, revision, document, lasting)
  local key = prefix .. 'doc:' .. name
  if tonumber(call('HGET', key, 'revision') or -1) < tonumber(revision) then
    call('HSET', key, 'revision', revision, 'document', document)
  end
  -- One TTL would lose the operator's weights and adapters while the only ingress restarts.
  if lasting == '0' then call('EXPIRE', key, 7 * 86400) end
  return call('HGET', key, 'document')
end

local function read(name) return call('HGET', prefix .. 'doc:' .. name, 'document') end

local failing, causes = prefix .. 'failing', prefix .. 'failures'

local function drop_failure(replica)
  call('ZREM', failing, replica)
  call('HDEL', causes, replica)
end

local function set_failure(replica, failure, seconds)
  if failure == '' then return drop_failure(replica) end
  call('ZADD', failing, now + seconds, replica)
  call('HSET', causes, replica, failure)
  local last = call('ZRANGE', failing, -1, -1, 'WITHSCORES')[2]
  for _, key in ipairs({failing, causes}) do call('PEXPIRE', key, math.ceil((last - now) * 1000)) end
end

local function failures()
  for _, replica in ipairs(call('ZRANGEBYSCORE', failing, '-inf', now)) do drop_failure(replica) end
  return call('HVALS', causes)
end

local operations = {
  publish = publish, withdraw = bury, snapshot = snapshot, shortlist = shortlist, claim = claim,
  attend = attend, agree = agree, read = read, set_failure = set_failure, failures = failures,
}
return operations[operation](unpack(ARGV, 3, math.min(#ARGV, 9)))
