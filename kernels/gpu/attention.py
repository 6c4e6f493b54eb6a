"""Paged attention in Triton, with the same bits for a token whether it is prefilled or decoded.

Keys are taken `KEYS` at a time, always from the cache, by one routine. That run is a block, or on a card with little
shared memory a part of one. Runs form segments at absolute positions.
Each segment starts a fresh softmax, and segments are folded left to right by one function. Prefill walks a tile's
segments in turn; decode computes them side by side and folds them afterwards. A masked key changes nothing,
so the runs before a sliding window may be skipped or not.

A quantised cache is multiplied as codes. Its scales go on the scores and on the weights, which are far fewer.
It is read as 16-bit words, since shared memory can transpose those and not bytes.
"""

import triton
import triton.language as tl

from batonserve.kernels import batch
from batonserve.kernels.gpu.launch import await_inputs, peek
from batonserve.kernels.gpu.rowwise import capped
from batonserve.kernels.gpu.softmax import finish, fold, new_softmax, row_sums, with_sinks
from batonserve.kernels.gpu.unpacking import byte, halves, shortfall, unit

_TILE_COUNT, _TILES_AT = tl.constexpr(batch.TILE_COUNT), tl.constexpr(batch.TILES_AT)
_SEGMENT_COUNT, _SEGMENTS_AT = tl.constexpr(batch.SEGMENT_COUNT), tl.constexpr(batch.SEGMENTS_AT)
_SEGMENT_BITS = tl.constexpr(batch.SEGMENT_BITS)


