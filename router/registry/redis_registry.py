"""The registry in Redis. `registry.lua` and `responses.lua` have its keys and operations."""

import math
from typing import Any

import msgspec

from batonserve.messages import StartFailure, WorkerReport, encode
from batonserve.router.registry.interface import (
    ATTENDANCE_SECONDS,
    CLAIM_SECONDS,
    RESPONSE_OVERHEAD_BYTES,
    Claim,
    Member,
)
from batonserve.router.registry.prefix_index import Changes
from batonserve.router.registry.redis_connection import RedisConnection

_TIMEOUT_SECONDS = 2.0
_RESPONSE_TIMEOUT_SECONDS = 5.0
_read_members = msgspec.msgpack.Decoder(list[Member]).decode


class RedisRegistry:
    kind = "redis"

    def __init__(
        self, url: str, topic: str, ttl: float, claim_seconds: float = CLAIM_SECONDS, lasting: bool = False
    ) -> None:
        """Unless `lasting`, the documents expire a week after the cluster has stopped."""
        self._connection = RedisConnection(url, "registry.lua")
        self._prefix = f"baton:1:{{{topic}}}:"
        # A response may have megabytes, and no placement is to wait behind one.
        self._responses = RedisConnection(url, "responses.lua")
        self._responses_prefix = f"{self._prefix}responses:"
        self._ttl = ttl
        self._claim_seconds = claim_seconds
        self._lasting = lasting

    async def publish(self, report: WorkerReport, arrivals: list[str], changes: Changes | None = None) -> bool:
        standing = f"{report.role}:{report.state}:{'streams' if report.streams else 'none'}"
        kind = f"{standing}:{report.model_fingerprint}:{report.numerics_fingerprint}"
        batch = (changes.number, b"".join(changes.stored), b"".join(changes.evicted)) if changes else ("",) * 3
        return bool(await self._run("publish", report.id, encode(report), kind, report.load_score, *batch, *arrivals))

    async def withdraw(self, worker: str) -> None:
        await self._run("withdraw", worker)

    async def snapshot(self) -> list[Member]:
        return _read_members(await self._run("snapshot"))

    async def shortlist(self, keys: list[bytes], each: int, snapshots: bool = False) -> list[Member]:
        return _read_members(await self._run("shortlist", b"".join(keys), each, int(snapshots)))

    async def claim(self, attempt: str, claims: list[Claim]) -> bool:
        fields: list[str | int] = []
        for claim in claims:
            cost_us = round(claim.cost_ms * 1e3)
            claims_seen = "" if claim.claims_seen is None else claim.claims_seen
            fields += [claim.worker, cost_us, claims_seen, claim.stream_tokens]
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

    async def put_response(self, name: str, data: bytes, seconds: float, most_bytes: int) -> bool:
        reserve = (self._responses_prefix, "reserve", name, len(data) + RESPONSE_OVERHEAD_BYTES, seconds, most_bytes)
        async with self._responses.turn(_RESPONSE_TIMEOUT_SECONDS):
            outcome = b"again"
            while outcome == b"again":
                outcome = await self._responses.run_script(*reserve)
            if outcome != b"reserved":
                return False
            # XX, or a response that another ingress has meanwhile pushed out would stay without being counted.
            write = ("SET", self._response_key(name), data, "XX", "PX", math.ceil(seconds * 1000))
            return bool(await self._responses.run_command(*write))

    async def get_response(self, name: str) -> bytes | None:
        async with self._responses.turn(_RESPONSE_TIMEOUT_SECONDS):
            return await self._responses.run_command("GET", self._response_key(name)) or None

    async def delete_response(self, name: str) -> bool:
        async with self._responses.turn(_RESPONSE_TIMEOUT_SECONDS):
            return bool(await self._responses.run_script(self._responses_prefix, "drop", name))

    async def aclose(self) -> None:
        await self._connection.aclose()
        await self._responses.aclose()

    def _response_key(self, name: str) -> str:
        return f"{self._responses_prefix}body:{name}"

    async def _run(self, operation: str, *arguments: Any) -> Any:
        async with self._connection.turn(_TIMEOUT_SECONDS):
            return await self._connection.run_script(self._prefix, operation, self._ttl, *arguments)
