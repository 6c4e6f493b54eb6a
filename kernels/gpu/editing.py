"""Masks and penalties in Triton. They write float32 copies, so that logprobs stay the model's own."""

import triton
import triton.language as tl

from batonserve.kernels import edits
from batonserve.kernels.gpu import filtering
from batonserve.kernels.gpu.launch import Launcher, await_inputs
from batonserve.kernels.tensor import Tensor

_ROW, _MASK = tl.constexpr(edits.ROW), tl.constexpr(edits.MASK)
_FIRST_ENTRY, _ENTRIES = tl.constexpr(edits.FIRST_ENTRY), tl.constexpr(edits.ENTRIES)
_TOKEN, _PENALTY, _SHIFT = tl.constexpr(edits.TOKEN), tl.constexpr(edits.PENALTY), tl.constexpr(edits.SHIFT)
_EDIT_WORDS, _ENTRY_WORDS = tl.constexpr(edits.EDIT_WORDS), tl.constexpr(edits.ENTRY_WORDS)


@triton.jit
def mask_logits(
    logits: tl.tensor,
    table: tl.tensor,
    masks: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    index, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    row, mask = tl.load(table + index * _EDIT_WORDS + _ROW), tl.load(table + index * _EDIT_WORDS + _MASK)
    real = tokens < VOCABULARY
    x = tl.load(logits + row.to(tl.int64) * VOCABULARY + tokens, real).to(tl.float32)
    masked = tokens < tl.where(mask >= 0, VOCABULARY, 0)
    bits = tl.load(masks + mask * ((VOCABULARY + 31) // 32) + (tokens >> 5), masked, other=-1)
    tl.store(out + index * VOCABULARY + tokens, tl.where((bits >> (tokens & 31)) & 1 != 0, x, float("-inf")), real)


@triton.jit
def shift_logits(
    table: tl.tensor,
    entries: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    index = tl.program_id(0).to(tl.int64)
    edit = table + index * _EDIT_WORDS
    start = tl.load(edit + _FIRST_ENTRY)
    end = start + tl.load(edit + _ENTRIES)
    while start < end:
        at = start + tl.arange(0, TILE)
        entry = entries + _ENTRY_WORDS * at
        penalty = tl.load(entry + _PENALTY, at < end, other=1).to(tl.float32, bitcast=True)
        shift = tl.load(entry + _SHIFT, at < end, other=0).to(tl.float32, bitcast=True)
        logit = out + index * VOCABULARY + tl.load(entry + _TOKEN, at < end, other=0)
        x = tl.load(logit, at < end, other=0.0)
        x = tl.where(x > 0, tl.div_rn(x, penalty), x * penalty)
        tl.store(logit, x + shift, at < end)
        start += TILE


def edit(launch: Launcher, logits: Tensor, changes: edits.Edits, out: Tensor) -> None:
    filters, vocabulary = changes.filters, out.shape[1]
    if filters:
        _write(launch, logits, changes, out[: len(filters)])
        launch(filtering.measure, (len(filters),), out, filters, vocabulary, num_warps=16)
    _write(launch, logits, changes, out)
    if filters:
        launch(
            filtering.apply_filters, (len(filters), triton.cdiv(vocabulary, filtering.TILE)), out, filters, vocabulary
        )


def _write(launch: Launcher, logits: Tensor, changes: edits.Edits, out: Tensor) -> None:
    rows, vocabulary = out.shape
    grid = rows, triton.cdiv(vocabulary, 2048)
    launch(mask_logits, grid, logits, changes.table, changes.masks, out, vocabulary, TILE=2048)
    launch(shift_logits, (rows,), changes.table, changes.entries, out, vocabulary, TILE=512)
