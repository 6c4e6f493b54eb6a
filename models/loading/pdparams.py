"""Reads Paddle's own weights file without Paddle. It is a pickle, so it may name nothing but numpy's arrays."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from batonserve.errors import BatonError

_ALLOWED = {
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    *((f"numpy.{core}.multiarray", "_reconstruct") for core in ("core", "_core")),
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not an array")
        return super().find_class(module, name)


def read_pdparams(path: Path) -> dict[str, np.ndarray]:
    """Paddle, like us, keeps bfloat16 as uint16."""
    try:
        with path.open("rb") as file:
            entries = _ArraysOnly(file).load().items()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BatonError(f"{path} is not a whole Paddle weights file: {error}") from error
    kinds = (np.float32, np.float16, np.uint16)
    return {name: array for name, array in entries if isinstance(array, np.ndarray) and array.dtype in kinds}
