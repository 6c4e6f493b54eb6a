"""For checkpoints whose layers, here called blocks, each have a mixer alone or a feed-forward part alone.

A mixer and the feed-forward parts after it run as one `Layer`. So every layer has a cache, as in any other model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from batonserve.errors import BatonError
from batonserve.models.layers.context import Context, Rows
from batonserve.models.layers.interface import FeedForward, Mixer, Part
from batonserve.models.layers.layer import Layer, LoadedLayer
from batonserve.models.layers.norm import RMSNorm


@dataclass(frozen=True, kw_only=True)
class BlockLayer(Layer):
    """`x += part(norm(x))` for the mixer and then for each of the `feed_forwards`. All norms are like the first."""

    before_mixer: RMSNorm
    feed_forwards: tuple[FeedForward, ...] = ()
    first_block: int = field(compare=False)
    """The mixer's number in the checkpoint."""

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.mixer, *self.feed_forwards

    def numbered_parts(self, index: int) -> list[tuple[int, Part]]:
        return list(enumerate(self.parts, self.first_block))

    def load(self, context: Context) -> LoadedLayer:
        return LoadedBlockLayer(self, context)


def layers_of_blocks(blocks: Sequence[Mixer | FeedForward], norm: RMSNorm) -> list[BlockLayer]:
    layers: list[BlockLayer] = []
    for number, part in enumerate(blocks):
        if isinstance(part, Mixer):
            layers.append(BlockLayer(before_mixer=norm, mixer=part, first_block=number))
        elif layers:
            layers[-1] = replace(layers[-1], feed_forwards=(*layers[-1].feed_forwards, part))
        else:
            raise BatonError("A model whose first layer is an MLP or a mixture of experts is not supported.")
    return layers


class LoadedBlockLayer(LoadedLayer):
    def __init__(self, layer: BlockLayer, context: Context) -> None:
        super().__init__(layer, _of_block(context, layer.first_block))
        self._blocks = []
        for number, part in enumerate(layer.feed_forwards, layer.first_block + 1):
            own = _of_block(context, number)
            self._blocks.append((layer.before_mixer.load(own), part.load(own)))
        self._parts += [part for _, part in self._blocks]

    def finish(self, rows: Rows) -> None:
        super().finish(rows)
        for norm, part in self._blocks:
            part(norm.of_residual(rows, self.output(rows)), rows, rows.update)


def _of_block(context: Context, number: int) -> Context:
    return replace(context, prefix=f"{context.prefix.rpartition('.')[0]}.{number}", index=number)
