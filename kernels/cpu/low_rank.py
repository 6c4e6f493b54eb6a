"""LoRA on the CPU."""

import numpy as np
from numba import prange

from batonserve.kernels.cpu.lanes import compiled_parallel, dot, get, put


@compiled_parallel
def add_low_rank(
    x: np.ndarray,
    store: np.ndarray,
    down_at: int,
    up_at: int,
    rank: int,
    edges: np.ndarray,
    columns: np.ndarray,
    counts: np.ndarray,
    order: np.ndarray,
    out: np.ndarray,
) -> None:
    """Part `i` has the columns from `edges[i]` to `edges[i + 1]`."""
    inputs, width, slots = x.shape[1], out.shape[1], np.full(len(x), -1)
    for slot in range(len(counts)):
        for member in range(counts[slot]):
            slots[order[slot, member]] = slot
    for index in prange(len(x)):
        row = np.int64(index)
        if slots[row] >= 0:
            slot_at, low = slots[row] * store.shape[1], np.empty(rank, x.dtype)
            for part in range(len(edges) - 1):
                for i in range(rank):
                    put(low, i, dot(x, row * inputs, store, slot_at + down_at + (part * rank + i) * inputs, inputs))
                for column in range(edges[part], edges[part + 1]):
                    change = dot(low, 0, store, slot_at + up_at + columns[column] * rank, rank)
                    put(out, row * width + column, get(out, row * width + column) + change)
