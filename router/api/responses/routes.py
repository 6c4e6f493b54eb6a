"""OpenAI's Responses API."""

import contextlib
import functools
import logging
from collections.abc import AsyncGenerator, Callable
from typing import Any

from fastapi import FastAPI, Request, Response

from batonserve.errors import RequestError
from batonserve.router.api.event_stream import EventStream
from batonserve.router.api.generation import Generation
from batonserve.router.api.http import Generated, LazyResponse, json_response, read_body
from batonserve.router.api.lazy_json import lazy_documents
from batonserve.router.api.openai.requests import ChatRequest
from batonserve.router.api.responses.history import History, conversation, load_history
from batonserve.router.api.responses.ids import new_response_id
from batonserve.router.api.responses.replies import ResponseReply, Turn
from batonserve.router.api.responses.requests import LOGPROBS, ResponsesRequest
from batonserve.router.api.responses.store import ResponseStore, StoredResponse
from batonserve.router.api.responses.tools import Toolset
from batonserve.router.api.responses.translation import blaming, to_chat
from batonserve.router.control.controller import Controller
from batonserve.router.text.request_body import Json
from batonserve.settings import Settings

_PAGE_SIZES = {str(size): size for size in range(1, 101)}
_log = logging.getLogger(__name__)


class ResponsesRoutes:
    def __init__(self, generation: Generation, settings: Settings, controller: Controller) -> None:
        self._generation = generation
        self._preprocessor = generation.preprocessor
        self._store = ResponseStore(settings, controller.dispatcher.fleet.registry, generation.on_thread)
        self._has_warned = False  # since a response was last stored
        self.posts: dict[str, tuple[Callable[..., Any], Any]] = {
            "/v1/responses": (self.create_response, ResponsesRequest),
            "/v1/responses/input_tokens": (self.count_input_tokens, ResponsesRequest),
        }

    def add_to(self, app: FastAPI) -> None:
        """All but its `posts`."""
        app.get("/v1/responses/{response_id}")(self.get_response)
        app.delete("/v1/responses/{response_id}")(self.delete_response)
        app.get("/v1/responses/{response_id}/input_items")(self.list_input_items)
        app.post("/v1/responses/{response_id}/cancel", include_in_schema=False)(_refuse_to_cancel)
        app.post("/v1/responses/compact", include_in_schema=False)(_refuse_to_compact)

    async def create_response(self, http: Request) -> Response:
        turn = await self._read(http)
        with blaming(turn.request):
            reply = await self._generation.prepare_chat(turn.chat, turn.size, lambda _: self._reply(turn))
        return Generated(functools.partial(self._bodies, reply, http), turn.request.stream)

    async def count_input_tokens(self, http: Request) -> Response:
        turn = await self._read(http)
        with blaming(turn.request):
            count = await self._generation.prepare_chat(turn.chat, turn.size, self._count)
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def get_response(self, response_id: str, http: Request) -> Response:
        query = http.query_params
        if query.get("stream", "false").lower() != "false":
            raise RequestError("A stored response cannot be streamed again. Leave stream out.", "stream")
        if LOGPROBS in (*query.getlist("include"), *query.getlist("include[]")):
            raise RequestError("Logprobs are not stored. Ask for them when the response is made.", "include")
        return LazyResponse((await self._stored(response_id)).response)

    async def delete_response(self, response_id: str) -> Response:
        if not await self._store.delete(response_id):
            raise self._store.not_found("response", response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    async def list_input_items(self, response_id: str, http: Request) -> Response:
        query = http.query_params
        limit = _PAGE_SIZES.get(query.get("limit", "20"))
        if limit is None:
            raise RequestError(f"limit must be an integer from 1 to {len(_PAGE_SIZES)}.", "limit")
        order = query.get("order", "desc")
        if order not in ("asc", "desc"):
            raise RequestError("order must be 'asc' or 'desc'.", "order")
        items = (await self._stored(response_id)).input_items
        return LazyResponse(_page(items if order == "asc" else items[::-1], query.get("after"), limit))

    async def _stored(self, response_id: str) -> StoredResponse:
        stored = await self._store.load(response_id)
        if not stored:
            raise self._store.not_found("response", response_id)
        return stored

    async def _read(self, http: Request) -> Turn:
        body = await read_body(http)
        request = await self._generation.on_thread(len(body), lambda: ResponsesRequest.parse(body))
        self._generation.check_model(request.model)
        history = await load_history(request, self._store)
        size = len(body) + history.size
        return await self._generation.on_thread(size, lambda: _translate(request, history, size))

    def _reply(self, turn: Turn) -> ResponseReply:
        chat = turn.chat
        with chat.blaming():
            job = self._preprocessor.chat(chat, chat.params(self._preprocessor.defaults))
        (answer,) = self._generation.answers([job], chat.model)
        stored = self._store.enabled and turn.request.store is not False
        return ResponseReply(
            turn, answer, self._preprocessor.tokenizer, self._generation.reply_model(chat.model), stored
        )

    def _count(self, chat: ChatRequest) -> int:
        return len(self._preprocessor.encoder.chat(chat)[0])

    async def _bodies(self, reply: ResponseReply, http: Request) -> AsyncGenerator[Json, None]:
        stream = EventStream.of(http.scope)
        try:
            async with contextlib.aclosing(self._generation.deltas([reply.answer], http, reply.one_by_one)) as deltas:
                async for _, delta in deltas:
                    events = reply.take(delta)
                    if stream and events:
                        for event in events:
                            yield event
                        stream.error_fields = {"sequence_number": event["sequence_number"] + 1}
            if reply.stored:  # before the last event, at which a client may send its next turn to any ingress
                await self._save(reply)
        except RequestError as error:
            if not (stream and stream.started):
                raise
            stream.cut_short()
            ending = reply.fail(error)
        else:
            ending = reply.end() if stream else [reply.response()]
        for body in ending:
            yield body

    async def _save(self, reply: ResponseReply) -> None:
        turn = reply.turn
        try:
            await self._store.save(reply.response(for_store=True), turn.items, turn.size)
            self._has_warned = False
        except RequestError as error:
            if not self._has_warned:
                _log.warning("A response was not stored. %s", error)
            self._has_warned = True
            if turn.request.relies_on_store:
                raise
            reply.stored = False


def _translate(request: ResponsesRequest, history: History, size: int) -> Turn:
    response_id = new_response_id()
    items = conversation(request, history, response_id)
    toolset = Toolset(request.tools)
    with blaming(request):
        return Turn(response_id, request, items, toolset, to_chat(request, items, toolset), size)


def _page(items: list[Json], after: str | None, limit: int) -> Json:
    ids = [item["id"] for item in items]
    if after is not None and after not in ids:
        raise RequestError(f"after is {after!r:.100}, which is not an input item of this response.", "after")
    start = 0 if after is None else ids.index(after) + 1
    shown = ids[start : start + limit] or [""]
    return {
        "object": "list",
        "data": lazy_documents(items[start : start + limit]),
        "first_id": shown[0],
        "last_id": shown[-1],
        "has_more": start + limit < len(items),
    }


async def _refuse_to_cancel() -> Response:
    raise RequestError("Baton runs no response in the background. To cancel one, close its connection.")


async def _refuse_to_compact() -> Response:
    raise RequestError("Baton does not compact conversations. Ask the model for a summary, and send that as input.")
