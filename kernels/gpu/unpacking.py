"""How int4 and int8 weights are laid out for a product with 16-bit activations, and how they become floats.

A row is cut into runs of 32 words of 16 bits. Field `i` of a run's words holds its inputs `32 * i` to `32 * i + 31`.
The words are in the order in which a tensor core wants them, so a thread reads its eight at once and swaps none.
"""

import numpy as np
import triton
import triton.language as tl

from batonserve.kernels import packing
from batonserve.kernels.gpu.launch import COMPILED

RUN = tl.constexpr(32)
_QUAD_MASK, _QUAD_ZERO = tl.constexpr(packing.QUAD_MASK), tl.constexpr(packing.QUAD_ZERO)


def in_runs(codes: np.ndarray, bits: int) -> np.ndarray:
    """From a byte for each code to the bytes of the runs."""
    places = np.arange(RUN.value).reshape(4, 4, 2).swapaxes(0, 1).ravel()
    fields: np.ndarray = codes.view(np.uint8).reshape(-1, 16 // bits, RUN.value)
    if bits == 4:
        fields = fields[:, ::2] | fields[:, 1::2] << 4
    return fields.reshape(-1, 2 * RUN.value).take((places[:, None] + [0, RUN.value]).ravel(), 1).reshape(len(codes), -1)


@triton.jit
def load_run(at: tl.tensor) -> tl.tensor:
    """The words of the runs at these addresses, in the order of their inputs."""
    rows: tl.constexpr = at.shape[0]
    words = tl.load(at.to(tl.pointer_type(tl.uint16))[:, None] + tl.arange(0, RUN)[None, :])
    return words.reshape(rows, 4, 4, 2).permute(0, 2, 1, 3).reshape(rows, RUN)


@triton.constexpr_function
def excess(dtype: tl.dtype) -> int:
    """The least number of this type whose mantissa counts in ones."""
    return 2**dtype.fp_mantissa_width


@triton.jit
def _marked(words: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Some bits plus the excess. They are set into its mantissa, since the conversion unit is several times too slow.

    Bit 7 is past bfloat16's mantissa. It doubles the excess of 128, which comes to the same.
    """
    if tl.float32 == TYPE:
        return (words >> SHIFT & MASK).to(TYPE) + excess(TYPE)
    else:
        mark: tl.constexpr = 0x4300 if tl.bfloat16 == TYPE else 0x6400
        if COMPILED:  # two words an instruction, which the compiler does not find by itself
            return tl.inline_asm_elementwise(
                f"shr.u32 $0, $1, {SHIFT}; lop3.b32 $0, $0, {MASK * 0x10001}, {mark * 0x10001}, 0xea;",
                "=r,r", [words], tl.bfloat16 if tl.bfloat16 == TYPE else tl.float16, is_pure=True, pack=2,
            )  # fmt: skip
        else:
            return (words >> SHIFT & MASK | mark).to(TYPE, bitcast=True)


@triton.jit
def field(words: tl.tensor, INDEX: tl.constexpr, BITS: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Signed bytes come out as they are, and nibbles with the excess."""
    if BITS == 8:
        return _marked(words, 8 * INDEX, 127, TYPE) - _marked(words, 8 * INDEX, 128, TYPE)
    else:
        return _marked(words, 4 * INDEX, 15, TYPE)


@triton.jit
def from_quads(quads: tl.tensor, slope: tl.tensor, offset: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The four codes of each "int2" byte. These are not in runs."""
    word = tl.floor(tl.fma(quads.to(tl.float32), slope, offset) + 0.5).to(tl.int32).to(tl.uint16)
    fields = tl.join(tl.join(word >> 9, word >> 3), tl.join(word >> 6, word))
    fields = fields.reshape(quads.shape[0], 4 * quads.shape[1])
    return _marked(fields, 0, _QUAD_MASK, TYPE) - (excess(TYPE) + _QUAD_ZERO)
