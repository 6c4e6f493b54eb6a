"""Assigns the workers of one host, and their ranks, to its cards. Every function here is pure."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from batonserve.messages import ROLES, Role
from batonserve.router.control.role_assignment import other
from batonserve.scaling import flatten
from batonserve.settings import Settings


@dataclass(frozen=True)
class CardShare:
    """What one rank gets."""

    card: str
    """As CUDA_VISIBLE_DEVICES names it."""
    fraction: float
    """Of the card's memory."""


Slot = tuple[CardShare, ...]
"""Room for one worker, by rank."""


def fit_to_cards(settings: Settings, cards: int) -> Settings:
    """Drop the default prefill worker if it would make workers share a card. One that was asked for stays."""
    bounds = flatten(settings.scaling or {})
    asked = [settings.prefill, settings.prefill_tensor_parallel_size]
    asked += [bounds.get("prefill.min_replicas"), bounds.get("prefill.max_replicas")]
    if not cards or any(value is not None for value in asked) or most_ranks(settings) <= cards:
        return settings
    return settings.model_copy(update={"prefill": 0})


def most_of_each(settings: Settings) -> dict[Role, int]:
    """The most workers that the bounds and the budget allow each role."""
    scaling = settings.live()
    return {
        role: min(scaling.bounds(role).max_replicas, scaling.most_workers - scaling.bounds(other(role)).min_replicas)
        for role in ROLES
    }


def most_ranks(settings: Settings) -> int:
    """That can run at one time."""
    return sum(sorted(worker_sizes(settings), reverse=True)[: settings.live().most_workers])


def worker_sizes(settings: Settings) -> list[int]:
    """The ranks of each worker that needs room. Roles whose workers are of one size take each other's room."""
    if settings.ranks("prefill") == settings.ranks("decode"):
        return [settings.ranks("decode")] * settings.live().most_workers
    return [settings.ranks(role) for role, count in most_of_each(settings).items() for _ in range(count)]


def assign_cards(sizes: Sequence[int], cards: Sequence[str]) -> tuple[Slot, ...]:
    """Ranks take the cards in turn. So loads differ by one at most, and a worker's ranks are apart if they can be."""
    turns = [cards[turn % len(cards)] for turn in range(sum(sizes))]
    load = Counter(turns)
    shares = (CardShare(card, 1 / load[card]) for card in turns)
    return tuple(tuple(next(shares) for _ in range(size)) for size in sizes)


def choose_slot(slots: Sequence[Slot], taken: Collection[int], ranks: int) -> int | None:
    """For a worker that starts: the free slot of its size with the least busy cards, and then with the most memory."""
    load = Counter(share.card for index in taken for share in slots[index])

    def cost(index: int) -> tuple[int, float]:
        return sum(load[share.card] for share in slots[index]), -min(share.fraction for share in slots[index])

    free = [index for index, slot in enumerate(slots) if index not in taken and len(slot) == ranks]
    return min(free, key=cost, default=None)
