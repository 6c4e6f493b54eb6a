"""What the readers of quantised checkpoints share: some rows of one matrix's tensors, and ways to unpack them."""

from dataclasses import replace

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.packing import Packed, Scheme, padded
from batonserve.kernels.tensor import convert
from batonserve.models.loading.finite import check_finite, check_float8
from batonserve.models.loading.mapped import Arrays, release

GROUPS = (32, 64, 128, 256, 512, 1024)
"""The sizes that a group of integer codes may have, unless it is a whole row."""


class MatrixTensors:
    """The tensors of one matrix, by the last part of their names. Only what its `rows` need is read and checked."""

    def __init__(self, arrays: Arrays, stem: str, outputs: int, inputs: int, rows: np.ndarray) -> None:
        self.stem = stem
        self.outputs = outputs
        self.inputs = inputs
        self.rows = rows
        self._arrays = arrays
        self._opened: list[np.ndarray] = []

    def get(self, kind: str) -> np.ndarray | None:
        """For its shape and type."""
        return self._arrays.get(f"{self.stem}.{kind}")

    def has(self, kind: str) -> bool:
        return self.get(kind) is not None

    def shape(self, kind: str) -> tuple[int, ...]:
        return self._found(kind).shape

    def stored(self, kind: str, dtype: type | None, *shape: int) -> np.ndarray:
        """The whole tensor, of which nothing has been read yet. No `dtype` stands for any floating-point one."""
        array = self._found(kind)
        if array.shape != shape:
            raise self.error(kind, f"has the shape {array.shape}, and config.json implies {shape}")
        if dtype is None and not is_floating(array):
            raise self.error(kind, "must be of float32, float16 or bfloat16")
        if dtype is not None and array.dtype != dtype:
            raise self.error(kind, f"must be of {np.dtype(dtype)}, not {array.dtype}")
        self._opened.append(array)
        return array

    def codes(self, kind: str, dtype: type, width: int) -> np.ndarray:
        """Our rows of a tensor that has one for each output."""
        return self.stored(kind, dtype, self.outputs, width)[self.rows]

    def float8(self, kind: str, width: int) -> np.ndarray:
        codes = self.codes(kind, np.uint8, width)
        check_float8(f"{self.stem}.{kind}", codes)
        return codes

    def reals(self, kind: str, *width: int) -> np.ndarray:
        return self.finite(kind, self.stored(kind, None, self.outputs, *width)[self.rows])

    def row_scales(self, kind: str) -> np.ndarray:
        """[rows, 1], from one for the matrix or one for each output."""
        shape = self.shape(kind)
        if shape not in ((), (1,), (1, 1), (self.outputs,)):
            shape = self.outputs, 1
        column = self.stored(kind, None, *shape).reshape(-1, 1)
        return self.finite(kind, np.broadcast_to(column, (self.outputs, 1))[self.rows])

    def finite(self, kind: str, part: np.ndarray) -> np.ndarray:
        """A part of that tensor, as float32 in memory of its own."""
        values = np.array(convert(part, "float32"))
        check_finite(f"{self.stem}.{kind}", values)
        return values

    def error(self, kind: str, problem: str) -> BatonError:
        return BatonError(f"{self.stem}.{kind} {problem}.")

    def release(self) -> None:
        for array in self._opened:
            release(array)

    def _found(self, kind: str) -> np.ndarray:
        array = self.get(kind)
        if array is None:
            raise BatonError(f"The checkpoint has no tensor {self.stem}.{kind}.")
        return array


def is_floating(array: np.ndarray) -> bool:
    """And of at least 16 bits. bfloat16 is held as uint16."""
    return array.dtype.kind == "f" or array.dtype == np.uint16


def fields(words: np.ndarray, bits: int) -> np.ndarray:
    """Each word's fields of 4 or 8 bits along the last axis, the lowest first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], -1).reshape(len(words), -1)


def pad_packed(scheme: Scheme, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None) -> Packed:
    def widened(array: np.ndarray, width: int) -> np.ndarray:
        return np.pad(array, ((0, 0), (0, width - array.shape[1])))

    width = padded(codes.shape[1])
    groups = -(-width // (scheme.group or width))
    zeros = zeros if zeros is None else widened(zeros, groups).astype(np.float32)
    return Packed(scheme, codes.shape[1], widened(codes, width), widened(scales, groups), zeros)


def in_group_order(tensors: MatrixTensors, kind: str, weight: Packed) -> Packed:
    """With activation ordering, a group's inputs lie anywhere, and the tensor `kind` names each input's group.

    They are brought together, and the activations with them.
    """
    if not tensors.has(kind):
        return weight
    group = weight.scheme.group or tensors.inputs
    owners = tensors.stored(kind, np.int32, tensors.inputs)
    in_order = np.arange(tensors.inputs) // group
    if np.array_equal(owners, in_order) or (owners == -1).all():  # compressed-tensors leaves -1 where it is not used
        return weight
    order = np.argsort(owners, kind="stable").astype(np.int32)
    if not np.array_equal(owners[order], in_order):
        raise tensors.error(kind, f"does not make groups of {group}")
    columns = np.concatenate([order, np.arange(tensors.inputs, weight.codes.shape[1])])
    return replace(weight, codes=weight.codes.take(columns, 1), order=order)
