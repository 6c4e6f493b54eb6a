"""Gets a line's result from the server."""

import datetime

import msgspec

from batonserve.cluster.batch import bodies
from batonserve.cluster.batch.input_file import RequestLine
from batonserve.cluster.batch.retries import Retrier
from batonserve.router.text.request_body import Json


class Answerer:
    def __init__(self, retrier: Retrier, defaults: bodies.Defaults, date: datetime.date) -> None:
        self._retrier = retrier
        self._defaults = defaults
        self._date = date

    async def ask(self, line: RequestLine) -> tuple[int, Json]:
        """The status and the body, which still counts its cache hits."""
        body = bodies.request_body(line, self._defaults)
        status, reply = await self._retrier.post(line.url, body)
        while _was_disturbed(reply):
            status, reply = await self._retrier.post(line.url, body)
        if status == 200:
            bodies.settle(reply, line, self._date)
        return status, reply


def _was_disturbed(reply: Json) -> bool:
    """Whether a pause or a change of weights has cut an answer short, or has had other weights finish it."""
    return any(
        choice.get("finish_reason") == "abort" or len(choice.get("weight_versions", ())) > 1
        for choice in reply.get("choices", ())
    )


async def has_own_date(retrier: Retrier, model: str) -> bool:
    """Whether the chat template prints a fixed date unless it is given one, as Llama 3.1's does.

    Such a template is given none, or a line's answer would not be that of the same request outside a batch.
    """

    async def tokenize(date: datetime.datetime | None) -> object:
        chat = {"model": model, "messages": [{"role": "user", "content": "?"}], "chat_template_date": date}
        return await retrier.post("/tokenize", msgspec.json.encode(chat))

    undated = await tokenize(None)
    if undated == await tokenize(datetime.datetime.now(datetime.UTC)):
        return False
    return undated == await tokenize(None)  # unless the clock has just ticked
