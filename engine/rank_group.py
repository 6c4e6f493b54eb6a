"""What an engine asks of the other ranks of its parallel group. The plain class is for a rank that has none to tell."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Literal

import numpy as np

from batonserve.engine.cache.disk.orders import Order, Outcome
from batonserve.engine.open_weights import Origin
from batonserve.kernels.backend import Group
from batonserve.kernels.blocks import Pairs
from batonserve.messages import SleepTag

Input = Literal["row_metadata", "features", "adapter", "table"]


class RankGroup:
    def __init__(
        self, group: Group | None = None, graphs: bool = True, wake: Callable[[], None] = lambda: None
    ) -> None:
        """`wake` is called from any thread when the engine's loop is needed."""
        self.group = group
        self.graphs = graphs
        """Whether the group's exchanges can be captured."""
        self._wake = wake

    def agree(self, rows: int, mixed: bool) -> tuple[int, bool]:
        """The size and kind of the step that all ranks are to take together."""
        return rows, mixed

    def announce(self, words: np.ndarray, rows: int, mixed: bool, count: int) -> None:
        """Have the others run the step that is about to be launched here."""

    def announce_round(self, words: np.ndarray, rows: int, mixed: bool, drafting: int, depth: int) -> None:
        """The same for a head's work behind that step."""

    def announce_input(self, kind: Input, number: int) -> None:
        """Have the others take part in `Rank.share`, in its turn among the steps."""

    @contextmanager
    def swapping(self, saving: bool, pairs: Pairs) -> Iterator[None]:
        """The others copy these blocks while this rank does. They have ended when the context does."""
        yield

    @contextmanager
    def checking(self, origin: Origin, digest: str) -> Iterator[None]:
        """The same for `Rank.check`. The weights must have this `digest` on every rank."""
        yield

    @contextmanager
    def loading(self) -> Iterator[None]:
        """The same for `Rank.load_checked`."""
        yield

    @contextmanager
    def sleeping(self, level: int) -> Iterator[None]:
        """The same for `Rank.sleep`."""
        yield

    @contextmanager
    def waking(self, tags: Collection[SleepTag]) -> Iterator[None]:
        """The same for `Rank.wake_up`."""
        yield

    def order_disk(self, order: Order) -> list[Future[Outcome]]:
        """Have the others carry out an order for the disk cache."""
        return []

    def consent(self, order: str | None) -> bool:
        """Whether this rank may carry out an order, which names the weights too. None says that it cannot.

        Ranks that have requests of their own must all be done with them, and have the same order.
        """
        return order is not None

    def check(self) -> None:
        """Raise if a rank has been lost."""

    def close(self) -> None:
        pass
