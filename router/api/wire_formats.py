"""How each dialect spells an error and frames a stream. A path tells its dialect, even if no route has it."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from batonserve.errors import RequestError
from batonserve.router.text.request_body import Json

KOBOLD_PATHS = "/api/"
ANTHROPIC_PATHS = "/v1/messages"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_ERROR_TYPES = _ERROR_TYPES | {
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


@dataclass(frozen=True)
class WireFormat:
    error: Callable[[RequestError], Json]
    """The body of a refusal."""
    error_event: Callable[[RequestError], Json]
    """The data of the event with which a stream fails."""
    event_name: Callable[[Json], str | None]
    ending: bytes = b""
    """What follows the last event of a stream that did not fail."""
    names_requests: bool = False
    """Whether each response has a `request-id`."""

    def headers(self) -> dict[str, str]:
        """For one response."""
        return {"request-id": f"req_{secrets.token_hex(12)}"} if self.names_requests else {}


def openai_error(error: RequestError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def _kobold_error(error: RequestError) -> Json:
    """Its clients show `detail.msg`."""
    body = openai_error(error)
    return body | {"detail": {"msg": str(error), "type": body["error"]["type"]}}


def _responses_error_event(error: RequestError) -> Json:
    """OpenAI's types have the fields at the top, and its SDK raises only for those under `error`."""
    body = openai_error(error)
    return body["error"] | {"type": "error"} | body


def _anthropic_error(error: RequestError) -> Json:
    """It has neither `param` nor `code`, so the message says what they would."""
    message = str(error)
    if error.code == "context_length_exceeded":
        message = _prompt_too_long(message)
    elif error.param and error.param not in message:
        message = f"{error.param}: {message}"
    kind = _ANTHROPIC_ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _prompt_too_long(message: str) -> str:
    """Claude Code looks for Anthropic's words and numbers, and then compacts its history."""
    counts = re.search(r"has (\d+) tokens.* context of (\d+) tokens", message)
    if not counts:
        return f"prompt is too long: {message}"
    return f"prompt is too long: {counts[1]} tokens > {int(counts[2]) - 1} maximum"


def _typed(event: Json) -> str:
    return str(event["type"])


OPENAI = WireFormat(openai_error, openai_error, lambda _: None, b"data: [DONE]\n\n")
KOBOLD = WireFormat(_kobold_error, _kobold_error, lambda event: "error" if "error" in event else "message")
RESPONSES = WireFormat(openai_error, _responses_error_event, _typed)
ANTHROPIC = WireFormat(_anthropic_error, _anthropic_error, _typed, names_requests=True)
_BY_PATH = {KOBOLD_PATHS: KOBOLD, "/v1/responses": RESPONSES, ANTHROPIC_PATHS: ANTHROPIC}


def wire_format(path: str) -> WireFormat:
    return next((form for prefix, form in _BY_PATH.items() if path.startswith(prefix)), OPENAI)
