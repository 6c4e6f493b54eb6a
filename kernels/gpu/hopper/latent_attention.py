"""Latent attention over a 16-bit cache. One kernel prefills and decodes, so the two have the same bits.

A program has 64 pairs of a token and a head, and takes 64 keys at a time. Its two warp groups each score half of the
keys, and each sum half of the latent. The next keys arrive meanwhile, which Triton's own pipeline has no room for.

Segments are folded as in `softmax.py`. One softmax takes half of the registers, so the folded sums wait in memory, in
the program's `stash`. A decoding row's segments go to different programs, unless it `is_beyond` the partial results.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from batonserve.kernels import batch
from batonserve.kernels.gpu.hopper.copies import RUN, as_matrix, barrier, load_run, store_run
from batonserve.kernels.gpu.launch import await_inputs
from batonserve.kernels.gpu.softmax import NO_PEAK, fold_weights
from batonserve.kernels.gpu.wide_attention import is_beyond

WARPS = 8
_TILE_COUNT, _TILES_AT = gl.constexpr(batch.TILE_COUNT), gl.constexpr(batch.TILES_AT)
_SEGMENT_COUNT, _SEGMENTS_AT = gl.constexpr(batch.SEGMENT_COUNT), gl.constexpr(batch.SEGMENTS_AT)
_STAGES = gl.constexpr(2)


@gluon.constexpr_function
def _halves(columns: int) -> gl.NVMMADistributedLayout:
    """Of a product of which each warp group has half the columns."""
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns // 2, 16])


@gluon.jit
def _fetch(
    source: gl.tuple, room: gl.tuple, stage: gl.tensor, first: gl.tensor, count: gl.tensor, wanted: gl.tensor
) -> None:
    """Start so many rows on their way. A source has the latents and the tails, and a room also their barriers."""
    latents, tails = source
    arrived = room[2].index(stage)
    mbarrier.expect(arrived, latents.block_type.nbytes + tails.block_type.nbytes, wanted)
    load_run(latents, first, count, 0, arrived, room[0].index(stage), wanted)
    load_run(tails, first, count, latents.block_type.shape[2], arrived, room[1].index(stage), wanted)


@gluon.jit
def _room_for(source: gl.tuple, STAGES: gl.constexpr) -> gl.tuple:
    latents, tails = source
    arrived = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(arrived.index(stage), 1)
    return (
        gl.allocate_shared_memory(latents.dtype, [STAGES, 1, RUN, latents.block_type.shape[2]], latents.layout),
        gl.allocate_shared_memory(tails.dtype, [STAGES, 1, RUN, tails.block_type.shape[2]], tails.layout),
        arrived,
    )


@gluon.jit
def _locate(table: gl.tensor, run: gl.tensor, length: gl.tensor, BLOCK: gl.constexpr, HEIGHT: gl.constexpr) -> gl.tuple:
    """A run's first row in the cache, and how many are written. Later ones may hold NaN."""
    block = gl.load(table + run // (BLOCK // RUN), run * RUN < length, other=0)
    return block * HEIGHT + run % (BLOCK // RUN) * RUN, gl.minimum(length - run * RUN, RUN)


@gluon.jit
def _add_run(
    softmax: gl.tuple,
    query: gl.tuple,
    keys: gl.tuple,
    stage: gl.tensor,
    weights_room: gl.tensor,
    last_seen: gl.tensor,
    SCALE: gl.constexpr,
) -> gl.tuple:
    """Each row sees the run's keys up to its `last_seen`. The mass stays apart for each of the 64, until the end."""
    peak, masses, sums = softmax
    scale: gl.constexpr = 1.4426950408889634 * SCALE
    latents = as_matrix(keys[0].index(stage))
    tails = as_matrix(keys[1].index(stage))
    scores = gl.zeros_like(masses)
    scores = hopper.warpgroup_mma(query[0], latents.permute((1, 0)), scores, use_acc=False, is_async=True)
    scores = hopper.warpgroup_mma(query[1], tails.permute((1, 0)), scores, is_async=True)
    scores = hopper.warpgroup_mma_wait(0, deps=[scores])
    key = gl.arange(0, RUN, gl.SliceLayout(0, _halves(RUN)))
    scores = gl.where(key[None, :] <= last_seen[:, None], scores, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights = gl.exp2(gl.fma(scores, gl.full_like(scores, scale), -new_peak[:, None]))
    weights_room.store(weights.to(weights_room.dtype))
    hopper.fence_async_shared()
    shrink = gl.exp2(peak - new_peak)
    masses = gl.fma(masses, shrink[:, None], weights)
    sums *= _beside(shrink, sums)
    barrier()
    return new_peak, masses, hopper.warpgroup_mma(weights_room, latents, sums)


@gluon.jit
def _beside(of_rows: gl.tensor, sums: gl.tensor) -> gl.tensor:
    return gl.convert_layout(of_rows, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _stash_offsets(sums: gl.tensor) -> gl.tensor:
    """Eight columns of all rows lie together, as they do in a warp."""
    size: gl.constexpr = sums.shape[1]
    flat = sums.reshape([RUN, size // 8, 8]).permute([1, 0, 2]).reshape([RUN * size])
    offsets = gl.arange(0, RUN * size, flat.type.layout).reshape([size // 8, RUN, 8]).permute([1, 0, 2])
    offsets = gl.convert_layout(offsets.reshape([RUN, size]), sums.type.layout, assert_trivial=True)
    return gl.max_contiguous(gl.multiple_of(offsets, [1, 8]), [1, 8])


@gluon.jit
def _find_work(
    item: gl.tensor,
    lists: gl.tuple,
    HEADS: gl.constexpr,
    TILE_PARTS: gl.constexpr,
    SEGMENT: gl.constexpr,
    CAPACITY: gl.constexpr,
) -> gl.tuple:
    """Its first row, first pair and number of pairs, which may be none. Then its segment, or -1 for all of them."""
    words, positions, partials = lists
    row_parts: gl.constexpr = (HEADS + RUN - 1) // RUN
    later = item - gl.load(words + _TILE_COUNT) * TILE_PARTS
    if later < 0:
        tile = words + gl.load(words + _TILES_AT) + 2 * (item // TILE_PARTS)
        row = gl.load(tile)
        tokens = gl.load(tile + 1)
        first_pair = item % TILE_PARTS * RUN
        segment = -1
    else:
        entry = words + gl.load(words + _SEGMENTS_AT) + 2 * (later // row_parts)
        row = gl.load(entry)
        segment = gl.load(entry + 1)
        position = gl.load(positions + row)
        whole = (position < SEGMENT) | is_beyond(position, gl.load(partials + row), SEGMENT, CAPACITY)
        tokens = gl.where(whole & (segment > 0), 0, 1)
        first_pair = later % row_parts * RUN
        segment = gl.where(whole, -1, segment)
    return row, first_pair, gl.minimum(tokens * HEADS - first_pair, RUN), segment


@gluon.jit
def latent_attention(
    query_latents: gl.tensor,
    query_tails: gl.tensor,
    key_latents: gl.tensor,
    key_tails: gl.tensor,
    out: gl.tensor,
    words: gl.tensor,
    positions: gl.tensor,
    tables: gl.tensor,
    partials: gl.tensor,
    partial_sums: gl.tensor,
    partial_scales: gl.tensor,
    stashes: gl.tensor,
    SCALE: gl.constexpr,
    HEADS: gl.constexpr,
    TILE_PARTS: gl.constexpr,
    BLOCK: gl.constexpr,
    HEIGHT: gl.constexpr,
    SEGMENT: gl.constexpr,
    CAPACITY: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """The first five are `copies.runs_of` their tensors. A tile of the batch has up to `TILE_PARTS` items."""
    size: gl.constexpr = out.block_type.shape[2]
    span: gl.constexpr = SEGMENT // RUN
    by_score: gl.constexpr = gl.SliceLayout(1, _halves(RUN))
    pair = gl.arange(0, RUN, by_score)
    column = gl.arange(0, size, gl.SliceLayout(0, _halves(size)))[None, :]
    cache = key_latents, key_tails
    query_room = _room_for((query_latents, query_tails), 1)
    keys = _room_for(cache, _STAGES)
    query = as_matrix(query_room[0].index(0)), as_matrix(query_room[1].index(0))
    weights_room = gl.allocate_shared_memory(out.dtype, [RUN, RUN], gl.NVMMASharedLayout(128, 16))
    hopper.fence_async_shared()
    barrier()

    items = gl.load(words + _TILE_COUNT) * TILE_PARTS + gl.load(words + _SEGMENT_COUNT) * ((HEADS + RUN - 1) // RUN)
    programs = gl.num_programs(0)
    queries_taken = 0
    runs_taken = 0
    for turn in range(gl.cdiv(items, programs)):
        # The longest come first, so dealing them back and forth evens out the work.
        item = turn * programs + gl.where(turn % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
        row, first_pair, pairs, segment = _find_work(
            gl.minimum(item, items - 1), (words, positions, partials), HEADS, TILE_PARTS, SEGMENT, CAPACITY
        )
        if (item < items) & (pairs > 0):
            start = gl.load(positions + row)
            table = words + gl.load(tables + row)
            length = start + (first_pair + pairs - 1) // HEADS + 1
            first = gl.maximum(segment, 0) * span
            if segment >= 0:
                length = gl.minimum(length, (segment + 1) * SEGMENT)
            stop = gl.cdiv(length, RUN)
            position = start + (first_pair + gl.minimum(pair, pairs - 1)) // HEADS
            leading = _locate(table, first, length, BLOCK, HEIGHT), _locate(table, first + 1, length, BLOCK, HEIGHT)
            await_inputs(CHAINED)  # this late, so that the loads above overlap the kernel before
            _fetch(cache, keys, runs_taken % _STAGES, *leading[0], True)
            tma.store_wait(0)  # the last item's result leaves from the query's room
            _fetch((query_latents, query_tails), query_room, 0, row * HEADS + first_pair, pairs, True)
            _fetch(cache, keys, (runs_taken + 1) % _STAGES, *leading[1], first + 1 < stop)
            mbarrier.wait(query_room[2].index(0), queries_taken % 2)
            queries_taken += 1

            folded = gl.full([RUN], NO_PEAK, gl.float32, by_score), gl.zeros([RUN], gl.float32, by_score)
            for begin in range(first, stop, span):
                peak = gl.full([RUN], NO_PEAK, gl.float32, by_score)
                masses = gl.zeros([RUN, RUN], gl.float32, _halves(RUN))
                sums = gl.zeros([RUN, size], gl.float32, _halves(size))
                for run in range(begin, gl.minimum(begin + span, stop)):
                    coming = _locate(table, run + _STAGES, length, BLOCK, HEIGHT)
                    stage = runs_taken % _STAGES
                    mbarrier.wait(keys[2].index(stage), runs_taken // _STAGES % 2)
                    peak, masses, sums = _add_run(
                        (peak, masses, sums), query, keys, stage, weights_room, position - run * RUN, SCALE
                    )
                    barrier()
                    _fetch(cache, keys, stage, *coming, run + _STAGES < stop)
                    runs_taken += 1
                mass = gl.sum(masses, 1)

                if segment >= 0:
                    slot = (gl.load(partials + row) + segment) * HEADS + first_pair + pair
                    gl.store(partial_scales + 2 * slot, peak, pair < pairs)
                    gl.store(partial_scales + 2 * slot + 1, mass, pair < pairs)
                    gl.store(partial_sums + _beside(slot, sums) * size + column, sums, _beside(pair, sums) < pairs)
                else:
                    peak, mass, old, new = fold_weights(folded, (peak, mass))
                    folded = peak, mass
                    stash = stashes + gl.program_id(0) * (RUN * size) + _stash_offsets(sums)
                    earlier = gl.load(stash, begin > 0, other=0.0) * _beside(old, sums)
                    sums = gl.fma(sums, _beside(new, sums), earlier)
                    if begin + span < stop:
                        gl.store(stash, sums)
                    else:
                        sums *= _beside(gl.div_rn(gl.full_like(mass, 1.0), mass), sums)
                        query[0].store(sums.to(out.dtype))
                        hopper.fence_async_shared()
                        barrier()
                        store_run(out, row * HEADS + first_pair, pairs, query_room[0].index(0))
    if gl.program_id(0) == 0:  # other programs that found no item make room at once
        await_inputs(CHAINED)
    tma.store_wait(0)
