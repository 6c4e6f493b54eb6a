"""The softmax of `gpu/attention.py`, operation for operation, on a part as it lies in a warp group's registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from batonserve.kernels.gpu.hopper.copies import RUN
from batonserve.kernels.gpu.hopper.prefill_items import pairs_of
from batonserve.kernels.gpu.rowwise import capped
from batonserve.kernels.gpu.softmax import row_sums

SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, RUN.value, 16]))
BY_ROW = gl.constexpr(gl.SliceLayout(1, SCORES.value))
LOG2_E = gl.constexpr(1.4426950408889634)
_EIGHT_COLUMNS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16]))


@gluon.jit
def view_of(item: gl.tuple, start: gl.tensor, horizons: gl.tensor, PART: gl.constexpr, SHAPE: gl.constexpr) -> gl.tuple:
    """Each row's position and the last key that it sees, and the range of runs that all rows see whole."""
    _, row, count = item
    token = gl.minimum(pairs_of(PART, SCORES, SHAPE)[0], count - 1)
    position = start + token
    last_seen = position if horizons is None else gl.maximum(position, gl.load(horizons + row + token))
    return position, last_seen, gl.cdiv(start + count - SHAPE.window, RUN), (start + 1) // RUN


@gluon.jit
def _masked(scores: gl.tensor, run: gl.tensor, view: gl.tuple, SHAPE: gl.constexpr) -> gl.tensor:
    position, last_seen, first_whole, stop_whole = view
    cut = run >= stop_whole
    if SHAPE.window:
        cut |= run < first_whole
    if cut:
        key = gl.arange(0, RUN, gl.SliceLayout(0, SCORES))[None, :]
        own = key & 6  # without these bits a key's number is the same in every thread, and takes no register
        seen = key - own <= (last_seen - run * RUN)[:, None] - own
        if SHAPE.window:
            seen &= key - own > (position - SHAPE.window - run * RUN)[:, None] - own
        scores = gl.where(seen, scores, float("-inf"))
    return scores


@gluon.jit
def _eight_columns(tile: gl.tensor, ADD: gl.constexpr) -> gl.tensor:
    """Sums or maxima, by those pairs of `row_sums` that halve a row. Each is within a thread."""
    for _ in gl.static_range(3):
        left, right = gl.split(tile.reshape([RUN, 2, tile.shape[1] // 2]).permute([0, 2, 1]))
        tile = left + right if ADD else gl.maximum(left, right)
    return gl.convert_layout(tile, _EIGHT_COLUMNS, assert_trivial=True)


@gluon.jit
def weigh(scores: gl.tensor, peak: gl.tensor, run: gl.tensor, view: gl.tuple, SHAPE: gl.constexpr) -> gl.tuple:
    """A run's weights, the new peak, what the earlier runs shrink by, and the weights added up to eight columns."""
    scale: gl.constexpr = LOG2_E / SHAPE.size**0.5
    if SHAPE.cap > 0:
        scores = capped(scores, SHAPE.cap * SHAPE.size**0.5)
    scores = _masked(scores, run, view, SHAPE)
    top = gl.convert_layout(gl.max(_eight_columns(scores, False), 1), BY_ROW, assert_trivial=True)
    new_peak = gl.maximum(peak, top * scale)
    weights = gl.exp2(gl.fma(scores, gl.full_like(scores, scale), -new_peak[:, None]))
    return weights, new_peak, gl.exp2(peak - new_peak), _eight_columns(weights, True)


@gluon.jit
def add_mass(mass: gl.tensor, shrink: gl.tensor, subtotals: gl.tensor) -> gl.tensor:
    return gl.fma(mass, shrink, gl.convert_layout(row_sums(subtotals), BY_ROW, assert_trivial=True))


@gluon.jit
def beside(factors: gl.tensor, sums: gl.tensor) -> gl.tensor:
    """One for each of its rows."""
    return gl.convert_layout(factors, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def shrunk(sums: gl.tensor, shrink: gl.tensor) -> gl.tensor:
    return sums * beside(shrink, sums)


@gluon.jit
def fold_sums(folded: gl.tensor, old: gl.tensor, sums: gl.tensor, new: gl.tensor) -> gl.tensor:
    return gl.fma(sums, beside(new, sums), folded * beside(old, sums))


@gluon.jit
def _flat(sums: gl.tensor) -> gl.tensor:
    """In the order of the registers: four of each thread in turn."""
    return sums.reshape([4, 2, 8, sums.shape[1] // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([sums.numel])


@gluon.jit
def store_sums(stash: gl.tensor, sums: gl.tensor) -> gl.tensor:
    """Gives them back as the next product's sums, so that the fold which made them needs no registers of its own."""
    sums = hopper.warpgroup_mma_wait(0, deps=[sums])
    flat = _flat(sums)
    gl.store(stash + gl.arange(0, flat.numel, flat.type.layout), flat)
    return sums


@gluon.jit
def load_sums(stash: gl.tensor, stored: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Or zeros, if none are `stored`."""
    flat = gl.load(stash + gl.arange(0, like.numel, _flat(like).type.layout), stored, other=0.0)
    sums = flat.reshape([like.shape[1] // 8, 4, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5]).reshape(like.shape)
    return gl.convert_layout(sums, like.type.layout, assert_trivial=True)
