"""Hands out the slots of workers that share cards.

Ray would pack fractions of a GPU onto the fullest card, a worker's own ranks included. So a worker locks a slot's file
instead, and the lock ends with its process, however that ends.
"""

import fcntl
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path

from batonserve.cluster.serve.cards import Slot, choose_slot

_RETRY_SECONDS = 0.2
_log = logging.getLogger(__name__)


def claim_slot(folder: Path, slots: Sequence[Slot], ranks: int) -> Slot:
    """It is this process's for life. A replacement waits here until the worker that it replaces has gone."""
    slot = _try_to_claim(folder, slots, ranks)
    if slot is None:
        _log.info("Waiting for another worker to leave its card.")
    while slot is None:
        time.sleep(_RETRY_SECONDS)
        slot = _try_to_claim(folder, slots, ranks)
    return slot


def _try_to_claim(folder: Path, slots: Sequence[Slot], ranks: int) -> Slot | None:
    paths = [folder / f"card-slot-{index}.lock" for index in range(len(slots))]
    with (folder / "card-slots.lock").open("w") as choosing:
        fcntl.flock(choosing, fcntl.LOCK_EX)
        chosen = choose_slot(slots, {index for index, path in enumerate(paths) if _is_locked(path)}, ranks)
        if chosen is None:
            return None
        fcntl.flock(os.open(paths[chosen], os.O_WRONLY), fcntl.LOCK_EX)  # never closed
        return slots[chosen]


def _is_locked(path: Path) -> bool:
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
