"""How a matrix product is tiled. The choice changes its speed, and never its bits.

Choices that `baton bench tune` measured are read from JSON files, so that start-up searches for nothing.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace
from triton import cdiv

from batonserve.errors import BatonError
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.experts import Groups
from batonserve.kernels.gpu.fitting import is_roomy, shared_memory
from batonserve.kernels.packing import SPAN
from batonserve.kernels.tensor import DType

TILES_VERSION = 1
_SHIPPED = Path(__file__).with_name("tuned")
Style = Literal["pointers", "tma", "swapped", "persistent", "pieces"]


class Tile(msgspec.Struct, frozen=True, array_like=True):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    style: Style = "pointers"
    ahead: int = 0
    """How many 16-bit words of each row of the weight are fetched into L2 before the input is ready."""

    def smaller(self, resource: str) -> "Tile | None":
        """Stages take only shared memory. After them come the shapes that smaller batches have."""
        if resource == "shared memory" and self.stages > 2:
            return replace(self, stages=self.stages - 1)
        if max(self.m, self.n) > 64:
            return Tile(min(self.m, 64), min(self.n, 64), self.k, min(self.warps, 4), self.stages)
        if self.k > SPAN:
            return replace(self, k=self.k // 2)
        if self.style == "pieces" and self.n > 16:  # it has that many rows of each piece
            return replace(self, n=16)
        if self.m > 16:
            return replace(self, m=16)
        return replace(self, stages=1) if self.stages > 1 else None


class Choice(msgspec.Struct, frozen=True, array_like=True):
    rows: int
    """The choice holds for this many rows, and for fewer down to the choice before."""
    tile: Tile
    vendor: bool
    """Whether the vendor's product is faster still, where its bits agree."""


class TileFile(msgspec.Struct):
    version: int
    card: str
    products: dict[str, list[Choice]]


def product_name(outputs: int, inputs: int, gated: bool, groups: Groups | None = None) -> str:
    return f"{outputs}x{inputs}{' gated' if gated else ''}" + (f", {groups.everyone} experts" if groups else "")


def user_file(card: Card) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache / "baton" / "tiles" / (re.sub(r"\W+", "-", card.name).lower() + ".json")


def _files(card: Card) -> list[Path]:
    """Ours for the card's family, ours for the card, and the user's. A product's last mention holds."""
    mine = user_file(card)
    return [_SHIPPED / "sm{}{}.json".format(*card.capability), _SHIPPED / mine.name, mine]


def read_tiles(path: Path) -> dict[str, list[Choice]]:
    if not path.exists():
        return {}
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=TileFile)
    except (OSError, msgspec.DecodeError) as error:
        raise BatonError(f"Cannot read the tuned tiles in {path}: {error}. Delete it, or tune again.") from None
    if stored.version != TILES_VERSION:
        raise BatonError(f"{path} has version {stored.version}, and this release reads version {TILES_VERSION}.")
    return stored.products


def write_tiles(path: Path, card: Card, products: dict[str, list[Choice]]) -> None:
    """One choice to a line."""
    text = msgspec.json.encode(TileFile(TILES_VERSION, card.name, products)).decode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(re.sub(r'("\d+x[^"]*":|\[\d+,\[)', r"\n\1", text) + "\n")


class Tiles:
    def __init__(self, card: Card, dtype: DType) -> None:
        self._card = card
        self._dtype = dtype
        self._roomy = is_roomy(card)
        self.tuned: dict[str, list[Choice]] = {}
        if dtype != "float32":
            self.tuned = {name: choices for path in _files(card) for name, choices in read_tiles(path).items()}

    def find(self, name: str, rows: int) -> Choice | None:
        choices = self.tuned.get(name, [])
        return next((choice for choice in choices if rows <= choice.rows), None)

    def choose(self, rows: int, outputs: int, inputs: int, gated: bool) -> Choice:
        if tuned := self.find(product_name(outputs, inputs, gated), rows):
            return tuned
        aligned = outputs % 8 == inputs % 8 == 0  # as the copy engine needs
        if self._card.capability[0] == 9 and self._dtype != "float32" and aligned:
            return _for_hopper(rows, outputs, gated, self._card.processors)
        return Choice(rows, self.plain(rows, outputs, gated), rows > 64 and self._dtype != "float32")

    def plain(self, rows: int, outputs: int, gated: bool) -> Tile:
        """A tile that suits any shape, once it is fitted to the card."""
        if self._dtype == "float32":
            return Tile(16 if rows <= 16 else 64, 64, 32, 4, 2)
        stages = 4 if self._roomy else 3
        if rows > 128:
            return Tile(128, 64 if gated or rows * outputs < 2**21 else 128, 64, 8, stages)
        m = max(16, 1 << (rows - 1).bit_length())
        if gated or outputs < 64 * self._card.processors:
            return Tile(m, 32, 256 if self._roomy and m <= 32 and not gated else 128 if m <= 64 else 64, 4, stages)
        return Tile(m, 64, 128 if m <= 64 else 64, 4, stages)

    def narrow(self, rows: int) -> Tile:
        """For a router, whose few outputs would leave most processors idle in wider tiles."""
        if rows <= 64 and self._roomy and self._dtype != "float32":
            return Tile(16, 16, 512, 2, 5, ahead=2048)
        return Tile(16, 16, 256, 2, 3) if rows <= 256 else Tile(64, 32, 128, 4, 3)


