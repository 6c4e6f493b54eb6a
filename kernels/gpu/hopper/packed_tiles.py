"""Chooses tiles for Hopper's products of quantised matrices, from the shape and the count of processors.

A tile has `m` tokens and `n` rows of the weight, counting both halves if it is gated. Its warp groups are teams.
"""

import math

from triton import cdiv, next_power_of_2

from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.experts import Groups
from batonserve.kernels.gpu.fitting import shared_memory
from batonserve.kernels.gpu.float8 import BAND
from batonserve.kernels.gpu.packed_operands import in_bands, pieces_of
from batonserve.kernels.gpu.tiles import Tile
from batonserve.kernels.interface import Matrix
from batonserve.kernels.packing import SPAN, Scheme
from batonserve.kernels.tensor import Tensor

TEAM_ROWS = 64
"""Of the left operand: the tokens in FP8, and otherwise the weight."""
_MOST_STAGES = 10


def suits(weight: Matrix, out: Tensor) -> bool:
    """The copy engine wants rows of whole 16 bytes, and 8-bit codes are fetched eight rows at a time."""
    assert weight.packing
    scheme = weight.packing.scheme
    outputs = out.shape[-1]
    if out.dtype == "float32" or outputs % 8:
        return False
    if scheme.activations == "float8":
        return not in_bands(weight) or outputs % BAND == 0
    return not scheme.activations and scheme.codes in ("int4", "int8", "float4") and weight.inputs % 8 == 0


def teams_of(scheme: Scheme, tokens: int, breadth: int) -> int:
    return (tokens if scheme.activations else breadth) // TEAM_ROWS


def ranked(card: Card, weight: Matrix, groups: Groups | None, out: Tensor) -> list[Tile]:
    """The fastest first: a product lasts as long as its busiest processor takes for its tiles."""
    assert weight.packing
    scheme = weight.packing.scheme
    slots = out.size // out.shape[-1]
    if scheme.activations:
        heights = [64, 128]
        breadths = [64, 128, 256]
    else:
        heights = [16, 32, 64, 128]
        breadths = [64, 128, 192]
    if groups:
        mean = slots / groups.everyone
        heights = [min(max(next_power_of_2(int(mean + 2 * math.sqrt(mean))), heights[0]), heights[-1])]

    def nanoseconds(shape: tuple[int, int]) -> float:
        tokens, breadth = shape
        down = _expected_tiles(slots, groups, tokens) if groups else cdiv(slots, tokens)
        rounds = math.ceil(down * cdiv(weight.outputs, breadth) / card.processors)
        gathering = 1.5 * tokens if groups and not scheme.activations else 0
        return rounds * (_span_nanoseconds(scheme, tokens, breadth) + gathering)

    shapes = [(tokens, breadth) for tokens in heights for breadth in breadths]
    if pieces_of(weight, groups) > 1:  # three teams lack the registers for two such sets of sums
        shapes.remove((128, 192))
    shapes.sort(key=nanoseconds)
    return [Tile(*shape, SPAN, 4, _stages(card, weight, *shape), "persistent") for shape in shapes]


def _expected_tiles(slots: int, groups: Groups, tokens: int) -> float:
    """Down this rank's experts, if rows choose evenly."""
    mean = slots / groups.everyone
    if mean > tokens / 2:
        return len(groups.counts) * (mean / tokens + 0.5)
    return len(groups.counts) * (1 - math.exp(-mean))


def _span_nanoseconds(scheme: Scheme, tokens: int, breadth: int) -> float:
    """As an H100 takes them. A team that is alone has no other to fill its gaps."""
    teams = teams_of(scheme, tokens, breadth)
    if scheme.activations:
        return 70 + 1.9 * breadth if teams == 1 else 120 + 2.25 * breadth
    return 230 + 1.4 * tokens if teams == 1 else 30 + teams * (120 + 1.6 * tokens)


def _stages(card: Card, weight: Matrix, tokens: int, breadth: int) -> int:
    """As many as fit beside the room in which each team turns its outputs round."""
    assert weight.packing
    scheme = weight.packing.scheme
    teams = teams_of(scheme, tokens, breadth)
    if scheme.activations:
        stage = (tokens + breadth) * (SPAN + 4)
        others = 8192 * teams
    else:
        step_bytes = 4 * cdiv(len(weight.packing.scales), cdiv(weight.inputs, SPAN))
        stage = tokens * SPAN * 2 + breadth * (SPAN * scheme.bits // 8 + step_bytes)
        others = 4096 * teams
    return min((shared_memory(card) - others - 4096) // stage, _MOST_STAGES)
