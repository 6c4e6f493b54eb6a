"""A JSON schema as a rule of a grammar."""

import json

from batonserve.router.text.request_body import Json

# Free white space would let a model emit it for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def normalize(schema: Json, lenient: bool = False) -> Json:
    """The schema as llguidance is given it."""
    return schema


def json_rule(schema: Json, lenient: bool = False) -> str:
    """A lenient schema's unknown keywords are ignored instead of refused."""
    options = _SPACING | {"lenient": lenient}
    return f"%json {json.dumps(normalize(schema, lenient) | {'x-guidance': options}, ensure_ascii=False)}"


def property_rule(root: Json, name: str, lenient: bool = False) -> str:
    """The rule for the value of one of the properties that `normalize(root, lenient)` lists."""
    root = normalize(root, lenient)
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    return json_rule({"allOf": [root["properties"][name]]} | definitions, lenient)
