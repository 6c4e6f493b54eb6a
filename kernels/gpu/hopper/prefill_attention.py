"""Prefill attention over 16-bit blocks of `RUN` keys, with the bits of the kernels in `gpu/attention.py`.

Programs stay, and take item after item. One warp fetches keys and values, and a warp group attends for each part of
the item. In a step it starts two products, a run's scores and the sum of the values of the run before, and then weighs
the scores.

Wide heads leave no registers for the queries, which wait in shared memory, or for the folded sums, which have a stash.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from batonserve.kernels.gpu.hopper.copies import RUN
from batonserve.kernels.gpu.hopper.prefill_items import LINES, PARTS, find_item, keys_seen, pairs_of, part_of
from batonserve.kernels.gpu.hopper.prefill_ring import (
    await_keys,
    await_turn,
    await_values,
    fill,
    free_keys,
    free_values,
    keys_of,
    new_ring,
    pass_turn,
)
from batonserve.kernels.gpu.hopper.prefill_softmax import (
    BY_ROW,
    LOG2_E,
    SCORES,
    add_mass,
    beside,
    fold_sums,
    load_sums,
    shrunk,
    store_sums,
    view_of,
    weigh,
)
from batonserve.kernels.gpu.hopper.renamed import async_load, meet
from batonserve.kernels.gpu.launch import await_inputs
from batonserve.kernels.gpu.softmax import NO_PEAK, fold_weights

WARPS = 4


@gluon.jit
def _fetch(cache: gl.tensor, ring: gl.tuple, lists: gl.tuple, horizons: gl.tensor, SHAPE: gl.constexpr) -> None:
    words, positions, tables = lists
    items_done = 0
    runs_done = 0
    item = find_item(items_done, words, SHAPE)
    while item[2] > 0:
        kv_head, row, _ = item
        table = words + gl.load(tables + row)
        first, length = keys_seen(item, gl.load(positions + row), horizons, SHAPE)
        for run in range(first, gl.cdiv(length, RUN)):
            slot = (gl.load(table + run) * 2 * SHAPE.kv_heads + kv_head) * RUN
            fill(ring, runs_done, cache, slot, gl.minimum(length - run * RUN, RUN), SHAPE)  # later slots may hold NaN
            runs_done += 1
        items_done += 1
        item = find_item(items_done, words, SHAPE)


@gluon.jit
def _fetch_queries(room: gl.tensor, qkv: gl.tensor, item: gl.tuple, PART: gl.constexpr, SHAPE: gl.constexpr) -> None:
    """Not through the copy engine, whose tiles could not hold groups of seven heads."""
    queries, real = part_of(qkv, SHAPE.qkv_heads, item, PART, SHAPE)
    meet()
    async_load(room, queries, real)
    async_copy.commit_group()


@gluon.jit
def _await_queries(room: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    async_copy.wait_group(0)
    if SHAPE.wide:
        hopper.fence_async_shared()
    meet()
    return room if SHAPE.wide else room.load(gl.DotOperandLayout(0, SCORES, 2))


@gluon.jit
def _start_scores(queries: gl.tensor, keys: gl.tensor) -> gl.tensor:
    scores = gl.zeros([RUN, RUN], gl.float32, SCORES)
    return hopper.warpgroup_mma(queries, keys.permute((1, 0)), scores, use_acc=False, is_async=True)


@gluon.jit
def _rounded(weights: gl.tensor, sums: gl.tensor, TYPE: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights.to(TYPE), gl.DotOperandLayout(0, sums.type.layout, 2), assert_trivial=True)


@gluon.jit
def _attend(
    ring: gl.tuple,
    query_rooms: gl.tensor,
    lists: gl.tuple,
    horizons: gl.tensor,
    qkv: gl.tensor,
    out: gl.tensor,
    sinks: gl.tensor,
    stashes: gl.tensor,
    PART: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    """The mass and the sums are a run behind the peak. While `fresh`, that run is the first of its segment."""
    size: gl.constexpr = SHAPE.size
    span: gl.constexpr = SHAPE.segment // RUN
    dtype: gl.constexpr = out.dtype.element_ty
    words, positions, _ = lists
    query_room = query_rooms.index(PART)
    stash = stashes + (gl.program_id(0) * PARTS + PART) * (RUN * size) if SHAPE.wide else None
    no_peak = gl.full([RUN], NO_PEAK, gl.float32, BY_ROW)
    no_mass = gl.zeros([RUN], gl.float32, BY_ROW)
    no_sums = gl.zeros([RUN, size], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, size, 16]))
    items_done = 0
    runs_done = 0
    item = find_item(items_done, words, SHAPE)
    start = gl.load(positions + item[1])
    _fetch_queries(query_room, qkv, item, PART, SHAPE)
    if PART == 1:
        pass_turn(PART)
    while item[2] > 0:
        gl.assume(runs_done >= 0)
        items_done += 1
        next_item = find_item(items_done, words, SHAPE)
        first, length = keys_seen(item, start, horizons, SHAPE)
        stop = gl.cdiv(length, RUN)
        view = view_of(item, start, horizons, PART, SHAPE)

        queries = _await_queries(query_room, SHAPE)
        await_keys(ring, runs_done, True)
        scores = hopper.warpgroup_mma_wait(0, deps=[_start_scores(queries, keys_of(ring, runs_done))])
        free_keys(runs_done, SHAPE)
        weights, peak, shrink, subtotals = weigh(scores, no_peak, first, view, SHAPE)
        rounded = _rounded(weights, no_sums, dtype)
        mass = no_mass
        sums = no_sums
        fresh = gl.to_tensor(True)
        folded = no_peak, no_mass
        folded_sums = no_sums
        if not SHAPE.wide:
            _fetch_queries(query_room, qkv, next_item, PART, SHAPE)
        await_keys(ring, runs_done + 1, first + 1 < stop)

        for run in range(first + 1, stop):
            gl.assume((runs_done >= 0) & (runs_done < 2**30))
            gl.assume(run >= 0)
            await_turn(PART)
            scoring = _start_scores(queries, keys_of(ring, runs_done + 1))
            values = await_values(ring, runs_done, SHAPE)
            summing = hopper.warpgroup_mma(rounded, values, sums, use_acc=~fresh, is_async=True)
            pass_turn(PART)
            scores = hopper.warpgroup_mma_wait(1, deps=[scoring])
            free_keys(runs_done + 1, SHAPE)

            fresh = run % span == 0
            weighed = weigh(scores, gl.where(fresh, no_peak, peak), run, view, SHAPE)
            mass = add_mass(mass, shrink, subtotals)
            ended = peak, mass
            mass = gl.where(fresh, no_mass, mass)
            weights, peak, shrink, subtotals = weighed
            # This wait is a loop, which keeps the assembler from moving the next one ahead of the softmax.
            await_keys(ring, runs_done + 2, run + 1 < stop)
            waited = hopper.warpgroup_mma_wait(0, deps=[summing, weights, subtotals, shrink, rounded])
            sums, weights, subtotals, shrink, rounded = waited
            free_values(runs_done, SHAPE)
            runs_done += 1

            rounded = _rounded(weights, sums, dtype)
            if SHAPE.wide:  # they are rounded here and not later, since the fold needs their registers
                rounded = hopper.warpgroup_mma_wait(0, deps=[rounded])
            if fresh:
                folded_peak, folded_mass, old, new = fold_weights(folded, ended)
                folded = folded_peak, folded_mass
                if SHAPE.wide:
                    sums = store_sums(stash, fold_sums(load_sums(stash, run > first + span, sums), old, sums, new))
                else:
                    folded_sums = fold_sums(folded_sums, old, sums, new)
            else:
                sums = shrunk(sums, shrink)

        values = await_values(ring, runs_done, SHAPE)
        summing = hopper.warpgroup_mma(rounded, values, sums, use_acc=~fresh, is_async=True)
        if SHAPE.wide:
            _fetch_queries(query_room, qkv, next_item, PART, SHAPE)
        elif item[2] > PARTS * RUN:
            # Never so. But if only the loop's products read the queries, ptxas 12 may give their registers away in it.
            query_room.store(queries)
        start = gl.load(positions + next_item[1])
        peak, mass, old, new = fold_weights(folded, (peak, add_mass(mass, shrink, subtotals)))
        if sinks is not None:
            head = item[0] * (SHAPE.heads // SHAPE.kv_heads) + pairs_of(PART, SCORES, SHAPE)[1]
            sink = gl.load(sinks + head) * LOG2_E, gl.full_like(mass, 1.0)
            peak, mass, kept, added = fold_weights((peak, mass), sink)
        sums, rounded = hopper.warpgroup_mma_wait(0, deps=[summing, rounded])
        free_values(runs_done, SHAPE)
        runs_done += 1

        if SHAPE.wide:
            folded_sums = load_sums(stash, (stop - 1) // span > first // span, sums)
        sums = fold_sums(folded_sums, old, sums, new)
        if sinks is not None:
            sums = fold_sums(sums, kept, no_sums, added)
        sums *= beside(gl.div_rn(gl.full_like(mass, 1.0), mass), sums)
        results, real = part_of(out, SHAPE.heads, item, PART, SHAPE)
        gl.store(results, gl.convert_layout(sums.to(dtype), LINES), real)
        item = next_item
    if PART == 0:
        await_turn(PART)


@gluon.jit
def prefill_attention(
    qkv: gl.tensor,
    cache: gl.tensor,
    words: gl.tensor,
    positions: gl.tensor,
    tables: gl.tensor,
    horizons: gl.tensor,
    out: gl.tensor,
    sinks: gl.tensor,
    stashes: gl.tensor,
    SHAPE: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """The cache is `copies.runs_of` its tensor."""
    lists = words, positions, tables
    ring = new_ring(cache, SHAPE)
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([RUN, SHAPE.size], cache.dtype)
    query_rooms = gl.allocate_shared_memory(cache.dtype, [PARTS, RUN, SHAPE.size], layout)
    hopper.fence_async_shared()
    await_inputs(CHAINED)
    gl.warp_specialize(
        [
            (_attend, (ring, query_rooms, lists, horizons, qkv, out, sinks, stashes, gl.constexpr(0), SHAPE)),
            (_attend, (ring, query_rooms, lists, horizons, qkv, out, sinks, stashes, gl.constexpr(1), SHAPE)),
            (_fetch, (cache, ring, lists, horizons, SHAPE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
