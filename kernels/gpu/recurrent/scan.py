"""Takes the state through a run's chunks, one after another.

Everything is transposed, with V's columns as a tile's rows. Each product's left operand is then the result of the one
before, and stays in the registers.
"""

import triton
import triton.language as tl

from batonserve.kernels import state_table
from batonserve.kernels.gpu.launch import await_inputs
from batonserve.kernels.gpu.recurrent.common import (
    CHUNK,
    FACTORS,
    FADE,
    FIRST_ROW,
    REACH,
    RECALL,
    RUN_COUNT,
    SETTLED,
    START,
    STOP,
    WEIGHT,
    product,
    rounded,
    run_at,
    slot_of,
    table_of,
)
from batonserve.kernels.gpu.recurrent.state import (
    OWN,
    SNAPSHOT,
    SOURCE,
    load_matrix,
    load_rounded,
    open_state,
    position_of,
    prefetch_rounded,
    rounded_matrix,
    store_inputs,
    store_matrix,
)
from batonserve.kernels.gpu.rowwise import gated

_SNAPSHOT_POSITION = tl.constexpr(state_table.SNAPSHOT_POSITION)


@triton.jit
def _locate_chunk(
    scratch: tl.tuple, slot: tl.tensor, head: tl.tensor, first: tl.tensor, SLICES: tl.constexpr, L: tl.constexpr
) -> tl.tuple:
    """A head's Q, its V from the `first` column, its triangles and its factors."""
    convolved, triangles, factors = scratch
    values_at: tl.constexpr = 2 * SLICES * L.key_heads * L.key_size
    convolved += slot * (values_at + SLICES * L.heads * L.value_size) * CHUNK
    queries = convolved + head // (L.heads // L.key_heads) * L.key_size * CHUNK
    piece = first // L.piece * L.piece
    values = convolved + (values_at + head * L.value_size + piece) * CHUNK + (first - piece)
    item = slot * SLICES * L.heads + head
    return queries, values, triangles + item * (2 * CHUNK * CHUNK), factors + item * (FACTORS * CHUNK)


@triton.jit
def _write_outputs(
    matrix: tl.tensor,
    scratch: tl.tuple,
    rows: tl.tuple,
    slot: tl.tensor,
    at: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    DELTA: tl.constexpr,
    SLICES: tl.constexpr,
    L: tl.constexpr,
) -> tl.tuple:
    """Of the chunk `at` that position, from the rounded `matrix` before it. Gives the chunk's news and its keys."""
    query_tile, value_tile, triangles, factors = _locate_chunk(scratch, slot, head, first, SLICES, L)
    z, out, start, stop = rows
    heads: tl.constexpr = SLICES * L.heads
    token = tl.arange(0, CHUNK)
    columns = tl.arange(0, matrix.shape[0])[None, :]
    present = (at + token < stop)[:, None]
    new = present & (at + token >= start)[:, None]

    factors += token[None, :]
    triangles += token[:, None] * CHUNK + token[None, :]
    reach = tl.load(factors + REACH)
    if DELTA:
        recall = tl.load(factors + RECALL)
    else:
        z = tl.load(z + (at - start + token)[:, None] * WIDTH + columns, new, other=0.0)
    scores = tl.load(triangles)
    solver = tl.load(triangles + CHUNK * CHUNK)
    query_tile += token[:, None] * L.key_size + tl.arange(0, L.key_size)[None, :]
    queries = tl.load(query_tile, new, other=0.0)
    keys = tl.load(query_tile + SLICES * L.key_heads * L.key_size * CHUNK, present, other=0.0)
    values = tl.load(value_tile + token[:, None] * L.piece + columns, present, other=0.0)

    news = product(values.T, solver.T)  # also for Mamba: Triton fetches ahead only what a product reads
    mixed = product(matrix, queries.T) * reach
    if DELTA:
        news = product(rounded(product(matrix, keys.T) * -recall, matrix.dtype), solver.T, news)
    mixed = product(rounded(news, matrix.dtype), scores.T, mixed).T
    if not DELTA:
        mixed = gated(z, mixed)
    tl.store(out + (at - start + token)[:, None] * (heads * L.value_size) + columns, mixed, new)
    return news, keys


