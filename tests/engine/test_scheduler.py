"""The real scheduler and cache over a make-believe device, whose "KV" for a token is a hash of its prefix.

So is a recurrent state.
"""

import random
from array import array
from collections import defaultdict, deque
from concurrent.futures import Future

import pytest
from sequences import generating, kv_only, planner_of, random_layers, scheduler_of

from batonserve.engine.cache.block_pool import BlockPool
from batonserve.engine.cache.keys import extend_keys, root_key
from batonserve.engine.cache.layout import CacheLayout
from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.cache.swap import SwapSpace
from batonserve.engine.config import make_engine_config
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import KVSequence, State
from batonserve.engine.waiting_queue import MOST_OVERTAKES
from batonserve.kernels.state_table import OWN_AT, SNAPSHOT_POSITION
from batonserve.messages import Objectives, Owner
from batonserve.settings import make_settings
from batonserve.step_costs import StepCosts

EOS = 0


def prefix_hashes(tokens):
    hashes = [0]
    for token in tokens:
        hashes.append(hash((hashes[-1], token)))
    return hashes[1:]


def right_answer(tokens, limit):
    tokens = list(tokens)
    while True:
        tokens.append(prefix_hashes(tokens)[-1] % 13)
        if tokens[-1] == EOS or len(tokens) == limit:
            return tokens


class SlowSwap(SwapSpace):
    """The real tier, whose copies end when the world says, and touch memory only then."""

    def __init__(self, world):
        self.world = world
        super().__init__(world.cache, None, None)

    def _copy(self, saving, pairs):
        world = self.world
        memories = (world.host, world.memory) if saving else (world.memory, world.host)
        world.copies.append((future := Future(), *memories, pairs))
        return future


