"""A pool of blocks: who holds which, and which of them remember a prefix."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    """Every block is held, cached but unheld, or free. All operations take constant time per block.

    A *bundle* is several blocks that are held, cached and evicted as one, under the number of the first.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._evictions = [0] * total
        self._free = list(reversed(range(total)))
        # Cached blocks that nobody holds, least recently used first. The cold ones come before all the warm.
        self._cold: OrderedDict[int, None] = OrderedDict()
        self._warm: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._parents: dict[int, bytes] = {}  # block: the key before its own
        self._children: dict[bytes, int] = {}  # key: the cached blocks that follow it
        self._changed: set[bytes] = set()
        self._followers: dict[int, list[int]] = {}  # bundle: its blocks after the first
        self._cold_followers = 0
        self._warm_followers = 0
        self._provisional: set[int] = set()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cold) + len(self._warm) + self._cold_followers + self._warm_followers

    @property
    def held(self) -> int:
        return self.total - self.available

    def has(self, key: bytes) -> bool:
        return key in self._by_key

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def branches(self, key: bytes) -> bool:
        """Whether several cached blocks follow this one."""
        return self._children.get(key, 0) > 1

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
            if block in self._followers:
                self._count_followers(block, -1)
                self._provisional.discard(block)
            self._cold.pop(block, None)
            self._warm.pop(block, None)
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
                    self._warm[block] = None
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
            self._warm.move_to_end(block, last=False)
        return [self._keys[block] for block in tail]

    def cool(self, reserve: int, most: int) -> list[tuple[int, bytes]]:
        """The cached blocks that have newly come among the next `reserve` to be taken, with their keys.

        A bundle may take them past `most`. Provisional ones are left out.
        """
        cooled = []
        while most > 0 and self._warm and len(self._free) + len(self._cold) + self._cold_followers < reserve:
            block, _ = self._warm.popitem(last=False)
            self._cold[block] = None
            followers = len(self._followers.get(block, ()))
            self._warm_followers -= followers
            self._cold_followers += followers
            if block not in self._provisional:
                cooled.append((block, self._keys[block]))
                most -= 1 + followers
        return cooled

    def forget(self) -> None:
        """Drop the prefix cache."""
        for block in [*self._cold, *self._warm]:
            self._free += [block, *self._followers.pop(block, ())]
        self._cold_followers = self._warm_followers = 0
        self._provisional.clear()
        self._cold.clear()
        self._warm.clear()
        for block in list(self._keys):
            self._uncache(block)

    def take_changes(self) -> set[bytes]:
        """The keys that have come or gone since the last call."""
        changed = self._changed
        self._changed = set()
        return changed

    def _evict(self) -> int:
        queue = self._cold or self._warm
        block, _ = queue.popitem(last=False)
        if block in self._followers:
            followers = self._followers.pop(block)
            if queue is self._cold:
                self._cold_followers -= len(followers)
            else:
                self._warm_followers -= len(followers)
            self._free += followers
            self._provisional.discard(block)
        self._uncache(block)
        return block

    def _count_followers(self, bundle: int, sign: int) -> None:
        """As it joins or leaves the queue that it is in, if any."""
        if bundle in self._cold:
            self._cold_followers += sign * len(self._followers[bundle])
        elif bundle in self._warm:
            self._warm_followers += sign * len(self._followers[bundle])

    def _release_followers(self, bundle: int) -> None:
        if bundle in self._keys:
            self._count_followers(bundle, 1)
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
