"""The registry in Redis. Each operation is one script, so it is atomic, and all expiry is on Redis's clock.

Keys, under `baton:1:{TOPIC}:`, where 1 is the version of this layout:

    reports   hash   worker -> report, as msgpack
    alive     zset   worker, scored by the time at which it expires
    made      hash   worker -> claims ever made on it
    claims    hash   "worker attempt" -> "cost expiry"

They all expire once no worker reports, and refill from the workers if Redis restarts empty.
"""

from typing import Any

import msgspec
import redis.asyncio
import redis.exceptions

from batonserve.messages import WorkerReport, encode
from batonserve.router.registry import CLAIM_SECONDS, WORKER_SECONDS, Claim, Member, RegistryError

_TIMEOUT_SECONDS = 2.0
_PRELUDE = """
local reports, alive, made, claims = unpack(KEYS)
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local function forget(worker)
  redis.call('HDEL', reports, worker); redis.call('ZREM', alive, worker); redis.call('HDEL', made, worker)
end
local function prolong(seconds)
  for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, math.ceil(seconds * 1000)) end
end
"""
_SCRIPTS = {
    "publish": """
        local worker, report, seconds = ARGV[1], ARGV[2], ARGV[3]
        redis.call('HSET', reports, worker, report)
        redis.call('ZADD', alive, now + seconds, worker)
        for i = 4, #ARGV do redis.call('HDEL', claims, worker .. ' ' .. ARGV[i]) end
        prolong(seconds)
    """,
    "withdraw": "forget(ARGV[1])",
    "snapshot": """
        for _, worker in ipairs(redis.call('ZRANGEBYSCORE', alive, '-inf', now)) do forget(worker) end
        local claimed, entries = {}, redis.call('HGETALL', claims)
        for i = 1, #entries, 2 do
          local worker, cost, expiry = string.match(entries[i], '%S+'), string.match(entries[i + 1], '(%S+) (%S+)')
          if tonumber(expiry) <= now then redis.call('HDEL', claims, entries[i])
          else claimed[worker] = (claimed[worker] or 0) + cost end
        end
        local members, all = {}, redis.call('HGETALL', reports)
        for i = 1, #all, 2 do
          members[#members + 1] = {all[i + 1], tostring(claimed[all[i]] or 0), redis.call('HGET', made, all[i]) or 0}
        end
        return members
    """,
    "claim": """
        local attempt, seconds = ARGV[1], ARGV[2]
        for i = 4, #ARGV, 3 do
          if ARGV[i + 2] ~= '' and ARGV[i + 2] ~= (redis.call('HGET', made, ARGV[i]) or '0') then return 0 end
        end
        for i = 4, #ARGV, 3 do
          redis.call('HINCRBY', made, ARGV[i], 1)
          redis.call('HSET', claims, ARGV[i] .. ' ' .. attempt, ARGV[i + 1] .. ' ' .. (now + seconds))
        end
        prolong(ARGV[3])
        return 1
    """,
}


class RedisRegistry:
    kind = "redis"

    def __init__(
        self, url: str, topic: str, worker_seconds: float = WORKER_SECONDS, claim_seconds: float = CLAIM_SECONDS
    ) -> None:
        self._client = redis.asyncio.from_url(
            url, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS
        )
        self._keys = [f"baton:1:{{{topic}}}:{name}" for name in ("reports", "alive", "made", "claims")]
        self._scripts = {name: self._client.register_script(_PRELUDE + body) for name, body in _SCRIPTS.items()}
        self._worker_seconds = worker_seconds
        self._claim_seconds = claim_seconds

    async def publish(self, report: WorkerReport, arrivals: list[str]) -> None:
        await self._run("publish", report.id, encode(report), self._worker_seconds, *arrivals)

    async def withdraw(self, worker: str) -> None:
        await self._run("withdraw", worker)

    async def snapshot(self) -> list[Member]:
        return [
            Member(msgspec.msgpack.decode(report, type=WorkerReport), float(claimed), int(made))
            for report, claimed, made in await self._run("snapshot")
        ]

    async def claim(self, attempt: str, claims: list[Claim]) -> bool:
        fields = [
            part for c in claims for part in (c.worker, c.cost_ms, "" if c.claims_seen is None else c.claims_seen)
        ]
        return bool(await self._run("claim", attempt, self._claim_seconds, self._worker_seconds, *fields))

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _run(self, script: str, *arguments: Any) -> Any:
        try:
            return await self._scripts[script](self._keys, arguments)
        except (redis.exceptions.RedisError, OSError) as error:
            raise RegistryError(str(error)) from error
