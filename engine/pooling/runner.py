"""Runs a pooling model's steps. They end after the trunk, with a copy of the hidden states that are wanted."""

from batonserve.engine.model_runner import Flight, HiddenStates, ModelRunner
from batonserve.engine.rank_group import RankGroup
from batonserve.engine.sequence import PoolingSequence
from batonserve.kernels.interface import Kernels
from batonserve.models.pooling_model import PoolingModel


class PoolingRunner(ModelRunner):
    model: PoolingModel

    def __init__(self, model: PoolingModel, kernels: Kernels, padded: bool, rank_group: RankGroup) -> None:
        super().__init__(model, kernels, padded, rank_group)
        shape = kernels.dimensions.max_rows, model.config.hidden
        # Two steps can be in flight, and each has a host buffer of its own.
        self._host_states = [self._backend.pinned(shape, kernels.dimensions.dtype) for _ in range(2)]

    def _warm_up_sampling(self) -> None:
        """Nothing is sampled."""

    def _capture_sampling(self) -> None:
        """Nothing is sampled."""

    def _finish(self, flight: Flight) -> None:
        """Every rank has the whole of each row, so the first takes them alone."""
        self._host_states.reverse()
        host = self._host_states[0]
        step = flight.step
        states = []
        end_row = 0
        for sequence, start, count in zip(step.sequences, step.starts, step.counts, strict=True):
            end_row += count
            if not isinstance(sequence, PoolingSequence):
                continue
            first = max(start, sequence.accumulator.position)
            wanted = start + count - first
            if wanted > 0:
                rows = slice(end_row - wanted, end_row)
                self._backend.copy(host[rows], self.model.hidden_states[rows])
                states.append(HiddenStates(sequence, first, host[rows]))
        flight.hidden_states = states
        super()._finish(flight)
