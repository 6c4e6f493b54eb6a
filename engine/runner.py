"""Runs steps on the device: packs them, pads them to a size that has a graph, and brings the results back."""

import bisect
import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from batonserve.engine.crew import Crew
from batonserve.engine.editor import Editor
from batonserve.engine.scheduler import Step
from batonserve.engine.sequence import Sequence
from batonserve.kernels.backend import Event
from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.draws import RESULT_WORDS, pack_given
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.models.decoder import Decoder

LAYER_GROUPS = 4


@dataclass(slots=True)
class Flight:
    """A step that the device has been given. One with steered rows stops at its logits, until `Runner.steer`."""

    step: Step
    results: Tensor
    """A row for each draw, then one for each score, then padding."""
    steered: list[tuple[int, Sequence]]
    marks: list[tuple[int, Event]]
    """Once an event has passed, this many layers have their KV."""
    done: Event | None = None
    failures: dict[int, str] = field(default_factory=dict)
    """By row, why a grammar could not go on."""
    steered_results: Tensor | None = None
    """The draws from the edited logits, in the order of `steered`, if Mirostat needs them."""

    def wait(self) -> np.ndarray:
        assert self.done, "a step is steered before it is waited for"
        self.done.synchronize()
        return self.results.array


def padded_sizes(least: int, most: int) -> list[int]:
    """Row counts from `least`, closely spaced where rows are few."""
    sizes = [1, 2, 4, 8, *range(16, 256, 16), *range(256, 1024, 64), *range(1024, 4096, 128), *range(4096, most, 256)]
    return [*(size for size in sizes if least <= size < most), most]


