"""The product of quantised weights and 16-bit tokens, with the bits of `packed.packed_linear`.

Each of up to three teams has a strip of a tile's weight rows. It unpacks 64 inputs of them in registers, while the
tensor cores multiply the 64 before.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from batonserve.kernels.gpu.hopper.packed_jobs import (
    SPAN,
    Tiling,
    find_tile,
    list_work,
    new_ring,
    new_token_ring,
    share_out,
    store_outputs,
    token_arrivals,
)
from batonserve.kernels.gpu.hopper.packed_tiles import TEAM_ROWS
from batonserve.kernels.gpu.hopper.renamed import tma_load
from batonserve.kernels.gpu.hopper.ring import await_filled, await_freed, new_barriers, signal, stage_of
from batonserve.kernels.gpu.packed import WHOLE
from batonserve.kernels.gpu.rowwise import gated_sums
from batonserve.kernels.gpu.unpacking import (
    RUN,
    SCALES_A_WORD,
    byte,
    float4_scale,
    in_units,
    nibble,
    small_float,
    unit,
)

STRIP = gl.constexpr(TEAM_ROWS)


@dataclass(frozen=True)
class Shape(Tiling):
    pieces: int
    bits: int
    group: int
    zeros: int
    widened: bool


@gluon.constexpr_function
def _sums_layout(tokens: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, 16])


@gluon.constexpr_function
def _row_bases(halves: int) -> list[int]:
    """A thread has two of a strip's rows. In a gated strip they are an output's gate and up, which are 32 apart."""
    return [32, 8, 16] if halves == 2 else [8, 16, 32]


@gluon.constexpr_function
def _run_layout(halves: int, bits: int) -> gl.DistributedLinearLayout:
    """Two neighbouring rows are read at once, and must lie in different banks.

    Rows of 4-bit codes do, being half as long as the banks. Those of 8-bit codes are swizzled, and of each eight the
    even ones are fetched before the odd.
    """
    other, *warps = ([row, 0] for row in _row_bases(halves))
    lanes = [[0, 8], [0, 16], *([row, 0] for row in ([1, 2, 4] if bits == 4 else [4, 1, 2]))]
    return gl.DistributedLinearLayout([[0, 1], [0, 2], [0, 4], other], lanes, warps, [], [STRIP.value, RUN.value])


@gluon.constexpr_function
def _steps_layout(halves: int) -> gl.DistributedLinearLayout:
    other, *warps = ([row] for row in _row_bases(halves))
    return gl.DistributedLinearLayout([other], [[0], [0], [1], [2], [4]], warps, [], [STRIP.value])


@gluon.jit
def _load_run(run: gl.tensor, SHAPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """As `unpacking.load_run`. In a gated strip, gate and up take turns of eight rows."""
    halves: gl.constexpr = SHAPE.halves
    apart: gl.constexpr = SHAPE.bits // 4
    words = run.load(_run_layout(halves, SHAPE.bits)).to(gl.uint16, bitcast=True)
    words = words.reshape([halves, 8 // halves, apart, 8 // apart, 4, 4, 2])
    words = words.permute([1, 0, 3, 2, 5, 4, 6]).reshape([STRIP, RUN])
    return gl.convert_layout(words, LAYOUT, assert_trivial=True)


@gluon.jit
def _load_steps(steps: gl.tensor, INDEX: gl.constexpr, HALVES: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    words = steps.slice(INDEX * STRIP, STRIP).load(_steps_layout(HALVES))
    words = words.reshape([HALVES, 8 // HALVES, 8]).permute([1, 0, 2]).reshape([STRIP])
    return gl.convert_layout(words, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]


@gluon.jit
def _group_steps(
    steps: gl.tensor, INDEX: gl.constexpr, TYPE: gl.constexpr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    """The scales and zeros of one of a span's groups."""
    if SHAPE.widened:
        words = _load_steps(steps, INDEX // SCALES_A_WORD, SHAPE.halves, LAYOUT)
        return float4_scale(words, INDEX % SCALES_A_WORD, SHAPE.group, TYPE), 0
    elif SHAPE.zeros:
        both = _load_steps(steps, INDEX, SHAPE.halves, LAYOUT)
        return both.to(gl.int16).to(TYPE, bitcast=True), (both >> 16).to(gl.int16).to(TYPE, bitcast=True)
    else:
        return _load_steps(steps, INDEX, SHAPE.halves, LAYOUT), 0


@gluon.jit
def _field_steps(
    steps: gl.tensor, FIELD: gl.constexpr, TYPE: gl.constexpr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    """The same for a field of 32 inputs, which may be two groups."""
    index: gl.constexpr = FIELD * RUN // SHAPE.group
    scale, zero = _group_steps(steps, index, TYPE, SHAPE, LAYOUT)
    if SHAPE.group < RUN:
        in_first = gl.arange(0, RUN, gl.SliceLayout(0, LAYOUT))[None, :] < SHAPE.group
        second_scale, second_zero = _group_steps(steps, index + 1, TYPE, SHAPE, LAYOUT)
        scale = gl.where(in_first, scale, second_scale)
        if SHAPE.zeros:
            zero = gl.where(in_first, zero, second_zero)
    return scale, zero


@gluon.jit
def _add_span(
    sums: gl.tensor, room: gl.tuple, turn: gl.tensor, FOLLOWS: gl.constexpr, TEAM: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tensor:
    """The last product is left running. So a stage is freed during the span that `FOLLOWS` it."""
    token_ring = room[0][0]
    code_ring, step_ring = room[1]
    filled, freed = room[2:]
    kind: gl.constexpr = token_ring.dtype
    layout: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 2)
    fields_a_run: gl.constexpr = 16 // SHAPE.bits
    place = turn % SHAPE.stages * SHAPE.teams + TEAM
    tokens = stage_of(token_ring, turn).slice(0, sums.shape[1])
    codes = code_ring.index(place).reshape([STRIP, SPAN // fields_a_run])
    steps = step_ring.index(place).reshape([step_ring.shape[1] * STRIP])
    await_filled(filled, turn)
    runs = ()  # type: tuple[gl.tensor, ...]
    for first in gl.static_range(0, SPAN // fields_a_run, RUN):
        runs += (_load_run(codes.slice(first, RUN, 1), SHAPE, layout),)
    for field in gl.static_range(SPAN // RUN):
        words = runs[field // fields_a_run]
        if SHAPE.group and field * RUN % SHAPE.group == 0:
            scale, zero = _field_steps(steps, field, kind, SHAPE, layout)
        if SHAPE.widened:
            weights = small_float(words, field, 4, scale, kind)
        elif SHAPE.bits == 4:
            weights = nibble(words, field, scale, zero, SHAPE.zeros == WHOLE)
        else:
            weights = byte(words, field % fields_a_run, gl.uint8, kind)
            if SHAPE.group:
                weights = (weights - in_units(zero) if SHAPE.zeros else weights) * scale
        if field % 2 == 0:
            earlier = weights
        else:
            inputs = tokens.slice((field - 1) * RUN, 2 * RUN, 1).permute((1, 0))
            sums = hopper.warpgroup_mma(_side_by_side(earlier, weights), inputs, sums, is_async=True)
            sums = hopper.warpgroup_mma_wait(1, deps=[sums])
            if FOLLOWS and field == 1:
                signal(freed, turn - 1)
    return sums


@gluon.jit
def _side_by_side(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    both = gl.join(left, right).permute([0, 2, 1]).reshape([STRIP, 2 * RUN])
    return gl.convert_layout(both, left.type.layout, assert_trivial=True)


@gluon.jit
def _sum_strip(
    room: gl.tuple, turn: gl.tensor, TOKENS: gl.constexpr, TEAM: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tensor:
    """For the first so many of a tile's tokens."""
    total = gl.zeros([STRIP, TOKENS], gl.float32, _sums_layout(TOKENS))
    for _ in range(SHAPE.pieces):
        # With the first span inside the loop, the assembler would make each product wait for the one before.
        sums = _add_span(gl.zeros_like(total), room, turn, False, TEAM, SHAPE)
        for _ in range(1, SHAPE.spans // SHAPE.pieces):
            turn += 1
            sums = _add_span(sums, room, turn, True, TEAM, SHAPE)
        sums = hopper.warpgroup_mma_wait(0, deps=[sums])
        signal(room[3], turn)
        turn += 1
        total = total + sums if SHAPE.pieces > 1 else sums
    return total


@gluon.jit
def _finish(
    sums: gl.tensor, vectors: gl.tuple, expert: gl.tensor, first: gl.tensor, TYPE: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tensor:
    """A strip's outputs from `first` on, with a row for each token. `vectors` are the rows' two scales and bias."""
    tokens: gl.constexpr = sums.shape[1]
    index = gl.arange(0, STRIP, gl.SliceLayout(1, sums.type.layout))[:, None]
    output = gl.minimum(first + index // (8 * SHAPE.halves) * 8 + index % 8, SHAPE.outputs - 1)
    row = (expert * SHAPE.halves + index // 8 % SHAPE.halves) * SHAPE.outputs + output
    sums *= 1 / unit(TYPE)
    if vectors[0] is not None:
        sums *= gl.load(vectors[0] + row)
    if vectors[1] is not None:
        sums *= gl.load(vectors[1] + row)
    if vectors[2] is not None:
        sums += gl.load(vectors[2] + row)
    if SHAPE.halves == 2:
        gate, up = sums.reshape([4, 2, 8, tokens]).permute([0, 2, 3, 1]).split()
        sums = gated_sums(gate, up, TYPE, SHAPE.gelu, SHAPE.limit, SHAPE.alpha).reshape([STRIP // 2, tokens])
    return sums.to(TYPE).permute([1, 0])


@gluon.jit
def _multiply(targets: gl.tuple, room: gl.tuple, work: gl.tuple, TEAM: gl.constexpr, SHAPE: gl.constexpr) -> None:
    out = targets[0]
    kind: gl.constexpr = out.dtype.element_ty
    turn = 0
    for tile in range(gl.program_id(0), work[0], gl.num_programs(0)):
        expert, top, count, first = find_tile(tile, work, SHAPE)
        first += TEAM * STRIP // SHAPE.halves
        if SHAPE.experts > 0 and SHAPE.tokens > 16 and count <= SHAPE.tokens // 2:
            half = _sum_strip(room, turn, SHAPE.tokens // 2, TEAM, SHAPE)
            store_outputs(_finish(half, targets[1], expert, first, kind, SHAPE), out, work, top, count, first, SHAPE)
        else:
            whole = _sum_strip(room, turn, SHAPE.tokens, TEAM, SHAPE)
            store_outputs(_finish(whole, targets[1], expert, first, kind, SHAPE), out, work, top, count, first, SHAPE)
        turn += SHAPE.spans


@gluon.jit
def _fetch_weights(source: gl.tuple, room: gl.tuple, work: gl.tuple, SHAPE: gl.constexpr) -> None:
    """A dense product's do not depend on the kernel before, so the first stages fill while it ends."""
    codes, steps = source
    code_ring, step_ring = room[1]
    filled, freed = room[2:]
    teams: gl.constexpr = SHAPE.teams
    size: gl.constexpr = codes.block_type.nbytes + (steps.block_type.nbytes if SHAPE.group else 0)
    turn = 0
    for tile in range(gl.program_id(0), work[0], gl.num_programs(0)):
        expert, _, _, first = find_tile(tile, work, SHAPE)
        half = expert * SHAPE.halves
        for span in range(SHAPE.spans):
            arrived = stage_of(filled, turn)
            await_freed(freed, turn)
            mbarrier.expect(arrived, teams * size)
            for team in gl.static_range(teams):
                place = turn % SHAPE.stages * teams + team
                output = first + team * STRIP // SHAPE.halves
                if SHAPE.bits == 4:
                    tma_load(codes, [half, output, span * RUN], arrived, code_ring.index(place))
                else:
                    tma_load(codes, [half, output // 8, 0, 0, span * 2 * RUN], arrived, code_ring.index(place))
                if SHAPE.group:
                    step = span * SPAN // (SHAPE.group * (SCALES_A_WORD if SHAPE.widened else 1))
                    tma_load(steps, [step, half, output], arrived, step_ring.index(place))
            turn += 1


@gluon.jit(do_not_specialize=["rows"])
def packed_product(
    x: gl.tensor,
    codes: gl.tensor,
    steps: gl.tensor,
    row_scales: gl.tensor,
    global_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    rows: gl.tensor,
    counts: gl.tensor,
    order: gl.tensor,
    SHAPE: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """`codes` describes [halves of experts, outputs, words], and `steps` [groups, halves of experts, outputs]."""
    teams: gl.constexpr = SHAPE.teams
    room = (
        (new_token_ring(out.dtype.element_ty, SHAPE),),
        (new_ring(codes, SHAPE.stages * teams), new_ring(steps, SHAPE.stages * teams)),
        new_barriers(SHAPE.stages, 1 + token_arrivals(SHAPE, False)),
        new_barriers(SHAPE.stages, teams),
    )
    hopper.fence_async_shared()
    work = list_work(rows, counts, order, SHAPE, CHAINED)
    share_out(
        _multiply,
        (out, (row_scales, global_scales, bias)),
        _fetch_weights,
        (codes, steps),
        (x,),
        room,
        work,
        SHAPE,
        CHAINED,
    )
