"""Attention over each row's chosen keys, in a 16-bit cache. It has the bits of the kernels in `sparse/attention.py`.

Triton would let both warp groups compute all the scores, and has no room for runs of 64 keys. Here each group scores
half of a run's keys, and sums half of the latent, while the next run is gathered.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from batonserve.kernels.gpu.hopper.copies import RUN
from batonserve.kernels.gpu.hopper.renamed import async_load, meet
from batonserve.kernels.gpu.launch import await_inputs
from batonserve.kernels.gpu.softmax import NO_PEAK, row_sums

WARPS = 8
_STAGES = gl.constexpr(2)
_COPIED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0]))
"""A thread has pieces of only two rows, and so needs only two addresses."""
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.constexpr_function
def _halves(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns // 2, 16])


@gluon.jit
def _beside(of_rows: gl.tensor, sums: gl.tensor) -> gl.tensor:
    return gl.convert_layout(of_rows, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _gather(matrix: gl.tensor, rows: gl.tensor, latents: gl.tensor, tails: gl.tensor, wanted: gl.tensor) -> None:
    """Start these rows on their way into shared memory."""
    size: gl.constexpr = latents.shape[1]
    tail: gl.constexpr = tails.shape[1]
    at = (matrix + rows.to(gl.int64) * (size + tail))[:, None]
    if wanted:
        async_load(latents, at + gl.arange(0, size, gl.SliceLayout(0, _COPIED))[None, :])
        async_load(tails, at + gl.arange(size, size + tail, gl.SliceLayout(0, _COPIED))[None, :])
    async_copy.commit_group()


@gluon.jit
def _load_slots(chosen: gl.tensor, run: gl.tensor, count: gl.tensor) -> gl.tensor:
    return gl.load(chosen + gl.minimum(run * RUN + gl.arange(0, RUN, gl.SliceLayout(1, _COPIED)), count - 1))


@gluon.jit
def _add_run(
    softmax: gl.tuple, query: gl.tuple, keys: gl.tuple, weights_room: gl.tensor, present: gl.tensor, SCALE: gl.constexpr
) -> gl.tuple:
    scale: gl.constexpr = 1.4426950408889634 * SCALE
    peak, masses, sums = softmax
    scores = hopper.warpgroup_mma(query[0], keys[0].permute((1, 0)), gl.zeros_like(masses), is_async=True)
    scores = hopper.warpgroup_mma(query[1], keys[1].permute((1, 0)), scores, is_async=True)
    scores = hopper.warpgroup_mma_wait(0, deps=[scores])
    scores = gl.where(gl.arange(0, RUN, gl.SliceLayout(0, _halves(RUN)))[None, :] < present, scores, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights = gl.exp2(gl.fma(scores, gl.full_like(scores, scale), -new_peak[:, None]))
    weights_room.store(weights.to(weights_room.dtype))
    hopper.fence_async_shared()
    shrink = gl.exp2(peak - new_peak)
    masses = gl.fma(masses, shrink[:, None], weights)
    sums *= _beside(shrink, sums)
    meet()
    return new_peak, masses, hopper.warpgroup_mma(weights_room, keys[0], sums)


@gluon.jit
def attend_chosen_on_hopper(
    queries: gl.tensor,
    cache: gl.tensor,
    chosen: gl.tensor,
    positions: gl.tensor,
    out: gl.tensor,
    SCALE: gl.constexpr,
    HEADS: gl.constexpr,
    SIZE: gl.constexpr,
    TAIL: gl.constexpr,
    TOP_K: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """Each program has `RUN` heads of one row."""
    kind: gl.constexpr = out.dtype.element_ty
    parts: gl.constexpr = (HEADS + RUN - 1) // RUN
    row = gl.program_id(0) // parts
    head = gl.program_id(0) % parts * RUN + gl.arange(0, RUN, gl.SliceLayout(1, _COPIED))
    count = gl.minimum(gl.load(positions + row) + 1, TOP_K)
    runs = gl.cdiv(count, RUN)
    chosen += row.to(gl.int64) * TOP_K
    await_inputs(CHAINED)
    if count > 0:
        query_latents = gl.allocate_shared_memory(kind, [RUN, SIZE], _SWIZZLED)
        query_tails = gl.allocate_shared_memory(kind, [RUN, TAIL], _SWIZZLED)
        latents = gl.allocate_shared_memory(kind, [_STAGES, RUN, SIZE], _SWIZZLED)
        tails = gl.allocate_shared_memory(kind, [_STAGES, RUN, TAIL], _SWIZZLED)
        weights_room = gl.allocate_shared_memory(kind, [RUN, RUN], _SWIZZLED)
        leading = _load_slots(chosen, 0, count), _load_slots(chosen, 1, count)
        _gather(queries, row * HEADS + gl.minimum(head, HEADS - 1), query_latents, query_tails, True)
        for first in gl.static_range(_STAGES):
            _gather(cache, leading[first], latents.index(first), tails.index(first), first < runs)

        peak = gl.full([RUN], NO_PEAK, gl.float32, gl.SliceLayout(1, _halves(RUN)))
        masses = gl.zeros([RUN, RUN], gl.float32, _halves(RUN))
        sums = gl.zeros([RUN, SIZE], gl.float32, _halves(SIZE))
        for run in range(runs):
            keys = latents.index(run % _STAGES), tails.index(run % _STAGES)
            async_copy.wait_group(_STAGES - 1)
            hopper.fence_async_shared()
            meet()
            coming = _load_slots(chosen, run + _STAGES, count)  # after the fence, which would wait for it
            peak, masses, sums = _add_run(
                (peak, masses, sums), (query_latents, query_tails), keys, weights_room, count - run * RUN, SCALE
            )
            meet()
            _gather(cache, coming, keys[0], keys[1], run + _STAGES < runs)

        mass = row_sums(masses)
        sums *= _beside(gl.div_rn(gl.full_like(mass, 1.0), mass), sums)
        query_latents.store(sums.to(kind))  # so that each thread writes whole sectors
        meet()
        column = gl.arange(0, SIZE, gl.SliceLayout(0, _COPIED))[None, :]
        out_at = out + (row.to(gl.int64) * HEADS + head)[:, None] * SIZE + column
        gl.store(out_at, query_latents.load(_COPIED), head[:, None] < HEADS)
