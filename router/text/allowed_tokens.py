"""`allowed_token_ids` as a record has it, and the checks that the request's bans leave some of them to draw."""

from collections.abc import Collection

import numpy as np

from batonserve.errors import RequestError
from batonserve.messages import Record

_FIELD = "allowed_token_ids"


def allowed_mask(tokens: list[int], vocabulary: int) -> bytes:
    """Its size does not depend on how many they are, and a worker uses it as it is."""
    bits = np.zeros(-(-vocabulary // 32) * 32, bool)
    bits[tokens] = True
    return np.packbits(bits, bitorder="little").tobytes()


def check_bans(record: Record) -> None:
    """Some token must be left at every step. What a grammar leaves is known only then, and fails the answer."""
    if not record.allowed:
        return
    bits = _unpack(record.allowed)
    ends = [run[-1] for run in record.banned if bits[list(run)].all()]
    bits[ends] = False
    if not bits.any():
        raise RequestError(f"Each of the {_FIELD} is in bad_words_token_ids, or ends one of the bad_words.", _FIELD)
    bits[list(record.stop_tokens)] = False
    if record.params.min_tokens and not bits.any():
        raise RequestError(f"Each of the {_FIELD} is banned or ends the answer, so min_tokens cannot be met.", _FIELD)


def check_forced(record: Record, marker: Collection[int]) -> None:
    """`marker` is what a spent reasoning budget makes the answer go on with."""
    if record.allowed and not _unpack(record.allowed)[list(marker)].all():
        message = f"reasoning_max_tokens needs the tokens that end the reasoning, {list(marker)}, in {_FIELD}."
        raise RequestError(message, _FIELD)


def _unpack(mask: bytes) -> np.ndarray:
    return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").astype(bool)
