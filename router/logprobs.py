"""Logprobs by token id, as `LLM` gives them and as vLLM's and FastDeploy's `prompt_logprobs` has them."""

from dataclasses import dataclass

from batonserve.messages import Output
from batonserve.router.tokenizer import Tokenizer


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    """The likeliest token has 1."""
    decoded_token: str


def by_token_id(tokenizer: Tokenizer, outputs: list[Output]) -> list[dict[int, Logprob]]:
    """For each position: its own token first, then the likeliest ones."""

    def position(output: Output) -> dict[int, Logprob]:
        ranked = [(output.rank or 0, (output.token, output.logprob or 0.0)), *enumerate(output.top or (), 1)]
        return {t: Logprob(logprob, rank, tokenizer.spell(t).decode(errors="replace")) for rank, (t, logprob) in ranked}

    return list(map(position, outputs))
