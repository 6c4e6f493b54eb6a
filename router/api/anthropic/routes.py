"""Anthropic's routes: messages, their token counts, and the list of models."""

import contextlib
import datetime
import functools
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.routing import Match, Route
from starlette.types import Scope

from batonserve.errors import RequestError
from batonserve.router.api.anthropic.replies import MessageReply
from batonserve.router.api.anthropic.requests import CountTokensRequest, MessagesRequest
from batonserve.router.api.anthropic.translation import Translator, blaming
from batonserve.router.api.generation import Generation
from batonserve.router.api.http import Generated, error_response, json_response, read_body
from batonserve.router.api.openai.requests import ChatRequest
from batonserve.router.api.wire_formats import ANTHROPIC, ANTHROPIC_PATHS
from batonserve.router.text.request_body import Json
from batonserve.settings import ANY_MODEL

Sent = TypeVar("Sent", bound=CountTokensRequest)
Result = TypeVar("Result")


class AnthropicRoutes:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._preprocessor = generation.preprocessor
        self._translator = Translator(generation.preprocessor)
        self._started = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
        self.posts: dict[str, tuple[Callable[..., Any], Any]] = {
            "/v1/messages": (self.messages, MessagesRequest),
            "/v1/messages/count_tokens": (self.count_tokens, CountTokensRequest),
        }

    def add_to(self, app: FastAPI) -> None:
        """All but its `posts`."""
        app.router.routes.append(_ForAnthropicsClients("/v1/models", self.models))
        app.router.routes.append(_ForAnthropicsClients("/v1/models/{name:path}", self.model))

    async def messages(self, http: Request) -> Response:
        reply = await self._read(http, MessagesRequest, self._reply)
        return Generated(functools.partial(self._bodies, reply, http), reply.chat.stream)

    async def count_tokens(self, http: Request) -> Response:
        count = await self._read(http, CountTokensRequest, self._count)
        return json_response({"input_tokens": count}, headers=ANTHROPIC.headers())

    async def models(self, _: Request) -> Response:
        """All on one page."""
        names = [*self._generation.model_names, *self._generation.adapters.named]
        page = {"data": list(map(self._model_card, names)), "has_more": False}
        return json_response(page | {"first_id": names[0], "last_id": names[-1]}, headers=ANTHROPIC.headers())

    async def model(self, http: Request) -> Response:
        name = http.path_params["name"]
        try:
            self._generation.check_model(name)
        except RequestError as error:
            return error_response(error, ANTHROPIC_PATHS)
        card = self._model_card(self._generation.model if name in ANY_MODEL else name)
        return json_response(card, headers=ANTHROPIC.headers())

    async def _read(self, http: Request, kind: type[Sent], work: Callable[[Sent, ChatRequest], Result]) -> Result:
        body = await read_body(http)

        def translate() -> tuple[Sent, ChatRequest]:
            request = kind.parse(body)
            return request, self._translator.chat(request)

        request, chat = await self._generation.on_thread(len(body), translate)
        with blaming(request), chat.blaming():
            return await self._generation.prepare_chat(chat, len(body), functools.partial(work, request))

    def _reply(self, request: MessagesRequest, chat: ChatRequest) -> MessageReply:
        job = self._preprocessor.chat(chat, chat.params(self._preprocessor.defaults))
        (answer,) = self._generation.answers([job], chat.model)
        model = self._generation.reply_model(chat.model)
        return MessageReply(request, chat, answer, model, self._preprocessor.max_length)

    def _count(self, _: CountTokensRequest, chat: ChatRequest) -> int:
        return len(self._preprocessor.encoder.chat(chat)[0])

    def _model_card(self, name: str) -> Json:
        card = {"type": "model", "id": name, "display_name": name, "created_at": self._started, "lifecycle": "active"}
        most = self._preprocessor.max_length - 1  # A prompt and an answer each have at least one token.
        return card | {"max_input_tokens": most, "max_tokens": most}

    async def _bodies(self, reply: MessageReply, http: Request) -> AsyncGenerator[Json, None]:
        streamed = reply.chat.stream
        deltas = self._generation.deltas([reply.answer], http)
        async with contextlib.aclosing(deltas):
            async for _, delta in deltas:
                events = reply.events(delta)
                if streamed:
                    for event in events:
                        yield event
        if not streamed:
            yield reply.whole()


class _ForAnthropicsClients(Route):
    """A path that OpenAI's API has too. Anthropic's clients are those that send its version header."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child_scope = super().matches(scope)
        if match != Match.NONE and "anthropic-version" not in Headers(scope=scope):
            return Match.NONE, {}
        return match, child_scope