@triton.jit
def _elements(SIZE: tl.constexpr, CODES: tl.constexpr) -> tl.tensor:
    """The order in which a head is held in registers. Codes are read in pairs, and the even ones then come first."""
    index = tl.arange(0, SIZE)
    return (index if CODES is None else index % (SIZE // 2) * 2 + index // (SIZE // 2))[None, :]


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """A tensor core takes 16 rows and 8 columns, so 8 rows go in as its columns. The bits are the same."""
    if left.shape[0] < 16:
        return tl.dot(right.T, left.T, None if sums is None else sums.T, input_precision="ieee").T
    else:
        return tl.dot(left, right, sums, input_precision="ieee")


@triton.jit
def _side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def _unpacked(words: tl.tensor, CODES: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Half of a head of 16 is less than a tensor core takes, so such a head's codes are one operand."""
    return _side_by_side(byte(words, 0, CODES, TYPE), byte(words, 1, CODES, TYPE))


@triton.jit
def _scores(query: tl.tensor, keys: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    """Codes take two products. Joined into one operand, they would be summed in another order by narrow tiles."""
    if CODES is None:
        return _dot(query, keys.T, None)
    elif query.shape[1] == 16:
        return _dot(query, _unpacked(keys, CODES, query.dtype).T, None)
    else:
        even, odd = halves(query)
        scores = _dot(even, byte(keys, 0, CODES, query.dtype).T, None)
        return _dot(odd, byte(keys, 1, CODES, query.dtype).T, scores)


@triton.jit
def _add_values(sums: tl.tensor, weights: tl.tensor, values: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    if CODES is None:
        return _dot(weights, values, sums)
    elif sums.shape[1] == 16:
        return _dot(weights, _unpacked(values, CODES, weights.dtype), sums)
    else:
        even, odd = halves(sums)
        even = _dot(weights, byte(values, 0, CODES, weights.dtype), even)
        odd = _dot(weights, byte(values, 1, CODES, weights.dtype), odd)
        return _side_by_side(even, odd)


@triton.jit
def _walk(
    query: tl.tensor,
    folded: tl.tuple,
    running: tl.tuple,
    cache: tl.tensor,
    cache_tiles: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    positions: tl.tensor,
    length: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    SPAN: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    CODES: tl.constexpr,
    horizons: tl.tensor = None,
) -> tl.tuple:
    """Add runs `first` to `stop` to the running softmax of the program's KV head.

    With a `SPAN`, it is folded away at each multiple of that many runs. Without `positions`, every row must see all
    the keys, and they may come through the copy engine. With `horizons`, rows see up to those instead.
    """
    size: tl.constexpr = query.shape[1]
    scale: tl.constexpr = 1.4426950408889634 / size**0.5
    width: tl.constexpr = size if CODES is None else size // 2
    height: tl.constexpr = BLOCK + (0 if CODES is None else (4 * BLOCK + size - 1) // size)
    offsets = tl.arange(0, KEYS)[:, None] * width + tl.arange(0, width)[None, :]
    peak, mass, sums = running
    # On either side of the copy engine's runs, a decode has at most one, whose pipeline would only spill registers.
    lone: tl.constexpr = positions is not None and cache_tiles is not None
    for index in tl.range(first, stop, num_stages=1 if lone else None):
        # The compiler reads ahead of the loop's end, and does not mask a peek.
        block = peek(table + tl.minimum(index, stop - 1) // (BLOCK // KEYS))
        head_slot = (block * 2 * KV_HEADS + tl.program_id(0)) * height
        skipped = index % (BLOCK // KEYS) * KEYS
        slot = head_slot + skipped
        keys_at = cache + slot.to(tl.int64) * width + offsets
        if positions is not None:
            key_positions = index * KEYS + tl.arange(0, KEYS)
            written = key_positions[:, None] < length  # later slots may hold NaN, which a weight of 0 does not remove
            keys = tl.load(keys_at, written, other=0)
            values = tl.load(keys_at + KV_HEADS * height * width, written, other=0)
        elif cache_tiles is not None:
            keys, values = cache_tiles.load([slot, 0]), cache_tiles.load([slot + KV_HEADS * height, 0])
        else:
            keys, values = tl.load(keys_at), tl.load(keys_at + KV_HEADS * height * width)
        scores = _scores(query, keys, CODES)
        if CODES is not None:
            steps = (cache + (head_slot + BLOCK).to(tl.int64) * width).to(tl.pointer_type(tl.float32))
            steps += skipped + tl.arange(0, KEYS)
            scores *= (tl.load(steps) * (1 / unit(query.dtype)))[None, :]  # a mask would break up these loads
            value_steps = tl.load(steps + KV_HEADS * height * size // 4)
            value_steps *= shortfall(CODES, query.dtype) / unit(query.dtype)
            if positions is not None:
                value_steps = tl.where(key_positions < length, value_steps, 0.0)
        if CAP > 0:
            scores = capped(scores, CAP * size**0.5)
        if SPAN:  # noqa: SIM102 - the outer test is made when compiling
            if index % SPAN == 0:
                folded = fold(folded, (peak, mass, sums))
                peak, mass, sums = new_softmax(query.shape[0], size)
        if positions is not None:
            last_seen = positions if horizons is None else horizons
            scores = tl.where(key_positions[None, :] <= last_seen[:, None], scores, float("-inf"))
            if WINDOW:
                scores = tl.where(key_positions[None, :] > positions[:, None] - WINDOW, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, tl.full(scores.shape, scale, tl.float32), -new_peak[:, None]))
        shrink = tl.exp2(peak - new_peak)
        mass = tl.fma(mass, shrink, row_sums(weights))
        if CODES is not None:
            weights *= value_steps[None, :]
        sums = _add_values(sums * shrink[:, None], weights.to(query.dtype), values, CODES)
        peak = new_peak
    return folded, (peak, mass, sums)


@triton.jit
def prefill(
    qkv: tl.tensor,
    cache: tl.tensor,
    cache_tiles: tl.tensor,
    words: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    horizons: tl.tensor,
    QKV_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    SEGMENT: tl.constexpr,
    ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    CODES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A tile's rows are consecutive tokens times the query heads that share one KV head."""
    group: tl.constexpr = HEADS // KV_HEADS
    span: tl.constexpr = SEGMENT // KEYS
    kv_head = tl.program_id(0)
    token, head = tl.arange(0, ROWS) // group, kv_head * group + tl.arange(0, ROWS) % group
    element = _elements(SIZE, CODES)
    tiles, tile_count = words + tl.load(words + _TILES_AT), tl.load(words + _TILE_COUNT)
    await_inputs(CHAINED)
    for tile in range(tl.program_id(1), tile_count, tl.num_programs(1)):
        first_row, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
        start, table = tl.load(positions + first_row), words + tl.load(tables + first_row)
        offset = tl.minimum(token, count - 1)
        row = (first_row + offset).to(tl.int64)
        query = tl.load(qkv + (row * QKV_HEADS + head)[:, None] * SIZE + element)
        query *= shortfall(CODES, query.dtype)
        whole, runs = (start + 1) // KEYS, tl.cdiv(start + count, KEYS)
        at, length = start + offset, start + count
        fresh = new_softmax(ROWS, SIZE)
        oldest, inner = 0, 0
        if WINDOW:  # some of the tile's rows have left the runs before `inner` behind
            oldest = tl.maximum(start + 1 - WINDOW, 0) // KEYS
            inner = tl.minimum(tl.cdiv(tl.maximum(length - WINDOW, 0), KEYS), whole)
        done, running = fresh, fresh
        if WINDOW:
            done, running = _walk(
                query, done, running, cache, None, table, oldest, inner, at, length,
                KV_HEADS, BLOCK, KEYS, span, WINDOW, CAP, CODES,
            )  # fmt: skip
        done, running = _walk(
            query, done, running, cache, cache_tiles, table, inner, whole, None, length,
            KV_HEADS, BLOCK, KEYS, span, WINDOW, CAP, CODES,
        )  # fmt: skip
        last_seen = None
        if horizons is not None:  # no row sees further than the tile's last
            last_seen = tl.maximum(at, tl.load(horizons + row))
            length = tl.maximum(length, tl.load(horizons + first_row + count - 1) + 1)
            runs = tl.cdiv(length, KEYS)
        done, running = _walk(
            query, done, running, cache, None, table, whole, runs, at, length,
            KV_HEADS, BLOCK, KEYS, span, WINDOW, CAP, CODES, last_seen,
        )  # fmt: skip
        _, mass, sums = with_sinks(fold(done, running), sinks, head, HEADS)
        tl.store(out + (row * HEADS + head)[:, None] * SIZE + element, finish(mass, sums), token[:, None] < count)


@triton.jit
def decode(
    qkv: tl.tensor,
    cache: tl.tensor,
    cache_tiles: tl.tensor,
    words: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    partial_sums: tl.tensor,
    partial_scales: tl.tensor,
    TOKENS: tl.constexpr,
    QKV_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    SEGMENT: tl.constexpr,
    ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    CODES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One segment of one token, for the query heads that share one KV head. A token's only segment is finished here.

    A lone row is the last of its chunk, so it has no horizon. An item may have up to `TOKENS` consecutive tokens.
    """
    group: tl.constexpr = HEADS // KV_HEADS
    span: tl.constexpr = SEGMENT // KEYS
    kv_head = tl.program_id(0)
    head, real = kv_head * group + tl.arange(0, ROWS), tl.arange(0, ROWS) < group
    if TOKENS > 1:
        head = kv_head * group + tl.arange(0, ROWS) % group
    element = _elements(SIZE, CODES)
    items, item_count = words + tl.load(words + _SEGMENTS_AT), tl.load(words + _SEGMENT_COUNT)
    for item in range(tl.program_id(1), item_count, tl.num_programs(1)):
        row, segment = tl.load(items + 2 * item), tl.load(items + 2 * item + 1)
        position, table = tl.load(positions + row), words + tl.load(tables + row)
        last, at = position, tl.full((ROWS,), position, tl.int32)
        rows, live = row, real
        if TOKENS > 1:
            further = segment >> _SEGMENT_BITS
            segment -= further << _SEGMENT_BITS
            token = tl.minimum(tl.arange(0, ROWS) // group, further)
            last, at = position + further, position + token
            rows, live = row + token, tl.arange(0, ROWS) // group <= further
        oldest = tl.maximum(position + 1 - WINDOW, 0) if WINDOW else 0
        if not WINDOW or oldest < (segment + 1) * SEGMENT:  # and else the segment has left the window
            slot = (tl.load(partials + rows) + segment).to(tl.int64) * HEADS + head
            await_inputs(CHAINED)  # this late, so that the loads above overlap the kernel before
            query = tl.load(qkv + (rows * QKV_HEADS + head)[:, None] * SIZE + element, live[:, None], other=0.0)
            query *= shortfall(CODES, query.dtype)
            first = segment * span
            stop = tl.minimum(first + span, last // KEYS + 1)
            now = new_softmax(ROWS, SIZE)
            end = last + 1
            if WINDOW:
                first = tl.maximum(first, oldest // KEYS)
            if cache_tiles is not None:
                if WINDOW:  # a run that the window's start cuts
                    inner = tl.minimum(stop, tl.maximum(first, tl.cdiv(tl.maximum(end - WINDOW, 0), KEYS)))
                    now = _walk(
                        query, now, now, cache, cache_tiles, table, first, inner, at, end,
                        KV_HEADS, BLOCK, KEYS, 0, WINDOW, CAP, CODES,
                    )[1]  # fmt: skip
                    first = inner
                edge = tl.maximum(first, tl.minimum(stop, (position + 1) // KEYS))
                now = _walk(
                    query, now, now, cache, cache_tiles, table, first, edge, None, 0,
                    KV_HEADS, BLOCK, KEYS, 0, WINDOW, CAP, CODES,
                )[1]  # fmt: skip
                first = edge
            p, m, s = _walk(
                query, now, now, cache, cache_tiles, table, first, stop, at, end,
                KV_HEADS, BLOCK, KEYS, 0, WINDOW, CAP, CODES,
            )[1]  # fmt: skip
            if position < SEGMENT:
                _, m, s = with_sinks(fold(new_softmax(ROWS, SIZE), (p, m, s)), sinks, head, HEADS)
                tl.store(out + (rows * HEADS + head)[:, None] * SIZE + element, finish(m, s), live[:, None])
            else:
                tl.store(partial_scales + 2 * slot, p, live)
                tl.store(partial_scales + 2 * slot + 1, m, live)
                tl.store(partial_sums + slot[:, None] * SIZE + element, s, live[:, None])
    if tl.program_id(1) == 0:  # other programs that found no item make room at once
        await_inputs(CHAINED)
