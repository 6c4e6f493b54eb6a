"""Logprobs by token id, as `LLM` gives them and as vLLM's and FastDeploy's `prompt_logprobs` has them."""

import math
from dataclasses import dataclass

from batonserve.messages import Output
from batonserve.router.text.tokenizer import Tokenizer

_LEAST_IN_JSON = -9999.0


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    """The likeliest token has 1."""
    decoded_token: str | None


def by_token_id(tokenizer: Tokenizer | None, output: Output) -> dict[int, Logprob]:
    """One position: its own token first, then the likeliest ones. Without a tokenizer they have no text."""
    ranked = [(output.rank or 0, (output.token, output.logprob or 0.0)), *enumerate(output.top or (), 1)]
    return {
        token: Logprob(logprob, rank, tokenizer.spell(token).decode(errors="replace") if tokenizer else None)
        for rank, (token, logprob) in ranked
    }


def for_json(logprob: float | None) -> float | None:
    """JSON has no -inf, which is the processed logprob of a token that cannot be drawn. vLLM writes this number too."""
    return _LEAST_IN_JSON if logprob == -math.inf else logprob
