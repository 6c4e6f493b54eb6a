"""The OpenAPI page, made from the classes that check requests."""

from importlib import metadata
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from batonserve.router.api.kobold.requests import DEFAULT_LENGTH, SPELLINGS, AbortRequest, KoboldRequest
from batonserve.router.api.openai.requests import GenerationRequest, Request
from batonserve.router.api.wire_formats import KOBOLD_PATHS
from batonserve.router.text.request_body import Json
from batonserve.sampling_params import RANGES, SamplingParams

_REFERENCE = "#/components/schemas/{model}"
_ERROR = {
    "type": "object",
    "required": ["message", "type", "param", "code"],
    "properties": {name: {"type": ["string", "null"]} for name in ("message", "type", "param", "code")},
}


def describe(app: FastAPI, bodies: dict[str, type[Request]]) -> Json:
    """`bodies` has the class of each path's POST."""
    page = get_openapi(title="Baton", version=_version(), routes=app.routes)
    schemas = models_json_schema([(body, "validation") for body in bodies.values()], ref_template=_REFERENCE)[1][
        "$defs"
    ]
    for path, body in bodies.items():
        if issubclass(body, GenerationRequest | KoboldRequest):
            fields = _sampling_fields() if issubclass(body, GenerationRequest) else _kobold_fields()
            schemas[body.__name__]["properties"] = fields | schemas[body.__name__]["properties"]
        schema = {"$ref": _REFERENCE.format(model=body.__name__)}
        page["paths"][path]["post"]["requestBody"] = {"required": body is not AbortRequest, "content": _json(schema)}
    refusal = {"type": "object", "required": ["error"], "properties": {"error": _ERROR}}
    for path, operation in ((path, each) for path, methods in page["paths"].items() for each in methods.values()):
        like = "As KoboldCpp's" if path.startswith(KOBOLD_PATHS) else "As OpenAI's"
        operation["responses"] = {
            "200": {"description": like, "content": _json({"type": "object"}) | {"text/event-stream": {}}},
            "default": {"description": "A refusal", "content": _json(refusal)},
        }
    page["components"] = {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return page | {"security": [{}, {"key": []}]}


def _sampling_fields() -> Json:
    fields: Json = msgspec.json.schema(SamplingParams)["$defs"]["SamplingParams"]["properties"]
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


def _version() -> str:
    try:
        return metadata.version("baton-serve")
    except metadata.PackageNotFoundError:  # run from a checkout that was not installed
        return "unknown"
