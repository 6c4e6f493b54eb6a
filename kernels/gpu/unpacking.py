"""How weights of 4 and 8 bits are laid out for a product with 16-bit activations, and how they become floats.

A row is cut into runs of 32 words of 16 bits. Field `i` of a run's words holds its inputs `32 * i` to `32 * i + 31`.
The words are in the order in which a tensor core wants them, so a thread reads its eight at once and swaps none.
An int8 code is stored with 128 added, and the bits of float4 codes are spread over their word.
"""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import triton
import triton.language as tl

from batonserve.kernels import packing
from batonserve.kernels.gpu.launch import COMPILED
from batonserve.kernels.small_floats import to_e8m0, to_float8

RUN = tl.constexpr(32)
SCALES_A_WORD = tl.constexpr(4)
_RUNS_A_TASK = 2**14
_FLOAT4_PLACES = (6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 14, 10, 11)
"""Of each field's bits. The first's are where a bfloat16 wants them, and one shift takes the next two's there."""
_FLOAT4_MASK = tl.constexpr(0x81C0)
_MXFP4_GROUP = tl.constexpr(packing.MXFP4.group)
_QUAD_MASK, _QUAD_ZERO = tl.constexpr(packing.QUAD_MASK), tl.constexpr(packing.QUAD_ZERO)


@functools.cache
def _spread_words() -> np.ndarray:
    """For each word of four float4 codes, the word that is stored."""
    places = np.ravel(_FLOAT4_PLACES)
    return ((np.arange(2**16)[:, None] >> np.arange(16) & 1) << places).sum(1).astype(np.uint16)


def in_runs(codes: np.ndarray, scheme: packing.Scheme) -> np.ndarray:
    """From a byte for each code to the bytes of the runs."""
    places = np.arange(RUN.value).reshape(4, 4, 2).swapaxes(0, 1).ravel()
    sources = (places[:, None] + [0, RUN.value]).ravel()
    all_fields = codes.view(np.uint8).reshape(-1, 16 // scheme.bits, RUN.value)
    runs = np.empty((len(all_fields), 2 * RUN.value), np.uint8)

    def lay_out(first: int) -> None:
        fields: np.ndarray = all_fields[first : first + _RUNS_A_TASK]
        if scheme.bits == 4:
            fields = fields[:, ::2] | fields[:, 1::2] << 4
        octets = fields.reshape(-1, 2 * RUN.value).take(sources, 1)
        if scheme.codes == "int8":
            octets ^= 128
        elif scheme.codes == "float4":
            octets = _spread_words().take(octets.view(np.uint16)).view(np.uint8)
        runs[first : first + _RUNS_A_TASK] = octets

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lay_out, range(0, len(runs), _RUNS_A_TASK)))
    return runs.reshape(len(codes), -1)


def in_words(weight: packing.Packed) -> np.ndarray:
    """The scales of float4 codes, a byte each, as [words, rows, 1]. Less than a word could not be fetched ahead."""
    octets = to_e8m0(weight.scales) if weight.scheme == packing.MXFP4 else to_float8(weight.scales)
    return np.ascontiguousarray(octets).view(np.int32).T[..., None]


@triton.jit
def load_run(at: tl.tensor) -> tl.tensor:
    """The words of the runs at these addresses, in the order of their inputs."""
    rows: tl.constexpr = at.shape[0]
    words = tl.load(at.to(tl.pointer_type(tl.uint16))[:, None] + tl.arange(0, RUN)[None, :])
    return words.reshape(rows, 4, 4, 2).permute(0, 2, 1, 3).reshape(rows, RUN)


