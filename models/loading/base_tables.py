"""What a worker remembers of its model's embedding and head, so that it knows them when an adapter carries copies."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from batonserve.kernels.tensor import NUMPY_TYPES, DType, convert
from batonserve.models.adapter_tables import EMBED_TOKENS, LM_HEAD, TABLES
from batonserve.models.config import ModelConfig
from batonserve.models.loading.mapped import Arrays, release
from batonserve.models.loading.quantized.tensors import is_floating

_BAND_ROWS = 1024
_MOST_THREADS = 16


@dataclass(frozen=True)
class BaseTables:
    tied: bool
    digests: dict[str, bytes] = field(default_factory=dict)
    """By the module's name, as `table_digest` gives them. A table that is stored quantised has none."""
    reopen: Callable[[], Arrays] = dict
    """Gives the checkpoint again, or nothing if it came from no files."""

    @classmethod
    def of(
        cls, checkpoint: Arrays, config: ModelConfig, dtype: DType, reopen: Callable[[], Arrays] = dict
    ) -> "BaseTables":
        """The `checkpoint` has the standard names. It is not kept."""
        tied = config.tied and not any(name.startswith(f"{LM_HEAD}.") for name in checkpoint)
        digests = {}
        for name in [EMBED_TOKENS] if tied else TABLES:
            table = checkpoint.get(f"{name}.weight")
            if table is not None and is_floating(table) and table.shape == (config.vocabulary, config.hidden):
                digests[name] = table_digest(table, dtype)
        if tied and digests:
            digests[LM_HEAD] = digests[EMBED_TOKENS]
        return cls(tied, digests, reopen)

    def read(self, name: str, dtype: DType) -> np.ndarray | None:
        """None unless the files still have the table that was loaded."""
        stored = self.reopen().get(f"{EMBED_TOKENS if self.tied else name}.weight")
        if stored is None or name not in self.digests:
            return None
        table = read_table(stored, dtype)
        return table if table_digest(table, dtype) == self.digests[name] else None


def table_digest(table: np.ndarray, dtype: DType) -> bytes:
    """Of its values once they are rounded to `dtype`, whatever type it has."""

    def of_band(band: slice) -> bytes:
        with np.errstate(over="ignore"):
            digest = hashlib.sha256(np.ascontiguousarray(convert(table[band], dtype)).data).digest()
        release(table[band])
        return digest

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as pool:
        return hashlib.sha256(b"".join(pool.map(of_band, _bands(table)))).digest()


def read_table(stored: np.ndarray, dtype: DType) -> np.ndarray:
    """A copy in memory."""
    table = np.empty(stored.shape, NUMPY_TYPES[dtype])
    for band in _bands(table):
        table[band] = convert(stored[band], dtype)
        release(stored[band])
    return table


def _bands(table: np.ndarray) -> list[slice]:
    return [slice(first, first + _BAND_ROWS) for first in range(0, len(table), _BAND_ROWS)]
