"""The books of recurrent states: each sequence's own, and the snapshots in the prefix cache.

A state, through all the state groups, is one bundle of the pool's blocks. A sequence's own is updated in place, so only
snapshots are shared. A step writes them along the way, and the first step after a hit reads from one.
"""

import itertools
from typing import NamedTuple

from batonserve.engine.cache.allocation import StateStep, StateTable
from batonserve.engine.cache.block_pool import BlockPool
from batonserve.engine.cache.keys import snapshot_key
from batonserve.engine.cache.layout import CacheLayout
from batonserve.engine.cache.snapshot_schedule import SnapshotSchedule
from batonserve.engine.sequence import Sequence
from batonserve.engine.step import Step
from batonserve.kernels.state_table import MOST_DRAFTED, pack_state_table


class Fork(NamedTuple):
    own: int
    first_step: StateStep
    later_step: StateStep


class StateCache:
    def __init__(self, layout: CacheLayout, pool: BlockPool, swap_pool: BlockPool) -> None:
        self._layout = layout
        self._pool = pool
        self._swap_pool = swap_pool
        self._size = layout.blocks_a_state

    def demote(self, keys: list[bytes]) -> None:
        """Make the snapshots after these blocks the next to be evicted."""
        bundles = (self._pool.find(snapshot_key(key)) for key in keys)
        for bundle in bundles:
            if bundle is not None:
                self._pool.demote([bundle])

    def demote_passed(self, keys: list[bytes]) -> None:
        """After a hit on all of these blocks. The snapshots on the way to it are mostly those of earlier turns.

        The first may be a system prompt's, and one after which another prompt parts from this one still serves that.
        """
        depths = [depth for depth, key in enumerate(keys) if self._pool.has(snapshot_key(key))]
        spans = itertools.pairwise(depths[1:])
        self.demote([keys[start] for start, end in spans if not any(map(self._pool.branches, keys[start:end]))])

    # A sequence's own state

    def has_room(self, hit: bytes | None, computes: bool, others: int) -> bool:
        """For `open`, and for so many other blocks."""
        snapshot = self._pool.find(snapshot_key(hit)) if hit else None
        if snapshot is None:
            return others + self._size <= self._pool.available
        own = self._size if computes and self._pool.held else 0  # in an idle pool, no wait would bring more room
        return others + own + self._pool.idle_blocks(snapshot) <= self._pool.available

    def open(self, hit: bytes | None, computes: bool, others: int) -> StateTable:
        """A sequence's state. With a `hit`, it goes on from the snapshot after that block.

        One that `computes` nothing shares the snapshot. One that has no room for both takes it for its own.
        """
        pool = self._pool
        key = snapshot_key(hit) if hit else b""
        snapshot = pool.find(key)
        if snapshot is None:
            table = self._table(pool.take_bundle(self._size))
            table.slot = self._swap_pool.hold(key) if self._swap_pool.has(key) else None
            return table
        if not computes:
            return self._table(pool.hold(key))
        if others + self._size + pool.idle_blocks(snapshot) > pool.available:
            return self._table(pool.seize(key))
        source = pool.hold(key)
        return self._table(pool.take_bundle(self._size), source)

    def share(self, owner: StateTable) -> StateTable:
        self._pool.share([owner.own])
        return self._table(owner.own)

    def close(self, table: StateTable) -> None:
        """Its snapshots become as recently used as its blocks, and stay for good."""
        self._pool.release([table.own] if table.source is None else [table.own, table.source])
        for key in table.snapshots.values():
            if self._pool.has(key):
                self._pool.release([self._pool.hold(key)])

    def restore_pairs(self, table: StateTable) -> list[tuple[int, int]]:
        if table.slot is None:
            return []
        return list(zip(self._pool.members(table.own), self._swap_pool.members(table.slot), strict=True))

    def keep(self, table: StateTable, position: int, key: bytes) -> None:
        """A state that was copied in becomes a snapshot, if there is room for the sequence to have another."""
        if self._pool.available < self._size or self._pool.has(snapshot_key(key)):
            return
        table.source = table.own
        table.own = self._pool.take_bundle(self._size)
        table.packed = self._pack(table.own)
        table.due = 0
        table.snapshots[position] = snapshot_key(key)
        self._pool.publish(table.source, snapshot_key(key))

    def fork(self, table: StateTable) -> Fork:
        """A second state, which goes on from this one and leaves it as it is. There must be room."""
        own = self._pool.take_bundle(self._size)
        return Fork(own, StateStep(self._pack(own, table.own)), StateStep(self._pack(own)))

    # Steps

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        return _table_of(sequence).schedule.chunk_end(end)

    def most_drafted(self, sequence: Sequence) -> int:
        return min(MOST_DRAFTED, _table_of(sequence).schedule.most_drafted(len(sequence.tokens)))

    def begin_step(self, step: Step) -> None:
        """Give it the tables of the few sequences that read or write a snapshot."""
        previous = None
        for sequence, start, count in zip(step.sequences, step.starts, step.counts, strict=True):
            table = sequence.allocation.state
            is_drafted = sequence is previous
            if table and start + count >= table.due and not is_drafted:
                step.states[sequence] = self._state_step(table, start, start + count)
            previous = sequence

    def end_step(self, table: StateTable, ended: StateStep, key: bytes | None) -> None:
        """`key` is of the block at whose end the step's snapshot lies. Without it, no snapshot is kept."""
        if ended.snapshot is not None and key and not self._pool.has(snapshot_key(key)):
            self._pool.publish(ended.snapshot, snapshot_key(key))
            if ended.in_answer:
                self._pool.make_provisional(ended.snapshot)
                self._drop_superseded(table)
            table.snapshots[ended.position] = snapshot_key(key)
        self._pool.release([bundle for bundle in (ended.snapshot, ended.source) if bundle is not None])

    def _state_step(self, table: StateTable, start: int, end: int) -> StateStep:
        """The step holds the snapshots. The scheduler waits for it before a preemption, so they never cause one."""
        in_answer = not table.schedule.in_prompt
        position = table.schedule.pop(start, end)
        snapshot = self._pool.take_bundle(self._size) if position and self._pool.available >= self._size else None
        position = 0 if snapshot is None else position
        source = table.source
        table.source = None
        table.due = table.schedule.next_position
        return StateStep(self._pack(table.own, source, snapshot, position), source, snapshot, position, in_answer)

    def _drop_superseded(self, table: StateTable) -> None:
        """Of an answer's earlier snapshots, all but the last milestone's."""
        provisional = [position for position, key in table.snapshots.items() if self._pool.is_provisional(key)]
        milestone = max(filter(table.schedule.is_milestone, provisional), default=0)
        for position in provisional:
            if position != milestone:
                self._pool.release([self._pool.seize(table.snapshots[position])])
        table.snapshots = {position: key for position, key in table.snapshots.items() if self._pool.has(key)}

    def _table(self, own: int, source: int | None = None) -> StateTable:
        return StateTable(own, self._pack(own), SnapshotSchedule(self._layout.block_size), source)

    def _pack(self, own: int, source: int | None = None, snapshot: int | None = None, position: int = 0) -> list[bytes]:
        """A table for each state group."""
        size = self._layout.state_blocks
        bundles = [[] if bundle is None else self._pool.members(bundle) for bundle in (own, source, snapshot)]
        tables = []
        for at in range(0, self._size, size):
            owns, sources, snapshots = (blocks[at : at + size] for blocks in bundles)
            tables.append(pack_state_table(owns, sources, snapshots, position))
        return tables


def _table_of(sequence: Sequence) -> StateTable:
    assert sequence.allocation.state, "a running sequence has a state"
    return sequence.allocation.state
