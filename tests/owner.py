"""A pool's owner in a process of its own, which a test can freeze or kill. On the CPU it imports no framework."""

import multiprocessing
import os

import msgspec
import numpy as np

from batonserve.kernels.backend import backend_class
from batonserve.kernels.tensor import Tensor
from batonserve.kvtransfer import CudaPool, Endpoint, Pool, PoolDescriptor, PoolLayout, SharedPool, stage

SECRET = b"the cluster's secret"
LAYOUT = PoolLayout(layers=4, blocks=700, block_bytes=260)
PIECE_BYTES = 2**18
"""So that a read of the whole pool has several pieces."""
_FORKS = multiprocessing.get_context("forkserver")  # under emulation, each owner's imports would take many seconds
_FORKS.set_forkserver_preload(["numpy.random", "batonserve.kvtransfer", "batonserve.kernels.backend"])


class Opaque(Pool):
    """As with a GPU's memory, the network must not touch it."""

    on_host = False


def backend():
    return backend_class(os.environ["BATON_TEST_BACKEND"])("cuda")


def pattern(layout=LAYOUT):
    return np.random.default_rng(0).integers(1, 256, (layout.layers, layout.blocks, layout.block_bytes), np.uint8)


def make_pool(memory, content):
    layout = PoolLayout(*content.shape)
    if memory == "gpu":
        pool, device = CudaPool(layout, backend()), backend()
        device.copy(pool.blocks, Tensor.over(content))
        device.record().synchronize()
        return pool
    pool = SharedPool(layout) if memory == "shared" else Pool.over(content.copy())
    pool.blocks.array[...] = content
    return Opaque(pool.blocks, layout) if memory == "opaque" else pool


def contents(pool):
    return backend().download(pool.blocks) if isinstance(pool, CudaPool) else pool.blocks.array


class Owner:
    def __init__(self, memory, options, blocks=LAYOUT.blocks):
        cards = None
        if memory == "gpu":  # the last card, where the reader has the first
            cards = os.environ.get("CUDA_VISIBLE_DEVICES", str(backend().gpu_count() - 1)).split(",")[-1]
        self._pipe, theirs = _FORKS.Pipe()
        self.process = _FORKS.Process(target=_serve, args=(memory, options, blocks, cards, theirs), daemon=True)
        with theirs:
            self.process.start()
        self.descriptor = msgspec.json.decode(self._pipe.recv_bytes(), type=PoolDescriptor)

    def kill(self):
        self.process.kill()
        self.process.join()


def _serve(memory, options, blocks, cards, pipe):
    os.environ.update({"CUDA_VISIBLE_DEVICES": cards} if cards else {})
    stage.PIECE_BYTES = PIECE_BYTES
    content = pattern(msgspec.structs.replace(LAYOUT, blocks=blocks))
    with Endpoint(make_pool(memory, content), SECRET, options) as endpoint:
        pipe.send_bytes(msgspec.json.encode(endpoint.descriptor))
        pipe.poll(None)
