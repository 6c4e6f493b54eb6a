"""The indexer's kernels: the write of its keys, and their scores.

A block has `SPAN` elements, and the indexer's keys start at `KEYS_AT`. Quantised ones have their scales just before.
"""

import triton
import triton.language as tl

from batonserve.kernels.gpu.latent import store_part
from batonserve.kernels.gpu.launch import await_inputs, peek
from batonserve.kernels.gpu.softmax import row_sums
from batonserve.kernels.gpu.sparse.top_k import GROUP, NO_SCORE, ordered


@triton.jit
def _scale_at(keys_at: tl.tensor, offset: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return keys_at.to(tl.pointer_type(tl.float32)) + (offset - BLOCK)


@triton.jit
def _turn_queries(at: tl.tensor, rotation: tl.tensor, HALF: tl.constexpr) -> None:
    """In place. One thread has both values of a pair, so none reads what another has written."""
    index = tl.arange(0, HALF)[None, :]
    cosine = tl.load(rotation + index)
    sine = tl.load(rotation + HALF + index)
    low = tl.load(at + index).to(tl.float32)
    high = tl.load(at + HALF + index).to(tl.float32)
    tl.store(at + index, low * cosine - high * sine)
    tl.store(at + HALF + index, high * cosine + low * sine)


@triton.jit
def _make_key(
    at: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    rotation: tl.tensor,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """The values at an address, normalised and rotated."""
    index = tl.arange(0, SIZE)
    turns = index < 2 * HALF
    other = tl.where(turns, index ^ HALF, index)
    values = tl.load(at + index)
    mean = tl.sum(values) / SIZE
    values -= mean
    scale = tl.rsqrt(tl.sum(values * values) / SIZE + epsilon)
    own = values * scale * tl.load(gain + index).to(tl.float32) + tl.load(bias + index).to(tl.float32)
    partner = (tl.load(at + other) - mean) * scale * tl.load(gain + other).to(tl.float32)
    partner += tl.load(bias + other).to(tl.float32)
    cosine = tl.load(rotation + index % HALF)
    sine = tl.load(rotation + HALF + index % HALF)
    return tl.where(turns, own * cosine + partner * tl.where(index < HALF, -sine, sine), own)


@triton.jit
def store_index(
    queries: tl.tensor,
    projected: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    rotations: tl.tensor,
    words: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    cache: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    KEYS_AT: tl.constexpr,
    HALF: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A row's first program writes its key, and its second turns its queries."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    rotation = rotations + tl.maximum(position, 0) * (2 * HALF)
    block = tl.load(words + tl.load(tables + row) + position // BLOCK, position >= 0, other=0).to(tl.int64)
    await_inputs(CHAINED)
    if tl.program_id(1) > 0:
        _turn_queries(queries + (row * HEADS + tl.arange(0, HEADS)[:, None]) * SIZE, rotation, HALF)
    elif position >= 0:
        key = _make_key(projected + row * (SIZE + HEADS), gain, bias, epsilon, rotation, SIZE, HALF)
        keys_at = cache + block * SPAN + KEYS_AT
        offset = position % BLOCK
        key_at = keys_at + offset * SIZE + tl.arange(0, SIZE)
        store_part(key_at, _scale_at(keys_at, offset, BLOCK), key.to(queries.dtype.element_ty))


@triton.jit
def _blocks_of(
    table: tl.tensor, tile: tl.tensor, last: tl.tensor, KEYS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The one block of a tile of keys, or that of each key. Keys after the `last` get its block."""
    if KEYS <= BLOCK:
        return peek(table + tl.minimum(tile * KEYS, last) // BLOCK)
    else:
        return peek(table + tl.minimum(tile * KEYS + tl.arange(0, KEYS), last) // BLOCK)


@triton.jit(do_not_specialize=["first_row", "stop_row"])
def score_keys(
    queries: tl.tensor,
    projected: tl.tensor,
    words: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    cache: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    first_row: tl.tensor,
    stop_row: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    KEYS_AT: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORES: tl.constexpr,
    MAXIMA: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Gives each row from `first_row` on that must choose its keys' scores, and the greatest of each group of them.

    The grid is (runs of `TOKENS` rows, shares of their keys). A run that has several sequences takes them in turn.
    A score is one product for each head, and their sum in fixed pairs, so no tile changes its bits.
    """
    first = first_row + tl.program_id(0) * TOKENS
    row = first + tl.arange(0, TOKENS)
    position = tl.load(positions + row, row < stop_row, other=-1)
    row_tables = tl.load(tables + row, position >= TOP_K, other=-1)
    table = tl.max(row_tables)
    scratch_row = (row - first_row).to(tl.int64)[None, :]
    pair = tl.arange(0, TOKENS * HEADS)
    pair_row = tl.minimum(first + pair // HEADS, stop_row - 1).to(tl.int64)
    element = tl.arange(0, SIZE)[None, :]
    await_inputs(CHAINED)
    while table >= 0:
        ours = (row_tables == table)[None, :]
        last = tl.max(tl.where(row_tables == table, position, 0))
        share = tl.cdiv(last // KEYS + 1, tl.num_programs(1)) * KEYS
        start = tl.program_id(1) * share
        if start <= last:
            query = tl.load(queries + (pair_row * HEADS + pair % HEADS)[:, None] * SIZE + element)
            weights = tl.load(projected + pair_row * (SIZE + HEADS) + SIZE + pair % HEADS)
            for tile in range(start // KEYS, tl.minimum(start + share - 1, last) // KEYS + 1):
                key = tile * KEYS + tl.arange(0, KEYS)
                blocks = _blocks_of(words + table, tile, last, KEYS, BLOCK)
                keys_at = cache + blocks.to(tl.int64) * SPAN + KEYS_AT
                offset = tile * KEYS % BLOCK + tl.arange(0, KEYS) % BLOCK
                keys = tl.load((keys_at + offset * SIZE)[:, None] + element).to(query.dtype)
                terms = tl.maximum(tl.dot(keys, query.T, input_precision="ieee"), 0.0) * weights[None, :]
                sums = row_sums(terms.reshape(KEYS * TOKENS, HEADS)).reshape(KEYS, TOKENS)
                if cache.dtype.element_ty.primitive_bitwidth == 8:
                    sums *= tl.load(_scale_at(keys_at, offset, BLOCK))[:, None]
                found = tl.where(key[:, None] <= position[None, :], ordered(sums), NO_SCORE)
                tl.store(scores + scratch_row * SCORES + key[:, None], found, ours)
                group = tile * (KEYS // GROUP) + tl.arange(0, KEYS // GROUP)
                greatest = tl.max(found.reshape(KEYS // GROUP, GROUP, TOKENS), 1)
                tl.store(maxima + scratch_row * MAXIMA + group[:, None], greatest, ours)
        table = tl.max(tl.where(row_tables < table, row_tables, -1))
