"""Decides what each step computes. It has no phases and no tensors: computed tokens catch up with known tokens.

A step may be scheduled while the one before is in flight, its drawn tokens still unknown. Blocks return to the pool
only when nothing in flight writes to them, so whoever takes a block may fill it from any stream.

A drafted token is verified as if its step had been launched early: it is one more decoding row of its sequence, in the
same step as the row that draws its position. It counts if that row draws the same token.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator

from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.fair_share import FairShare
from batonserve.engine.sequence import GeneratingSequence, KVSequence, Sequence, State
from batonserve.engine.shared_prompts import SharedPrompts
from batonserve.engine.step import LogitsRow, Step
from batonserve.engine.step_builder import Chunk, Drafts, Reach, StepBuilder, whole_reach
from batonserve.engine.step_planner import StepPlan, StepPlanner
from batonserve.engine.waiting_queue import WaitingQueue, by_order
from batonserve.messages import Output
from batonserve.step_costs import Work

_MOST_PLANNED = 24
"""Of each API key's waiting sequences, those whose deadlines a step looks at, so that a long queue costs no more."""
_MOST_PASSED = 128
"""Sequences that wait for another's prefill, behind which a step still looks for prompts to begin."""


def _least_end(sequence: Sequence) -> int:
    """Of its next chunk."""
    image = sequence.image_cut_at(sequence.computed + 1)
    return image.stop if image else sequence.computed + 1


