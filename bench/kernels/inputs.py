"""What the benchmarks of single kernels run on."""

import numpy as np

from batonserve.engine.builder import load_kernels
from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.kernels.batch import Batch
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.interface import Kernels

COLD_BYTES = 2**28
"""Inputs are rotated through this many bytes, so that none is found in L2."""


def scattered_batch(kernels: Kernels, sequences: int, length: int, count: int) -> Batch:
    """The last `count` tokens of each sequence, in shuffled blocks."""
    layout, rows, random = kernels.layout, sequences * count, np.random.default_rng(0)
    blocks = random.permutation(sequences * length // layout.block_size).astype(np.int32)
    words, tokens = np.zeros(layout.words, np.int32), random.integers(kernels.dimensions.vocabulary, size=rows).tolist()
    starts, counts = np.full(sequences, length - count), np.full(sequences, count)
    tables = [table.tobytes() for table in np.split(blocks, sequences) for _ in range(layout.groups)]
    layout.pack_rows(words, rows, tokens, starts, counts, tables)
    return layout.batch(kernels.backend.upload(words), rows, count > 1)


def gpu_kernels(engine_config: EngineConfig) -> TritonKernels:
    kernels = load_kernels(engine_config)
    if not isinstance(kernels, TritonKernels) or engine_config.dimensions.dtype == "float32":
        raise BatonError("This benchmark needs a GPU and a 16-bit --dtype.")
    return kernels
