"""The second tier of the prefix cache, in host memory. Its copies run on other threads, and no step waits for one.

Blocks are saved ahead, as they near eviction. Evicting one that is still being saved only spoils that copy.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.sequence import Sequence
from batonserve.kernels.blocks import Pairs

_BLOCKS_A_SAVE = 16
"""Saves are short, because a restore waits for the one ahead of it on the stream."""


class _Saving(NamedTuple):
    key: bytes
    slot: int
    block: int
    evictions: int
    """The block's, when the copy began."""


class SwapSpace:
    def __init__(self, cache: KVCacheManager, copy: Callable[[bool, Pairs], None], wake: Callable[[], None]) -> None:
        """`copy` is told whether to save or to restore. `wake` is called from any thread when a copy ends."""
        self.restored_tokens = 0
        self._cache = cache
        self._pool = cache.pool
        self._slots = cache.swap_pool
        self._layout = cache.layout
        self._copy_blocks = copy
        self._wake = wake
        self._ahead = (self._slots.total + 1) // 2
        """The blocks next to be evicted that are kept saved. They are in both tiers, so more would waste slots."""
        self._saves: deque[tuple[Future[None], list[_Saving]]] = deque()
        self._restores: dict[Sequence, Future[None]] = {}
        self._saver = ThreadPoolExecutor(1, "kv-save")
        self._restorer = ThreadPoolExecutor(1, "kv-restore")

    def take_restored(self) -> list[Sequence]:
        """Take in the copies that have ended. Gives the sequences that can go on."""
        while self._saves and self._saves[0][0].done():
            self._saved(*self._saves.popleft())
        ended = [sequence for sequence, copy in self._restores.items() if copy.done()]
        for sequence in ended:
            self._restores.pop(sequence).result()
            blocks = len(sequence.allocation.restores)
            self.restored_tokens += blocks * self._layout.block_size // len(self._layout.groups)
        return ended

    def start_copies(self, restoring: Iterable[Sequence]) -> None:
        for sequence in restoring:
            if sequence not in self._restores and not sequence.allocation.loads:  # the disk's part comes first
                self._restores[sequence] = self._copy(False, self._cache.restore_pairs(sequence))
        while cooled := self._pool.cool(self._ahead, min(_BLOCKS_A_SAVE, self._slots.available)):
            self._save(cooled)

    def spoil_saves(self) -> None:
        """Those that are under way will not enter the tier."""
        for _, savings in self._saves:
            savings[:] = (saving._replace(evictions=-1) for saving in savings)

    def wait(self) -> bool:
        """Block until a copy ends. False if none is under way."""
        copies = [*self._restores.values(), *(copy for copy, _ in self._saves)]
        wait(copies, return_when=FIRST_COMPLETED)
        return bool(copies)

    def _save(self, cooled: list[tuple[int, bytes]]) -> None:
        """One that the tier has already is held too, so that all return to its queue in the pool's order."""
        kept = {key: self._slots.hold(key) for _, key in cooled if self._slots.has(key)}
        savings = []
        pairs: list[tuple[int, int]] = []
        for block, key in cooled:
            blocks = self._pool.members(block)
            if key in kept:
                slot = kept[key]
            elif len(blocks) <= self._slots.available:
                slot = self._slots.take_bundle(len(blocks)) if len(blocks) > 1 else self._slots.take(1)[0]
                pairs += zip(self._slots.members(slot), blocks, strict=True)
            else:
                continue
            savings.append(_Saving(key, slot, block, self._pool.evictions(block)))
        self._saves.append((self._copy(True, pairs), savings))

    def _saved(self, copy: Future[None], savings: list[_Saving]) -> None:
        copy.result()
        for saving in savings:
            if self._pool.evictions(saving.block) == saving.evictions:
                self._slots.publish(saving.slot, saving.key)
            self._slots.release([saving.slot])

    def _copy(self, saving: bool, pairs: Pairs) -> Future[None]:
        thread = self._saver if saving else self._restorer
        copy = thread.submit(self._copy_blocks, saving, pairs)
        copy.add_done_callback(lambda _: self._wake())
        return copy
