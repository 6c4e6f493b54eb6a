"""The Triton kernels that treat each row alone. None takes the row count, so one compiled kernel serves every batch."""

import triton
import triton.language as tl

from batonserve.kernels import draws
from batonserve.kernels.gpu.launch import COMPILED, await_inputs
from batonserve.kernels.gpu.rounding import magnitude, rounded, scale_for

_RESULT_WORDS = tl.constexpr(draws.RESULT_WORDS)


@triton.jit
def gather(
    source: tl.tensor,
    indices: tl.tensor,
    results: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`out = source[indices]`. With `results`, a negative index stands for a token that the last step drew."""
    row = tl.program_id(0).to(tl.int64)
    index = tl.load(indices + row)
    await_inputs(CHAINED)
    if results is not None:
        index = tl.load(results + (-1 - index) * _RESULT_WORDS, index < 0, other=index)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(source + index.to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def overlay(
    source: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    index = tl.load(indices + row).to(tl.int64)
    wanted = columns < tl.where(index >= 0, WIDTH, 0)
    await_inputs(CHAINED)
    tl.store(out + row * WIDTH + columns, tl.load(source + index * WIDTH + columns, wanted), wanted)


@triton.jit
def join_columns(
    parts: tl.tensor, out: tl.tensor, PART: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    await_inputs(CHAINED)
    values = tl.load(parts + (columns // PART * tl.num_programs(0) + row) * PART + columns % PART, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def normalised(
    x: tl.tensor, gains: tl.tensor, epsilon: tl.tensor, inside: tl.tensor, CENTRED: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    if CENTRED:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * gains


@triton.jit
def add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    update_gain: tl.tensor,
    update_epsilon: tl.tensor,
    UPDATE_CENTRED: tl.constexpr,
    sum_scale: tl.tensor,
    bias: tl.tensor,
    SHARE: tl.constexpr,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(gain + columns, inside).to(tl.float32)
    if update_gain is not None:
        update_gains = tl.load(update_gain + columns, inside, other=0.0).to(tl.float32)
    await_inputs(CHAINED)
    x = tl.load(residual + at, inside, other=0.0)
    if update is not None:
        added = tl.load(update + at, inside, other=0.0).to(tl.float32)
        if update_gain is not None:
            added = normalised(added, update_gains, update_epsilon, inside, UPDATE_CENTRED, WIDTH)
            added = added.to(x.dtype).to(tl.float32)
        total = x.to(tl.float32) + (added if SHARE == 1.0 else added * SHARE)
        x = (total if sum_scale is None else total * tl.load(sum_scale)).to(x.dtype)
        tl.store(residual + at, x, inside)
    target = out + at
    result = normalised(x.to(tl.float32), gains, epsilon, inside, CENTRED, WIDTH)
    if bias is not None:
        result += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(target, result, inside)


@triton.jit
def norm_heads(
    x: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.tensor,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program a head, so that its sums do not depend on how many heads a rank has."""
    columns = tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    at = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(gains + columns).to(tl.float32)
    await_inputs(CHAINED)
    tl.store(at, normalised(tl.load(at).to(tl.float32), gain, epsilon, columns < WIDTH, CENTRED, SIZE))


@triton.jit
def _clipped(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Unlike a minimum, a comparison keeps NaN."""
    return tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, GELU: tl.constexpr = False, LIMIT: tl.constexpr = 0.0, ALPHA: tl.constexpr = 1.0
) -> tl.tensor:
    """As `Gating` says, of two values that are already rounded to the model's type. GELU has a cubic in the sigmoid."""
    gate = gate.to(tl.float32)
    inner = gate * (1.5957691216 + 0.0713548163 * gate * gate) if GELU else gate
    if LIMIT > 0:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        inner = gate * ALPHA
        up = _clipped(up.to(tl.float32), LIMIT) + 1.0
    below = 1.0 + tl.exp2(inner * -1.4426950408889634)
    if COMPILED:  # a division takes six instructions more, while the tensor cores wait
        sigmoid = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [below], tl.float32, True, 1)
    else:
        sigmoid = 1.0 / below
    return gate * sigmoid * up.to(tl.float32)


@triton.jit
def gated_sums(
    gate: tl.tensor,
    up: tl.tensor,
    TYPE: tl.constexpr,
    GELU: tl.constexpr = False,
    LIMIT: tl.constexpr = 0.0,
    ALPHA: tl.constexpr = 1.0,
) -> tl.tensor:
    """The same of a product's sums. Rounded one by one, they would queue for the slow conversion unit."""
    if COMPILED and tl.bfloat16 == TYPE:
        gate, up = tl.inline_asm_elementwise(
            "{.reg .b32 both; cvt.rn.bf16x2.f32 both, $2, $3; and.b32 $0, both, 0xffff0000; shl.b32 $1, both, 16;}",
            "=r,=r,r,r", [gate, up], (tl.float32, tl.float32), is_pure=True, pack=1,
        )  # fmt: skip
        return gated(gate, up, GELU, LIMIT, ALPHA)
    else:
        return gated(gate.to(TYPE), up.to(TYPE), GELU, LIMIT, ALPHA)


@triton.jit
def capped(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return LIMIT - 2 * LIMIT / (tl.exp(tl.minimum(x * (2 / LIMIT), 80.0, tl.PropagateNan.ALL)) + 1.0)


@triton.jit
def cap(x: tl.tensor, LIMIT: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr) -> None:
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    await_inputs(CHAINED)
    tl.store(at, capped(tl.load(at, columns < WIDTH, other=0.0).to(tl.float32), LIMIT), columns < WIDTH)


@triton.jit
def clip(x: tl.tensor, LIMIT: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr) -> None:
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    await_inputs(CHAINED)
    tl.store(at, _clipped(tl.load(at, columns < WIDTH, other=0.0).to(tl.float32), LIMIT), columns < WIDTH)


@triton.jit
def squared_relu(x: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr) -> None:
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    await_inputs(CHAINED)
    value = tl.load(at, columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(at, tl.where(value < 0, 0.0, value * value), columns < WIDTH)


@triton.jit
def sigmoid_gate(
    x: tl.tensor,
    gates: tl.tensor,
    FIRST: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    at = x + row * WIDTH + columns
    await_inputs(CHAINED)
    gate = tl.load(gates + row * GATES_WIDTH + FIRST + columns, inside, other=0.0).to(tl.float32)
    tl.store(at, tl.load(at, inside, other=0.0).to(tl.float32) * tl.sigmoid(gate), inside)


@triton.jit
def scale_by_position(
    x: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    position = tl.load(positions + row)
    scale = tl.load(scales + position, position >= 0, other=1.0)
    at = x + row * WIDTH + columns
    await_inputs(CHAINED)
    tl.store(at, tl.load(at, columns < COLUMNS, other=0.0).to(tl.float32) * scale, columns < COLUMNS)


@triton.jit
def swiglu(
    gate_up: tl.tensor,
    out: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (WIDTH + TILE - 1) // TILE
    row = (tl.program_id(0) // tiles).to(tl.int64)
    columns = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    await_inputs(CHAINED)
    gate = gate_up + row * 2 * WIDTH + columns
    tl.store(out + row * WIDTH + columns, gated(tl.load(gate, inside), tl.load(gate + WIDTH, inside), GELU), inside)


@triton.jit
def rope_store(
    qkv: tl.tensor,
    gains: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    words: tl.tensor,
    cache: tl.tensor,
    epsilon: tl.tensor,
    places: tl.tensor,
    axes: tl.tensor,
    AXIS_ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    TILE: tl.constexpr,
    SKIPPED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program takes `TILE` of a row's heads, be they Q, K or V. So many heads between Q and K are `SKIPPED`.

    No value that is not finite enters the cache: attention hides a key by a weight of 0, and 0 times NaN would spoil
    earlier tokens, whose blocks other requests share. Its key becomes NaN instead, and spoils only those that see it.
    """
    half: tl.constexpr = SIZE // 2
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    pair = tl.arange(0, half)[None, :]
    position = tl.load(positions + row)
    live = head < tl.where(position >= 0, HEADS + 2 * KV_HEADS, 0)
    position = tl.maximum(position, 0)
    block = tl.load(words + tl.load(tables + row) + position // BLOCK).to(tl.int64)
    place = position if axes is None else tl.load(places + tl.load(axes + pair) * AXIS_ROWS + row)
    cosine = tl.load(rotations + place * SIZE + pair)
    sine = tl.load(rotations + place * SIZE + half + pair)
    if gains is not None:
        gain = gains + tl.where(head < HEADS, 0, SIZE) + pair
        low_gain, high_gain = tl.load(gain).to(tl.float32), tl.load(gain + half).to(tl.float32)
    await_inputs(CHAINED, EARLY=True)  # attention has lists to read before it needs this

    source = qkv + (row * (HEADS + SKIPPED + 2 * KV_HEADS) + head) * SIZE + pair
    if SKIPPED:
        source += tl.where(head < HEADS, 0, SKIPPED * SIZE)
    plain_low, plain_high = tl.load(source, live, other=0.0), tl.load(source + half, live, other=0.0)
    value = tl.where(head < HEADS + KV_HEADS, source + KV_HEADS * SIZE, source)
    cached = live & (head >= HEADS)
    finite = tl.abs(tl.load(value, cached, other=0.0).to(tl.float32)) < float("inf")
    finite &= tl.abs(tl.load(value + half, cached, other=0.0).to(tl.float32)) < float("inf")
    low, high = plain_low.to(tl.float32), plain_high.to(tl.float32)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + epsilon)
        low, high = low * scale * low_gain, high * scale * high_gain
    turns = head < HEADS + KV_HEADS
    new_low = tl.where(turns, (low * cosine - high * sine).to(plain_low.dtype), plain_low)
    new_high = tl.where(turns, (high * cosine + low * sine).to(plain_low.dtype), plain_high)
    stand_in = tl.where(turns, float("nan"), 0.0).to(plain_low.dtype)
    new_low, new_high = tl.where(finite, new_low, stand_in), tl.where(finite, new_high, stand_in)
    slot = cache + ((block * 2 * KV_HEADS + head - HEADS) * HEIGHT + position % BLOCK) * SIZE + pair
    tl.store(source, new_low, live & (head < HEADS))
    tl.store(source + half, new_high, live & (head < HEADS))
    if HEIGHT > BLOCK:
        kind: tl.constexpr = cache.dtype.element_ty
        low, high = new_low.to(tl.float32), new_high.to(tl.float32)
        step = scale_for(tl.max(tl.maximum(magnitude(low), magnitude(high)), 1, keep_dims=True), kind)
        new_low, new_high = rounded(low, step, kind), rounded(high, step, kind)
        scales = cache + ((block * 2 * KV_HEADS + head - HEADS) * HEIGHT + BLOCK) * SIZE
        tl.store(scales.to(tl.pointer_type(tl.float32)) + position % BLOCK, step, cached)
    tl.store(slot, new_low, cached)
    tl.store(slot + half, new_high, cached)


@triton.jit(do_not_specialize=["size"])
def count_differences(
    left: tl.tensor, right: tl.tensor, count: tl.tensor, size: tl.tensor, TILE: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    await_inputs(CHAINED)
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    differ = tl.load(left + at, at < size, other=0.0) != tl.load(right + at, at < size, other=0.0)
    tl.atomic_add(count, tl.max(differ.to(tl.int32)))
