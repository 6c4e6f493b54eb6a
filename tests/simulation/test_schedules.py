"""Seeded schedules of requests and faults, over a network that loses, delays and repeats messages."""

import asyncio
import contextlib
import copy
import gc
import logging
from collections import Counter

import pytest
from sim_device import CONTEXT, VOCABULARY, right_answer
from sim_world import TIMEOUT, Node, World

from batonserve.engine.step_predictor import StepPredictor
from batonserve.errors import RequestError
from batonserve.messages import Drain, Record
from batonserve.models.cache_spec import FULL, CacheSpec
from batonserve.router.dispatch.request_state import MAX_DEATHS
from batonserve.sampling_params import SamplingParams
from batonserve.scaling import Scaling


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def request(pick, prompt=None, **options):
    prompt = prompt or (pick.choice([[], [1] * 20]) + pick.choices(range(3), k=30))[: pick.randint(1, 30)]
    options = {"max_tokens": pick.randint(1, CONTEXT - len(prompt)), "priority": pick.choice([0, 0, 1])} | options
    return Record(prompt, len(prompt), SamplingParams(seed=pick.randrange(99), **options), (VOCABULARY - 1,))


async def answer(dispatcher, record, pause=0.0):
    outputs = []
    async with contextlib.aclosing(dispatcher.generate(copy.deepcopy(record))) as batches:
        async for batch in batches:
            outputs += batch
            await asyncio.sleep(pause)
    assert [bool(output.prompt_report) for output in outputs] == [True] + [False] * (len(outputs) - 1)
    assert [bool(output.finish) for output in outputs] == [False] * (len(outputs) - 1) + [True]
    return [output.token for output in outputs]


TIGHT = {"defer_s": 1, "prefill.first_token_ms": 20, "decode.inter_token_ms": 8}
SETTINGS = [{"strict_pools": True}, {}, {"strict_pools": True} | TIGHT, TIGHT]


class Schedule:
    def __init__(self, seed, recurrent):
        self.world, self.settings = World(seed, recurrent), SETTINGS[seed % len(SETTINGS)]
        self.pick, self.clients, self.chores, self.counts = self.world.random, {}, [], Counter()

    async def run(self):
        world, pick = self.world, self.pick
        for role in ["prefill"] * pick.randint(0, 2) + ["decode"] * pick.randint(1, 3):
            Node(world, role, weights=int(world.chance(0.1)))
        self.ingresses = [world.ingress() for _ in range(pick.randint(1, 2))]
        for ingress in self.ingresses:
            ingress.state.scaling = Scaling().edited(self.settings)
        faults = [self.kill, self.freeze, self.hang, self.drain, self.stop, self.cut, self.redis, self.lose_ingress]
        for action in pick.choices([self.submit, self.cancel, *faults], [24, 2, *[1] * len(faults)], k=20):
            action()
            await asyncio.sleep(pick.expovariate(pick.choice([100, 5])))

        await asyncio.sleep(1)
        world.loss = world.lateness = world.repetition = 0
        await asyncio.gather(*self.chores)
        await asyncio.sleep(3)  # the last late messages
        for node in world.living():
            node.hear("", Drain(False))
        if self.clients:
            assert not (await asyncio.wait(self.clients, timeout=30))[1], "a request stalls"
        for _ in range(int(2 * TIMEOUT) + 2):  # a lease, and the heartbeat at which it is seen to have ended
            await asyncio.sleep(0 if world.clean() else 1)
        assert world.clean(), "something leaks"
        for ingress in self.ingresses:
            assert not ingress._selector._trial_lock.locked()
            assert not any(c.attempts for c in ingress.workers.clients.values())
        self.counts["deferred"] += sum(node.worker.report().deferrals for node in world.nodes.values())
        self.judge()

    def judge(self):
        for client, (record, _) in self.clients.items():
            if client.cancelled():
                continue
            if isinstance(error := client.exception(), RequestError) and error.code == "request_kills_workers":
                assert self.counts["deaths"] >= MAX_DEATHS
                self.counts["blamed"] += 1
            else:
                assert client.result() in [right_answer(record, weights, self.world.layers) for weights in (0, 1)]
                self.counts["answers"] += 1
        for report in (node.worker.report() for node in self.world.nodes.values()):
            self.counts.update(migrated=report.migrated_requests, preempted=report.preemptions)
            self.counts.update(read=report.kv_bytes_received)

    def node(self):
        return self.pick.choice(self.world.living() or [Node(self.world, "decode", 0)])

    def submit(self):
        record, ingress = request(self.pick), self.pick.choice(self.ingresses)
        self.clients[asyncio.create_task(answer(ingress, record, self.pick.choice([0, 0, 0.3])))] = record, ingress

    def cancel(self):
        if self.clients:
            self.pick.choice(list(self.clients)).cancel()

    def kill(self):
        self.counts["deaths"] += 1
        self.world.replace(self.node())

    def hang(self):
        """The engine stops, and the connections stay."""
        node, seconds = self.node(), self.pick.uniform(0, 2 * TIMEOUT)
        node.frozen_until = self.world.loop.time() + seconds
        self.counts["deaths"] += 2  # at most: a request may return to it, only to lose it again
        return node, seconds

    def freeze(self):
        node, seconds = self.hang()
        for connection in [*node.inbound.values(), *node.outbound.values()] if seconds > TIMEOUT else ():
            self.world.loop.call_later(TIMEOUT, connection.cut)

    def drain(self):
        async def for_a_while(ingress, worker):
            for draining in (True, False):
                with contextlib.suppress(RequestError):
                    await ingress.drain(worker, draining)
                await asyncio.sleep(self.pick.uniform(0, 1.5))

        self.chores.append(asyncio.create_task(for_a_while(self.ingresses[0], self.node().name)))

    def stop(self):
        node = self.node()
        self.counts["deaths"] += 1  # for an ingress that has not heard of the drain
        node.stopping = True
        node.wake()

    def cut(self):
        if self.world.connections:
            self.counts["deaths"] += 1
            self.pick.choice(list(self.world.connections)).cut()

    def redis(self):
        self.world.registry.away_until = self.world.loop.time() + self.pick.uniform(0, 3)
        if self.world.chance(0.5):
            self.world.registry.restart()

    def lose_ingress(self):
        """It goes without a word, and its connections stay open: only leases can free its requests."""
        if len(self.ingresses) == 2:
            dead, self.ingresses[1] = self.ingresses[1], self.world.ingress()
            for connection in (c for c in self.world.connections if c.owner is dead):
                connection.open, connection.close = False, lambda: None
            for worker_client in dead.workers.clients.values():
                worker_client.send = lambda _: None
            for client, (_, ingress) in self.clients.items():
                if ingress is dead:
                    client.cancel()
            dead.tasks.cancel()


