"""The second tier of the prefix cache, in host memory. Its copies run on other threads, and no step waits for one.

Blocks are saved ahead, as they near eviction. Evicting one that is still being saved only spoils that copy.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import Sequence
from batonserve.kernels.blocks import Pairs

_BLOCKS_A_SAVE = 16
"""Saves are short, because a restore waits for the one ahead of it on the stream."""


class Swap:
    def __init__(self, scheduler: Scheduler, copy: Callable[[bool, Pairs], None]) -> None:
        """`copy` is told whether to save or to restore."""
        assert scheduler.swapped, "the scheduler keeps the books of both tiers"
        self.wake: Callable[[], None] = lambda: None
        """Called from any thread when a copy ends."""
        self.restored_tokens = 0
        self._scheduler = scheduler
        self._slots = scheduler.swapped
        self._copy_blocks = copy
        self._ahead = (self._slots.total + 1) // 2
        """The blocks next to be evicted that are kept saved. They are in both tiers, so more would waste slots."""
        self._saves: deque[tuple[Future[None], list[tuple[int, bytes]]]] = deque()  # (copy, [(slot, key)])
        self._intact: dict[bytes, int] = {}  # key: the slot to which it is being saved, while its block lasts
        self._restores: dict[Sequence, Future[None]] = {}
        self._saver, self._restorer = (ThreadPoolExecutor(1, f"kv-{job}") for job in ("save", "restore"))
        scheduler.pool.watchers.append(lambda key: self._intact.pop(key, None))

    def advance(self) -> bool:
        """Take in the copies that have ended, and start those that are due. True if a sequence can go on."""
        scheduler = self._scheduler
        while self._saves and self._saves[0][0].done():
            self._saved(*self._saves.popleft())
        ended = [sequence for sequence, copy in self._restores.items() if copy.done()]
        for sequence in ended:
            self._restores.pop(sequence).result()
            self.restored_tokens += len(scheduler.restoring[sequence]) * scheduler.block_size
            scheduler.restored(sequence)
        for sequence, slots in scheduler.restoring.items():
            if sequence not in self._restores:
                pairs = list(zip(sequence.blocks[sequence.published :], slots, strict=False))
                self._restores[sequence] = self._copy(False, pairs)
        while cooled := scheduler.pool.cool(self._ahead, min(_BLOCKS_A_SAVE, self._slots.available)):
            self._save(cooled)
        return bool(ended)

    def wait(self) -> bool:
        """Block until a copy ends. False if none is under way."""
        copies = [*self._restores.values(), *(copy for copy, _ in self._saves)]
        wait(copies, return_when=FIRST_COMPLETED)
        return bool(copies)

    def _save(self, cooled: list[tuple[int, bytes]]) -> None:
        """One that the tier has already is held too, so that all return to its queue in the pool's order."""
        kept = {key: self._slots.take(found, 0)[0] for _, key in cooled if (found := self._slots.match([key]))}
        pairs, slots = [], []
        for block, key in cooled:
            if (slot := kept.get(key)) is None:
                slot = self._intact[key] = self._slots.take([], 1)[0]
                pairs.append((slot, block))
            slots.append((slot, key))
        self._saves.append((self._copy(True, pairs), slots))

    def _saved(self, copy: Future[None], slots: list[tuple[int, bytes]]) -> None:
        copy.result()
        for slot, key in slots:
            if self._intact.get(key) == slot:
                self._slots.publish(self._intact.pop(key), key)
            self._slots.release([slot])

    def _copy(self, saving: bool, pairs: Pairs) -> Future[None]:
        copy = (self._saver if saving else self._restorer).submit(self._copy_blocks, saving, pairs)
        copy.add_done_callback(lambda _: self.wake())
        return copy
