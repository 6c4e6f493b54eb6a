"""How layers ask for their tensors, and the dummy ones that come from a seed."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.interface import Kernels, LaterExperts, Matrix
from batonserve.kernels.packing import GREATEST_FLOAT4_SCALE, SPAN, Packed, Scheme
from batonserve.kernels.releasable import Releasable
from batonserve.kernels.tensor import DType, Tensor, convert
from batonserve.models.loading.finite import check_finite
from batonserve.models.loading.quantized.formats import UNEMBEDDING, Format
from batonserve.models.loading.quantized.rounding import quantize

Parts = dict[str, tuple[int, ...]]
"""Tensors by name, each with the shape that it must have."""
_STOCK_ROWS = 1024
"""Rounding is slow, so a larger dummy matrix that is quantised repeats this many rows."""


class Weights(ABC):
    def __init__(self, kernels: Kernels, format: Format | None) -> None:
        """With a `format`, matrices are quantised as they are read."""
        self.tensors: list[Tensor] = []
        """What has been read, in order, if the kernels use it as it is."""
        self.asked: Parts = {}
        self.separate_head = False
        """Whether the unembedding is read as a matrix of its own, even if the config ties it to the embedding."""
        self._format = format
        self._rounds_unembedding = bool(format and format.unembedding)
        self._kernels = kernels
        self._dtype = kernels.dimensions.dtype
        self._reusable: Iterator[Tensor] = iter(())
        self._memory: Releasable | None = None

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
    def _packed(self, parts: Parts, rows: np.ndarray) -> Packed | None:
        """Like `read`, if they are quantised."""

    @abstractmethod
    def _values(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Of a small tensor, in float32. If it is stored quantised, they are what its codes stand for."""

    @abstractmethod
    def check(self, parts: Parts) -> None:
        """Raise unless these can be read, and are finite. To replace a model's weights, give all that it `asked`."""

    def can_join(self, parts: Parts) -> bool:
        """Whether these matrices are in one format, so that one product can serve them all."""
        return True

    def _alike_experts(self, parts: Parts, rows: np.ndarray, experts: int) -> int:
        """How many of the experts that have these rows, from the first on, are in one format."""
        return experts

    @contextmanager
    def loading(self, shown: bool) -> Iterator[None]:
        """For the time in which a model reads its weights. The progress may be `shown`."""
        yield

    def close(self) -> None:
        """Once all has been read, let go of what it was read from."""
        return

    def read_into(self, memory: Releasable) -> None:
        """Kernels that make copies of their own are left to do so."""
        if self._kernels.keeps_weights:
            self._memory = memory

    def overwrite(self, others: "Weights") -> None:
        """Read into the memory that `others` were read into, so that graphs stay valid. The reads must be the same."""
        self._reusable = iter(others.tensors)
        self.separate_head = others.separate_head

    def read_matrix(self, parts: Parts, rows: np.ndarray, biased: bool = False, experts: int = 0) -> Matrix:
        """One of a layer's products, or a stack of so many `experts`."""
        if experts and (alike := self._alike_experts(parts, rows, experts)) < experts:
            cut = len(rows) // experts * alike
            earlier = self.read_matrix(parts, rows[:cut], biased, alike)
            later = self.read_matrix(parts, rows[cut:], biased, experts - alike)
            return replace(earlier, later=LaterExperts(alike, later))
        biases: Parts = {name.removesuffix("weight") + "bias": shape[:1] for name, shape in parts.items() if biased}
        if (packed := self._packed(parts, rows)) is None:
            weight = self.read(parts, rows)
            weight = weight.view((experts, len(weight) // experts, weight.shape[1])) if experts else weight
            return replace(self._kernels.matrix(weight, self.read(biases, rows) if biased else None), parts=(*parts,))
        self._check_scales(packed, next(iter(parts)))
        if biased:
            bias = np.concatenate([self._values(name, shape) for name, shape in biases.items()])[rows]
            packed = replace(packed, bias=bias if packed.bias is None else bias + packed.bias)
        return self._kernels.packed_matrix(packed, experts or 1, self._upload)

    def read_unembedding(self, shape: tuple[int, int], rows: np.ndarray) -> Matrix:
        """One that is not tied."""
        parts: Parts = {UNEMBEDDING: shape}
        return (
            self.read_matrix(parts, rows) if self._rounds_unembedding else self._kernels.matrix(self.read(parts, rows))
        )

    def read_float32(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._upload(self._values(name, shape))

    def read_gain(self, name: str, size: int, scale: float) -> Tensor:
        return self._upload(convert(self._values(name, (size,)) * scale, self._dtype))

    def read_offset_gain(self, name: str, size: int, scale: float) -> Tensor:
        """One that is stored less 1. It stays in float32, since the sum needs more bits than what is stored."""
        return self._upload((self._values(name, (size,)) + 1) * scale)

    def read_offset_gains(self, parts: Parts, rows: np.ndarray) -> Tensor:
        """Several such, joined as by `read`."""
        return self._upload(np.concatenate([self._values(name, shape) for name, shape in parts.items()])[rows] + 1)

    def read_derived(
        self, parts: Parts, derive: Callable[[list[np.ndarray]], np.ndarray], dtype: DType | None = None
    ) -> Tensor:
        """What `derive` makes of these tensors' float32 values, by default in the model's type."""
        values = [self._values(name, shape) for name, shape in parts.items()]
        return self._upload(convert(derive(values), dtype or self._dtype))

    def read_wide(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Twice the rows: the values rounded to the model's type, and then what that rounding lost."""
        rounded = convert(values := self._values(name, shape), self._dtype)
        return self._upload(np.concatenate([rounded, convert(values - convert(rounded, "float32"), self._dtype)]))

    def _check_scales(self, packed: Packed, name: str) -> None:
        """A GPU multiplies a group's codes by its scale in the model's type."""
        if packed.scheme.codes == "float4":
            if (greatest := packed.scales.max()) > GREATEST_FLOAT4_SCALE:
                raise BatonError(
                    f"The product of {name} has an MXFP4 scale of {greatest:g}, and {GREATEST_FLOAT4_SCALE:g} is the "
                    "most that is supported. The file may be damaged."
                )
        elif packed.scheme.group and not packed.scheme.activations:
            for steps in (packed.scales, packed.zeros):
                if steps is not None:
                    check_finite(f"A scale or zero in the product of {name}", steps, self._dtype)

    def _allocate(self, shape: tuple[int, ...]) -> Tensor:
        """For a tensor of the model's type that is filled a piece at a time."""
        tensor = next(self._reusable, None)
        if tensor is None:
            tensor = self._empty(shape, self._dtype)
        if self._kernels.keeps_weights:
            self.tensors.append(tensor)
        return tensor

    def _empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return (self._memory or self._kernels.backend).empty(shape, dtype)

    def _upload(self, array: np.ndarray) -> Tensor:
        return self._keep(Tensor.over(array), uploaded=False)

    def _keep(self, tensor: Tensor, uploaded: bool = True) -> Tensor:
        target = next(self._reusable, None)
        if target is None and (self._memory or not uploaded):
            target = self._empty(tensor.shape, tensor.dtype)
        if target is not None:
            self._kernels.backend.copy(target, tensor)
            tensor = target
        if self._kernels.keeps_weights:
            self.tensors.append(tensor)
        return tensor


class DummyWeights(Weights):
    """Matrices and biases from N(0, 0.02), and norm gains of 1. A rank draws each whole, and keeps its part."""

    def __init__(self, kernels: Kernels, seed: int, format: Format | None = None) -> None:
        super().__init__(kernels, format)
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

    def _packed(self, parts: Parts, rows: np.ndarray) -> Packed | None:
        name, first = next(iter(parts.items()))
        scheme = self._format.scheme(name) if self._format else None
        if not scheme:
            return None
        self.asked |= parts
        lengths = [part[0] for part in parts.values()]
        if sum(lengths) > _STOCK_ROWS and name != UNEMBEDDING:  # there, equal rows would make ties among the logits
            return self._from_stock(name, scheme, lengths, first[1], rows)
        whole = self._draw(name, (sum(lengths), first[1]), None)
        pieces = np.split(self._kernels.backend.download(whole), np.cumsum(lengths)[:-1])
        # A part at a time, as a checkpoint's are, since one may later be read into this memory.
        return Packed.join([quantize(piece, scheme) for piece in pieces])[rows]

    def _from_stock(self, name: str, scheme: Scheme, lengths: list[int], inputs: int, rows: np.ndarray) -> Packed:
        """These rows of parts so long. As in real FP8 weights, just the rows of one band of a part share scales."""
        stock = quantize(self._kernels.backend.download(self._draw(name, (_STOCK_ROWS, inputs), None)), scheme)
        random = np.random.default_rng(self._key(name))
        starts_band = np.concatenate([np.arange(length) % SPAN == 0 for length in lengths])
        bands = np.cumsum(starts_band) - 1
        stock_bands = random.integers(_STOCK_ROWS // SPAN, size=starts_band.sum())
        picks = stock_bands[bands] * SPAN + random.integers(SPAN, size=len(bands))
        packed = stock[picks[rows]]
        if scheme.codes == "float8":
            packed.scales[:] *= 1 + bands[rows, None] / 2**20
        return packed

    def _values(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        self.asked[name] = shape
        if name.endswith(("norm.weight", "norm.0.weight", "layer_scalar", "per_expert_scale", ".D")):
            return np.ones(shape, np.float32)
        random = np.random.default_rng(self._key(name))
        if name.endswith(".A_log"):  # with the next, as Mamba-2's training starts: a state lasts 1 to 1,000 tokens
            return np.log(random.uniform(1, 16, shape)).astype(np.float32)
        if name.endswith(".dt_bias"):
            return random.uniform(math.log(1e-3), math.log(0.1), shape).astype(np.float32)
        deviation = 0.0 if name.endswith("correction_bias") else 0.02  # so that experts are used evenly
        return random.normal(0, deviation, shape).astype(np.float32)

    def _draw(self, name: str, shape: tuple[int, ...], rows: np.ndarray | None) -> Tensor:
        whole, backend, width = self._kernels.normal(shape, self._key(name), 0.02), self._kernels.backend, shape[1:]
        if rows is None or are_all(rows, shape[0]):
            return whole
        ours, picked = backend.empty((len(rows), *width), self._dtype), backend.upload(rows.astype(np.int32))
        self._kernels.gather(whole.view((shape[0], math.prod(width))), picked, ours.view((len(rows), math.prod(width))))
        return ours

    def _key(self, name: str) -> int:
        return zlib.crc32(f"{self._seed} {name}".encode())


def are_all(rows: np.ndarray, count: int) -> bool:
    return np.array_equal(rows, np.arange(count))
