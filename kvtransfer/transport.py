"""What every transport does."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from batonserve.kvtransfer.connection import Connection
from batonserve.messages import PoolLayout


@dataclass(frozen=True)
class Options:
    transport: str = "auto"
    """`auto` takes, for each peer, the first that works of the pool's mapping, `rdma` and `tcp`."""
    host: str = "127.0.0.1"
    """The address at which peers reach this endpoint."""
    port: int = 0
    timeout: float = 10.0
    """Seconds of a peer's silence after which a read fails."""
    max_rate: float | None = None
    """Bytes a second, for all reads together."""
    tcp_encryption: bool = True
    """A reader with it asks for encrypted blocks, and an owner with it sends no others."""
    rdma_device: str | None = None
    """NAME or NAME:PORT. Default: the first active port."""
    rdma_gid_index: int | None = None
    rdma_direct: bool = True
    """Register the pool itself with the NIC, if the driver allows. Otherwise blocks pass through a stage."""
    cargo: str = "KV"
    """What the log calls the blocks."""


class Link(Protocol):
    """A reader's way into one peer's pool. One thread uses it, and closes it after any failure."""

    def read(self, pairs: np.ndarray, layers: range) -> None:
        """Copy blocks, given as rows of (ours, theirs) and already checked against both layouts."""

    def close(self) -> None:
        """From here on nothing writes to our pool, and nothing of the peer's is mapped."""


class Transport(Protocol):
    """Making one raises `TransferError` if it cannot work here. Its connections are authenticated."""

    def serve(self, connection: Connection) -> None:
        """The owner's side, for as long as the reader stays."""

    def connect(self, connection: Connection, theirs: PoolLayout) -> Link: ...
