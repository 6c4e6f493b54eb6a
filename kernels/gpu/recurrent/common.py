"""What the recurrence kernels share: the batch's runs, the places in scratch memory, and the arithmetic of operands."""

import triton
import triton.language as tl

from batonserve.kernels import batch
from batonserve.kernels.gpu.launch import COMPILED

CHUNK = tl.constexpr(batch.CHUNK)
RUN_COUNT, CHUNK_COUNT = tl.constexpr(batch.RUN_COUNT), tl.constexpr(batch.CHUNK_COUNT)
FIRST_ROW, START, SETTLED, STOP = map(tl.constexpr, (batch.FIRST_ROW, batch.START, batch.SETTLED, batch.STOP))
_RUNS_AT, _RUN_WORDS, _FIRST_CHUNK = map(tl.constexpr, (batch.RUNS_AT, batch.RUN_WORDS, batch.FIRST_CHUNK))

GREATEST = tl.constexpr(1e15)
"""A value beyond it counts as not finite, since a sum of its squares might not be."""
FACTORS = tl.constexpr(4)
REACH, RECALL, WEIGHT, FADE = (tl.constexpr(index * batch.CHUNK) for index in range(FACTORS.value))


@triton.jit
def run_at(words: tl.tensor, number: tl.tensor) -> tl.tensor:
    return words + tl.load(words + _RUNS_AT) + number * _RUN_WORDS


@triton.jit
def table_of(words: tl.tensor, tables: tl.tensor, run: tl.tensor) -> tl.tensor:
    return words + tl.load(tables + tl.load(run + FIRST_ROW))


@triton.jit
def listed_chunk(words: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Its run's number and address, its position, and whether it is the run's first."""
    number = tl.load(run_at(words, tl.load(words + RUN_COUNT)) + index)
    run = run_at(words, number)
    index -= tl.load(run + _FIRST_CHUNK)
    return number, run, (tl.load(run + START) // CHUNK + index) * CHUNK, index == 0


@triton.jit
def slot_of(run: tl.tensor, number: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Where in the scratch memory a run's chunk goes.

    Drafted tokens can carry a sequence past the end of its checkpoint's chunk. So each run has room for one chunk
    before those that are listed.
    """
    return (tl.load(run + _FIRST_CHUNK) + number + 1 + position // CHUNK - tl.load(run + START) // CHUNK).to(tl.int64)


@triton.jit
def rounded(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """To the type in which products take their operands: bfloat16, or float32 in a model of that type."""
    if COMPILED or tl.float32 == TYPE:
        return x.to(TYPE)
    else:  # the interpreter would truncate
        bits = x.to(tl.int32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + (bits >> 16 & 1), 0x7FFFFFFF)
        return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, sums: tl.tensor = None) -> tl.tensor:
    if not COMPILED:  # the interpreter would multiply the bits of a bfloat16 as an integer
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, sums, input_precision="ieee")
