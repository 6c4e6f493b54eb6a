"""Paged attention over heads of more than 256 values: latent attention's, and those of Gemma 4's full layers.

It keeps exactness as `attention.py` does. But a program has room for few such heads, so a tile of the batch is cut
into parts of `ROWS` pairs of a token and a query head. A key is [`SIZE` values | `TAIL` more]. One with a tail is
latent: its first part is also its value, and a quantised cache has a scale for either part.

The partial results of all decoding rows would take gigabytes, so there is room for `CAPACITY` of them. The rows whose
segments lie beyond are walked by `wide_prefill`.
"""

import triton
import triton.language as tl

from batonserve.kernels import batch
from batonserve.kernels.gpu.launch import await_inputs, peek
from batonserve.kernels.gpu.softmax import finish, fold, new_softmax, row_sums

_TILE_COUNT, _TILES_AT = tl.constexpr(batch.TILE_COUNT), tl.constexpr(batch.TILES_AT)
_SEGMENT_COUNT, _SEGMENTS_AT = tl.constexpr(batch.SEGMENT_COUNT), tl.constexpr(batch.SEGMENTS_AT)
_DECODE_COUNT = tl.constexpr(batch.DECODE_COUNT)


@triton.jit
def _load_query(at: tl.tensor, SIZE: tl.constexpr, TAIL: tl.constexpr) -> tl.tuple:
    first = tl.load(at[:, None] + tl.arange(0, SIZE)[None, :])
    if TAIL:
        return first, tl.load(at[:, None] + SIZE + tl.arange(0, TAIL)[None, :])
    else:
        return (first,)


