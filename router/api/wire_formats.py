"""How each dialect spells an error and frames a stream. A path tells its dialect, even if no route has it."""

from collections.abc import Callable
from dataclasses import dataclass

from batonserve.errors import RequestError
from batonserve.router.text.request_body import Json

KOBOLD_PATHS = "/api/"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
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


def _typed(event: Json) -> str:
    return str(event["type"])


OPENAI = WireFormat(openai_error, openai_error, lambda _: None, b"data: [DONE]\n\n")
KOBOLD = WireFormat(_kobold_error, _kobold_error, lambda event: "error" if "error" in event else "message")
RESPONSES = WireFormat(openai_error, _responses_error_event, _typed)
_BY_PATH = {KOBOLD_PATHS: KOBOLD, "/v1/responses": RESPONSES}


def wire_format(path: str) -> WireFormat:
    return next((form for prefix, form in _BY_PATH.items() if path.startswith(prefix)), OPENAI)
