"""What the sampling kernels read and write for each row, and the noise that makes a draw reproducible.

A token is the arg-max, over the tokens that the filters keep, of `logit / temperature` plus Gumbel noise. The noise
is a hash of (key, position, token id), so no draw depends on another, or on the row's place in a batch.
"""

import hashlib
import struct

MAX_LOGPROBS = 20
COLDEST = 1e-5
"""Temperatures below this take the arg-max, because their reciprocals would swamp the noise."""

# The words of a draw. GIVEN is 0 to draw a token, `1 + token` to score that one, or `-1 - n` to score the token that
# row `n` of the results holds.
KEY_LOW, KEY_HIGH, TEMPERATURE, TOP_K, TOP_P, MIN_P, LOGPROBS, GIVEN = range(8)
DRAW_WORDS = 8

# The words of a result. The likeliest token has rank 1, and among equals the lower id comes first.
TOKEN, LOGPROB, RANK, TOP_TOKENS, TOP_LOGPROBS = 0, 1, 2, 3, 3 + MAX_LOGPROBS
NOT_FINITE = 3 + 2 * MAX_LOGPROBS
"""1 if any of the row's logits is NaN or infinite. Its token is in the vocabulary even so, for the next step."""
RESULT_WORDS = NOT_FINITE + 1

# The multipliers of MurmurHash3's 32-bit finaliser, which both kernel sets use as their hash.
MIX_FIRST, MIX_SECOND = 0x85EBCA6B, 0xC2B2AE35


def noise_key(seed: int, choice: int = 0) -> bytes:
    return hashlib.sha256(struct.pack("<QQ", seed % 2**64, choice)).digest()[:8]


def pack_draw(key: bytes, temperature: float, top_k: int, top_p: float, min_p: float, logprobs: int | None) -> bytes:
    """Encode a sequence's sampling options, once for all its steps. `top_k` 0 keeps every token."""
    temperature = 0.0 if temperature < COLDEST else temperature
    return struct.pack("<8sfiffi4x", key, temperature, top_k, top_p, min_p, -1 if logprobs is None else logprobs)


def pack_given(given: int, logprobs: int | None) -> bytes:
    return struct.pack("<24xii", -1 if logprobs is None else logprobs, given)


def with_token(draw: bytes, token: int) -> bytes:
    """The same options, for a row whose token is given."""
    return draw[: 4 * GIVEN] + struct.pack("<i", 1 + token)


IDLE_DRAW = pack_given(0, None)
