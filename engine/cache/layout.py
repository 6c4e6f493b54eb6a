"""Sorts a model's layers into cache groups, which all draw their blocks from one pool.

The pool is [depth, blocks, one layer's block]. A group is up to `depth` layers with one spec, and has a block table of
its own in each sequence. So any block can serve any group: with one layer in six full, as in Gemma 3, there are six.
A group of recurrent layers has no such table, but a fixed number of blocks for its state.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from batonserve.models.cache_spec import FULL, CacheSpec

_USUAL_MOST_GROUPS = 8
"""Of attention layers. Each costs the host some time in every step, so a rare kind of layer is padded instead."""
_DEEP = 8
"""Layers in a group, from which one empty level is a small loss."""


class Place(NamedTuple):
    group: int
    level: int
    """Along the pool's depth."""


@dataclass(frozen=True)
class CacheLayout:
    block_size: int
    groups: tuple[CacheSpec, ...] = (FULL,)
    """Of attention layers. Those that keep the most come first."""
    places: tuple[Place, ...] = (Place(0, 0),)
    """Of each layer."""
    lookahead: int = 0
    """The tokens that a sequence may have in the steps in flight."""
    state_groups: int = 0
    """Of recurrent layers. They are numbered after the others."""
    state_blocks: int = 0
    """That one state takes in each of them."""

    @classmethod
    def of(
        cls, layers: Sequence[CacheSpec], block_size: int, max_length: int, lookahead: int, state_blocks: int = 0
    ) -> "CacheLayout":
        specs = [spec if spec.state or spec.oldest_needed(max_length - 1) else FULL for spec in layers]
        counts = Counter(specs)
        attention_layers = sum(not spec.state for spec in specs)
        depth = max(min(counts.values()), -(-attention_layers // _USUAL_MOST_GROUPS))
        if depth >= _DEEP and depth + 1 in counts.values():  # as with a head's layer, which would halve a group
            depth += 1
        groups: list[CacheSpec] = []
        places: dict[int, Place] = {}
        for spec in sorted(counts, key=lambda spec: (bool(spec.state), spec.oldest_needed(max_length))):
            count = -(-counts[spec] // depth)
            # Dealt out in turn, so that the pool's levels fill in the order in which the layers run.
            for turn, layer in enumerate(layer for layer, each in enumerate(specs) if each == spec):
                places[layer] = Place(len(groups) + turn % count, turn // count)
            groups += [spec] * count
        paged = tuple(spec for spec in groups if not spec.state)
        in_order = tuple(places[layer] for layer in range(len(specs)))
        return cls(block_size, paged, in_order, lookahead, len(groups) - len(paged), state_blocks)

    @property
    def blocks_a_state(self) -> int:
        """Through all the state groups. 0 in a model without recurrent layers."""
        return self.state_groups * self.state_blocks

    @property
    def depth(self) -> int:
        return 1 + max(place.level for place in self.places)

    def levels_stored(self, layers: int) -> int:
        """The pool's leading levels that a step has written in every group, once so many layers have run."""
        return min((place.level for place in self.places[layers:]), default=self.depth)

    def blocks_for(self, tokens: int) -> int:
        """The length of a block table."""
        return -(-tokens // self.block_size)

    def first_block(self, group: int, position: int) -> int:
        """In the group's table, the first that the token at this position reads."""
        return self.groups[group].oldest_needed(position) // self.block_size

    def live_blocks(self, group: int, length: int) -> range:
        """Those of `length` tokens that later ones need."""
        return range(self.first_block(group, length), self.blocks_for(length))

    def blocks_between(self, start: int, end: int) -> int:
        """That a sequence with the KV of `start` tokens must be given, to go on from `end`."""
        lacking = self.blocks_for(max(end - start, 0))
        in_tables = sum(min(len(self.live_blocks(group, end)), lacking) for group in range(len(self.groups)))
        return in_tables + self.blocks_a_state

    def table_end(self, group: int, first: int, tokens: int) -> int:
        """How far a table that holds blocks from `first` is filled for a sequence of so many tokens.

        A window's holds its history and the steps in flight. It gets later blocks as it gives up earlier ones.
        """
        history = self.groups[group].history
        if history is None:
            return self.blocks_for(tokens)
        return min(self.blocks_for(tokens), first + self.blocks_for(history) + self.blocks_for(self.lookahead) + 1)

    def most_blocks(self, tokens: int) -> int:
        """That a sequence holds at one time, on its way to this length."""
        return self.blocks_a_state + sum(self.table_end(group, 0, tokens) for group in range(len(self.groups)))

    def decoding_blocks(self, tokens: int) -> int:
        """That a sequence of this length holds while it decodes."""
        return self.blocks_a_state + sum(len(self.live_blocks(group, tokens)) for group in range(len(self.groups)))
