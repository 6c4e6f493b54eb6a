"""Brings adapters from their files to the device's slots, as sequences need them."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass

from batonserve.engine.inputs.adapter_reader import ArrangedAdapter, Traits
from batonserve.engine.sequence import Sequence, State
from batonserve.errors import BatonError
from batonserve.messages import Adapter

Read = Future[ArrangedAdapter]


@dataclass(frozen=True)
class Resident:
    """An adapter that the device has."""

    slot: int
    tables: dict[str, int]
    """The slots of its whole tables, by the module's name."""
    traits: Traits


class AdapterCache:
    def __init__(
        self,
        slots: int,
        table_slots: int,
        read: Callable[[Adapter], Read],
        upload: Callable[[Resident, ArrangedAdapter], None],
    ) -> None:
        self.holders: dict[Sequence, Resident] = {}
        """A running sequence keeps its adapter while it runs."""
        self._slots = slots
        self._table_slots = table_slots
        self._read = read
        self._upload = upload
        self._residents: OrderedDict[str, Resident] = OrderedDict()  # by digest, the least recently taken first
        self._reads: dict[Sequence, Read] = {}
        self._recent: OrderedDict[Adapter, Read] = OrderedDict()
        self._next: Sequence | None = None  # it found too few slots free

    def hold(self, sequence: Sequence, adapter: Adapter) -> bool:
        """Whether the sequence has its adapter in a slot. Raises if that cannot be read.

        While one sequence waits for a slot, no other gets a hold. Else a busy adapter could keep it out for ever.
        """
        if sequence in self.holders:
            return True
        if self._next and self._next is not sequence and self._next.state is State.RUNNING:
            return False
        self._next = None
        self.holders = {holder: held for holder, held in self.holders.items() if holder.state is State.RUNNING}
        if adapter.digest not in self._residents and not self._bring(sequence, adapter):
            return False
        self._residents.move_to_end(adapter.digest)
        self.holders[sequence] = self._residents[adapter.digest]
        self._reads.pop(sequence, None)
        return True

    def forget_base(self) -> None:
        """After a change of weights. Adapters whose tables came from a look at the old ones are read again."""

        def is_sound(read: Read) -> bool:
            return _has_succeeded(read) and not read.result().traits.depends_on_base

        self._reads = {reader: read for reader, read in self._reads.items() if is_sound(read)}
        self._recent = OrderedDict((adapter, read) for adapter, read in self._recent.items() if is_sound(read))
        self.holders = {holder: held for holder, held in self.holders.items() if not held.traits.depends_on_base}
        for digest, resident in list(self._residents.items()):
            if resident.traits.depends_on_base:
                del self._residents[digest]

    def _bring(self, sequence: Sequence, adapter: Adapter) -> bool:
        if sequence not in self._reads:
            self._reads = {reader: read for reader, read in self._reads.items() if reader.state is State.RUNNING}
            self._reads[sequence] = self._fetch(adapter)
        if not self._reads[sequence].done():
            return False
        if error := self._reads[sequence].exception():
            raise BatonError(str(error))
        arranged = self._reads[sequence].result()
        self._forget_tables()
        if not self._make_room(len(arranged.tables)):
            self._next = sequence
            return False
        residents = self._residents.values()
        slot = _free(self._slots, (resident.slot for resident in residents))[0]
        tables = dict(zip(arranged.tables, self._free_tables(residents), strict=False))
        resident = Resident(slot, tables, arranged.traits)
        self._upload(resident, arranged)
        self._residents[adapter.digest] = resident
        return True

    def _make_room(self, tables: int) -> bool:
        """For an adapter with so many tables. Idle adapters are evicted, but only if that is enough."""
        used = {held.slot: held for held in self.holders.values()}
        if len(used) == self._slots or len(self._free_tables(used.values())) < tables:
            return False
        idle = [digest for digest, resident in self._residents.items() if resident.slot not in used]
        for digest in idle:
            if self._residents[digest].tables and len(self._free_tables(self._residents.values())) < tables:
                del self._residents[digest]
        if len(self._residents) == self._slots:
            del self._residents[idle[0]]
        return True

    def _free_tables(self, residents: Collection[Resident]) -> list[int]:
        return _free(self._table_slots, (slot for resident in residents for slot in resident.tables.values()))

    def _fetch(self, adapter: Adapter) -> Read:
        """The host keeps twice as many as the device has room for."""
        read = self._recent.pop(adapter, None)
        self._recent[adapter] = read if read and not (read.done() and read.exception()) else self._read(adapter)
        if len(self._recent) > 2 * self._slots:
            self._recent.popitem(last=False)
        return self._recent[adapter]

    def _forget_tables(self) -> None:
        """The same goes for whole tables, whose number is known only once an adapter has been read."""
        kept = 0
        for adapter, read in reversed(list(self._recent.items())):
            if _has_succeeded(read) and read.result().tables:
                kept += len(read.result().tables)
                if kept > 2 * self._table_slots:
                    del self._recent[adapter]


def _free(count: int, taken: Iterable[int]) -> list[int]:
    return sorted(set(range(count)).difference(taken))


def _has_succeeded(read: Read) -> bool:
    return read.done() and not read.exception()
