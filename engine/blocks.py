"""The pool of KV blocks: who holds which, and which of them remember a prefix."""

import hashlib
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from batonserve.messages import Adapter, Image


def root_key(model_fingerprint: str) -> bytes:
    return hashlib.sha256(b"model\0" + model_fingerprint.encode()).digest()


def salted_key(root: bytes, salt: str | None, adapter: Adapter | None = None) -> bytes:
    if adapter:
        root = hashlib.sha256(root + b"adapter\0" + adapter.digest.encode()).digest()
    return root if salt is None else hashlib.sha256(root + b"salt\0" + salt.encode()).digest()


def extend_keys(
    keys: list[bytes], root: bytes, tokens: Sequence[int], length: int, block_size: int, images: Sequence[Image] = ()
) -> None:
    """Add the keys of the full blocks among the first `length` tokens. Each names its tokens and all before them.

    An image enters at the token before it, which in some models already uses the images' experts.
    """
    if (start := len(keys) * block_size) + block_size > length:
        return
    fresh, entering = tokens[start : length - length % block_size], dict[int, bytes]()
    for image in images:
        index, named = max(image.start - 1, 0) // block_size, struct.pack("<2i", image.start, image.stop) + image.digest
        entering[index] = entering.get(index, b"") + b"image\0" + named
    data, size = struct.pack(f"<{len(fresh)}i", *fresh), 4 * block_size
    key = keys[-1] if keys else root
    for at in range(0, len(data), size):
        keys.append(
            key := hashlib.sha256(key + b"tokens\0" + data[at : at + size] + entering.get(len(keys), b"")).digest()
        )


class BlockPool:
    """Every block is held, cached but unheld, or free. All operations take constant time per block."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.watchers: list[Callable[[bytes], object]] = []
        """Each is told every key that enters or leaves the cache."""
        self._holders = [0] * total
        self._free = list(reversed(range(total)))
        # Cached blocks that nobody holds, least recently used first. The cold ones come before all the warm.
        self._cold: OrderedDict[int, None] = OrderedDict()
        self._warm: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._parents: dict[int, bytes] = {}  # block: the key before its own
        self._children: dict[bytes, int] = {}  # key: the cached blocks that follow it

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cold) + len(self._warm)

    @property
    def held(self) -> int:
        return self.total - self.available

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks of the longest prefix of `keys`."""
        blocks = []
        for key in keys:
            if key not in self._by_key:
                break
            blocks.append(self._by_key[key])
        return blocks

    def can_take(self, shared: list[int], fresh: int) -> bool:
        return fresh + sum(not self._holders[block] for block in shared) <= self.available

    def take(self, shared: list[int], fresh: int) -> list[int]:
        """Hold the `shared` cached blocks, and `fresh` more."""
        for block in shared:
            self._cold.pop(block, None)
            self._warm.pop(block, None)
        blocks = shared + [self._free.pop() if self._free else self._evict() for _ in range(fresh)]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix is useless without its start, so its end is evicted first
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._keys:
                    self._warm[block] = None
                else:
                    self._free.append(block)

    def publish(self, block: int, key: bytes, parent: bytes = b"") -> None:
        """Offer a held block, whose KV is complete, to later sequences."""
        if key not in self._by_key:
            self._by_key[key] = block
            self._keys[block], self._parents[block] = key, parent
            self._children[parent] = self._children.get(parent, 0) + 1
            self._tell(key)

    def demote(self, blocks: Sequence[int]) -> None:
        """Make a prefix the next to go, from its end back to where it is held or another branches off."""
        tail: list[int] = []
        for block in reversed(blocks):
            if block not in self._warm or self._children.get(self._keys[block], 0) > bool(tail):
                break
            tail.append(block)
        for block in reversed(tail):
            self._warm.move_to_end(block, last=False)

    def cool(self, reserve: int, most: int) -> list[tuple[int, bytes]]:
        """The cached blocks that have newly come among the next `reserve` to be taken, with their keys."""
        count = min(reserve - len(self._free) - len(self._cold), len(self._warm), most)
        cooled = [self._warm.popitem(last=False)[0] for _ in range(count)]
        self._cold.update(dict.fromkeys(cooled))
        return [(block, self._keys[block]) for block in cooled]

    def forget(self) -> None:
        """Drop the prefix cache."""
        self._free += [*self._cold, *self._warm]
        keys = list(self._by_key)
        for table in (self._cold, self._warm, self._by_key, self._keys, self._parents, self._children):
            table.clear()
        for key in keys:
            self._tell(key)

    def _evict(self) -> int:
        block, _ = (self._cold or self._warm).popitem(last=False)
        key, parent = self._keys.pop(block), self._parents.pop(block)
        del self._by_key[key]
        if left := self._children.pop(parent) - 1:
            self._children[parent] = left
        self._tell(key)
        return block

    def _tell(self, key: bytes) -> None:
        for watcher in self.watchers:
            watcher(key)
