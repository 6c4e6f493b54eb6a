"""Reads runs of up to `RUN` rows of a matrix into shared memory, through the copy engine.

The engine clips at the edge of a tensor, and nowhere else. So a matrix is described as all its runs, which overlap.
A short one is the end of an earlier run, and the rows that it lacks are read as zeros.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from batonserve.kernels.gpu.hopper.renamed import tma_load
from batonserve.kernels.gpu.launch import Pointer
from batonserve.kernels.tensor import Tensor, nbytes

RUN = gl.constexpr(64)


def runs_of(matrix: Tensor, width: int) -> TensorDescriptor:
    """For copies of so many columns. The rows are along its last axis but one, and all before that."""
    size = matrix.shape[-1]
    run = RUN.value
    before = Pointer(Tensor(matrix.address - nbytes((run, size), matrix.dtype), (), matrix.dtype, matrix.owner))
    layout = gl.NVMMASharedLayout.get_default_for([1, run, width], before.dtype)
    return TensorDescriptor(before, [matrix.size // size + run, run, size], [size, size, 1], [1, run, width], layout)


@gluon.jit
def load_run(
    runs: gl.tensor,
    first: gl.tensor,
    count: gl.tensor,
    column: gl.constexpr,
    arrived: gl.tensor,
    into: gl.tensor,
) -> None:
    tma_load(runs, [first + count, RUN - count, column], arrived, into)


@gluon.jit
def as_matrix(run: gl.tensor) -> gl.tensor:
    return run.reshape([run.shape[1], run.shape[2]])