@triton.jit
def _walk(
    query: tl.tuple,
    folded: tl.tuple,
    running: tl.tuple,
    head_cache: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    positions: tl.tensor,
    length: tl.tensor,
    SCALE: tl.constexpr,
    TAIL: tl.constexpr,
    PLANE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """Add runs `first` to `stop` to the running softmax. `PLANE` is the distance from a block's keys to its values.

    With a `SPAN`, it is folded away at each multiple of that many runs. Keys from `length` on are not read.
    """
    rows: tl.constexpr = query[0].shape[0]
    size: tl.constexpr = query[0].shape[1]
    kind: tl.constexpr = query[0].dtype
    quantized: tl.constexpr = head_cache.dtype.element_ty.primitive_bitwidth == 8
    scale: tl.constexpr = 1.4426950408889634 * SCALE
    element = tl.arange(0, size)[None, :]
    peak, mass, sums = running
    for index in range(first, stop):
        # The compiler reads ahead of the loop's end, and does not mask a peek.
        block = peek(table + tl.minimum(index, stop - 1) // (BLOCK // KEYS))
        block_at = head_cache + block.to(tl.int64) * (PLANE if TAIL else 2 * PLANE)
        slot = index % (BLOCK // KEYS) * KEYS + tl.arange(0, KEYS)
        keys_at = block_at + slot[:, None] * (size + TAIL)
        key_positions = index * KEYS + tl.arange(0, KEYS)
        written = key_positions < length  # later slots may hold NaN, which a weight of 0 does not remove
        keys = tl.load(keys_at + element, written[:, None], other=0.0).to(kind)
        values = keys if TAIL else tl.load(keys_at + PLANE + element, written[:, None], other=0.0).to(kind)
        scores = tl.dot(query[0], keys.T, input_precision="ieee")
        if quantized:
            steps_at = (block_at + BLOCK * (size + TAIL)).to(tl.pointer_type(tl.float32)) + slot
            key_steps = tl.load(steps_at, written, other=0.0)
            value_steps = key_steps if TAIL else tl.load(steps_at + PLANE // 4, written, other=0.0)
            scores *= key_steps[None, :]
        if TAIL:
            tails = tl.load(keys_at + size + tl.arange(0, TAIL)[None, :], written[:, None], other=0.0).to(kind)
            if quantized:
                tail_steps = tl.load(steps_at + BLOCK, written, other=0.0)
                scores += tl.dot(query[1], tails.T, input_precision="ieee") * tail_steps[None, :]
            else:
                scores = tl.dot(query[1], tails.T, scores, input_precision="ieee")
        if SPAN:  # noqa: SIM102 - the outer test is made when compiling
            if index % SPAN == 0:
                folded = fold(folded, (peak, mass, sums))
                peak, mass, sums = new_softmax(rows, size)
        scores = tl.where(key_positions[None, :] <= positions[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, tl.full(scores.shape, scale, tl.float32), -new_peak[:, None]))
        shrink = tl.exp2(peak - new_peak)
        mass = tl.fma(mass, shrink, row_sums(weights))
        if quantized:
            weights *= value_steps[None, :]
        sums = tl.dot(weights.to(kind), values, sums * shrink[:, None], input_precision="ieee")
        peak = new_peak
    return folded, (peak, mass, sums)


@triton.jit
def is_beyond(
    position: tl.tensor, first_partial: tl.tensor, SEGMENT: tl.constexpr, CAPACITY: tl.constexpr
) -> tl.tensor:
    """Whether a decoding row lacks room for its partial results. One segment needs none."""
    return (position >= SEGMENT) & (first_partial + position // SEGMENT >= CAPACITY)


@triton.jit
def wide_prefill(
    queries: tl.tensor,
    cache: tl.tensor,
    words: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    TAIL: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PLANE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    SEGMENT: tl.constexpr,
    CAPACITY: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (a tile's parts, KV heads, programs that share the tiles). `GROUP` query heads share a KV head."""
    first_pair = tl.program_id(0) * ROWS
    pair = first_pair + tl.arange(0, ROWS)
    head = tl.program_id(1) * GROUP + pair % GROUP
    head_cache = cache + tl.program_id(1) * HEAD_STRIDE
    tiles, tile_count = words + tl.load(words + _TILES_AT), tl.load(words + _TILE_COUNT)
    await_inputs(CHAINED)
    for tile in range(tl.program_id(2), tile_count + tl.load(words + _DECODE_COUNT), tl.num_programs(2)):
        if tile < tile_count:
            first_row, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
        else:
            first_row = tile - tile_count
            beyond = is_beyond(tl.load(positions + first_row), tl.load(partials + first_row), SEGMENT, CAPACITY)
            count = beyond.to(tl.int32)
        if first_pair < count * GROUP:
            start, table = tl.load(positions + first_row), words + tl.load(tables + first_row)
            offset = tl.minimum(pair // GROUP, count - 1)
            row = (first_row + offset).to(tl.int64)
            length = start + tl.minimum((first_pair + ROWS - 1) // GROUP + 1, count)
            query = _load_query(queries + row * WIDTH + head * (SIZE + TAIL), SIZE, TAIL)
            empty = new_softmax(ROWS, SIZE)
            done, running = _walk(
                query, empty, empty, head_cache, table, 0, tl.cdiv(length, KEYS), start + offset, length,
                SCALE, TAIL, PLANE, BLOCK, KEYS, SEGMENT // KEYS,
            )  # fmt: skip
            _, mass, sums = fold(done, running)
            out_at = out + (row * HEADS + head)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
            tl.store(out_at, finish(mass, sums), pair[:, None] < count * GROUP)


@triton.jit
def wide_decode(
    queries: tl.tensor,
    cache: tl.tensor,
    words: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    partial_scales: tl.tensor,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    TAIL: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PLANE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    SEGMENT: tl.constexpr,
    CAPACITY: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One segment of one token, for `ROWS` of a group's query heads. A token's only segment is finished here."""
    span: tl.constexpr = SEGMENT // KEYS
    member = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real = member < GROUP
    head = tl.program_id(1) * GROUP + tl.minimum(member, GROUP - 1)
    head_cache = cache + tl.program_id(1) * HEAD_STRIDE
    element = tl.arange(0, SIZE)[None, :]
    items, item_count = words + tl.load(words + _SEGMENTS_AT), tl.load(words + _SEGMENT_COUNT)
    await_inputs(CHAINED)
    for item in range(tl.program_id(2), item_count, tl.num_programs(2)):
        row, segment = tl.load(items + 2 * item).to(tl.int64), tl.load(items + 2 * item + 1)
        position, first_partial = tl.load(positions + row), tl.load(partials + row)
        if not is_beyond(position, first_partial, SEGMENT, CAPACITY):
            table = words + tl.load(tables + row)
            query = _load_query(queries + row * WIDTH + head * (SIZE + TAIL), SIZE, TAIL)
            stop = tl.minimum((segment + 1) * span, position // KEYS + 1)
            empty = new_softmax(ROWS, SIZE)
            peak, mass, sums = _walk(
                query, empty, empty, head_cache, table, segment * span, stop, tl.full((ROWS,), position, tl.int32),
                position + 1, SCALE, TAIL, PLANE, BLOCK, KEYS, 0,
            )[1]  # fmt: skip
            if position < SEGMENT:
                _, mass, sums = fold(empty, (peak, mass, sums))
                tl.store(out + (row * HEADS + head)[:, None] * SIZE + element, finish(mass, sums), real[:, None])
            else:
                slot = (first_partial + segment).to(tl.int64) * HEADS + head
                tl.store(partial_scales + 2 * slot, peak, real)
                tl.store(partial_scales + 2 * slot + 1, mass, real)
                tl.store(partial_sums + slot[:, None] * SIZE + element, sums, real[:, None])
