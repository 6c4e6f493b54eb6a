"""What a product of a quantised matrix is given, and what its kernels ask about that."""

from dataclasses import dataclass

from triton import cdiv

from batonserve.kernels.experts import Gating, Groups
from batonserve.kernels.gpu import packed
from batonserve.kernels.interface import Matrix
from batonserve.kernels.packing import SPAN
from batonserve.kernels.tensor import Tensor


@dataclass(frozen=True)
class Operands:
    x: Tensor
    """As the kernel reads it: prepared, if the weight needs that."""
    x_scales: Tensor | None
    weight: Matrix
    groups: Groups | None
    out: Tensor
    gating: Gating
    """Only experts have another than SwiGLU."""

    @property
    def halves(self) -> int:
        """The product is gated if `out` is half as wide as it."""
        return self.weight.outputs // self.out.shape[-1]

    @property
    def slots(self) -> int:
        return self.out.size // self.out.shape[-1]

    def most_tiles(self, height: int) -> int:
        return self.groups.most_tiles(self.slots, height) if self.groups else cdiv(self.slots, height)


def in_bands(weight: Matrix) -> bool:
    return weight.packing is not None and weight.packing.scales.shape[1] != len(weight.data)


def pieces_of(weight: Matrix, groups: Groups | None) -> int:
    """Into how many K is cut. That changes the bits, so it depends on nothing that a batch or a rank can change."""
    assert weight.packing
    scheme = weight.packing.scheme
    is_whole = groups or scheme.activations or weight.inputs % (packed.PIECES.value * max(scheme.group, SPAN))
    return 1 if is_whole else packed.PIECES.value


def zeros_of(weight: Matrix) -> int:
    """As `packed.py` names them."""
    assert weight.packing
    if weight.packing.scales.shape[2] == 1:
        return 0
    return (packed.FRACTIONAL if weight.packing.scheme.fractional else packed.WHOLE).value
