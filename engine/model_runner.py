"""Runs steps on the device: packs them, pads them to a size that has a graph, and brings the results back."""

import bisect
import functools
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from batonserve.engine.cache.layout import CacheLayout
from batonserve.engine.rank_group import RankGroup
from batonserve.engine.sampling.logits_editor import LogitsEditor
from batonserve.engine.sampling.mode_scorer import Drawn, ModeScorer, ModeScores
from batonserve.engine.sequence import GeneratingSequence, KVSequence, PoolingSequence
from batonserve.engine.step import Step
from batonserve.kernels.backend import Event
from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.draws import RESULT_WORDS, pack_given
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.models.decoder import Decoder

PROGRESS_REPORTS = 4
"""For each large step whose KV is read as it comes."""
_NO_ROWS = np.empty(0, np.int64)

Size = TypeVar("Size")


class StepSize(NamedTuple):
    rows: int
    mixed: bool
    """Whether any sequence may have more than one."""


class _Staging(NamedTuple):
    """A step's buffers on the host."""

    words: Tensor
    results: Tensor


class HiddenStates(NamedTuple):
    """Some rows of a sequence's chunk, on the host."""

    sequence: PoolingSequence
    start: int
    """The position of the first."""
    rows: Tensor


@dataclass(slots=True)
class Flight:
    """A step that the device has been given. With logits processors it stops at its logits, until `process_logits`."""

    step: Step
    size: StepSize
    results: Tensor
    """A row for each draw, then one for each score and each check, then padding."""
    processed: list[tuple[int, GeneratingSequence]] = field(default_factory=list)
    """By their places among the results."""
    progress: list[tuple[int, Event]] = field(default_factory=list)
    """Once an event has passed, this many of the pool's levels have their KV."""
    done: Event | None = None
    grammar_errors: dict[int, str] = field(default_factory=dict)
    processed_results: Tensor | None = None
    """The draws from the edited logits, in the order of `processed`, if Mirostat needs them."""
    mode_scores: ModeScores | None = None
    hidden_states: Sequence[HiddenStates] = ()
    """Of a model that pools."""

    def wait(self) -> np.ndarray:
        assert self.done, "a step's logits are processed before it is waited for"
        self.done.synchronize()
        return self.results.array


def padded_sizes(least: int, most: int) -> list[int]:
    """Row counts from `least`, closely spaced where rows are few."""
    sizes = [1, 2, 4, 8, *range(16, 256, 16), *range(256, 1024, 64), *range(1024, 4096, 128), *range(4096, most, 256)]
    return [*(size for size in sizes if least <= size < most), most]