@triton.jit
def halves(matrix: tl.tensor) -> tl.tuple:
    """The left and the right. No value changes its thread."""
    return matrix.reshape(matrix.shape[0], 2, matrix.shape[1] // 2).permute(0, 2, 1).split()


@triton.constexpr_function
def excess(dtype: tl.dtype) -> int:
    """The least number of this type whose mantissa counts in ones."""
    return 2**dtype.fp_mantissa_width


@triton.constexpr_function
def unit(dtype: tl.dtype) -> float:
    """What `byte` and `nibble` give for a 1.

    A bfloat16 whose bits are a number below 256 is that number times 2^-133, so one multiply-add makes it a weight.
    No bfloat16 is large enough to undo all of that factor, and the rest is undone after the product.
    """
    return 2.0**-16 if dtype == tl.bfloat16 else 1.0


@triton.constexpr_function
def shortfall(codes: tl.dtype | None, dtype: tl.dtype) -> float:
    """What `byte` leaves out. The product's other operand has fewer values, so it is multiplied by this instead."""
    return 2.0**120 * unit(dtype) if codes == tl.float8e4nv and dtype == tl.bfloat16 else 1.0


@triton.jit
def in_units(values: tl.tensor) -> tl.tensor:
    """Triton keeps only six decimal places of a bfloat16 constant, so this one is made from a float32."""
    return values * tl.cast(unit(values.dtype), tl.float32).to(values.dtype)


@triton.jit
def _bits(
    words: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr, FLIPPED: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Some of each word's bits, as those of a 16-bit float. The conversion unit would be several times too slow."""
    if COMPILED and SHIFT == 8 and MASK == 255 and FLIPPED % 256 == 0:
        return tl.inline_asm_elementwise(
            f"prmt.b32 $0, $1, {FLIPPED}, 0x5351;",
            "=r,r", [words], tl.bfloat16 if tl.bfloat16 == TYPE else tl.float16, is_pure=True, pack=2,
        )  # fmt: skip
    elif COMPILED:  # two words an instruction, which the compiler does not find by itself
        return tl.inline_asm_elementwise(
            f"shr.u32 $0, $1, {SHIFT}; lop3.b32 $0, $0, {MASK * 0x10001}, {FLIPPED * 0x10001}, 0x6a;",
            "=r,r", [words], tl.bfloat16 if tl.bfloat16 == TYPE else tl.float16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        return (words >> SHIFT & MASK ^ FLIPPED).to(TYPE, bitcast=True)


@triton.jit
def _marked(words: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Some bits plus the excess."""
    if tl.float32 == TYPE:
        return (words >> SHIFT & MASK).to(TYPE) + excess(TYPE)
    else:
        return _bits(words, SHIFT, MASK, 0x4300 if tl.bfloat16 == TYPE else 0x6400, TYPE)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.bfloat16, True, 2)


@triton.jit
def byte(words: tl.tensor, INDEX: tl.constexpr, CODES: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Each word's low or high byte, which is an int8 or a float8, in `unit`s but for its `shortfall`.

    A uint8 stands for 128 less than itself.
    """
    flipped: tl.constexpr = 128 if tl.int8 == CODES else 0
    if tl.bfloat16 == TYPE and tl.float8e4nv != CODES:
        factor = tl.cast(2.0**133 * unit(TYPE), tl.float32).to(TYPE)
        offset = in_units(tl.cast(-128.0, TYPE))
        return _fma(_bits(words, 8 * INDEX, 255, flipped, TYPE), factor, offset)
    elif tl.bfloat16 == TYPE:  # the sign is spread over the high byte, so that one shift moves it and the rest
        return tl.inline_asm_elementwise(
            f"prmt.b32 $0, $1, 0, {0xA280 + 0x1111 * INDEX}; shl.b32 $0, $0, 4; and.b32 $0, $0, 0x87f087f0;",
            "=r,r", [words], tl.bfloat16, is_pure=True, pack=2,
        )  # fmt: skip
    elif tl.float16 == TYPE and tl.float8e4nv != CODES:
        return _bits(words, 8 * INDEX, 255, 0x6400 + flipped, TYPE) - (excess(TYPE) + 128)
    elif tl.uint8 == CODES:
        return (words >> 8 * INDEX & 255).to(TYPE) - 128
    else:
        return (words >> 8 * INDEX).to(tl.uint8).to(CODES, bitcast=True).to(TYPE)


@triton.jit
def nibble(words: tl.tensor, INDEX: tl.constexpr, scale: tl.tensor, zero: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    """`(code - zero) * scale` for one of each word's four codes, in `unit`s. In bfloat16, `zero * scale` is rounded."""
    kind: tl.constexpr = scale.dtype
    if kind == tl.bfloat16:
        place: tl.constexpr = 16 if INDEX % 2 else 1
        factor, offset = scale * (2.0**133 * unit(kind) / place), in_units(scale) * -zero
        return _fma(_bits(words, INDEX // 2 * 8, 15 * place, 0, kind), factor, offset)
    elif WHOLE:
        return (_marked(words, 4 * INDEX, 15, kind) - (zero + excess(kind))) * scale
    else:  # adding the excess to the zero would round its fraction away
        return (_marked(words, 4 * INDEX, 15, kind) - excess(kind) - zero) * scale


@triton.constexpr_function
def _float_fields(bits: int, dtype: tl.dtype) -> tuple[int, int, float]:
    """What makes an E2M1 or E4M3 code at the top of a word a 16-bit float: a shift, a mask and a factor."""
    ours = bits // 2
    theirs = 8 if dtype == tl.bfloat16 else 5
    shift = theirs - ours
    mask = 0x8000 | (2 ** (bits - 1) - 1) << (16 - bits - shift)
    return shift, mask, 2.0 ** (2 ** (theirs - 1) - 2 ** (ours - 1))


@triton.jit
def _float4_bits(words: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """As a bfloat16 has them. The last field's are moved by a product, which adds three copies that do not overlap."""
    if COMPILED:  # two words an instruction
        moved: tl.constexpr = (
            f"shl.b32 $0, $1, {3 * INDEX};"
            if INDEX < 3
            else "shr.u32 $0, $1, 7; and.b32 $0, $0, 0xd800d8; mul.lo.u32 $0, $0, 0x821;"
        )
        return tl.inline_asm_elementwise(
            f"{moved} and.b32 $0, $0, {_FLOAT4_MASK * 0x10001};", "=r,r", [words], tl.uint16, is_pure=True, pack=2
        )
    else:
        return (words << 3 * INDEX if INDEX < 3 else (words >> 7 & 0xD8) * 0x821) & _FLOAT4_MASK


@triton.jit
def float_bits(words: tl.tensor, INDEX: tl.constexpr, BITS: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """One of each word's float codes, moved to where a 16-bit float has its sign, exponent and mantissa."""
    shift: tl.constexpr = _float_fields(BITS, TYPE)[0]
    mask: tl.constexpr = _float_fields(BITS, TYPE)[1]
    if BITS == 8:
        at_top = (words << (8 - 8 * INDEX)).to(tl.int16, bitcast=True)
        return (at_top >> shift).to(tl.uint16, bitcast=True) & mask  # the shift is signed, so the sign stays
    elif tl.bfloat16 == TYPE:
        return _float4_bits(words, INDEX)
    else:
        bits = _float4_bits(words, INDEX)
        return (bits | bits << 3) & mask


@triton.jit
def small_float(
    words: tl.tensor, INDEX: tl.constexpr, BITS: tl.constexpr, scale: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    """`code * scale` for one of each word's float codes, in `unit`s. Nothing is rounded."""
    bits = float_bits(words, INDEX, BITS, TYPE)
    lacking: tl.constexpr = _float_fields(BITS, TYPE)[2]
    if tl.bfloat16 == TYPE:
        return bits.to(TYPE, bitcast=True) * (scale * (lacking * unit(TYPE))).to(TYPE)
    else:  # in float16, the scale times that factor could overflow
        return bits.to(tl.float16, bitcast=True).to(TYPE) * lacking * scale.to(TYPE)


@triton.jit
def float4_scale(word: tl.tensor, INDEX: tl.constexpr, GROUP: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """One of a word's four scales, for `small_float`. MXFP4's are E8M0, and NVFP4's are E4M3 without a sign."""
    code = word >> 8 * INDEX & 255
    if GROUP == _MXFP4_GROUP and tl.bfloat16 == TYPE:  # two scales are made at once
        both = (word >> 1 if INDEX % 2 else word << 7) & 0x7F807F80
        return (both >> INDEX // 2 * 16).to(tl.int16).to(TYPE, bitcast=True)
    elif GROUP == _MXFP4_GROUP:
        return (code << 23).to(tl.float32, bitcast=True)
    else:
        return (code << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def from_quads(quads: tl.tensor, slope: tl.tensor, offset: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The four codes of each "int2" byte. These are not in runs."""
    word = tl.floor(tl.fma(quads.to(tl.float32), slope, offset) + 0.5).to(tl.int32).to(tl.uint16)
    fields = tl.join(tl.join(word >> 9, word >> 3), tl.join(word >> 6, word))
    fields = fields.reshape(quads.shape[0], 4 * quads.shape[1])
    return _marked(fields, 0, _QUAD_MASK, TYPE) - (excess(TYPE) + _QUAD_ZERO)
