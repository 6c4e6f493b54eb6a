"""Offline generation and pooling in this process, with the engine and the text handling that a cluster uses."""

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from batonserve.cluster.distributed.follower import start_engine
from batonserve.cluster.weights.offline import OfflineWeights
from batonserve.engine.builder import load_kernels
from batonserve.engine.config import make_engine_config
from batonserve.engine.sampling.logprobs import unpack, unpack_prompt
from batonserve.engine.sequence import Sequence as EngineSequence
from batonserve.errors import BatonError, RequestError
from batonserve.messages import Adapter, Output, Record, SleepTag
from batonserve.models.loading.host_weights import NamedTensors
from batonserve.models.loading.peft import identify
from batonserve.models.pooling import Embedder
from batonserve.pooling_params import PoolingParams
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.logprobs import Logprob, by_token_id
from batonserve.router.text.pooling.preprocessor import PoolingPreprocessor, no_pooling_error
from batonserve.router.text.pooling.results import PooledAnswer, activate, embedding, raw_scores
from batonserve.router.text.postprocessor import Answer, Delta, Finish, best
from batonserve.router.text.preprocessor import Job, Preprocessor
from batonserve.sampling_params import SamplingParams
from batonserve.settings import make_settings

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or either in a dict as vLLM takes it."""
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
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


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class ScoringRequestOutput:
    outputs: ScoringOutput
    prompt_token_ids: list[int]
    """Of an embedding model, the query's and then the document's."""
    num_cached_tokens: int


class LLM:
    def __init__(self, model: str, *, seed: int | None = None, **settings: Any) -> None:
        """`settings` are those of `baton serve`, with underscores. With a `seed`, every run gives the same samples."""
        if seed is not None:
            settings["seed"] = seed
        self._engine_config = engine_config = make_engine_config(make_settings(model=str(model), **settings))
        self._preprocessor = Preprocessor(engine_config, None if seed is None else engine_config.settings.seed)
        pooling = engine_config.source.config.pooling
        self._pooling = PoolingPreprocessor(self._preprocessor, pooling) if pooling else None
        first = engine_config.for_rank("decode", 0)
        self._engine = start_engine(first, load_kernels(first))
        weakref.finalize(self, self._engine.close)
        self._running = threading.Lock()
        self._tokenizer: Any = None
        self._weights = OfflineWeights(self._engine, first.ranks)

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer of the model. It is a copy, so changing it changes no answer."""
        if self._tokenizer is None:
            self._tokenizer = self._preprocessor.tokenizer.copy_of_wrapper()
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own, which a call without `sampling_params` uses."""
        return SamplingParams(**self._preprocessor.defaults)

    def update_weights(
        self, weights: NamedTensors | str | os.PathLike[str] = (), *, folder: str | os.PathLike[str] | None = None
    ) -> None:
        """Take other weights of the same shape: all the model's tensors with their names, or a checkpoint's folder.

        They are checked before any is overwritten, so after a refusal the old ones still serve.
        """
        if folder is not None and weights != ():
            raise BatonError("Give either weights or a folder.")
        with self._running:
            self._weights.update(weights if folder is None else folder)

    def sleep(self, level: int = 1) -> None:
        """Give the GPU's memory back. Level 1 keeps the weights on the host, and level 2 drops them."""
        with self._running:
            self._weights.sleep(level)

    def wake_up(self, tags: Collection[SleepTag] | None = None) -> None:
        """Take that memory again: by default all, or only that of the "weights" or the "kv_cache"."""
        with self._running:
            self._weights.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._engine.rank.is_asleep

    def reset_prefix_cache(self) -> bool:
        """No answer depends on that cache, and an update or a sleep empties it anyway."""
        with self._running:
            self._weights.reset_prefix_cache()
        return True

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora: Lora = None,
        *,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Continue one prompt or several, each text, token ids or a dict. `use_tqdm` shows a progress bar.

        `lora` is an adapter for them all: a folder, a name on the hub, or a name in `lora_modules`.
        """
        if lora_request is not None:  # trainers pass vLLM's argument even without an adapter
            raise RequestError("lora_request is not supported. Give the adapter's folder as lora.", "lora_request")
        listed = _list_prompts(prompts)
        jobs = []
        for prompt, params in zip(listed, self._for_each(sampling_params, len(listed)), strict=True):
            if prompt.get("cache_salt") is not None:
                params = msgspec.structs.replace(params, cache_salt=prompt["cache_salt"])
            jobs += self._preprocessor.prompts([_text_or_ids(prompt)], params)
        return self._run([prompt.get("prompt") for prompt in listed], jobs, use_tqdm, lora)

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
        items: list[Any] = list(messages)
        listed = items if all(isinstance(item, list | tuple) for item in items) else [items]
        chats = [Conversation.check(options | {"messages": list(each)}) for each in listed]
        jobs = list(map(self._preprocessor.chat, chats, self._for_each(sampling_params, len(chats))))
        return self._run([None] * len(jobs), jobs, use_tqdm, lora)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora: Lora = None,
    ) -> list[EmbeddingRequestOutput]:
        """The embedding of one prompt or several, each text, token ids or a dict."""
        preprocessor = self._pooling_preprocessor()
        params = _with_options(pooling_params, truncate_prompt_tokens=truncate_prompt_tokens)
        records: list[Record] = []
        for prompt in _list_prompts(prompts):
            own = _with_options(params, cache_salt=prompt.get("cache_salt"))
            records += preprocessor.embeddings([_text_or_ids(prompt)], own, "prompt")
        results = []
        for answer in self._pool(records, use_tqdm, lora):
            assert isinstance(preprocessor.pooling, Embedder), "a reranker has refused"
            output = EmbeddingOutput(embedding(answer, preprocessor.pooling, params).tolist())
            results.append(EmbeddingRequestOutput(output, answer.record.tokens, answer.prompt_report.cached_tokens))
        return results

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora: Lora = None,
    ) -> list[ScoringRequestOutput]:
        """How well each document answers one query, or its own. An embedding model gives the cosine of the two."""
        preprocessor = self._pooling_preprocessor()
        pooling = preprocessor.pooling
        params = _with_options(pooling_params, truncate_prompt_tokens=truncate_prompt_tokens)
        queries = _list_texts(queries, "queries")
        documents = _list_texts(documents, "documents")
        if len(queries) not in (1, len(documents)):
            raise RequestError(f"There are {len(queries)} queries for {len(documents)} documents.", "queries")
        answers = self._pool(list(preprocessor.pairs(queries, documents, params)), use_tqdm, lora)
        results = []
        for index, score in enumerate(raw_scores(answers, len(queries), pooling, params)):
            places = (index % len(queries), len(queries) + index) if isinstance(pooling, Embedder) else (index,)
            tokens = [token for place in places for token in answers[place].record.tokens]
            cached = sum(answers[place].prompt_report.cached_tokens for place in places)
            results.append(ScoringRequestOutput(ScoringOutput(activate(score, pooling, params)), tokens, cached))
        return results

    def _pooling_preprocessor(self) -> PoolingPreprocessor:
        if not self._pooling:
            raise no_pooling_error()
        return self._pooling

    def _pool(self, records: list[Record], show: bool, lora: Lora) -> list[PooledAnswer]:
        adapter = None if lora is None else self._adapter(str(lora))
        for record in records:
            record.adapter = adapter
        answers = list(map(PooledAnswer, records))
        sequences = [self._engine.prepare_pooling(str(index), record) for index, record in enumerate(records)]
        with self._stepping(sequences, "Pooling", show) as (outputs, count_one):
            for output in outputs:
                if output.error:
                    raise output.error.as_error()
                assert output.prompt_report, "a pooled prompt's result is in its report"
                answers[int(output.attempt)].prompt_report = output.prompt_report
                count_one()
        return answers

    @contextlib.contextmanager
    def _stepping(
        self, sequences: Sequence[EngineSequence], label: str, show: bool
    ) -> Iterator[tuple[Iterator[Output], Callable[[], None]]]:
        """Gives the engine's outputs, and what advances the progress bar. One call has the engine at a time."""
        columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        progress = Progress(*columns, console=Console(stderr=True), disable=not show)
        task = progress.add_task("", total=len(sequences))
        with (
            self._running,
            progress if show else contextlib.nullcontext(),
            contextlib.closing(self._engine.run(sequences)) as outputs,
        ):
            self._weights.make_ready()
            yield outputs, lambda: progress.advance(task)

    def _for_each(self, params: Params, count: int) -> Sequence[SamplingParams]:
        if params is None or isinstance(params, SamplingParams):
            return [params or self.get_default_sampling_params()] * count
        if len(params) != count:
            raise RequestError(f"There are {len(params)} sampling_params for {count} prompts.", "sampling_params")
        return params

    def _adapter(self, name: str) -> Adapter:
        settings = self._engine_config.settings
        if not settings.adapts:
            raise RequestError("An adapter needs an LLM that was made with enable_lora=True.", "lora")
        return self._engine_config.adapters.get(name) or identify(
            name, self._engine_config.source.config, settings.max_lora_rank
        )

    def _run(self, texts: Sequence[str | None], jobs: list[Job], show: bool, lora: Lora) -> list[RequestOutput]:
        preprocessor, adapter = self._preprocessor, None if lora is None else self._adapter(str(lora))
        for job in jobs:
            job.record.adapter = adapter
        groups = [
            [Answer(preprocessor.tokenizer, r, job.markup, preprocessor.early_stop) for r in job.choices()]
            for job in jobs
        ]
        joined = iter(self._join([answer for group in groups for answer in group], show))
        return [
            self._result(text, group, [next(joined) for _ in group]) for text, group in zip(texts, groups, strict=True)
        ]

    def _join(self, answers: list[Answer], show: bool) -> list[Delta]:
        sequences = [self._engine.prepare(str(index), answer.record) for index, answer in enumerate(answers)]
        joined = [Delta() for _ in answers]
        with self._stepping(sequences, "Generating", show) as (outputs, count_one):
            for output in outputs:
                if joined[index := int(output.attempt)].finish:  # a step can give several tokens
                    continue
                if output.error:
                    raise output.error.as_error()
                joined[index].absorb(answers[index].extend([output]))
                if joined[index].finish:
                    self._engine.scheduler.remove(sequences[index])
                    count_one()
        return joined

    def _result(self, text: str | None, answers: list[Answer], joined: list[Delta]) -> RequestOutput:
        first = answers[0]
        params = first.record.params
        kept = best(joined, params.n)
        outputs = [self._output(place, answers[index], joined[index]) for place, index in enumerate(kept)]
        scores = None
        if params.prompt_logprobs is not None:
            scores = [
                None,
                *self._by_token_id(unpack_prompt(first.prompt_report.prompt, params.prompt_logprobs), params),
            ]
        return RequestOutput(text, first.record.tokens, outputs, scores, params.seed, first.prompt_report.cached_tokens)

    def _output(self, place: int, answer: Answer, delta: Delta) -> CompletionOutput:
        params = answer.record.params
        logprobs = cumulative_logprob = routed_experts = None
        if params.logprobs is not None:
            scores = list(unpack(delta.logprobs, params.logprobs))
            logprobs = self._by_token_id(scores, params)
            cumulative_logprob = math.fsum(score.logprob or 0.0 for score in scores)
        if params.return_routed_experts:
            routes = b"".join([*(piece.routes for piece in answer.prompt_report.prompt), delta.routes])
            routed_experts = np.frombuffer(routes, self._preprocessor.routed_experts_type)
        return CompletionOutput(
            index=place,
            text=delta.text,
            token_ids=delta.tokens,
            finish_reason=delta.finish,
            stop_reason=delta.stop_reason,
            logprobs=logprobs,
            cumulative_logprob=cumulative_logprob,
            reasoning_content=delta.reasoning or None,
            tool_calls=[ToolCall(call.name or "", call.arguments) for call in delta.calls],
            routed_experts=routed_experts,
        )

    def _by_token_id(self, scores: Iterable[Output], params: SamplingParams) -> list[dict[int, Logprob]]:
        tokenizer = self._preprocessor.tokenizer if params.detokenize else None
        return [by_token_id(tokenizer, score) for score in scores]


