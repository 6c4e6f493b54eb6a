"""The pool of KV blocks: who holds which, and which of them remember a prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def root_key(model_fingerprint: str) -> bytes:
    return hashlib.sha256(b"model\0" + model_fingerprint.encode()).digest()


def salted_key(root: bytes, salt: str | None) -> bytes:
    return root if salt is None else hashlib.sha256(root + b"salt\0" + salt.encode()).digest()


def block_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full block by its tokens and, through `parent`, by all that came before them."""
    return hashlib.sha256(parent + b"tokens\0" + array("i", tokens).tobytes()).digest()


class BlockPool:
    """Every block is held, cached but unheld, or free. All operations take constant time per block."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._free = list(reversed(range(total)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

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
        return fresh + sum(block in self._evictable for block in shared) <= self.available

    def take(self, shared: list[int], fresh: int) -> list[int]:
        """Hold the `shared` cached blocks, and `fresh` more."""
        for block in shared:
            self._evictable.pop(block, None)
        blocks = shared + [self._free.pop() if self._free else self._evict() for _ in range(fresh)]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix is useless without its start, so its end is evicted first
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._keys:
                    self._evictable[block] = None
                else:
                    self._free.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Offer a held block, whose KV is complete, to later sequences."""
        if key not in self._by_key:
            self._by_key[key] = block
            self._keys[block] = key

    def forget(self) -> None:
        """Drop the prefix cache."""
        self._free += self._evictable
        self._evictable.clear()
        self._by_key.clear()
        self._keys.clear()

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._by_key[self._keys.pop(block)]
        return block
