"""One contract for both registries, and what is particular to Redis."""

import asyncio
import random
import secrets
from collections import Counter

import pytest
import redis
from reports import report
from served import eventually, redis_server, self_signed
from tiny import prompt, record

from batonserve.engine.cache.keys import extend_keys, root_key, snapshot_key
from batonserve.engine.cache.layout import CacheLayout
from batonserve.messages import Donor
from batonserve.router.dispatch.fleet import Fleet
from batonserve.router.dispatch.placement import Needs, Policy
from batonserve.router.registry.interface import CLAIM_SECONDS, Claim, RegistryError
from batonserve.router.registry.memory_registry import MemoryRegistry
from batonserve.router.registry.prefix_index import BATCH, Changes, PrefixFeed
from batonserve.router.registry.redis_registry import RedisRegistry

POLICY = Policy(CacheLayout(16), 16, 500)


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as url:
        yield url


@pytest.fixture(params=["memory", "redis"])
def connect(request, redis_url):
    memory, topic = MemoryRegistry(600, lambda: 0), secrets.token_hex(4)
    return lambda: memory if request.param == "memory" else RedisRegistry(redis_url, topic, 600, 600)


def keys(chain, count):
    return [bytes([chain, 0, 255, 32]) + depth.to_bytes(4) for depth in range(count)]


async def depths(registry, asked, each=9):
    return {member.report.id: member.cached_blocks for member in await registry.shortlist(asked, each)}


def test_one_ingress_leads_and_the_latest_document_stands(connect):
    async def scenario():
        one, other = connect(), connect()
        assert await one.attend("ingress-b", b"1") == ("ingress-b", [b"1"])
        leader, reports = await other.attend("ingress-a", b"\xff")
        assert (leader, sorted(reports)) == ("ingress-b", [b"1", b"\xff"])
        writes = [(one, 0, b"first"), (other, 0, b"rival"), (other, 2, b"later"), (one, 1, b"stale")]
        assert [await by.agree("goal", *write) for by, *write in writes] == [b"first", b"first", b"later", b"later"]

    asyncio.run(scenario())


def test_claims_count_until_their_request_arrives_and_stale_ones_fail(connect):
    async def scenario():
        registry = connect()

        async def loads():
            return {member.report.id: member.load for member in await registry.snapshot()}

        await registry.publish(report("decode-a", 1), [])
        await registry.publish(report("prefill-a"), [])
        assert await registry.claim("x", [Claim("decode-a", 2.5, 0)])
        assert not await registry.claim("y", [Claim("prefill-a", 7, 0), Claim("decode-a", 7, 0)])
        assert await registry.claim("z", [Claim("decode-a", 4, None), Claim("decode-gone", 4, None)])
        assert await loads() == {"decode-a": 7.5, "prefill-a": 0}
        await registry.publish(report("decode-a", 3), ["x", *map(str, range(9000))])
        await registry.withdraw("prefill-a")
        assert await loads() == {"decode-a": 7}

    asyncio.run(scenario())


def test_a_claim_counts_its_stream_once_and_only_until_it_arrives(connect):
    async def scenario():
        registry = connect()

        async def streams():
            (member,) = await registry.shortlist([], 1)
            return member.claimed_streams, member.claimed_tokens

        await registry.publish(report("decode-a"), [])
        for attempt, tokens in (("x", 100), ("x", 300), ("prompt only", 0), ("y", 70_000)):
            await registry.claim(attempt, [Claim("decode-a", 0, None, tokens)])
        assert await streams() == (2, 70_300)
        await registry.publish(report("decode-a"), ["x", "prompt only"])
        assert await streams() == (1, 70_000)

    asyncio.run(scenario())


def test_ingresses_that_place_together_pick_different_workers(connect):
    async def scenario():
        for name in "abc":
            await connect().publish(report(f"decode-{name}"), [])
        placing = (Fleet(connect(), POLICY).place(str(index), record([1])) for index in range(3))
        return Counter(placement.decode.member.report.id for placement in await asyncio.gather(*placing))

    assert set(asyncio.run(scenario()).values()) == {1}


def test_idle_workers_take_turns_and_avoided_ones_are_passed_over(connect):
    async def scenario():
        fleet, chosen = Fleet(connect(), POLICY), []
        for name in "abc":
            await fleet.registry.publish(report(f"decode-{name}"), [])
        for avoid in [()] * 4 + [{"decode-b", "decode-c"}]:
            chosen.append((await fleet.place("x", record([1]), Needs(avoid))).decode.member.report.id)
            await fleet.registry.publish(report(chosen[-1]), ["x"])
        return "".join(name[-1] for name in chosen)

    assert asyncio.run(scenario()) == "abcaa"


