"""Chooses between the CPU's and the GPU's kernels for adapters on the embedding and the head."""

from batonserve.kernels.adapter_tables import TableKernels
from batonserve.kernels.interface import Kernels


def table_kernels(kernels: Kernels) -> TableKernels:
    """The set that goes with a decoder's. Only that one is imported."""
    if kernels.name == "cpu":
        from batonserve.kernels.cpu.adapter_tables import CpuTables

        return CpuTables()
    from batonserve.kernels.gpu.adapter_tables import TritonTables

    return TritonTables(kernels.backend)
