"""Masks and penalties on the CPU."""

import numpy as np

from batonserve.kernels import edits
from batonserve.kernels.cpu.filtering import apply_filters
from batonserve.kernels.tensor import convert


def edit(logits: np.ndarray, changes: edits.Edits, out: np.ndarray) -> None:
    table, masks, entries = changes.table.array, changes.masks.array, changes.entries.array
    for words, x in zip(table, out, strict=True):
        x[:] = convert(logits[words[edits.ROW]], "float32")
        if words[edits.MASK] >= 0:
            allowed = np.unpackbits(masks[words[edits.MASK]].view(np.uint8), count=len(x), bitorder="little")
            x[allowed == 0] = -np.inf
        own = entries.reshape(-1)[words[edits.FIRST_ENTRY] * edits.ENTRY_WORDS :]
        own = own[: words[edits.ENTRIES] * edits.ENTRY_WORDS].reshape(-1, edits.ENTRY_WORDS)
        tokens = own[:, edits.TOKEN]
        penalties = own.view(np.float32)[:, edits.PENALTY]
        penalised = np.where(x[tokens] > 0, x[tokens] / penalties, x[tokens] * penalties)
        x[tokens] = penalised + own.view(np.float32)[:, edits.SHIFT]
    if changes.filters:
        for words, x in zip(changes.filters.array, out, strict=False):
            apply_filters(x, words)
