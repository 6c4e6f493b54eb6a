"""The KV cache manager: it gives sequences their blocks in every cache group, and keeps the prefix cache.

It has no tensors. Whoever calls it sees to it that no block is given up while a step or a copy still writes to it.
"""

from collections.abc import Collection

from batonserve.engine.cache.allocation import NO_BLOCK, Allocation, BlockTable, Use
from batonserve.engine.cache.block_pool import BlockPool
from batonserve.engine.cache.hits import Has, attention_hit, longest_hit
from batonserve.engine.cache.keys import KEY_BYTES, extend_keys, group_key, is_snapshot_key, salted_key, snapshot_key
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
        self.has_disk = False
        """While the disk cache is open."""
        self._root = root
        self._block_size = layout.block_size
        self._groups = range(len(layout.groups))
        self._uses: list[Use] = []

    # How much is cached?

    def cached_tokens(self, sequence: Sequence) -> int:
        """Its longest prefix from which it could go on, out of any tier. Of the disk, what has been found counts."""
        return longest_hit(self.layout, self.reusable_keys(sequence), self._within_reach(sequence))

    def resident_tokens(self, sequence: Sequence) -> int:
        """The same, in the pool alone."""
        return longest_hit(self.layout, self.reusable_keys(sequence), self.pool.has)

    def is_cached(self, key: bytes) -> bool:
        """In the pool or the swap space."""
        return self.pool.has(key) or self.swap_pool.has(key)

    def reusable_keys(self, sequence: Sequence) -> list[bytes]:
        return self.keys(sequence, sequence.reusable)

    def awaits_search(self, sequence: Sequence, start: int) -> bool:
        """Whether the disk could take it beyond `start`, and has not been asked yet."""
        if not (self.has_disk and sequence.uses_cache) or sequence.allocation.on_disk is not None:
            return False
        return start < sequence.reusable - sequence.reusable % self._block_size

    def forget(self, root: bytes | None = None) -> None:
        """Drop the prefix cache. With a `root`, keys start from that from now on."""
        if root and self._root is not None:
            self._root = root
        self.pool.forget()
        self.swap_pool.forget()

    def take_changes(self) -> dict[bytes, bool]:
        """For the first group's keys and the snapshots' that have come or gone, whether a tier has them now."""
        changed = self.pool.take_changes() | self.swap_pool.take_changes()
        listed = (key for key in changed if len(key) == KEY_BYTES or is_snapshot_key(key))
        return {key: self.pool.keeps(key) or self.swap_pool.keeps(key) for key in listed}

    def take_uses(self) -> list[Use]:
        """Since the last call, for the disk cache to write."""
        uses = self._uses
        self._uses = []
        return uses

    # Is there room?

    def allocate(self, sequence: Sequence, spare: int = 0) -> int | None:
        """Give it blocks, cached ones where there are any. Gives the tokens that are cached, or None without room.

        If more is offered from elsewhere, it gets the blocks that it needs to go on from there. It gets none while
        it awaits a search of the disk, or unless `spare` blocks are left.
        """
        allocation = sequence.allocation
        hit = longest_hit(self.layout, self.reusable_keys(sequence), self.is_cached)
        start = start_without_disk = max(hit, sequence.offered)
        if self.awaits_search(sequence, start):
            return None
        has: Has = self.is_cached
        if allocation.on_disk and (with_disk := self.cached_tokens(sequence)) > start:
            hit = start = with_disk
            has = self._within_reach(sequence)
        keys = self.keys(sequence, start)
        firsts = [self.layout.first_block(group, start) for group in self._groups]
        found = [self._cached_run(group, keys[first:], has) for group, first in enumerate(firsts)]
        ends = [self.layout.table_end(group, first, len(sequence.tokens)) for group, first in enumerate(firsts)]
        shared = [block for run in found for block in map(self.pool.find, run) if block is not None]
        fresh = sum(ends) - sum(firsts) - len(shared)
        if not self._try_hold(sequence, shared, fresh + spare, start, keys[-1] if keys and start == hit else None):
            return None
        allocation.tables = [
            self._new_table(sequence, first, run, end) for first, run, end in zip(firsts, found, ends, strict=True)
        ]
        self._measure(sequence, start)
        allocation.on_disk = None
        allocation.start_without_disk = start_without_disk
        allocation.used_ns = 0
        for group, table in enumerate(allocation.tables):
            self._note_blocks(allocation, group, range(table.first, table.published))
        if self.states and not sequence.is_under_way:  # or the hit may be in its own answer
            self.states.demote_passed(self.keys(sequence, hit))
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
            keys = [] if sequence.state is State.DONE else self.keys(sequence, ended.position)
            self.states.end_step(sequence.allocation.state, ended, keys[-1] if keys else None)
            if keys and not ended.in_answer:  # most of an answer's are soon superseded
                self._note_snapshot(sequence.allocation, snapshot_key(keys[-1]), ended.position)

    def restore_pairs(self, sequence: Sequence) -> list[tuple[int, int]]:
        """Each block that it awaits from the swap space, with its slot there."""
        allocation = sequence.allocation
        of_state = self.states.restore_pairs(allocation.state) if self.states and allocation.state else []
        return allocation.restores + of_state

    def loaded(self, sequence: Sequence, unread: Collection[bytes]) -> None:
        """The disk has filled its blocks, but for those of the `unread` keys. With any such, it must start again."""
        allocation = sequence.allocation
        if any(is_snapshot_key(key) and key not in unread for key in allocation.loads):
            self._keep_state(sequence)
        empty = {allocation.loads[key][0] for key in unread}
        allocation.loads = {}
        if empty:
            allocation.on_disk = frozenset()
            for table in allocation.tables:
                holes = (index for index in range(table.first, table.cached) if table.blocks[index] in empty)
                table.cached = next(holes, table.cached)

    def restored(self, sequence: Sequence) -> None:
        """Its blocks from the swap space and the disk have been copied."""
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
            for position, key in allocation.state.snapshots.items():
                self._note_snapshot(allocation, key, position)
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

    def _within_reach(self, sequence: Sequence) -> Has:
        on_disk = sequence.allocation.on_disk
        return (lambda key: key in on_disk or self.is_cached(key)) if on_disk else self.is_cached

    def _cached_run(self, group: int, keys: list[bytes], has: Has) -> list[bytes]:
        """The group's own keys for the leading ones that are cached."""
        run = []
        for key in keys:
            own = group_key(key, group)
            if not has(own):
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
            self._open_state(states, sequence, start, hit, fresh)
        return True

    def _open_state(self, states: StateCache, sequence: Sequence, start: int, hit: bytes | None, fresh: int) -> None:
        allocation = sequence.allocation
        schedule = self._snapshot_schedule(sequence, start)
        in_memory = hit and self.is_cached(snapshot_key(hit))
        allocation.state = states.open(hit, start < len(sequence.tokens), fresh)
        allocation.state.schedule = schedule
        if hit and in_memory:
            self._note_snapshot(allocation, snapshot_key(hit), start)
        elif hit:
            allocation.loads[snapshot_key(hit)] = self.pool.members(allocation.state.own)

    def _new_table(self, sequence: Sequence, first: int, cached: list[bytes], end: int) -> BlockTable:
        """The pool's blocks among the `cached` must be held already."""
        table = BlockTable.starting_at(first, [])
        for key in cached:
            block = self.pool.find(key)
            if block is None:
                (block,) = self.pool.take(1)
                if self.swap_pool.has(key):
                    sequence.allocation.restores.append((block, self.swap_pool.hold(key)))
                else:
                    sequence.allocation.loads[key] = [block]
            elif table.published == len(table.blocks):
                table.published += 1
            table.blocks.append(block)
        table.cached = len(table.blocks)
        table.blocks.extend(self.pool.take(end - table.cached))
        return table

    def _snapshot_schedule(self, sequence: Sequence, start: int) -> SnapshotSchedule:
        if self._root is None or not sequence.uses_cache:
            return SnapshotSchedule(self._block_size)
        keys = self.reusable_keys(sequence)
        seen_here = attention_hit(self.layout, keys, len(keys), self._within_reach(sequence)) * self._block_size
        shared = max(seen_here, min(sequence.shared, sequence.reusable))
        generates = isinstance(sequence, GeneratingSequence)
        return SnapshotSchedule.of(self._block_size, start, shared, len(sequence.tokens), generates)

    def _keep_state(self, sequence: Sequence) -> None:
        """After a copy into its own, which is of use to others if it lies at the end of a block."""
        allocation = sequence.allocation
        start = allocation.start
        if self.states and allocation.state and start % self._block_size == 0 and start < len(sequence.tokens):
            keys = self.keys(sequence, start)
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
        keys = self.keys(sequence, max(ends) * self._block_size)
        for group, (table, end) in enumerate(zip(sequence.allocation.tables, ends, strict=True)):
            fresh = range(table.published, min(end, len(keys)))
            for index in fresh:
                self._publish_block(table.blocks[index], keys, index, group)
            self._note_blocks(sequence.allocation, group, fresh)
            table.published = end

    def _publish_block(self, block: int, keys: list[bytes], index: int, group: int) -> None:
        parent = group_key(keys[index - 1], group) if index else b""
        self.pool.publish(block, group_key(keys[index], group), parent)

    def _note_blocks(self, allocation: Allocation, group: int, indices: range) -> None:
        if self.has_disk:
            self._uses += (Use(allocation, group_key(allocation.keys[index], group), index) for index in indices)

    def _note_snapshot(self, allocation: Allocation, key: bytes, position: int) -> None:
        if self.has_disk:
            self._uses.append(Use(allocation, key, position // self._block_size))

    def keys(self, sequence: Sequence, length: int) -> list[bytes]:
        """Of the full blocks among its first tokens."""
        if self._root is None or not sequence.uses_cache:
            return []
        keys = sequence.allocation.keys
        root = b"" if keys else salted_key(self._root, sequence.cache_salt, sequence.adapter)
        extend_keys(keys, root, sequence.tokens, length, self._block_size, sequence.images)
        return keys[: length // self._block_size]
