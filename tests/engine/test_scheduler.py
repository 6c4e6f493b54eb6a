"""The real scheduler and block pool over a make-believe device, whose "KV" for a token is a hash of its prefix."""

import random
from collections import Counter, defaultdict, deque
from concurrent.futures import Future

import pytest

from batonserve.engine.blocks import BlockPool, extend_keys, root_key
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import Sequence, State
from batonserve.engine.swap import Swap
from batonserve.engine.waiting import MOST_OVERTAKES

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


class SlowSwap(Swap):
    """The real tier, whose copies end when the world says, and touch memory only then."""

    def __init__(self, world):
        self.world = world
        super().__init__(world.scheduler, None)

    def _copy(self, saving, pairs):
        world = self.world
        memories = (world.host, world.memory) if saving else (world.memory, world.host)
        world.copies.append((future := Future(), *memories, pairs))
        return future


class World:
    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.size, self.blocks = pick.choice([1, 2, 4, 16]), pick.randint(2, 14)
        self.rows = pick.choice([1, 3, 8, 64])
        root = pick.choice([None, b"root", b"root"])
        self.seats, self.scored = pick.randint(1, self.rows), defaultdict(list)
        slots = pick.choice([0, 1, 5, 40]) if root else 0
        self.scheduler = Scheduler(
            BlockPool(self.blocks), self.size, self.rows, self.seats, root, BlockPool(slots) if slots else None
        )
        self.copies, self.host = [], {}
        self.swap = slots and SlowSwap(self)
        self.overlap = pick.random() < 0.7
        self.memory, self.flights, self.drawn = {}, deque(), []
        self.sequences, self.expected = [], {}

    def slot(self, blocks, position):
        return blocks[position // self.size], position % self.size

    def submit(self):
        pick, room = self.random, self.blocks * self.size
        earlier = pick.choice(self.sequences).tokens if self.sequences else []
        tokens = (earlier[: pick.randint(0, room)] + pick.choices(range(3), k=room))[: pick.randint(1, room)]
        if pick.random() < 0.2:
            sequence = Sequence.kv_only(str(len(self.sequences)), tokens)
            sequence.offered = pick.choice([0, pick.randint(0, len(tokens))])
        else:
            limit = pick.randint(len(tokens) + 1, room + 1)
            sequence = Sequence(str(len(self.sequences)), tokens, limit, b"draw", None, frozenset([EOS]))
            sequence.offered, sequence.to_score = pick.choice([(0, 0), (len(tokens) - 1, 0), (0, len(tokens) - 1)])
            self.expected[sequence] = right_answer(tokens, limit)
        sequence.priority = pick.choice([0, 0, -1, 1])
        self.sequences.append(sequence)
        lent = sequence.draw is None and not sequence.offered and pick.random() < 0.5
        self.scheduler.lend(sequence) if lent else self.scheduler.add(sequence)

    def cancel(self):
        if self.sequences and (sequence := self.random.choice(self.sequences)).state is not State.DONE:
            self.expected.pop(sequence, None)
            self.scheduler.remove(sequence)

    def end_read(self):
        """The bytes land only now, so a block that was released too early is corrupted."""
        if self.scheduler.filling:
            sequence, valid = self.random.choice(list(self.scheduler.filling)), self.random.random() < 0.7
            hashes = prefix_hashes(sequence.tokens)
            for position in range(sequence.computed, sequence.offered):
                self.memory[self.slot(sequence.blocks, position)] = hashes[position] if valid else None
            self.scheduler.filled(sequence, valid)

    def end_copy(self):
        if self.copies:
            future, target, source, pairs = self.copies.pop(self.random.randrange(len(self.copies)))
            for to, origin in pairs:
                target.update({(to, at): source.get((origin, at)) for at in range(self.size)})
            future.set_result(None)

    def end_lease(self):
        if sequence := next(iter(self.scheduler.pinned), None):
            held = [self.memory[self.slot(sequence.blocks, at)] for at in range(len(sequence.tokens))]
            assert held == prefix_hashes(sequence.tokens)
            self.scheduler.remove(sequence)

    def step(self):
        if self.swap:
            self.swap.advance()
        if step := self.scheduler.schedule():
            assert 0 < len(step.tokens) <= self.rows and step.counts == sorted(step.counts, key=lambda n: n > 1)
            assert len(step.drawing) + len(step.scoring) <= self.seats
            for index, position in step.scoring:
                assert 0 <= position - step.starts[index] < step.counts[index]
                self.scored[step.sequences[index]].append(position)
            self.flights.append((step, [list(sequence.blocks) for sequence in step.sequences]))
        if len(self.flights) > (self.overlap and bool(step)):
            self.run(*self.flights.popleft())

    def run(self, step, tables):
        """A step touches memory at the last moment that it could."""
        tokens, last = iter(step.tokens), []
        for blocks, start, count in zip(tables, step.starts, step.counts, strict=True):
            for position in range(start, start + count):
                token = next(tokens)
                before = self.memory[self.slot(blocks, position - 1)] if position else 0
                value = hash((before, token if token >= 0 else self.drawn[-1 - token]))
                self.memory[self.slot(blocks, position)] = value
            last.append(value)
        if step.drawing:
            self.drawn = [last[index] % 13 for index in step.drawing]
        self.scheduler.complete(step, self.drawn if step.drawing else [])

    def check(self):
        holders = Counter(block for sequence in self.sequences for block in sequence.blocks)
        assert len(holders) == self.scheduler.pool.held
        for sequence in self.scheduler.running:
            held = [self.memory.get(self.slot(sequence.blocks, at)) for at in range(sequence.computed)]
            assert sequence.writers or held == prefix_hashes(sequence.tokens)[: sequence.computed]


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in range(0, 400, 100)], ids=str)
def test_no_leak_no_stall_and_no_wrong_token(seeds):
    preemptions = restored = 0
    for seed in seeds:
        world = World(seed)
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
        assert world.scheduler.pool.held == 0, f"seed {seed} leaks"
        assert all(sequence.tokens == tokens for sequence, tokens in world.expected.items()), f"seed {seed}"
        assert all(world.scored[sequence] == list(range(sequence.to_score)) for sequence in world.expected)
        preemptions += world.scheduler.preemptions
        while world.swap and (world.swap.advance() or world.copies):
            world.end_copy()
        if world.swap:
            assert world.scheduler.swapped.held == 0, f"seed {seed} leaks slots"
            restored += world.swap.restored_tokens
    assert preemptions > 20 and restored > 100


