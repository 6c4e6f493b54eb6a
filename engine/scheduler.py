"""Decides what each step computes. It has no phases and no tensors: computed tokens catch up with known tokens.

A step may be scheduled while the one before is in flight, its drawn tokens still unknown. Blocks return to the pool
only when nothing in flight writes to them, so whoever takes a block may fill it from any stream.

A drafted token is verified as if its step had been launched early: it is one more decoding row of its sequence, in the
same step as the row that draws its position. It counts if that row draws the same token.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from batonserve.engine.blocks import BlockPool, extend_keys, salted_key
from batonserve.engine.sequence import Sequence, State
from batonserve.engine.waiting import Waiting, by_order
from batonserve.messages import Output


@dataclass(slots=True)
class Step:
    """Sequence `i` computes `counts[i]` tokens from position `starts[i]`. Those with one token come first."""

    sequences: list[Sequence] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    """As `Batch.tokens`."""
    drawing: list[int] = field(default_factory=list)
    """The sequences that reach their last known token and draw the next, by index."""
    scoring: list[tuple[int, int]] = field(default_factory=list)
    """(Sequence index, position) of each row that scores the known token after it."""
    guesses: dict[int, int] = field(default_factory=dict)
    """The drafted tokens, by their places among the drawing. Each follows the row of its sequence's token before."""


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        max_rows: int,
        max_seqs: int,
        cache_root: bytes | None,
        swapped: BlockPool | None = None,
    ) -> None:
        """With no `cache_root`, prefixes are not cached. `swapped` has the slots of the cache's second tier."""
        assert max_seqs <= max_rows, "every running sequence must be able to decode in every step"
        self.pool = pool
        self.swapped = swapped
        self.block_size = block_size
        self.waiting = Waiting()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.restoring: dict[Sequence, list[int]] = {}  # the slots of its next blocks
        self.filling: dict[Sequence, None] = {}
        self.pinned: dict[Sequence, None] = {}
        self.prefill_tokens = 0
        self.generated_tokens = 0
        self.preemptions = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self.now = 0.0
        """Set by whoever wants to know how long sequences wait. Nothing is decided by it."""
        self.await_room: Callable[[], bool] = lambda: False
        """Asked before a preemption. While it is true, the sequences that lack a block wait, and the others go on."""
        self.reach: Callable[[Sequence], int] = lambda sequence: sequence.limit
        """Asked of a running sequence that has images or an adapter: up to which position it can be computed now."""
        self._max_rows = max_rows
        self._max_seqs = max_seqs
        # Fixed here, because a simulation lowers both limits for each sequence that it parks.
        self._half_seats = max_seqs // 2
        self._spare_rows = max_rows // 2 if max_rows >= 4 * max_seqs else 0
        self._cache_root = cache_root
        self._steps_in_flight = 0

    def add(self, sequence: Sequence) -> None:
        assert self.blocks_for(sequence.limit - 1) <= self.pool.total, "a sequence must fit the pool alone"
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, in whatever state. One that is filling or restoring keeps its blocks until that ends."""
        self.waiting.discard(sequence)
        for queue in (self.running, self.pinned):
            queue.pop(sequence, None)
        sequence.state = State.DONE
        if not sequence.writers:
            self._release(sequence)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def cached_tokens(self, sequence: Sequence) -> int:
        return sum(map(len, self._match(sequence))) * self.block_size

    def forget(self, root: bytes | None = None) -> None:
        """Drop the prefix cache. With a `root`, keys start from that from now on."""
        self._cache_root = self._cache_root and (root or self._cache_root)
        for pool in filter(None, (self.pool, self.swapped)):
            pool.forget()

    def lend(self, sequence: Sequence) -> None:
        """Cut a sequence that only wants KV to what is cached, and pin that, ahead of the queue."""
        del sequence.tokens[self.cached_tokens(sequence) :]
        if not self._start(sequence):  # there is no room to bring back the second tier's part
            del sequence.tokens[len(self._match(sequence)[0]) * self.block_size :]
            self._start(sequence)

    def bequeath(self, sequence: Sequence, heir: Sequence) -> None:
        """End a sequence, and lend `heir` its KV, up to a last block that is partly filled."""
        length = min(sequence.settled, len(heir.tokens)) if sequence.state is State.RUNNING else 0
        if length and heir.tokens[:length] == sequence.tokens[:length]:
            del heir.tokens[length:]
            heir.blocks.extend(self.pool.take(sequence.blocks[: self.blocks_for(length)].tolist(), 0))
            heir.computed = length
            self._go_on(heir)
        else:
            self.lend(heir)
        self.remove(sequence)

    def restored(self, sequence: Sequence) -> None:
        slots = self.restoring.pop(sequence)
        assert self.swapped
        self.swapped.release(slots)
        self._written(sequence, sequence.computed + len(slots) * self.block_size)

    def filled(self, sequence: Sequence, valid: bool) -> None:
        """Nothing writes to a filling sequence's blocks any more. Unless `valid`, their KV is computed here."""
        del self.filling[sequence]
        offered, sequence.offered = sequence.offered, 0
        self._written(sequence, offered if valid else sequence.computed)

    @property
    def free_seats(self) -> int:
        return self._max_seqs - len(self.running)

    def make_room(self, sequence: Sequence, drafted: int) -> int:
        """For how many drafted tokens a decoding sequence has blocks, after taking those that nobody is short of."""
        drafted = min(drafted, sequence.limit - len(sequence.tokens) - 1)
        lacking = self.blocks_for(len(sequence.tokens) + drafted) - len(sequence.blocks)
        if 0 < lacking <= self.pool.available - len(self.running):
            sequence.blocks.extend(self.pool.take([], lacking))
        return max(min(drafted, len(sequence.blocks) * self.block_size - len(sequence.tokens)), 0)

    def schedule(self, drafts: Mapping[Sequence, list[int]] | None = None) -> Step | None:
        """The next step, or None if there is nothing to do before a step, a read or a lease ends.

        `drafts` get the rows that are left. No step may be in flight then, and their step must end before the next.
        """
        if (starved := self._grow()) is None:
            return None
        decoding: list[tuple[Sequence, int]] = []
        behind: list[Sequence] = []
        for sequence in (s for s in self.running if s not in starved) if starved else self.running:
            known = len(sequence.tokens) + sequence.awaited
            if known - sequence.computed > 1:
                behind.append(sequence)
            elif sequence.computed < known < sequence.limit and (
                not (sequence.adapter or sequence.images) or self.reach(sequence) > sequence.computed
            ):
                decoding.append((sequence, 1))

        chunks: list[tuple[Sequence, int]] = []
        budget, logits, queue = self._step_rows() - len(decoding), self._max_seqs - len(decoding), iter(behind)
        while budget and logits and (chosen := next(queue, None) or (None if starved else self._admit())):
            count = min(len(chosen.tokens) - chosen.computed, budget)
            if (chosen.adapter or chosen.images) and (count := min(count, self.reach(chosen) - chosen.computed)) <= 0:
                continue
            if chosen.scored < chosen.to_score:
                count = min(count, chosen.scored - chosen.computed + logits)
                logits -= max(chosen.computed + count - chosen.scored, 0)
            else:
                logits -= 1
            (chunks if count > 1 else decoding).append((chosen, count))
            budget -= count
        if drafts:
            plain, decoding, spare = decoding, [], min(budget, logits)
            for sequence, _ in plain:
                count = self.make_room(sequence, min(len(drafts[sequence]), spare)) if sequence in drafts else 0
                decoding += [(sequence, 1)] * (1 + count)
                spare -= count
        return self._launch(decoding + chunks, drafts or {}) if decoding or chunks else None

    def complete(self, step: Step, drawn: list[int]) -> list[Output | None]:
        """Take in the oldest step in flight. For each of `drawn`, give an output, or None if it does not count."""
        self._steps_in_flight -= 1
        for sequence, start, count in zip(step.sequences, step.starts, step.counts, strict=True):
            sequence.writers -= 1
            if sequence.state is State.DONE:
                if not sequence.writers:
                    self._release(sequence)
                continue
            if start < len(sequence.tokens):  # and else it is a guess
                self._settle(sequence, start + count)
            if sequence.draw is None and start + count == len(sequence.tokens):
                del self.running[sequence]
                sequence.state = State.PINNED
                self.pinned[sequence] = None
        return [
            self._append(step.sequences[index], token)
            if row not in step.guesses or self._confirm(step.sequences[index], step.starts[index], step.guesses[row])
            else None
            for row, (index, token) in enumerate(zip(step.drawing, drawn, strict=True))
        ]

    def _step_rows(self) -> int:
        """While the queue waits for seats, faster prompts would not shorten it. Steps of half the size then spread
        them over steps that would otherwise only decode, and be bound by the weights' bandwidth.
        """
        crowded = self.free_seats <= self._half_seats and len(self.waiting) > self.free_seats
        return self._max_rows - self._spare_rows * crowded

    def _settle(self, sequence: Sequence, length: int) -> None:
        sequence.settled = length
        if length >= (sequence.published + 1) * self.block_size:
            self._publish(sequence, length)

    def _confirm(self, sequence: Sequence, position: int, guess: int) -> bool:
        """A wrong guess's KV lies beyond what is computed, where nothing reads it."""
        if sequence.state is State.DONE:
            return False
        self.drafted_tokens += 1
        if right := sequence.tokens[position:] == [guess]:
            self.accepted_tokens += 1
            self._settle(sequence, position + 1)
        else:
            sequence.computed -= 1
            sequence.awaited -= 1
        return right

    def _launch(self, chunks: list[tuple[Sequence, int]], drafts: Mapping[Sequence, list[int]]) -> Step:
        step = Step()
        for index, (sequence, count) in enumerate(chunks):
            start = sequence.computed
            step.sequences.append(sequence)
            step.starts.append(start)
            step.counts.append(count)
            if not sequence.awaited:
                step.tokens += sequence.tokens[start : start + count]
            elif drafts:
                step.tokens.append(drafts[sequence][sequence.awaited - 1])
                step.guesses[len(step.drawing)] = step.tokens[-1]
            else:
                step.tokens.append(-1 - sequence.result_row)
            sequence.computed += count
            sequence.writers += 1
            if sequence.scored < sequence.to_score:
                positions = range(sequence.scored, min(sequence.computed, sequence.to_score))
                step.scoring += ((index, position) for position in positions)
                sequence.scored += len(positions)
            if sequence.draw is not None and sequence.computed >= len(sequence.tokens):
                sequence.awaited += 1
                sequence.result_row = len(step.drawing)
                step.drawing.append(index)
        self.prefill_tokens += len(step.tokens) - len(step.drawing)
        self._steps_in_flight += 1
        return step

    def _append(self, sequence: Sequence, token: int) -> Output | None:
        if sequence.state is State.DONE:
            return None
        sequence.awaited -= 1
        output = Output(sequence.id, token, position=len(sequence.tokens))
        stops = sequence.stops_at(token)
        sequence.tokens.append(token)
        self.generated_tokens += 1
        if stops or len(sequence.tokens) == sequence.limit:
            output.finish = "stop" if stops else "length"
            self.remove(sequence)
        return output

    def _grow(self) -> set[Sequence] | None:
        """Give a block to each sequence that has filled its last, and name those that must go without for now.

        None if all must wait for a step in flight.
        """
        size, starved = self.block_size, set[Sequence]()
        full = [s for s in self.running if s.computed == len(s.blocks) * size and s.computed + 1 < s.limit]
        while len(full) > self.pool.available:
            if self._steps_in_flight:
                return None
            if self.await_room():
                full.sort(key=by_order)
                full, starved = full[: self.pool.available], set(full[self.pool.available :])
            elif self.pinned:
                self.remove(next(iter(self.pinned)))
            elif (victim := self._preempt_last()) in full:
                full.remove(victim)
        for sequence in full:
            sequence.blocks.extend(self.pool.take([], 1))
        return starved

    def _preempt_last(self) -> Sequence:
        """Its tokens stay, so it resumes like a new request, from whatever the cache still has."""
        sequence = max(self.running, key=by_order)
        del self.running[sequence]
        self._release(sequence)
        sequence.state = State.WAITING
        self.waiting.put_back(sequence)
        sequence.preemptions += 1
        self.preemptions += 1
        return sequence

    def _admit(self) -> Sequence | None:
        """Start waiting sequences in order, each with blocks for all its known tokens, until one has work to run."""
        while self.waiting and len(self.running) + len(self.filling) + len(self.restoring) < self._max_seqs:
            if not self._start(self.waiting.first):
                break
            if (sequence := self.waiting.pop()).state is State.RUNNING:
                return sequence
        return None

    def _start(self, sequence: Sequence) -> bool:
        shared, slots = self._match(sequence)
        fresh = self.blocks_for(len(sequence.tokens)) - len(shared)
        if not self.pool.can_take(shared, fresh):
            return False
        sequence.blocks.extend(self.pool.take(shared, fresh))
        sequence.published, sequence.computed = len(shared), len(shared) * self.block_size
        if sequence.reused is None:
            sequence.reused = (len(shared) + len(slots)) * self.block_size
            sequence.spent.queue = max(self.now - sequence.arrived, 0)
        if self.swapped and slots:
            sequence.state = State.RESTORING
            sequence.writers += 1
            self.restoring[sequence] = self.swapped.take(slots, 0)
        else:
            self._go_on(sequence)
        return True

    def _written(self, sequence: Sequence, length: int) -> None:
        """A copy into its blocks has ended, and they hold the KV of this many tokens."""
        sequence.writers -= 1
        if sequence.state is State.DONE:
            self._release(sequence)
        else:
            sequence.computed = length
            self._publish(sequence, length)
            self._go_on(sequence)

    def _go_on(self, sequence: Sequence) -> None:
        if sequence.offered > sequence.computed:
            sequence.state = State.FILLING
            sequence.writers += 1
            self.filling[sequence] = None
        elif sequence.draw is None and sequence.computed == len(sequence.tokens):
            sequence.state = State.PINNED
            self.pinned[sequence] = None
        else:
            sequence.state, sequence.offered, sequence.settled = State.RUNNING, 0, sequence.computed
            self.running[sequence] = None

    def _match(self, sequence: Sequence) -> tuple[list[int], list[int]]:
        """The cached blocks of its longest prefix, and the second tier's slots that continue it."""
        keys = self._keys(sequence, sequence.reusable)
        shared = self.pool.match(keys)
        return shared, self.swapped.match(keys[len(shared) :]) if self.swapped else []

    def _publish(self, sequence: Sequence, length: int) -> None:
        keys = self._keys(sequence, length)
        for index in range(sequence.published, len(keys)):
            self.pool.publish(sequence.blocks[index], keys[index], keys[index - 1] if index else b"")
        sequence.published = length // self.block_size

    def _keys(self, sequence: Sequence, length: int) -> list[bytes]:
        if self._cache_root is None:
            return []
        root = b"" if sequence.keys else salted_key(self._cache_root, sequence.cache_salt, sequence.adapter)
        extend_keys(sequence.keys, root, sequence.tokens, length, self.block_size, sequence.images)
        return sequence.keys[: length // self.block_size]

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        sequence.computed = sequence.published = 0
