"""KoboldAI's routes, with those of KoboldCpp's additions that its clients rely on."""

import contextlib
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response

from batonserve.errors import RequestError
from batonserve.router.api.auth import ABORT_PATH
from batonserve.router.api.generation import Generation
from batonserve.router.api.http import Generated, json_response, read_body
from batonserve.router.api.kobold.requests import AbortRequest, KoboldRequest, TokenCountRequest
from batonserve.router.api.openai.replies import Json
from batonserve.router.call import current_call
from batonserve.router.dispatch.aborts import Aborts
from batonserve.router.text.postprocessor import Answer, Delta
from batonserve.sampling_params import SamplingParams

_MOST_ABORT_BYTES = 2**14


class KoboldRoutes:
    def __init__(self, generation: Generation, aborts: Aborts) -> None:
        self._generation = generation
        self._preprocessor = generation.preprocessor
        self._aborts = aborts
        self.posts: dict[str, tuple[Callable[..., Any], Any]] = {
            "/api/v1/generate": (self.generate, KoboldRequest),
            "/api/extra/generate/stream": (self.stream, KoboldRequest),
            "/api/extra/tokencount": (self.count, TokenCountRequest),
            ABORT_PATH: (self.abort, AbortRequest),
        }

    def add_to(self, app: FastAPI) -> None:
        """All but `posts`. Clients offer streaming, stop strings and samplers only to these names and versions."""
        context = {"value": self._preprocessor.max_length}
        facts: dict[str, Json] = {
            "v1/model": {"result": self._generation.model},
            "v1/info/version": {"result": "1.2.4"},
            "v1/config/max_length": context,
            "v1/config/max_context_length": context,
            "v1/config/soft_prompt": {"value": ""},
            "v1/config/soft_prompts_list": {"values": []},
            "extra/version": {"result": "KoboldCpp", "version": "1.63"},
            "extra/true_max_context_length": context,
            "extra/preloadstory": {},
        }
        for path, fact in facts.items():
            app.get(f"/api/{path}")(_stating(fact))
            if path.startswith("v1/"):
                app.get(f"/api/latest/{path.removeprefix('v1/')}", include_in_schema=False)(_stating(fact))
        app.post("/api/latest/generate", include_in_schema=False)(self.generate)

    async def generate(self, http: Request) -> Response:
        return await self._respond(http, streamed=False)

    async def stream(self, http: Request) -> Response:
        return await self._respond(http, streamed=True)

    async def count(self, http: Request) -> Response:
        return await self._generation.read(http, self._count)

    async def abort(self, http: Request) -> Response:
        """SillyTavern sends no body. It hangs up as well, and that ends its generation."""
        request = AbortRequest.parse(await read_body(http, _MOST_ABORT_BYTES) or b"{}")
        return json_response({"success": await self._aborts.abort(_own(request.genkey))})

    def _count(self, body: bytes) -> Response:
        request = TokenCountRequest.parse(body)
        tokens = self._preprocessor.encoder.text(request.prompt, "prompt", request.special)
        return json_response({"value": len(tokens), "ids": tokens})

    async def _respond(self, http: Request, streamed: bool) -> Response:
        request, size = await self._generation.read(http, lambda body: (KoboldRequest.parse(body), len(body)))
        return Generated(functools.partial(self._bodies, request, size, http, streamed), streamed)

    @functools.cached_property
    def _end_tokens(self) -> tuple[int, ...]:
        """Not before a request needs them, since a pooling model refuses to make such a record."""
        return self._preprocessor.prompts([[0]], SamplingParams(seed=0))[0].record.stop_tokens

    def _answers(self, request: KoboldRequest, streamed: bool) -> list[Answer]:
        self._generation.check_model(request.model)
        with request.blaming():
            params = request.params(self._preprocessor.defaults, self._end_tokens)
            if streamed and params.n > 1:
                raise RequestError("n must be 1 in a stream, whose events do not say which answer they are of.", "n")
            return self._generation.answers(
                self._preprocessor.prompts([request.fit(self._preprocessor, params)], params), request.model
            )

    async def _bodies(
        self, request: KoboldRequest, size: int, http: Request, streamed: bool
    ) -> AsyncGenerator[Json, None]:
        with self._aborts.watch(_own(request.genkey)) as halt:  # before preprocessing, which a grammar can make long
            answers = await self._generation.on_thread(size, lambda: self._answers(request, streamed))
            joined = [Delta() for _ in answers]
            async with contextlib.aclosing(self._generation.deltas(answers, http, halt=halt)) as deltas:
                async for index, delta in deltas:
                    joined[index].absorb(delta)
                    if streamed:
                        yield {"token": delta.text, "finish_reason": delta.finish}
        if not streamed:
            yield {"results": list(map(_result, answers, joined)), "sampler_seed": answers[0].record.params.seed}
        elif not joined[0].finish:
            yield {"token": "", "finish_reason": "abort"}


def _own(genkey: str) -> str:
    """Another API key's generation cannot be aborted."""
    return genkey and current_call().tenant.private(genkey)


def _result(answer: Answer, joined: Delta) -> Json:
    counts = {"prompt_tokens": answer.record.prompt_length, "completion_tokens": len(joined.tokens)}
    return {"text": joined.text, "finish_reason": joined.finish or "abort", **counts}


def _stating(body: Json) -> Callable[[], Awaitable[Response]]:
    async def fact() -> Response:
        return json_response(body)

    return fact
