"""A ring of stages in shared memory, through which some of a program's warps hand work to others.

Each side counts its turns. A stage has a barrier for each thing that can be said of it, such as filled or freed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from batonserve.kernels.gpu.hopper.renamed import meet


@gluon.jit
def new_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr = 1) -> gl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@gluon.jit
def stage_of(ring: gl.tensor, turn: gl.tensor) -> gl.tensor:
    return ring.index(turn % ring.shape[0])


@gluon.jit
def await_filled(barriers: gl.tensor, turn: gl.tensor) -> None:
    mbarrier.wait(stage_of(barriers, turn), turn // barriers.shape[0] & 1)


@gluon.jit
def await_freed(barriers: gl.tensor, turn: gl.tensor) -> None:
    """From its last use. In the first round it has had none."""
    mbarrier.wait(stage_of(barriers, turn), turn // barriers.shape[0] & 1 ^ 1)


@gluon.jit
def signal(barriers: gl.tensor, turn: gl.tensor) -> None:
    """For all the warps that have this job."""
    meet()
    mbarrier.arrive(stage_of(barriers, turn))
