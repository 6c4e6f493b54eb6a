"""Tells the scheduler how far each sequence's inputs are ready, and gives the device each step's row metadata."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

import numpy as np

from batonserve.engine.config import EngineConfig
from batonserve.engine.inputs.adapter_cache import AdapterCache
from batonserve.engine.inputs.encoder_cache import EncoderCache
from batonserve.engine.inputs.mrope_positions import place
from batonserve.engine.rank import Rank
from batonserve.engine.sequence import Sequence
from batonserve.engine.step import Step
from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend
from batonserve.kernels.tensor import Tensor
from batonserve.messages import Adapter
from batonserve.models.loading.peft import read_adapter
from batonserve.models.row_metadata import FEATURE_ROW, HORIZON, IMAGE_ROW, PLACES, SLOT, TEXT_ROW, RowInput

Given = TypeVar("Given")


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
        self._engine_config, self._rank, self._blank = engine_config, rank, model.row_metadata.blank
        self._row_inputs = model.config.row_inputs
        self._threads = ThreadPoolExecutor(2, "inputs")
        self._pending: set[Future[np.ndarray]] = set()
        self._staging = [backend.pinned(self._blank.shape, "int32") for _ in "ab"]  # two steps can be in flight
        self._device_is_blank = True
        self.adapters = self.features = None
        if model.adapters:
            self.adapters = AdapterCache(settings.max_loras, partial(self._submit, self.read), self._upload)
        if vision and rank.encoder:
            room = int(settings.image_cache_gib * 2**30)
            self.features = EncoderCache(rank.encoder, vision.token, partial(self._submit, vision.pixels), room)

    def read(self, adapter: Adapter) -> np.ndarray:
        """What its slot must hold. Any thread may call this."""
        slots = self._rank.runner.model.adapters
        if not slots:
            raise BatonError("It was started without --enable-lora.")
        factors, digest = read_adapter(
            adapter.folder, self._engine_config.source.config, self._engine_config.settings.max_lora_rank
        )
        if digest != adapter.digest:
            raise BatonError(f"The adapter in {adapter.folder} has changed since it was loaded. Load it again.")
        return slots.arrange(factors)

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
            metadata[SLOT, :rows] = np.repeat([self.adapters.holders.get(s, -1) for s in step.sequences], step.counts)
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

    def _upload(self, slot: int, values: np.ndarray) -> None:
        self._rank.share("adapter", slot, Tensor.over(values))

    def _submit(self, work: Callable[[Given], np.ndarray], given: Given) -> Future[np.ndarray]:
        self._pending.add(read := self._threads.submit(work, given))
        read.add_done_callback(lambda _: self._wake())
        return read
