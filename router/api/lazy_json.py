"""JSON that is made while it is sent, so that a large reply is never held whole and never stalls the event loop."""

import base64
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

BLOCK_BYTES = 2**16
TURN_BYTES = 2**12
"""After so much has been written at once, other requests get a turn."""
_GAP = b"\0"
"""Holds a lazy value's place. JSON has this byte nowhere else."""
_ITEMS_A_PART = 32


class Lazy:
    """A value that is given as the parts of its JSON. It can be encoded once."""

    def __init__(self, parts: Iterator[bytes]) -> None:
        self.parts = parts


def encode_parts(document: Any) -> Iterator[bytes]:
    lazy: list[Lazy] = []

    def leave_gap(value: Lazy) -> msgspec.Raw:
        lazy.append(value)
        return msgspec.Raw(_GAP)

    encoded = msgspec.json.encode(document, enc_hook=leave_gap)
    first, *rest = encoded.split(_GAP, len(lazy))
    yield first
    for value, after in zip(lazy, rest, strict=True):
        yield from value.parts
        yield after


def lazy_list(items: Iterable[Any]) -> Lazy:
    """Of small items, which have no lazy value in them."""
    remaining = iter(items)
    batches = iter(lambda: list(itertools.islice(remaining, _ITEMS_A_PART)), [])
    return Lazy(_bracketed([msgspec.json.encode(batch)[1:-1]] for batch in batches))


def lazy_documents(documents: Iterable[Any]) -> Lazy:
    """A list of large items, which may have."""
    return Lazy(_bracketed(map(encode_parts, documents)))


def lazy_base64(chunks: Iterable[bytes]) -> Lazy:
    def parts() -> Iterator[bytes]:
        yield b'"'
        left_over = b""
        for chunk in chunks:
            data = left_over + chunk
            whole = len(data) - len(data) % 3
            left_over = data[whole:]
            yield base64.b64encode(data[:whole])
        yield base64.b64encode(left_over) + b'"'

    return Lazy(parts())


def _bracketed(items: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    yield b"["
    for index, parts in enumerate(items):
        if index:
            yield b","
        yield from parts
    yield b"]"


def in_blocks(parts: Iterable[bytes]) -> Iterator[bytes]:
    """All but the last have at least `BLOCK_BYTES`."""
    gathered: list[bytes] = []
    size = 0
    for part in parts:
        gathered.append(part)
        size += len(part)
        if size >= BLOCK_BYTES:
            yield b"".join(gathered)
            gathered.clear()
            size = 0
    if size:
        yield b"".join(gathered)