class Scheduler:
    def __init__(
        self, cache: KVCacheManager, max_rows: int, max_seqs: int, reach: Reach = whole_reach, prompt_rows: int = 0
    ) -> None:
        """A step in which nothing decodes may have `prompt_rows`, if those are more."""
        assert max_seqs <= max_rows, "every running sequence must be able to decode in every step"
        self.cache = cache
        self.waiting = WaitingQueue()
        self._fair_share = FairShare(self.waiting)
        self._shared_prompts = SharedPrompts(cache, self.waiting)
        self._lacks_room = False  # whether the last step could not admit the first that waits
        # The sequences in each other state, oldest first.
        self.restoring: dict[Sequence, None] = {}
        self.filling: dict[Sequence, None] = {}
        self.running: dict[Sequence, None] = {}
        self.pinned: dict[Sequence, None] = {}
        self.paused: set[Sequence] = set()
        """Running ones that get no more steps, so that their recurrent state stands still for a migration."""
        self.prefill_tokens = 0
        self.generated_tokens = 0
        self.preemptions = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._reach = reach
        self.max_rows = max_rows
        self.prompt_rows = max(prompt_rows, max_rows)
        self._further_rows = self.prompt_rows - max_rows
        self._max_seqs = max_seqs
        # Fixed here, because a simulation lowers both limits for each sequence that it parks.
        self._half_seats = max_seqs // 2
        self._spare_rows = max_rows // 2 if max_rows >= 4 * max_seqs else 0
        self._steps_in_flight = 0

    @property
    def free_seats(self) -> int:
        return self._max_seqs - len(self.running)

    # Sequences that come and go

    def add(self, sequence: Sequence) -> None:
        fits = self.cache.layout.most_blocks(sequence.limit - 1) <= self.cache.pool.total
        assert fits, "a sequence must fit the pool alone"
        self._fair_share.add(sequence)
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, in whatever state. One that is filling or restoring keeps its blocks until that ends."""
        self.waiting.discard(sequence)
        self.running.pop(sequence, None)
        self.pinned.pop(sequence, None)
        self.paused.discard(sequence)
        sequence.state = State.DONE
        if not sequence.writers:
            self._free(sequence)

    def lend(self, sequence: KVSequence) -> None:
        """Cut a sequence to what is cached, and pin that, ahead of the queue."""
        del sequence.tokens[self.cache.cached_tokens(sequence) :]
        if not self._start(sequence):  # there is no room to bring back the swap space's part
            del sequence.tokens[self.cache.resident_tokens(sequence) :]
            self._start(sequence)

    def start_at_once(self, sequence: KVSequence) -> None:
        """Give blocks to a sequence that only reads what is offered, ahead of the queue. Without room, it ends."""
        if not self._start(sequence):
            self.remove(sequence)

    def bequeath(self, sequence: Sequence, heir: KVSequence) -> None:
        """End a sequence, and lend `heir` its KV, up to a last block that is partly filled."""
        length = min(sequence.settled, len(heir.tokens)) if sequence.state is State.RUNNING else 0
        if length and heir.tokens[:length] == sequence.tokens[:length] and self.cache.holds(sequence, length):
            del heir.tokens[length:]
            self.cache.share(sequence, heir, length)
            heir.computed = length
            self._pin(heir)
        else:
            self.lend(heir)
        self.remove(sequence)

    def restored(self, sequence: Sequence) -> None:
        """Its blocks from the swap space and the disk have been copied."""
        del self.restoring[sequence]
        self.cache.restored(sequence)
        if not self._end_write(sequence):
            return
        if sequence.allocation.start == max(sequence.computed, sequence.offered):
            self._go_on(sequence)
        else:  # its blocks were chosen for an offer that has been withdrawn, or for files that were not read
            self._put_back(sequence)

    def withdraw_offer(self, sequence: Sequence) -> None:
        """Of one that is not filling yet. It will compute its own KV."""
        sequence.offered = 0

    def filled(self, sequence: Sequence, valid: bool) -> None:
        """Nothing writes to a filling sequence's blocks any more. Unless `valid`, it starts again, and computes."""
        del self.filling[sequence]
        length = sequence.offered
        sequence.offered = 0
        if not self._end_write(sequence):
            return
        self.waiting.reorder(sequence)
        if valid:
            sequence.computed = length
            self.cache.filled(sequence, length)
            self._go_on(sequence)
        else:
            self._put_back(sequence)

    # Steps

    def make_room(self, sequence: Sequence, drafted: int) -> int:
        """For how many drafted tokens a decoding sequence has blocks, after taking those that nobody is short of."""
        known = len(sequence.tokens)
        drafted = min(drafted, sequence.limit - known - 1)
        if self.cache.states:
            drafted = min(drafted, self.cache.states.most_drafted(sequence))
        if known + drafted > sequence.allocation.capacity:
            self._take_spare_blocks(sequence, known + drafted)
        return max(min(drafted, sequence.allocation.capacity - known), 0)

    def try_house(self, sequence: Sequence, beyond: int, longest: int) -> bool:
        """Whether it has blocks for so many tokens beyond those computed, after taking any that nobody is short of."""
        length = sequence.computed + beyond
        if sequence.allocation.capacity < length <= longest:
            self._take_spare_blocks(sequence, length)
        return length <= min(sequence.allocation.capacity, longest)

    def _take_spare_blocks(self, sequence: Sequence, length: int) -> None:
        """Extend it to `length`, unless that leaves the running sequences without their next blocks."""
        next_blocks = len(self.running) * len(self.cache.layout.groups)
        self.cache.try_extend(sequence, length, next_blocks)

    def hold(self, sequences: Iterable[Sequence]) -> None:
        """A head's drafts write to their blocks after their step has ended. Until `release`, that counts as a step."""
        self._steps_in_flight += 1
        for sequence in sequences:
            sequence.writers += 1

    def release(self, sequences: Iterable[Sequence]) -> None:
        self._steps_in_flight -= 1
        for sequence in sequences:
            self._end_write(sequence)

    def schedule(
        self,
        drafts: Drafts | None = None,
        now: float = 0.0,
        await_room: Callable[[], bool] = lambda: False,
        planner: StepPlanner | None = None,
    ) -> Step | None:
        """The next step, or None if there is nothing to do before a step, a read or a lease ends.

        `drafts` get the rows that are left. No step may be in flight then, and their step must end before the next.
        `await_room` is asked before a preemption. While it is true, those that lack a block wait, and the rest go on.
        Without a `planner`, prompts get all the rows that are left.
        """
        self._fair_share.pass_turns(now)
        self._shared_prompts.drop_finished()
        if self.waiting and (self._lacks_room or not self._has_seat()) and not self._make_way():
            return None
        self._lacks_room = False
        starved = self._grow(await_room)
        if starved is None:
            return None
        singles, ready, behind = self._sort_running(starved | self.paused)
        if not planner:
            singles += ((sequence, 1) for sequence in ready)
        builder = self._begin_step(singles, now, planner if ready or behind or self.waiting else None)
        if builder.plan:
            self._defer_late(ready + behind, builder, builder.plan)
            builder.begin_streams(sorted(ready, key=self.waiting.place), builder.plan)
        for sequence in self._prompts(behind, builder, now, admitting=not starved):
            builder.add_prompt(sequence)
        if drafts:
            builder.add_drafts(drafts, self.make_room)
        if builder.is_empty:
            return None
        step = builder.build(now)
        self.prefill_tokens += len(step.tokens) - len(step.drawing)
        self._steps_in_flight += 1
        self._fair_share.charge(step, behind)
        return step

    def complete(self, step: Step, drawn: list[int]) -> list[Output | None]:
        """Take in the oldest step in flight. For each of `drawn`, give an output, or None if it does not count."""
        self._steps_in_flight -= 1
        self.cache.end_step(step)
        for sequence, start, count in zip(step.sequences, step.starts, step.counts, strict=True):
            is_guess = start >= len(sequence.tokens)
            if self._end_write(sequence) and not is_guess:
                self._settle(sequence, start + count)
                if start + count == len(sequence.tokens) and isinstance(sequence, KVSequence):
                    del self.running[sequence]
                    self._pin(sequence)
        outputs: list[Output | None] = []
        for place, (row, token) in enumerate(zip(step.drawing, drawn, strict=True)):
            counts = row.sequence.state is not State.DONE
            if counts and place in step.guesses:
                counts = self._confirm(row, step.guesses[place])
            outputs.append(self._append(row.sequence, token) if counts else None)
        return outputs

    def _grow(self, await_room: Callable[[], bool]) -> set[Sequence] | None:
        """Give blocks to each sequence that has filled its last, and name those that must go without for now.

        None if all must wait for a step in flight.
        """
        short = (s for s in self.running if s.computed == s.allocation.capacity or s.images)
        ends = {s: end for s in short if s.allocation.capacity < (end := _least_end(s)) < s.limit}
        needs = {sequence: self.cache.lacking(sequence, end) for sequence, end in ends.items()}
        starved: set[Sequence] = set()
        while sum(needs.values()) > self.cache.pool.available:
            if self._steps_in_flight:
                return None
            if starved or await_room():
                last = max(needs, key=by_order)
                starved.add(last)
                del needs[last]
            elif self.pinned:
                self.remove(next(iter(self.pinned)))
            else:
                last = max(self.running, key=by_order)
                self._preempt(last)
                needs.pop(last, None)
        for sequence in needs:
            self.cache.extend(sequence, ends[sequence])
        return starved

    def _make_way(self) -> bool:
        """For one that waits, if another has far more than its share. False if that must wait for a step in flight."""
        holders = [sequence for sequence in itertools.chain(self.running, self.pinned) if sequence not in self.paused]
        claim = self._fair_share.find_claim(holders, for_seat=not self._has_seat())
        if not claim:
            return True
        claimant, victim = claim
        if not claimant.is_promoted:  # it may fit as things are, and only have been behind one that does not
            self.waiting.promote(claimant)
        elif victim.state is State.PINNED:
            self.remove(victim)
        elif self._steps_in_flight:
            return False
        else:
            self.waiting.demote(victim)  # or it would take its place back
            self._preempt(victim)
        return True

    def _sort_running(self, resting: set[Sequence]) -> tuple[list[Chunk], list[Sequence], list[Sequence]]:
        """Those that have one token to compute, those with which that begins a stream, and those further behind."""
        singles: list[Chunk] = []
        ready = []
        behind = []
        for sequence in self.running:
            known = len(sequence.tokens) + sequence.awaited
            if sequence in resting or not sequence.computed < known < sequence.limit:
                continue
            if known - sequence.computed > 1:
                behind.append(sequence)
            elif (sequence.adapter or sequence.images) and self._reach(sequence) <= sequence.computed:
                continue
            elif not sequence.awaited and sequence.is_future_stream:
                ready.append(sequence)
            else:
                singles.append((sequence, 1))
        return singles, ready, behind

    def _begin_step(self, singles: list[Chunk], now: float, planner: StepPlanner | None) -> StepBuilder:
        streams = self._decoding(singles) if planner else Work(len(singles))
        rows = self._step_rows() - len(singles) if streams.rows else self._step_rows() + self._further_rows
        plan = planner.plan(now, streams, int(streams.rows) + rows, self._steps_in_flight > 0) if planner else None
        return StepBuilder(self.cache, self._reach, self.running, singles, rows, self._max_seqs - len(singles), plan)

    def _decoding(self, singles: list[Chunk]) -> Work:
        return Work(len(singles), sum([sequence.computed for sequence, _ in singles]))

    def _defer_late(self, behind: list[Sequence], builder: StepBuilder, plan: StepPlan) -> None:
        waiting = [sequence for sequence in self.waiting.heads(_MOST_PLANNED) if not sequence.offered]
        prompts = sorted((sequence for sequence in behind + waiting if sequence.may_be_deferred), key=by_order)
        if self._fair_share.has_turns:  # it does not give way to the request whose streams make it late
            prompts = [sequence for sequence in prompts if not builder.is_owed_a_seat(sequence)]
        for sequence in plan.defer_late((sequence, self._expected_start(sequence)) for sequence in prompts):
            self.waiting.reorder(sequence)

    def _expected_start(self, sequence: Sequence) -> int:
        if sequence.state is State.RUNNING:
            return sequence.computed
        if sequence.expected_hit is None:
            sequence.expected_hit = self.cache.cached_tokens(sequence)
        return sequence.expected_hit

    def _step_rows(self) -> int:
        """While the queue waits for seats, faster prompts would not shorten it. Steps of half the size then spread
        them over steps that would otherwise only decode, and be bound by the weights' bandwidth.
        """
        crowded = self.free_seats <= self._half_seats and len(self.waiting) > self.free_seats
        return self.max_rows - self._spare_rows if crowded else self.max_rows

    def _prompts(self, behind: list[Sequence], builder: StepBuilder, now: float, admitting: bool) -> Iterator[Sequence]:
        """Those that are running and new ones, in their order, while the step has room."""
        place = self.waiting.place
        running = sorted(behind, key=place, reverse=True)
        passed: set[Sequence] = set()
        while builder.has_room:
            first = self.waiting.first_but(passed) if admitting and len(passed) < _MOST_PASSED else None
            if running and (not first or place(running[-1]) < place(first)):
                yield running.pop()
            elif not first:
                return
            elif self._has_seat() and self._shared_prompts.should_wait(first):
                passed.add(first)
            else:
                spare_blocks = builder.plan.growth_blocks(self.cache.layout) if builder.plan else 0
                admitting = self._admit(first, passed, now, spare_blocks)
                self._lacks_room = not admitting
                if first.state is State.RUNNING:
                    yield first

    def _settle(self, sequence: Sequence, length: int) -> None:
        sequence.settled = length
        self.cache.settle(sequence, length)

    def _confirm(self, row: LogitsRow, guess: int) -> bool:
        """A wrong guess's KV lies beyond what is computed, where nothing reads it."""
        sequence = row.sequence
        self.drafted_tokens += 1
        if sequence.tokens[row.position :] != [guess]:
            sequence.computed -= 1
            sequence.awaited -= 1
            return False
        self.accepted_tokens += 1
        self._settle(sequence, row.position + 1)
        return True

    def _append(self, sequence: GeneratingSequence, token: int) -> Output:
        output = Output(sequence.id, token, position=len(sequence.tokens))
        stops = sequence.sampling.stops_at(token, sequence.tokens)
        sequence.tokens.append(token)
        sequence.awaited -= 1
        self.generated_tokens += 1
        if stops or len(sequence.tokens) == sequence.limit:
            output.finish = "stop" if stops else "length"
            self.remove(sequence)
        return output

    # Changes of state

    def _has_seat(self) -> bool:
        return len(self.running) + len(self.filling) + len(self.restoring) < self._max_seqs

    def _admit(self, first: Sequence, passed: set[Sequence], now: float, spare_blocks: int) -> bool:
        """False if there is no seat for the first that waits, or no room beside the `spare_blocks`."""
        if not self._has_seat():
            return False
        stats = first.stats
        first_start = stats.cached_tokens is None
        if not self._start(first, spare_blocks):
            return False
        if first_start:
            stats.spent.queue = max(now - stats.arrived, 0)
        self.waiting.take(first, passed)
        return True

    def _start(self, sequence: Sequence, spare_blocks: int = 0) -> bool:
        cached = self.cache.allocate(sequence, spare_blocks)
        if cached is None:
            return False
        sequence.computed = cached
        if sequence.stats.cached_tokens is None:
            sequence.stats.cached_tokens = cached
        if sequence.allocation.awaits_restore:
            sequence.state = State.RESTORING
            sequence.writers += 1
            self.restoring[sequence] = None
        else:
            self._go_on(sequence)
        return True

    def _go_on(self, sequence: Sequence) -> None:
        """Its blocks hold what the cache had."""
        if sequence.offered > sequence.computed:
            sequence.state = State.FILLING
            sequence.writers += 1
            self.filling[sequence] = None
        elif isinstance(sequence, KVSequence) and sequence.computed == len(sequence.tokens):
            self._pin(sequence)
        else:
            sequence.state = State.RUNNING
            sequence.offered = 0
            sequence.settled = sequence.computed
            self.running[sequence] = None
            self._shared_prompts.started(sequence)

    def _pin(self, sequence: KVSequence) -> None:
        sequence.state = State.PINNED
        self.pinned[sequence] = None

    def _preempt(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self._fair_share.preempted(sequence)
        self._put_back(sequence)
        sequence.preemptions += 1
        self.preemptions += 1

    def _put_back(self, sequence: Sequence) -> None:
        """Its tokens stay, so it resumes like a new request, from whatever the cache still has."""
        self._free(sequence)
        sequence.state = State.WAITING
        self.waiting.put_back(sequence)

    def _end_write(self, sequence: Sequence) -> bool:
        """A step or a copy has ended. False if the sequence had before it."""
        sequence.writers -= 1
        if sequence.state is not State.DONE:
            return True
        if not sequence.writers:
            self._free(sequence)
        return False

    def _free(self, sequence: Sequence) -> None:
        self.cache.free(sequence)
        sequence.computed = 0
