"""Chooses between the CPU's and the GPU's kernels for a head's drafts."""

from batonserve.kernels.drafting import DraftingKernels
from batonserve.kernels.interface import Kernels


def drafting_kernels(kernels: Kernels) -> DraftingKernels:
    """The set that goes with a decoder's. Only that one is imported."""
    if kernels.name == "cpu":
        from batonserve.kernels.cpu.drafting import CpuDrafting

        return CpuDrafting()
    from batonserve.kernels.gpu.drafting import TritonDrafting

    return TritonDrafting(kernels.backend, kernels.layout.segment)
