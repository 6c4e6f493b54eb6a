"""A read that no request waits for. A peer's reads go in order, so it takes turns with those that one does wait for."""

from collections.abc import Callable
from concurrent.futures import Future

from batonserve.kvtransfer import Receipt

PIECE_BYTES = 32 << 20
Pairs = list[tuple[int, int]]


class BackgroundRead:
    """Asks for each piece when the one before has ended, on the thread that ended it."""

    def __init__(self, read: Callable[[Pairs], Future[Receipt]], pairs: Pairs, block_bytes: int) -> None:
        """`block_bytes` is through all levels."""
        self.whole: Future[Receipt] = Future()
        self._read = read
        self._rest = pairs
        self._blocks_a_piece = max(PIECE_BYTES // block_bytes, 1)
        self._receipt = Receipt(0, 0.0, "")
        self._go_on()

    def stop(self) -> None:
        """It ends with the piece that is under way."""
        self._blocks_a_piece = 0

    def _go_on(self) -> None:
        while piece := self._rest[: self._blocks_a_piece]:
            self._rest = self._rest[len(piece) :]
            read = self._read(piece)
            if not read.done():
                return read.add_done_callback(self._ended)
            if not self._take(read):
                return None
        self.whole.set_result(self._receipt)

    def _ended(self, read: Future[Receipt]) -> None:
        if self._take(read):
            self._go_on()

    def _take(self, read: Future[Receipt]) -> bool:
        if error := read.exception():
            self.whole.set_exception(error)
            return False
        before = self._receipt
        piece = read.result()
        self._receipt = Receipt(before.nbytes + piece.nbytes, before.seconds + piece.seconds, piece.transport)
        return True
