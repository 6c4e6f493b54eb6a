"""OpenAI's route for embeddings, and the routes for reranking at which vLLM answers."""

from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from batonserve.errors import RequestError
from batonserve.messages import Record
from batonserve.models.pooling import Embedder
from batonserve.router.api.generation import Generation
from batonserve.router.api.http import Generated
from batonserve.router.api.pooling.batch import pool_all
from batonserve.router.api.pooling.replies import embeddings_reply, rerank_reply
from batonserve.router.api.pooling.requests import EmbeddingRequest, RerankRequest
from batonserve.router.api.reply_limits import MAX_PROMPT_TOKENS
from batonserve.router.control.controller import Controller
from batonserve.router.text.pooling.preprocessor import PoolingPreprocessor, no_pooling_error
from batonserve.router.text.pooling.results import PooledAnswer
from batonserve.router.text.request_body import Json


@dataclass(frozen=True)
class _Job:
    model: str
    answers: list[PooledAnswer]
    reply: Callable[[], Json]
    """For when they have all come."""


class PoolingRoutes:
    def __init__(self, generation: Generation, controller: Controller) -> None:
        engine_config = generation.preprocessor.engine_config
        pooling = engine_config.source.config.pooling
        self._generation = generation
        self._controller = controller
        self._patience = engine_config.settings.max_waiting_time
        self._preprocessor = PoolingPreprocessor(generation.preprocessor, pooling) if pooling else None
        self.posts: dict[str, tuple[Callable[..., Any], Any]] = {
            "/v1/embeddings": (self.embed, EmbeddingRequest),
            "/v1/rerank": (self.rerank, RerankRequest),
            "/v2/rerank": (self.rerank, RerankRequest),
            "/rerank": (self.rerank, RerankRequest),
        }

    def add_to(self, app: FastAPI) -> None:
        """All but its `posts`."""

    async def embed(self, http: Request) -> Response:
        job = await self._generation.read(http, self._embed)
        return Generated(partial(self._bodies, job, http), streamed=False)

    async def rerank(self, http: Request) -> Response:
        job = await self._generation.read(http, self._rerank)
        return Generated(partial(self._bodies, job, http), streamed=False)

    def _embed(self, body: bytes) -> _Job:
        preprocessor = self._pooling_preprocessor()
        request = EmbeddingRequest.parse(body)
        answers = self._answers(request.model, preprocessor.embeddings(request.inputs(), request, "input"), "input")
        assert isinstance(preprocessor.pooling, Embedder), "a reranker has refused"
        reply = partial(embeddings_reply, request, answers, preprocessor.pooling)
        return _Job(self._generation.reply_model(request.model), answers, reply)

    def _rerank(self, body: bytes) -> _Job:
        preprocessor = self._pooling_preprocessor()
        request = RerankRequest.parse(body)
        documents = request.texts()
        answers = self._answers(request.model, preprocessor.pairs([request.query], documents, request), "documents")
        reply = partial(rerank_reply, request, documents, answers, preprocessor.pooling)
        return _Job(self._generation.reply_model(request.model), answers, reply)

    def _pooling_preprocessor(self) -> PoolingPreprocessor:
        if not self._preprocessor:
            raise no_pooling_error()
        return self._preprocessor

    def _answers(self, model: str | None, records: Iterable[Record], field: str) -> list[PooledAnswer]:
        """`records` are made as they are taken, so that a request past the limit costs no more than one within it."""
        adapter = self._generation.check_model(model)
        answers = []
        tokens = 0
        for record in records:
            tokens += record.prompt_length
            if tokens > MAX_PROMPT_TOKENS:
                message = f"The inputs have more than {MAX_PROMPT_TOKENS} tokens. Send fewer in one request."
                raise RequestError(message, field, code="reply_too_large")
            record.adapter = adapter
            answers.append(PooledAnswer(record))
        return answers

    async def _bodies(self, job: _Job, http: Request) -> AsyncGenerator[Json, None]:
        parent = {name: http.headers[name] for name in ("traceparent", "tracestate") if name in http.headers}
        fingerprint = await pool_all(self._controller, job.answers, parent, self._patience)
        size = sum(len(answer.prompt_report.pooled) for answer in job.answers)
        reply = await self._generation.on_thread(size, job.reply)
        yield {"model": job.model, "system_fingerprint": fingerprint} | reply
