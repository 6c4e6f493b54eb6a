"""Decodes an image's file, for the ingress and the workers alike, and cuts it into patches."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_ASPECT_RATIO = 200
MAX_SCANS = 500
"""Each scan of a progressive JPEG is a pass over all its pixels, and may take only a few bytes of the file."""


class PictureError(ValueError):
    """Its message goes on from a name for the image."""


def decode(file: bytes, max_pixels: int | None = None) -> Image:
    """The first frame, upright and in RGB, with white behind whatever is transparent."""
    from PIL import Image, ImageOps

    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=FORMATS)
        width, height = image.size
        if max_pixels and width * height > max_pixels:
            raise PictureError(f"has {width} x {height} pixels, and --max-image-pixels is {max_pixels}")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise PictureError(f"has {width} x {height} pixels: one side is over {MAX_ASPECT_RATIO} times the other")
        if file.startswith(b"\xff\xd8") and file.count(b"\xff\xda") > MAX_SCANS:
            raise PictureError(f"is a JPEG of more than {MAX_SCANS} scans")
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except PictureError:
        raise
    except Image.UnidentifiedImageError:
        raise PictureError("is not a PNG, JPEG, WebP or GIF file, or its header is broken") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise PictureError(f"has more pixels than --max-image-pixels, which is {max_pixels}") from None
    except Exception as error:  # noqa: BLE001 - pillow's decoders raise errors of many kinds
        raise PictureError(f"is broken: {error!s:.200}") from None


def cut(tiles: np.ndarray, patch: int, merge: int) -> np.ndarray:
    """From [tiles, height, width, 3] to [tiles, rows, columns, merge * merge, 3 * patch * patch].

    The patches that become one token lie together, so that merging them later moves nothing.
    """
    side = patch * merge
    count, rows, columns = len(tiles), tiles.shape[1] // side, tiles.shape[2] // side
    split = tiles[:, : rows * side, : columns * side].reshape(count, rows, merge, patch, columns, merge, patch, 3)
    return split.transpose(0, 1, 4, 2, 5, 7, 3, 6).reshape(count, rows, columns, merge**2, 3 * patch**2)


def places(rows: int, columns: int, merge: int) -> np.ndarray:
    """Each patch's row and column, in the order of `cut`."""
    row, column, down, across = np.indices((rows, columns, merge, merge)).reshape(4, -1)
    return np.stack([row * merge + down, column * merge + across], 1)
