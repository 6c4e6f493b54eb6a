"""The FP8 product for many rows where `hopper/` cannot serve, with the bits of `packed.packed_linear`.

Each span's product is scaled and added in float32. Where a band of the weight's rows shares a scale, that costs one
instruction for each sum, which another program's products can hide.
"""

import triton
import triton.language as tl

from batonserve.kernels import packing
from batonserve.kernels.gpu.launch import COMPILED, await_inputs
from batonserve.kernels.gpu.matmul import corner, load_weights, store_product

BAND = 64
_BAND, _SPAN = tl.constexpr(BAND), tl.constexpr(packing.SPAN)


@triton.jit
def fma_now(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """The compiler would put a plain one off until after the next product, and spill registers."""
    if COMPILED:
        return tl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], tl.float32, False, 1)
    else:
        return tl.fma(a, b, c)


@triton.jit(do_not_specialize=["rows"])
def float8_linear(
    x_tiles: tl.tensor,
    weight_tiles: tl.tensor,
    out_tiles: tl.tensor,
    x_scales: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    SPANS: tl.constexpr,
    GATED: tl.constexpr,
    PIECES: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A tile is two bands wide. Its rows are multiplied a piece at a time, as two sets of sums exceed the registers."""
    height: tl.constexpr = out_tiles.block_shape[0]
    breadth: tl.constexpr = out_tiles.block_shape[1]
    bands: tl.constexpr = OUTPUTS // _BAND * (2 if GATED else 1)
    top, column = corner(tl.program_id(0), rows, OUTPUTS, PIECES * height, breadth)
    first = column // _BAND
    second = first + bands // 2 if GATED else tl.minimum(first + 1, bands - 1)
    in_first = tl.arange(0, 2 * _BAND)[None, :] < _BAND
    sums = (tl.zeros((height, 2 * _BAND), tl.float32),) * PIECES
    await_inputs(CHAINED)
    for span in tl.range(SPANS, num_stages=STAGES):
        weights = load_weights(weight_tiles, column, span * _SPAN, GATED)
        left, right = tl.load(scales + span * bands + first), tl.load(scales + span * bands + second)
        updated = ()  # type: tuple[tl.tensor, ...]
        for piece in tl.static_range(PIECES):
            row = top + piece * height
            tokens = tl.load(x_scales + span * rows + tl.minimum(row + tl.arange(0, height), rows - 1))[:, None]
            product = tl.dot(x_tiles.load([row, span * _SPAN]), weights.T)
            updated += (fma_now(product, tl.where(in_first, left * tokens, right * tokens), sums[piece]),)
        sums = updated
    for piece in tl.static_range(PIECES):
        store_product(out_tiles, sums[piece], bias, top + piece * height, column, OUTPUTS, GATED)
