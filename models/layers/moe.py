"""The feed-forward parts that are mixtures of experts."""

from dataclasses import dataclass

from batonserve.errors import BatonError
from batonserve.kernels.tensor import Tensor
from batonserve.models.layers.context import Context, Rows
from batonserve.models.layers.experts import Mixture
from batonserve.models.layers.interface import FeedForward, LoadedFeedForward
from batonserve.models.row_metadata import RowInput, RowMetadata
from batonserve.models.traits import Experts


@dataclass(frozen=True)
class MixtureOfExperts(FeedForward):
    experts: Experts

    def __post_init__(self) -> None:
        if self.experts.gated and self.experts.wide_router:
            raise BatonError("The architecture has gated experts with a wide_router, which is not supported.")

    def load(self, context: Context) -> LoadedFeedForward:
        return LoadedExperts(self.experts, context, "mlp")


@dataclass(frozen=True)
class ExpertsByModality(MixtureOfExperts):
    """As in ERNIE-4.5-VL, where the text has the `experts`, and images have their own."""

    image_experts: Experts

    @property
    def row_inputs(self) -> RowInput:
        return RowInput.MODALITY

    def load(self, context: Context) -> LoadedFeedForward:
        text = LoadedExperts(self.experts, context, "mlp")
        if not context.workspace.row_metadata:  # then no row is of an image
            return text
        images = LoadedExperts(self.image_experts, context, "mlp.images")
        return LoadedExpertsByModality(text, images, context.workspace.row_metadata, context)


class LoadedExperts(LoadedFeedForward):
    def __init__(self, experts: Experts, context: Context, module: str) -> None:
        workspace = context.workspace
        self._kernels = workspace.kernels
        self._top_k = experts.top_k
        self._mixture = workspace.once(
            experts, lambda: Mixture(experts, workspace.hidden, workspace.kernels, workspace.ranks)
        )
        self._weights = self._mixture.read(context.weights, f"{context.prefix}.{module}")
        self._route_place: tuple[int, int] | None = None
        """Where its choices are kept: a cache, counted from the end, and a byte of a token's entry."""
        if workspace.routes:
            extra_layer, byte = workspace.routes.place(experts.layers.index(context.index))
            self._route_place = extra_layer - workspace.routes.layers, byte
        self.matrices = self._weights.gate_up, self._weights.down
        self.needs_all_rows = workspace.ranks.by_requests or workspace.routes is not None

    def __call__(self, x: Tensor, rows: Rows, out: Tensor) -> None:
        choices = self.run(x, rows.batch.positions if rows.batch else None, out)
        if self._route_place and rows.batch:
            layer, byte = self._route_place
            cache = rows.caches[layer]
            self._kernels.store_choices(choices, self._top_k, rows.batch.for_group(cache.group), cache.blocks, byte)

    def run(self, x: Tensor, positions: Tensor | None, out: Tensor) -> Tensor:
        """Gives each row's choices. Rows at a negative position use no expert."""
        return self._mixture(self._weights, x, positions, out)


class LoadedExpertsByModality(LoadedFeedForward):
    needs_all_rows = True

    def __init__(self, text: LoadedExperts, images: LoadedExperts, row_metadata: RowMetadata, context: Context) -> None:
        self._text = text
        self._images = images
        self._row_metadata = row_metadata
        self._kernels = context.workspace.kernels
        self._image_update = context.workspace.buffer("image update", context.workspace.hidden)
        self.matrices = text.matrices + images.matrices

    def __call__(self, x: Tensor, rows: Rows, out: Tensor) -> None:
        image_rows = self._row_metadata.image_rows[: len(x)]
        image_update = rows.buffers[self._image_update]
        self._text.run(x, self._row_metadata.text_rows[: len(x)], out)
        self._images.run(x, image_rows, image_update)
        self._kernels.overlay(image_update, image_rows, out)