def _list_prompts(prompts: Any) -> list[Mapping[str, Any]]:
    """Each as a dict."""
    if isinstance(prompts, str | Mapping):
        return [_as_dict(prompts)]
    if isinstance(prompts, bytes | bytearray) or not isinstance(prompts, Iterable):
        raise RequestError("prompts must be a string, token ids, a dict, or a list of those.", "prompt")
    items = list(prompts)
    several = all(hasattr(item, "__len__") for item in items)
    return list(map(_as_dict, items if several else [items]))


def _list_texts(given: Any, name: str) -> list[str]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise RequestError(f"{name} must be a string, or a list of strings.", name)
    return texts


def _with_options(params: PoolingParams | None, **options: Any) -> PoolingParams:
    """Those that are None stay as they are."""
    given = {name: value for name, value in options.items() if value is not None}
    params = params or PoolingParams()
    return PoolingParams(**dict(params) | given) if given else params


def _text_or_ids(prompt: Mapping[str, Any]) -> Any:
    return prompt["prompt"] if prompt.get("prompt_token_ids") is None else prompt["prompt_token_ids"]


def _as_dict(prompt: Any) -> Mapping[str, Any]:
    if not isinstance(prompt, Mapping):
        return {"prompt": prompt} if isinstance(prompt, str) else {"prompt_token_ids": prompt}
    for key, value in prompt.items():
        if key not in _PROMPT_KEYS and value is not None:
            raise RequestError(f"A prompt has the key {key!r}. Baton takes {', '.join(_PROMPT_KEYS)}.", "prompt")
    if prompt.get("prompt_token_ids") is None and not isinstance(prompt.get("prompt"), str):
        raise RequestError("A prompt's dict needs text as 'prompt', or 'prompt_token_ids'.", "prompt")
    return prompt
