"""What the kernels read to add each row's LoRA adapter to a product."""

from dataclasses import dataclass

from batonserve.kernels.tensor import Tensor

SPLIT = 1024
"""Inputs that one program sums. Cuts are at fixed places, so they change no bits from batch to batch."""


@dataclass(frozen=True)
class LowRank:
    """One product's adapters. The product may join several matrices, its *parts*, and each has factors of its own."""

    store: Tensor
    """[slots, any]. A slot has one whole adapter."""
    down_at: int
    """Where a slot has the first factors, as [parts, rank, inputs]."""
    up_at: int
    """And the second, as [outputs, rank]."""
    rank: int
    """A power of two from 16. Smaller adapters are padded with zeros."""
    widths: tuple[int, ...]
    """The columns of the result that each part has."""
    columns: Tensor
    """For each of those columns, which of the outputs it is."""
    scratch: Tensor
    """float32, for [splits, rows, parts, rank]."""