def test_a_request_finds_its_prefix_among_many_workers_unless_it_is_salted(connect):
    async def scenario():
        fleet, tokens, chain, feed = Fleet(connect(), POLICY), prompt(200), [], PrefixFeed()
        for index in range(50):
            await fleet.registry.publish(report(f"decode-{index}", index), [])
        extend_keys(chain, root_key("m"), tokens, 100, 16)
        feed.note(dict.fromkeys(chain, True))
        await fleet.registry.publish(report("decode-49", 49), [], feed.take())
        placements = [await fleet.place(str(salt), record(tokens, cache_salt=salt)) for salt in (None, "salt")]
        return [(placement.decode.member.report.id, placement.donor) for placement in placements]

    assert asyncio.run(scenario()) == [("decode-0", Donor("decode-49", 96)), ("decode-1", None)]


def test_the_shortlist_has_the_idlest_and_the_richest_with_their_true_depths(connect):
    async def scenario():
        registry, pick, held = connect(), random.Random(0), {}
        for index in range(40):
            name = f"{pick.choice(['decode', 'prefill'])}-{index}"
            held[name] = [pick.randint(0, 60) * (pick.random() < share) for share in (0, 0.05, 0.2, 1)]
            stored = [key for chain, count in enumerate(held[name]) for key in keys(chain, count)]
            await registry.publish(report(name, 40 - index), [], Changes(0, stored, []))
        idlest = {name.split("-")[0]: name for name in held}.values()
        for chain in range(4):
            for length in (0, 1, 30, 99):
                found, true = (
                    await depths(registry, keys(chain, length), 1),
                    {n: min(held[n][chain], length) for n in held},
                )
                assert found.items() <= true.items() and set(idlest) <= found.keys()
                assert max(found.values()) == max(true.values()) and (registry.kind == "memory" or len(found) < 10)

    asyncio.run(scenario())


def test_the_shortlist_has_the_idlest_with_streams_and_without(connect):
    async def scenario():
        registry = connect()
        for load, streams in enumerate([0, 0, 0, 5, 9]):
            await registry.publish(report(f"decode-{load}", load, streams=streams), [])
        return await depths(registry, [], 1)

    assert {"decode-0", "decode-3"} <= asyncio.run(scenario()).keys()


def test_with_snapshots_the_shortlist_promises_only_what_one_can_deliver(connect):
    chain = [key.ljust(32, b"-") for key in keys(0, 2 * BATCH + 9)]
    caches = {f"decode-{index}": (len(chain), []) for index in range(12)}  # blocks, and snapshots
    caches = {"decode-far": (len(chain), [3, BATCH + 1]), "decode-cut": (70, [9, 70, 71])} | caches

    async def scenario():
        registry = connect()
        for load, (name, (blocks, snapshots)) in enumerate(caches.items()):
            feed = PrefixFeed()
            feed.note(dict.fromkeys(chain[:blocks] + [snapshot_key(chain[depth - 1]) for depth in snapshots], True))
            while feed.behind:
                await registry.publish(report(name, 20 - load), [], feed.take())
        for length, far, cut in ((len(chain), BATCH + 1, 70), (69, 3, 9)):
            members = await registry.shortlist(keys(0, length), 1, snapshots=True)
            hits = {member.report.id: member.cached_blocks for member in members if member.cached_blocks}
            assert hits == {"decode-far": far, "decode-cut": cut}
            assert all(member.seen_blocks == min(caches[member.report.id][0], length) for member in members)

    asyncio.run(scenario())


def test_the_index_follows_a_cache_through_lost_batches_and_a_forgotten_worker(connect):
    async def scenario():
        registry, feed, pick, length = connect(), PrefixFeed(), random.Random(1), 0
        for _ in range(30):
            for _ in range(pick.randint(1, 2)):
                before, length = length, pick.randint(0, 3 * BATCH)
                feed.note(dict.fromkeys(keys(0, before), False) | dict.fromkeys(keys(0, length), True))
            if (mishap := pick.random()) < 0.2:
                feed.take()
            elif mishap < 0.4:
                await registry.withdraw("decode-a")
            while not (taken := await registry.publish(report("decode-a"), [], feed.take())) or feed.behind:
                if not taken:
                    feed.restart()
            assert await depths(registry, keys(0, 3 * BATCH)) == {"decode-a": length}
            if registry.kind == "redis":
                assert await registry._connection.run_command("HLEN", f"{registry._prefix}index") == length

    asyncio.run(scenario())


def test_claims_and_silent_workers_expire_in_memory():
    async def scenario():
        now = 0.0
        registry = MemoryRegistry(10, lambda: now)
        await registry.publish(report("decode-a"), [])
        await registry.claim("x", [Claim("decode-a", 5, 0)])
        now = CLAIM_SECONDS
        assert [member.load for member in await registry.snapshot()] == [0]
        now = 10
        assert await registry.snapshot() == []

    asyncio.run(scenario())


