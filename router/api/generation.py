"""The way from a body to its deltas, which OpenAI's routes and KoboldAI's share."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
from starlette.requests import Request

from batonserve.errors import RequestError
from batonserve.messages import Adapter
from batonserve.router.api.choices import Deltas, generate_all
from batonserve.router.api.http import read_body
from batonserve.router.api.openai.requests import ChatRequest, TokenizeRequest
from batonserve.router.api.reply_limits import check_prompts
from batonserve.router.control.adapters import AdapterCatalog
from batonserve.router.control.controller import Controller
from batonserve.router.dispatch.aborts import Halt
from batonserve.router.text.postprocessor import Answer
from batonserve.router.text.preprocessor import Job, Preprocessor
from batonserve.router.text.sampling_defaults import max_tokens_limit
from batonserve.sampling_params import SamplingParams
from batonserve.settings import ANY_MODEL, Settings

_LARGE_BODY = 2**17
Result = TypeVar("Result")
Chat = TypeVar("Chat", ChatRequest, TokenizeRequest)


class Generation:
    def __init__(self, settings: Settings, preprocessor: Preprocessor, controller: Controller) -> None:
        self.model_names = settings.model_names
        self.model = settings.model_names[0]
        self.preprocessor = preprocessor
        self.adapters = AdapterCatalog(preprocessor.engine_config, controller)
        self._controller = controller
        self._max_tokens = max_tokens_limit(preprocessor.engine_config)
        self._patience = settings.max_waiting_time
        # Bodies are read off the event loop, and large ones queue only behind each other.
        self._readers = ThreadPoolExecutor(32, "preprocessor"), ThreadPoolExecutor(2, "large-preprocessor")

    async def read(self, http: Request, work: Callable[[bytes], Result]) -> Result:
        body = await read_body(http)
        return await self.on_thread(len(body), lambda: work(body))

    async def read_chat(self, http: Request, kind: type[Chat], work: Callable[[Chat], Result]) -> Result:
        body = await read_body(http)
        request = await self.on_thread(len(body), lambda: kind.parse(body))
        return await self.prepare_chat(request, len(body), work)

    async def prepare_chat(self, request: Chat, size: int, work: Callable[[Chat], Result]) -> Result:
        """No thread waits for a remote image. Even a small file may be slow to decode, so any counts as large."""
        self.check_model(request.model)
        has_images = bool(request.images)
        if has_images:
            await self.preprocessor.images.fetch(request)
        return await self.on_thread(size + _LARGE_BODY * has_images, lambda: work(request))

    def reply_model(self, name: str | None) -> str:
        """What a reply calls the model that a request named."""
        return name if name and self.check_model(name) else self.model

    async def on_thread(self, size: int, work: Callable[[], Result]) -> Result:
        """`size` is that of the body on which it works."""
        return await asyncio.get_running_loop().run_in_executor(self._readers[size > _LARGE_BODY], work)

    def check_model(self, name: str | None) -> Adapter | None:
        """Gives the adapter, if it names one."""
        if name in (*ANY_MODEL, *self.model_names):
            return None
        if not (adapter := self.adapters.named.get(name or "")):
            message = f"The model {name!r:.200} is not served here. This cluster serves {self.model!r}."
            raise RequestError(message, "model", 404, "model_not_found")
        return adapter

    def answers(self, jobs: list[Job], model: str | None) -> list[Answer]:
        adapter = self.check_model(model)
        check_prompts(jobs, self.preprocessor.routed_experts_type.itemsize)
        for job in jobs:
            job.record.adapter = adapter
            job.record.params = self._within_limit(job.record.params)
        tokenizer, early_stop = self.preprocessor.tokenizer, self.preprocessor.early_stop
        return [Answer(tokenizer, record, job.markup, early_stop) for job in jobs for record in job.choices()]

    def _within_limit(self, params: SamplingParams) -> SamplingParams:
        most = self._max_tokens
        if most is None or (params.max_tokens and params.max_tokens <= most):
            return params
        return msgspec.structs.replace(params, max_tokens=most, min_tokens=min(params.min_tokens, most))

    async def deltas(
        self, answers: list[Answer], http: Request, most_tokens: int | None = None, halt: Halt | None = None
    ) -> Deltas:
        """Once `halt` is called they just end, and leave their answers without a finish."""
        parent = {name: http.headers[name] for name in ("traceparent", "tracestate") if name in http.headers}
        patience = self._patience
        async with contextlib.AsyncExitStack() as ending:
            binding = ending.enter_context(self._controller.dispatcher.bind_weights())
            deltas = generate_all(self._controller, answers, binding, most_tokens, parent)
            ending.push_async_callback(deltas.aclose)
            while not (halt and halt.called):
                try:
                    if patience is None and not halt:  # a wait that nothing can end costs each token less
                        item = await anext(deltas, None)
                    else:
                        async with asyncio.timeout(patience) as wait:
                            with halt.cutting(wait) if halt else contextlib.nullcontext():
                                item = await anext(deltas, None)
                except TimeoutError:
                    if halt and halt.called:
                        return
                    message = f"The cluster is busy: no token came within {self._patience:g} s."
                    raise RequestError(message, status=503) from None
                if not item:
                    return
                yield item
                patience = None
