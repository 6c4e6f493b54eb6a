"""Logprobs packed as bytes. As objects they would take fifteen times the room, and stall the garbage collector.

A position is its token, logprob and rank, then the likeliest tokens, then their logprobs: four bytes each.
"""

import functools
import struct
from collections.abc import Iterator

from batonserve.messages import Output, PromptPiece

PIECE_TOKENS = 2048
"""The prompt's positions in one `PromptPiece`."""


@functools.cache
def _position(alternatives: int) -> struct.Struct:
    return struct.Struct(f"<ifi{alternatives}i{alternatives}f")


def pack(output: Output) -> bytes:
    top = output.top or []
    tokens = [token for token, _ in top]
    logprobs = [logprob for _, logprob in top]
    return _position(len(top)).pack(output.token, output.logprob, output.rank or 0, *tokens, *logprobs)


def unpack(packed: bytes | bytearray, alternatives: int) -> Iterator[Output]:
    for token, logprob, rank, *rest in _position(alternatives).iter_unpack(packed):
        top = list(zip(rest[:alternatives], rest[alternatives:], strict=True))
        yield Output("", token, logprob=logprob, rank=rank, top=top)


def unpack_chosen(packed: bytes | bytearray, alternatives: int) -> Iterator[Output]:
    """Without the likeliest tokens, which take most of the time."""
    for token, logprob in struct.iter_unpack(f"<if{4 + 8 * alternatives}x", packed):
        yield Output("", token, logprob=logprob)


def unpack_prompt(pieces: list[PromptPiece], alternatives: int) -> Iterator[Output]:
    """The prompt's tokens from the second on."""
    for piece in pieces:
        yield from unpack(piece.logprobs, alternatives)


def prompt_pieces(logprobs: bytes | bytearray, routes: bytes, positions: int) -> list[PromptPiece]:
    """Each of the two has that many positions, or is empty."""
    if not (logprobs or routes):
        return []

    def cut(packed: bytes | bytearray, start: int) -> bytes:
        width = len(packed) // positions
        return bytes(packed[start * width : (start + PIECE_TOKENS) * width])

    return [PromptPiece(cut(logprobs, start), cut(routes, start)) for start in range(0, positions, PIECE_TOKENS)]