def test_nothing_of_a_dead_worker_stays_in_redis_with_or_without_survivors(redis_url):
    client = redis.from_url(redis_url)

    def traces(topic):
        names = client.keys(f"*{{{topic}}}*")
        members = [m for name in names if client.type(name) == b"zset" for m in client.zrange(name, 0, -1)]
        members += client.hvals(f"baton:1:{{{topic}}}:index")
        return [text for text in names + members if b"decode-dead" in text]

    async def scenario(topic, survivor):
        dying, living = RedisRegistry(redis_url, topic, 2), RedisRegistry(redis_url, topic, 600, claim_seconds=0)
        for number in range(2):
            assert await dying.publish(report("decode-dead"), [], Changes(number, keys(number, BATCH), []))
        await dying.claim("x", [Claim("decode-dead", 5, None)])
        while survivor and traces(topic):
            await living.publish(report("decode-a"), [], Changes(0, keys(0, 3), []))
            await living.claim("y", [Claim("decode-a", 5, None)])
            await asyncio.sleep(0.05)
        return [(member.load, member.cached_blocks) for member in await living.shortlist(keys(0, 9), 9)]

    assert asyncio.run(scenario("lasting", True)) == [(0, 3)]
    asyncio.run(scenario("brief", False))
    assert eventually(lambda: not client.keys("*brief*"))


def test_the_operators_choices_outlive_an_ingress_that_is_away_for_longer_than_the_ttl(redis_url):
    client = redis.from_url(redis_url)

    async def write():
        registry = RedisRegistry(redis_url, "unnamed", 0.05)
        await registry.publish(report("decode-a"), [])
        await registry.agree("goal", 1, b"chosen")

    asyncio.run(write())
    assert eventually(lambda: len(client.keys("*unnamed*")) == 1)
    assert asyncio.run(RedisRegistry(redis_url, "unnamed", 0.05).read("goal")) == b"chosen"
    assert client.ttl(*client.keys("*unnamed*")) > 86400


def test_a_cancelled_call_and_a_dropped_connection_cost_the_next_nothing(redis_url):
    async def scenario():
        registry = RedisRegistry(redis_url, "rough", 600)
        await registry.publish(report("decode-a"), [])
        for pause in range(6):
            call = asyncio.create_task(registry.claim("x", [Claim("decode-a", 5, None)]))
            for _ in range(pause):
                await asyncio.sleep(0)
            call.cancel()
            assert len(await registry.snapshot()) == 1
        redis.from_url(redis_url).client_kill_filter(_type="normal")
        await registry.claim("x", [Claim("decode-a", 5, None)])
        return [member.load for member in await registry.snapshot()]

    assert asyncio.run(scenario()) == [5]


def test_topics_share_a_redis_and_nothing_else(redis_url):
    async def scenario():
        first, second = (RedisRegistry(redis_url, topic, 600) for topic in ("shared", "shared.2"))
        await first.publish(report("decode-a"), [], Changes(0, keys(0, 5), []))
        await second.publish(report("decode-a"), [])
        await second.publish(report("decode-b"), [])
        return await depths(first, keys(0, 9)), await depths(second, keys(0, 9))

    assert asyncio.run(scenario()) == ({"decode-a": 5}, {"decode-a": 0, "decode-b": 0})


def test_a_password_and_tls_come_in_the_url(tmp_path):
    certificate, key = self_signed(tmp_path)
    flags = "--tls-key-file", key, "--tls-cert-file", certificate, "--tls-auth-clients", "no", "--requirepass", "p@ss"

    def publish(password, query):
        target = url.replace("//", f"//:{password}@") + query
        return asyncio.run(RedisRegistry(target, "topic", 600).publish(report("decode-a"), []))

    with redis_server(tmp_path, *flags) as url:
        assert publish("p%40ss", f"?ssl_ca_certs={certificate}")
        with pytest.raises(RegistryError, match="password"):
            publish("wrong", f"?ssl_ca_certs={certificate}")
        with pytest.raises(RegistryError, match="certificate"):
            publish("p%40ss", "")


def test_placement_goes_on_from_the_last_snapshot_without_redis(tmp_path):
    async def scenario():
        with redis_server(tmp_path) as url:
            fleet = Fleet(RedisRegistry(url, "topic", 600), POLICY)
            await fleet.registry.publish(report("decode-a"), [])
            await fleet.refresh()
        return await fleet.place("x", record([1]))

    assert asyncio.run(scenario()).decode.member.report.id == "decode-a"
