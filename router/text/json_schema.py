"""A JSON schema as a rule of a grammar."""

import json

from batonserve.router.text.request_body import Json

# Free white space would let a model emit it for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: Json, lenient: bool = False) -> str:
    """A lenient schema's unknown keywords are ignored instead of refused."""
    return f"%json {json.dumps(schema | {'x-guidance': _SPACING | {'lenient': lenient}}, ensure_ascii=False)}"
