"""Offline generation in this process, with the engine and the text handling that a cluster uses."""

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from batonserve.cluster.follower import start_engine
from batonserve.engine.assembly import load_kernels
from batonserve.engine.plan import make_plan
from batonserve.errors import RequestError
from batonserve.messages import Adapter
from batonserve.models.peft import identify
from batonserve.router.answer import Answer, Delta, Finish, best
from batonserve.router.conversation import Conversation
from batonserve.router.intake import Intake, Job
from batonserve.router.logprobs import Logprob, by_token_id
from batonserve.sampling_params import SamplingParams
from batonserve.settings import make_settings

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Lora = str | os.PathLike[str] | None


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: Finish | None
    stop_reason: str | int | None
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    reasoning_content: str | None
    tool_calls: list[ToolCall]
    routed_experts: np.ndarray | None = None
    """[the prompt's tokens and all but the last of these, expert layers, top k]"""


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None
    """The text given to `generate`."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    seed: int | None
    num_cached_tokens: int


class LLM:
    def __init__(self, model: str, **settings: Any) -> None:
        """`settings` are those of `baton serve`, with underscores."""
        plan = make_plan(make_settings(model=str(model), **settings))
        self._plan, self._intake = plan, Intake(plan)
        first = plan.for_rank("decode", 0)
        self._engine = start_engine(first, load_kernels(first))
        weakref.finalize(self, self._engine.rank.crew.close)
        self._running = threading.Lock()

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own, which a call without `sampling_params` uses."""
        return SamplingParams(**self._intake.defaults)

    def update_weights(self, folder: str | os.PathLike[str]) -> None:
        """Load another checkpoint of the same shape in place, and drop the prefix cache."""
        rank = self._engine.rank
        rank.check(str(folder))
        with self._running:
            rank.load(str(folder))
            self._engine.adopt(rank.fingerprint())

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora: Lora = None,
    ) -> list[RequestOutput]:
        """Continue one prompt or several, each text or token ids. `use_tqdm` shows a progress bar.

        `lora` is an adapter for them all: a folder, a name on the hub, or a name in `lora_modules`.
        """
        several = not isinstance(prompts, str) and all(hasattr(prompt, "__len__") for prompt in prompts)
        listed: list[Any] = list(prompts) if several else [prompts]
        pairs = zip(listed, self._for_each(sampling_params, len(listed)), strict=True)
        jobs = [self._intake.prompts([prompt], params)[0] for prompt, params in pairs]
        return self._run([prompt if isinstance(prompt, str) else None for prompt in listed], jobs, use_tqdm, lora)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora: Lora = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation or several. `options` are the API's for chats, such as `tools`."""
        if unknown := sorted(options.keys() - Conversation.model_fields.keys()):
            raise RequestError(f"chat has no option {unknown[0]!r}.", unknown[0])
        listed: list[Any] = list(messages) if all(isinstance(item, list | tuple) for item in messages) else [messages]
        chats = [Conversation.check(options | {"messages": list(each)}) for each in listed]
        jobs = list(map(self._intake.chat, chats, self._for_each(sampling_params, len(chats))))
        return self._run([None] * len(jobs), jobs, use_tqdm, lora)

    def _for_each(self, params: Params, count: int) -> Sequence[SamplingParams]:
        if params is None or isinstance(params, SamplingParams):
            return [params or self.get_default_sampling_params()] * count
        if len(params) != count:
            raise RequestError(f"There are {len(params)} sampling_params for {count} prompts.", "sampling_params")
        return params

    def _adapter(self, name: str) -> Adapter:
        settings = self._plan.settings
        if not settings.adapts:
            raise RequestError("An adapter needs an LLM that was made with enable_lora=True.", "lora")
        return self._plan.adapters.get(name) or identify(name, self._plan.source.config, settings.max_lora_rank)

    def _run(self, texts: Sequence[str | None], jobs: list[Job], show: bool, lora: Lora) -> list[RequestOutput]:
        intake, adapter = self._intake, None if lora is None else self._adapter(str(lora))
        for job in jobs:
            job.record.adapter = adapter
        groups = [[Answer(intake.tokenizer, r, job.markup, intake.early_stop) for r in job.choices()] for job in jobs]
        joined = iter(self._join([answer for group in groups for answer in group], show))
        return [
            self._result(text, group[0], [next(joined) for _ in group])
            for text, group in zip(texts, groups, strict=True)
        ]

    def _join(self, answers: list[Answer], show: bool) -> list[Delta]:
        sequences = [self._engine.prepare(str(index), answer.record) for index, answer in enumerate(answers)]
        joined = [Delta() for _ in answers]
        columns = TextColumn("Generating"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        progress = Progress(*columns, console=Console(stderr=True), disable=not show)
        task = progress.add_task("", total=len(answers))
        with (
            self._running,
            progress if show else contextlib.nullcontext(),
            contextlib.closing(self._engine.run(sequences)) as outputs,
        ):
            for output in outputs:
                if output.error:
                    raise output.error.as_error()
                if joined[index := int(output.attempt)].finish:  # a step can give several tokens
                    continue
                joined[index].absorb(answers[index].extend([output]))
                if joined[index].finish:
                    self._engine.scheduler.remove(sequences[index])
                    progress.advance(task)
        return joined

    def _result(self, text: str | None, first: Answer, joined: list[Delta]) -> RequestOutput:
        params, tokenizer, listed = (
            first.record.params,
            self._intake.tokenizer,
            first.record.params.logprobs is not None,
        )
        outputs = [
            CompletionOutput(
                index=place,
                text=delta.text,
                token_ids=[output.token for output in delta.outputs],
                finish_reason=delta.finish,
                stop_reason=delta.stop_reason,
                logprobs=by_token_id(tokenizer, delta.outputs) if listed else None,
                cumulative_logprob=math.fsum(output.logprob or 0.0 for output in delta.outputs) if listed else None,
                reasoning_content=delta.reasoning or None,
                tool_calls=[ToolCall(call.name or "", call.arguments) for call in delta.calls],
                routed_experts=delta.routes(self._intake.route_shape) if params.return_routed_experts else None,
            )
            for place, delta in enumerate(joined[index] for index in best(joined, params.n))
        ]
        scores = None if params.prompt_logprobs is None else [None, *by_token_id(tokenizer, first.opening.prompt)]
        return RequestOutput(text, first.record.tokens, outputs, scores, params.seed, first.opening.cached_tokens)
