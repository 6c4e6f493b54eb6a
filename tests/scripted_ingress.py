"""A real ingress whose model says what a test has written, so that every shape of answer can be had."""

import itertools

import httpx2
import openai
from responses_api import result
from tiny import MARKERS

from batonserve.engine.cache.layout import CacheLayout
from batonserve.messages import Output
from batonserve.router.api.app import build_app
from batonserve.router.control.controller import Controller
from batonserve.router.control.role_assignment import Capacity
from batonserve.router.dispatch.dispatcher import Dispatcher
from batonserve.router.dispatch.fleet import Fleet
from batonserve.router.dispatch.placement import Policy


class ScriptedIngress:
    def __init__(self, preprocessor, settings, registry):
        self.tokenizer = preprocessor.tokenizer
        self.script = []
        """The next answers: a text, or a text and the error that follows it."""
        self.cuts = itertools.repeat(3)
        self.records = []
        self.dispatcher = Dispatcher(Fleet(registry, Policy(CacheLayout(16), 1, 500)), None)
        self.dispatcher.generate = self._generate
        controller = Controller(self.dispatcher, None, Capacity(), settings)
        controller.latency.tokens = lambda *_: None  # which needs a worker's attempt
        app = build_app(settings, preprocessor, controller)
        key = settings.api_key[0].get_secret_value() if settings.api_key else "none"
        self.http = httpx2.AsyncClient(
            transport=httpx2.ASGITransport(app), base_url="http://localhost", headers={"authorization": f"Bearer {key}"}
        )
        self.client = openai.AsyncOpenAI(
            base_url="http://localhost/v1", api_key=key, http_client=self.http, max_retries=0
        )

    @property
    def prompt(self):
        """The last request's."""
        return self.tokenizer.decode(self.records[-1].tokens)

    async def post(self, answer="ok", path="/v1/responses", **body):
        self.script = [answer]
        return await self.http.post(path, json=body)

    async def respond(self, answer="ok", **body):
        return result(await self.post(answer, **body))

    async def refusal(self, status=400, **body):
        reply = await self.post(**body)
        assert reply.status_code == status, reply.text
        return reply.json()["error"]

    async def _generate(self, record, *_):
        self.records.append(record)
        answer = self.script.pop(0)
        text, error = (answer, None) if isinstance(answer, str) else answer
        tokens = self.tokenizer.encode(text, False) + [MARKERS["<|end|>"]] * (not error)
        outputs = [Output("", token) for token in tokens[: record.params.max_tokens]]
        if record.params.logprobs is not None:
            for place, output in enumerate(outputs):
                output.logprob = -place / 8
                output.top = [(token, -1.0) for token in range(record.params.logprobs)]
        if not error:
            outputs[-1].finish = "stop" if len(outputs) == len(tokens) else "length"
        while outputs:
            cut = next(self.cuts)
            yield outputs[:cut]
            del outputs[:cut]
        raise error
