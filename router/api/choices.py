"""Runs all of a request's answers, and merges their deltas into one stream."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from batonserve.messages import WorkerReport
from batonserve.router.control.controller import Controller
from batonserve.router.dispatch.attempt import Attempt
from batonserve.router.dispatch.weights_binding import Aborted, WeightsBinding
from batonserve.router.text.postprocessor import Answer, Delta

_MOST_TOKENS = 64
"""In one turn, so that a backlog does not hold up the event loop."""
Deltas = AsyncGenerator[tuple[int, Delta], None]


def generate_all(
    controller: Controller,
    answers: list[Answer],
    binding: WeightsBinding,
    one_by_one: bool,
    parent: dict[str, str],
    caches_prefixes: bool,
) -> Deltas:
    """Yields (index in `answers`, delta). Closing it cancels whatever is unfinished."""
    most = 1 if one_by_one else _MOST_TOKENS
    workers: dict[int, WorkerReport] | None = {} if caches_prefixes else None
    streams = [
        _generate(controller, answer, binding, index, most, parent, workers) for index, answer in enumerate(answers)
    ]
    return streams[0] if len(streams) == 1 else _merge(streams, answers)


async def _generate(
    controller: Controller,
    answer: Answer,
    binding: WeightsBinding,
    index: int,
    most: int,
    parent: dict[str, str],
    workers: dict[int, WorkerReport] | None,
) -> Deltas:
    """`workers` has each answer's latest, from whose cache the later answers of its prompt take the KV."""
    with controller.latency.watch(answer, parent) as timeline:

        def on_attempt(attempt: Attempt) -> None:
            controller.latency.attempt(timeline, attempt)
            answer.note_version(attempt.worker.weights_order.weight_version)
            if workers is not None:
                workers[index] = attempt.worker

        sibling = workers.get(index - answer.record.choice) if workers else None
        batches = controller.dispatcher.generate(answer.record, on_attempt, binding, sibling)
        unreported = 0
        async with contextlib.aclosing(batches):
            while True:
                try:
                    outputs = await anext(batches)
                except Aborted:
                    timeline.outcome = "abort"
                    yield index, answer.abort()
                    return
                if not answer.length:
                    answer.system_fingerprint = controller.dispatcher.fleet.fingerprint(binding.worker)
                for start in range(0, len(outputs), most):
                    if start and not start % _MOST_TOKENS:
                        await asyncio.sleep(0)
                    delta = answer.extend(outputs[start : start + most])
                    end = start + most
                    delta.is_followed = end < len(outputs) and bool(end % _MOST_TOKENS) and not delta.finish
                    unreported += len(delta.tokens)
                    if not delta.is_followed:
                        controller.latency.tokens(timeline, unreported)
                        unreported = 0
                    timeline.outcome = delta.finish or timeline.outcome
                    yield index, delta
                    if delta.finish:
                        return


async def _merge(streams: list[Deltas], answers: list[Answer]) -> Deltas:
    """A prompt's later answers start after its first has a token, when the prompt's KV is in a cache."""
    pending: dict[asyncio.Future[tuple[int, Delta] | None], None] = {}
    ready: asyncio.Queue[asyncio.Future[tuple[int, Delta] | None]] = asyncio.Queue()

    def pull(index: int) -> None:
        task = asyncio.ensure_future(anext(streams[index], None))
        task.add_done_callback(ready.put_nowait)
        pending[task] = None

    async def start(index: int) -> None:
        pull(index)
        await asyncio.sleep(0)  # hundreds of placements in one turn of the event loop would stall it

    leaders = {index for index, answer in enumerate(answers) if answer.record.choice == 0}
    try:
        for index in sorted(leaders):
            await start(index)
        while pending:
            del pending[task := await ready.get()]
            if item := task.result():
                yield item
                pull(index := item[0])
                if index in leaders:
                    leaders.remove(index)
                    while (index := index + 1) < len(answers) and answers[index].record.choice:
                        await start(index)
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
