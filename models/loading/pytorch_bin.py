"""Reads what `torch.save` wrote, without torch. That is a zip with a pickle, which may name nothing but tensors."""

import collections
import math
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.tensor import NUMPY_TYPES
from batonserve.models.loading.mapped import Arrays, map_file

PYTORCH_BIN = "pytorch_model.bin"
_STORAGES = {
    "FloatStorage": NUMPY_TYPES["float32"],
    "HalfStorage": NUMPY_TYPES["float16"],
    "BFloat16Storage": NUMPY_TYPES["bfloat16"],
    "IntStorage": np.dtype("i4"),
    "LongStorage": np.dtype("i8"),
    "BoolStorage": np.dtype("u1"),
}
_LOCAL_HEADER = struct.Struct("<26xHH")
"""Before each file in a zip. It ends with the lengths of two fields that follow it."""


def _view(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object) -> np.ndarray:
    """numpy's own check of the bounds passes any view of an empty storage."""
    count = math.prod(shape)
    last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if min((offset, *shape, *strides)) < 0 or (count and max(count, last + 1) > len(storage)):
        raise pickle.UnpicklingError(f"a tensor of the shape {shape} does not fit its {len(storage)} values")
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * size, [stride * size for stride in strides])


class _TensorsOnly(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, memory: np.ndarray) -> None:
        self._archive = archive
        self._memory = memory
        self._root = archive.namelist()[0].partition("/")[0]
        order = f"{self._root}/byteorder"
        if order in archive.namelist() and archive.read(order) != b"little":
            raise pickle.UnpicklingError("its byteorder is not little-endian")
        super().__init__(archive.open(f"{self._root}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return name
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return _view
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not a tensor of a known type")

    def persistent_load(self, pid: Any) -> np.ndarray:
        _, kind, key, *_ = pid
        entry = self._archive.getinfo(f"{self._root}/data/{key}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise pickle.UnpicklingError("its tensors are compressed")
        lengths = _LOCAL_HEADER.unpack_from(self._memory.data, entry.header_offset)
        start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        return self._memory[start : start + entry.file_size].view(_STORAGES[kind])


def read_pytorch_bin(path: Path) -> Arrays:
    """The arrays are views of the file, which is mapped into memory."""
    try:
        with zipfile.ZipFile(path) as archive:
            saved = _TensorsOnly(archive, map_file(path)).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BatonError(f"{path} is not a whole PyTorch weights file: {error}") from error
    if not isinstance(saved, dict) or not all(isinstance(name, str) for name in saved):
        raise BatonError(f"{path} is not a state dict, which has each tensor under its name.")
    return {name: array for name, array in saved.items() if isinstance(array, np.ndarray)}
