"""A pool's owner in a process of its own, which a test can freeze or kill. On the CPU it imports no framework."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np

from batonserve.kernels.backend import backend_class
from batonserve.kernels.tensor import Tensor
from batonserve.kvtransfer import CudaPool, Endpoint, Options, Pool, PoolDescriptor, PoolLayout, SharedPool, stage

SECRET = b"the cluster's secret"
LAYOUT = PoolLayout(layers=4, blocks=700, block_bytes=260)
PIECE_BYTES = 2**18
"""So that a read of the whole pool has several pieces."""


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
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1] / "src"), *sys.path])}
        if memory == "gpu":  # the last card, where the reader has the first
            cards = os.environ.get("CUDA_VISIBLE_DEVICES", str(backend().gpu_count() - 1))
            environment["CUDA_VISIBLE_DEVICES"] = cards.split(",")[-1]
        command = [sys.executable, __file__, memory, json.dumps(dataclasses.asdict(options)), str(blocks)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self.descriptor = msgspec.json.decode(self.process.stdout.readline(), type=PoolDescriptor)

    def kill(self):
        self.process.kill()
        self.process.wait()


if __name__ == "__main__":
    stage.PIECE_BYTES = PIECE_BYTES
    content = pattern(msgspec.structs.replace(LAYOUT, blocks=int(sys.argv[3])))
    with Endpoint(make_pool(sys.argv[1], content), SECRET, Options(**json.loads(sys.argv[2]))) as endpoint:
        print(msgspec.json.encode(endpoint.descriptor).decode(), flush=True)
        sys.stdin.read()
