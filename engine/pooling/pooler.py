"""Turns a step's hidden states into the outputs of the prompts that it has completed."""

from collections.abc import Iterable

import numpy as np

from batonserve.engine.inputs.adapter_cache import AdapterCache
from batonserve.engine.model_runner import HiddenStates
from batonserve.engine.pooling.accumulator import Accumulator
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import PoolingSequence, State
from batonserve.errors import RequestError
from batonserve.kernels.tensor import convert
from batonserve.messages import Failure, Output, PoolingTask, PromptReport
from batonserve.models.pooling_model import PoolingModel

NOT_FINITE = Failure(
    "The model's hidden states are not finite (NaN or infinite): its activations overflow, or its weights are damaged. "
    "If it runs in float16, serve it with --dtype bfloat16.",
    "non_finite_hidden_states",
    status=500,
)


class Pooler:
    def __init__(self, scheduler: Scheduler, model: PoolingModel, adapters: AdapterCache | None) -> None:
        self._scheduler = scheduler
        self._model = model
        self._adapters = adapters

    def accumulator(self, task: PoolingTask, length: int) -> Accumulator:
        if not 0 <= task.first < length:
            raise RequestError(f"{length} tokens cannot be pooled from position {task.first}")
        return Accumulator(self._model.pooling.modes, task.first, length)

    def take(self, hidden_states: Iterable[HiddenStates]) -> list[Output]:
        """After the scheduler has taken in their step."""
        outputs = []
        for sequence, start, rows in hidden_states:
            if sequence.state is State.DONE:
                continue
            sequence.accumulator.add(start, convert(rows.array, "float32"))
            if sequence.accumulator.is_complete:
                self._scheduler.remove(sequence)
                outputs.append(self._output(sequence))
        return outputs

    def _output(self, sequence: PoolingSequence) -> Output:
        output = Output(sequence.id, 0, "stop", position=len(sequence.tokens))
        values = sequence.accumulator.vector()
        if _fit_float32(values):
            adapted = self._adapters.holders[sequence].traits.score if self._adapters and sequence.adapter else None
            values = self._model.project(values, adapted)
        if _fit_float32(values):
            pooled = values.astype("<f4").tobytes()
            output.prompt_report = PromptReport(sequence.stats.cached_tokens or 0, [], pooled=pooled)
        else:
            output.error = NOT_FINITE
        return output


def _fit_float32(values: np.ndarray) -> bool:
    """False for a NaN too."""
    return bool(np.abs(values).max() <= np.finfo(np.float32).max)