def simulate(seed, recurrent=False):
    schedule = Schedule(seed, recurrent)
    try:
        schedule.world.run(schedule.run())
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise
    return schedule


SEEDS = [
    pytest.param(range(50), False, id="attention"),
    pytest.param(range(100, 125), True, id="recurrent"),
    pytest.param(range(1000, 1300), False, id="attention at length", marks=pytest.mark.slow),
    pytest.param(range(2000, 2100), True, id="recurrent at length", marks=pytest.mark.slow),
]


@pytest.fixture(autouse=True)
def collect_earlier_tests_garbage():
    """A connection that is collected reports its errors to whichever loop runs, and any error ends a simulation."""
    gc.collect()


@pytest.mark.parametrize(("seeds", "recurrent"), SEEDS)
def test_no_wrong_token_no_stall_and_no_leak(seeds, recurrent):
    counts = sum((simulate(seed, recurrent).counts for seed in seeds), Counter())
    print(counts)
    assert counts["answers"] > 10 * len(seeds)
    assert counts["blamed"] <= 1 + len(seeds) // 250  # by chance, three faults strike one request in 1 schedule of 500
    assert min(counts[name] for name in ("migrated", "preempted", "read", "deferred")) > len(seeds) / 5


def test_a_seed_gives_one_schedule():
    assert simulate(7).world.trace == simulate(7).world.trace != simulate(8).world.trace


def calm(seed, *roles, recurrent=False):
    world = World(seed, recurrent)
    world.loss = world.lateness = world.repetition = 0
    return world, [Node(world, role, 0) for role in roles]


@pytest.mark.parametrize("fatal_length", [0, 12], ids=["in its prompt", "in its answer"])
def test_a_request_that_kills_workers_fails_alone(fatal_length):
    poison = [7] * 9

    def poisoned(worker):
        return any(s.tokens[:5] == poison[:5] and len(s.tokens) > fatal_length for s in worker.engine.scheduler.running)

    async def scenario(world):
        ingress, records = world.ingress(), [request(world.random) for _ in range(12)]
        deadly = request(world.random, poison, max_tokens=30)
        deadly.stop_tokens = ()
        failure, *answers = await asyncio.gather(
            *(answer(ingress, r) for r in (deadly, *records)), return_exceptions=True
        )
        assert (failure.status, failure.code) == (422, "request_kills_workers")
        assert answers == [right_answer(record, 0, world.layers) for record in records]

    for seed in range(20):
        world, _ = calm(seed, "prefill", *["decode"] * (1 + seed % 4))
        world.poisoned = poisoned
        world.run(scenario(world))
        assert MAX_DEATHS <= world.deaths <= MAX_DEATHS + 1  # the prefill worker, the first time only


