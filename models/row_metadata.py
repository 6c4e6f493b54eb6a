"""What a step says of each row besides its token, for a decoder with adapters or images. Others have none of this."""

from enum import Flag, auto

import numpy as np

from batonserve.kernels.interface import Kernels

# The arrays, each with a word for every row. The first four hold -1 where they do not apply.
SLOT, FEATURE_ROW, TEXT_ROW, IMAGE_ROW, PLACES = range(5)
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
    def __init__(self, kernels: Kernels, inputs: RowInput, hidden: int) -> None:
        backend = kernels.backend
        rows = -(-kernels.dimensions.max_rows // 4) * 4
        self.blank = np.zeros((_count_arrays(inputs), rows), np.int32)
        self.blank[:PLACES] = -1
        self.words = backend.upload(self.blank.copy())
        self.slots = self.words[SLOT]
        """Of each row's adapter."""
        if RowInput.IMAGE_FEATURES in inputs:
            self.features = backend.zeros((rows, hidden), kernels.dimensions.dtype)
            self.feature_rows = self.words[FEATURE_ROW]
            """The row of `features` that stands in for the token's embedding."""
        if RowInput.MODALITY in inputs:
            self.text_rows = self.words[TEXT_ROW]
            self.image_rows = self.words[IMAGE_ROW]
            """A row has its own number in one of these two."""
        if RowInput.COORDINATES in inputs:
            self.coordinates = self.words[PLACES:]


def _count_arrays(inputs: RowInput) -> int:
    if inputs & (RowInput.MODALITY | RowInput.COORDINATES):
        return PLACES + _AXES
    return FEATURE_ROW + 1 if RowInput.IMAGE_FEATURES in inputs else SLOT + 1
