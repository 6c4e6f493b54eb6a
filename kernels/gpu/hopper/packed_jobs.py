"""What the products of quantised matrices share: whose tile comes next, and how its tokens come and go.

A program stays on its processor and takes one tile after another. A tile of a dense product has consecutive tokens,
which the copy engine fetches. One of a grouped product has some of an expert's slots, whose tokens are gathered.
"""

from dataclasses import dataclass

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from batonserve.kernels import packing
from batonserve.kernels.gpu.hopper.renamed import async_load, tma_load
from batonserve.kernels.gpu.hopper.ring import await_freed, stage_of
from batonserve.kernels.gpu.launch import await_inputs
from batonserve.kernels.gpu.matmul import corner

SPAN = gl.constexpr(packing.SPAN)
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@dataclass(frozen=True)
class Tiling:
    width: int
    """Of a token, as it is in memory."""
    spans: int
    outputs: int
    halves: int
    """A gated product has two of the weight's rows for each output."""
    gelu: bool
    limit: float
    alpha: float
    experts: int
    """A dense product has none."""
    most: int
    slots_a_row: int
    tokens: int
    """A tile's, as are the `columns` of the output."""
    columns: int
    stages: int
    teams: int
    """The warp groups that multiply. After them come a warp that fetches weights, and those that fetch tokens."""
    team_registers: int
    fetching_registers: int


