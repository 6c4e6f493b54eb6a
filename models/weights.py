"""Where a model's tensors come from: a checkpoint, or a seed."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor, convert
from batonserve.models.checkpoint import digest, open_checkpoint
from batonserve.models.config import ModelConfig
from batonserve.models.layouts import standardise

Parts = dict[str, tuple[int, ...]]
"""Tensors by name, each with the shape that it must have."""


class Weights(ABC):
    def __init__(self, kernels: Kernels) -> None:
        self.tensors: list[Tensor] = []
        """What has been read, in order, if the kernels use it as it is."""
        self.asked: Parts = {}
        self._kernels = kernels
        self._dtype = kernels.dimensions.dtype
        self._reusable: Iterator[Tensor] = iter(())

    @cached_property
    @abstractmethod
    def fingerprint(self) -> str: ...

    @abstractmethod
    def read(self, parts: Parts, rows: np.ndarray | None = None) -> Tensor:
        """Join tensors along their first axis, take these `rows` of that, and put them on the device."""

    @abstractmethod
    def read_columns(self, name: str, shape: tuple[int, int], part: int, parts: int) -> Tensor:
        """One of so many equal parts of each row."""

    @abstractmethod
    def _values(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Of a small tensor, in float32."""

    @abstractmethod
    def check(self, parts: Parts) -> None:
        """Raise unless these can be read."""

    def overwrite(self, others: "Weights") -> None:
        """Read into the memory that `others` were read into, so that graphs stay valid. The reads must be the same."""
        self._reusable = iter(others.tensors)

    def read_float32(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._upload(self._values(name, shape))

    def read_gain(self, name: str, size: int, scale: float) -> Tensor:
        return self._upload(convert(self._values(name, (size,)) * scale, self._dtype))

    def read_wide(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Twice the rows: the values rounded to the model's type, and then what that rounding lost."""
        rounded = convert(values := self._values(name, shape), self._dtype)
        return self._upload(np.concatenate([rounded, convert(values - convert(rounded, "float32"), self._dtype)]))

    def _upload(self, array: np.ndarray) -> Tensor:
        return self._keep(Tensor.over(array), uploaded=False)

    def _keep(self, tensor: Tensor, uploaded: bool = True) -> Tensor:
        backend, target = self._kernels.backend, next(self._reusable, None)
        if target is not None or not uploaded:
            target = backend.empty(tensor.shape, tensor.dtype) if target is None else target
            backend.copy(target, tensor)
            tensor = target
        if self._kernels.keeps_weights:
            self.tensors.append(tensor)
        return tensor


class CheckpointWeights(Weights):
    """The files are mapped, so only the rows that are asked for are read."""

    def __init__(self, kernels: Kernels, folder: Path, config: ModelConfig, layout: str) -> None:
        super().__init__(kernels)
        self._arrays = standardise(open_checkpoint(folder), config, layout)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._arrays)

    def check(self, parts: Parts) -> None:
        for name, shape in parts.items():
            self._find(name, shape)

    def read(self, parts: Parts, rows: np.ndarray | None = None) -> Tensor:
        arrays = [self._find(name, shape) for name, shape in parts.items()]
        starts = np.cumsum([0, *map(len, arrays)])
        if rows is not None and not _are_all(rows, starts[-1]):
            owners = np.searchsorted(starts, rows, "right") - 1
            cuts = np.flatnonzero(np.diff(owners)) + 1
            runs = zip(owners[[0, *cuts]], np.split(rows, cuts), strict=True)
            arrays = [arrays[owner][run - starts[owner]] for owner, run in runs]
        arrays = [convert(array, self._dtype) for array in arrays]
        return self._upload(arrays[0] if len(arrays) == 1 else np.concatenate(arrays))

    def read_columns(self, name: str, shape: tuple[int, int], part: int, parts: int) -> Tensor:
        return self._upload(convert(np.hsplit(self._find(name, shape), parts)[part], self._dtype))

    def _values(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return convert(self._find(name, shape), "float32")

    def _find(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        self.asked[name] = shape
        if name not in self._arrays:
            raise BatonError(f"The checkpoint has no floating-point tensor {name}.")
        if self._arrays[name].shape != shape:
            raise BatonError(f"{name} has the shape {self._arrays[name].shape}, and config.json implies {shape}.")
        return self._arrays[name]


class DummyWeights(Weights):
    """Matrices and biases from N(0, 0.02), and norm gains of 1. A rank draws each whole, and keeps its part."""

    def __init__(self, kernels: Kernels, seed: int) -> None:
        super().__init__(kernels)
        self._seed = seed

    @cached_property
    def fingerprint(self) -> str:
        return f"dummy {self._seed} {self._kernels.name}"

    def check(self, parts: Parts) -> None:
        return

    def read(self, parts: Parts, rows: np.ndarray | None = None) -> Tensor:
        self.asked |= parts
        name, first = next(iter(parts.items()))
        shape = (sum(part[0] for part in parts.values()), *first[1:])
        if name.endswith("norm.weight"):
            return self._upload(convert(np.ones(shape, np.float32), self._dtype))
        return self._keep(self._draw(name, shape, rows))

    def read_columns(self, name: str, shape: tuple[int, int], part: int, parts: int) -> Tensor:
        self.asked[name] = shape
        pieces = shape[0] * parts, shape[1] // parts
        return self._keep(self._draw(name, pieces, np.arange(part, pieces[0], parts)))

    def _values(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        self.asked[name] = shape
        if name.endswith("norm.weight"):
            return np.ones(shape, np.float32)
        deviation = 0.0 if name.endswith("correction_bias") else 0.02  # so that experts are used evenly
        return np.random.default_rng(self._key(name)).normal(0, deviation, shape).astype(np.float32)

    def _draw(self, name: str, shape: tuple[int, ...], rows: np.ndarray | None) -> Tensor:
        whole, backend, width = self._kernels.normal(shape, self._key(name), 0.02), self._kernels.backend, shape[1:]
        if rows is None or _are_all(rows, shape[0]):
            return whole
        ours, picked = backend.empty((len(rows), *width), self._dtype), backend.upload(rows.astype(np.int32))
        self._kernels.gather(whole.view((shape[0], math.prod(width))), picked, ours.view((len(rows), math.prod(width))))
        return ours

    def _key(self, name: str) -> int:
        return zlib.crc32(f"{self._seed} {name}".encode())


def _are_all(rows: np.ndarray, count: int) -> bool:
    return np.array_equal(rows, np.arange(count))
