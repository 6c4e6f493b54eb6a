"""One worker's part in a request, as the ingress sees it."""

from __future__ import annotations

import asyncio
import enum
from dataclasses import dataclass, field

from batonserve.messages import MISPREDICTED, Ahead, Output, PromptPiece
from batonserve.router.dispatch.placement import Placement
from batonserve.router.dispatch.request_state import PROBATION_TOKENS, RequestState

MAX_BACKLOG = 1024
"""Tokens that may wait for a reader. Then the worker drops the request, which resumes once they have been read."""


class Ending(enum.Enum):
    FINISHED = enum.auto()
    MIGRATED = enum.auto()
    """It goes on until its successor comes for its KV."""
    RECALLED = enum.auto()
    """It was taken back from a queue."""
    DROPPED = enum.auto()
    """Nobody is to blame: a message was lost, a lease or a drain ran out, or the reader fell behind."""
    MISPREDICTED = enum.auto()
    """The next token is not the one that its record predicts."""
    REFUSED = enum.auto()
    DIED = enum.auto()
    """Its worker died or froze."""


class Trial:
    """A suspect's turn to run. The next suspect waits until it has ended."""

    def __init__(self, held: asyncio.Lock) -> None:
        self._lock = held
        self._has_ended = False

    @classmethod
    async def begin(cls, lock: asyncio.Lock) -> Trial:
        await lock.acquire()
        return cls(lock)

    def end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._lock.release()


@dataclass(eq=False)
class Attempt:
    id: str
    request_state: RequestState
    placement: Placement
    trial: Trial | None = None
    """It lasts until the attempt has ended, or has run long enough to be thought harmless."""
    predecessor: Attempt | None = None
    """The migrated attempt whose KV this one reads, for as long as that is kept for it."""

    ending: Ending | None = None
    refusal: str = ""
    """The worker's reason, once it is `REFUSED`."""
    successor: Attempt | None = None
    """Where the request goes on, once it is `MIGRATED`. It may be chosen a moment before."""
    recalled_from: str | None = None
    """The worker whose queue it was last asked to leave."""

    received: int = 0
    """Tokens."""
    silent_beats: int = 0
    """Heartbeats since its last token."""
    messages_before: int = 0
    """The worker has shown itself alive once it has sent more messages than this."""
    _next_position: int = 0
    _unread: list[Output] = field(default_factory=list)
    _prompt_pieces: list[PromptPiece] = field(default_factory=list)
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self.worker = self.placement.decode.member.report
        """As it reported itself at the placement."""

    @property
    def on_trial(self) -> bool:
        return self.trial is not None

    def begin(self, messages_before: int) -> None:
        self.messages_before = messages_before
        self._next_position = len(self.request_state.record.tokens)

    def put_ahead(self, message: Ahead) -> None:
        """Keep a piece of the prompt's data, which comes ahead of the first token."""
        if message.index == len(self._prompt_pieces):
            self._prompt_pieces.append(message.piece)

    def put(self, output: Output) -> None:
        """A token that has come before is passed over, and one that follows a lost message ends the attempt."""
        if output.position < self._next_position:
            return
        if self._follows_a_loss(output):
            self.end(Ending.DROPPED)
            return
        if output.error == MISPREDICTED:
            self.end(Ending.MISPREDICTED)
            return
        if output.prompt_report:
            output.prompt_report.prompt[:0] = self._prompt_pieces
        self._unread.append(output)
        self._next_position += 1
        self.received += 1
        self.silent_beats = 0
        self._changed.set()
        if output.finish:
            self.end(Ending.FINISHED)
        elif len(self._unread) >= MAX_BACKLOG:
            self.end(Ending.DROPPED)
        elif self.received == PROBATION_TOKENS:
            self._end_trial()

    def end(self, ending: Ending) -> None:
        """The first ending stands."""
        self.ending = self.ending or ending
        self._changed.set()
        self._end_trial()

    async def take(self) -> list[Output]:
        """A slow reader finds several tokens at once. Empty once the attempt has ended."""
        if not (self._unread or self.ending):
            self._changed.clear()
            await self._changed.wait()
        outputs = self._unread
        self._unread = []
        return outputs

    def _follows_a_loss(self, output: Output) -> bool:
        if output.position > self._next_position:
            return True
        return output.prompt_report is not None and output.prompt_report.pieces_ahead != len(self._prompt_pieces)

    def _end_trial(self) -> None:
        if self.trial:
            self.trial.end()