@pytest.mark.parametrize(("returns", "limit"), [(True, None), (False, 7)])
def test_with_no_worker_left_a_request_waits_up_to_its_limit(returns, limit):
    async def scenario():
        record = request(world.random, [1, 2, 3], max_tokens=50)
        record.stop_tokens = ()
        client = asyncio.create_task(answer(world.ingress(max_waiting_time=limit), record))
        while node.worker.engine.scheduler.generated_tokens < 10:
            await asyncio.sleep(0.01)
        node.die()
        Node(world, "decode", weights=1)
        await asyncio.sleep(6.5)
        assert not client.done()
        if returns:
            Node(world, "prefill", weights=0)
            assert await client == right_answer(record, 0, world.layers)
        else:
            await asyncio.sleep(1)
            assert "no worker with the weights that it began on was available for 7 s" in str(client.exception())

    world, (node,) = calm(0, "decode")
    world.run(scenario())


def test_an_engine_that_hangs_is_left_within_the_timeout():
    async def scenario():
        record = request(world.random, [1, 2, 3], max_tokens=50)
        record.stop_tokens = ()
        client = asyncio.create_task(answer(ingress := world.ingress(), record))
        while not (busy := [node for node in nodes if node.worker.engine.scheduler.generated_tokens]):
            await asyncio.sleep(0.01)
        busy[0].frozen_until = world.loop.time() + 10
        await asyncio.sleep(TIMEOUT + 0.01)
        assert ingress.fleet.lost == {busy[0].name} and await client == right_answer(record, 0, world.layers)
        await asyncio.sleep(12)
        assert len(ingress.fleet.members) == 2 and world.clean()

    world, nodes = calm(0, "decode", "decode")
    world.run(scenario())


def roomy(seed, *roles, recurrent=True):
    world, _ = calm(seed, recurrent=recurrent)
    world.block_size = 2
    if not recurrent:
        world.layers = [CacheSpec(3), FULL]  # with windows alone, the prefix index cannot follow a prefix that moves
    return world, [Node(world, role, 0, roomy=True) for role in roles]


async def cached_tokens(world, ingress, record):
    """Adds its answer to the record, and waits until the prefix index has heard."""
    expected = record.tokens + right_answer(record, 0, world.layers)
    outputs = [output async for batch in ingress.generate(record) for output in batch]
    assert record.tokens == expected
    await asyncio.sleep(0.1)
    return outputs[0].prompt_report.cached_tokens


@pytest.mark.parametrize("seed", range(6))
def test_a_state_migrates_though_its_worker_is_ahead_of_the_record(seed):
    async def scenario():
        record = request(world.random, [1, 2, 3], max_tokens=60)
        record.stop_tokens = ()
        client = asyncio.create_task(answer(ingress := world.ingress(), record))
        while not (busy := [node for node in nodes if node.worker.engine.scheduler.generated_tokens > 5]):
            await asyncio.sleep(0.01)
        await ingress.drain(busy[0].name, True)
        assert await client == right_answer(record, 0, world.layers)
        (heir,) = (node.worker.report() for node in nodes if node is not busy[0])
        assert (heir.migrated_requests, heir.prefill_tokens) == (1, 0)

    world, nodes = calm(seed, "decode", "decode", recurrent=True)
    world.delay = lambda: 0.04  # a few steps
    world.run(scenario())


@pytest.mark.parametrize("roles", [["decode"] * 4, ["prefill"] * 3 + ["decode"] * 2], ids=["undivided", "split"])
def test_a_system_prompt_hits_from_its_third_use_in_a_cluster(roles):
    async def scenario():
        ingress, found = world.ingress(), []
        for user in range(6):
            for node in nodes:  # so that a worker that has not seen it is the better choice, if it lacks a snapshot
                node.worker._planner.predictor = StepPredictor(64, {1: 0.05 if node.worker.engine.steps else 0.001})
                node._publish()
            record = request(world.random, [9] * 20 + [user] * 20, max_tokens=2)
            found.append(await cached_tokens(world, ingress, record))
        assert found == [0, 0, 20, 20, 20, 20]

    world, nodes = roomy(1, *roles)
    world.run(scenario())


@pytest.mark.parametrize("roles", [["decode"] * 3, ["prefill"] * 2 + ["decode"] * 2], ids=["undivided", "split"])
def test_six_turns_hit_as_far_as_with_attention_alone(roles):
    async def scenario(world):
        ingress, tokens, found = world.ingress(), [], []
        for turn in range(6):
            record = request(world.random, tokens + [turn] * 5, max_tokens=5)
            record.stop_tokens = ()
            found.append(await cached_tokens(world, ingress, record))
            tokens = record.tokens
        return found

    for recurrent in (False, True):
        world, _ = roomy(1, *roles, recurrent=recurrent)
        assert world.run(scenario(world)) == [0, 8, 18, 28, 38, 48]


def test_a_worker_hears_how_unevenly_its_tokens_leave_the_ingress():
    async def scenario():
        ingress = world.ingress()
        while node.worker.engine.steps < 1000:
            await answer(ingress, request(world.random))

    world, (node,) = calm(0, "decode")
    world.run(scenario())
    assert 0 < node.worker._planner.delivery_jitter < 0.05
