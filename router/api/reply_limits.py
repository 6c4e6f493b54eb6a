"""What one request may make an ingress hold and write. Its body is small, but `n` and logprobs multiply that."""

from batonserve.errors import RequestError
from batonserve.router.text.postprocessor import Delta
from batonserve.router.text.preprocessor import Job

MAX_PROMPT_TOKENS = 2**22
"""Counted once for each answer, like the next two."""
MAX_PROMPT_LOGPROBS = 2**23
"""A token's own and each alternative's."""
MAX_PROMPT_EXPERTS = 2**28
MAX_HELD_BYTES = 2**28
"""Of generated tokens' logprobs and experts, which an unstreamed reply holds until its end."""


def check_prompts(jobs: list[Job], expert_bytes: int) -> None:
    """`expert_bytes` is the size of one token's routed experts."""
    params = jobs[0].record.params
    answers = params.best_of or params.n
    tokens = answers * sum(job.record.prompt_length for job in jobs)
    logprobs = 0 if params.prompt_logprobs is None else tokens * (1 + params.prompt_logprobs)
    experts = tokens * expert_bytes if params.return_routed_experts else 0
    traced = len(jobs) * len(jobs[0].record.trace)
    for count, most, noun, field in (
        (traced, MAX_PROMPT_TOKENS, "tokens to trace", "trace_decode_token_ids"),
        (tokens, MAX_PROMPT_TOKENS, "tokens", "n" if answers > 1 else "prompt"),
        (logprobs, MAX_PROMPT_LOGPROBS, "logprobs", "prompt_logprobs"),
        (experts, MAX_PROMPT_EXPERTS, "bytes of routed experts", "return_routed_experts"),
    ):
        if count > most:
            message = (
                f"The prompts have {count} {noun}, counted once for each answer, and the most is {most}. "
                "Ask for fewer in one request."
            )
            raise RequestError(message, field, code="reply_too_large")


class JoinedDeltas:
    """The answers of an unstreamed reply, so far."""

    def __init__(self, answers: int) -> None:
        self.deltas = [Delta() for _ in range(answers)]
        self._held = 0

    def absorb(self, index: int, delta: Delta) -> None:
        self._held += len(delta.logprobs) + len(delta.routes)
        if self._held > MAX_HELD_BYTES:
            message = f"The answers' logprobs and experts have passed {MAX_HELD_BYTES} bytes. Ask for a stream."
            raise RequestError(message, "stream", code="reply_too_large")
        self.deltas[index].absorb(delta)
