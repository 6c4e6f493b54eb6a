"""A typed view of memory that someone else owns. It is all that models and kernels know of a tensor framework."""

from __future__ import annotations

import ctypes
import math
from typing import Any, Literal

import numpy as np

DType = Literal["float32", "bfloat16", "float16", "int32", "int16", "int8", "float8", "uint8"]

# numpy has neither bfloat16 nor float8 (E4M3), so host arrays carry their bits.
NUMPY_TYPES: dict[DType, np.dtype] = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(np.uint16),
    "float16": np.dtype(np.float16),
    "int32": np.dtype(np.int32),
    "int16": np.dtype(np.int16),
    "int8": np.dtype(np.int8),
    "float8": np.dtype(np.uint8),
    "uint8": np.dtype(np.uint8),
}
_NAMES = {numpy_type: name for name, numpy_type in NUMPY_TYPES.items()}


class Tensor:
    """A contiguous, row-major array at `address`, which `owner` keeps alive."""

    __slots__ = ("_array", "address", "dtype", "owner", "shape")

    def __init__(self, address: int, shape: tuple[int, ...], dtype: DType, owner: Any) -> None:
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.owner = owner
        self._array: np.ndarray | None = None

    @classmethod
    def over(cls, array: np.ndarray) -> Tensor:
        """View a host array, copying it only if it is not contiguous."""
        array = np.ascontiguousarray(array)
        return cls(array.ctypes.data, array.shape, dtype_of(array), array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return nbytes(self.shape, self.dtype)

    @property
    def array(self) -> np.ndarray:
        """The same memory as a numpy array. For host memory only."""
        if self._array is None:
            memory: Any = (ctypes.c_char * self.nbytes).from_address(self.address)
            memory.owner = self.owner
            self._array = np.ndarray(self.shape, NUMPY_TYPES[self.dtype], memory)
        return self._array

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice) -> Tensor:
        """Index or slice the first axis."""
        rest = self.shape[1:]
        chosen = range(self.shape[0])[index]
        first, shape = (chosen, rest) if isinstance(chosen, int) else (chosen.start, (len(chosen), *rest))
        return Tensor(self.address + first * nbytes(rest, self.dtype), shape, self.dtype, self.owner)

    def view(self, shape: tuple[int, ...], dtype: DType | None = None) -> Tensor:
        """Read the leading bytes as another shape or type."""
        viewed = Tensor(self.address, shape, dtype or self.dtype, self.owner)
        if viewed.nbytes > self.nbytes:
            raise ValueError(f"a view of {viewed.nbytes} bytes does not fit in {self.nbytes}")
        return viewed


def nbytes(shape: tuple[int, ...], dtype: DType) -> int:
    return math.prod(shape) * NUMPY_TYPES[dtype].itemsize


def as_bytes(tensor: Tensor) -> Tensor:
    """Its last axis becomes one of bytes."""
    return tensor.view((*tensor.shape[:-1], nbytes(tensor.shape[-1:], tensor.dtype)), "uint8")


def dtype_of(array: np.ndarray) -> DType:
    return _NAMES[array.dtype]


def convert(array: np.ndarray, dtype: DType) -> np.ndarray:
    """Change a host array's floating-point type, rounding to nearest even."""
    if array.dtype == NUMPY_TYPES[dtype]:
        return array
    if array.dtype == np.uint16:
        array = (array.astype(np.uint32) << 16).view(np.float32)
    if dtype != "bfloat16":
        return array.astype(NUMPY_TYPES[dtype], copy=False)
    bits = array.astype(np.float32, copy=False).view(np.uint32)
    rounded = bits >> 16  # the rest is in place, since temporary arrays take most of the time
    rounded &= 1
    rounded += bits
    rounded += 0x7FFF
    rounded >>= 16
    return rounded.astype(np.uint16)
