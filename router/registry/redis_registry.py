"""The registry in Redis. `registry.lua` has its keys and operations."""

import asyncio
import hashlib
from importlib import resources
from typing import Any

import msgspec
import redis.asyncio
import redis.exceptions

from batonserve.messages import StartFailure, WorkerReport, encode
from batonserve.router.registry.interface import ATTENDANCE_SECONDS, CLAIM_SECONDS, Claim, Member, RegistryError
from batonserve.router.registry.prefix_index import Changes

_TIMEOUT_SECONDS = 2.0
_SCRIPT = (resources.files(__package__) / "registry.lua").read_bytes()
_DIGEST = hashlib.sha1(_SCRIPT).hexdigest()
_read_members = msgspec.msgpack.Decoder(list[Member]).decode


class RedisRegistry:
    kind = "redis"

    def __init__(
        self, url: str, topic: str, ttl: float, claim_seconds: float = CLAIM_SECONDS, lasting: bool = False
    ) -> None:
        """Unless `lasting`, the documents expire with the cluster's other keys."""
        # One bare connection: the client's pool and retries take several times as long as a call itself.
        self._connection = redis.asyncio.ConnectionPool.from_url(url, socket_timeout=None).make_connection()
        self._calling = asyncio.Lock()
        self._prefix = f"baton:1:{{{topic}}}:"
        self._ttl = ttl
        self._claim_seconds = claim_seconds
        self._lasting = lasting

    async def publish(self, report: WorkerReport, arrivals: list[str], changes: Changes | None = None) -> bool:
        kind = f"{report.role}:{report.state}:{report.model_fingerprint}:{report.numerics_fingerprint}"
        batch = (changes.number, b"".join(changes.stored), b"".join(changes.evicted)) if changes else ("",) * 3
        return bool(await self._run("publish", report.id, encode(report), kind, report.load_score, *batch, *arrivals))

    async def withdraw(self, worker: str) -> None:
        await self._run("withdraw", worker)

    async def snapshot(self) -> list[Member]:
        return _read_members(await self._run("snapshot"))

    async def shortlist(self, keys: list[bytes], each: int) -> list[Member]:
        return _read_members(await self._run("shortlist", b"".join(keys), each))

    async def claim(self, attempt: str, claims: list[Claim]) -> bool:
        fields: list[str | int] = []
        for claim in claims:
            cost_us = round(claim.cost_ms * 1e3)
            claims_seen = "" if claim.claims_seen is None else claim.claims_seen
            fields += [claim.worker, cost_us, claims_seen]
        return bool(await self._run("claim", attempt, self._claim_seconds, *fields))

    async def attend(self, ingress: str, report: bytes) -> tuple[str, list[bytes]]:
        leader, *reports = await self._run("attend", ingress, report, ATTENDANCE_SECONDS)
        return leader.decode(), reports

    async def agree(self, name: str, revision: int, document: bytes) -> bytes:
        return bytes(await self._run("agree", name, revision, document, int(self._lasting)))

    async def read(self, name: str) -> bytes | None:
        document: bytes | None = await self._run("read", name)
        return document

    async def set_failure(self, replica: str, failure: StartFailure | None, seconds: float) -> None:
        await self._run("set_failure", replica, encode(failure) if failure else "", seconds)

    async def failures(self) -> list[StartFailure]:
        return [msgspec.msgpack.decode(failure, type=StartFailure) for failure in await self._run("failures")]

    async def aclose(self) -> None:
        await self._connection.disconnect()

    async def _run(self, operation: str, *arguments: Any) -> Any:
        """Every operation may be repeated, which a restarted Redis makes necessary."""
        call = (1, self._prefix, operation, self._ttl, *arguments)  # the prefix is the script's one key
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS), self._calling:
                try:
                    return await self._call("EVALSHA", _DIGEST, *call)
                except (redis.exceptions.NoScriptError, redis.exceptions.ConnectionError):
                    return await self._call("EVAL", _SCRIPT, *call)
        except (redis.exceptions.RedisError, OSError) as error:
            raise RegistryError(str(error) or f"no answer within {_TIMEOUT_SECONDS:g} s") from error

    async def _call(self, *command: Any) -> Any:
        try:
            await self._connection.send_command(*command)
            return await self._connection.read_response()
        except redis.exceptions.NoScriptError:
            raise
        except BaseException:  # or the next call would read this one's answer
            await self._connection.disconnect(nowait=True)
            raise
