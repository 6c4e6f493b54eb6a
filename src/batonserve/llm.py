"""Offline generation in this process, with the engine and the text handling that a cluster uses."""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from batonserve.engine import sequence
from batonserve.engine.assembly import build_engine
from batonserve.engine.plan import make_plan
from batonserve.errors import RequestError
from batonserve.messages import FinishReason, Record
from batonserve.router.answer import Answer, Delta
from batonserve.router.intake import Intake
from batonserve.router.requests import parse_conversation
from batonserve.sampling_params import SamplingParams
from batonserve.settings import make_settings

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class Logprob:
    logprob: float
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    logprobs: list[dict[int, Logprob]] | None
    """For each position, by token id: the chosen token first, then the likeliest ones."""


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None
    """The text given to `generate`."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]


class LLM:
    def __init__(self, model: str, **settings: Any) -> None:
        """`settings` are those of `baton serve`, with underscores."""
        plan = make_plan(make_settings(model=str(model), **settings))
        self._intake = Intake(plan)
        self._engine = build_engine(plan)
        self._running = threading.Lock()

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continue one prompt or several, each text or token ids. `use_tqdm` shows a progress bar."""
        several = not isinstance(prompts, str) and all(hasattr(prompt, "__len__") for prompt in prompts)
        listed: list[Any] = list(prompts) if several else [prompts]
        records = list(map(self._intake.prompt, listed, _for_each(sampling_params, len(listed))))
        return self._run([prompt if isinstance(prompt, str) else None for prompt in listed], records, use_tqdm)

    def chat(
        self, messages: Conversation | Sequence[Conversation], sampling_params: Params = None, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Answer one conversation or several, each a list of OpenAI-style messages."""
        listed: list[Any] = list(messages) if all(isinstance(item, list | tuple) for item in messages) else [messages]
        records = list(map(self._intake.chat, map(parse_conversation, listed), _for_each(sampling_params, len(listed))))
        return self._run([None] * len(records), records, use_tqdm)

    def _run(self, texts: Sequence[str | None], records: list[Record], show: bool) -> list[RequestOutput]:
        sequences = [sequence.Sequence.generating(str(index), record) for index, record in enumerate(records)]
        answers = [Answer(self._intake.tokenizer, record) for record in records]
        joined = [Delta() for _ in records]
        columns = TextColumn("Generating"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        progress = Progress(*columns, console=Console(stderr=True), disable=not show)
        task = progress.add_task("", total=len(records))
        with self._running, progress if show else contextlib.nullcontext():
            with contextlib.closing(self._engine.run(sequences)) as outputs:
                for output in outputs:
                    index = int(output.attempt)
                    joined[index].absorb(answers[index].extend([output]))
                    if joined[index].finish:
                        self._engine.scheduler.remove(sequences[index])
                        progress.advance(task)
        return [
            RequestOutput(text, record.tokens, [self._completion(record, delta)])
            for text, record, delta in zip(texts, records, joined, strict=True)
        ]

    def _completion(self, record: Record, delta: Delta) -> CompletionOutput:
        def entry(token: int, logprob: float) -> Logprob:
            return Logprob(logprob, self._intake.tokenizer.spell(token).decode(errors="replace"))

        logprobs = None
        if record.params.logprobs is not None:
            listed = [[(output.token, output.logprob or 0.0), *(output.top or ())] for output in delta.outputs]
            logprobs = [{token: entry(token, logprob) for token, logprob in pairs} for pairs in listed]
        return CompletionOutput(0, delta.text, [output.token for output in delta.outputs], delta.finish, logprobs)


def _for_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if len(params) != count:
        raise RequestError(f"There are {len(params)} sampling_params for {count} prompts.", "sampling_params")
    return params
