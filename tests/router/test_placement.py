"""Placement, and one contract for both registries."""

import asyncio
import secrets
from collections import Counter

import pytest
import redis
from served import eventually, redis_server
from tiny import record

from batonserve.messages import WorkerReport
from batonserve.router.fleet import Fleet
from batonserve.router.placement import is_exact, load_score, place
from batonserve.router.redis_registry import RedisRegistry
from batonserve.router.registry import CLAIM_SECONDS, WORKER_SECONDS, Claim, Member, MemoryRegistry


def report(name, load=0.0, **changes):
    counters = "pid running waiting blocks_total blocks_held prefill_tokens generated_tokens kv_bytes_received"
    fields = dict.fromkeys(counters.split(), 0) | {"host": "h", "address": name, "exact": True, "token_ms": 1.0}
    fields |= {"role": name.split("-")[0], "model_fingerprint": "m", "numerics_fingerprint": "n"}
    return WorkerReport(id=name, load_score=load, **fields | changes)


def placed(reports, known=100):
    return [share.member.report.id for share in place(map(Member, reports), known, 10, 16).shares]


def test_the_least_loaded_of_each_pool():
    reports = [report("decode-a", 9), report("decode-b", 5), report("prefill-a", 1), report("prefill-b", 2)]
    assert placed(reports) == ["decode-b", "prefill-a"]
    assert placed(reports, known=16) == placed(reports[:2]) == ["decode-b"]
    assert placed(reports[2:]) == ["prefill-a"]
    assert place([], 100, 10, 16) is None


def test_fingerprints():
    decoder, stranger = report("decode-a"), report("prefill-a", model_fingerprint="other")
    cousin, twin = report("prefill-b", numerics_fingerprint="other"), report("prefill-c", 99)
    assert placed([decoder, stranger]) == ["decode-a"]
    assert placed([decoder, cousin]) == ["decode-a", "prefill-b"]
    assert placed([decoder, cousin, twin]) == ["decode-a", "prefill-c"]
    assert [is_exact(map(Member, [decoder, other])) for other in (twin, cousin, stranger)] == [True, False, False]


def test_kv_pressure_raises_the_score_of_a_busy_worker_only():
    assert load_score(0, 1, 1) == 0 < load_score(10, 1, 0.1) < load_score(10, 1, 0.9)


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as url:
        yield url


@pytest.fixture(params=["memory", "redis"])
def connect(request, redis_url):
    memory, topic = MemoryRegistry(), secrets.token_hex(4)
    return lambda: memory if request.param == "memory" else RedisRegistry(redis_url, topic, 600, 600)


def test_claims_count_until_their_request_arrives_and_stale_ones_fail(connect):
    async def scenario():
        registry = connect()

        async def loads():
            return {member.report.id: member.load for member in await registry.snapshot()}

        await registry.publish(report("decode-a", 1), [])
        await registry.publish(report("prefill-a"), [])
        assert await registry.claim("x", [Claim("decode-a", 2.5, 0)])
        assert not await registry.claim("y", [Claim("prefill-a", 7, 0), Claim("decode-a", 7, 0)])
        assert await registry.claim("z", [Claim("decode-a", 4, None)])
        assert await loads() == {"decode-a": 7.5, "prefill-a": 0}
        await registry.publish(report("decode-a", 3), ["x"])
        await registry.withdraw("prefill-a")
        assert await loads() == {"decode-a": 7}

    asyncio.run(scenario())


def test_ingresses_that_place_together_pick_different_workers(connect):
    async def scenario():
        for name in "abc":
            await connect().publish(report(f"decode-{name}"), [])
        fleets = [Fleet(connect(), 16) for _ in range(3)]
        await asyncio.gather(*(fleet.refresh() for fleet in fleets))
        placing = (fleet.place(str(index), record([1]), lambda _: True) for index, fleet in enumerate(fleets))
        return Counter(placement.decode.member.report.id for placement in await asyncio.gather(*placing))

    assert set(asyncio.run(scenario()).values()) == {1}


def test_claims_and_silent_workers_expire_in_memory():
    async def scenario():
        now = 0.0
        registry = MemoryRegistry(lambda: now)
        await registry.publish(report("decode-a"), [])
        await registry.claim("x", [Claim("decode-a", 5, 0)])
        now = CLAIM_SECONDS
        assert [member.load for member in await registry.snapshot()] == [0]
        now = WORKER_SECONDS
        assert await registry.snapshot() == []

    asyncio.run(scenario())


def test_claims_and_every_key_of_a_silent_cluster_expire_in_redis(redis_url):
    async def scenario(topic, worker_seconds):
        registry = RedisRegistry(redis_url, topic, worker_seconds, claim_seconds=0)
        await registry.publish(report("decode-a"), [])
        await registry.claim("x", [Claim("decode-a", 5, None)])
        return [member.load for member in await registry.snapshot()]

    assert asyncio.run(scenario("lasting", 600)) == [0]
    asyncio.run(scenario("brief", 0.2))
    assert eventually(lambda: not redis.from_url(redis_url).keys("*brief*"))


def test_placement_goes_on_from_the_last_snapshot_without_redis(tmp_path):
    async def scenario():
        with redis_server(tmp_path) as url:
            fleet = Fleet(RedisRegistry(url, "topic"), 16)
            await fleet.registry.publish(report("decode-a"), [])
            await fleet.refresh()
        return await fleet.place("x", record([1]), lambda _: True)

    assert asyncio.run(scenario()).decode.member.report.id == "decode-a"
