"""A worker's copies of pushed weights, in host memory. It loads from them, and its peers read them."""

import math
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import psutil

from batonserve.cluster.weights.shared_weights import SharedWeights
from batonserve.cluster.weights.transfer import WeightServer, WeightTransfer
from batonserve.engine.rank import Rank
from batonserve.errors import BatonError
from batonserve.kvtransfer import Options
from batonserve.messages import LOST_WEIGHTS, ReceiveWeights, WeightsSender

_PEER_SECONDS = 60
"""For which a peer may be silent."""
_UNREAD_BYTES = 2**32
"""Allowed for tensors that the model does not read, such as those of a tower that is switched off."""


class _Copy(NamedTuple):
    weights: SharedWeights
    server: WeightServer


class WeightCopies:
    """One thread changes them. Any may read `senders`."""

    def __init__(self, rank: Rank, ranks: int, secret: Callable[[], bytes], options: Options) -> None:
        self._rank = rank
        self._ranks = ranks
        self._secret = secret
        self._options = options
        self._copies: dict[str, _Copy] = {}

    @property
    def senders(self) -> dict[str, WeightsSender]:
        return {digest: copy.server.sender for digest, copy in self._copies.items()}

    def receive(self, message: ReceiveWeights) -> str:
        """Read and check weights, and keep them if they could be loaded. Gives their hash."""
        if message.digest in self._copies:
            return self._rank.check(self._copies[message.digest].weights, message.digest)
        transfer = self._transfer(message.secret or self._secret(), message.seconds)
        values = self._ranks * sum(map(math.prod, self._rank.shapes.values()))  # at least the model's
        most_bytes = 4 * values + _UNREAD_BYTES
        weights = transfer.receive(message.sender, most_bytes)
        digest = self._rank.check(weights, message.digest)
        if digest not in self._copies:
            server = self._transfer(self._secret(), _PEER_SECONDS).offer(weights)
            self._copies = self._copies | {digest: _Copy(weights, server)}
        return digest

    def find(self, digest: str, peers: Sequence[WeightsSender]) -> SharedWeights:
        """Its own copy, or else the first that a peer can give."""
        failure = BatonError(f"{LOST_WEIGHTS}. Push weights again, or choose some with `baton weights`.")
        for peer in peers:
            try:
                if digest not in self._copies:
                    self.receive(ReceiveWeights("", peer, _PEER_SECONDS, digest, digest=digest))
            except BatonError as error:
                failure = error
        if digest not in self._copies:
            raise failure
        return self._copies[digest].weights

    def keep_only(self, digests: Collection[str | None]) -> None:
        """Freeing a large copy takes seconds. That is waited for only if the host has no room for another."""
        dropped = [copy for digest, copy in self._copies.items() if digest not in digests]
        self._copies = {digest: copy for digest, copy in self._copies.items() if digest in digests}
        size = _close(dropped)
        if dropped and psutil.virtual_memory().available > size:
            threading.Thread(target=dropped.clear, name="free-weights", daemon=True).start()

    def _transfer(self, secret: bytes, seconds: float) -> WeightTransfer:
        return WeightTransfer(secret, replace(self._options, timeout=seconds))


def _close(copies: Sequence[_Copy]) -> int:
    """Peers can no longer read them. Gives their bytes."""
    for copy in copies:
        copy.server.close()
    return sum(array.nbytes for copy in copies for array in copy.weights.arrays.values())