class ModelRunner:
    """It is warmed up before there is a cache, since the cache takes the memory that is left then."""

    def __init__(
        self, model: Decoder, kernels: Kernels, padded: bool, rank_group: RankGroup | None = None, draft_rows: int = 0
    ) -> None:
        self.model = model
        self._rank_group = rank_group or RankGroup()
        self._kernels = kernels
        self._backend = backend = kernels.backend
        self._layout = layout = kernels.layout
        self._decode_sizes = padded_sizes(1, layout.max_seqs) if padded else []
        self.mixed_sizes = padded_sizes(16, layout.max_rows) if padded else []
        self._words = backend.zeros((layout.words,), "int32")
        self.first_draft_row = 2 * layout.max_seqs
        self.results = backend.zeros((self.first_draft_row + draft_rows, RESULT_WORDS), "int32")
        """The rows of a step's draws, then the logits editor's, then those of a head's drafts."""
        self._editor = LogitsEditor(kernels, self.results[layout.max_seqs : self.first_draft_row])
        self._scorer = ModeScorer(kernels)
        # Two steps can be in flight, and each has host buffers of its own.
        self._staging = [
            _Staging(backend.pinned(self._words.shape, "int32"), backend.pinned(self.results.shape, "int32"))
            for _ in range(2)
        ]
        self._followed: deque[Event] = deque()
        self._caches: list[LayerCache] = []
        self._reported_levels: dict[int, int] = {}  # layers that have run: the pool's levels that they complete
        self._trunks: dict[StepSize, Callable[[], None]] = {}
        self._heads: dict[int, Callable[[], None]] = {}
        self._samplers: dict[int, Callable[[], None]] = {}

    @property
    def graphs(self) -> int:
        return len(self._trunks) + len(self._heads) + len(self._samplers)

    def warm_up(self) -> None:
        """Run every padded size once on rows of padding, so that nothing compiles later."""
        dimensions = self._kernels.dimensions
        block = self._backend.zeros((1, *dimensions.block_shape), dimensions.kv_dtype)
        for size in self.trunk_sizes():
            self._pack_padding(size)
            self._backend.copy(self._words, self._staging[0].words)
            self.model.rehearse(self.batch(size), self.results, LayerCache(block))
            self._backend.record().synchronize()
        self._warm_up_sampling()
        self._backend.record().synchronize()

    def warm_up_scorer(self) -> None:
        """Only a `logprobs_mode` other than the default needs its kernel, for the model's logits and edited ones."""
        self._editor.warm_up(self.model.logits, 1)
        self._scorer.warm_up(self._editor.drawn(1))
        self._sample(1)
        self._scorer.warm_up(self._drawn(1))
        self._backend.record().synchronize()

    def attach(self, caches: list[LayerCache], layout: CacheLayout, capture: bool) -> None:
        self._caches = caches
        self._reported_levels = _reported_levels(layout)
        if capture:
            record = self._backend.capture
            self._trunks = {size: record(functools.partial(self._trunk, size)) for size in self.trunk_sizes()}
            self._capture_sampling()

    def launch(self, step: Step, on_stored: Callable[[Step, int], None] | None = None) -> Flight:
        """If the device has no queue, `on_stored` hears at once what the flight's `progress` would tell later."""
        self._staging.reverse()
        words, results = self._staging[0]
        size = self._size(len(step.tokens), step.counts[-1] > 1)
        drawing = itertools.chain(enumerate(step.checking, step.first_check), enumerate(step.drawing))
        processed = [(place, row.sequence) for place, row in drawing if row.sequence.sampling.processors]
        processed.sort(key=lambda pair: not pair[1].sampling.filters)  # as the logits editor wants them
        used, draws = self._pack(words.array, step, size, processed)
        flight = Flight(step, size, results[:draws], processed, mode_scores=self._scorer.begin(step, processed))

        self._rank_group.announce(words.array[:used], size.rows, size.mixed, draws)
        reporting = functools.partial(self._report, flight, on_stored) if self._is_read_by_layers(step) else None
        self._run(words[:used], size, draws, reporting)
        if not processed:
            self._finish(flight)
        return flight

    def process_logits(self, flight: Flight) -> None:
        """Queue the rest of the step last launched. The tokens of the step before must be known by now."""
        if not flight.processed:
            return
        flight.grammar_errors = self._editor.draw(self.model.logits, flight.processed, flight.step)
        if flight.mode_scores:
            self._scorer.score_edited(flight.mode_scores, self._editor.drawn(len(flight.processed)))
        if any(sequence.sampling.mirostat for _, sequence in flight.processed):
            rows = slice(self._layout.max_seqs, self._layout.max_seqs + len(flight.processed))
            flight.processed_results = self._staging[0].results[rows]
            self._backend.copy(flight.processed_results, self.results[rows])
        self._finish(flight)

    def follow(self, words: np.ndarray, size: StepSize, draws: int) -> None:
        """Run this rank's part of a step that the first rank has packed."""
        if len(self._followed) == len(self._staging):
            self._followed.popleft().synchronize()
        self._staging.reverse()
        staged = self._staging[0].words[: len(words)]
        staged.array[:] = words
        self._run(staged, size, draws)
        self._followed.append(self._backend.record())

    def idle(self) -> None:
        """Take a step of padding, for other ranks that need this one's experts. No other step may be in flight."""
        size = self._size(0, mixed=False)
        used = self._pack_padding(size)
        self._run(self._staging[0].words[:used], size, draws=0)
        self._backend.record().synchronize()

    def trunk_sizes(self) -> list[StepSize]:
        decoding = [StepSize(rows, mixed=False) for rows in self._decode_sizes]
        return decoding + [StepSize(rows, mixed=True) for rows in self.mixed_sizes]

    def batch(self, size: StepSize) -> Batch:
        return self._layout.batch(self._words, size.rows, size.mixed)

    def _warm_up_sampling(self) -> None:
        for count in self._decode_sizes:
            self._head(count)
            self._sample(count)
        for count in self._decode_sizes or [1]:
            self._editor.warm_up(self.model.logits, count)

    def _capture_sampling(self) -> None:
        record = self._backend.capture
        self._heads = {count: record(functools.partial(self._head, count)) for count in self._decode_sizes}
        self._samplers = {count: record(functools.partial(self._sample, count)) for count in self._decode_sizes}

    def _size(self, rows: int, mixed: bool) -> StepSize:
        rows, mixed = self._rank_group.agree(rows, mixed)
        return StepSize(pad(rows, self.mixed_sizes if mixed else self._decode_sizes), mixed)

    def _pack(
        self, words: np.ndarray, step: Step, size: StepSize, processed: list[tuple[int, GeneratingSequence]]
    ) -> tuple[int, int]:
        """Gives the words used, and the padded count of rows whose logits are wanted."""
        starts = np.array(step.starts)
        counts = np.array(step.counts)
        used = self._layout.pack_rows(words, size.rows, step.tokens, starts, counts, step.tables())
        wanted = step.drawing + step.scoring + step.checking
        if not wanted:
            return used, 0

        options = [
            sequence.draw_at(position + 1) if sequence.sampling.trace else sequence.sampling.draw
            for sequence, _, position in step.drawing
        ]
        for place in step.forced:
            guess = step.guesses[place + 1]
            options[place] = pack_given(
                guess if guess < 0 else 1 + guess, step.drawing[place].sequence.sampling.logprobs
            )
        for sequence, _, position in step.scoring:
            options.append(pack_given(1 + sequence.tokens[position + 1], sequence.scores.alternatives))
        options += (row.sequence.draw_at(row.position + 1) for row in step.checking)
        for index, (place, sequence) in enumerate(processed):  # the logits editor draws, and this row scores its token
            options[place] = pack_given(-1 - self._layout.max_seqs - index, sequence.sampling.logprobs)
        positions = np.array([row.position for row in wanted])
        first_rows = np.cumsum(counts) - counts
        rows = (first_rows - starts)[[row.chunk for row in wanted]] + positions
        draws = pad(len(wanted), self._decode_sizes)
        self._layout.pack_draws(words, draws, options, rows, positions + 1)
        return used, draws

    def _pack_padding(self, size: StepSize) -> int:
        return self._layout.pack_rows(self._staging[0].words.array, size.rows, [], _NO_ROWS, _NO_ROWS, [])

    def _is_read_by_layers(self, step: Step) -> bool:
        """A graph has no events inside, and only a large step runs longer than it takes to launch without one."""
        if step.counts[-1] == 1 or 2 * len(step.tokens) < self._layout.max_rows:
            return False
        return any(isinstance(sequence, KVSequence) and sequence.by_layers for sequence in step.sequences)

    def _run(self, words: Tensor, size: StepSize, draws: int, on_layer: Callable[[int], None] | None = None) -> None:
        self._backend.copy(self._words[: len(words)], words)
        if self._decode_sizes and self._rank_group.group and self.model.ranks.shard.size > 1:
            self._rank_group.group.broadcast(self.results[: self._layout.max_seqs], 0)  # only the first rank draws
        if on_layer:
            self._trunk(size, on_layer)
        else:
            replay_or_run(self._trunks, self._trunk, size)
        if draws:
            replay_or_run(self._heads, self._head, draws)

    def _finish(self, flight: Flight) -> None:
        draws = len(flight.results)
        if draws:
            replay_or_run(self._samplers, self._sample, draws)
            self._backend.copy(flight.results, self.results[:draws])
        if flight.mode_scores:
            self._scorer.finish(flight.mode_scores, self._drawn(draws))
        flight.done = self._backend.record()

    def _report(self, flight: Flight, on_stored: Callable[[Step, int], None] | None, layers: int) -> None:
        levels = self._reported_levels.get(layers)
        if levels and on_stored:
            on_stored(flight.step, levels)
        elif levels:
            flight.progress.append((levels, self._backend.record()))

    def _trunk(self, size: StepSize, on_layer: Callable[[int], None] = lambda _: None) -> None:
        self.model.trunk(self.batch(size), self.results, self._caches, on_layer)

    def _head(self, count: int) -> None:
        self.model.head(self._layout.draws(self._words, count).rows)

    def _sample(self, count: int) -> None:
        self._kernels.sample(*self._drawn(count))

    def _drawn(self, count: int) -> Drawn:
        return Drawn(self.model.logits[:count], self._layout.draws(self._words, count), self.results)


def pad(rows: int, sizes: list[int]) -> int:
    return sizes[bisect.bisect_left(sizes, rows)] if sizes else rows


def replay_or_run(graphs: dict[Size, Callable[[], None]], eager: Callable[[Size], None], size: Size) -> None:
    """Where no graphs were captured, the work runs eagerly."""
    if graphs:
        graphs[size]()
    else:
        eager(size)


def _reported_levels(layout: CacheLayout) -> dict[int, int]:
    stride = -(-layout.depth // PROGRESS_REPORTS)
    layers = range(len(layout.places) + 1)
    return {
        next(count for count in layers if layout.levels_stored(count) >= levels): levels
        for levels in range(stride, layout.depth, stride)
    }
