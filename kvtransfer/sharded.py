"""Several endpoints as one, where each rank of a worker has some of every block. Peers may have other numbers of ranks.

A block is `planes` runs of `slices` pieces, and a rank has a range of the slices in each plane. The ranks' pools are
registered by the piece, so that a read between any two numbers of ranks is a list of pairs.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial

import msgspec
import numpy as np

from batonserve.kvtransfer.endpoint import TRANSPORTS, Endpoint
from batonserve.kvtransfer.errors import TransferError
from batonserve.kvtransfer.peer import Receipt
from batonserve.messages import Grain, PoolDescriptor, PoolLayout

Read = Callable[[PoolDescriptor, np.ndarray, range], Future[Receipt]]


def slices_of(grain: Grain, rank: int, size: int) -> range:
    """Where ranks outnumber the slices, several have the same."""
    first = rank * grain.slices // size
    return range(first, first + max(grain.slices // size, 1))


def in_pieces(layout: PoolLayout, grain: Grain, size: int) -> PoolLayout:
    """The layout to register, for one of `size` ranks whose blocks have this `layout`."""
    pieces = grain.planes * len(slices_of(grain, 0, size))
    return PoolLayout(layout.layers, layout.blocks * pieces, layout.block_bytes // pieces)


class ShardedEndpoint:
    def __init__(self, first: Endpoint, others: Sequence[tuple[PoolDescriptor, Read]], grain: Grain) -> None:
        """`others` has each later rank's descriptor, and the means to make it read."""
        self.descriptor = msgspec.structs.replace(first.descriptor, grain=grain, others=tuple(d for d, _ in others))
        self.transports, self.options, self.close = first.transports, first.options, first.close
        self._first = first
        self._last_transports: dict[str, str] = {}
        self._reads: list[Read] = [first.read, *(read for _, read in others)]
        ours, pieces = first.layout, grain.planes * len(slices_of(grain, 0, len(self._reads)))
        self.layout = PoolLayout(ours.layers, ours.blocks // pieces, ours.block_bytes * pieces * len(self._reads))

    @property
    def routes(self) -> dict[str, str]:
        """For each peer, the worst transport that any rank's last read took."""
        return {peer: self._last_transports.get(peer) or ours for peer, ours in self._first.routes.items()}

    def read(self, peer: PoolDescriptor, pairs: Iterable[tuple[int, int]], layers: range) -> Future[Receipt]:
        """As an endpoint's. Even after a failure, it is done only when every rank's reads are."""
        grain, blocks = self.descriptor.grain, np.array(list(pairs), np.int64).reshape(-1, 1, 1, 2)
        if peer.grain != grain:
            failed: Future[Receipt] = Future()
            failed.set_exception(TransferError(f"the peer cuts its blocks as {peer.grain}, and we do as {grain}"))
            return failed
        sources, reads = [peer, *peer.others], []
        holdings = [slices_of(grain, rank, len(sources)) for rank in range(len(sources))]
        for rank, read in enumerate(self._reads):
            ours = slices_of(grain, rank, len(self._reads))
            for theirs in dict.fromkeys(holdings):
                if common := range(max(ours.start, theirs.start), min(ours.stop, theirs.stop)):
                    holders = [source for source, held in zip(sources, holdings, strict=True) if held == theirs]
                    planes = blocks * grain.planes + np.arange(grain.planes)[:, None, None]
                    pieces = planes * [len(ours), len(theirs)] + np.array(common)[:, None] - [ours.start, theirs.start]
                    reads.append(read(holders[rank % len(holders)], pieces.reshape(-1, 2), layers))
        return _all_of(reads, partial(self._note_transport, peer.name))

    def _note_transport(self, peer: str, transport: str) -> None:
        self._last_transports = self.routes | {peer: transport}


def _all_of(reads: list[Future[Receipt]], note_transport: Callable[[str], None]) -> Future[Receipt]:
    whole: Future[Receipt] = Future()
    others = threading.Semaphore(len(reads) - 1)

    def ended(_: object) -> None:
        if others.acquire(blocking=False):
            return
        if error := next(filter(None, (read.exception() for read in reads)), None):
            return whole.set_exception(error)
        receipts = [read.result() for read in reads]
        seconds = max(receipt.seconds for receipt in receipts)
        worst = max((receipt.transport for receipt in receipts), key=["", *TRANSPORTS].index)
        note_transport(worst)
        whole.set_result(Receipt(sum(receipt.nbytes for receipt in receipts), seconds, worst))

    for read in reads:
        read.add_done_callback(ended)
    return whole
