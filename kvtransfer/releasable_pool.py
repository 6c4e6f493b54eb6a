"""A pool whose memory its owner gives back while it sleeps.

No peer may map it and no NIC register it, since they would hold on to the old pages. So blocks pass through a stage.
"""

from batonserve.kernels.backend import Backend
from batonserve.kernels.blocks import Pairs
from batonserve.kernels.releasable import Releasable
from batonserve.kernels.tensor import Tensor
from batonserve.kvtransfer.cuda_ipc import GpuPool
from batonserve.kvtransfer.errors import TransferError
from batonserve.messages import PoolLayout


class ReleasablePool(GpuPool):
    is_fixed = False

    def __init__(self, layout: PoolLayout, memory: Releasable, backend: Backend) -> None:
        super().__init__(memory.empty((layout.nbytes,), "uint8"), layout, backend)
        self._memory = memory

    def copy(self, target: Tensor, source: Tensor, pairs: Pairs) -> None:
        with self._memory.held() as is_there:  # a reader whose lease has run out may still be asking
            if not is_there:
                raise TransferError("the pool's owner is asleep")
            super().copy(target, source, pairs)
