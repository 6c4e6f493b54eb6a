"""Kernels for Hopper alone, in Gluon, which leaves layouts, shared memory and each warp's job to us."""

import triton

from batonserve.kernels.cuda_driver import Card

_NEWEST_TRITON = 3, 9


def has_hopper_kernels(card: Card) -> bool:
    """Gluon changes with each release of Triton, so a later one gets the plain kernels. Ask before importing these."""
    version = tuple(int(part) for part in triton.__version__.split(".")[:2])
    return card.capability[0] == 9 and version <= _NEWEST_TRITON
