"""The Triton kernels around latent attention: the products of each head, and the write to the cache."""

import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from batonserve.kernels.batch import Batch
from batonserve.kernels.gpu.fitting import launch_fitted
from batonserve.kernels.gpu.launch import Launcher, await_inputs, prefetch_rows
from batonserve.kernels.gpu.rounding import magnitude, rounded, scale_for
from batonserve.kernels.gpu.rowwise import normalised
from batonserve.kernels.gpu.tiles import Tile
from batonserve.kernels.interface import Matrix
from batonserve.kernels.tensor import Tensor

_FUSED_ROWS = 64
"""With more, the small programs that store keys would queue for the memory that each tile of the product takes."""
_STORE_WARPS = 4
"""They fix the order of the norm's sum."""
_TURNED_HEADS = 16


@triton.jit
def _multiply_head(
    tile: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    X_WIDTH: tl.constexpr,
    X_SIZE: tl.constexpr,
    OUT_SIZE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Like `matmul.linear`, it walks K upward into one float32 sum. Tiles run across a head, then on to the next."""
    across: tl.constexpr = (OUTPUTS + TILE_N - 1) // TILE_N
    column = tile % across * TILE_N + tl.arange(0, TILE_N)
    head = tile // across % HEADS
    row = (tile // (across * HEADS) * TILE_M + tl.arange(0, TILE_M)[:, None]).to(tl.int64)
    depth = tl.arange(0, TILE_K)
    x_at = x + row * X_WIDTH + head * X_SIZE + depth[None, :]
    weight_rows = weight + (head * OUTPUTS + tl.minimum(column, OUTPUTS - 1)) * INPUTS
    weight_at = weight_rows[None, :] + depth[:, None]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    prefetch_rows(weight_rows, INPUTS, AHEAD)
    await_inputs(CHAINED)
    for k in range(0, INPUTS, TILE_K):
        values = tl.load(x_at + k, (row < rows) & (depth[None, :] < INPUTS - k), other=0.0)
        weights = tl.load(weight_at + k, depth[:, None] < INPUTS - k, other=0.0)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    out_at = out + (row * HEADS + head) * OUT_SIZE + column[None, :]
    tl.store(out_at, sums, (row < rows) & (column[None, :] < OUTPUTS))


@triton.jit(do_not_specialize=["rows"])
def linear_by_head(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    X_WIDTH: tl.constexpr,
    X_SIZE: tl.constexpr,
    OUT_SIZE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    _multiply_head(
        tl.program_id(0), x, weight, out, rows, HEADS, X_WIDTH, X_SIZE, OUT_SIZE, INPUTS, OUTPUTS,
        TILE_M, TILE_N, TILE_K, AHEAD, CHAINED,
    )  # fmt: skip


@triton.jit
def norm_leading(
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    X_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    gains = tl.load(gain + columns, inside).to(tl.float32)
    await_inputs(CHAINED)
    values = tl.load(x + row * X_WIDTH + columns, inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, normalised(values, gains, epsilon, inside, False, WIDTH), inside)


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
def store_part(at: tl.tensor, scale_at: tl.tensor, values: tl.tensor) -> None:
    kind: tl.constexpr = at.dtype.element_ty
    if kind.primitive_bitwidth == 8:
        wide = values.to(tl.float32)
        step = scale_for(tl.max(magnitude(wide)), kind)
        tl.store(scale_at, step)
        tl.store(at, rounded(wide, step, kind))
    else:
        tl.store(at, values)


@triton.jit
def _store_key(
    key: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    rotation: tl.tensor,
    block_at: tl.tensor,
    slot: tl.tensor,
    LATENT: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """As in `rope_store`, no value that is not finite enters the cache. The key's tail becomes NaN instead."""
    size: tl.constexpr = LATENT + TAIL
    kind: tl.constexpr = key.dtype.element_ty
    columns = tl.arange(0, LATENT)
    tail_columns = LATENT + tl.arange(0, TAIL)[None, :]
    latent = tl.load(key + columns).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + epsilon)
    value = (latent * tl.load(gain + columns).to(tl.float32)).to(kind)
    finite_columns = size * tl.min((tl.abs(value.to(tl.float32)) < float("inf")).to(tl.int32))  # all or none
    tail = _turned(key + LATENT, tail_columns < size, rotation, TAIL)
    key_at = block_at + slot * size
    scale_at = (block_at + BLOCK * size).to(tl.pointer_type(tl.float32)) + slot
    store_part(key_at + columns, scale_at, tl.where(columns < finite_columns, value, 0.0).to(kind))
    tail = tl.where(tail_columns < finite_columns, tail, float("nan"))
    store_part(key_at + tail_columns, scale_at + BLOCK, tail.to(kind))


