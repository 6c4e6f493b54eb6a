"""The floats of 8 and 4 bits, on the host. numpy has none of them, so arrays hold their bits, a byte for each."""

import numpy as np

_E2M1_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
E2M1 = np.concatenate([_E2M1_SIZES, -_E2M1_SIZES])
"""What each 4-bit code stands for."""
E8M0_NAN = 255


def _e4m3_values() -> np.ndarray:
    exponents, mantissas = np.divmod(np.arange(128), 8)
    sizes = np.where(exponents, (8 + mantissas) * 2.0 ** (exponents - 10), mantissas * 2.0**-9)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E4M3 = _e4m3_values()
"""What each FP8 code stands for."""


def to_float4(values: np.ndarray) -> np.ndarray:
    """The nearest E2M1 codes. A tie goes to the even one, and what is beyond 6 becomes 6."""
    size = np.abs(values)
    codes = np.signbit(values).view(np.uint8) << 3
    for code in range(1, len(_E2M1_SIZES)):
        halfway = (_E2M1_SIZES[code - 1] + _E2M1_SIZES[code]) / 2
        codes += size > halfway if code % 2 else size >= halfway
    return codes


def to_float8(values: np.ndarray) -> np.ndarray:
    """The bits of the nearest E4M3 values, for float32 ones in its range."""
    size = np.abs(values)
    bits = size.view(np.int32)
    normal = np.minimum((bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3), 0x7E)
    codes = np.where(size < 2.0**-6, np.rint(size * 512).astype(np.int32), normal).astype(np.uint8)
    return codes | np.signbit(values).view(np.uint8) << 7


def from_e8m0(exponents: np.ndarray) -> np.ndarray:
    """An E8M0 byte is a float32's exponent alone. The least, 2^-127, is taken for 0."""
    return (exponents.astype(np.uint32) << 23).view(np.float32)


def to_e8m0(powers_of_two: np.ndarray) -> np.ndarray:
    return (powers_of_two.view(np.uint32) >> 23).astype(np.uint8)
