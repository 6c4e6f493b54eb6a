"""The short convolution and SiLU, from a step's rows and the state's rings into scratch memory, chunk by chunk."""

import triton
import triton.language as tl

from batonserve.kernels.gpu.launch import await_inputs
from batonserve.kernels.gpu.recurrent.common import (
    CHUNK,
    CHUNK_COUNT,
    FIRST_ROW,
    GREATEST,
    START,
    STOP,
    listed_chunk,
    rounded,
    slot_of,
    table_of,
)
from batonserve.kernels.gpu.recurrent.state import SOURCE, locate_inputs, open_state, position_of
from batonserve.kernels.gpu.rowwise import gated


@triton.jit
def _convolve(
    chunk: tl.tuple,
    place: tl.tuple,
    bias: tl.tensor,
    spoiled: tl.tensor,
    DEPTH: tl.constexpr,
    PIECE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    L: tl.constexpr,
    WARPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A product with zero would spread a value that is not finite to earlier rows. So it becomes 0, and is reported.

    A thread has eight channels of a stretch of neighbouring tokens, and so reads each of their inputs once.
    """
    projected, state, convolution, out, at, start, stop = chunk
    channel, ring, first_wanted = place
    stretches: tl.constexpr = min(max(WARPS * 32 * 8 // PIECE, 1), CHUNK)
    length: tl.constexpr = CHUNK // stretches
    token = tl.arange(0, stretches) * length
    columns = tl.arange(0, PIECE)[None, :].broadcast_to(stretches, PIECE)
    oldest = tl.maximum(first_wanted + 1 - L.taps, 0)

    weights = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(L.taps):
        weights += (tl.load(convolution + tap * CHANNELS + channel + columns),)
    biases = tl.zeros(columns.shape, tl.float32) if bias is None else tl.load(bias + channel + columns).to(tl.float32)
    await_inputs(CHAINED)
    inputs = ()  # type: tuple[tl.tensor, ...]
    for offset in tl.static_range(1 - L.taps, length):
        positions = at + token + offset
        rows = locate_inputs(projected + channel, state, ring, positions, start, WIDTH, DEPTH, PIECE, L)
        present = (positions >= oldest) & (positions < stop)
        inputs += (tl.load(rows[:, None] + columns, present[:, None], other=0.0),)

    out += channel * CHUNK + token[:, None] * PIECE + columns
    first_spoiled = tl.full(columns.shape, CHUNK, tl.int32)
    for offset in tl.static_range(length - 1, -1, -1):
        sums = biases
        for tap in tl.static_range(L.taps):
            sums = tl.fma(inputs[offset + tap].to(tl.float32), weights[tap].to(tl.float32), sums)
        values = gated(sums, tl.full((), 1.0, tl.float32))
        if spoiled is not None:
            usable = tl.abs(values) < GREATEST
            values = tl.where(usable, values, 0.0)
            first_spoiled = tl.where(usable, first_spoiled, token[:, None] + offset)
        wanted = (at + token + offset >= first_wanted) & (at + token + offset < stop)
        tl.store(out + offset * PIECE, rounded(values, out.dtype.element_ty), wanted[:, None])
    if spoiled is not None:
        tl.store(spoiled, tl.min(first_spoiled))


@triton.jit
def convolve(
    projected: tl.tensor,
    convolution: tl.tensor,
    bias: tl.tensor,
    words: tl.tensor,
    tables: tl.tensor,
    pool: tl.tensor,
    checkpoints: tl.tensor,
    convolved: tl.tensor,
    spoiled: tl.tensor,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    L: tl.constexpr,
    WARPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program has one piece of a chunk: a key head's Q or K, or a piece of V. `convolved` has them one by one.

    `spoiled` gets the first token that is not finite, for K and V. `checkpoints` gets the position of each run's
    checkpoint, which `scan` overwrites in the state.
    """
    key_heads: tl.constexpr = SLICES * L.key_heads
    values_at: tl.constexpr = 2 * key_heads * L.key_size
    channels: tl.constexpr = values_at + SLICES * L.heads * L.value_size
    value_pieces: tl.constexpr = L.heads * L.value_size // L.piece
    piece = tl.program_id(0)
    value_piece = piece - 2 * key_heads
    kv_head = tl.where(value_piece < 0, piece % key_heads // L.key_heads, value_piece // value_pieces)
    count = tl.load(words + CHUNK_COUNT)
    if tl.program_id(1) >= count:
        await_inputs(CHAINED)

    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), num_stages=1, disable_licm=True):
        number, run, at, is_first = listed_chunk(words, index)
        start = tl.load(run + START)
        stop = tl.load(run + STOP)
        rows = projected + tl.load(run + FIRST_ROW).to(tl.int64) * WIDTH
        state = open_state(pool, table_of(words, tables, run), SOURCE, kv_head, SLICES, L)
        # An earlier step wrote it. The listed chunk comes first, so that its loads need not wait for this one.
        first = tl.load(position_of(state, L), is_first & (start >= CHUNK), other=at)
        unfinished = True
        while unfinished:
            slot = slot_of(run, number, at)
            flag = spoiled + slot * tl.num_programs(0) + piece
            chunk = rows, state, convolution, convolved + slot * CHUNK * channels, at, start, stop
            if piece < key_heads:
                ring = L.queries_at + piece % L.key_heads * L.query_depth * L.key_size
                place = piece * L.key_size, ring, start
                _convolve(chunk, place, bias, None, L.query_depth, L.key_size, WIDTH, channels, L, WARPS, CHAINED)
            elif value_piece < 0:
                ring = L.keys_at + piece % L.key_heads * L.depth * L.key_size
                place = piece * L.key_size, ring, at
                _convolve(chunk, place, bias, flag, L.depth, L.key_size, WIDTH, channels, L, WARPS, CHAINED)
            else:
                ring = L.values_at + value_piece % value_pieces * L.depth * L.piece
                place = values_at + value_piece * L.piece, ring, at
                _convolve(chunk, place, bias, flag, L.depth, L.piece, WIDTH, channels, L, WARPS, CHAINED)
            unfinished = at > first
            at -= CHUNK
        tl.store(checkpoints + number, first, is_first & (piece == 0))
