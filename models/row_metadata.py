"""What a step says of each row besides its token, for a decoder with adapters or images. Others have none of this."""

from enum import Flag, auto

import numpy as np

from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.models.vision.interface import Vision

# The arrays, each with a word for every row. Those before PLACES hold -1 where they do not apply.
ADAPTER_ARRAYS = 5
SLOT, EMBEDDING_SLOT, HEAD_SLOT, EMBEDDING_TABLE, HEAD_TABLE = range(ADAPTER_ARRAYS)
"""The slot of the row's adapter, the same if that has factors at either end, and the slots of its whole tables."""
FEATURE_ROW, HORIZON, TEXT_ROW, IMAGE_ROW, PLACES = range(ADAPTER_ARRAYS, ADAPTER_ARRAYS + 5)
_AXES = 3


class RowInput(Flag):
    """What a model needs to be told of each row."""

    NONE = 0
    IMAGE_FEATURES = auto()
    MODALITY = auto()
    """Whether it is of the text or of an image."""
    COORDINATES = auto()
    """Its place in time, height and width."""


class RowMetadata:
    def __init__(self, kernels: Kernels, inputs: RowInput, hidden: int, vision: Vision | None) -> None:
        backend = kernels.backend
        rows = -(-kernels.dimensions.max_rows // 4) * 4
        self.blank = np.zeros((_count_arrays(inputs), rows), np.int32)
        self.blank[:PLACES] = -1
        self.words = backend.upload(self.blank.copy())
        self.slots = self.words[SLOT]
        """Of each row's adapter."""
        self.horizons = self.words[HORIZON] if vision and vision.bidirectional_tokens else None
        """As `Batch.horizons`."""
        if vision:
            self.features = backend.zeros((rows, vision.levels, hidden), kernels.dimensions.dtype)
            self.feature_rows = self.words[FEATURE_ROW]
            """Where the token's features are in each `feature_level`."""
        if RowInput.MODALITY in inputs:
            self.text_rows = self.words[TEXT_ROW]
            self.image_rows = self.words[IMAGE_ROW]
            """A row has its own number in one of these two."""
        if RowInput.COORDINATES in inputs:
            self.coordinates = self.words[PLACES:]

    def feature_level(self, level: int) -> Tensor:
        """A token's levels are consecutive rows, so one index serves for all."""
        rows, levels, hidden = self.features.shape
        return self.features.view((rows * levels, hidden))[level:]


def _count_arrays(inputs: RowInput) -> int:
    if inputs & (RowInput.MODALITY | RowInput.COORDINATES):
        return PLACES + _AXES
    return HORIZON + 1 if RowInput.IMAGE_FEATURES in inputs else ADAPTER_ARRAYS
