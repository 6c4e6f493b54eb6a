"""One worker's part in a request, as the ingress sees it."""

import asyncio
import enum
from collections.abc import Callable
from dataclasses import dataclass, field

from batonserve.messages import Ahead, Output, PromptPiece
from batonserve.router.journey import PROBATION_TOKENS, Journey
from batonserve.router.placement import Placement

MAX_BACKLOG = 1024
"""Tokens that may wait for a reader. Then the worker drops the request, which resumes once they have been read."""


class Ending(enum.Enum):
    FINISHED = enum.auto()
    MIGRATED = enum.auto()
    """It goes on until its successor comes for its KV."""
    RECALLED = enum.auto()
    DROPPED = enum.auto()
    """Nobody is to blame: a message was lost, a lease or a drain ran out, or the reader fell behind."""
    REFUSED = enum.auto()
    DIED = enum.auto()
    """Its worker died or froze."""


@dataclass(eq=False)
class Attempt:
    id: str
    journey: Journey
    placement: Placement
    on_proof: Callable[[], None] | None = None
    """Told once that it has ended, or has run long enough to be thought harmless."""
    ending: Ending | None = None
    refusal: str = ""
    successor: "Attempt | None" = None
    relocating: bool = False
    recalled_from: str | None = None
    """The worker whose queue it was last asked to leave."""
    silent_beats: int = 0
    received: int = 0
    heard_before: int = 0
    """The worker has shown itself alive once it has sent more messages than this."""
    _position: int = 0
    _outputs: list[Output] = field(default_factory=list)
    _pieces: list[PromptPiece] = field(default_factory=list)
    _news: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self.worker = self.placement.decode.member.report
        """As it reported itself at the placement."""

    def begin(self, heard_before: int) -> None:
        self.heard_before = heard_before
        self._position = len(self.journey.record.tokens)

    def put_ahead(self, message: Ahead) -> None:
        if message.index == len(self._pieces):
            self._pieces.append(message.piece)

    def put(self, output: Output) -> None:
        """A token that has come before is passed over, and one that comes too soon ends the attempt."""
        if output.position != self._position:
            if output.position > self._position:
                self.end(Ending.DROPPED)
            return
        if output.opening:
            if output.opening.pieces_ahead != len(self._pieces):
                return self.end(Ending.DROPPED)
            output.opening.prompt[:0] = self._pieces
        self._outputs.append(output)
        self._position += 1
        self.received += 1
        self.silent_beats = 0
        self._news.set()
        if output.finish or len(self._outputs) >= MAX_BACKLOG:
            self.end(Ending.FINISHED if output.finish else Ending.DROPPED)
        elif self.received == PROBATION_TOKENS:
            self._prove()

    def end(self, ending: Ending) -> None:
        self.ending = self.ending or ending
        self._news.set()
        self._prove()

    async def take(self) -> list[Output]:
        """A slow reader finds several tokens at once. Empty once the attempt has ended."""
        if not (self._outputs or self.ending):
            self._news.clear()
            await self._news.wait()
        outputs, self._outputs = self._outputs, []
        return outputs

    def _prove(self) -> None:
        on_proof, self.on_proof = self.on_proof, None
        if on_proof:
            on_proof()
