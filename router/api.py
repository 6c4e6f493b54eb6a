"""The routes of an ingress."""

import asyncio
import contextlib
import functools
import time
from collections import Counter
from collections.abc import AsyncGenerator

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from batonserve.errors import RequestError
from batonserve.messages import Record
from batonserve.router.answer import Answer, Delta
from batonserve.router.dispatch import Dispatcher
from batonserve.router.http import Generated, error_response, json_response, read_body
from batonserve.router.intake import Intake
from batonserve.router.placement import is_exact
from batonserve.router.replies import ChatReply, CompletionReply, Json, Reply
from batonserve.router.requests import ChatRequest, CompletionRequest, GenerationRequest
from batonserve.settings import Settings

_WORKER_FIELDS = (
    *("id", "role", "state", "host", "pid", "load_score", "running", "waiting", "blocks_total", "blocks_held"),
    *("prefill_tokens", "generated_tokens", "kv_bytes_received"),
)


class Api:
    def __init__(self, settings: Settings, intake: Intake, dispatcher: Dispatcher) -> None:
        self._settings = settings
        self._model = settings.served_model_name or settings.model
        self._intake = intake
        self._dispatcher = dispatcher
        self._fleet = dispatcher.fleet
        self._started = int(time.time())
        self._assembled = False
        self._open_requests = 0

    def app(self) -> FastAPI:
        app = FastAPI(title="Baton", openapi_url=None)
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.complete)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.get("/v1/cluster")(self.cluster)
        app.get("/health")(self.health)
        for kind in (RequestError, HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, _refuse)
        return app

    async def chat(self, http: Request) -> Response:
        request = ChatRequest.parse(await read_body(http))
        self._check_model(request.model)
        record = await asyncio.to_thread(self._intake.chat, request.conversation(), request.params())
        return self._respond(request, record, ChatReply)

    async def complete(self, http: Request) -> Response:
        request = CompletionRequest.parse(await read_body(http))
        self._check_model(request.model)
        record = await asyncio.to_thread(self._intake.prompt, request.single_prompt(), request.params())
        return self._respond(request, record, CompletionReply)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def model(self, name: str) -> Response:
        self._check_model(name)
        return json_response(self._model_card())

    async def cluster(self) -> Response:
        await self._fleet.refresh()
        members = sorted(self._fleet.members, key=lambda member: member.report.id)
        workers = [{name: getattr(member.report, name) for name in _WORKER_FIELDS} for member in members]
        registry = self._fleet.registry.kind
        return json_response(
            {"model": self._model, "exact": is_exact(members), "registry": registry, "workers": workers}
        )

    async def health(self) -> Response:
        """Healthy once the workers asked for have all joined, and from then on while any is left."""
        if not self._assembled:
            await self._fleet.refresh()
        roles = Counter(member.report.role for member in self._fleet.members)
        self._assembled |= roles["prefill"] >= self._settings.prefill and roles["decode"] >= self._settings.decode
        if not (self._assembled and roles):
            raise RequestError(f"{roles['prefill']} prefill and {roles['decode']} decode workers are up.", status=503)
        return json_response({"status": "ok"})

    def _check_model(self, name: str | None) -> None:
        if name not in (None, "default", self._model):
            message = f"The model {name!r:.200} is not served here. This cluster serves {self._model!r}."
            raise RequestError(message, "model", 404, "model_not_found")

    def _model_card(self) -> Json:
        card = {"id": self._model, "object": "model", "created": self._started, "owned_by": "baton"}
        return card | {"max_model_len": self._intake.max_length}

    def _respond(self, request: GenerationRequest, record: Record, kind: type[Reply]) -> Response:
        reply = kind(self._model, self._intake.tokenizer, record, request.return_token_ids)
        return Generated(functools.partial(self._bodies, request, record, reply), request.stream)

    async def _bodies(self, request: GenerationRequest, record: Record, reply: Reply) -> AsyncGenerator[Json, None]:
        if self._open_requests >= self._settings.max_concurrency:
            raise RequestError(f"This ingress already holds {self._open_requests} requests.", status=429)
        answer, joined = Answer(self._intake.tokenizer, record), Delta()
        self._open_requests += 1
        try:
            async with contextlib.aclosing(self._dispatcher.generate(record)) as batches:
                async for outputs in batches:
                    delta = answer.extend(outputs)
                    if request.stream:
                        yield reply.chunk(delta)
                    else:
                        joined.absorb(delta)
                    if delta.finish:
                        break
        finally:
            self._open_requests -= 1
        if not request.stream:
            yield reply.whole(joined)
        elif request.stream_options.include_usage:
            yield reply.usage_chunk(answer.length)


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}.", status=error.status_code)
    return error_response(error if isinstance(error, RequestError) else RequestError("The body was cut short."))
