"""Chooses how a matrix product is tiled. The choice changes its speed, and never its bits."""

from dataclasses import dataclass

from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.tensor import DType

VENDOR_ROWS = 64
"""Above this many rows the vendor's product is the faster one."""


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int
    stages: int


def choose_tile(card: Card, dtype: DType, rows: int, outputs: int, gated: bool) -> Tile:
    if dtype == "float32":
        return Tile(16 if rows <= 16 else 64, 64, 32, 4, 2)
    roomy = card.capability[0] in (9, 10)  # over 200 KiB of shared memory, against about 100
    if rows > 128:
        return Tile(128, 64 if gated or rows * outputs < 2**21 else 128, 64, 8, 4 if roomy else 3)
    m = max(16, 1 << (rows - 1).bit_length())
    if gated or outputs < 64 * card.processors:
        return Tile(m, 32, 256 if roomy and m <= 32 and not gated else 128 if m <= 64 else 64, 4, 4 if roomy else 3)
    return Tile(m, 64, 128 if m <= 64 else 64, 4, 4 if roomy else 3)
