"""Reads and writes a recurrent state in its blocks, as `state_layout.py` lays it out.

A `state` here is a tuple: the address of one slice's first page in block 0, the distance between a block's two pages,
and the address of the list of blocks.

Tensor cores read a matrix rounded to bfloat16. So a 16-bit model keeps it as that *rounded* matrix and the 16-bit
*remainders* that restore every bit, and a step that does not move the checkpoint reads only the first half.
"""

import triton
import triton.language as tl

from batonserve.kernels import state_table
from batonserve.kernels.gpu.launch import prefetch_rows
from batonserve.kernels.gpu.recurrent.common import rounded

_OWN_AT = tl.constexpr(state_table.OWN_AT)
OWN, SOURCE, SNAPSHOT = (tl.constexpr(index) for index in range(3))


@triton.jit
def open_state(
    pool: tl.tensor, table: tl.tensor, WHICH: tl.constexpr, kv_head: tl.tensor, SLICES: tl.constexpr, L: tl.constexpr
) -> tl.tuple:
    return pool + kv_head * L.page_stride, SLICES * L.page_stride, table + _OWN_AT + WHICH * L.blocks


@triton.jit
def locate(state: tl.tuple, at: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """A remainder would hide from the compiler how the address is aligned."""
    pool, pitch, blocks = state
    page = at // L.page
    return pool + (2 * tl.load(blocks + page // 2).to(tl.int64) + page % 2) * pitch + (at - page * L.page)


@triton.jit
def locate_within(state: tl.tuple, at: tl.tensor, offsets: tl.tensor, SPAN: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """For offsets into a unit of `SPAN` values, which starts `at`. If it fits in a page, one look-up serves all."""
    if L.page >= SPAN:
        return locate(state, at, L) + offsets
    else:
        return locate(state, at + offsets, L)


@triton.jit
def position_of(state: tl.tuple, L: tl.constexpr) -> tl.tensor:
    """The address of the checkpoint's position."""
    return locate(state, tl.full((), L.position_at, tl.int32), L).to(tl.pointer_type(tl.int32))


@triton.jit
def _matrix_lines(
    state: tl.tuple, head: tl.tensor, first: tl.tensor, HALF: tl.constexpr, TILE: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    """Matrices are kept transposed, with a line for each of V's columns. These are `TILE` from the `first`."""
    halves: tl.constexpr = 1 if state[0].dtype.element_ty == tl.float32 else 2
    at = ((head * halves + HALF) * L.value_size + first) * L.key_size
    return locate_within(state, at, tl.arange(0, TILE) * L.key_size, TILE * L.key_size, L)


@triton.jit
def _matrix_part(
    state: tl.tuple, head: tl.tensor, first: tl.tensor, HALF: tl.constexpr, TILE: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    return _matrix_lines(state, head, first, HALF, TILE, L)[:, None] + tl.arange(0, L.key_size)[None, :]


@triton.jit
def prefetch_rounded(state: tl.tuple, head: tl.tensor, first: tl.tensor, TILE: tl.constexpr, L: tl.constexpr) -> None:
    prefetch_rows(_matrix_lines(state, head, first, 0, TILE, L), L.key_size, max(L.key_size, 64))


@triton.jit
def rounded_matrix(matrix: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The lowest bit breaks ties. Rounding them to even would leave remainders of 17 bits."""
    if tl.float32 != TYPE:
        matrix = (matrix.to(tl.int32, bitcast=True) | 1).to(tl.float32, bitcast=True)
    return rounded(matrix, TYPE)


@triton.jit
def load_rounded(state: tl.tuple, head: tl.tensor, first: tl.tensor, TILE: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    values = tl.load(_matrix_part(state, head, first, 0, TILE, L))
    if values.dtype != tl.float32:
        values = values.to(tl.bfloat16, bitcast=True)
    return values


@triton.jit
def _signed(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16, bitcast=True).to(tl.int32)


@triton.jit
def load_matrix(state: tl.tuple, head: tl.tensor, first: tl.tensor, TILE: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    values = tl.load(_matrix_part(state, head, first, 0, TILE, L))
    if values.dtype != tl.float32:
        remainders = tl.load(_matrix_part(state, head, first, 1, TILE, L))
        values = ((_signed(values) << 16) + _signed(remainders)).to(tl.float32, bitcast=True)
    return values


@triton.jit
def store_matrix(state: tl.tuple, head: tl.tensor, first: tl.tensor, matrix: tl.tensor, L: tl.constexpr) -> None:
    tile: tl.constexpr = matrix.shape[0]
    target = _matrix_part(state, head, first, 0, tile, L)
    kind: tl.constexpr = target.dtype.element_ty
    if kind != tl.float32:
        tl.store(target, rounded_matrix(matrix, tl.bfloat16).to(kind, bitcast=True))
        remainders = matrix.to(tl.int32, bitcast=True).to(tl.int16)
        tl.store(_matrix_part(state, head, first, 1, tile, L), remainders.to(kind, bitcast=True))
    else:
        tl.store(target, matrix)


@triton.jit
def locate_inputs(
    new: tl.tensor,
    state: tl.tuple,
    ring: tl.tensor,
    positions: tl.tensor,
    start: tl.tensor,
    STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Those from position `start` on are in the step's rows, from `new`. Earlier ones are in a ring."""
    earlier = locate_within(state, ring, (positions & (DEPTH - 1)) * WIDTH, DEPTH * WIDTH, L)
    return tl.where(positions >= start, new + (positions - start) * STRIDE, earlier)


@triton.jit
def _copy_input(
    row: tl.tensor,
    source: tl.tuple,
    target: tl.tuple,
    position: tl.tensor,
    is_new: tl.tensor,
    AT: tl.constexpr,
    RINGS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    L: tl.constexpr,
) -> tl.tuple:
    """The arguments of a store, so that a token's loads can all be under way together."""
    ring = tl.arange(0, triton.next_power_of_2(RINGS))
    inside = (ring < RINGS)[:, None]
    ring = tl.minimum(ring, RINGS - 1)
    entries = AT + (ring * DEPTH + (tl.full((), DEPTH - 1, tl.int32) & position)) * WIDTH
    origins = tl.where(is_new, row + ring * WIDTH, locate(source, entries, L))
    columns = tl.arange(0, WIDTH)[None, :]
    return locate(target, entries, L)[:, None] + columns, tl.load(origins[:, None] + columns, inside), inside


@triton.jit
def store_inputs(
    projected: tl.tensor,
    gates: tl.tensor,
    source: tl.tuple,
    target: tl.tuple,
    first: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    kv_head: tl.tensor,
    WIDTH: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    DELTA: tl.constexpr,
    SLICES: tl.constexpr,
    L: tl.constexpr,
) -> None:
    """Fill the `target`'s rings for the positions from `first` to `stop`.

    The tensors begin with the row of position `start`. Inputs before it come from the `source`'s rings.
    """
    keys: tl.constexpr = L.key_heads * L.key_size
    values: tl.constexpr = L.heads * L.value_size
    for position in tl.range(first, stop, num_stages=1, disable_licm=True):
        row = projected + (position - start).to(tl.int64) * WIDTH
        gate_a = gates + (position - start + 1).to(tl.int64) * GATES_WIDTH + (kv_head - SLICES) * L.heads
        token = source, target, position, position >= start
        stores = (
            _copy_input(row + kv_head * keys, *token, L.queries_at, L.key_heads, L.query_depth, L.key_size, L),
            _copy_input(row + (SLICES + kv_head) * keys, *token, L.keys_at, L.key_heads, L.depth, L.key_size, L),
            _copy_input(
                row + 2 * SLICES * keys + kv_head * values, *token, L.values_at, values // L.piece, L.depth, L.piece, L
            ),
            _copy_input(gate_a, *token, L.gates_at, L.heads, L.depth, 1, L),
        )  # type: tuple[tl.tuple, ...]
        if DELTA:
            stores += (
                _copy_input(gate_a - SLICES * L.heads, *token, L.gates_at + L.heads * L.depth, L.heads, L.depth, 1, L),
            )
        for index in tl.static_range(len(stores)):
            tl.store(stores[index][0], stores[index][1], stores[index][2])
