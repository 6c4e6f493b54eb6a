"""The product of FP8 weights and many FP8 tokens, with the bits of `packed.packed_linear`.

Each of one or two teams has 64 of a tile's tokens, and takes its weight rows a strip at a time. A span's product
is scaled and added in float32, and meanwhile the tensor cores work for the other team.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from batonserve.kernels.gpu.float8 import fma_now
from batonserve.kernels.gpu.hopper.packed_jobs import (
    PLAIN,
    SPAN,
    Tiling,
    by_lane,
    find_tile,
    list_work,
    new_ring,
    new_token_ring,
    share_out,
    store_outputs,
    token_arrivals,
)
from batonserve.kernels.gpu.hopper.packed_tiles import TEAM_ROWS
from batonserve.kernels.gpu.hopper.renamed import async_load, tma_load
from batonserve.kernels.gpu.hopper.ring import await_filled, await_freed, new_barriers, signal, stage_of
from batonserve.kernels.gpu.rowwise import gated_sums

TEAM_TOKENS = gl.constexpr(TEAM_ROWS)


@dataclass(frozen=True)
class Shape(Tiling):
    strips: int
    breadth: int
    """A strip's rows of the weight. If it is gated, the first half are the gate's."""
    band: int
    """How many rows of the weight share a scale."""


@gluon.jit
def _weight_rows(index: gl.tensor, expert: gl.tensor, first: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    """For these of a tile's rows."""
    columns: gl.constexpr = SHAPE.breadth // SHAPE.halves
    output = gl.minimum(first + index // SHAPE.breadth * columns + index % columns, SHAPE.outputs - 1)
    return (expert * SHAPE.halves + index // columns % SHAPE.halves) * SHAPE.outputs + output


@gluon.jit
def _add_span(sums: gl.tuple, room: gl.tuple, turn: gl.tensor, TEAM: gl.constexpr, SHAPE: gl.constexpr) -> gl.tuple:
    token_ring, token_scale_ring = room[0]
    weight_ring, scale_ring = room[1]
    filled, freed = room[2:]
    breadth: gl.constexpr = SHAPE.breadth
    count: gl.constexpr = scale_ring.shape[1] // len(sums)
    in_bands: gl.constexpr = sums[0].reshape([TEAM_TOKENS, count, breadth // count]).type.layout
    by_band: gl.constexpr = gl.SliceLayout(2, in_bands)
    tokens = stage_of(token_ring, turn).slice(TEAM * TEAM_TOKENS, TEAM_TOKENS)
    await_filled(filled, turn)
    added = ()  # type: tuple[gl.tensor, ...]
    for strip in gl.static_range(len(sums)):
        weights = weight_ring.index(turn % SHAPE.stages * len(sums) + strip).reshape([breadth, SPAN]).permute((1, 0))
        product = hopper.warpgroup_mma(tokens, weights, gl.zeros_like(sums[0]), use_acc=False, is_async=True)
        if strip == 0:
            ours = stage_of(token_scale_ring, turn).slice(TEAM * TEAM_TOKENS, TEAM_TOKENS)
            token_scales = ours.load(gl.SliceLayout(1, by_band))
        scales = stage_of(scale_ring, turn).slice(strip * count, count).load(gl.SliceLayout(0, by_band))
        product = hopper.warpgroup_mma_wait(0, deps=[product])
        if strip == len(sums) - 1:
            signal(freed, turn)
        factors = (token_scales[:, None] * scales[None, :])[:, :, None]
        factors = factors.broadcast_to([TEAM_TOKENS, count, breadth // count]).reshape([TEAM_TOKENS, breadth])
        added += (fma_now(product, gl.convert_layout(factors, product.type.layout, assert_trivial=True), sums[strip]),)
    return added


@gluon.jit
def _finish(
    sums: gl.tensor, vectors: gl.tuple, expert: gl.tensor, first: gl.tensor, TYPE: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tensor:
    """`vectors` are the global scales and the bias."""
    breadth: gl.constexpr = SHAPE.breadth
    row = _weight_rows(gl.arange(0, breadth, gl.SliceLayout(0, sums.type.layout)), expert, first, SHAPE)[None, :]
    if vectors[0] is not None:
        sums *= gl.load(vectors[0] + row)
    if vectors[1] is not None:
        sums += gl.load(vectors[1] + row)
    if SHAPE.halves == 2:
        gate, up = sums.reshape([TEAM_TOKENS, 2, breadth // 2]).permute([0, 2, 1]).split()
        sums = gated_sums(gate, up, TYPE, SHAPE.gelu, SHAPE.limit, SHAPE.alpha)
    return sums.to(TYPE)


@gluon.jit
def _multiply(targets: gl.tuple, room: gl.tuple, work: gl.tuple, TEAM: gl.constexpr, SHAPE: gl.constexpr) -> None:
    breadth: gl.constexpr = SHAPE.breadth
    strips: gl.constexpr = SHAPE.strips
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, breadth, 32])
    above: gl.constexpr = TEAM * TEAM_TOKENS
    out = targets[0]
    turn = 0
    for tile in range(gl.program_id(0), work[0], gl.num_programs(0)):
        expert, top, count, first = find_tile(tile, work, SHAPE)
        if TEAM == 0 or count > above:
            sums = (gl.zeros([TEAM_TOKENS, breadth], gl.float32, layout),) * strips
            for span in range(SHAPE.spans):
                sums = _add_span(sums, room, turn + span, TEAM, SHAPE)
            for strip in gl.static_range(strips):
                column = first + strip * breadth // SHAPE.halves
                result = _finish(sums[strip], targets[1], expert, column, out.dtype.element_ty, SHAPE)
                store_outputs(result, out, work, top + above, count - above, column, SHAPE)
        else:  # it has no tokens
            for span in range(SHAPE.spans):
                await_filled(room[2], turn + span)
                signal(room[3], turn + span)
        turn += SHAPE.spans


@gluon.jit
def _fetch_weights(source: gl.tuple, room: gl.tuple, work: gl.tuple, SHAPE: gl.constexpr) -> None:
    """A dense product's do not depend on the kernel before, so the first stages fill while it ends."""
    codes, scales = source
    weight_ring, scale_ring = room[1]
    filled, freed = room[2:]
    strips: gl.constexpr = SHAPE.strips
    count: gl.constexpr = scale_ring.shape[1]
    bands: gl.constexpr = max(SHAPE.experts, 1) * SHAPE.halves * SHAPE.outputs // SHAPE.band
    index = gl.arange(0, count, by_lane(32, 1)) * (strips * SHAPE.breadth // count)
    turn = 0
    for tile in range(gl.program_id(0), work[0], gl.num_programs(0)):
        expert, _, _, first = find_tile(tile, work, SHAPE)
        band = _weight_rows(index, expert, first, SHAPE) // SHAPE.band
        for span in range(SHAPE.spans):
            arrived = stage_of(filled, turn)
            await_freed(freed, turn)
            mbarrier.expect(arrived, strips * codes.block_type.nbytes)
            for strip in gl.static_range(strips):
                corner = [expert * SHAPE.halves, first + strip * SHAPE.breadth // SHAPE.halves, span * SPAN]
                tma_load(codes, corner, arrived, weight_ring.index(turn % SHAPE.stages * strips + strip))
            async_load(stage_of(scale_ring, turn), scales + span * bands + band)
            async_copy.mbarrier_arrive(arrived, increment_count=False)
            turn += 1


@gluon.jit(do_not_specialize=["rows"])
def float8_product(
    x: gl.tensor,
    x_scales: gl.tensor,
    codes: gl.tensor,
    scales: gl.tensor,
    global_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    rows: gl.tensor,
    counts: gl.tensor,
    order: gl.tensor,
    SHAPE: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """`codes` describes [halves of experts, outputs, inputs]. Each half of a strip lies within one band."""
    teams: gl.constexpr = SHAPE.teams
    stages: gl.constexpr = SHAPE.stages
    tokens: gl.constexpr = SHAPE.tokens
    scale_count: gl.constexpr = SHAPE.strips * (SHAPE.breadth if SHAPE.band == 1 else 2)
    room = (
        (new_token_ring(gl.float8e4nv, SHAPE), gl.allocate_shared_memory(gl.float32, [stages, tokens], PLAIN)),
        (new_ring(codes, stages * SHAPE.strips), gl.allocate_shared_memory(gl.float32, [stages, scale_count], PLAIN)),
        new_barriers(stages, 1 + 32 + token_arrivals(SHAPE, True)),
        new_barriers(stages, teams),
    )
    hopper.fence_async_shared()
    work = list_work(rows, counts, order, SHAPE, CHAINED)
    share_out(
        _multiply,
        (out, (global_scales, bias)),
        _fetch_weights,
        (codes, scales),
        (x, x_scales, rows),
        room,
        work,
        SHAPE,
        CHAINED,
    )
