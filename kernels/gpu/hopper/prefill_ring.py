"""How prefill attention's warps wait for each other. One fills a ring with keys and values, which both parts read.

A stage's keys are used a step before its values. Wide heads have so few stages that the two are freed apart.
Stages are freed through the processor's numbered barriers, because Triton makes a group's warps meet on both sides of
an arrival at a barrier in memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from batonserve.kernels.gpu.hopper.copies import RUN, as_matrix, load_run
from batonserve.kernels.gpu.hopper.prefill_items import PARTS
from batonserve.kernels.gpu.hopper.ring import await_filled, new_barriers, stage_of

# Triton numbers its own barriers from 0, and the last is 15.
_KEYS_FREED = gl.constexpr(6)
_VALUES_FREED = gl.constexpr(8)
_TURNS = gl.constexpr(14)
_PART_THREADS = gl.constexpr(128)
_ALL_THREADS = gl.constexpr(PARTS.value * _PART_THREADS.value + 32)


@gluon.jit
def _barrier(INSTRUCTION: gl.constexpr, number: gl.tensor, THREADS: gl.constexpr) -> None:
    operands = [gl.to_tensor(number), gl.to_tensor(THREADS)]
    gl.inline_asm_elementwise(INSTRUCTION + " $1, $2; // $0", "=r,r,n", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def await_turn(PART: gl.constexpr) -> None:
    """The parts start their products in turns, so that one's softmax runs beside the other's products."""
    _barrier("bar.sync", _TURNS + PART, 2 * _PART_THREADS)


@gluon.jit
def pass_turn(PART: gl.constexpr) -> None:
    _barrier("bar.arrive", _TURNS + 1 - PART, 2 * _PART_THREADS)


@gluon.jit
def new_ring(cache: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """Room for keys and for values, and the barriers that say that each is filled."""
    gl.static_assert(SHAPE.stages <= (_VALUES_FREED - _KEYS_FREED if SHAPE.wide else _TURNS - _VALUES_FREED))
    keys = gl.allocate_shared_memory(cache.dtype, [SHAPE.stages, 1, RUN, SHAPE.size], cache.layout)
    values = gl.allocate_shared_memory(cache.dtype, [SHAPE.stages, 1, RUN, SHAPE.size], cache.layout)
    keys_filled = new_barriers(SHAPE.stages)
    return keys, values, keys_filled, new_barriers(SHAPE.stages) if SHAPE.wide else keys_filled


@gluon.jit
def _await_freed(FIRST: gl.constexpr, turn: gl.tensor, SHAPE: gl.constexpr) -> None:
    if turn >= SHAPE.stages:
        _barrier("bar.sync", FIRST + turn % SHAPE.stages, _ALL_THREADS)


@gluon.jit
def fill(
    ring: gl.tuple, turn: gl.tensor, cache: gl.tensor, slot: gl.tensor, count: gl.tensor, SHAPE: gl.constexpr
) -> None:
    """With `count` keys from that slot of the cache on, and their values. The other rows are zeros."""
    keys, values, keys_filled, values_filled = ring
    run_bytes: gl.constexpr = cache.block_type.nbytes
    _await_freed(_KEYS_FREED if SHAPE.wide else _VALUES_FREED, turn, SHAPE)
    mbarrier.expect(stage_of(keys_filled, turn), run_bytes if SHAPE.wide else 2 * run_bytes)
    load_run(cache, slot, count, 0, stage_of(keys_filled, turn), stage_of(keys, turn))
    if SHAPE.wide:
        _await_freed(_VALUES_FREED, turn, SHAPE)
        mbarrier.expect(stage_of(values_filled, turn), run_bytes)
    value_slot = slot + SHAPE.kv_heads * RUN
    load_run(cache, value_slot, count, 0, stage_of(values_filled, turn), stage_of(values, turn))


@gluon.jit
def await_keys(ring: gl.tuple, turn: gl.tensor, wanted: gl.tensor) -> None:
    mbarrier.wait(stage_of(ring[2], turn), turn // ring[2].shape[0] & 1, wanted)


@gluon.jit
def keys_of(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    """After `await_keys`."""
    return as_matrix(stage_of(ring[0], turn))


@gluon.jit
def await_values(ring: gl.tuple, turn: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    if SHAPE.wide:
        await_filled(ring[3], turn)
    return as_matrix(stage_of(ring[1], turn))


@gluon.jit
def free_keys(turn: gl.tensor, SHAPE: gl.constexpr) -> None:
    if SHAPE.wide:
        _barrier("bar.arrive", _KEYS_FREED + turn % SHAPE.stages, _ALL_THREADS)


@gluon.jit
def free_values(turn: gl.tensor, SHAPE: gl.constexpr) -> None:
    _barrier("bar.arrive", _VALUES_FREED + turn % SHAPE.stages, _ALL_THREADS)
