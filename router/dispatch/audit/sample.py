"""What an audit keeps of one answer: its request, its bits, and the workers that had a hand in it."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from batonserve.messages import Failure, Output, Record, WorkerReport


class Bits(NamedTuple):
    """Of one token. Its logprob shows damage that is far too slight to change the token."""

    token: int
    logprob: float | None
    pooled: bytes
    error: str | None
    raw_logprob: float | None = None

    @classmethod
    def of(cls, output: Output) -> "Bits":
        if output.error:
            return cls.of_failure(output.error)
        pooled = output.prompt_report.pooled if output.prompt_report else b""
        return cls(output.token, output.logprob, pooled, None, output.raw_logprob)

    @classmethod
    def of_failure(cls, failure: Failure) -> "Bits":
        return cls(0, None, b"", failure.code)


class Sample:
    def __init__(self, record: Record, cache_epoch: int) -> None:
        """The record has no generated tokens yet. Its workers are made to report logprobs."""
        self._wants_logprobs = record.scored or record.params.logprobs is not None
        record.scored = True
        params = replace(record.params, prompt_logprobs=None, return_routed_experts=False)
        self.record = replace(record, tokens=list(record.tokens), params=params)
        self.cache_epoch = cache_epoch
        self.bits: list[Bits] = []
        self.generators: dict[int, WorkerReport] = {}
        """By the first of the answer's tokens that each gave."""
        self._source: str | None = None

    @property
    def tokens(self) -> int:
        return len(self.record.tokens) + len(self.bits)

    @property
    def is_exact(self) -> bool:
        """Whether any like worker is bound to give the same bits."""
        workers = self.generators.values()
        if len({(worker.model_fingerprint, worker.numerics_fingerprint) for worker in workers}) != 1:
            return False
        return all(worker.exact and worker.cache_epoch == self.cache_epoch for worker in workers)

    def add(self, worker: WorkerReport, outputs: list[Output]) -> None:
        """Takes out the logprobs that only the audit has asked for."""
        latest = next(reversed(self.generators.values()), None)
        if not latest or (worker.id, worker.model_fingerprint) != (latest.id, latest.model_fingerprint):
            self.generators[len(self.bits)] = worker
        report = outputs[0].prompt_report
        if report and report.spent:
            self._source = report.spent.source
        self.bits += map(Bits.of, outputs)
        if not self._wants_logprobs:
            for output in outputs:
                output.logprob = output.top = output.rank = None

    def is_like(self, worker: WorkerReport) -> bool:
        first = self.generators[0]
        has_weights = worker.model_fingerprint == first.model_fingerprint
        return has_weights and worker.exact and worker.numerics_fingerprint == first.numerics_fingerprint

    def contributors(self, token: float = math.inf) -> list[str]:
        """The workers through which the KV for one of the answer's tokens, or its last, has passed, in that order."""
        generators = [worker.id for first, worker in self.generators.items() if first <= token]
        return [self._source, *generators] if self._source else generators

    def first_difference(self, others: tuple[Bits, ...]) -> int | None:
        pairs = enumerate(zip(self.bits, others, strict=False))
        return next((index for index, (ours, theirs) in pairs if ours != theirs), None)
