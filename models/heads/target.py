"""The decoder that a head drafts for. It keeps the hidden states that the head reads."""

from collections.abc import Callable, Sequence

import numpy as np

from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.models.adapters import AdapterSlots
from batonserve.models.config import ModelConfig
from batonserve.models.decoder import Decoder, Parameters
from batonserve.models.layers.context import Workspace
from batonserve.models.loading.weights import Weights
from batonserve.models.routes import RouteLayout
from batonserve.models.shard import Ranks


class TargetModel(Decoder):
    def __init__(
        self,
        config: ModelConfig,
        kernels: Kernels,
        weights: Weights,
        ranks: Ranks,
        routes: RouteLayout | None,
        adapters: AdapterSlots | None,
        taps: Sequence[int],
    ) -> None:
        """The head reads the inputs of the layers that are `taps`. Without any, it reads the last hidden states."""
        super().__init__(config, kernels, weights, ranks, routes, finishes=not taps, adapters=adapters)
        rows = kernels.dimensions.max_rows
        self._taps = taps
        self._tapped = kernels.backend.zeros((len(taps) * rows, config.hidden), kernels.dimensions.dtype)
        self._row_numbers = kernels.backend.upload(np.arange(rows, dtype=np.int32))

    @property
    def parameters(self) -> Parameters:
        return self._parameters

    @property
    def workspace(self) -> Workspace:
        return self._workspace

    def tapped_states(self, count: int) -> Tensor:
        """[taps, rows, hidden], of a last trunk of so many rows. They are in units of the embedding's scale."""
        return self._tapped.view((len(self._taps), count, self.config.hidden))

    def write_last_states(self, out: Tensor) -> None:
        """Those of the last trunk, after the final norm. This spends the trunk's rows, so it comes after `head`."""
        rows = self._all_rows.first(len(out))
        self._parameters.final_norm.of_residual(rows, self._parameters.layers[-1].output(rows), out)

    def rehearse(self, batch: Batch, results: Tensor, block: LayerCache) -> None:
        super().rehearse(batch, results, block)
        for layer in self._taps:
            self._tap(layer, len(batch.tokens))

    def trunk(
        self, batch: Batch, results: Tensor, caches: list[LayerCache], on_layer: Callable[[int], None] = lambda _: None
    ) -> None:
        def on_stored(layers: int) -> None:
            self._tap(layers - 1, len(batch.tokens))  # the residual is still that layer's input
            on_layer(layers)

        super().trunk(batch, results, caches, on_stored)

    def _tap(self, layer: int, count: int) -> None:
        """A gather, since a plain copy would break the chain of a GPU's kernels."""
        for index, tapped in enumerate(self._taps):
            if tapped == layer:
                out = self.tapped_states(count)[index]
                self._kernels.gather(self._all_rows.residual, self._row_numbers[:count], out)