def _for_hopper(rows: int, outputs: int, gated: bool, processors: int) -> Choice:
    """The smallest tile that leaves each processor at most one, with the deepest pipeline that fits.

    Where there are more even so, few rows take shallow tiles that share a processor, and many take persistent ones.
    """
    halves = 2 if gated else 1
    snug = max(16, 1 << (rows - 1).bit_length())
    if rows <= 32:
        style: Style = "tma" if gated else "swapped"
        if outputs * halves > 64 * processors:
            return Choice(rows, Tile(snug, 64 // halves, 128, 4, 3, style), False)
        depth, stages = (256, 5) if rows <= 16 else (128, 8)
        return Choice(rows, Tile(snug, 64 // halves, depth, 4, stages, style, 512), False)
    for height, width, depth, stages in (64, 64, 128, 7), (64, 128, 64, 8), (64, 192, 64, 7), (128, 128, 64, 7):
        if cdiv(rows, height) * cdiv(outputs * halves, width) <= processors:
            return Choice(rows, Tile(height, width // halves, depth, 4, stages, "tma", 256), False)
    if rows <= 128:
        return Choice(rows, Tile(snug, 128 // halves, 64, 4, 3, "tma"), False)
    if cdiv(rows, 128) * cdiv(outputs * halves, 256) < 4 * processors:
        return Choice(rows, Tile(128, 128 // halves, 64, 4, 6, "persistent"), not gated)
    return Choice(rows, Tile(128, 256 // halves, 64, 8, 2 + halves, "persistent"), not gated)


def candidates(card: Card, rows: int, gated: bool) -> Iterator[Tile]:
    """The tiles worth timing. A gated tile has `n` columns of each half, so it is given half the width."""
    hopper = card.capability[0] == 9
    memory = shared_memory(card) - 2048

    def family(style: str, ms: list[int], shapes: list[tuple[int, int, int]], aheads: list[int]) -> Iterator[Tile]:
        for m, (width, k, warps) in ((m, shape) for m in ms for shape in shapes):
            n, stage = width // 2 if gated else width, 2 * k * (m + width)
            if n < 16 or not 8 <= m * width // (32 * warps) * (4 if m <= 32 else 1) <= 128 * (4 if m <= 32 else 1):
                continue
            output = 2 * m * n if style == "persistent" else 0
            depths = {min((memory // share - output) // stage, 8) for share in ((1,) if output else (1, 2, 3))}
            for stages, ahead in ((stages, ahead) for stages in sorted(depths) if stages >= 3 for ahead in aheads):
                yield msgspec.convert((m, n, k, warps, stages, style, ahead), Tile)

    snug = max(16, 1 << (rows - 1).bit_length())
    if rows <= 32:
        narrow = [(16, 256, 2), (32, 128, 4), (32, 256, 4), (32, 512, 4), (64, 128, 4), (64, 256, 4)]
        yield from family("pointers", [snug], narrow, [0, 512] if hopper else [0])
        if hopper:
            yield from family("tma", [snug], narrow, [0, 512])
        if hopper and not gated:
            yield from family("swapped", [snug], [(64, 128, 4), (64, 256, 4), (128, 128, 4)], [0, 512])
        return
    ms = [m for m in (64, 128, 256) if m <= snug]
    if rows <= 512:
        middling = [(32, 128, 4), (32, 256, 4), (64, 64, 4), (64, 128, 4), (64, 128, 8), (128, 64, 4), (128, 64, 8)]
        yield from family("tma" if hopper else "pointers", ms, [*middling, (256, 64, 8)], [0, 256] if hopper else [0])
        if hopper and rows > 128:  # two strips
            yield from family("tma", ms[:2], [(96, 64, 4), (160, 64, 4), (192, 64, 4)], [0])
        if hopper and rows <= 128 and not gated:
            yield from family("swapped", [snug // 2, snug], [(64, 128, 4), (128, 64, 4)], [256])
    if rows > 64:
        large = [(64, 64, 4), (128, 64, 4), (128, 64, 8), (256, 64, 8)]
        for style in ("tma", "persistent") if hopper else ("pointers",):
            yield from family(style, ms[1:], large, [0])