@triton.jit
def _scan_run(
    scratch: tl.tuple,
    rows: tl.tuple,
    states: tl.tuple,
    stops: tl.tuple,
    slot: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    DELTA: tl.constexpr,
    SLICES: tl.constexpr,
    L: tl.constexpr,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """In three legs: to the snapshot, to the new checkpoint, and to the end. Any of them may be empty."""
    own, source, snapshot = states
    at, snapshot_position, kept, must_store = stops
    kind: tl.constexpr = scratch[1].dtype.element_ty
    matrix = tl.zeros((TILE, L.key_size), tl.float32)
    if at > 0:
        matrix = load_matrix(source, head % L.heads, first, TILE, L)
    for leg in tl.range(3, num_stages=1, disable_licm=True):
        stop = tl.where(leg == 0, snapshot_position, tl.where(leg == 1, kept, rows[3]))
        count = tl.cdiv(tl.maximum(stop - at, 0), CHUNK)
        for index in tl.range(count, num_stages=STAGES):
            factors = _locate_chunk(scratch, slot + index, head, first, SLICES, L)[3]
            weight = tl.load(factors + WEIGHT + tl.arange(0, CHUNK)[None, :])
            fade = tl.load(factors + FADE + CHUNK - 1)
            place = slot + index, at + index * CHUNK, head, first
            news, keys = _write_outputs(rounded_matrix(matrix, kind), scratch, rows, *place, WIDTH, DELTA, SLICES, L)
            matrix = product(rounded(news * weight, kind), keys, matrix * fade)
        slot += count
        at += count * CHUNK
        if tl.where(leg == 0, snapshot_position > 0, (leg == 1) & must_store):
            target = own[0], own[1], tl.where(leg == 0, snapshot[2], own[2])
            store_matrix(target, head % L.heads, first, matrix, L)


@triton.jit
def scan(
    projected: tl.tensor,
    gates: tl.tensor,
    words: tl.tensor,
    tables: tl.tensor,
    pool: tl.tensor,
    checkpoints: tl.tensor,
    convolved: tl.tensor,
    triangles: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    DELTA: tl.constexpr,
    SLICES: tl.constexpr,
    L: tl.constexpr,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program has `TILE` of one head's V columns. Before those comes one for each slice, which fills its rings.

    A run that stays within the checkpoint's chunk, as most decoding rows do, only reads the rounded matrix.
    """
    tiles: tl.constexpr = L.value_size // TILE
    z_at: tl.constexpr = SLICES * (2 * L.key_heads * L.key_size + L.heads * L.value_size)
    part = tl.program_id(0) - SLICES
    head = part // tiles
    first = part % tiles * TILE
    kv_head = tl.where(part < 0, part + SLICES, head // L.heads)
    number = tl.program_id(1)
    if number >= tl.load(words + RUN_COUNT):
        await_inputs(CHAINED)
        return

    run = run_at(words, number)
    first_row = tl.load(run + FIRST_ROW).to(tl.int64)
    start = tl.load(run + START)
    stop = tl.load(run + STOP)
    kept = tl.load(run + SETTLED) // CHUNK * CHUNK
    table = table_of(words, tables, run)
    snapshot_position = tl.load(table + _SNAPSHOT_POSITION)
    own = open_state(pool, table, OWN, kv_head, SLICES, L)
    source = open_state(pool, table, SOURCE, kv_head, SLICES, L)
    snapshot = open_state(pool, table, SNAPSHOT, kv_head, SLICES, L)
    is_fresh = (start == 0) | (tl.load(own[2]) != tl.load(source[2]))
    projected += first_row * WIDTH
    if PREFETCH and part >= 0:
        prefetch_rounded(source, head % L.heads, first, TILE, L)
    await_inputs(CHAINED)

    if part < 0:
        gates += first_row * GATES_WIDTH
        for leg in tl.range(tl.where(snapshot_position > 0, 0, 1), 2, num_stages=1, disable_licm=True):
            target = own[0], own[1], tl.where(leg == 0, snapshot[2], own[2])
            position = tl.where(leg == 0, snapshot_position, kept)
            oldest = tl.maximum(position + 1 - L.taps, tl.where(is_fresh | (leg == 0), 0, start))
            span = oldest, start, tl.where(leg == 0, position, stop)
            store_inputs(projected, gates, source, target, *span, kv_head, WIDTH, GATES_WIDTH, DELTA, SLICES, L)
            tl.store(position_of(target, L), position)
            tl.debug_barrier()  # the snapshot has read entries that the new inputs overwrite
    else:
        checkpoint = tl.load(checkpoints + number)
        slot = slot_of(run, number, checkpoint)
        scratch = convolved, triangles, factors
        out += (first_row * SLICES * L.heads + head) * L.value_size + first
        rows = projected + z_at + head * L.value_size + first, out, start, stop
        if (stop - checkpoint < CHUNK) & (snapshot_position == 0) & ~is_fresh:
            matrix = load_rounded(source, head % L.heads, first, TILE, L)
            _write_outputs(matrix, scratch, rows, slot, checkpoint, head, first, WIDTH, DELTA, SLICES, L)
        else:
            stops = checkpoint, snapshot_position, kept, is_fresh | (kept > checkpoint)
            states = own, source, snapshot
            _scan_run(scratch, rows, states, stops, slot, head, first, WIDTH, DELTA, SLICES, L, TILE, STAGES)
