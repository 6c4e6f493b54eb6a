"""The KV cache manager: it gives sequences their blocks in every cache group, and keeps the prefix cache.

It has no tensors. Whoever calls it sees to it that no block is given up while a step or a copy still writes to it.
"""

from collections.abc import Callable

from batonserve.engine.cache.allocation import NO_BLOCK, BlockTable
from batonserve.engine.cache.block_pool import BlockPool
from batonserve.engine.cache.keys import KEY_BYTES, extend_keys, group_key, is_snapshot_key, salted_key
from batonserve.engine.cache.layout import CacheLayout
from batonserve.engine.cache.snapshot_schedule import SnapshotSchedule
from batonserve.engine.cache.states import StateCache
from batonserve.engine.sequence import GeneratingSequence, Sequence, State
from batonserve.engine.step import Step


class KVCacheManager:
    def __init__(self, layout: CacheLayout, blocks: int, root: bytes | None = None, swap_slots: int = 0) -> None:
        """Keys start from `root`. Without one, prefixes are not cached."""
        self.layout = layout
        self.pool = BlockPool(blocks)
        self.swap_pool = BlockPool(swap_slots)
        """The books of the prefix cache's second tier, in host memory."""
        self.states = StateCache(layout, self.pool, self.swap_pool) if layout.state_groups else None
        self._root = root
        self._block_size = layout.block_size
        self._groups = range(len(layout.groups))

    # How much is cached?

    def cached_tokens(self, sequence: Sequence) -> int:
        """Its longest prefix from which it could go on, out of either tier."""
        return self._longest_hit(sequence, self._is_cached)

    def resident_tokens(self, sequence: Sequence) -> int:
        """The same, without the swap space."""
        return self._longest_hit(sequence, self.pool.has)

    def forget(self, root: bytes | None = None) -> None:
        """Drop the prefix cache. With a `root`, keys start from that from now on."""
        if root and self._root is not None:
            self._root = root
        self.pool.forget()
        self.swap_pool.forget()

    def take_changes(self) -> dict[bytes, bool]:
        """For the first group's keys and the snapshots' that have come or gone, whether a tier has them now."""
        changed = self.pool.take_changes() | self.swap_pool.take_changes()
        return {key: self._is_cached(key) for key in changed if len(key) == KEY_BYTES or is_snapshot_key(key)}

    # Is there room?

    def allocate(self, sequence: Sequence) -> int | None:
        """Give it blocks, cached ones where there are any. Gives the tokens that are cached, or None without room.

        If more is offered from elsewhere, it gets the blocks that it needs to go on from there.
        """
        hit = self.cached_tokens(sequence)
        start = max(hit, sequence.offered)
        keys = self._keys(sequence, start)
        firsts = [self.layout.first_block(group, start) for group in self._groups]
        found = [self._cached_run(group, keys[first:]) for group, first in enumerate(firsts)]
        ends = [self.layout.table_end(group, first, len(sequence.tokens)) for group, first in enumerate(firsts)]
        shared = [block for run in found for block in map(self.pool.find, run) if block is not None]
        fresh = sum(ends) - sum(firsts) - len(shared)
        if not self._try_hold(sequence, shared, fresh, start, keys[-1] if keys and start == hit else None):
            return None
        sequence.allocation.tables = [
            self._new_table(sequence, first, run, end) for first, run, end in zip(firsts, found, ends, strict=True)
        ]
        self._measure(sequence, start)
        if self.states and not sequence.is_under_way:  # or the hit may be in its own answer
            self.states.demote_passed(self._keys(sequence, hit))
        return hit

    def lacking(self, sequence: Sequence, tokens: int) -> int:
        """The blocks that `extend` would take."""
        return sum(self._lacking_by_group(sequence, tokens))

    def extend(self, sequence: Sequence, tokens: int) -> None:
        """Make room for this many tokens, or as many of them as a window holds at once."""
        allocation = sequence.allocation
        for table, count in zip(allocation.tables, self._lacking_by_group(sequence, tokens), strict=True):
            table.blocks.extend(self.pool.take(count))
        allocation.capacity = min(len(table.blocks) for table in allocation.tables) * self._block_size

    def try_extend(self, sequence: Sequence, tokens: int, spare: int = 0) -> bool:
        """Only if `spare` blocks are then left."""
        lacking = self.lacking(sequence, tokens)
        if lacking and lacking + spare > self.pool.available:
            return False
        self.extend(sequence, tokens)
        return True

    # What has become of a sequence's blocks

    def settle(self, sequence: Sequence, length: int) -> None:
        """The KV of this many tokens is written, and no earlier token will be computed again."""
        allocation = sequence.allocation
        if length < allocation.next_boundary:
            return
        whole = length // self._block_size
        allocation.next_boundary = (whole + 1) * self._block_size
        self._publish(sequence, [whole] * len(allocation.tables))
        for group, table in enumerate(allocation.tables):
            self._give_up(table, self.layout.first_block(group, length))
        if allocation.capacity < len(sequence.tokens):  # before another sequence can take what was given up
            self.try_extend(sequence, len(sequence.tokens))

    def filled(self, sequence: Sequence, length: int) -> None:
        """The KV of this many tokens has been read into its blocks."""
        self._publish(sequence, [length // self._block_size] * len(self._groups))
        self._keep_state(sequence)

    def end_step(self, step: Step) -> None:
        """Take in the snapshots that it has written, and give up those that it has read."""
        for sequence, ended in step.states.items():
            assert self.states and sequence.allocation.state
            keys = [] if sequence.state is State.DONE else self._keys(sequence, ended.position)
            self.states.end_step(sequence.allocation.state, ended, keys[-1] if keys else None)

    def restore_pairs(self, sequence: Sequence) -> list[tuple[int, int]]:
        """Each block that it awaits from the swap space, with its slot there."""
        allocation = sequence.allocation
        of_state = self.states.restore_pairs(allocation.state) if self.states and allocation.state else []
        return allocation.restores + of_state

    def restored(self, sequence: Sequence) -> None:
        """Its blocks from the swap space have been copied."""
        allocation = sequence.allocation
        self.swap_pool.release([slot for _, slot in allocation.restores])
        allocation.restores = []
        self._publish(sequence, [table.cached for table in allocation.tables])
        if allocation.state and allocation.state.slot is not None:
            self.swap_pool.release([allocation.state.slot])
            allocation.state.slot = None
            self._keep_state(sequence)

    def holds(self, sequence: Sequence, length: int) -> bool:
        """Whether it could still go on from an earlier length, or its windows or its state have moved too far."""
        state = sequence.allocation.state
        if state and (length != sequence.computed or state.source is not None):
            return False
        tables = enumerate(sequence.allocation.tables)
        return all(table.first <= self.layout.first_block(group, length) for group, table in tables)

    def share(self, owner: Sequence, heir: Sequence, length: int) -> None:
        """Let `heir` hold what is live of the owner's first tokens, a partly filled block included."""
        for group, table in enumerate(owner.allocation.tables):
            live = self.layout.live_blocks(group, length)
            blocks = table.blocks[live.start : live.stop].tolist()
            self.pool.share(blocks)
            heir.allocation.tables.append(BlockTable.starting_at(live.start, blocks))
        if self.states and owner.allocation.state:
            heir.allocation.state = self.states.share(owner.allocation.state)
        self._measure(heir, length)

    def live_blocks(self, sequence: Sequence) -> list[list[int]]:
        """By group, those that a reader of all its tokens needs, as far as it holds them yet."""
        length = len(sequence.tokens)
        tables = enumerate(sequence.allocation.tables)
        return [table.blocks[self.layout.first_block(group, length) :].tolist() for group, table in tables]

    def state_blocks(self, sequence: Sequence) -> list[int]:
        state = sequence.allocation.state
        return self.pool.members(state.own) if state else []

    def free(self, sequence: Sequence) -> None:
        allocation = sequence.allocation
        if self.states and allocation.state:
            self.states.close(allocation.state)
            allocation.state = None
            self._trade_duplicates(sequence)
        for table in reversed(allocation.tables):
            self.pool.release(table.held)
        allocation.tables = []
        allocation.capacity = 0

    def demote(self, tables: list[list[int]]) -> None:
        """Make these blocks, which have been freed, the next to be evicted, with the snapshots that need them."""
        for blocks in tables:
            keys = self.pool.demote(blocks)
            if self.states:
                self.states.demote(keys)

    def _is_cached(self, key: bytes) -> bool:
        return self.pool.has(key) or self.swap_pool.has(key)

    def _longest_hit(self, sequence: Sequence, has: Callable[[bytes], bool]) -> int:
        keys = self._keys(sequence, sequence.reusable)
        blocks = self._attention_hit(keys, len(keys), has)
        while self.states and (at_snapshot := self.states.latest(keys, blocks, has)) < blocks:
            blocks = self._attention_hit(keys, at_snapshot, has)
        return blocks * self._block_size

    def _attention_hit(self, keys: list[bytes], blocks: int, has: Callable[[bytes], bool]) -> int:
        """Of up to so many blocks. A group that shortens it moves the others' windows, so all are asked again."""
        agreeing = 0
        group = 0
        while agreeing < len(self._groups):
            usable = self._usable_blocks(group, keys, blocks, has)
            agreeing = agreeing + 1 if usable == blocks else 1
            blocks = usable
            group = (group + 1) % len(self._groups)
        return blocks

    def _usable_blocks(self, group: int, keys: list[bytes], most: int, has: Callable[[bytes], bool]) -> int:
        """The longest prefix, of up to `most` blocks, whose live blocks this group has all cached."""
        end = checked = most  # those from `checked` to `end` are cached
        while (first := self.layout.first_block(group, end * self._block_size)) < checked:
            end = next((index for index in range(first, checked) if not has(group_key(keys[index], group))), end)
            checked = first
        return end

    def _cached_run(self, group: int, keys: list[bytes]) -> list[bytes]:
        """The group's own keys for the leading ones that are cached."""
        run = []
        for key in keys:
            own = group_key(key, group)
            if not self._is_cached(own):
                break
            run.append(own)
        return run

    def _try_hold(self, sequence: Sequence, shared: list[int], fresh: int, start: int, hit: bytes | None) -> bool:
        """The `shared` blocks and its state, if `fresh` ones are then left. `hit` is the key that it goes on from."""
        needed = fresh + self.pool.count_unheld(shared)
        states = self.states if sequence.tokens else None
        computes = start < len(sequence.tokens)
        if not (states.has_room(hit, computes, needed) if states else needed <= self.pool.available):
            return False
        self.pool.share(shared)
        if states:
            schedule = self._snapshot_schedule(sequence, start)
            sequence.allocation.state = states.open(hit, computes, fresh)
            sequence.allocation.state.schedule = schedule
        return True

    def _new_table(self, sequence: Sequence, first: int, cached: list[bytes], end: int) -> BlockTable:
        """The pool's blocks among the `cached` must be held already."""
        table = BlockTable.starting_at(first, [])
        for key in cached:
            block = self.pool.find(key)
            if block is None:
                (block,) = self.pool.take(1)
                sequence.allocation.restores.append((block, self.swap_pool.hold(key)))
            elif table.published == len(table.blocks):
                table.published += 1
            table.blocks.append(block)
        table.cached = len(table.blocks)
        table.blocks.extend(self.pool.take(end - table.cached))
        return table

    def _snapshot_schedule(self, sequence: Sequence, start: int) -> SnapshotSchedule:
        if self._root is None:
            return SnapshotSchedule(self._block_size)
        keys = self._keys(sequence, sequence.reusable)
        seen_here = self._attention_hit(keys, len(keys), self._is_cached) * self._block_size
        shared = max(seen_here, min(sequence.shared, sequence.reusable))
        generates = isinstance(sequence, GeneratingSequence)
        return SnapshotSchedule.of(self._block_size, start, shared, len(sequence.tokens), generates)

    def _keep_state(self, sequence: Sequence) -> None:
        """After a copy into its own, which is of use to others if it lies at the end of a block."""
        allocation = sequence.allocation
        start = allocation.start
        if self.states and allocation.state and start % self._block_size == 0 and start < len(sequence.tokens):
            keys = self._keys(sequence, start)
            if keys:
                self.states.keep(allocation.state, start, keys[-1])

    def _trade_duplicates(self, sequence: Sequence) -> None:
        """For want of a snapshot it may have computed blocks that were cached. Those are the ones to count as used.

        Where one has been evicted since, its own fills the gap.
        """
        keys = sequence.allocation.keys
        for group, table in enumerate(sequence.allocation.tables):
            for index in range(max(table.cached, table.first), min(table.published, len(keys))):
                own = table.blocks[index]
                cached = self.pool.find(group_key(keys[index], group))
                if cached is None:
                    self._publish_block(own, keys, index, group)
                elif cached != own:
                    self.pool.share([cached])
                    self.pool.release([own])
                    table.blocks[index] = cached

    def _measure(self, sequence: Sequence, start: int) -> None:
        allocation = sequence.allocation
        allocation.start = start
        allocation.capacity = min(len(table.blocks) for table in allocation.tables) * self._block_size
        allocation.next_boundary = (start // self._block_size + 1) * self._block_size

    def _lacking_by_group(self, sequence: Sequence, tokens: int) -> list[int]:
        tables = enumerate(sequence.allocation.tables)
        return [max(self.layout.table_end(g, table.first, tokens) - len(table.blocks), 0) for g, table in tables]

    def _give_up(self, table: BlockTable, first: int) -> None:
        """One by one, since of a window's blocks the earliest is the least likely to be wanted again."""
        for index in range(table.first, first):
            self.pool.release([table.blocks[index]])
            table.blocks[index] = NO_BLOCK
        table.first = max(first, table.first)

    def _publish(self, sequence: Sequence, ends: list[int]) -> None:
        keys = self._keys(sequence, max(ends) * self._block_size)
        for group, (table, end) in enumerate(zip(sequence.allocation.tables, ends, strict=True)):
            for index in range(table.published, min(end, len(keys))):
                self._publish_block(table.blocks[index], keys, index, group)
            table.published = end

    def _publish_block(self, block: int, keys: list[bytes], index: int, group: int) -> None:
        parent = group_key(keys[index - 1], group) if index else b""
        self.pool.publish(block, group_key(keys[index], group), parent)

    def _keys(self, sequence: Sequence, length: int) -> list[bytes]:
        """Of the full blocks among its first tokens."""
        if self._root is None:
            return []
        keys = sequence.allocation.keys
        root = b"" if keys else salted_key(self._root, sequence.cache_salt, sequence.adapter)
        extend_keys(keys, root, sequence.tokens, length, self._block_size, sequence.images)
        return keys[: length // self._block_size]
