"""What a step says of each row besides its token, for a decoder with adapters or images. Others have none of this."""

import numpy as np

from batonserve.kernels.batch import Turns
from batonserve.kernels.interface import Kernels
from batonserve.models.config import ModelConfig

# The arrays, each with a word for every row. The first four hold -1 where they do not apply.
SLOT, FEATURE_ROW, TEXT_ROW, IMAGE_ROW, PLACES = range(5)
_AXES = 3


class Marks:
    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        backend, dtype = kernels.backend, kernels.dimensions.dtype
        rows = -(-kernels.dimensions.max_rows // 4) * 4
        arrays = PLACES + _AXES if config.rope_axes or config.image_experts else 2 if config.vision else 1
        self.blank = np.zeros((arrays, rows), np.int32)
        self.blank[:PLACES] = -1
        self.words = words = backend.upload(self.blank.copy())
        self.slots = words[SLOT]
        """Of each row's adapter."""
        self.turns = (
            Turns(words[PLACES:], backend.upload(np.array(config.rope_axes, np.int32))) if config.rope_axes else None
        )
        if config.vision:
            self.features = backend.zeros((rows, config.hidden), dtype)
            self.feature_rows = words[FEATURE_ROW]
            """The row of `features` that stands in for the token's embedding."""
        if config.image_experts:
            self.text_rows, self.image_rows = words[TEXT_ROW], words[IMAGE_ROW]
            """A row's own number, in the array of the experts that it uses."""
            self.aside = backend.zeros((rows + 64, config.hidden), dtype)  # ranks round their shares of rows up
