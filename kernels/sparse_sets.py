"""Chooses between the CPU's and the GPU's kernels for sparse attention."""

from batonserve.kernels.interface import Kernels
from batonserve.kernels.sparse import SparseKernels


def sparse_kernels(kernels: Kernels, heads: int, top_k: int) -> SparseKernels:
    """The set that goes with a decoder's, for an indexer of so many `heads`. Only that one is imported."""
    if kernels.name == "cpu":
        from batonserve.kernels.cpu.sparse import CpuSparse

        return CpuSparse(kernels.backend, kernels.dimensions, top_k, kernels.threads)
    from batonserve.kernels.gpu.sparse.kernel_set import TritonSparse

    return TritonSparse(kernels.backend, kernels.dimensions, heads, top_k)
