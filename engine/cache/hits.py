"""The longest prefix from which a sequence can go on, given which keys are cached. It reads nothing else."""

from collections.abc import Callable

from batonserve.engine.cache.keys import group_key, snapshot_key
from batonserve.engine.cache.layout import CacheLayout

Has = Callable[[bytes], bool]


def longest_hit(layout: CacheLayout, keys: list[bytes], has: Has) -> int:
    """In tokens."""
    blocks = attention_hit(layout, keys, len(keys), has)
    while layout.state_groups and (at_snapshot := snapshot_hit(keys, blocks, has)) < blocks:
        blocks = attention_hit(layout, keys, at_snapshot, has)
    return blocks * layout.block_size


def snapshot_hit(keys: list[bytes], most: int, has: Has) -> int:
    """The longest prefix, of up to `most` blocks, that ends at a snapshot."""
    return next((blocks for blocks in range(most, 0, -1) if has(snapshot_key(keys[blocks - 1]))), 0)


def attention_hit(layout: CacheLayout, keys: list[bytes], blocks: int, has: Has) -> int:
    """Of up to so many blocks. A group that shortens it moves the others' windows, so all are asked again."""
    agreeing = 0
    group = 0
    while agreeing < len(layout.groups):
        usable = _usable_blocks(layout, group, keys, blocks, has)
        agreeing = agreeing + 1 if usable == blocks else 1
        blocks = usable
        group = (group + 1) % len(layout.groups)
    return blocks


def _usable_blocks(layout: CacheLayout, group: int, keys: list[bytes], most: int, has: Has) -> int:
    """The longest prefix, of up to `most` blocks, whose live blocks this group has all cached."""
    end = checked = most  # those from `checked` to `end` are cached
    while (first := layout.first_block(group, end * layout.block_size)) < checked:
        end = next((index for index in range(first, checked) if not has(group_key(keys[index], group))), end)
        checked = first
    return end
