"""Moves blocks between KV pools. It knows bytes, not models. A reader pulls: only a pool's owner writes to it."""

from batonserve.kvtransfer.cuda_ipc import CudaPool, GpuPool
from batonserve.kvtransfer.endpoint import Endpoint
from batonserve.kvtransfer.errors import TransferError
from batonserve.kvtransfer.peer import Receipt
from batonserve.kvtransfer.pool import Pool
from batonserve.kvtransfer.shm import SharedPool
from batonserve.kvtransfer.transport import Options
from batonserve.messages import PoolDescriptor, PoolLayout

__all__ = [
    "CudaPool",
    "Endpoint",
    "GpuPool",
    "Options",
    "Pool",
    "PoolDescriptor",
    "PoolLayout",
    "Receipt",
    "SharedPool",
    "TransferError",
]
