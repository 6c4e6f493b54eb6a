"""Where a model's tensors come from: a checkpoint, or a seed."""

import zlib
from abc import ABC, abstractmethod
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
    fingerprint: str

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    @abstractmethod
    def read(self, parts: Parts, order: np.ndarray | None = None) -> Tensor:
        """Join tensors along their first axis, take its rows in `order`, and put the result on the device."""

    def _upload(self, array: np.ndarray) -> Tensor:
        return self._kernels.backend.upload(convert(array, self._kernels.dimensions.dtype))


class CheckpointWeights(Weights):
    def __init__(self, kernels: Kernels, folder: Path, config: ModelConfig, layout: str) -> None:
        super().__init__(kernels)
        self._arrays = standardise(open_checkpoint(folder), config, layout)
        self.fingerprint = digest(self._arrays)

    def read(self, parts: Parts, order: np.ndarray | None = None) -> Tensor:
        arrays = [convert(self._find(name, shape), self._kernels.dimensions.dtype) for name, shape in parts.items()]
        joined = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        return self._upload(joined if order is None else joined[order])

    def _find(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self._arrays:
            raise BatonError(f"The checkpoint has no floating-point tensor {name}.")
        if self._arrays[name].shape != shape:
            raise BatonError(f"{name} has the shape {self._arrays[name].shape}, and config.json implies {shape}.")
        return self._arrays[name]


class DummyWeights(Weights):
    """Matrices and biases from N(0, 0.02), and norm gains of 1."""

    def __init__(self, kernels: Kernels, seed: int) -> None:
        super().__init__(kernels)
        self._seed = seed
        self.fingerprint = f"dummy {seed} {kernels.name}"

    def read(self, parts: Parts, order: np.ndarray | None = None) -> Tensor:
        name, first = next(iter(parts.items()))
        shape = (sum(part[0] for part in parts.values()), *first[1:])
        if name.endswith("norm.weight"):
            return self._upload(np.ones(shape, np.float32))
        return self._kernels.normal(shape, zlib.crc32(f"{self._seed} {name}".encode()), 0.02)
