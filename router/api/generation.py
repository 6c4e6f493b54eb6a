"""The way from a body to its deltas, which OpenAI's routes and KoboldAI's share."""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
from starlette.requests import Request

from batonserve.errors import RequestError
from batonserve.messages import Adapter, encode
from batonserve.router.api.choices import Deltas, generate_all
from batonserve.router.api.event_ids import EventId, Progress
from batonserve.router.api.event_stream import EventStream
from batonserve.router.api.http import read_body
from batonserve.router.api.openai.requests import ChatRequest, TokenizeRequest
from batonserve.router.api.reply_limits import check_prompts
from batonserve.router.call import current_call
from batonserve.router.control.adapters import AdapterCatalog
from batonserve.router.control.controller import Controller
from batonserve.router.dispatch.aborts import Halt
from batonserve.router.dispatch.weights_binding import WeightsBinding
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
        self._event_ids = settings.event_ids
        self._caches_prefixes = settings.enable_prefix_caching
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
        readers = self._readers[size > _LARGE_BODY]
        return await asyncio.get_running_loop().run_in_executor(readers, contextvars.copy_context().run, work)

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
            current_call().records.update(encode(msgspec.structs.replace(job.record, grammar=None)))
        tokenizer, early_stop = self.preprocessor.tokenizer, self.preprocessor.early_stop
        return [Answer(tokenizer, record, job.markup, early_stop) for job in jobs for record in job.choices()]

    def _within_limit(self, params: SamplingParams) -> SamplingParams:
        most = self._max_tokens
        if most is None or (params.max_tokens and params.max_tokens <= most):
            return params
        return msgspec.structs.replace(params, max_tokens=most, min_tokens=min(params.min_tokens, most))

    def deltas(
        self,
        answers: list[Answer],
        http: Request,
        one_by_one: bool = False,
        halt: Halt | None = None,
        is_interruptible: bool = False,
    ) -> Deltas:
        """Once `halt` is called they just end, and leave their answers without a finish.

        A reply `is_interruptible` by a change of weights if its dialect can say so.
        """
        parent = {name: http.headers[name] for name in ("traceparent", "tracestate") if name in http.headers}
        binding = WeightsBinding(is_interruptible)
        stream = EventStream.of(http.scope)
        if not stream:
            return self._deltas(answers, parent, binding, one_by_one, halt)
        progress = stream.begin(len(answers), self._event_ids)
        if progress.last:
            self._bind_as_before(binding, progress.last)
        # A delta has one token, so that the events do not depend on which tokens came together.
        return _streamed(self._deltas(answers, parent, binding, True, halt), answers, binding, stream, progress)

    def _bind_as_before(self, binding: WeightsBinding, last: EventId) -> None:
        """While no worker is ready, the request waits, and its first token tells whether it can go on."""
        binding.is_interruptible = False  # what the client has must be made again by the same weights
        ready = [worker for worker in self._controller.workers if worker.state == "ready"]
        alike = [worker for worker in ready if not last.refusal(worker)]
        if alike:
            binding.token_came(alike[0])
        elif ready and (refusal := last.refusal(ready[0])):
            raise refusal

    async def _deltas(
        self,
        answers: list[Answer],
        parent: dict[str, str],
        binding: WeightsBinding,
        one_by_one: bool,
        halt: Halt | None,
    ) -> Deltas:
        current_call().tenant.admit([answer.record for answer in answers], time.monotonic())
        patience = self._patience
        async with contextlib.AsyncExitStack() as ending:
            ending.enter_context(self._controller.dispatcher.bind_weights(binding))
            deltas = generate_all(self._controller, answers, binding, one_by_one, parent, self._caches_prefixes)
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


async def _streamed(
    deltas: Deltas, answers: list[Answer], binding: WeightsBinding, stream: EventStream, progress: Progress
) -> Deltas:
    """Tells the stream whose events its dialect is about to write, and sends them before it waits for more."""
    begun = set[int]()
    finished = 0
    async with contextlib.aclosing(deltas):
        async for index, delta in deltas:
            if not begun:
                progress.began_on(binding.worker)
            progress.lane = index
            if index not in begun:
                begun.add(index)
                report = answers[index].prompt_report
                report.cached_tokens = progress.cached_tokens(report.cached_tokens)
            yield index, delta
            finished += delta.finish is not None
            if not delta.is_followed:
                await stream.flush()
    if finished == len(answers):
        progress.answers_ended()
    else:
        stream.cut_short()
