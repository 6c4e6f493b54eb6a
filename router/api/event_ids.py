"""The id of a server-sent event, from which any ingress can continue its stream with nothing stored.

The request is run again, which gives the same events, and those that the client has are not sent. The answers of one
request overtake each other, so events are counted in *lanes*: one for each answer, and a last for those that follow.
"""

import base64
import hashlib
import re
import struct
import zlib
from dataclasses import dataclass

from starlette.types import Scope

from batonserve.errors import RequestError
from batonserve.messages import WorkerReport
from batonserve.router.call import NONCE_BYTES, Call

HEADER = "Last-Event-ID"
VERSION = 1
_HEAD = struct.Struct(f">{NONCE_BYTES}sI6s4s4s")
"""The nonce, the start, and digests of the request, the weights and the numerics."""
_FORM = re.compile(rb"(\d{1,3})\.([\w-]{40})\.([0-9a-f]{8})((?:\.\d{1,9}(?:-\d{1,9})?){2,257})")
"""The version, the head, the events' checksum, and each lane's events with its prompt's cached tokens."""


@dataclass(frozen=True)
class EventId:
    nonce: bytes
    began: int
    request: bytes
    weights: bytes
    numerics: bytes
    checksum: int
    events: list[int]
    cached_tokens: list[int]

    @classmethod
    def parse(cls, text: bytes) -> "EventId":
        found = _FORM.fullmatch(text.strip())
        if not found:
            raise RequestError(f"{HEADER} is not the id of one of Baton's events.", HEADER, code="invalid_event_id")
        version, head, checksum, lanes = found.groups()
        if int(version) != VERSION:
            raise conflict(f"its id has version {int(version)}, and this release reads version {VERSION}")
        counts = [lane.partition(b"-") for lane in lanes.split(b".")[1:]]
        events = [int(count) for count, _, _ in counts]
        cached_tokens = [int(cached or 0) for _, _, cached in counts]
        nonce, began, request, weights, numerics = _HEAD.unpack(base64.urlsafe_b64decode(head))
        return cls(nonce, began, request, weights, numerics, int(checksum, 16), events, cached_tokens)

    def refusal(self, worker: WorkerReport | None) -> RequestError | None:
        """Unless this worker gives the bits that the stream began with."""
        weights, numerics = _arithmetic(worker)
        if weights != self.weights:
            return conflict("it began on other weights")
        if numerics != self.numerics:
            return conflict("it began on workers with other numerics, such as another kind of card or another release")
        return None


def last_event_id(scope: Scope) -> EventId | None:
    """A client that has had no event may send an empty one."""
    text = dict(scope["headers"]).get(HEADER.lower().encode(), b"")
    return EventId.parse(text) if text.strip() else None


def conflict(cause: str) -> RequestError:
    message = f"The stream cannot be continued: {cause}. Send the request without {HEADER} to begin again."
    return RequestError(message, HEADER, 409, "stream_conflict")


def _arithmetic(worker: WorkerReport | None) -> tuple[bytes, bytes]:
    weights, numerics = (worker.model_fingerprint, worker.numerics_fingerprint) if worker else ("", "")
    return hashlib.sha256(weights.encode()).digest()[:4], hashlib.sha256(numerics.encode()).digest()[:4]


class Progress:
    """How far a stream has got. One that continues from `last` starts there, and first replays what lies before it."""

    def __init__(self, call: Call, answers: int, last: EventId | None) -> None:
        self.last = last
        self.lane = 0
        """Of the events that are being written."""
        self._call = call
        self._request = hashlib.sha256(call.sent.digest() + call.records.digest()).digest()[:6]
        lanes = answers + 1
        if last and (last.request != self._request or len(last.events) != lanes):
            raise conflict("the body, the route or the API key is another, or the server now reads the body otherwise")
        self._head = b""
        self._made = [0] * lanes
        self._latest = [0] * lanes  # the CRC-32 of each one's latest event
        self._sent = list(last.events) if last else [0] * lanes
        self._cached_tokens = list(last.cached_tokens) if last else [0] * lanes
        self._spelled = list(map(self._spell, range(lanes)))
        self._checksum = last.checksum if last else 0
        self._unreplayed = sum(self._sent)
        self._unreplayed_checksum = self._checksum

    @property
    def id(self) -> bytes:
        return b"%s.%08x.%s" % (self._head, self._checksum, b".".join(self._spelled))

    @property
    def is_replaying(self) -> bool:
        """Whether the client has this lane's next event."""
        return self._made[self.lane] < self._sent[self.lane]

    def began_on(self, worker: WorkerReport | None) -> None:
        """The first token has come."""
        if self.last and (refusal := self.last.refusal(worker)):
            raise refusal
        head = _HEAD.pack(self._call.nonce, self._call.began, self._request, *_arithmetic(worker))
        self._head = b"%d.%s" % (VERSION, base64.urlsafe_b64encode(head))

    def cached_tokens(self, found: int) -> int:
        """What this lane reports. That is what it did the first time, though the cache now has more."""
        if not self._sent[self.lane]:
            self._cached_tokens[self.lane] = found
        return self._cached_tokens[self.lane]

    def answers_ended(self) -> None:
        self.lane = len(self._made) - 1
        if self._made[:-1] != self._sent[:-1]:
            raise conflict("its answer has ended before that event")

    def begin_event(self) -> None:
        """An id comes before its event's data, so its checksum lags by one event in each lane."""
        lane = self.lane
        checksum = zlib.crc32(b"%d" % self._made[lane], self._latest[lane])  # or two equal events would cancel
        if self.is_replaying:
            self._unreplayed -= 1
            self._unreplayed_checksum ^= checksum
        elif self._unreplayed_checksum and not self._unreplayed:
            raise conflict("the server now gives other events before that one")
        else:
            self._sent[lane] += 1
            self._spelled[lane] = self._spell(lane)
            self._checksum ^= checksum
        self._made[lane] += 1
        self._latest[lane] = 0

    def take(self, data: bytes) -> None:
        """A part of the event that has begun."""
        self._latest[self.lane] = zlib.crc32(data, self._latest[self.lane])

    def _spell(self, lane: int) -> bytes:
        cached = self._cached_tokens[lane]
        return b"%d-%d" % (self._sent[lane], cached) if cached else b"%d" % self._sent[lane]
