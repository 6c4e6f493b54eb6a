"""Launches Hopper's products of quantised matrices."""

import math
from collections.abc import Sequence
from dataclasses import asdict

from triton import cdiv
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.gpu.float8 import BAND
from batonserve.kernels.gpu.hopper import float8_linear, packed_linear
from batonserve.kernels.gpu.hopper.packed_jobs import Tiling
from batonserve.kernels.gpu.hopper.packed_tiles import TEAM_ROWS, teams_of
from batonserve.kernels.gpu.launch import Launcher, Pointer
from batonserve.kernels.gpu.packed_operands import Operands, in_bands, pieces_of, zeros_of
from batonserve.kernels.gpu.tiles import Tile
from batonserve.kernels.packing import SPAN, padded
from batonserve.kernels.tensor import Tensor

_WIDEST_FLOAT8_STRIP = 128
_LEAST_REGISTERS = 96
"""The assembler wants any one instruction to fit the registers that a thread starts with."""


def multiply(launch: Launcher, card: Card, operands: Operands, tile: Tile) -> None:
    x, weight, groups, out = operands.x, operands.weight, operands.groups, operands.out
    assert weight.packing
    is_float8 = x.dtype == "float8"
    teams = teams_of(weight.packing.scheme, tile.m, tile.n)
    if is_float8:
        sums = (tile.n + min(tile.n, _WIDEST_FLOAT8_STRIP)) // 2
    else:
        sums = tile.m // 2 * min(pieces_of(weight, groups), 2)
    at_start, team_registers, fetching_registers = _share_registers(teams, sums, bool(groups))
    experts, most = groups.order.shape if groups else (0, 0)
    tiling = Tiling(
        width=x.shape[1],
        spans=padded(weight.inputs) // SPAN,
        outputs=out.shape[-1],
        halves=operands.halves,
        **operands.gating._asdict(),
        experts=experts,
        most=most,
        slots_a_row=operands.slots // len(x),
        tokens=tile.m,
        columns=tile.n // operands.halves,
        stages=tile.stages,
        teams=teams,
        team_registers=team_registers,
        fetching_registers=fetching_registers,
    )
    if is_float8:
        kernel = float8_linear.float8_product
        inputs, shape = _float8_inputs(operands, tiling)
    else:
        kernel = packed_linear.packed_product
        inputs, shape = _packed_inputs(operands, tiling)
    tokens = x if groups else _described(x, [tile.m, SPAN], swizzle=128)
    lists = (groups.counts, groups.order) if groups else (None, None)
    programs = min(card.processors, operands.most_tiles(tile.m) * cdiv(weight.outputs, tile.n))
    launch(kernel, (programs,), tokens, *inputs, weight.bias, out, len(x), *lists, shape, num_warps=4, maxnreg=at_start)


def _share_registers(teams: int, sums: int, gathers: bool) -> tuple[int, int, int]:
    """Those of each thread at the start, of one that multiplies and holds so many `sums`, and of one that fetches.

    A program that takes no more than it needs leaves room for the next kernel to start beside it.
    """
    warp_groups = teams + 1
    fetching = 72 if gathers else 24
    wanted = teams * (sums + 88) + fetching
    at_start = max(8 * min(cdiv(wanted, 8 * warp_groups), 64 // warp_groups), _LEAST_REGISTERS)
    return at_start, min((at_start * warp_groups - fetching) // teams // 8 * 8, 240), fetching


def _described(tensor: Tensor, block: list[int], swizzle: int = 0, axes: Sequence[int] = ()) -> TensorDescriptor:
    """For the copy engine, perhaps with its axes in another order."""
    axes = axes or range(len(block))
    sizes = [tensor.shape[axis] for axis in axes]
    strides = [math.prod(tensor.shape[axis + 1 :]) for axis in axes]
    pointer = Pointer(tensor)
    layout = gl.NVMMASharedLayout(swizzle, pointer.dtype.primitive_bitwidth, len(block))
    return TensorDescriptor(pointer, sizes, strides, block, layout)


def _packed_inputs(operands: Operands, tiling: Tiling) -> tuple[tuple, Tiling]:
    weight = operands.weight
    packing = weight.packing
    assert packing
    scheme = packing.scheme
    all_halves = len(weight.data) // tiling.outputs
    columns = TEAM_ROWS // tiling.halves
    words = SPAN * scheme.bits // 16
    if scheme.bits == 4:
        by_row = weight.data.view((all_halves, tiling.outputs, tiling.spans * words), "float16")
        codes = _described(by_row, [tiling.halves, columns, words])
    else:
        in_pairs = weight.data.view((all_halves, tiling.outputs // 8, 4, 2, tiling.spans * words), "float16")
        codes = _described(in_pairs, [tiling.halves, columns // 8, 2, 4, words], swizzle=128, axes=[0, 1, 3, 2, 4])
    count = len(packing.scales)
    kind = "int32" if zeros_of(weight) else packing.scales.dtype
    by_group = packing.scales.view((count, all_halves, tiling.outputs), kind)
    steps = _described(by_group, [cdiv(count, tiling.spans), tiling.halves, columns])
    shape = packed_linear.Shape(
        **asdict(tiling),
        pieces=pieces_of(weight, operands.groups),
        bits=scheme.bits,
        group=scheme.group,
        zeros=zeros_of(weight),
        widened=scheme.is_float,
    )
    return (codes, steps, None if scheme.group else packing.scales, packing.global_scales), shape


def _float8_inputs(operands: Operands, tiling: Tiling) -> tuple[tuple, Tiling]:
    weight = operands.weight
    assert weight.packing
    rows = tiling.columns * tiling.halves
    breadth = min(rows, _WIDEST_FLOAT8_STRIP)
    by_half = weight.data.view((len(weight.data) // tiling.outputs, tiling.outputs, tiling.width))
    codes = _described(by_half, [tiling.halves, breadth // tiling.halves, SPAN], swizzle=128)
    band = BAND if in_bands(weight) else 1
    shape = float8_linear.Shape(**asdict(tiling), strips=rows // breadth, breadth=breadth, band=band)
    return (operands.x_scales, codes, weight.packing.scales, weight.packing.global_scales), shape
