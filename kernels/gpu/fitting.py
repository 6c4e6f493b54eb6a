"""Makes tiles fit a card's shared memory and tensor memory.

What a tile needs is known only once it is compiled, and differs between releases of Triton. So the compiler is asked.
Only tiles that change no bits are fitted in this way. One that fixes the order of a sum follows `shared_memory` alone.
"""

from collections.abc import Callable
from typing import Protocol, Self, TypeVar

from triton.runtime.errors import OutOfResources

from batonserve.errors import BatonError
from batonserve.kernels.cuda_driver import Card

_KIB_BY_CAPABILITY = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227, (11, 0): 227}
_LEAST_KIB = 99


def shared_memory(card: Card) -> int:
    """The bytes that one program may have."""
    return 1024 * _KIB_BY_CAPABILITY.get(card.capability, _LEAST_KIB)


def is_roomy(card: Card) -> bool:
    """Whether deep pipelines are worth trying."""
    return shared_memory(card) > 200 * 1024


class Shrinkable(Protocol):
    def smaller(self, resource: str) -> Self | None:
        """The next tile to try, if the card lacks this resource. It gives the same bits."""


AnyTile = TypeVar("AnyTile", bound=Shrinkable)


def launch_fitted(tile: AnyTile, launch: Callable[[AnyTile], object]) -> AnyTile:
    """Launch with this tile, or with the first smaller one that the card has room for, and give the one that ran.

    Triton refuses before it queues anything, and remembers the refusal. A graph holds only the launch that ran.
    """
    while True:
        try:
            launch(tile)
            return tile
        except OutOfResources as shortage:
            smaller = tile.smaller(shortage.name)
            if smaller is None:
                raise BatonError(
                    f"This GPU has too little {shortage.name} for the smallest tile of a kernel: {shortage.limit}, "
                    f"against {shortage.required}. Try a smaller --block-size, or --dtype bfloat16."
                ) from None
            tile = smaller
