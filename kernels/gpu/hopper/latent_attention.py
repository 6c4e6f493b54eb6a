"""Latent attention over a 16-bit cache. One kernel prefills and decodes, so the two have the same bits.

An item of work has 64 pairs of a token and a head, and takes a run of 64 keys at a time. A program's warps have three
jobs, which overlap: one fetches, four score the keys, and eight sum the latents.

Segments are folded as in `softmax.py`. One softmax takes half of the registers, so the folded sums wait in memory, in
the program's stash. A decoding row's segments go to different programs, unless it `is_beyond` the partial results.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from batonserve.kernels import batch
from batonserve.kernels.gpu.hopper.copies import RUN, as_matrix, load_run
from batonserve.kernels.gpu.hopper.renamed import meet
from batonserve.kernels.gpu.hopper.ring import await_filled, await_freed, new_barriers, signal, stage_of
from batonserve.kernels.gpu.launch import await_inputs
from batonserve.kernels.gpu.softmax import NO_PEAK, fold_weights
from batonserve.kernels.gpu.wide_attention import is_beyond

WARPS = 8
_TILE_COUNT, _TILES_AT = gl.constexpr(batch.TILE_COUNT), gl.constexpr(batch.TILES_AT)
_SEGMENT_COUNT, _SEGMENTS_AT = gl.constexpr(batch.SEGMENT_COUNT), gl.constexpr(batch.SEGMENTS_AT)
_STAGES = gl.constexpr(2)
_FOLDS = gl.constexpr(4)
"""Scoring is at most `_STAGES` segments ahead of the last run that was summed, so this ring never overtakes itself."""
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, RUN.value, 16]))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@dataclass(frozen=True)
class Shape:
    scale: float
    heads: int
    tile_parts: int
    """The items of one of the batch's tiles."""
    row_parts: int
    """Those of one segment of a decoding row."""
    block: int
    height: int
    """A block's rows in the cache."""
    segment: int
    capacity: int


@gluon.jit
def _item_count(lists: gl.tuple, SHAPE: gl.constexpr) -> gl.tensor:
    return gl.load(lists[0] + _TILE_COUNT) * SHAPE.tile_parts + gl.load(lists[0] + _SEGMENT_COUNT) * SHAPE.row_parts


