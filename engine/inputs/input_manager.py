"""Tells the scheduler how far each sequence's inputs are ready, and gives the device each step's row metadata."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

import numpy as np

from batonserve.engine.config import EngineConfig
from batonserve.engine.inputs.adapter_cache import AdapterCache, Resident
from batonserve.engine.inputs.adapter_reader import ArrangedAdapter
from batonserve.engine.inputs.encoder_cache import EncoderCache
from batonserve.engine.inputs.mrope_positions import place
from batonserve.engine.rank import Rank
from batonserve.engine.sequence import Sequence
from batonserve.engine.step import Step
from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend
from batonserve.kernels.tensor import Tensor
from batonserve.messages import Adapter
from batonserve.models.adapter_tables import EMBED_TOKENS, LM_HEAD
from batonserve.models.row_metadata import (
    ADAPTER_ARRAYS,
    EMBEDDING_SLOT,
    EMBEDDING_TABLE,
    FEATURE_ROW,
    HEAD_SLOT,
    HEAD_TABLE,
    HORIZON,
    IMAGE_ROW,
    PLACES,
    SLOT,
    TEXT_ROW,
    RowInput,
)

Given = TypeVar("Given")
Made = TypeVar("Made")


class InputManager:
    """Files are read on threads of its own. All else happens on the engine's."""

    def __init__(self, engine_config: EngineConfig, rank: Rank, backend: Backend, wake: Callable[[], None]) -> None:
        """`wake` is called from any thread when a file has been read."""
        model = rank.runner.model
        vision = model.config.vision
        settings = engine_config.settings
        assert model.row_metadata, "a model without row metadata has no further inputs"
        self._wake = wake
        self._failures: dict[Sequence, str] = {}
        self._rank = rank
        self._blank = model.row_metadata.blank
        self._row_inputs = model.config.row_inputs
        self._threads = ThreadPoolExecutor(2, "inputs")
        self._pending: set[Future[Any]] = set()
        self._staging = [backend.pinned(self._blank.shape, "int32") for _ in "ab"]  # two steps can be in flight
        self._device_is_blank = True
        self.adapters = self.features = None
        if model.adapters:
            table_slots = len(model.adapters.tables.store) if model.adapters.tables else 0
            read = partial(self._submit, self.read)
            self.adapters = AdapterCache(settings.max_loras, table_slots, read, self._upload)
            self._adapter_words = np.full((ADAPTER_ARRAYS, settings.max_loras + 1), -1, np.int32)
            """The metadata of a row whose adapter is in each slot, and last of a row that has none."""
        if vision and rank.encoder:
            room = int(settings.image_cache_gib * 2**30)
            self.features = EncoderCache(rank.encoder, vision.token, partial(self._submit, vision.pixels), room)

    def read(self, adapter: Adapter) -> ArrangedAdapter:
        """What its slots must hold. Any thread may call this."""
        slots = self._rank.runner.model.adapters
        if not slots:
            raise BatonError("It was started without --enable-lora.")
        return self._rank.adapter_reader.arrange(adapter, slots)

    def reach(self, sequence: Sequence) -> int:
        try:
            if sequence.adapter and not (self.adapters and self.adapters.hold(sequence, sequence.adapter)):
                return 0
            return self.features.reach(sequence) if self.features and sequence.images else sequence.limit
        except BatonError as error:
            self._failures[sequence] = str(error).rstrip(".")
            return 0

    def advance(self) -> bool:
        """True if the next step may find more within reach."""
        done = {read for read in self._pending if read.done()}
        self._pending -= done
        return bool(self.features and self.features.advance()) or bool(done or self._failures)

    def take_failures(self) -> dict[Sequence, str]:
        failures = self._failures
        self._failures = {}
        return failures

    def wait(self) -> bool:
        """Until a file has been read. False if none is awaited."""
        return bool(wait(self._pending, return_when=FIRST_COMPLETED).done)

    def write_row_metadata(self, step: Step) -> None:
        self._staging.reverse()
        metadata, rows = self._staging[0].array, len(step.tokens)
        metadata[:] = self._blank
        if self.adapters:
            holders = self.adapters.holders
            slots = [holders[sequence].slot if sequence.adapter else -1 for sequence in step.sequences]
            metadata[:ADAPTER_ARRAYS, :rows] = np.repeat(self._adapter_words[:, slots], step.counts, axis=1)
        firsts = np.cumsum(step.counts) - step.counts
        if len(metadata) > PLACES:
            metadata[TEXT_ROW, :rows] = np.arange(rows)
            metadata[PLACES:, :rows] = np.arange(rows) + np.repeat(step.starts - firsts, step.counts)
        features: list[np.ndarray] = []
        for chunk, sequence in enumerate(step.sequences):
            if sequence.images:
                first = firsts[chunk]
                ours = metadata[:, first : first + step.counts[chunk]]
                self._describe_images(sequence, step.starts[chunk], first, ours, features)
        if count := sum(map(len, features)):
            joined = np.empty((count, *features[0].shape[1:]), features[0].dtype)
            self._rank.share("features", count, Tensor.over(np.concatenate(features, out=joined)))
        is_blank = np.array_equal(metadata, self._blank)
        if not (is_blank and self._device_is_blank):
            self._rank.share("row_metadata", 0, self._staging[0])
        self._device_is_blank = is_blank

    def _describe_images(
        self, sequence: Sequence, start: int, first_row: int, metadata: np.ndarray, features: list[np.ndarray]
    ) -> None:
        """Fill in the `metadata` of a chunk that begins at position `start`, and add to the step's `features`."""
        assert self.features, "an engine without an encoder takes no images"
        count = metadata.shape[1]
        for places, values in self.features.rows(sequence, start, start + count):
            levels = values.shape[1]
            metadata[FEATURE_ROW, places] = (sum(map(len, features)) + np.arange(len(places))) * levels
            features.append(values)
        if RowInput.COORDINATES in self._row_inputs:
            place(sequence.images, start, metadata[PLACES:])
        for image in sequence.images:
            if image.bidirectional and image.start < start + count and start < image.stop:
                assert image.stop <= start + count, "no chunk ends inside a bidirectional image"
                metadata[HORIZON, max(image.start - start, 0) : image.stop - start] = image.stop - 1
            if RowInput.MODALITY in self._row_inputs and start <= image.stop:
                # The markers on either side use the images' experts too.
                span = slice(max(image.start - 1 - start, 0), image.stop + 1 - start)
                metadata[IMAGE_ROW, span] = np.arange(first_row, first_row + count)[span]
                metadata[TEXT_ROW, span] = -1

    def _upload(self, resident: Resident, arranged: ArrangedAdapter) -> None:
        self._rank.share("adapter", resident.slot, Tensor.over(arranged.factors))
        for name, slot in resident.tables.items():
            self._rank.share("table", slot, Tensor.over(arranged.tables[name]))
        words = self._adapter_words[:, resident.slot]
        words[SLOT] = resident.slot
        words[EMBEDDING_SLOT] = resident.slot if resident.traits.adapts_embedding else -1
        words[HEAD_SLOT] = resident.slot if resident.traits.adapts_head else -1
        words[EMBEDDING_TABLE] = resident.tables.get(EMBED_TOKENS, -1)
        words[HEAD_TABLE] = resident.tables.get(LM_HEAD, -1)

    def _submit(self, work: Callable[[Given], Made], given: Given) -> Future[Made]:
        self._pending.add(read := self._threads.submit(work, given))
        read.add_done_callback(lambda _: self._wake())
        return read
