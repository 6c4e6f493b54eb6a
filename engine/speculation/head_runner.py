"""Runs a head behind each of the model's steps, with no word from the host in between.

The head's KV needs the model's hidden states, which are not kept, so every step stores it. Then the device finds how
far each draft was right, and drafts the next. Those tokens stay there for the next step to read, so the host takes in
one step and launches the next while the head drafts. A step's inputs for all this are one buffer of words:

    each row's next token | guesses | plans | the passes' batch
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from batonserve.engine.model_runner import ModelRunner, StepSize, pad, padded_sizes, replay_or_run
from batonserve.engine.rank_group import RankGroup
from batonserve.engine.sequence import KVSequence
from batonserve.engine.step import Step
from batonserve.kernels import drafting
from batonserve.kernels.backend import Event
from batonserve.kernels.batch import Batch, LayerCache, aligned
from batonserve.kernels.drafting import NO_GUESS, PLAN_WORDS, Pass
from batonserve.kernels.drafting_sets import drafting_kernels
from batonserve.kernels.draws import LOGPROBS, RESULT_WORDS, TOKEN
from batonserve.models.heads.head import Head


class Round(NamedTuple):
    """The shape of a head's work behind one step."""

    size: StepSize
    drafting: int
    """Sequences, with padding."""
    depth: int