@triton.jit(do_not_specialize=["rows"])
def latent_store(
    projected: tl.tensor,
    compressed: tl.tensor,
    gain: tl.tensor,
    rotations: tl.tensor,
    absorber: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    words: tl.tensor,
    cache: tl.tensor,
    queries: tl.tensor,
    epsilon: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    PROJECTED_WIDTH: tl.constexpr,
    COMPRESSED_WIDTH: tl.constexpr,
    ABSORBED: tl.constexpr,
    LATENT: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    TURNED: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A row's first program writes its key, and each of the others turns `TURNED` of its query heads.

    The programs after those of the last row, if there is an `absorber`, are the tiles of its product.
    """
    size: tl.constexpr = LATENT + TAIL
    per_row: tl.constexpr = 1 + (HEADS + TURNED - 1) // TURNED
    program = tl.program_id(0)
    if program < rows * per_row:
        row = (program // per_row).to(tl.int64)
        position = tl.load(positions + row)
        rotation = rotations + tl.maximum(position, 0) * TAIL
        block = tl.load(words + tl.load(tables + row) + position // BLOCK, position >= 0, other=0).to(tl.int64)
        await_inputs(CHAINED)
        if program % per_row > 0:
            head = (program % per_row - 1) * TURNED + tl.arange(0, TURNED)[:, None]
            tails_at = projected + row * PROJECTED_WIDTH + head * (ABSORBED + TAIL) + ABSORBED
            out_at = queries + (row * HEADS + head) * size + LATENT + tl.arange(0, TAIL)[None, :]
            tl.store(out_at, _turned(tails_at, head < HEADS, rotation, TAIL), head < HEADS)
        elif position >= 0:
            key = compressed + (row + 1) * COMPRESSED_WIDTH - size
            block_at = cache + block * (HEIGHT * size)
            _store_key(key, gain, epsilon, rotation, block_at, position % BLOCK, LATENT, TAIL, BLOCK)
    elif absorber is not None:
        _multiply_head(
            program - rows * per_row, projected, absorber, queries, rows, HEADS, PROJECTED_WIDTH, ABSORBED + TAIL,
            size, ABSORBED, LATENT, TILE_M, TILE_N, TILE_K, AHEAD, CHAINED,
        )  # fmt: skip


def _tile_for(x: Tensor, weight: Matrix, launch: Launcher) -> Tile:
    """For few rows, narrow tiles keep the processors busy, and deep ones have their weights on the way at once."""
    rows = len(x)
    if x.dtype == "float32":
        return Tile(16, 64, 64, 4, 2)
    depth = max(64, next_power_of_2(weight.inputs))
    ahead = min(depth, 512) if launch.eager else 0
    if rows <= 16:
        return Tile(16, 32, min(depth, 128), 4, 4, ahead=ahead)
    if rows <= 256:
        return Tile(64, 64, 64, 4, 4, ahead=ahead)
    return Tile(128, 128, 64, 8, 3)


def _tile_count(rows: int, heads: int, weight: Matrix, tile: Tile) -> int:
    return cdiv(rows, tile.m) * heads * cdiv(weight.outputs, tile.n)


def multiply_heads(launcher: Launcher, x: Tensor, head_size: int, weight: Matrix, out: Tensor) -> None:
    """A row of `x` starts with its heads, of `head_size` values each."""
    rows, heads, out_size = out.shape
    launch = launcher.for_rows(rows)
    shape = rows, heads, x.size // rows, head_size, out_size, weight.inputs, weight.outputs

    def run(tile: Tile) -> None:
        grid = (_tile_count(rows, heads, weight, tile),)
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        launch(linear_by_head, grid, x, weight.data, out, *shape, tile.m, tile.n, tile.k, tile.ahead, **options)

    launch_fitted(_tile_for(x, weight, launch), run)


def normalise_leading(launcher: Launcher, x: Tensor, gain: Tensor, epsilon: float, out: Tensor) -> None:
    rows, width = out.shape
    tile = next_power_of_2(width)
    arguments = x, gain, out, epsilon, x.shape[1], width, tile
    launcher.for_rows(rows)(norm_leading, (rows,), *arguments, num_warps=min(16, max(1, tile // 512)))


def store_and_absorb(
    launcher: Launcher,
    block_size: int,
    projected: Tensor,
    compressed: Tensor,
    gain: Tensor,
    epsilon: float,
    rotations: Tensor,
    absorber: Matrix,
    batch: Batch,
    cache: Tensor,
    queries: Tensor,
) -> None:
    rows, heads, _ = queries.shape
    launch = launcher.for_rows(rows)
    tail = rotations.shape[1]
    programs = rows * (1 + cdiv(heads, _TURNED_HEADS))
    inputs = projected, compressed, gain, rotations
    paging = batch.positions, batch.tables, batch.words, cache
    widths = projected.shape[1], compressed.shape[1], absorber.inputs, len(gain), tail
    others = *paging, queries, epsilon, rows, heads, *widths, block_size, cache.shape[3], _TURNED_HEADS

    def fused(tile: Tile) -> None:
        grid = (programs + _tile_count(rows, heads, absorber, tile),)
        options = {"num_warps": _STORE_WARPS, "num_stages": min(tile.stages, 3)}
        launch(latent_store, grid, *inputs, absorber.data, *others, tile.m, tile.n, tile.k, tile.ahead, **options)

    if rows <= _FUSED_ROWS:
        launch_fitted(_tile_for(projected, absorber, launch), fused)
    else:
        launch(latent_store, (programs,), *inputs, None, *others, 0, 0, 0, 0, num_warps=_STORE_WARPS)
        multiply_heads(launcher, projected, absorber.inputs + tail, absorber, queries)
