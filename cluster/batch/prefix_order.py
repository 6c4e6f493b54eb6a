"""An order of requests in which those with a common prefix are neighbours. It needs no tokenizer."""

import zlib

import msgspec

from batonserve.router.text.request_body import Json

_FIELDS = (
    *("model", "cache_salt"),  # each value of these has a cache of its own
    *("system", "instructions", "tools", "prompt_name", "query"),
    *("messages", "input", "prompt", "prompt_token_ids", "documents"),
)
"""In the usual order of their tokens."""
_LEAST_PIECE_BYTES = 64
"""About a KV block of text."""
_GROWTH = 32
"""A later piece is this part of the text before it, so the key of the longest prompt has under 600 bytes."""


def prefix_key(body: Json) -> bytes:
    """Two bytes for each piece of the prompt. Keys agree for as long as their prompts do."""
    text = msgspec.json.encode([body[name] for name in _FIELDS if body.get(name) is not None], order="sorted")
    key = bytearray()
    checksum = 0
    start = 0
    while start < len(text):
        end = start + max(_LEAST_PIECE_BYTES, start // _GROWTH)
        checksum = zlib.crc32(text[start:end], checksum)
        key += checksum.to_bytes(4)[:2]
        start = end
    return bytes(key)
