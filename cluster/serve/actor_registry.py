"""The in-memory registry, in a Ray actor so that the processes of one host can share it."""

import asyncio
from collections.abc import Awaitable
from typing import Any

import ray

from batonserve.messages import StartFailure, WorkerReport
from batonserve.router.registry.interface import Claim, Member, RegistryError
from batonserve.router.registry.memory_registry import MemoryRegistry
from batonserve.router.registry.prefix_index import Changes

_TIMEOUT_SECONDS = 5


def start_registry_actor(ttl: float) -> Any:
    return ray.remote(num_cpus=0, max_restarts=-1)(MemoryRegistry).remote(ttl)


class ActorRegistry:
    kind = MemoryRegistry.kind

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        # A large response travels through Ray's small object store, and placements queue behind it in the actor.
        self._one_response = asyncio.Lock()

    async def publish(self, report: WorkerReport, arrivals: list[str], changes: Changes | None = None) -> bool:
        return bool(await _answer(self._actor.publish.remote(report, arrivals, changes)))

    async def withdraw(self, worker: str) -> None:
        await _answer(self._actor.withdraw.remote(worker))

    async def snapshot(self) -> list[Member]:
        return list(await _answer(self._actor.snapshot.remote()))

    async def shortlist(self, keys: list[bytes], each: int, snapshots: bool = False) -> list[Member]:
        return list(await _answer(self._actor.shortlist.remote(keys, each, snapshots)))

    async def claim(self, attempt: str, claims: list[Claim]) -> bool:
        return bool(await _answer(self._actor.claim.remote(attempt, claims)))

    async def attend(self, ingress: str, report: bytes) -> tuple[str, list[bytes]]:
        leader, reports = await _answer(self._actor.attend.remote(ingress, report))
        return leader, reports

    async def agree(self, name: str, revision: int, document: bytes) -> bytes:
        return bytes(await _answer(self._actor.agree.remote(name, revision, document)))

    async def read(self, name: str) -> bytes | None:
        document: bytes | None = await _answer(self._actor.read.remote(name))
        return document

    async def set_failure(self, replica: str, failure: StartFailure | None, seconds: float) -> None:
        await _answer(self._actor.set_failure.remote(replica, failure, seconds))

    async def failures(self) -> list[StartFailure]:
        return list(await _answer(self._actor.failures.remote()))

    async def put_response(self, name: str, data: bytes, seconds: float, most_bytes: int) -> bool:
        return bool(await _answer(self._in_turn(self._actor.put_response, name, data, seconds, most_bytes)))

    async def get_response(self, name: str) -> bytes | None:
        data: bytes | None = await _answer(self._in_turn(self._actor.get_response, name))
        return data

    async def delete_response(self, name: str) -> bool:
        return bool(await _answer(self._actor.delete_response.remote(name)))

    async def _in_turn(self, method: Any, *arguments: Any) -> Any:
        async with self._one_response:
            call = await asyncio.to_thread(method.remote, *arguments)  # it blocks while the object store is full
            return await call


async def _answer(call: Awaitable[Any]) -> Any:
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            return await call
    except TimeoutError:
        raise RegistryError(f"no answer within {_TIMEOUT_SECONDS} s") from None
    except ray.exceptions.RayError as error:
        raise RegistryError(str(error)) from error
