"""The ids of responses and items. An item's id has its response's in it, so a reference needs no index."""

import re

from batonserve.router.call import current_call

_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}
_RESPONSE = re.compile(r"resp_[0-9a-f]{32}")
_ITEM = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]{6}")


def new_response_id() -> str:
    return f"resp_{current_call().new_hex('response', 16)}"


def is_response_id(text: str) -> bool:
    return bool(_RESPONSE.fullmatch(text))


def item_id(response_id: str, kind: str, position: int) -> str:
    """`position` counts from the conversation's first item."""
    return f"{_PREFIXES[kind]}_{response_id.removeprefix('resp_')}{position:06x}"


def response_id_of(item: str) -> str | None:
    found = _ITEM.fullmatch(item)
    return f"resp_{found[1]}" if found else None
