"""Times an ingress's garbage collections, each of which pauses every stream.

A stream holds hundreds of objects, and leaves no garbage. Python collects only when their number grows, so under a
steady load all of them stay young, and the next collection walks them all.
"""

import asyncio
import gc
import time

import psutil

_YOUNG_SECONDS = 0.2
_FULL_SECONDS = 300
_FULL_GROWTH_BYTES = 2**27
"""A cycle that an error has left may hold a large body."""
_NEVER = 2**30


class GarbageCollection:
    """Young objects are collected often, which is quick, and all objects seldom."""

    def __init__(self, now: float, resident_bytes: int) -> None:
        self._last_full = now
        self._bytes_then = resident_bytes

    def generation(self, now: float, resident_bytes: int) -> int:
        """The one to collect now."""
        self._bytes_then = min(self._bytes_then, resident_bytes)
        if now < self._last_full + _FULL_SECONDS and resident_bytes < self._bytes_then + _FULL_GROWTH_BYTES:
            return 1
        self._last_full = now
        self._bytes_then = resident_bytes
        return 2


async def collect_garbage() -> None:
    process = psutil.Process()
    collection = GarbageCollection(time.monotonic(), process.memory_info().rss)
    gc.set_threshold(*gc.get_threshold()[:2], _NEVER)
    while True:
        await asyncio.sleep(_YOUNG_SECONDS)
        gc.collect(collection.generation(time.monotonic(), process.memory_info().rss))
