"""The Triton kernels for an image encoder. None is specialised on a row count, so one image compiles them for all."""

import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from batonserve.kernels.backend import Backend
from batonserve.kernels.gpu.launch import Launcher, await_inputs, card_of
from batonserve.kernels.tensor import Tensor
from batonserve.kernels.vision import Activation, VisionKernels


class TritonVision(VisionKernels):
    turn = 4 * 10**12
    rows = 4096
    granule = 128
    row_counts = (16, 32, 64, 128, 129, rows)

    def __init__(self, backend: Backend) -> None:
        self._launch = Launcher(backend, card_of(backend))

    def shade(self, patches: Tensor, shades: Tensor, out: Tensor) -> None:
        self._launch(shade, (cdiv(out.size, 2048),), patches, shades, out, out.size, out.shape[1] // 3, TILE=2048)

    def add_rows(self, table: Tensor, indices: Tensor, weights: Tensor | None, out: Tensor) -> None:
        rows, width = out.shape
        arguments = table, indices, weights, out, indices.shape[1], width
        self._launch.for_rows(rows)(add_rows, (rows, cdiv(width, 1024)), *arguments, TILE=1024)

    def layer_norm(
        self, residual: Tensor, update: Tensor | None, gain: Tensor, bias: Tensor, epsilon: float, out: Tensor
    ) -> None:
        rows, width = residual.shape
        tile = next_power_of_2(width)
        arguments = residual, update, gain, bias, out, epsilon, width, tile
        self._launch(layer_norm, (rows,), *arguments, num_warps=min(16, max(1, tile // 512)))

    def activate(self, x: Tensor, kind: Activation) -> None:
        rows, width = x.shape
        self._launch(activate, (rows, cdiv(width, 1024)), x, kind, width, TILE=1024)

    def rotate(self, qkv: Tensor, rotations: Tensor, heads: int) -> None:
        half = rotations.shape[1] // 2
        self._launch(rotate, (len(qkv),), qkv, rotations, heads, half, *map(next_power_of_2, (2 * heads, half)))

    def attention(self, qkv: Tensor, first: int, heads: int, out: Tensor) -> None:
        size, keys = out.shape[1] // heads, 32 if qkv.dtype == "float32" else 64
        shape = heads, size, max(16, next_power_of_2(size)), 64, keys
        self._launch(attend, (cdiv(len(out), 64), heads), qkv, out, first, len(out), len(qkv), *shape, num_stages=2)


@triton.jit(do_not_specialize=["count"])
def shade(
    patches: tl.tensor,
    shades: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    AREA: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    await_inputs(CHAINED)
    byte = tl.load(patches + at, at < count, other=0).to(tl.int32)
    tl.store(out + at, tl.load(shades + at // AREA % 3 * 256 + byte), at < count)


@triton.jit
def add_rows(
    table: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    await_inputs(CHAINED)
    if tl.load(indices + row * TERMS) >= 0:
        total = tl.load(out + row * WIDTH + columns, inside, other=0.0).to(tl.float32)
        for term in tl.static_range(TERMS):
            index = tl.load(indices + row * TERMS + term).to(tl.int64)
            values = tl.load(table + index * WIDTH + columns, inside, other=0.0).to(tl.float32)
            if weights is not None:
                values *= tl.load(weights + row * TERMS + term)
            total += values
        tl.store(out + row * WIDTH + columns, total, inside)


@triton.jit
def layer_norm(
    residual: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    await_inputs(CHAINED)
    x = tl.load(residual + at, inside, other=0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + at, inside, other=0.0).to(tl.float32)).to(x.dtype)
        tl.debug_barrier()  # in a narrow row several threads read an element, and one writes it
        tl.store(residual + at, x, inside)
    x = x.to(tl.float32)
    centred = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + epsilon)
    gains, biases = tl.load(gain + columns, inside).to(tl.float32), tl.load(bias + columns, inside).to(tl.float32)
    tl.store(out + at, normed * gains + biases, inside)


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr) -> None:
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    await_inputs(CHAINED)
    values = tl.load(at, columns < WIDTH, other=0.0).to(tl.float32)
    if KIND == "erf":
        share = 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    else:
        slope = 1.702 if KIND == "quick" else 1.5957691216057308 * (1.0 + 0.044715 * values * values)
        share = 1.0 / (1.0 + tl.exp(tl.minimum(-values * slope, 87.0)))
    tl.store(at, values * share, columns < WIDTH)


@triton.jit
def rotate(
    qkv: tl.tensor,
    rotations: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, head, pair = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, TILE)[None, :]
    at, inside = qkv + (row * 3 * HEADS + head) * 2 * HALF + pair, (head < 2 * HEADS) & (pair < HALF)
    await_inputs(CHAINED)
    turn = rotations + row * 2 * HALF + pair
    cos, sin = tl.load(turn, pair < HALF, other=0.0), tl.load(turn + HALF, pair < HALF, other=0.0)
    low, high = tl.load(at, inside, other=0.0).to(tl.float32), tl.load(at + HALF, inside, other=0.0).to(tl.float32)
    tl.debug_barrier()  # the thread that writes an element need not be the only one that reads it
    tl.store(at, low * cos - high * sin, inside)
    tl.store(at + HALF, high * cos + low * sin, inside)


@triton.jit(do_not_specialize=["first", "rows", "count"])
def attend(
    qkv: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_D: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Some queries of one head, which is padded with zeros to a power of two."""
    hidden: tl.constexpr = HEADS * SIZE
    row, depth = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None], tl.arange(0, TILE_D)[None, :]
    column, ours = tl.program_id(1) * SIZE + depth, (row < rows) & (depth < SIZE)
    await_inputs(CHAINED)
    queries = tl.load(qkv + (first + row).to(tl.int64) * (3 * hidden) + column, ours, other=0.0)
    top, mass = tl.full((TILE_M,), float("-inf"), tl.float32), tl.zeros((TILE_M,), tl.float32)
    sums = tl.zeros((TILE_M, TILE_D), tl.float32)
    for start in range(0, count, TILE_N):
        key = start + tl.arange(0, TILE_N)
        at = qkv + key.to(tl.int64)[:, None] * (3 * hidden) + hidden + column
        present = (key[:, None] < count) & (depth < SIZE)
        scores = tl.dot(queries, tl.trans(tl.load(at, present, other=0.0)), input_precision="ieee")
        scores = tl.where(key[None, :] < count, scores * (SIZE**-0.5 * 1.4426950408889634), float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        fade, weights = tl.exp2(top - higher), tl.exp2(scores - higher[:, None])
        values = tl.load(at + hidden, present, other=0.0)
        sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee")
        top, mass = higher, mass * fade + tl.sum(weights, 1)
    tl.store(out + row.to(tl.int64) * hidden + column, sums / mass[:, None], ours)
