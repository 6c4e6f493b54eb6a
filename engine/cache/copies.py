"""What a cache needs to know and do, so that several workers' caches together keep one copy of each prefix."""

from batonserve.engine.cache.hits import snapshot_hit
from batonserve.engine.cache.keys import group_key, snapshot_key
from batonserve.engine.cache.layout import CacheLayout
from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.cache.snapshot_schedule import SnapshotSchedule
from batonserve.engine.sequence import Sequence


def can_move(layout: CacheLayout, length: int) -> bool:
    """Whether the prefix index would find a reader's copy. It starts from the first block, which windows may leave."""
    return layout.first_block(0, length) == 0


def shared_blocks(cache: KVCacheManager, keys: list[bytes]) -> int:
    """Of a prefix, the leading blocks that another cached prompt has too, as with a system prompt."""
    for depth in range(len(keys) - 1, 0, -1):
        if cache.pool.leads_elsewhere(keys[depth - 1], keys[depth]):
            return depth
    return 0


def make_spare(cache: KVCacheManager, keys: list[bytes], first: int) -> None:
    """Another worker has this prefix. Make it the next to go here, from its end back to the block `first`.

    What other prompts share of it stays, and so does all of it if a longer prefix is cached.
    """
    if not keys or cache.pool.leads_elsewhere(keys[-1], None):
        return
    spare = []
    for key in reversed(keys[max(first, shared_blocks(cache, keys)) :]):
        if cache.states:
            spare.append(snapshot_key(key))
        spare += (group_key(key, group) for group in range(len(cache.layout.groups)))
    cache.pool.make_spare(spare)
    cache.swap_pool.make_spare(spare)


def last_snapshot(cache: KVCacheManager, keys: list[bytes]) -> int:
    """The blocks up to a prefix's last snapshot in the pool. 0 if it has none."""
    return snapshot_hit(keys, len(keys), cache.pool.has) if cache.states else 0


def prompt_snapshot(cache: KVCacheManager, prompt_length: int) -> int:
    """The position near a prompt's end at which its snapshot is taken. 0 if none is."""
    schedule = SnapshotSchedule.of(cache.layout.block_size, 0, 0, prompt_length, generates=False)
    return max(schedule.in_prompt, default=0) if cache.states else 0


def keep_as_snapshot(cache: KVCacheManager, sequence: Sequence) -> None:
    """Cache the state that has been read for a sequence of whole blocks, which will compute nothing."""
    allocation = sequence.allocation
    if allocation.state:
        last = allocation.keys[len(sequence.tokens) // cache.layout.block_size - 1]
        cache.pool.publish(allocation.state.own, snapshot_key(last))