@gluon.constexpr_function
def by_lane(count: int, warps: int) -> gl.BlockedLayout:
    """Every warp has all of so many values, if that is 32 or more."""
    return gl.BlockedLayout([count // 32], [32], [warps], [0])


@gluon.jit
def _add(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return left + right


@gluon.jit
def list_work(
    rows: gl.tensor, counts: gl.tensor, order: gl.tensor, SHAPE: gl.constexpr, CHAINED: gl.constexpr
) -> gl.tuple:
    """How many tiles there are, and what `find_tile` needs. For experts, that is where each one's tiles end."""
    across: gl.constexpr = (SHAPE.outputs + SHAPE.columns - 1) // SHAPE.columns
    if SHAPE.experts:
        count: gl.constexpr = max(32, triton.next_power_of_2(SHAPE.experts))
        expert = gl.arange(0, count, by_lane(count, 4))
        await_inputs(CHAINED)
        sizes = gl.load(counts + expert, expert < SHAPE.experts, other=0)
        ends = gl.associative_scan((sizes + SHAPE.tokens - 1) // SHAPE.tokens, 0, _add)
        return gl.max(ends, 0) * across, gl.allocate_shared_memory(gl.int32, [count], PLAIN, ends), counts, order
    else:
        return gl.cdiv(rows, SHAPE.tokens) * across, rows


@gluon.jit
def find_tile(tile: gl.tensor, work: gl.tuple, SHAPE: gl.constexpr) -> gl.tuple:
    """Its expert, where its tokens start, how many are left from there on, and its first output."""
    if SHAPE.experts:
        across: gl.constexpr = (SHAPE.outputs + SHAPE.columns - 1) // SHAPE.columns
        ends = work[1].load(by_lane(work[1].shape[0], gl.num_warps()))
        before = ends <= tile // across
        expert = gl.sum(before.to(gl.int32), 0)
        done = (tile // across - gl.max(gl.where(before, ends, 0), 0)) * SHAPE.tokens
        return expert, expert * SHAPE.most + done, gl.load(work[2] + expert) - done, tile % across * SHAPE.columns
    else:
        top, first = corner(tile, work[1], SHAPE.outputs, SHAPE.tokens, SHAPE.columns)
        return 0, top, work[1] - top, first


@gluon.jit
def find_slots(work: gl.tuple, top: gl.tensor, count: gl.tensor, member: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    """The rows of the output for these of a tile's tokens."""
    if SHAPE.experts:
        return gl.load(work[3] + top + member, member < count, other=0)
    else:
        return top + member


@gluon.jit
def new_ring(tiles: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    """With room for so many of a descriptor's blocks."""
    return gl.allocate_shared_memory(tiles.dtype, [COUNT] + tiles.block_type.shape, tiles.layout)  # noqa: RUF005


@gluon.jit
def new_token_ring(TYPE: gl.constexpr, SHAPE: gl.constexpr) -> gl.tensor:
    stages: gl.constexpr = SHAPE.stages
    tokens: gl.constexpr = SHAPE.tokens
    return gl.allocate_shared_memory(TYPE, [stages, tokens, SPAN], gl.NVMMASharedLayout(128, TYPE.primitive_bitwidth))


@gluon.constexpr_function
def token_warps(shape: Tiling) -> int:
    return 2 if shape.experts else 1


@gluon.constexpr_function
def token_arrivals(shape: Tiling, scaled: bool) -> int:
    """How often `_fetch_tokens` arrives at a stage's barrier: once for the copy engine, and for each copying thread."""
    return (not shape.experts) + (32 * token_warps(shape) if shape.experts or scaled else 0)


@gluon.jit
def _fetch_tokens(source: gl.tuple, room: gl.tuple, work: gl.tuple, SHAPE: gl.constexpr, CHAINED: gl.constexpr) -> None:
    """`source` has the tokens, and perhaps their scales and how many those are for each span. Each has a ring.

    All that is written follows from what is fetched here, so no other warp of a dense product awaits the inputs.
    """
    rings = room[0]
    filled, freed = room[2:]
    tokens: gl.constexpr = SHAPE.tokens
    warps: gl.constexpr = gl.num_warps()
    layout: gl.constexpr = gl.BlockedLayout([1, 128 // rings[0].dtype.primitive_bitwidth], [4, 8], [warps, 1], [1, 0])
    member = gl.arange(0, tokens, gl.SliceLayout(1, layout))[:, None]
    depth = gl.arange(0, SPAN, gl.SliceLayout(0, layout))[None, :]
    lane_member = gl.arange(0, tokens, by_lane(32, warps))
    if not SHAPE.experts:
        await_inputs(CHAINED)
    turn = 0
    for tile in range(gl.program_id(0), work[0], gl.num_programs(0)):
        _, top, count, _ = find_tile(tile, work, SHAPE)
        if SHAPE.experts:
            row = find_slots(work, top, count, member, SHAPE) // SHAPE.slots_a_row
            x_at = source[0] + row.to(gl.int64) * SHAPE.width + depth
        if len(source) > 1:
            scale_row = find_slots(work, top, count, lane_member, SHAPE) // SHAPE.slots_a_row
        for span in range(SHAPE.spans):
            arrived = stage_of(filled, turn)
            await_freed(freed, turn)
            if SHAPE.experts:
                wanted = member < count
                if SHAPE.width % SPAN:
                    wanted &= depth // 8 < SHAPE.width // 8 - span * (SPAN // 8)
                async_load(stage_of(rings[0], turn), x_at + span * SPAN, wanted)
            else:
                mbarrier.expect(arrived, source[0].block_type.nbytes)
                tma_load(source[0], [top, span * SPAN], arrived, stage_of(rings[0], turn))
            if len(source) > 1:
                async_load(stage_of(rings[1], turn), source[1] + span * source[2] + scale_row, lane_member < count)
            if SHAPE.experts or len(source) > 1:
                async_copy.mbarrier_arrive(arrived, increment_count=False)
            turn += 1


@gluon.jit
def store_outputs(
    result: gl.tensor,
    out: gl.tensor,
    work: gl.tuple,
    top: gl.tensor,
    count: gl.tensor,
    first: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    """`result` has a row for each token from `top` on, and a column for each output from `first` on."""
    breadth: gl.constexpr = result.shape[1]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // breadth, breadth // 8], [4, 1], [1, 0])
    member = gl.arange(0, result.shape[0], gl.SliceLayout(1, layout))[:, None]
    column = gl.multiple_of(first, 8) + gl.arange(0, breadth, gl.SliceLayout(0, layout))[None, :]
    at = out + column + find_slots(work, top, count, member, SHAPE).to(gl.int64) * SHAPE.outputs
    gl.store(at, gl.convert_layout(result, layout), (member < count) & (column // 8 < SHAPE.outputs // 8))


@gluon.jit
def _as_team(
    JOB: gl.constexpr, targets: gl.tuple, room: gl.tuple, work: gl.tuple, TEAM: gl.constexpr, SHAPE: gl.constexpr
) -> None:
    """`warp_specialize` takes no function that is itself an argument."""
    JOB(targets, room, work, TEAM, SHAPE)


@gluon.jit
def _as_fetcher(JOB: gl.constexpr, source: gl.tuple, room: gl.tuple, work: gl.tuple, SHAPE: gl.constexpr) -> None:
    JOB(source, room, work, SHAPE)


@gluon.jit
def share_out(
    MULTIPLY: gl.constexpr,
    targets: gl.tuple,
    FETCH_WEIGHTS: gl.constexpr,
    weights: gl.tuple,
    tokens: gl.tuple,
    room: gl.tuple,
    work: gl.tuple,
    SHAPE: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """Give each warp its job. Gluon cannot build that list in a loop."""
    registers: gl.constexpr = SHAPE.team_registers
    few: gl.constexpr = SHAPE.fetching_registers
    warps: gl.constexpr = token_warps(SHAPE)
    if SHAPE.teams == 1:
        gl.warp_specialize(
            [
                (_as_team, (MULTIPLY, targets, room, work, 0, SHAPE)),
                (_as_fetcher, (FETCH_WEIGHTS, weights, room, work, SHAPE)),
                (_fetch_tokens, (tokens, room, work, SHAPE, CHAINED)),
            ],
            worker_num_warps=[1, warps],
            worker_num_regs=[few, few],
        )
    elif SHAPE.teams == 2:
        gl.warp_specialize(
            [
                (_as_team, (MULTIPLY, targets, room, work, 0, SHAPE)),
                (_as_team, (MULTIPLY, targets, room, work, 1, SHAPE)),
                (_as_fetcher, (FETCH_WEIGHTS, weights, room, work, SHAPE)),
                (_fetch_tokens, (tokens, room, work, SHAPE, CHAINED)),
            ],
            worker_num_warps=[4, 1, warps],
            worker_num_regs=[registers, few, few],
        )
    else:
        gl.warp_specialize(
            [
                (_as_team, (MULTIPLY, targets, room, work, 0, SHAPE)),
                (_as_team, (MULTIPLY, targets, room, work, 1, SHAPE)),
                (_as_team, (MULTIPLY, targets, room, work, 2, SHAPE)),
                (_as_fetcher, (FETCH_WEIGHTS, weights, room, work, SHAPE)),
                (_fetch_tokens, (tokens, room, work, SHAPE, CHAINED)),
            ],
            worker_num_warps=[4, 4, 1, warps],
            worker_num_regs=[registers, registers, few, few],
        )
