"""OpenAI's routes, and vLLM's for tokens."""

import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from fastapi import FastAPI, Request, Response

from batonserve.router.api.generation import Generation
from batonserve.router.api.http import Generated, LazyResponse, json_response
from batonserve.router.api.lazy_json import lazy_list
from batonserve.router.api.openai.replies import ChatReply, CompletionReply, Json, Reply
from batonserve.router.api.openai.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from batonserve.router.api.reply_limits import JoinedDeltas
from batonserve.router.text.preprocessor import Job
from batonserve.settings import ANY_MODEL


class OpenAIRoutes:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._model = generation.model
        self._preprocessor = generation.preprocessor
        self._started = int(time.time())
        self.posts: dict[str, tuple[Callable[..., Any], Any]] = {
            "/v1/chat/completions": (self.chat, ChatRequest),
            "/v1/completions": (self.complete, CompletionRequest),
            "/tokenize": (self.tokenize, TokenizeRequest),
            "/detokenize": (self.detokenize, DetokenizeRequest),
        }

    def add_to(self, app: FastAPI) -> None:
        """All but its `posts`."""
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)

    async def chat(self, http: Request) -> Response:
        return self._respond(await self._generation.read_chat(http, ChatRequest, self._chat), http)

    async def complete(self, http: Request) -> Response:
        return self._respond(await self._generation.read(http, self._complete), http)

    async def tokenize(self, http: Request) -> Response:
        return await self._generation.read_chat(http, TokenizeRequest, self._tokenize)

    async def detokenize(self, http: Request) -> Response:
        return await self._generation.read(http, self._detokenize)

    async def models(self) -> Response:
        names = (*self._generation.model_names, *self._generation.adapters.named)
        return json_response({"object": "list", "data": list(map(self._model_card, names))})

    async def model(self, name: str) -> Response:
        self._generation.check_model(name)
        return json_response(self._model_card(self._model if name in ANY_MODEL else name))

    def _chat(self, request: ChatRequest) -> Reply:
        with request.blaming():
            return self._reply(
                ChatReply, request, [self._preprocessor.chat(request, request.params(self._preprocessor.defaults))]
            )

    def _complete(self, body: bytes) -> Reply:
        request = CompletionRequest.parse(body)
        self._generation.check_model(request.model)
        with request.blaming():
            params = request.params(self._preprocessor.defaults)
            jobs = self._preprocessor.prompts(request.prompts(params), params, request.add_special_tokens)
        return self._reply(CompletionReply, request, jobs)

    def _tokenize(self, request: TokenizeRequest) -> Response:
        preprocessor = self._preprocessor
        if request.prompt is None:
            tokens = preprocessor.check_ids(preprocessor.encoder.chat(request)[0], "prompt_token_ids")
        else:
            special = request.add_special_tokens or "add_special_tokens" not in request.model_fields_set
            tokens = preprocessor.encoder.text(request.prompt, "prompt", special)
        pieces = lazy_list(map(preprocessor.tokenizer.core.id_to_token, tokens)) if request.return_token_strs else None
        counts = {"count": len(tokens), "max_model_len": preprocessor.max_length}
        return LazyResponse(counts | {"tokens": tokens, "token_strs": pieces})

    def _detokenize(self, body: bytes) -> Response:
        request = DetokenizeRequest.parse(body)
        self._preprocessor.tokenizer.require("tokens")
        self._generation.check_model(request.model)
        return json_response(
            {"prompt": self._preprocessor.tokenizer.decode(self._preprocessor.check_ids(request.tokens, "tokens"))}
        )

    def _model_card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "baton"}
        parent = None if name in self._generation.model_names else self._model
        return card | {"max_model_len": self._preprocessor.max_length, "parent": parent}

    def _reply(self, kind: type[Reply], request: GenerationRequest, jobs: list[Job]) -> Reply:
        answers, tokenizer = self._generation.answers(jobs, request.model), self._preprocessor.tokenizer
        if request.predictions:
            self._preprocessor.predict([answer.record for answer in answers], request.predictions)
        model = self._generation.reply_model(request.model)
        return kind(request, answers, tokenizer, model, self._preprocessor.routed_experts_type)

    def _respond(self, reply: Reply, http: Request) -> Response:
        return Generated(functools.partial(self._bodies, reply, http), reply.request.stream)

    async def _bodies(self, reply: Reply, http: Request) -> AsyncGenerator[Json, None]:
        request = reply.request
        joined = JoinedDeltas(len(reply.answers))
        deltas = self._generation.deltas(reply.answers, http, is_interruptible=True)
        async with contextlib.aclosing(deltas):
            async for index, delta in deltas:
                if request.stream:
                    yield reply.chunk(index, delta)
                else:
                    joined.absorb(index, delta)
        if not request.stream:
            yield reply.whole(joined.deltas)
        elif request.stream_options.include_usage:
            yield reply.usage_chunk()