@gluon.jit
def _find_work(turn: gl.tensor, items: gl.tensor, lists: gl.tuple, SHAPE: gl.constexpr) -> gl.tuple:
    """The program's next item: its first row, its first pair there and how many it has, its first run and where its
    keys end, and the place of its partial results, or -1 if it is whole. It may have no runs.
    """
    words, positions, _, partials = lists
    programs = gl.num_programs(0)
    # The longest come first, so dealing them back and forth evens out the work.
    item = turn * programs + gl.where(turn % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    real = item < items
    item = gl.minimum(item, items - 1)
    later = item - gl.load(words + _TILE_COUNT) * SHAPE.tile_parts
    first = 0
    partial = -1
    if later < 0:
        tile = words + gl.load(words + _TILES_AT) + 2 * (item // SHAPE.tile_parts)
        row = gl.load(tile)
        first_pair = item % SHAPE.tile_parts * RUN
        pairs = gl.minimum(gl.load(tile + 1) * SHAPE.heads - first_pair, RUN)
        length = gl.load(positions + row) + (first_pair + pairs - 1) // SHAPE.heads + 1
        real &= pairs > 0
    else:
        entry = words + gl.load(words + _SEGMENTS_AT) + 2 * (later // SHAPE.row_parts)
        row = gl.load(entry)
        segment = gl.load(entry + 1)
        first_pair = later % SHAPE.row_parts * RUN
        pairs = gl.minimum(SHAPE.heads - first_pair, RUN)
        length = gl.load(positions + row) + 1
        first_partial = gl.load(partials + row)
        if (length <= SHAPE.segment) | is_beyond(length - 1, first_partial, SHAPE.segment, SHAPE.capacity):
            real &= segment == 0
        else:
            first = segment * (SHAPE.segment // RUN)
            length = gl.minimum(length, (segment + 1) * SHAPE.segment)
            partial = (first_partial + segment) * SHAPE.heads + first_pair
    return row, first_pair, pairs, first, gl.where(real, length, 0), partial


@gluon.jit
def _new_room(source: gl.tuple, STAGES: gl.constexpr) -> gl.tuple:
    """For latents and their tails, with the barriers that say filled and freed."""
    latents, tails = source
    return (
        gl.allocate_shared_memory(latents.dtype, [STAGES, 1, RUN, latents.block_type.shape[2]], latents.layout),
        gl.allocate_shared_memory(tails.dtype, [STAGES, 1, RUN, tails.block_type.shape[2]], tails.layout),
        new_barriers(STAGES),
        new_barriers(STAGES),
    )


@gluon.jit
def _fill(room: gl.tuple, turn: gl.tensor, source: gl.tuple, first: gl.tensor, count: gl.tensor) -> None:
    latents, tails = source
    filled = stage_of(room[2], turn)
    await_freed(room[3], turn)
    mbarrier.expect(filled, latents.block_type.nbytes + tails.block_type.nbytes)
    load_run(latents, first, count, 0, filled, stage_of(room[0], turn))
    load_run(tails, first, count, latents.block_type.shape[2], filled, stage_of(room[1], turn))


@gluon.jit
def _fetch(
    queries: gl.tuple,
    cache: gl.tuple,
    query_room: gl.tuple,
    key_room: gl.tuple,
    lists: gl.tuple,
    SHAPE: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """Everything that the other warps write follows from what this one fetches, so it alone awaits the inputs."""
    runs_a_block: gl.constexpr = SHAPE.block // RUN
    items = _item_count(lists, SHAPE)
    queries_done = 0
    runs_done = 0
    for turn in range(gl.cdiv(items, gl.num_programs(0))):
        row, first_pair, pairs, first, length, _ = _find_work(turn, items, lists, SHAPE)
        table = lists[0] + gl.load(lists[2] + row)
        for run in range(first, gl.cdiv(length, RUN)):
            slot = gl.load(table + run // runs_a_block) * SHAPE.height + run % runs_a_block * RUN
            if run == first:
                await_inputs(CHAINED)
                _fill(query_room, queries_done, queries, row * SHAPE.heads + first_pair, pairs)
                queries_done += 1
            _fill(key_room, runs_done, cache, slot, gl.minimum(length - run * RUN, RUN))  # later slots may hold NaN
            runs_done += 1
    if gl.program_id(0) == 0:  # other programs that found no item make room at once
        await_inputs(CHAINED)


@gluon.jit
def _score(
    query_room: gl.tuple,
    key_room: gl.tuple,
    shrinks: gl.tuple,
    folds: gl.tuple,
    lists: gl.tuple,
    partial_scales: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    """A run's weights take the place of its keys' tails. After a segment come the three factors that fold it."""
    span: gl.constexpr = SHAPE.segment // RUN
    scale: gl.constexpr = 1.4426950408889634 * SHAPE.scale
    by_row: gl.constexpr = gl.SliceLayout(1, _SCORES)
    pair = gl.arange(0, RUN, by_row)
    key = gl.arange(0, RUN, gl.SliceLayout(0, _SCORES))[None, :]
    query = as_matrix(query_room[0].index(0))
    query_tails = as_matrix(query_room[1].index(0))
    items = _item_count(lists, SHAPE)
    queries_done = 0
    runs_done = 0
    folds_done = 0
    for turn in range(gl.cdiv(items, gl.num_programs(0))):
        row, first_pair, pairs, first, length, partial = _find_work(turn, items, lists, SHAPE)
        stop = gl.cdiv(length, RUN)
        position = gl.load(lists[1] + row) + (first_pair + gl.minimum(pair, pairs - 1)) // SHAPE.heads
        folded = gl.full([RUN], NO_PEAK, gl.float32, by_row), gl.zeros([RUN], gl.float32, by_row)
        if first < stop:
            await_filled(query_room[2], queries_done)
        for begin in range(first, stop, span):
            peak = gl.full([RUN], NO_PEAK, gl.float32, by_row)
            mass = gl.zeros([RUN], gl.float32, by_row)
            for run in range(begin, gl.minimum(begin + span, stop)):
                latents = as_matrix(stage_of(key_room[0], runs_done))
                tails = as_matrix(stage_of(key_room[1], runs_done))
                await_filled(key_room[2], runs_done)
                scores = gl.zeros([RUN, RUN], gl.float32, _SCORES)
                scores = hopper.warpgroup_mma(query, latents.permute((1, 0)), scores, use_acc=False, is_async=True)
                scores = hopper.warpgroup_mma(query_tails, tails.permute((1, 0)), scores, is_async=True)
                scores = hopper.warpgroup_mma_wait(0, deps=[scores])
                meet()
                mbarrier.arrive(query_room[3].index(0), pred=run + 1 == stop)
                if (run + 1) * RUN > length - RUN:  # an item has at most 64 tokens
                    scores = gl.where(key <= position[:, None] - run * RUN, scores, float("-inf"))
                new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
                weights = gl.exp2(gl.fma(scores, gl.full_like(scores, scale), -new_peak[:, None]))
                shrink = gl.exp2(peak - new_peak)
                tails.store(weights.to(tails.dtype))
                stage_of(shrinks[0], runs_done).store(shrink)
                hopper.fence_async_shared()
                signal(shrinks[1], runs_done)
                mass = gl.fma(mass, shrink, gl.sum(weights, 1))
                peak = new_peak
                runs_done += 1
            if partial >= 0:
                gl.store(partial_scales + 2 * (partial + pair), peak, pair < pairs)
                gl.store(partial_scales + 2 * (partial + pair) + 1, mass, pair < pairs)
            else:
                peak, mass, old, new = fold_weights(folded, (peak, mass))
                folded = peak, mass
                stage_of(folds[0], folds_done).store(old)
                stage_of(folds[1], folds_done).store(new)
                stage_of(folds[2], folds_done).store(gl.div_rn(gl.full_like(mass, 1.0), mass))
                signal(folds[3], folds_done)
                folds_done += 1
        queries_done += (first < stop).to(gl.int32)


@gluon.jit
def _stash_offsets(sums: gl.tensor) -> gl.tensor:
    """Eight columns of all rows lie together, as they do in a warp."""
    size: gl.constexpr = sums.shape[1]
    flat = sums.reshape([RUN, size // 8, 8]).permute([1, 0, 2]).reshape([RUN * size])
    offsets = gl.arange(0, RUN * size, flat.type.layout).reshape([size // 8, RUN, 8]).permute([1, 0, 2])
    offsets = gl.convert_layout(offsets.reshape([RUN, size]), sums.type.layout, assert_trivial=True)
    return gl.max_contiguous(gl.multiple_of(offsets, [1, 8]), [1, 8])


@gluon.jit
def _sum(
    key_room: gl.tuple,
    shrinks: gl.tuple,
    folds: gl.tuple,
    lists: gl.tuple,
    out: gl.tensor,
    partial_sums: gl.tensor,
    stashes: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    """Each of two warp groups has half of the latent's values."""
    size: gl.constexpr = key_room[0].shape[3]
    span: gl.constexpr = SHAPE.segment // RUN
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16])  # of 256, it would not compile
    by_row: gl.constexpr = gl.SliceLayout(1, layout)
    pair = gl.arange(0, RUN, by_row)[:, None]
    column = gl.arange(0, size, gl.SliceLayout(0, layout))[None, :]
    items = _item_count(lists, SHAPE)
    runs_done = 0
    folds_done = 0
    for turn in range(gl.cdiv(items, gl.num_programs(0))):
        row, first_pair, pairs, first, length, partial = _find_work(turn, items, lists, SHAPE)
        stop = gl.cdiv(length, RUN)
        for begin in range(first, stop, span):
            sums = gl.zeros([RUN, size], gl.float32, layout)
            for _ in range(begin, gl.minimum(begin + span, stop)):
                await_filled(shrinks[1], runs_done)
                sums *= stage_of(shrinks[0], runs_done).load(by_row)[:, None]
                weights = as_matrix(stage_of(key_room[1], runs_done))
                sums = hopper.warpgroup_mma(weights, as_matrix(stage_of(key_room[0], runs_done)), sums)
                signal(key_room[3], runs_done)
                runs_done += 1
            if partial >= 0:
                gl.store(partial_sums + (partial + pair) * size + column, sums, pair < pairs)
            else:
                stash = stashes + gl.program_id(0) * (RUN * size) + _stash_offsets(sums)
                await_filled(folds[3], folds_done)
                old = stage_of(folds[0], folds_done).load(by_row)[:, None]
                new = stage_of(folds[1], folds_done).load(by_row)[:, None]
                sums = gl.fma(sums, new, gl.load(stash, begin > 0, other=0.0) * old)
                if begin + span < stop:
                    gl.store(stash, sums)
                else:
                    sums *= stage_of(folds[2], folds_done).load(by_row)[:, None]
                    out_at = out + (row * SHAPE.heads + first_pair + pair).to(gl.int64) * size
                    gl.store(out_at + column, sums.to(out.dtype.element_ty), pair < pairs)
                folds_done += 1


@gluon.jit
def latent_attention(
    query_latents: gl.tensor,
    query_tails: gl.tensor,
    key_latents: gl.tensor,
    key_tails: gl.tensor,
    words: gl.tensor,
    positions: gl.tensor,
    tables: gl.tensor,
    partials: gl.tensor,
    out: gl.tensor,
    partial_sums: gl.tensor,
    partial_scales: gl.tensor,
    stashes: gl.tensor,
    SHAPE: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """The first four are `copies.runs_of` their tensors."""
    queries = query_latents, query_tails
    cache = key_latents, key_tails
    lists = words, positions, tables, partials
    query_room = _new_room(queries, 1)
    key_room = _new_room(cache, _STAGES)
    shrinks = gl.allocate_shared_memory(gl.float32, [_STAGES, RUN], _PLAIN), new_barriers(_STAGES)
    folds = (
        gl.allocate_shared_memory(gl.float32, [_FOLDS, RUN], _PLAIN),
        gl.allocate_shared_memory(gl.float32, [_FOLDS, RUN], _PLAIN),
        gl.allocate_shared_memory(gl.float32, [_FOLDS, RUN], _PLAIN),
        new_barriers(_FOLDS),
    )
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_sum, (key_room, shrinks, folds, lists, out, partial_sums, stashes, SHAPE)),
            (_score, (query_room, key_room, shrinks, folds, lists, partial_scales, SHAPE)),
            (_fetch, (queries, cache, query_room, key_room, lists, SHAPE, CHAINED)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[104, 24],
    )
