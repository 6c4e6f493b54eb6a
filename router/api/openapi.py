"""The OpenAPI page, made from the classes that check requests."""

from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from batonserve import __version__
from batonserve.router.api.anthropic.requests import EXTRAS, MessagesRequest
from batonserve.router.api.kobold.requests import DEFAULT_LENGTH, SPELLINGS, AbortRequest, KoboldRequest
from batonserve.router.api.openai.requests import GenerationRequest
from batonserve.router.api.wire_formats import ANTHROPIC, KOBOLD, wire_format
from batonserve.router.text.request_body import Body, Json
from batonserve.sampling_params import RANGES, SamplingParams

_REFERENCE = "#/components/schemas/{model}"
_KEYS = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def describe(app: FastAPI, bodies: dict[str, type[Body]]) -> Json:
    """`bodies` has the class of each path's POST."""
    page = get_openapi(title="Baton", version=__version__, routes=app.routes)
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies.values()], ref_template=_REFERENCE
    )
    schemas = definitions["$defs"]
    for path, body in bodies.items():
        reference = references[body, "validation"]  # Two dialects may have classes of one name.
        schema = schemas[reference["$ref"].rpartition("/")[2]]
        schema["properties"] = _unlisted_fields(body) | schema["properties"]
        page["paths"][path]["post"]["requestBody"] = {"required": body is not AbortRequest, "content": _json(reference)}
    for path, operations in page["paths"].items():
        for operation in operations.values():
            operation["responses"] = _responses(path)
    page["components"] = {"schemas": schemas, "securitySchemes": _KEYS}
    return page | {"security": [{}, *({name: []} for name in _KEYS)]}


def _responses(path: str) -> Json:
    form = wire_format(path)
    text = {"type": "string"}
    if form is ANTHROPIC:
        like = "Anthropic"
        refusal = _object(type={"const": "error"}, error=_object(type=text, message=text), request_id=text)
    else:
        like = "KoboldCpp" if form is KOBOLD else "OpenAI"
        maybe = {"type": ["string", "null"]}
        detail = {"detail": _object(msg=text, type=text)} if form is KOBOLD else {}
        refusal = _object(error=_object(message=text, type=text, param=maybe, code=maybe), **detail)
    return {
        "200": {"description": f"As {like}'s", "content": _json({"type": "object"}) | {"text/event-stream": {}}},
        "default": {"description": "A refusal", "content": _json(refusal)},
    }


def _object(**properties: Json) -> Json:
    return {"type": "object", "required": list(properties), "properties": properties}


def _unlisted_fields(body: type[Body]) -> Json:
    """Those that `SamplingParams` checks, and not the body's own class."""
    if issubclass(body, GenerationRequest):
        return _sampling_fields()
    if issubclass(body, MessagesRequest):
        return {name: field for name, field in _sampling_fields().items() if name in EXTRAS}
    return _kobold_fields() if issubclass(body, KoboldRequest) else {}


def _sampling_fields() -> Json:
    fields: Json = msgspec.json.schema(SamplingParams)["$defs"]["SamplingParams"]["properties"]
    del fields["structured_outputs"]  # a body that takes it has a field of its own for it
    for name, (_, least, greatest) in RANGES.items():
        fields[name] |= {"minimum": least, "maximum": greatest}
    return fields


def _kobold_fields() -> Json:
    """Each under one name: KoboldAI's, where it has one."""
    fields, names = _sampling_fields(), {name: sent for sent, name in SPELLINGS.items()}
    return {sent: fields[name] for name, sent in names.items()} | {
        "max_length": fields["max_tokens"] | {"default": DEFAULT_LENGTH}
    }


def _json(schema: Any) -> Json:
    return {"application/json": {"schema": schema}}
