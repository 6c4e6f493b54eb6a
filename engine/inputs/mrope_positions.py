"""Where a sequence's tokens are in time, height and width, for a RoPE in three dimensions."""

from collections.abc import Sequence

import numpy as np

from batonserve.messages import Image


def place(images: Sequence[Image], start: int, out: np.ndarray) -> None:
    """`out` is [3, a chunk's tokens], and comes with their positions on every axis.

    An image is one moment, with its tokens on a grid. It moves later text on by its longer side, not by its tokens.
    """
    stop, saved = start + out.shape[1], 0
    for image in images:
        if image.start < stop and start < image.stop:
            first, last = max(image.start, start), min(image.stop, stop)
            row, column = np.divmod(np.arange(first, last) - image.start, image.grid[1])
            out[:, first - start : last - start] = image.start - saved + np.stack([0 * row, row, column])
        saved += (saving := image.stop - image.start - max(image.grid))
        out[:, max(image.stop - start, 0) :] -= saving
