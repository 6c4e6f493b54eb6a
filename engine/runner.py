"""Runs steps on the device: packs them, pads them to a size that has a graph, and brings the results back."""

import bisect
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from batonserve.engine.scheduler import Step
from batonserve.kernels.backend import Event
from batonserve.kernels.draws import RESULT_WORDS
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.models.decoder import Decoder


@dataclass(frozen=True, slots=True)
class Flight:
    """A step that the device has been given."""

    step: Step
    done: Event
    results: Tensor

    def wait(self) -> np.ndarray:
        self.done.synchronize()
        return self.results.array[: len(self.step.drawing)]


def padded_sizes(least: int, most: int) -> list[int]:
    """Row counts from `least`, closely spaced where rows are few."""
    sizes = [1, 2, 4, 8, *range(16, 256, 16), *range(256, 1024, 64), *range(1024, 4096, 128), *range(4096, most, 256)]
    return [*(size for size in sizes if least <= size < most), most]


class Runner:
    def __init__(self, model: Decoder, kernels: Kernels, padded: bool) -> None:
        self.model = model
        self._kernels = kernels
        self._backend = backend = kernels.backend
        self._layout = layout = kernels.layout
        self._decode_sizes = padded_sizes(1, layout.max_seqs) if padded else []
        self._mixed_sizes = padded_sizes(16, layout.max_rows) if padded else []
        self._words = backend.zeros((layout.words,), "int32")
        self._results = backend.zeros((layout.max_seqs, RESULT_WORDS), "int32")
        # Two steps can be in flight, and each has host buffers of its own.
        self._staging = [
            (backend.pinned(self._words.shape, "int32"), backend.pinned(self._results.shape, "int32")) for _ in "ab"
        ]
        self._cache: list[Tensor] = []
        self._trunks: dict[tuple[int, bool], Callable[[], None]] = {}
        self._heads: dict[int, Callable[[], None]] = {}

    @property
    def graphs(self) -> int:
        return len(self._trunks) + len(self._heads)

    def warm_up(self, block_shape: tuple[int, ...]) -> None:
        """Run every padded size once on rows of padding, so that nothing compiles later. Needs no cache yet."""
        cache = [self._backend.zeros((1, *block_shape), self._kernels.dimensions.dtype)] * 2
        words, nothing = self._staging[0][0], np.empty(0, np.int64)
        for rows, mixed in self._trunk_sizes():
            self._layout.pack_rows(words.array, rows, [], nothing, nothing, [])
            self._backend.copy(self._words, words)
            self.model.trunk(self._layout.batch(self._words, rows, mixed), self._results, cache)
            self._backend.record().synchronize()
        for count in self._decode_sizes:
            self._head(count)
        self._backend.record().synchronize()

    def attach(self, cache: Tensor, capture: bool) -> None:
        self._cache = [cache[layer] for layer in range(len(cache))]
        if capture:
            record = self._backend.capture
            self._trunks = {size: record(functools.partial(self._trunk, *size)) for size in self._trunk_sizes()}
            self._heads = {count: record(functools.partial(self._head, count)) for count in self._decode_sizes}

    def launch(self, step: Step) -> Flight:
        self._staging.reverse()
        words, results = self._staging[0]
        starts, counts = np.array(step.starts), np.array(step.counts)
        mixed = step.counts[-1] > 1
        rows = _pad(len(step.tokens), self._mixed_sizes if mixed else self._decode_sizes)
        tables = [sequence.blocks.tobytes() for sequence in step.sequences]
        used = self._layout.pack_rows(words.array, rows, step.tokens, starts, counts, tables)
        if drawing := step.drawing:
            count = _pad(len(drawing), self._decode_sizes)
            options = [step.sequences[index].draw or b"" for index in drawing]
            self._layout.pack_draws(
                words.array, count, options, np.cumsum(counts)[drawing] - 1, (starts + counts)[drawing]
            )

        self._backend.copy(self._words[:used], words[:used])
        self._trunks[rows, mixed]() if self._trunks else self._trunk(rows, mixed)
        if drawing:
            self._heads[count]() if self._heads else self._head(count)
            self._backend.copy(results[:count], self._results[:count])
        return Flight(step, self._backend.record(), results)

    def _trunk_sizes(self) -> list[tuple[int, bool]]:
        return [(rows, False) for rows in self._decode_sizes] + [(rows, True) for rows in self._mixed_sizes]

    def _trunk(self, rows: int, mixed: bool) -> None:
        self.model.trunk(self._layout.batch(self._words, rows, mixed), self._results, self._cache)

    def _head(self, count: int) -> None:
        draws = self._layout.draws(self._words, count)
        self._kernels.sample(self.model.head(draws.rows), draws, self._results)


def _pad(rows: int, sizes: list[int]) -> int:
    return sizes[bisect.bisect_left(sizes, rows)] if sizes else rows