class World:
    def __init__(self, seed, recurrent):
        self.random = pick = random.Random(seed)
        self.size, self.rows = pick.choice([1, 2, 4, 16]), pick.choice([1, 3, 8, 64])
        self.context = self.size * pick.randint(2, 14)
        layers = random_layers(pick, self.context, recurrent)
        state_blocks = pick.randint(1, 3) if recurrent else 0
        self.layout = CacheLayout.of(layers, self.size, self.context + 1, 2 * self.rows, state_blocks)
        root = pick.choice([None, b"root", b"root"])
        self.seats, self.scored = pick.randint(1, self.rows), defaultdict(list)
        slots = pick.choice([0, 1, 5, 40]) * len(self.layout.groups) if root else 0
        blocks = self.layout.most_blocks(self.context) * (pick.choice([1, 1, 1, 2, 4]) if recurrent else 1)
        self.cache = KVCacheManager(self.layout, blocks, root, slots)
        self.scheduler = Scheduler(self.cache, self.rows, self.seats)
        self.copies, self.host = [], {}
        self.swap = slots and SlowSwap(self)
        self.overlap = pick.random() < 0.7
        self.memory, self.flights, self.drawn = {}, deque(), []
        self.sequences, self.expected = [], {}
        self.now, self.planner, self.has_owners = 0.0, None, seed % 3 == 0
        if seed % 2:
            costs = StepCosts((1, 8), (1.0, pick.uniform(1, 8)), pick.choice([0, 0.02]), pick.choice([0, 0.02]))
            self.planner = planner_of(costs, pick.uniform(0.5, 8), pick.choice([[], [1, 2, 4, 8, 16]]))

    def slot(self, blocks, position):
        assert blocks[position // self.size] >= 0, "a block that has left its window is used"
        return blocks[position // self.size], position % self.size

    def holds(self, tokens, tables, length):
        """Whether every group has what the token at `length` reads. Each group has values of its own."""
        hashes = prefix_hashes(tokens)
        return all(
            self.memory.get(self.slot(blocks, position)) == hashes[position] + group
            for group, blocks in enumerate(tables)
            for position in range(self.layout.groups[group].oldest_needed(length), length)
        )

    def write_state(self, blocks, value, first=0):
        """Each of a state's blocks has a value of its own."""
        self.memory.update({(block, 0): (value, index) for index, block in enumerate(blocks, first)})

    def has_state(self, blocks, value, first=0):
        return all(self.memory.get((block, 0)) == (value, index) for index, block in enumerate(blocks, first))

    def run_states(self, tables, start, values):
        """`values` are the states before the chunk, and after each of its tokens."""
        size = self.layout.state_blocks
        for group, packed in enumerate(tables):
            words = array("i", packed)
            own, source, snapshot = (words[at : at + size] for at in range(OWN_AT, len(words), size))
            assert not start or self.has_state(source, values[0], group * size)
            if position := words[SNAPSHOT_POSITION]:
                assert position % self.size == 0 and position >= start
                self.write_state(snapshot, values[position - start], group * size)
            self.write_state(own, values[-1], group * size)

    def submit(self):
        pick, room, name = self.random, self.context, str(len(self.sequences))
        earlier = pick.choice(self.sequences).tokens if self.sequences else []
        tokens = (earlier[: pick.randint(0, room)] + pick.choices(range(3), k=room))[: pick.randint(1, room)]
        if pick.random() < 0.2:
            sequence = kv_only(name, tokens)
            sequence.offered = pick.choice([0, pick.randint(0, len(tokens))])
        else:
            sequence = generating(name, tokens, pick.randint(len(tokens) + 1, room + 1), [EOS])
            sequence.offered, sequence.scores.wanted = pick.choice([(0, 0), (len(tokens) - 1, 0), (0, len(tokens) - 1)])
            self.expected[sequence] = right_answer(tokens, sequence.limit)
        sequence.priority = pick.choice([0, 0, -1, 1])
        if self.has_owners:
            key = pick.choice("aab")
            sequence.owner = Owner(key, 3.0 if key == "b" else 1.0, pick.choice(["", key, key]))
        if self.planner:
            first_token = pick.uniform(1, 40)
            sequence.aim_for(Objectives(first_token, first_token, self.planner.gap, pick.choice([0, 20])), self.now)
        self.sequences.append(sequence)
        lent = isinstance(sequence, KVSequence) and not sequence.offered and pick.random() < 0.5
        self.scheduler.lend(sequence) if lent else self.scheduler.add(sequence)

    def cancel(self):
        if self.sequences and (sequence := self.random.choice(self.sequences)).state is not State.DONE:
            self.expected.pop(sequence, None)
            if self.random.random() < 0.5:
                return self.scheduler.remove(sequence)
            heir = kv_only(f"heir of {sequence.id}", sequence.tokens[: self.random.randint(1, self.context)])
            self.sequences.append(heir)
            self.scheduler.bequeath(sequence, heir)

    def end_read(self):
        """The bytes land only now, so a block that was released too early is corrupted."""
        if self.scheduler.restoring and self.random.random() < 0.3:
            self.scheduler.withdraw_offer(next(iter(self.scheduler.restoring)))
        if self.scheduler.filling:
            sequence, valid = self.random.choice(list(self.scheduler.filling)), self.random.random() < 0.7
            hashes = prefix_hashes(sequence.tokens)
            for group, table in enumerate(sequence.allocation.tables):
                for position in range(table.cached * self.size, sequence.offered):
                    self.memory[self.slot(table.blocks, position)] = hashes[position] + group if valid else None
            self.write_state(self.cache.state_blocks(sequence), hashes[sequence.offered - 1] if valid else None)
            self.scheduler.filled(sequence, valid)

    def end_copy(self):
        if self.copies:
            future, target, source, pairs = self.copies.pop(self.random.randrange(len(self.copies)))
            for to, origin in pairs:
                target.update({(to, at): source.get((origin, at)) for at in range(self.size)})
            future.set_result(None)

    def end_lease(self):
        if sequence := next(iter(self.scheduler.pinned), None):
            assert self.holds(sequence.tokens, tables_of(sequence), len(sequence.tokens))
            if sequence.tokens:
                state = self.cache.state_blocks(sequence)
                assert len(state) == self.layout.blocks_a_state
                assert self.has_state(state, prefix_hashes(sequence.tokens)[-1])
            self.scheduler.remove(sequence)

    def advance_swap(self):
        if self.swap:
            for sequence in self.swap.take_restored():
                self.scheduler.restored(sequence)
            self.swap.start_copies(self.scheduler.restoring)

    def step(self):
        self.advance_swap()
        self.now += 1
        if step := self.scheduler.schedule(now=self.now, planner=self.planner):
            assert 0 < len(step.tokens) <= self.rows and step.counts == sorted(step.counts, key=lambda n: n > 1)
            assert len(step.drawing) + len(step.scoring) <= self.seats
            for sequence, chunk, position in step.scoring:
                assert 0 <= position - step.starts[chunk] < step.counts[chunk]
                self.scored[sequence].append(position)
            self.flights.append((step, list(map(tables_of, step.sequences)), step.tables()))
        if len(self.flights) > (self.overlap and bool(step)):
            self.run(*self.flights.popleft())

    def run(self, step, all_tables, packed):
        """A step touches memory at the last moment that it could."""
        tokens, last = iter(step.tokens), []
        groups = len(self.layout.groups) + self.layout.state_groups
        for sequence, tables, start, count in zip(step.sequences, all_tables, step.starts, step.counts, strict=True):
            assert sequence.state is State.DONE or self.holds(sequence.tokens, tables, start)
            values = [self.memory[self.slot(tables[0], start - 1)] if start else 0]
            for position in range(start, start + count):
                token = next(tokens)
                values.append(hash((values[-1], token if token >= 0 else self.drawn[-1 - token])))
                for group, blocks in enumerate(tables):
                    self.memory[self.slot(blocks, position)] = values[-1] + group
            self.run_states(packed[len(last) * groups :][len(tables) : groups], start, values)
            last.append(values[-1])
        if step.drawing:
            self.drawn = [last[row.chunk] % 13 for row in step.drawing]
        self.scheduler.complete(step, self.drawn if step.drawing else [])

    def check(self):
        held = {block for sequence in self.sequences for table in sequence.allocation.tables for block in table.held}
        states = [sequence.allocation.state for sequence in self.sequences if sequence.allocation.state]
        uses = [use for step, *_ in self.flights for use in step.states.values()]
        bundles = {bundle for state in states for bundle in (state.own, state.source)}
        bundles |= {bundle for use in uses for bundle in (use.source, use.snapshot)}
        held |= {block for bundle in bundles - {None} for block in self.cache.pool.members(bundle)}
        assert len(held) == self.cache.pool.held
        for sequence in self.scheduler.running:
            assert sequence.writers or self.holds(sequence.tokens, tables_of(sequence), sequence.computed)


def tables_of(sequence):
    return [list(table.blocks) for table in sequence.allocation.tables]


SEEDS = [*((range(start, start + 100), False) for start in range(0, 400, 100)), (range(200), True)]


@pytest.mark.parametrize(("seeds", "recurrent"), SEEDS, ids=str)
def test_no_leak_no_stall_and_no_wrong_token(seeds, recurrent):
    preemptions = restored = deferrals = 0
    for seed in seeds:
        world = World(seed, recurrent)
        actions = [world.submit, world.cancel, world.end_read, world.end_copy, world.end_lease, world.step]
        for action in world.random.choices(actions, [2, 1, 2, 4, 1, 12], k=200):
            action()
            world.check()
        for _ in range(8 * sum(sequence.limit for sequence in world.sequences)):
            if not world.flights and all(s.state is State.DONE and not s.writers for s in world.sequences):
                break
            for action in actions[2:]:
                action()
        assert all(sequence.state is State.DONE for sequence in world.sequences), f"seed {seed} stalls"
        assert world.scheduler.cache.pool.held == 0, f"seed {seed} leaks"
        assert all(sequence.tokens == tokens for sequence, tokens in world.expected.items()), f"seed {seed}"
        assert all(world.scored[sequence] == list(range(sequence.scores.wanted)) for sequence in world.expected)
        preemptions += world.scheduler.preemptions
        deferrals += world.planner.deferrals if world.planner else 0
        while world.advance_swap() or world.copies:
            world.end_copy()
        if world.swap:
            assert world.scheduler.cache.swap_pool.held == 0, f"seed {seed} leaks slots"
            restored += world.swap.restored_tokens
    assert preemptions > 20 and restored > 100 and deferrals > 20


def test_a_long_prompt_is_chunked_beside_decoding_sequences():
    scheduler = scheduler_of(100, 4, 8, 4)
    scheduler.add(short := generating("short", [1], 50))
    scheduler.add(long := generating("long", [1] * 30, 50))
    first, second = scheduler.schedule(), scheduler.schedule()
    assert (first.sequences, first.counts, first.drawing) == ([short, long], [1, 7], [(short, 0, 0)])
    assert (second.starts, second.tokens[0]) == ([1, 7], -1)


@pytest.mark.parametrize(
    ("rows", "decoding", "waiting", "taken"),
    [(16, 2, 3, 8), (16, 2, 2, 16), (16, 1, 9, 16), (15, 2, 3, 15)],
    ids=["crowded", "a seat for each", "few decode", "small steps"],
)
def test_steps_are_halved_while_the_queue_waits_for_seats(rows, decoding, waiting, taken):
    scheduler = scheduler_of(100, 4, rows, 4)
    for _ in range(decoding):
        scheduler.add(generating("short", [1], 50))
    scheduler.schedule()
    for _ in range(waiting):
        scheduler.add(generating("long", [1] * 30, 50))
    assert sum(scheduler.schedule().counts) == taken


def test_a_lower_priority_goes_first_but_not_for_ever():
    scheduler, started = scheduler_of(1, 4, 1, 1), []
    for name, priority in (("last", 2**31 - 1), ("patient", 1), ("urgent", -(2**31))):
        scheduler.add(generating(name, [1], 2, priority=priority))
    for _ in range(3 * MOST_OVERTAKES):
        scheduler.add(generating("ordinary", [1], 2))
        started += [output.attempt for output in scheduler.complete(scheduler.schedule(), [5])]
    assert [started.index(name) for name in ("urgent", "last", "patient")] == [0, 64, 129]


def test_the_worst_priority_is_preempted_first():
    scheduler = scheduler_of(2, 2, 8, 4)
    scheduler.add(old := generating("old", [1], 4, priority=1))
    scheduler.complete(scheduler.schedule(), [5])
    scheduler.add(new := generating("new", [1, 1], 4))
    scheduler.complete(scheduler.schedule(), [5, 5])
    assert (scheduler.schedule().sequences, list(scheduler.waiting)) == ([new], [old])


def test_the_pool_evicts_the_least_recently_used_prefix_from_its_end():
    pool = BlockPool(4)
    for keys in ([b"a1", b"a2"], [b"b1", b"b2"]):
        blocks = pool.take(2)
        for block, key in zip(blocks, keys, strict=True):
            pool.publish(block, key)
        pool.release(blocks)
    pool.release([pool.hold(b"a1"), pool.hold(b"a2")])
    pool.take(1)
    assert list(map(pool.has, [b"a1", b"a2", b"b1", b"b2"])) == [True, True, True, False]
    assert pool.take_changes() == {b"a1", b"a2", b"b1"}


def test_a_demoted_prefix_goes_first_but_not_the_part_that_another_shares():
    scheduler = scheduler_of(4, 1, 8, 4, b"root")
    for tokens in ([1, 2], [1, 3, 4]):
        scheduler.add(sequence := kv_only("id", tokens))
        scheduler.complete(scheduler.schedule(), [])
        blocks = scheduler.cache.live_blocks(sequence)
        scheduler.remove(sequence)
    scheduler.cache.demote(blocks)
    evicted = scheduler.cache.pool.take(4)
    assert [evicted.index(block) for block in blocks[0]] == [3, 1, 0] and not scheduler.cache.pool._children


def test_block_keys_depend_on_the_model_and_the_prefix():
    chains = {(model, start): [] for model in "ab" for start in ((1, 2), (2, 1))}
    for (model, start), keys in chains.items():
        extend_keys(keys, root_key(model), [*start, 1, 2, 3], 5, 2)
    assert len({key for keys in chains.values() for key in keys}) == 8


def test_a_step_is_longer_only_while_nothing_decodes():
    scheduler = Scheduler(KVCacheManager(CacheLayout(16), 64), 8, 2, prompt_rows=32)
    scheduler.add(generating("short", [1] * 20, 25))
    scheduler.add(generating("long", [2] * 100, 105))
    assert [scheduler.schedule().counts for _ in range(2)] == [[20, 12], [1, 7]]


@pytest.mark.parametrize(
    ("shape", "settings", "budgets"),
    [
        ("qwen3-8b", {}, (2048, 2048)),
        ("gpt-oss-20b", {}, (2048, 4096)),
        ("deepseek-v3", {}, (2048, 8192)),
        ("deepseek-v3", {"data_parallel_size": 8, "enable_expert_parallel": True}, (2048, 2048)),
        ("deepseek-v3", {"max_num_batched_tokens": 512}, (512, 512)),
    ],
)
def test_prompts_have_a_budget_that_fills_the_experts(shape, settings, budgets):
    engine_config = make_engine_config(make_settings(model=shape, load_format="dummy", **settings), gpus=8)
    assert (engine_config.step_budget, engine_config.prompt_budget) == budgets
