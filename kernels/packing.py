"""Quantised matrices: `weight = (code - zero) * scale`, with a scale and a zero for each group of a row's inputs.

Inputs are padded to whole spans of 128. They may be reordered, smoothed, rotated and rounded on their way to the
product, in that order. All of that looks at one row alone, so it keeps exactness.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from batonserve.kernels.tensor import Tensor

SPAN = 128
GREATEST = {"int8": 127.0, "float8": 448.0}
"""What the greatest magnitude under a scale is rounded to."""
GREATEST_FLOAT4_SCALE = 2.0**13
"""With it, the greatest E2M1 code still fits float16."""
QUAD_SHIFTS, QUAD_MASK, QUAD_ZERO = (9, 6, 3, 0), 63, 32
"""An "int2" byte stands for the word `round(byte * slope + offset)`, whose overlapping fields are four codes."""


@dataclass(frozen=True)
class Scheme:
    codes: Literal["int8", "float8", "int4", "float4", "int2"]
    """float8 is E4M3, and float4 is E2M1."""
    group: int = 0
    """The inputs that share a scale. 0 is all of them."""
    activations: Literal["int8", "float8"] | None = None
    """int8 has a scale for each token, and float8 one for each span of each token."""
    rotated: bool = False
    """Each span of the inputs goes through the Hadamard transform, which spreads its outliers."""
    fractional: bool = False
    """Zeros need not be whole numbers."""

    @property
    def bits(self) -> int:
        return {"int8": 8, "float8": 8, "int4": 4, "float4": 4, "int2": 2}[self.codes]

    @property
    def is_float(self) -> bool:
        return self.codes in ("float8", "float4")


MXFP4 = Scheme("float4", 32)
"""Its scales are powers of two (E8M0)."""
NVFP4 = Scheme("float4", 16)
"""Its scales are E4M3 values, and each matrix has a global scale too."""


@dataclass(frozen=True)
class Packed:
    """In host memory. The arrays up to `bias` have a row for each output."""

    scheme: Scheme
    inputs: int
    codes: np.ndarray
    """A byte for each padded input, or with "int2" for each four."""
    scales: np.ndarray
    zeros: np.ndarray | None = None
    lines: np.ndarray | None = None
    """With "int2", each row's slope and offset."""
    bias: np.ndarray | None = None
    order: np.ndarray | None = None
    """Which input each column takes."""
    smoothing: np.ndarray | None = None
    """[2, inputs]: what is subtracted from each input, and what it is then multiplied by."""
    global_scales: np.ndarray | None = None
    """With NVFP4, and FP8 by row, a further factor. Each row has its own, since a product may join several matrices."""

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: np.ndarray | slice) -> "Packed":
        return replace(self, **{name: array[rows] for name, array in self._by_row().items()})

    def can_join(self, other: "Packed") -> bool:
        """Whether one product can serve both."""
        inputs = zip((self.order, self.smoothing), (other.order, other.smoothing), strict=True)
        alike = self.scheme == other.scheme and self._by_row().keys() ^ other._by_row().keys() <= {"global_scales"}
        return alike and all(np.array_equal(np.asarray(ours), np.asarray(theirs)) for ours, theirs in inputs)

    @staticmethod
    def join(parts: Sequence["Packed"]) -> "Packed":
        if any(part.global_scales is not None for part in parts):
            parts = [part._with_global_scales() for part in parts]
        arrays: dict = {name: np.concatenate([vars(part)[name] for part in parts]) for name in parts[0]._by_row()}
        return replace(parts[0], **arrays)

    def _with_global_scales(self) -> "Packed":
        return replace(self, global_scales=np.ones(len(self), np.float32)) if self.global_scales is None else self

    def _by_row(self) -> dict:
        names = "codes", "scales", "zeros", "lines", "bias", "global_scales"
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def whole_scales(self) -> np.ndarray:
        """With the global scales multiplied in."""
        return self.scales if self.global_scales is None else self.scales * self.global_scales[:, None]

    def dense_codes(self) -> np.ndarray:
        """As checkpoints keep them. With 4 bits, byte `i` of a span has its code `i`, and above that code `64 + i`."""
        if self.scheme.bits != 4:
            return self.codes
        halves = self.codes.reshape(len(self), -1, 2, SPAN // 2)
        return (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(len(self), -1)


@dataclass(frozen=True)
class Packing:
    """What a kernel set keeps of a `Packed` beside its codes and its bias, laid out as it likes."""

    scheme: Scheme
    scales: Tensor
    zeros: Tensor | None
    lines: Tensor | None
    order: Tensor | None
    smoothing: Tensor | None
    global_scales: Tensor | None = None

    @property
    def prepares(self) -> bool:
        """Whether the inputs need a pass of their own."""
        return bool(self.scheme.activations or self.scheme.rotated or self.order or self.smoothing)


def padded(inputs: int) -> int:
    return -(-inputs // SPAN) * SPAN
