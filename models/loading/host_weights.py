"""Weights that a trainer hands over as tensors, and their copy in host memory, which is loaded as a checkpoint is."""

import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend
from batonserve.kernels.tensor import NUMPY_TYPES, DType, Tensor, nbytes
from batonserve.models.loading.digest import BackgroundDigest
from batonserve.models.loading.finite import stays_finite
from batonserve.models.loading.mapped import Arrays

NamedTensors = Iterable[tuple[str, Any]] | Mapping[str, Any]
"""In transformers' names. A tensor is torch's or Paddle's, on any device, or a NumPy array."""
FLOAT_TYPES: dict[str, DType] = {"float32": "float32", "bfloat16": "bfloat16", "float16": "float16"}
_MOST_TENSORS = 2**18
_LONGEST_NAME = 256
_OF_AN_ADAPTER = re.compile(r"\.(lora_\w+|base_layer|modules_to_save)\.")


@dataclass(eq=False)
class HostWeights:
    arrays: Arrays
    """Nothing changes them while they are checked or loaded."""
    digest: BackgroundDigest = field(default_factory=BackgroundDigest, kw_only=True)
    is_finite: bool = field(default=False, kw_only=True)
    """Whether that is known, in the model's type, of all that a rank reads. It then need not scan them."""


@dataclass(frozen=True)
class TrainerTensor:
    name: str
    shape: tuple[int, ...]
    dtype: DType
    copy_to: Callable[[np.ndarray], None]
    """Fills a host array of its shape and type. Once the next tensor has been asked for, this one may have changed."""
    peak: Callable[[], float]
    """Its greatest magnitude, where its own device can find that. Otherwise infinity."""


def trainer_tensors(weights: NamedTensors) -> Iterator[TrainerTensor]:
    """Tensors of integers are passed over: they are counters and indices, which loading does not read."""
    if not isinstance(weights, Iterable) or isinstance(weights, bytes):
        raise BatonError("Weights are pairs of a name and a tensor, such as model.state_dict().items().")
    names: set[str] = set()
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise BatonError(f"Weights are pairs of a name and a tensor, and one is a {type(pair).__name__}.")
        name, tensor = pair
        _check_name(name, names)
        names.add(name)
        described = _describe(name, tensor)
        if described:
            yield described
    if not names:
        raise BatonError("There are no tensors among the weights. An iterator gives its own only once.")


def _check_name(name: str, earlier: set[str]) -> None:
    if len(earlier) == _MOST_TENSORS or len(name) > _LONGEST_NAME:
        raise BatonError(f"Weights have at most {_MOST_TENSORS} tensors, with names of {_LONGEST_NAME} characters.")
    if name in earlier:
        raise BatonError(f"The weights have two tensors named {name}.")
    if _OF_AN_ADAPTER.search(name):
        raise BatonError(f"{name} belongs to an adapter. Merge that in, and give the plain model's tensors.")


def _describe(name: str, tensor: Any) -> TrainerTensor | None:
    if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")):
        raise BatonError(f"{name} is a {type(tensor).__name__}, and not a tensor.")
    if hasattr(tensor, "full_tensor"):
        raise BatonError(f"{name} is one rank's shard. Give its full_tensor(), which every rank must call.")
    if getattr(tensor, "is_meta", False):
        raise BatonError(f"{name} is on the meta device, where it has no values.")
    kind = str(tensor.dtype).rpartition(".")[2].lower()
    if kind in ("int32", "int64", "bool"):
        return None
    if kind not in FLOAT_TYPES:
        raise BatonError(f"{name} has the type {kind}. Give {', '.join(FLOAT_TYPES)}: Baton quantises as it loads.")

    shape = tuple(tensor.shape)
    if "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor):
        from batonserve.kernels.torch_backend import copy_to_host, greatest_magnitude

        copy_to = partial(copy_to_host, tensor=tensor)
        return TrainerTensor(name, shape, FLOAT_TYPES[kind], copy_to, partial(greatest_magnitude, tensor))
    return TrainerTensor(name, shape, FLOAT_TYPES[kind], partial(_copy_array, tensor), lambda: math.inf)


def _copy_array(tensor: Any, out: np.ndarray) -> None:
    values = tensor.numpy() if hasattr(tensor, "numpy") else np.asarray(tensor)
    out[...] = values.view(out.dtype)


class WeightStaging:
    """Makes the copies. For a GPU they are pinned, and each overwrites the last, since pinning takes seconds."""

    def __init__(self, backend: Backend, dtype: DType) -> None:
        self._backend = backend
        self._dtype = dtype
        self._pinned: dict[str, Tensor] = {}

    def copy(self, weights: NamedTensors) -> HostWeights:
        copy = HostWeights({}, is_finite=True)
        tensors: Iterable[TrainerTensor] = trainer_tensors(weights)
        if isinstance(weights, dict):  # one thread hashes a tensor, so the largest must begin first
            tensors = sorted(tensors, key=lambda tensor: -nbytes(tensor.shape, tensor.dtype))
        for tensor in tensors:
            array = copy.arrays[tensor.name] = self._array_for(tensor)
            tensor.copy_to(array)
            copy.digest.begin(array)
            copy.is_finite = copy.is_finite and stays_finite(tensor.peak(), self._dtype)
        self._pinned = {name: memory for name, memory in self._pinned.items() if name in copy.arrays}
        return copy

    def _array_for(self, tensor: TrainerTensor) -> np.ndarray:
        size = nbytes(tensor.shape, tensor.dtype)
        if self._backend.device != "cuda" or not size:
            return np.empty(tensor.shape, NUMPY_TYPES[tensor.dtype])
        if tensor.name not in self._pinned or self._pinned[tensor.name].nbytes != size:
            self._pinned[tensor.name] = self._backend.host_memory(size)
        return self._pinned[tensor.name].view(tensor.shape, tensor.dtype).array
