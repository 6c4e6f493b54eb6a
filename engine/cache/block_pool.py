"""A pool of blocks: who holds which, and which of them remember a prefix."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence


class _Queue(OrderedDict[int, float]):
    """Cached blocks that nobody holds, each with the time of its last use. The first is the next to be evicted."""

    followers = 0
    """The blocks of its bundles after the first."""

    @property
    def blocks(self) -> int:
        return len(self) + self.followers


class BlockPool:
    """Every block is held, cached but unheld, or free. All operations take constant time per block.

    A *bundle* is several blocks that are held, cached and evicted as one, under the number of the first.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.now = 0.0
        """Its owner keeps this current, if it asks for ages."""
        self.old_age = math.inf
        self.old_hits = 0
        """The blocks that were held again after they had been unused for longer than `old_age`."""
        self._holders = [0] * total
        self._evictions = [0] * total
        self._free = list(reversed(range(total)))
        # Spare copies are evicted first. Then come the least recently used, of which the cold are ahead of the warm.
        self._spare = _Queue()
        self._cold = _Queue()
        self._warm = _Queue()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._parents: dict[int, bytes] = {}  # block: the key before its own
        self._children: dict[bytes, int] = {}  # key: the cached blocks that follow it
        self._changed: set[bytes] = set()
        self._followers: dict[int, list[int]] = {}  # bundle: its blocks after the first
        self._provisional: set[int] = set()

    @property
    def available(self) -> int:
        spare, cold, warm = self._spare, self._cold, self._warm
        return len(self._free) + len(spare) + len(cold) + len(warm) + spare.followers + cold.followers + warm.followers

    @property
    def held(self) -> int:
        return self.total - self.available

    @property
    def disposable(self) -> int:
        """The blocks that can be taken without any loss: the free and the spare."""
        return len(self._free) + self._spare.blocks

    def has(self, key: bytes) -> bool:
        return key in self._by_key

    def keeps(self, key: bytes) -> bool:
        """Whether it has this key, and not just as a spare copy."""
        return key in self._by_key and self._by_key[key] not in self._spare

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def branches(self, key: bytes) -> bool:
        """Whether several cached blocks follow this one."""
        return self._children.get(key, 0) > 1

    def leads_elsewhere(self, key: bytes, following: bytes | None) -> bool:
        """Whether a cached block other than the `following` one comes after this one."""
        return self._children.get(key, 0) > (following in self._by_key)

    def age(self, ahead: int) -> float:
        """For how long the block has been unused that would be evicted after so many were taken.

        Infinite if that one is free or spare, and 0 if it is held. A bundle in the queue counts as one block.
        """
        ahead -= self.disposable
        if ahead < 0:
            return math.inf
        times = itertools.chain(self._cold.values(), self._warm.values())
        return self.now - next(itertools.islice(times, ahead, None), self.now)

    def evictions(self, block: int) -> int:
        """While this stays the same, a cached block keeps its contents."""
        return self._evictions[block]

    def members(self, block: int) -> list[int]:
        """A bundle's blocks, or the block alone."""
        return [block, *self._followers.get(block, ())]

    def idle_blocks(self, bundle: int) -> int:
        """By how many fewer are available once it is held."""
        return 0 if self._holders[bundle] else len(self.members(bundle))

    def count_unheld(self, blocks: list[int]) -> int:
        return sum(not self._holders[block] for block in blocks)

    def share(self, blocks: Sequence[int]) -> None:
        """Hold blocks that are cached or held."""
        for block in blocks:
            if not self._holders[block]:
                queue = self._queue_of(block)
                last_use = self._leave(queue, block)
                if queue is self._spare:
                    self._note_change(self._keys[block])
                elif self.now - last_use > self.old_age:
                    self.old_hits += len(self.members(block))
            self._provisional.discard(block)
            self._holders[block] += 1

    def hold(self, key: bytes) -> int:
        block = self._by_key[key]
        self.share([block])
        return block

    def take(self, count: int) -> list[int]:
        """Hold blocks to write to."""
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def take_bundle(self, count: int) -> int:
        first, *followers = self.take(count)
        self._followers[first] = followers
        return first

    def seize(self, key: bytes) -> int:
        """Take a block or a bundle out of the prefix cache, to write to it. Nobody else may hold it."""
        block = self.hold(key)
        self._uncache(block)
        return block

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix is useless without its start, so its end is evicted first
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._keys:
                    self._warm[block] = self.now
                else:
                    self._free.append(block)
                if block in self._followers:
                    self._release_followers(block)

    def publish(self, block: int, key: bytes, parent: bytes = b"") -> None:
        """Offer a held block, whose KV is complete, to later sequences."""
        if key not in self._by_key:
            self._by_key[key] = block
            self._keys[block] = key
            self._parents[block] = parent
            self._children[parent] = self._children.get(parent, 0) + 1
            self._note_change(key)

    def make_provisional(self, bundle: int) -> None:
        """It is likely to be dropped soon, so it is not worth saving. That lasts until it is next held."""
        self._provisional.add(bundle)

    def is_provisional(self, key: bytes) -> bool:
        return self._by_key.get(key) in self._provisional

    def make_spare(self, keys: Iterable[bytes]) -> None:
        """Another worker has these too. Until they are next held they go before all others, and are not saved."""
        for key in filter(self.keeps, keys):
            block = self._by_key[key]
            if not self._holders[block]:
                self._note_change(key)
                self._join(self._spare, block, self._leave(self._queue_of(block), block))

    def demote(self, blocks: Sequence[int]) -> list[bytes]:
        """Make a prefix the next to go, from its end back to where it is held or another branches off.

        Gives the keys of that part.
        """
        tail: list[int] = []
        for block in reversed(blocks):
            if block not in self._warm or self._children.get(self._keys[block], 0) > bool(tail):
                break
            tail.append(block)
        for block in reversed(tail):
            self._warm[block] = next(iter(self._warm.values()))  # so that ages fall along the queue
            self._warm.move_to_end(block, last=False)
        return [self._keys[block] for block in tail]

    def cool(self, reserve: int, most: int) -> list[tuple[int, bytes]]:
        """The cached blocks that have newly come among the next `reserve` to be taken, with their keys.

        A bundle may take them past `most`. Provisional ones are left out.
        """
        cooled = []
        while most > 0 and self._warm and self.disposable + self._cold.blocks < reserve:
            block = next(iter(self._warm))
            self._join(self._cold, block, self._leave(self._warm, block))
            if block not in self._provisional:
                cooled.append((block, self._keys[block]))
                most -= len(self.members(block))
        return cooled

    def forget(self) -> None:
        """Drop the prefix cache."""
        while self._spare:
            self._free.append(self._evict())
        for queue in (self._cold, self._warm):
            for block in queue:
                self._free += [block, *self._followers.pop(block, ())]
            queue.clear()
            queue.followers = 0
        self._provisional.clear()
        for block in list(self._keys):
            self._uncache(block)

    def take_changes(self) -> set[bytes]:
        """The keys that it has come or ceased to keep since the last call."""
        changed = self._changed
        self._changed = set()
        return changed

    def _evict(self) -> int:
        queue = self._spare or self._cold or self._warm
        block, _ = queue.popitem(last=False)
        if block in self._followers:
            followers = self._followers.pop(block)
            queue.followers -= len(followers)
            self._free += followers
            self._provisional.discard(block)
        if queue is self._spare:  # it was told as gone when it became spare, so this cancels the second telling
            self._note_change(self._keys[block])
        self._uncache(block)
        return block

    def _queue_of(self, block: int) -> _Queue:
        """Of a cached block that nobody holds."""
        if block in self._warm:
            return self._warm
        return self._cold if block in self._cold else self._spare

    def _join(self, queue: _Queue, block: int, last_use: float) -> None:
        queue[block] = last_use
        queue.followers += len(self._followers.get(block, ()))

    def _leave(self, queue: _Queue, block: int) -> float:
        """Gives the time of its last use."""
        queue.followers -= len(self._followers.get(block, ()))
        return queue.pop(block)

    def _release_followers(self, bundle: int) -> None:
        if bundle in self._keys:
            self._warm.followers += len(self._followers[bundle])
        else:
            self._free += self._followers.pop(bundle)

    def _uncache(self, block: int) -> None:
        key = self._keys.pop(block)
        del self._by_key[key]
        parent = self._parents.pop(block)
        self._children[parent] -= 1
        if not self._children[parent]:
            del self._children[parent]
        self._evictions[block] += 1
        self._note_change(key)

    def _note_change(self, key: bytes) -> None:
        """A key that comes and goes has not changed. So the set stays small even if nobody takes it."""
        self._changed ^= {key}