class Runner:
    def __init__(self, model: Decoder, kernels: Kernels, padded: bool, crew: Crew | None = None) -> None:
        self.model = model
        self.on_drawn: Callable[[Step, Batch, Tensor], None] | None = None
        """May queue work that belongs to a step, after its draws. It is given their results."""
        self._crew = crew or Crew()
        self._kernels = kernels
        self._backend = backend = kernels.backend
        self._layout = layout = kernels.layout
        self._decode_sizes = padded_sizes(1, layout.max_seqs) if padded else []
        self._mixed_sizes = padded_sizes(16, layout.max_rows) if padded else []
        self._words = backend.zeros((layout.words,), "int32")
        self._results = backend.zeros((2 * layout.max_seqs, RESULT_WORDS), "int32")  # the editor's rows come second
        self._editor = Editor(kernels, self._results[layout.max_seqs :])
        # Two steps can be in flight, and each has host buffers of its own.
        self._staging = [
            (backend.pinned(self._words.shape, "int32"), backend.pinned(self._results.shape, "int32")) for _ in "ab"
        ]
        self._launched = 0, False  # the last step's rows, and whether it is mixed
        self._followed: deque[Event] = deque()
        self._cache: list[LayerCache] = []
        self._trunks: dict[tuple[int, bool], Callable[[], None]] = {}
        self._heads: dict[int, Callable[[], None]] = {}
        self._samplers: dict[int, Callable[[], None]] = {}

    @property
    def graphs(self) -> int:
        return len(self._trunks) + len(self._heads) + len(self._samplers)

    def warm_up(self) -> None:
        """Run every padded size once on rows of padding, so that nothing compiles later. Needs no cache yet."""
        block = self._backend.zeros((1, *self._kernels.dimensions.block_shape), self._kernels.dimensions.kv_dtype)
        words, nothing = self._staging[0][0], np.empty(0, np.int64)
        for rows, mixed in self._trunk_sizes():
            self._layout.pack_rows(words.array, rows, [], nothing, nothing, [])
            self._backend.copy(self._words, words)
            self.model.rehearse(self._layout.batch(self._words, rows, mixed), self._results, LayerCache(block))
            self._backend.record().synchronize()
        for count in self._decode_sizes:
            self._head(count)
            self._sample(count)
        for count in self._decode_sizes or [1]:
            self._editor.warm_up(self.model.logits, count)
        self._backend.record().synchronize()

    def attach(self, cache: Tensor, capture: bool) -> None:
        self._cache = [LayerCache(cache[layer]) for layer in range(len(cache))]
        if capture:
            record = self._backend.capture
            self._trunks = {size: record(functools.partial(self._trunk, *size)) for size in self._trunk_sizes()}
            self._heads = {count: record(functools.partial(self._head, count)) for count in self._decode_sizes}
            self._samplers = {count: record(functools.partial(self._sample, count)) for count in self._decode_sizes}

    def launch(self, step: Step, stored: Callable[[Step, int], None] | None = None) -> Flight:
        """If the device has no queue, `stored` hears at once what the flight's marks would tell later."""
        self._staging.reverse()
        words, results = self._staging[0]
        starts, counts = np.array(step.starts), np.array(step.counts)
        rows, mixed = self._launched = self._size(len(step.tokens), step.counts[-1] > 1)
        tables = [sequence.blocks.tobytes() for sequence in step.sequences]
        used = self._layout.pack_rows(words.array, rows, step.tokens, starts, counts, tables)
        drawing = [step.sequences[index] for index in step.drawing]
        steered = [(row, sequence) for row, sequence in enumerate(drawing) if sequence.steering]
        steered.sort(key=lambda pair: not pair[1].shaper)  # as the editor wants them
        options = [sequence.draw or b"" for sequence in drawing]
        for index, (row, sequence) in enumerate(steered):
            options[row] = pack_given(-1 - self._layout.max_seqs - index, sequence.logprobs)
        owners, ends = list(step.drawing), (starts + counts)[step.drawing].tolist()
        for index, position in step.scoring:
            sequence = step.sequences[index]
            options.append(pack_given(1 + sequence.tokens[position + 1], sequence.prompt_logprobs))
            owners.append(index)
            ends.append(position + 1)
        if count := len(options) and _pad(len(options), self._decode_sizes):
            picked = (np.cumsum(counts) - counts - starts - 1)[owners] + ends
            self._layout.pack_draws(words.array, count, options, picked, np.array(ends))

        self._crew.announce(words.array[:used], rows, mixed, count)
        marks: list[tuple[int, Event]] = []
        # A graph has no events inside, and a step this large runs longer than it takes to launch without one.
        marked = mixed and 2 * len(step.tokens) >= self._layout.max_rows and any(s.by_layers for s in step.sequences)
        self._run(
            words[:used], rows, mixed, count, functools.partial(self._mark, step, marks, stored) if marked else None
        )
        flight = Flight(step, results[:count], steered, marks)
        if not steered:
            self._finish(flight)
        return flight

    def follow(self, words: np.ndarray, rows: int, mixed: bool, count: int) -> None:
        """Run this rank's part of a step that the gang's first has packed."""
        if len(self._followed) == len(self._staging):
            self._followed.popleft().synchronize()
        self._staging.reverse()
        (staged := self._staging[0][0][: len(words)]).array[:] = words
        self._run(staged, rows, mixed, count)
        self._followed.append(self._backend.record())

    def idle(self) -> None:
        """Take a step of padding, for other ranks that need this one's experts. No other step may be in flight."""
        (rows, mixed), words, nothing = self._size(0, False), self._staging[0][0], np.empty(0, np.int64)
        self._run(words[: self._layout.pack_rows(words.array, rows, [], nothing, nothing, [])], rows, mixed, 0)
        self._backend.record().synchronize()

    def steer(self, flight: Flight) -> None:
        """Queue the rest of the step last launched. The tokens of the step before must be known by now."""
        if flight.steered:
            flight.failures = self._editor.draw(self.model.logits, flight.steered, flight.step.guesses)
            if any(sequence.mirostat for _, sequence in flight.steered):
                rows = slice(self._layout.max_seqs, self._layout.max_seqs + len(flight.steered))
                flight.steered_results = self._staging[0][1][rows]
                self._backend.copy(flight.steered_results, self._results[rows])
            self._finish(flight)

    def _size(self, rows: int, mixed: bool) -> tuple[int, bool]:
        rows, mixed = self._crew.agree(rows, mixed)
        return _pad(rows, self._mixed_sizes if mixed else self._decode_sizes), mixed

    def _run(
        self, words: Tensor, rows: int, mixed: bool, count: int, stored: Callable[[int], None] | None = None
    ) -> None:
        self._backend.copy(self._words[: len(words)], words)
        if self._decode_sizes and (group := self._crew.group) and self.model.ranks.shard.size > 1:
            group.broadcast(self._results[: self._layout.max_seqs], 0)  # only the first rank drew the last tokens
        if stored:
            self._trunk(rows, mixed, stored)
        else:
            self._trunks[rows, mixed]() if self._trunks else self._trunk(rows, mixed)
        if count:
            self._heads[count]() if self._heads else self._head(count)

    def _finish(self, flight: Flight) -> None:
        if count := len(flight.results):
            self._samplers[count]() if self._samplers else self._sample(count)
            self._backend.copy(flight.results, self._results[:count])
        if self.on_drawn:
            self.on_drawn(flight.step, self._layout.batch(self._words, *self._launched), self._results)
        flight.done = self._backend.record()

    def _trunk_sizes(self) -> list[tuple[int, bool]]:
        return [(rows, False) for rows in self._decode_sizes] + [(rows, True) for rows in self._mixed_sizes]

    def _trunk(self, rows: int, mixed: bool, stored: Callable[[int], None] = lambda _: None) -> None:
        self.model.trunk(self._layout.batch(self._words, rows, mixed), self._results, self._cache, stored)

    def _mark(
        self, step: Step, marks: list[tuple[int, Event]], stored: Callable[[Step, int], None] | None, layers: int
    ) -> None:
        if layers < len(self._cache) and layers % -(-len(self._cache) // LAYER_GROUPS) == 0:
            stored(step, layers) if stored else marks.append((layers, self._backend.record()))

    def _head(self, count: int) -> None:
        self.model.head(self._layout.draws(self._words, count).rows)

    def _sample(self, count: int) -> None:
        self._kernels.sample(self.model.logits[:count], self._layout.draws(self._words, count), self._results)


def _pad(rows: int, sizes: list[int]) -> int:
    return sizes[bisect.bisect_left(sizes, rows)] if sizes else rows
