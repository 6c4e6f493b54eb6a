"""What `baton bench transfer` times: Baton's transports, and other libraries on the same memory and blocks."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import msgspec
import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.blocks import Pairs
from batonserve.kvtransfer import Endpoint, Options, Pool, PoolDescriptor


class Copier(Protocol):
    greeting: bytes
    """What the other process needs to read this one's pool."""

    def connect(self, greeting: bytes, pairs: Pairs) -> Callable[[], object]:
        """Gives a function that reads those blocks, and waits."""


class Ours:
    def __init__(self, pool: Pool, transport: str, secret: bytes) -> None:
        options = Options("tcp", tcp_encryption=False) if transport == "tcp-plain" else Options(transport)
        self._endpoint = Endpoint(pool, secret, options)
        self.greeting = msgspec.msgpack.encode(self._endpoint.descriptor)

    def connect(self, greeting: bytes, pairs: Pairs) -> Callable[[], object]:
        peer, listed = msgspec.msgpack.decode(greeting, type=PoolDescriptor), np.array(pairs)
        return lambda: self._endpoint.read(peer, listed).result()


class Nixl:
    """Over UCX, which picks its own way between two processes."""

    def __init__(self, pool: Pool, *_: object) -> None:
        # NIXL's wheel has a copy of this library, which crashes at exit if an RDMA driver loads the system's after it.
        with contextlib.suppress(OSError):
            ctypes.CDLL("libnl-route-3.so.200")
        with _installed("nixl"):
            from nixl._api import nixl_agent
        self._pool, self._memory = pool, "DRAM" if pool.on_host else "VRAM"
        self._agent = nixl_agent(f"pool-{time.monotonic_ns()}")
        self._agent.register_memory([(pool.blocks.address, pool.layout.nbytes, 0, "")], self._memory)
        self.greeting = msgspec.msgpack.encode((pool.blocks.address, self._agent.get_agent_metadata()))

    def connect(self, greeting: bytes, pairs: Pairs) -> Callable[[], object]:
        agent, (address, metadata) = self._agent, msgspec.msgpack.decode(greeting)
        peer, size = agent.add_remote_agent(metadata), self._pool.layout.block_bytes
        sides = [np.array([(at, size, 0) for at in side], np.uint64) for side in _spans(self._pool, address, pairs)]

        def read() -> None:
            handle = agent.initialize_xfer("READ", *(agent.get_xfer_descs(side, self._memory) for side in sides), peer)
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            handle.release()

        return read


class Mooncake:
    """Its TCP transport, in batches, because it refuses what overflows its queue."""

    def __init__(self, pool: Pool, *_: object) -> None:
        with _installed("mooncake-transfer-engine"):
            from mooncake.engine import TransferEngine
        self._pool, self._engine = pool, TransferEngine()
        self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        self._engine.register_memory(pool.blocks.address, pool.layout.nbytes)
        self.greeting = msgspec.msgpack.encode((pool.blocks.address, f"127.0.0.1:{self._engine.get_rpc_port()}"))

    def connect(self, greeting: bytes, pairs: Pairs) -> Callable[[], object]:
        address, peer = msgspec.msgpack.decode(greeting)
        ours, theirs = _spans(self._pool, address, pairs)
        columns = ours, theirs, [self._pool.layout.block_bytes] * len(ours)
        batches = [[column[at : at + 512] for column in columns] for at in range(0, len(ours), 512)]
        return lambda: [self._engine.batch_transfer_sync_read(peer, *batch) for batch in batches]


COPIERS: dict[str, Callable[[Pool, str, bytes], Copier]] = {
    **dict.fromkeys(("cuda-ipc", "shm", "rdma", "tcp", "tcp-plain"), Ours),
    "nixl": Nixl,
    "mooncake": Mooncake,
}


def _spans(pool: Pool, theirs: int, pairs: Pairs) -> list[Any]:
    """The address of each layer of each block, here and in a pool of the same layout."""
    layout = pool.layout
    offsets = (np.arange(layout.layers)[:, None, None] * layout.blocks + np.array(pairs)) * layout.block_bytes
    return [(base + offsets[..., side]).ravel().tolist() for side, base in enumerate((pool.blocks.address, theirs))]


@contextlib.contextmanager
def _installed(package: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise BatonError(f"Install {package} to time it: {error}.") from None