def test_a_long_prompt_is_chunked_beside_decoding_sequences():
    scheduler = Scheduler(BlockPool(100), 4, 8, 4, None)
    scheduler.add(short := Sequence("short", [1], 50, b"draw"))
    scheduler.add(long := Sequence("long", [1] * 30, 50, b"draw"))
    first, second = scheduler.schedule(), scheduler.schedule()
    assert (first.sequences, first.counts, first.drawing) == ([short, long], [1, 7], [0])
    assert (second.starts, second.tokens[0]) == ([1, 7], -1)


@pytest.mark.parametrize(
    ("rows", "decoding", "waiting", "taken"),
    [(16, 2, 3, 8), (16, 2, 2, 16), (16, 1, 9, 16), (15, 2, 3, 15)],
    ids=["crowded", "a seat for each", "few decode", "small steps"],
)
def test_steps_are_halved_while_the_queue_waits_for_seats(rows, decoding, waiting, taken):
    scheduler = Scheduler(BlockPool(100), 4, rows, 4, None)
    for _ in range(decoding):
        scheduler.add(Sequence("short", [1], 50, b"draw"))
    scheduler.schedule()
    for _ in range(waiting):
        scheduler.add(Sequence("long", [1] * 30, 50, b"draw"))
    assert sum(scheduler.schedule().counts) == taken


def test_a_lower_priority_goes_first_but_not_for_ever():
    scheduler, started = Scheduler(BlockPool(1), 4, 1, 1, None), []
    for name, priority in (("last", 2**31 - 1), ("patient", 1), ("urgent", -(2**31))):
        scheduler.add(Sequence(name, [1], 2, b"draw", priority=priority))
    for _ in range(3 * MOST_OVERTAKES):
        scheduler.add(Sequence("ordinary", [1], 2, b"draw"))
        started += [output.attempt for output in scheduler.complete(scheduler.schedule(), [5])]
    assert [started.index(name) for name in ("urgent", "last", "patient")] == [0, 64, 129]


def test_the_worst_priority_is_preempted_first():
    scheduler = Scheduler(BlockPool(2), 2, 8, 4, None)
    scheduler.add(old := Sequence("old", [1], 4, b"draw", priority=1))
    scheduler.complete(scheduler.schedule(), [5])
    scheduler.add(new := Sequence("new", [1, 1], 4, b"draw"))
    scheduler.complete(scheduler.schedule(), [5, 5])
    assert (scheduler.schedule().sequences, list(scheduler.waiting)) == ([new], [old])


def test_the_pool_evicts_the_least_recently_used_prefix_from_its_end():
    pool = BlockPool(4)
    for keys in ([b"a1", b"a2"], [b"b1", b"b2"]):
        blocks = pool.take([], 2)
        for block, key in zip(blocks, keys, strict=True):
            pool.publish(block, key)
        pool.release(blocks)
    pool.release(pool.take(pool.match([b"a1", b"a2"]), 0))
    pool.take([], 1)
    assert (len(pool.match([b"a1", b"a2"])), len(pool.match([b"b1", b"b2"]))) == (2, 1)


def test_a_demoted_prefix_goes_first_but_not_the_part_that_another_shares():
    scheduler, evicted = Scheduler(BlockPool(4), 1, 8, 4, b"root"), []
    for tokens in ([1, 2], [1, 3, 4]):
        scheduler.add(sequence := Sequence.kv_only("id", tokens))
        scheduler.complete(scheduler.schedule(), [])
        blocks = list(sequence.blocks)
        scheduler.remove(sequence)
    scheduler.pool.demote(blocks)
    scheduler.pool.watchers.append(evicted.append)
    scheduler.pool.take([], 4)
    assert [evicted.index(key) for key in sequence.keys] == [3, 1, 0] and not scheduler.pool._children


def test_block_keys_depend_on_the_model_and_the_prefix():
    chains = {(model, start): [] for model in "ab" for start in ((1, 2), (2, 1))}
    for (model, start), keys in chains.items():
        extend_keys(keys, root_key(model), [*start, 1, 2, 3], 5, 2)
    assert len({key for keys in chains.values() for key in keys}) == 8
