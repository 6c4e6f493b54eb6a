"""Reads a batch's input. Each line that is not blank is a request, or has a cause why it is none."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from batonserve.cluster.batch.prefix_order import prefix_key
from batonserve.errors import BatonError, RequestError
from batonserve.router.text.request_body import Json, parse_json

MAX_LINE_BYTES = 2**23
"""As for a request's body."""
MAX_CUSTOM_ID = 1024
DIGEST_CHARACTERS = 32
CHAT_URLS = (
    *("/v1/chat/completions", "/v1/responses", "/v1/messages"),
    *("/v1/responses/input_tokens", "/v1/messages/count_tokens", "/tokenize"),
)
"""Their bodies may go through the chat template."""
SAMPLING_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
POOLING_URLS = ("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank")
URLS = tuple(dict.fromkeys((*SAMPLING_URLS, *POOLING_URLS, *CHAT_URLS, "/detokenize")))
_TOKEN_FIELDS = ("prompt", "prompt_token_ids", "tokens", "predictions", "input")
_SEED_BITS = 53
"""As many as a server draws."""


class RequestLine(msgspec.Struct, frozen=True, tag=True):
    digest: str
    """Of all that the line asks, and not of its place. A result belongs to the line with its digest."""
    custom_id: str
    url: str
    body: bytes
    """As it was written."""
    token: str
    """Its seed and its reply's ids follow from this. Unlike the digest, it ignores the order of keys."""
    kind: str
    """Alike for the lines that have one route, one model and the same fields."""
    order: bytes
    """Lines are run in the order of these."""

    @property
    def seed(self) -> int:
        return int(self.token, 16) % 2**_SEED_BITS


class BadLine(msgspec.Struct, frozen=True, tag=True):
    digest: str
    custom_id: str | None
    code: str
    message: str


Line = RequestLine | BadLine


class _Envelope(msgspec.Struct, frozen=True):
    custom_id: Any = None
    method: str | None = None
    url: str | None = None
    body: msgspec.Raw = msgspec.Raw(b"null")


def read_lines(path: Path, seed: int) -> Iterator[tuple[int, Line]]:
    """Each comes with its number, counted from 1. The file is read once, so it may be a pipe."""
    first = last = b""
    count = 0
    try:
        with path.open("rb") as file:
            for number, text in enumerate(_bounded_lines(file), 1):
                if text is None:
                    yield number, bad_line(number, None, "line_too_large", f"It has over {MAX_LINE_BYTES} bytes.")
                elif text:
                    first = first or text
                    last = text
                    count += 1
                    yield number, _read_line(number, text, seed)
    except OSError as error:
        raise BatonError(f"Cannot read {path}: {error.strerror}.") from None
    if first.startswith(b"[") and last.endswith(b"]") and (count == 1 or not _is_json(first)):
        raise BatonError(f"{path} is a JSON array, and a batch has one request a line. `jq -c '.[]'` converts it.")


def bad_line(number: int, custom_id: str | None, code: str, cause: str) -> BadLine:
    message = f"Line {number}: {cause}"
    return BadLine(_digest(msgspec.json.encode([custom_id, message])), custom_id, code, message)


def _bounded_lines(file: BinaryIO) -> Iterator[bytes | None]:
    """None for one that is too long, which is never held whole. Files that were joined have a BOM in the middle."""
    while text := file.readline(MAX_LINE_BYTES + 1):
        if len(text) <= MAX_LINE_BYTES or text.endswith(b"\n"):
            yield text.removeprefix(b"\xef\xbb\xbf").strip()
            continue
        while text and not text.endswith(b"\n"):
            text = file.readline(MAX_LINE_BYTES)
        yield None


def _read_line(number: int, text: bytes, seed: int) -> Line:
    try:
        envelope = msgspec.json.decode(text.decode(), type=_Envelope)
    except UnicodeDecodeError:
        return bad_line(number, None, "invalid_json_line", "It is not UTF-8.")
    except RecursionError:
        return bad_line(number, None, "invalid_json_line", "It is nested too deeply.")
    except msgspec.DecodeError as error:
        hint = " Lines end with LF or CRLF, and it has a CR alone." if b"\r" in text else ""
        return bad_line(number, None, "invalid_json_line", f"It is not one JSON object: {error!s:.200}.{hint}")
    custom_id = envelope.custom_id
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_CUSTOM_ID:
        cause = f"It needs a custom_id, which is a string of 1 to {MAX_CUSTOM_ID} characters."
        return bad_line(number, None, "invalid_custom_id", cause)
    try:
        body = _checked_body(envelope)
    except RequestError as error:
        return bad_line(number, custom_id, error.code or "invalid_body", str(error))
    asked = [seed, custom_id, envelope.url, body]
    return RequestLine(
        digest=_digest(msgspec.json.encode(asked)),
        custom_id=custom_id,
        url=str(envelope.url),
        body=bytes(envelope.body),
        token=_digest(msgspec.json.encode(asked, order="sorted")),
        kind=_digest(msgspec.json.encode([envelope.url, body.get("model"), sorted(body)])),
        order=prefix_key(body),
    )


def _checked_body(envelope: _Envelope) -> Json:
    """The server checks the rest."""
    if envelope.method not in (None, "POST", "post"):
        raise RequestError(f"The method is {envelope.method!r:.40}, and must be POST.", code="invalid_method")
    if envelope.url not in URLS:
        message = f"The url is {envelope.url!r:.100}, and must be one of {', '.join(URLS)}."
        raise RequestError(message, code="invalid_url")
    body = parse_json(bytes(envelope.body), token_fields=_TOKEN_FIELDS)
    if not isinstance(body, dict):
        raise RequestError("It needs a body, which is a JSON object.")
    if body.get("stream") is True:
        raise RequestError("A batch has no streams. Leave stream out.", code="unsupported_parameter")
    return body


def _is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_CHARACTERS]
