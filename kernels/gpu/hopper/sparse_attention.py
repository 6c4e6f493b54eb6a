"""Attention over each row's chosen keys, in a 16-bit cache. It has the bits of the kernels in `sparse/attention.py`.

A program has 64 heads of one row, and takes a run of 64 keys at a time. Four of its warps score the keys. Meanwhile
eight sum the latents of the run before, and then gather a later run into its place: the copy engine cannot gather.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from batonserve.kernels.gpu.hopper.copies import RUN
from batonserve.kernels.gpu.hopper.renamed import async_load, meet
from batonserve.kernels.gpu.hopper.ring import await_filled, new_barriers, signal, stage_of
from batonserve.kernels.gpu.launch import await_inputs
from batonserve.kernels.gpu.softmax import NO_PEAK, row_sums

WARPS = 8
_STAGES = gl.constexpr(2)
_COPIED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0]))
"""A thread has pieces of only two rows, and so needs only two addresses."""
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, RUN.value, 16]))
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _new_room(KIND: gl.constexpr, STAGES: gl.constexpr, SIZE: gl.constexpr, TAIL: gl.constexpr) -> gl.tuple:
    return (
        gl.allocate_shared_memory(KIND, [STAGES, RUN, SIZE], _SWIZZLED),
        gl.allocate_shared_memory(KIND, [STAGES, RUN, TAIL], _SWIZZLED),
    )


@gluon.jit
def _gather(matrix: gl.tensor, rows: gl.tensor, room: gl.tuple, turn: gl.tensor) -> None:
    """Start these rows on their way into a stage of shared memory."""
    size: gl.constexpr = room[0].shape[2]
    tail: gl.constexpr = room[1].shape[2]
    at = (matrix + rows.to(gl.int64) * (size + tail))[:, None]
    async_load(stage_of(room[0], turn), at + gl.arange(0, size, gl.SliceLayout(0, _COPIED))[None, :])
    async_load(stage_of(room[1], turn), at + gl.arange(size, size + tail, gl.SliceLayout(0, _COPIED))[None, :])


@gluon.jit
def _load_slots(chosen: gl.tensor, run: gl.tensor, count: gl.tensor) -> gl.tensor:
    return gl.load(chosen + gl.minimum(run * RUN + gl.arange(0, RUN, gl.SliceLayout(1, _COPIED)), count - 1))


@gluon.jit
def _fetch(cache: gl.tensor, slots: gl.tensor, key_room: gl.tuple, filled: gl.tensor, run: gl.tensor) -> None:
    """The stage counts as filled once all that these warps have started has arrived."""
    _gather(cache, slots, key_room, run)
    async_copy.mbarrier_arrive(stage_of(filled, run))
    signal(filled, run)


@gluon.jit
def _score(
    query_room: gl.tuple,
    key_room: gl.tuple,
    filled: gl.tensor,
    shrinks: gl.tuple,
    shares: gl.tuple,
    count: gl.tensor,
    SCALE: gl.constexpr,
) -> None:
    """A run's weights take the place of its keys' tails. After the last run come the `shares`: 1 over each mass."""
    scale: gl.constexpr = 1.4426950408889634 * SCALE
    key = gl.arange(0, RUN, gl.SliceLayout(0, _SCORES))[None, :]
    peak = gl.full([RUN], NO_PEAK, gl.float32, gl.SliceLayout(1, _SCORES))
    masses = gl.zeros([RUN, RUN], gl.float32, _SCORES)
    for run in range(gl.cdiv(count, RUN)):
        latents = stage_of(key_room[0], run)
        tails = stage_of(key_room[1], run)
        await_filled(filled, run)
        hopper.fence_async_shared()
        scores = gl.zeros_like(masses)
        scores = hopper.warpgroup_mma(query_room[0].index(0), latents.permute((1, 0)), scores, is_async=True)
        scores = hopper.warpgroup_mma(query_room[1].index(0), tails.permute((1, 0)), scores, is_async=True)
        scores = hopper.warpgroup_mma_wait(0, deps=[scores])
        meet()
        if (run + 1) * RUN > count:
            scores = gl.where(key < count - run * RUN, scores, float("-inf"))
        new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
        weights = gl.exp2(gl.fma(scores, gl.full_like(scores, scale), -new_peak[:, None]))
        shrink = gl.exp2(peak - new_peak)
        tails.store(weights.to(tails.dtype))
        stage_of(shrinks[0], run).store(shrink)
        hopper.fence_async_shared()
        signal(shrinks[1], run)
        masses = gl.fma(masses, shrink[:, None], weights)
        peak = new_peak
    mass = gl.convert_layout(row_sums(masses), peak.type.layout)
    shares[0].store(gl.div_rn(gl.full_like(mass, 1.0), mass))
    signal(shares[1], 0)


@gluon.jit
def _sum(
    query_room: gl.tuple,
    key_room: gl.tuple,
    filled: gl.tensor,
    shrinks: gl.tuple,
    shares: gl.tuple,
    count: gl.tensor,
    tensors: gl.tuple,
    first_head: gl.tensor,
    heads: gl.tensor,
) -> None:
    """Each of two warp groups has half of the latent's values. `first_head` counts the heads of all rows."""
    queries, cache, chosen, out = tensors
    size: gl.constexpr = key_room[0].shape[2]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 2], [16, size // 2, 16])
    by_head: gl.constexpr = gl.SliceLayout(1, layout)
    head = gl.arange(0, RUN, gl.SliceLayout(1, _COPIED))
    runs = gl.cdiv(count, RUN)
    if count > 0:
        leading = _load_slots(chosen, 0, count), _load_slots(chosen, 1, count)
        _gather(queries, first_head + gl.minimum(head, heads - 1), query_room, 0)
        for first in gl.static_range(_STAGES):
            if first < runs:
                _fetch(cache, leading[first], key_room, filled, first)
        sums = gl.zeros([RUN, size], gl.float32, layout)
        for run in range(runs):
            coming = _load_slots(chosen, run + _STAGES, count)
            await_filled(shrinks[1], run)
            sums *= stage_of(shrinks[0], run).load(by_head)[:, None]
            sums = hopper.warpgroup_mma(stage_of(key_room[1], run), stage_of(key_room[0], run), sums)
            if run + _STAGES < runs:
                meet()
                _fetch(cache, coming, key_room, filled, run + _STAGES)

        await_filled(shares[1], 0)
        result = query_room[0].index(0)  # through which each thread gets whole sectors to write
        result.store((sums * shares[0].load(by_head)[:, None]).to(result.dtype))
        meet()
        column = gl.arange(0, size, gl.SliceLayout(0, _COPIED))[None, :]
        out_at = out + (first_head + head).to(gl.int64)[:, None] * size + column
        gl.store(out_at, result.load(_COPIED), head[:, None] < heads)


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
    """The programs of one row are neighbours, so that they find its keys in L2."""
    parts: gl.constexpr = (HEADS + RUN - 1) // RUN
    row = gl.program_id(0) // parts
    first_head = gl.program_id(0) % parts * RUN
    count = gl.minimum(gl.load(positions + row) + 1, TOP_K)
    query_room = _new_room(out.dtype.element_ty, 1, SIZE, TAIL)
    key_room = _new_room(out.dtype.element_ty, _STAGES, SIZE, TAIL)
    filled = new_barriers(_STAGES)
    shrinks = gl.allocate_shared_memory(gl.float32, [_STAGES, RUN], _PLAIN), new_barriers(_STAGES)
    shares = gl.allocate_shared_memory(gl.float32, [RUN], _PLAIN), new_barriers(1)
    tensors = queries, cache, chosen + row.to(gl.int64) * TOP_K, out
    own_heads = row * HEADS + first_head, HEADS - first_head
    await_inputs(CHAINED)
    gl.warp_specialize(
        [
            (_sum, (query_room, key_room, filled, shrinks, shares, count, tensors, own_heads[0], own_heads[1])),
            (_score, (query_room, key_room, filled, shrinks, shares, count, SCALE)),
        ],
        worker_num_warps=[4],
        worker_num_regs=[136],
    )
