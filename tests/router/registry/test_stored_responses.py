"""Stored responses in both registries, and what keeps them out of placement's way in Redis."""

import asyncio
import os
import secrets
import signal

import pytest
import redis
from reports import report
from served import eventually, redis_server

from batonserve.router.registry import redis_registry
from batonserve.router.registry.interface import RESPONSE_OVERHEAD_BYTES, RegistryError
from batonserve.router.registry.memory_registry import MemoryRegistry
from batonserve.router.registry.redis_registry import RedisRegistry

DATA = bytes(1024 - RESPONSE_OVERHEAD_BYTES)
"""It counts as one KiB."""


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as url:
        yield url


@pytest.fixture(params=["memory", "redis"])
def registry(request, redis_url):
    return MemoryRegistry(600) if request.param == "memory" else RedisRegistry(redis_url, secrets.token_hex(4), 600)


async def kept(registry, names):
    return "".join([name for name in names if await registry.get_response(name)])


def test_the_oldest_go_when_room_is_needed(registry):
    async def scenario():
        for name in "abccd":  # a write may be repeated
            assert await registry.put_response(name, DATA, 600, 3 * 1024)
        assert await kept(registry, "abcd") == "bcd" and await registry.get_response("d") == DATA
        assert [await registry.delete_response("c") for _ in range(2)] == [True, False]
        assert await registry.put_response("e", DATA, 600, 3 * 1024)
        assert not await registry.put_response("f", bytes(3 * 1024), 600, 3 * 1024)
        assert await kept(registry, "abcdef") == "bde"

    asyncio.run(scenario())


def test_a_large_one_pushes_out_more_than_a_batch(registry):
    async def scenario():
        names = list(map(str, range(600)))
        for name in names:
            await registry.put_response(name, DATA, 600, 600 * 1024)
        large = os.urandom(598 * 1024) + DATA
        assert await registry.put_response("large", large, 600, 600 * 1024)
        assert await kept(registry, names) == "599" and await registry.get_response("large") == large

    asyncio.run(scenario())


def test_an_expired_one_is_gone_and_takes_no_room(registry):
    async def scenario():
        await registry.put_response("a", DATA, 0.02, 2 * 1024)
        await registry.put_response("b", DATA, 600, 2 * 1024)
        while await registry.get_response("a"):
            await asyncio.sleep(0.01)
        await registry.put_response("c", DATA, 600, 2 * 1024)
        assert await kept(registry, "abc") == "bc" and not await registry.delete_response("a")

    asyncio.run(scenario())


def test_nothing_outlives_the_last_response(redis_url):
    asyncio.run(RedisRegistry(redis_url, "brief", 600).put_response("a", DATA, 0.05, 2**20))
    assert eventually(lambda: not redis.Redis.from_url(redis_url).keys("*brief*"))

    now = 0
    memory = MemoryRegistry(600, lambda: now)
    asyncio.run(memory.put_response("a", DATA, 1, 2**20))
    now = 1
    asyncio.run(memory.attend("ingress", b""))
    assert not memory._responses


@pytest.mark.parametrize("policy", ["noeviction", "volatile-ttl"])
def test_responses_leave_a_small_redis_room_for_the_workers(tmp_path, policy):
    async def scenario(registry):
        await registry.publish(report("decode-a"), [])
        for number in range(40):
            assert await registry.put_response(str(number), os.urandom(400_000), 6000, 2**30)
        assert not await registry.put_response("large", bytes(7 * 2**20), 6000, 2**30)
        await registry.publish(report("decode-b"), [])
        assert len(await registry.snapshot()) == 2 and await registry.get_response("39")

    with redis_server(tmp_path, "--maxmemory", "8mb", "--maxmemory-policy", policy) as url:
        asyncio.run(scenario(RedisRegistry(url, "topic", 600)))
        assert redis.Redis.from_url(url).info("stats")["evicted_keys"] == 0


def test_a_redis_that_denies_info_still_stores(tmp_path):
    with redis_server(tmp_path, "--user", "default", "on", "nopass", "~*", "+@all", "-info") as url:
        assert asyncio.run(RedisRegistry(url, "topic", 600).put_response("a", DATA, 600, 2**20))


def test_placement_does_not_wait_behind_a_response(redis_url):
    async def scenario():
        registry = RedisRegistry(redis_url, "apart", 600)
        async with registry._responses.turn(600):
            assert await registry.snapshot() == []

    asyncio.run(scenario())


def test_a_frozen_redis_is_an_error_and_its_late_answer_is_no_other_responses(tmp_path, monkeypatch):
    async def scenario(registry, pid):
        for name in "ab":
            await registry.put_response(name, name.encode(), 600, 2**20)
        with monkeypatch.context() as patch:
            patch.setattr(redis_registry, "_RESPONSE_TIMEOUT_SECONDS", 0.1)
            os.kill(pid, signal.SIGSTOP)
            for call in (registry.get_response("a"), registry.put_response("c", DATA, 600, 2**20)):
                with pytest.raises(RegistryError, match=r"no answer within 0\.1 s"):
                    await call
            os.kill(pid, signal.SIGCONT)
        assert (await registry.get_response("b"), await registry.get_response("c")) == (b"b", None)

    with redis_server(tmp_path) as url:
        asyncio.run(scenario(RedisRegistry(url, "topic", 600), redis.Redis.from_url(url).info()["process_id"]))
