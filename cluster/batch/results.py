"""The lines of a batch's output. Each names the request that it answers, so the output is all that a resume needs."""

import datetime
import re
from dataclasses import dataclass

import msgspec

from batonserve.cluster.batch.input_file import DIGEST_CHARACTERS, BadLine, Line, RequestLine
from batonserve.errors import BatonError
from batonserve.router.text.request_body import Json

VERSION = 1
START = b'{"id":"batch_req_v'
"""Of every line."""
_ID = re.compile(rf"batch_req_v{VERSION}_(\d{{8}})_([0-9a-f]{{{DIGEST_CHARACTERS}}})")
_ANY_VERSION = re.compile(r"batch_req_v(\d{1,9})_")
_KILLS_WORKERS = "request_kills_workers"
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}
"""JSON allows them in a string, and Python's `splitlines` would cut there."""


class Response(msgspec.Struct, frozen=True):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Error(msgspec.Struct, frozen=True):
    code: str
    message: str


class Result(msgspec.Struct, frozen=True):
    id: str
    custom_id: str | None
    response: Response | None
    error: Error | None

    @property
    def is_final(self) -> bool:
        """An error costs little to get again, and its cause may have been mended. One that cost workers does not."""
        return not self.error or self.error.code == _KILLS_WORKERS

    def encode(self) -> bytes:
        text = msgspec.json.encode(self)
        if not text.isascii():
            for character, escape in _LINE_BREAKS.items():
                text = text.replace(character, escape)
        return text + b"\n"


@dataclass(frozen=True)
class Saved:
    """A result that an earlier run wrote."""

    result: Result
    date: datetime.date
    digest: str


def answered(line: RequestLine, date: datetime.date, status: int, body: Json) -> Result:
    response = Response(status, f"req_{line.token}", msgspec.Raw(msgspec.json.encode(body)))
    error = None
    if status != 200:
        given = body["error"]
        error = Error(str(given.get("code") or given.get("type")), str(given["message"]))
    return Result(_id(line, date), line.custom_id, response, error)


def unanswered(line: BadLine, date: datetime.date) -> Result:
    return Result(_id(line, date), line.custom_id, None, Error(line.code, line.message))


def read_saved(text: bytes) -> Saved | None:
    """None if `baton batch` did not write it."""
    try:
        result = msgspec.json.decode(text, type=Result)
        if found := _ID.fullmatch(result.id):
            return Saved(result, datetime.date.fromisoformat(found[1]), found[2])
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    other = _ANY_VERSION.match(result.id)
    if other and int(other[1]) != VERSION:
        raise BatonError(f"The output has version {other[1]}, and this release resumes version {VERSION}.")
    return None


def _id(line: Line, date: datetime.date) -> str:
    return f"batch_req_v{VERSION}_{date.isoformat().replace('-', '')}_{line.digest}"
