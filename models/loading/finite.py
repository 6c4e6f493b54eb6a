"""Refuses weights that are NaN or infinite, as they are stored or in the model's type."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.host_memory import thread_count
from batonserve.kernels.tensor import DType, convert

_BAND = 2**22
"""The values that are scanned at a time. With fewer, threads spend their time passing the GIL to each other."""
_BANDS_WORTH_THREADS = 4
_FLOAT8_NAN = 0x7F


def check_finite(name: str, array: np.ndarray, dtype: DType = "float32") -> None:
    """`array` is of any floating-point type, and is to be cast to `dtype`."""
    peak = np.array([_greatest_magnitude(array)], f"u{array.itemsize}").view(array.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        peak = convert(peak, "float32")
    if not np.isfinite(peak[0]):
        raise damaged(name, "a NaN" if np.isnan(peak[0]) else "an infinity")
    if not stays_finite(peak[0], dtype):
        wider = "bfloat16" if dtype == "float16" else "float32"
        raise BatonError(f"{name} has a value of magnitude {peak[0]:g}, too large for {dtype}. Use --dtype {wider}.")


def stays_finite(value: float, dtype: DType) -> bool:
    """Whether a float32 is finite, also once it is rounded to `dtype`."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = convert(convert(np.array([value], np.float32), dtype), "float32")
    return math.isfinite(value) and math.isfinite(rounded[0])


def check_float8(name: str, codes: np.ndarray) -> None:
    """E4M3 has a NaN of each sign, and no infinity."""
    if _greatest_magnitude(codes) == _FLOAT8_NAN:
        raise damaged(name, "a NaN")


def damaged(name: str, value: str) -> BatonError:
    return BatonError(f"{name} has {value}. The file is damaged, or the training diverged. Use another checkpoint.")


def _greatest_magnitude(array: np.ndarray) -> int:
    """Its bits. Without their signs, floats are ordered as their bits are, with infinity and then NaN at the top.

    Integer maxima need no temporary array and no cast, so this runs at the speed of memory.
    """

    def of_band(band: np.ndarray) -> int:
        positive = int(band.view(f"i{array.itemsize}").max(initial=0))
        negative = int(band.view(f"u{array.itemsize}").max(initial=0)) - sign_bit
        return max(positive, negative)

    sign_bit = 1 << 8 * array.itemsize - 1
    if array.size <= _BAND:
        return of_band(array)
    rows = array.T if array.strides[0] < array.strides[-1] else array
    bands = np.array_split(rows, -(-array.size // _BAND))
    if len(bands) < _BANDS_WORTH_THREADS:
        return max(map(of_band, bands))
    with ThreadPoolExecutor(thread_count()) as pool:
        return max(pool.map(of_band, bands))