class HeadRunner:
    def __init__(self, head: Head, runner: ModelRunner, most: int, padded: bool, rank_group: RankGroup) -> None:
        """A draft has at `most` so many tokens."""
        self.head = head
        self._runner = runner
        self._most = most
        self._rank_group = rank_group
        self._backend = backend = head.kernels.backend
        self._kernels = drafting_kernels(head.kernels)
        self._layout = layout = replace(head.kernels.layout, groups=1, state_blocks=0, decode_tokens=1)
        self._counts = padded_sizes(1, head.max_drafting) if padded else []
        self._guesses_at = aligned(layout.max_rows)
        self._plans_at = self._guesses_at + aligned(layout.max_seqs + 1)
        self._batch_at = self._plans_at + aligned(head.max_drafting * PLAN_WORDS)
        self._words = backend.zeros((self._batch_at + layout.words,), "int32")
        self._drawn = backend.zeros((head.max_drafting, RESULT_WORDS), "int32")
        self._drafts = runner.results[runner.first_draft_row :]
        # A round is packed only after the step before has ended, so one of each is enough on the host.
        self._host_words = backend.pinned(self._words.shape, "int32")
        self._host_drafts = backend.pinned(self._drafts.shape, "int32")
        self._queued = backend.record()
        self._extensions: dict[StepSize, Callable[[], None]] = {}
        self._acceptances: dict[int, Callable[[], None]] = {}
        self._passes: dict[int, Callable[[], None]] = {}

    @property
    def graphs(self) -> int:
        return len(self._extensions) + len(self._acceptances) + len(self._passes)

    def warm_up(self) -> None:
        """As `ModelRunner.warm_up`."""
        dimensions = self.head.kernels.dimensions
        self._cache = LayerCache(self._backend.zeros((1, *dimensions.block_shape), dimensions.kv_dtype))
        for size in self._runner.trunk_sizes():
            self._upload_padding(size.rows)
            self._extend(self._layout.batch(self._words[self._batch_at :], size.rows, size.mixed))
            self._backend.record().synchronize()
        for count in self._counts:
            self._upload_padding(count)
            self._accept(count)
            self._draft(count)
            self._backend.record().synchronize()

    def attach(self, cache: LayerCache, capture: bool) -> None:
        shape = len(cache.blocks), *self.head.kernels.dimensions.block_shape  # a head may cut the same bytes otherwise
        self._cache = replace(cache, blocks=cache.blocks.view(shape))
        if capture:
            record = self._backend.capture
            self._extensions = {
                size: record(functools.partial(self._extend_step, size)) for size in self._runner.trunk_sizes()
            }
            self._acceptances = {count: record(functools.partial(self._accept, count)) for count in self._counts}
            self._passes = {count: record(functools.partial(self._draft, count)) for count in self._counts}

    def launch(self, step: Step, size: StepSize, places: list[int], depth: int) -> Event:
        """Behind the draws of a step whose guesses are known. The event passes when the step's KV is whole.

        It drafts for the sequences that first draw at these `places`. They need blocks up to their last draft.
        """
        words = self._host_words.array
        work = Round(size, pad(len(places), self._counts) if places else 0, depth)
        first_rows = np.cumsum(step.counts) - step.counts
        _pack_next_tokens(words[: size.rows], step, first_rows)
        used = self._pack_drafting(step, first_rows, places, work) if places else size.rows
        self._rank_group.announce_round(words[:used], size.rows, size.mixed, work.drafting, depth)
        return self._run(used, work)

    def follow(self, words: np.ndarray, work: Round) -> None:
        """Run this rank's part of a round that the first rank has packed."""
        self._queued.synchronize()
        self._host_words.array[: len(words)] = words
        self._run(len(words), work)

    def reference(self, index: int, depth: int) -> int:
        """Stands for a draft of the last round's `index`th sequence among the next step's tokens."""
        return -1 - (self._runner.first_draft_row + index * self._most + depth)

    def wait(self) -> None:
        """Until the last round has ended."""
        self._queued.synchronize()

    def token(self, reference: int) -> int:
        """After `wait`."""
        return int(self._host_drafts.array[-1 - reference - self._runner.first_draft_row, TOKEN])

    def _pack_drafting(self, step: Step, first_rows: np.ndarray, places: list[int], work: Round) -> int:
        """Gives the words used."""
        words = self._host_words.array
        guesses = words[self._guesses_at : self._plans_at]
        guesses[:] = NO_GUESS
        guesses[list(step.guesses)] = list(step.guesses.values())

        firsts = [step.drawing[place] for place in places]
        sequences = [row.sequence for row in firsts]
        furthest = np.array([sequence.computed + work.depth - 2 for sequence in sequences])
        plans = words[self._plans_at :][: work.drafting * PLAN_WORDS].reshape(-1, PLAN_WORDS)
        plans[len(places) :] = 0
        plans = plans[: len(places)]
        plans[:, drafting.PLACE] = places
        plans[:, drafting.ROW] = [first_rows[row.chunk] + step.counts[row.chunk] - 1 for row in firsts]
        plans[:, drafting.POSITION] = [row.position for row in firsts]
        plans[:, drafting.SEGMENTS] = furthest // self._layout.segment + 1
        plans[:, drafting.NEXT_DRAFT] = np.arange(len(places)) * self._most

        batch = words[self._batch_at :]
        zeros = np.zeros(len(places), np.int64)
        tables = [sequence.allocation.tables[self._cache.group].blocks.tobytes() for sequence in sequences]
        used = self._layout.pack_rows(batch, work.drafting, zeros.tolist(), furthest, zeros + 1, tables)
        self._layout.pack_draws(batch, work.drafting, [sequence.sampling.draw for sequence in sequences], zeros, zeros)
        self._layout.draws(self._host_words[self._batch_at :], work.drafting).options.array[:, LOGPROBS] = -1
        return self._batch_at + used

    def _upload_padding(self, rows: int) -> None:
        batch = self._host_words.array[self._batch_at :]
        nothing = np.empty(0, np.int64)
        self._layout.pack_rows(batch, rows, [], nothing, nothing, [])
        self._layout.pack_draws(batch, min(rows, self.head.max_drafting), [], nothing, nothing)
        self._backend.copy(self._words, self._host_words)

    def _run(self, used: int, work: Round) -> Event:
        self._backend.copy(self._words[:used], self._host_words[:used])
        if self._rank_group.group and self.head.ranks.shard.size > 1:
            self._rank_group.group.broadcast(self._runner.results[: self._layout.max_seqs], 0)  # the first rank drew
        replay_or_run(self._extensions, self._extend_step, work.size)
        self._queued = stored = self._backend.record()
        if work.drafting:
            replay_or_run(self._acceptances, self._accept, work.drafting)
            for _ in range(work.depth):
                replay_or_run(self._passes, self._draft, work.drafting)
            rows = work.drafting * self._most
            self._backend.copy(self._host_drafts[:rows], self._drafts[:rows])
            self._queued = self._backend.record()
        return stored

    def _extend_step(self, size: StepSize) -> None:
        self._extend(self._runner.batch(size).for_group(self._cache.group))

    def _extend(self, batch: Batch) -> None:
        self.head.extend(replace(batch, tokens=self._words[: len(batch.tokens)]), self._runner.results, self._cache)
        self.head.ranks.meet()

    def _accept(self, count: int) -> None:
        self._kernels.accept(self._runner.results, self._words[self._guesses_at :], self._pass(count))

    def _draft(self, count: int) -> None:
        """Every rank draws, and from the same logits."""
        this = self._pass(count)
        logits = self.head.draft(this.batch, self._runner.results, this.draws.rows, self._cache)
        self.head.kernels.sample(logits, this.draws, self._drawn)
        self._kernels.advance(self._drawn, self._drafts, this)

    def _pass(self, count: int) -> Pass:
        words = self._words[self._batch_at :]
        plans = self._words[self._plans_at :].view((count, PLAN_WORDS))
        return Pass(plans, self._layout.batch(words, count, mixed=False), self._layout.draws(words, count))


def _pack_next_tokens(out: np.ndarray, step: Step, first_rows: np.ndarray) -> None:
    """As `Batch.tokens`, where a row that draws is followed by the token that it draws."""
    last_rows = first_rows + step.counts - 1
    drawing = [row.chunk for row in step.drawing]
    out[: len(step.tokens) - 1] = step.tokens[1:]
    out[len(step.tokens) - 1 :] = 0
    out[last_rows[drawing]] = -1 - np.arange(len(drawing))
    for chunk in set(range(len(last_rows))).difference(drawing):
        sequence = step.sequences[chunk]
        end = step.starts[chunk] + step.counts[chunk]
        if isinstance(sequence, KVSequence) and end == len(sequence.tokens):
            out[last_rows[chunk]] = sequence.next_token
        else:
            out[last_rows[chunk]] = sequence.tokens[end]
