"""The KV cache manager: it gives sequences their blocks in every cache group, and keeps the prefix cache.

It has no tensors. Whoever calls it sees to it that no block is given up while a step or a copy still writes to it.
"""

from collections.abc import Callable

from batonserve.engine.cache.allocation import NO_BLOCK, BlockTable
from batonserve.engine.cache.block_pool import BlockPool
from batonserve.engine.cache.keys import KEY_BYTES, extend_keys, group_key, salted_key
from batonserve.engine.cache.layout import CacheLayout
from batonserve.engine.sequence import Sequence


class KVCacheManager:
    def __init__(self, layout: CacheLayout, blocks: int, root: bytes | None = None, swap_slots: int = 0) -> None:
        """Keys start from `root`. Without one, prefixes are not cached."""
        self.layout = layout
        self.pool = BlockPool(blocks)
        self.swap_pool = BlockPool(swap_slots)
        """The books of the prefix cache's second tier, in host memory."""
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
        """For the first group's keys that have come or gone since the last call, whether a tier has them now."""
        changed = self.pool.take_changes() | self.swap_pool.take_changes()
        return {key: self._is_cached(key) for key in changed if len(key) == KEY_BYTES}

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
        if not self.pool.can_take(shared, fresh):
            return None
        self.pool.share(shared)
        sequence.allocation.tables = [
            self._new_table(sequence, first, run, end) for first, run, end in zip(firsts, found, ends, strict=True)
        ]
        self._measure(sequence, start)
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

    def restored(self, sequence: Sequence) -> None:
        """Its blocks from the swap space have been copied."""
        allocation = sequence.allocation
        self.swap_pool.release([slot for _, slot in allocation.restores])
        allocation.restores = []
        self._publish(sequence, [table.cached for table in allocation.tables])

    def holds(self, sequence: Sequence, length: int) -> bool:
        """Whether it could still go on from an earlier length, or its windows have moved too far."""
        tables = enumerate(sequence.allocation.tables)
        return all(table.first <= self.layout.first_block(group, length) for group, table in tables)

    def share(self, owner: Sequence, heir: Sequence, length: int) -> None:
        """Let `heir` hold what is live of the owner's first tokens, a partly filled block included."""
        for group, table in enumerate(owner.allocation.tables):
            live = self.layout.live_blocks(group, length)
            blocks = table.blocks[live.start : live.stop].tolist()
            self.pool.share(blocks)
            heir.allocation.tables.append(BlockTable.starting_at(live.start, blocks))
        self._measure(heir, length)

    def live_blocks(self, sequence: Sequence) -> list[list[int]]:
        """By group, those that a reader of all its tokens needs, as far as it holds them yet."""
        length = len(sequence.tokens)
        tables = enumerate(sequence.allocation.tables)
        return [table.blocks[self.layout.first_block(group, length) :].tolist() for group, table in tables]

    def free(self, sequence: Sequence) -> None:
        allocation = sequence.allocation
        for table in reversed(allocation.tables):
            self.pool.release(table.held)
        allocation.tables = []
        allocation.capacity = 0

    def demote(self, tables: list[list[int]]) -> None:
        """Make these blocks, which have been freed, the next to be evicted."""
        for blocks in tables:
            self.pool.demote(blocks)

    def _is_cached(self, key: bytes) -> bool:
        return self.pool.has(key) or self.swap_pool.has(key)

    def _longest_hit(self, sequence: Sequence, has: Callable[[bytes], bool]) -> int:
        """A group that shortens the hit moves the others' windows, so they are asked until all agree."""
        keys = self._keys(sequence, sequence.reusable)
        blocks = len(keys)
        agreeing = 0
        group = 0
        while agreeing < len(self._groups):
            usable = self._usable_blocks(group, keys, blocks, has)
            agreeing = agreeing + 1 if usable == blocks else 1
            blocks = usable
            group = (group + 1) % len(self._groups)
        return blocks * self._block_size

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
                parent = group_key(keys[index - 1], group) if index else b""
                self.pool.publish(table.blocks[index], group_key(keys[index], group), parent)
            table.published = end

    def _keys(self, sequence: Sequence, length: int) -> list[bytes]:
        """Of the full blocks among its first tokens."""
        if self._root is None:
            return []
        keys = sequence.allocation.keys
        root = b"" if keys else salted_key(self._root, sequence.cache_salt, sequence.adapter)
        extend_keys(keys, root, sequence.tokens, length, self._block_size, sequence.images)
        return keys[: length // self._block_size]
