"""Conversations that outgrow the caches of a simulated cluster, against one cache of the same size in all."""

import asyncio
import functools
import random
from collections import defaultdict

import pytest
from sequences import RECURRENT
from sim_device import VOCABULARY, right_answer
from sim_world import Node, World

from batonserve.messages import Record, Spill
from batonserve.models.cache_spec import FULL, CacheSpec
from batonserve.sampling_params import SamplingParams
from batonserve.scaling import Scaling

SPLIT = ["prefill"] * 2 + ["decode"] * 2
STRICT = {"strict_pools": True}
LAYERS = {"full": [FULL], "windowed": [CacheSpec(4), FULL], "recurrent": [RECURRENT, FULL]}


def cluster(roles, blocks, layers):
    """The workers share so many blocks, of 2 tokens."""
    world = World(0)
    world.loss = world.lateness = world.repetition = 0
    world.block_size, world.layers, world.state_blocks = 2, LAYERS[layers], int(layers == "recurrent")
    world.step_seconds = lambda step: 1e-3 * (4 + len(step.tokens))
    for role in roles:
        Node(world, role, 0, blocks=blocks // len(roles))
    return world


async def converse(world, settings, conversations=32, turns=5, clients=2):
    """Gives the cached tokens. Every answer is checked."""
    pick, ingress = random.Random(0), world.ingress()
    ingress.state.scaling = Scaling().edited(settings)
    order = list(range(conversations)) * turns
    pick.shuffle(order)
    histories, locks, cached = defaultdict(list), defaultdict(asyncio.Lock), []

    async def client():
        while order:
            conversation = order.pop()
            async with locks[conversation]:
                prompt = histories[conversation] + pick.choices(range(VOCABULARY), k=6)
                record = Record(prompt, len(prompt), SamplingParams(seed=1, max_tokens=2), ())
                histories[conversation] = prompt + right_answer(record, 0, world.layers)
                outputs = [output async for batch in ingress.generate(record) for output in batch]
                assert record.tokens == histories[conversation]
                cached.append(outputs[0].prompt_report.cached_tokens)

    await asyncio.sleep(0.1)
    await asyncio.gather(*(client() for _ in range(clients)))
    await asyncio.sleep(0.5)
    assert world.clean()
    return sum(cached)


@functools.cache
def one_cache(blocks, layers):
    world = cluster(["decode"], blocks, layers)
    return world.run(converse(world, {}))


@pytest.mark.parametrize("settings", [{}, STRICT], ids=["flexible", "strict"])
@pytest.mark.parametrize(("layers", "blocks"), [("full", 320), ("windowed", 640), ("recurrent", 480)])
def test_two_and_two_hit_far_more_than_one_pool_could(layers, blocks, settings):
    world = cluster(SPLIT, blocks, layers)
    found = world.run(converse(world, settings))
    assert found > 0.8 * one_cache(blocks, layers) > one_cache(blocks // 2, layers)


def test_roomy_caches_lose_nothing_and_nothing_is_spilled():
    world, spills = cluster(SPLIT, 4000, "full"), []
    carry = world.carry
    world.carry = lambda message, deliver: (spills.append(isinstance(message, Spill)), carry(message, deliver))
    assert world.run(converse(world, STRICT)) == one_cache(4000, "full") and not any(spills)
