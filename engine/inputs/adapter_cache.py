"""Brings adapters from their files to the device's slots, as sequences need them."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from batonserve.engine.sequence import Sequence, State
from batonserve.errors import BatonError
from batonserve.messages import Adapter


class AdapterCache:
    def __init__(
        self, slots: int, read: Callable[[Adapter], Future[np.ndarray]], upload: Callable[[int, np.ndarray], None]
    ) -> None:
        self.holders: dict[Sequence, int] = {}
        """The slot of each running sequence, which keeps its adapter while it runs."""
        self._count, self._read, self._upload = slots, read, upload
        self._slots: OrderedDict[str, int] = OrderedDict()  # by digest, the least recently taken first
        self._reads: dict[Sequence, Future[np.ndarray]] = {}
        self._recent: OrderedDict[Adapter, Future[np.ndarray]] = OrderedDict()
        self._next: Sequence | None = None  # it found every slot in use

    def hold(self, sequence: Sequence, adapter: Adapter) -> bool:
        """Whether the sequence has its adapter in a slot. Raises if that cannot be read.

        While one sequence waits for a slot, no other gets a hold. Else a busy adapter could keep it out for ever.
        """
        if sequence in self.holders:
            return True
        if self._next and self._next is not sequence and self._next.state is State.RUNNING:
            return False
        self._next = None
        self.holders = {holder: slot for holder, slot in self.holders.items() if holder.state is State.RUNNING}
        if adapter.digest not in self._slots and not self._bring(sequence, adapter):
            return False
        self._slots.move_to_end(adapter.digest)
        self.holders[sequence] = self._slots[adapter.digest]
        self._reads.pop(sequence, None)
        return True

    def _bring(self, sequence: Sequence, adapter: Adapter) -> bool:
        if sequence not in self._reads:
            self._reads = {reader: read for reader, read in self._reads.items() if reader.state is State.RUNNING}
            self._reads[sequence] = self._fetch(adapter)
        if not self._reads[sequence].done():
            return False
        if error := self._reads[sequence].exception():
            raise BatonError(str(error))
        values, used = self._reads[sequence].result(), set(self.holders.values())
        if (slot := len(self._slots)) == self._count:
            if (idle := next((digest for digest, slot in self._slots.items() if slot not in used), None)) is None:
                self._next = sequence
                return False
            slot = self._slots.pop(idle)
        self._upload(slot, values)
        self._slots[adapter.digest] = slot
        return True

    def _fetch(self, adapter: Adapter) -> Future[np.ndarray]:
        """The host keeps twice as many as the device has room for."""
        read = self._recent.pop(adapter, None)
        self._recent[adapter] = read if read and not (read.done() and read.exception()) else self._read(adapter)
        if len(self._recent) > 2 * self._count:
            self._recent.popitem(last=False)
        return self._recent[adapter]
