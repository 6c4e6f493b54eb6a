"""The Triton kernels around latent attention: the products of each head, and the write to the cache."""

import triton
import triton.language as tl

from batonserve.kernels.gpu.launch import await_inputs
from batonserve.kernels.gpu.rounding import magnitude, rounded, scale_for


@triton.jit(do_not_specialize=["rows"])
def linear_by_head(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    X_SIZE: tl.constexpr,
    OUT_SIZE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Like `matmul.linear`, it walks K upward into one float32 sum. The grid is (columns, rows, heads)."""
    column = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)[None, :]
    row = tl.program_id(1) * TILE_M + tl.arange(0, TILE_M)[:, None]
    head = tl.program_id(2)
    slot = row.to(tl.int64) * tl.num_programs(2) + head
    depth = tl.arange(0, TILE_K)
    x_at = x + slot * X_SIZE + depth[None, :]
    weight_at = weight + (head * OUTPUTS + tl.minimum(column, OUTPUTS - 1)) * INPUTS + depth[:, None]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    await_inputs(CHAINED)
    for k in range(0, INPUTS, TILE_K):
        values = tl.load(x_at + k, (row < rows) & (depth[None, :] < INPUTS - k), other=0.0)
        weights = tl.load(weight_at + k, depth[:, None] < INPUTS - k, other=0.0)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    tl.store(out + slot * OUT_SIZE + column, sums, (row < rows) & (column < OUTPUTS))


@triton.jit
def _turned(at: tl.tensor, present: tl.tensor, rotation: tl.tensor, TAIL: tl.constexpr) -> tl.tensor:
    """The `TAIL` values at each address, rotated, in float32."""
    half: tl.constexpr = TAIL // 2
    index = tl.arange(0, TAIL)[None, :]
    own = tl.load(at + index, present, other=0.0).to(tl.float32)
    partner = tl.load(at + (index + half) % TAIL, present, other=0.0).to(tl.float32)
    cosine, sine = tl.load(rotation + index % half), tl.load(rotation + half + index % half)
    return own * cosine + partner * tl.where(index < half, -sine, sine)


@triton.jit
def _store_part(at: tl.tensor, scale_at: tl.tensor, values: tl.tensor) -> None:
    kind: tl.constexpr = at.dtype.element_ty
    if kind.primitive_bitwidth == 8:
        wide = values.to(tl.float32)
        step = scale_for(tl.max(magnitude(wide)), kind)
        tl.store(scale_at, step)
        tl.store(at, rounded(wide, step, kind))
    else:
        tl.store(at, values)


@triton.jit
def latent_store(
    projected: tl.tensor,
    compressed: tl.tensor,
    gain: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    words: tl.tensor,
    cache: tl.tensor,
    queries: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    PROJECTED: tl.constexpr,
    LATENT: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A row's first program writes its key, and each of the others takes `TILE` of its query heads.

    As in `rope_store`, no value that is not finite enters the cache. The key's tail becomes NaN instead.
    """
    size: tl.constexpr = LATENT + TAIL
    kind: tl.constexpr = compressed.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    rotation = rotations + tl.maximum(position, 0) * TAIL
    tail_columns = LATENT + tl.arange(0, TAIL)[None, :]
    await_inputs(CHAINED)
    if tl.program_id(1) > 0:
        head = (tl.program_id(1) - 1) * TILE + tl.arange(0, TILE)[:, None]
        tails = _turned(projected + (row * HEADS + head + 1) * PROJECTED - TAIL, head < HEADS, rotation, TAIL)
        tl.store(queries + (row * HEADS + head) * size + tail_columns, tails, head < HEADS)
    elif position >= 0:
        columns = tl.arange(0, LATENT)
        latent = tl.load(compressed + row * size + columns).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + epsilon)
        value = (latent * tl.load(gain + columns).to(tl.float32)).to(kind)
        finite_columns = size * tl.min((tl.abs(value.to(tl.float32)) < float("inf")).to(tl.int32))  # all or none
        tail = _turned(compressed + row * size + LATENT, tail_columns < size, rotation, TAIL)
        block = tl.load(words + tl.load(tables + row) + position // BLOCK).to(tl.int64)
        key_at = cache + (block * HEIGHT + position % BLOCK) * size
        scale_at = (cache + (block * HEIGHT + BLOCK) * size).to(tl.pointer_type(tl.float32)) + position % BLOCK
        _store_part(key_at + columns, scale_at, tl.where(columns < finite_columns, value, 0.0).to(kind))
        _store_part(
            key_at + tail_columns,
            scale_at + BLOCK,
            tl.where(tail_columns < finite_columns, tail, float("nan")).to(kind),
        )
