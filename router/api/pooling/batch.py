"""Has workers pool all of a request's inputs, each as a request of its own."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Sequence

from batonserve.errors import RequestError
from batonserve.router.call import current_call
from batonserve.router.control.controller import Controller
from batonserve.router.dispatch.weights_binding import WeightsBinding
from batonserve.router.text.pooling.results import PooledAnswer

MAX_IN_FLIGHT = 256
"""Of one request's inputs. The rest wait at the ingress, so that other requests find room in the workers' queues."""


async def pool_all(
    controller: Controller, answers: Sequence[PooledAnswer], parent: dict[str, str], patience: float | None
) -> str:
    """Gives the system fingerprint of the weights that served them all. A failure or a cancellation ends the rest.

    `patience` is the seconds that the first answer may take.
    """
    current_call().tenant.admit([answer.record for answer in answers], time.monotonic())
    waiting = iter(answers)

    async def take_turns(binding: WeightsBinding, first_answer: asyncio.Timeout) -> None:
        for answer in waiting:
            await _pool(controller, answer, binding, parent)
            if not first_answer.expired():
                first_answer.reschedule(None)

    with controller.dispatcher.bind_weights() as binding:
        try:
            async with asyncio.timeout(patience) as first_answer, asyncio.TaskGroup() as group:
                for _ in range(min(len(answers), MAX_IN_FLIGHT)):
                    group.create_task(take_turns(binding, first_answer))
                    await asyncio.sleep(0)  # hundreds of placements in one turn of the event loop would stall it
        except TimeoutError:
            raise RequestError(f"The cluster is busy: no input was done within {patience:g} s.", status=503) from None
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return controller.dispatcher.fleet.fingerprint(binding.worker)


async def _pool(controller: Controller, answer: PooledAnswer, binding: WeightsBinding, parent: dict[str, str]) -> None:
    latency = controller.latency
    with latency.watch(answer, parent) as timeline:
        batches = controller.dispatcher.generate(answer.record, functools.partial(latency.attempt, timeline), binding)
        async with contextlib.aclosing(batches):
            async for (output,) in batches:
                assert output.prompt_report, "a pooled prompt's result is in its report"
                answer.prompt_report = output.prompt_report
                latency.tokens(timeline, 1)
                timeline.outcome = "stop"
