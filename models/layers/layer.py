"""A layer: a mixer and a feed-forward part, joined by norms and residuals."""

from collections.abc import Hashable
from dataclasses import dataclass

from batonserve.errors import BatonError
from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.interface import Matrix
from batonserve.kernels.tensor import Tensor
from batonserve.models.layers.context import Context, Rows
from batonserve.models.layers.interface import FeedForward, LoadedPart, Mixer, Part
from batonserve.models.layers.norm import LoadedNorm, NoNorm, RMSNorm, Update


@dataclass(frozen=True, kw_only=True)
class Layer:
    """`x += after_mixer(mixer(before_mixer(x)))`, and then the same with the feed-forward part.

    Llama has the norms before, OLMo 2 those after, and Gemma all four.
    """

    before_mixer: RMSNorm | None = None
    mixer: Mixer
    after_mixer: RMSNorm | None = None
    before_feed_forward: RMSNorm | None = None
    feed_forward: FeedForward | None = None
    after_feed_forward: RMSNorm | None = None
    output_scalar: str | None = None
    """The name of a tensor of one value, by which `x` is multiplied at the end, as in Gemma 4."""

    def __post_init__(self) -> None:
        if any(norm and norm.bias for norm in (self.after_mixer, self.after_feed_forward)):
            raise BatonError("A norm after a layer's part cannot have a bias.")
        if self.output_scalar and not self.after_feed_forward:
            raise BatonError("A layer with an output_scalar needs after_feed_forward.")
        if not self.feed_forward and (self.before_feed_forward or self.after_feed_forward):
            raise BatonError("A layer without a feed_forward part cannot have norms around one.")

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.mixer, self.feed_forward) if self.feed_forward else (self.mixer,)

    @property
    def normalises_inputs(self) -> bool:
        return bool(self.before_mixer and (self.before_feed_forward or not self.feed_forward))

    def numbered_parts(self, index: int) -> list[tuple[int, Part]]:
        """Of the layer at this `index`: each part, after the number that its tensors' names have."""
        return [(index, part) for part in self.parts]

    def load(self, context: Context) -> "LoadedLayer":
        return LoadedLayer(self, context)


@dataclass(frozen=True, kw_only=True)
class ParallelLayer(Layer):
    """The feed-forward part does not see what the mixer adds. It shares `before_mixer`, unless it has its own norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.before_mixer:
            raise BatonError("A ParallelLayer needs a norm before its parts. Give it as before_mixer.")

    @property
    def normalises_inputs(self) -> bool:
        return True

    def load(self, context: Context) -> "LoadedLayer":
        return LoadedParallelLayer(self, context)


class LoadedLayer:
    """A step calls `store`, then the mixer's `mix`, then `finish`."""

    def __init__(self, layer: Layer, context: Context) -> None:
        def load_norm(norm: RMSNorm | None) -> LoadedNorm | NoNorm:
            return norm.load(context) if norm else NoNorm(context.workspace)

        self._layer = layer
        self._before_mixer = load_norm(layer.before_mixer)
        self.mixer = layer.mixer.load(context)
        self._after_mixer = load_norm(layer.after_mixer)
        self._before_feed_forward = load_norm(layer.before_feed_forward)
        self._feed_forward = layer.feed_forward.load(context) if layer.feed_forward else None
        self._after_feed_forward = load_norm(layer.after_feed_forward)
        self._output_scalar = None
        if layer.output_scalar:
            self._output_scalar = context.weights.read_float32(f"{context.prefix}.{layer.output_scalar}", (1,))
        self._parts: list[LoadedPart] = [self.mixer, self._feed_forward] if self._feed_forward else [self.mixer]

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for part in self._parts for matrix in part.matrices]

    @property
    def needs_all_rows(self) -> bool:
        """For `finish`."""
        return any(part.needs_all_rows for part in self._parts)

    @property
    def kind(self) -> Hashable:
        """Layers of one kind run the same kernels. A checkpoint may have quantised only some."""
        packings = (matrix.packing for matrix in self.matrices)
        return self._layer, *(each and (each.scheme, each.prepares, each.scales.shape) for each in packings)

    def store(self, rows: Rows, update: Update | None, batch: Batch, cache: LayerCache) -> None:
        """`update` is what the layer before has left."""
        self.mixer.store(self._before_mixer.of_residual(rows, update), rows, batch, cache)

    def finish(self, rows: Rows) -> None:
        self.mixer.project(rows, rows.update)
        if self._feed_forward:
            self._feed_forward(self._feed_forward_input(rows), rows, rows.update)

    def output(self, rows: Rows) -> Update:
        """What `finish` has left for the next norm to add."""
        norm = self._after_feed_forward if self._feed_forward else self._after_mixer
        return norm.of_update(rows.update, self._output_scalar)

    def _feed_forward_input(self, rows: Rows) -> Tensor:
        return self._before_feed_forward.of_residual(rows, self._after_mixer.of_update(rows.update))


class LoadedParallelLayer(LoadedLayer):
    def __init__(self, layer: Layer, context: Context) -> None:
        super().__init__(layer, context)
        self._adder = NoNorm(context.workspace)

    @property
    def needs_all_rows(self) -> bool:
        """The mixer's input is kept only there."""
        return True

    def _feed_forward_input(self, rows: Rows) -> Tensor:
        self._before_feed_forward.of_residual(rows, None)
        self._adder.of_residual(rows, self._after_mixer.of_update(rows.update))
        return rows.normed
