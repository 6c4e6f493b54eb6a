"""Chooses between the CPU's and the GPU's vision kernels."""

from batonserve.kernels.interface import Kernels
from batonserve.kernels.vision import VisionKernels


def vision_kernels(kernels: Kernels) -> VisionKernels:
    """The set that goes with a decoder's. Only that one is imported."""
    if kernels.name == "cpu":
        from batonserve.kernels.cpu.vision import CpuVision

        return CpuVision(kernels.threads)
    from batonserve.kernels.gpu.vision import TritonVision

    return TritonVision(kernels.backend)
