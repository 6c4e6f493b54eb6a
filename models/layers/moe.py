"""The feed-forward parts that are mixtures of experts."""

from dataclasses import dataclass

from batonserve.errors import BatonError
from batonserve.kernels.tensor import Tensor
from batonserve.models.layers.context import Context, Rows
from batonserve.models.layers.experts import Mixture
from batonserve.models.layers.interface import FeedForward, LoadedFeedForward
from batonserve.models.layers.linear import Linear
from batonserve.models.layers.mlp import GatedMLP, PlainMLP
from batonserve.models.layers.norm import NoNorm, RMSNorm, Update
from batonserve.models.row_metadata import RowInput, RowMetadata
from batonserve.models.shard import Shard
from batonserve.models.traits import Experts, SquaredReLUExperts


@dataclass(frozen=True)
class MixtureOfExperts(FeedForward):
    experts: Experts

    def __post_init__(self) -> None:
        experts = self.experts
        unsupported = {
            "gated experts with a wide_router": experts.gated and experts.wide_router,
            "a linear_bias with a wide_router or shared experts": experts.linear_bias
            and (experts.wide_router or experts.shared),
            "learned_scales with a scale": experts.learned_scales and experts.scale != 1,
        }
        for combination, present in unsupported.items():
            if present:
                raise BatonError(f"The architecture has {combination}, which is not supported.")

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


@dataclass(frozen=True)
class ExpertsBesideMLP(MixtureOfExperts):
    """As in Gemma 4: `norm(mlp(x)) + norm(experts)`. The router and the experts each normalise the residual."""

    mlp: GatedMLP
    epsilon: float

    def linears(self, hidden: int, shard: Shard) -> tuple[Linear, ...]:
        return self.mlp.linears(hidden, shard)

    def load(self, context: Context) -> LoadedFeedForward:
        return LoadedExpertsBesideMLP(self, context)


@dataclass(frozen=True)
class ExpertsWithSharedMLP(MixtureOfExperts):
    """`experts(x) + mlp(x)`. The MLP runs apart, so it may have any size and format, and an adapter may change it.

    Experts that are narrower than `x` stand between two projections, to their width and back.
    """

    mlp: GatedMLP | PlainMLP

    def linears(self, hidden: int, shard: Shard) -> tuple[Linear, ...]:
        return *self.mlp.linears(hidden, shard), *self.projections(hidden, shard)

    def projections(self, hidden: int, shard: Shard) -> tuple[Linear, ...]:
        if not (isinstance(self.experts, SquaredReLUExperts) and self.experts.latent):
            return ()
        latent = self.experts.latent
        return (
            Linear({"mlp.fc1_latent_proj": latent}, hidden, shard.rows(latent), self.mlp.bias),
            Linear({"mlp.fc2_latent_proj": hidden}, latent, shard.rows(hidden), self.mlp.bias),
        )

    def load(self, context: Context) -> LoadedFeedForward:
        return LoadedExpertsWithSharedMLP(self, context)


class LoadedExperts(LoadedFeedForward):
    def __init__(self, experts: Experts, context: Context, module: str) -> None:
        workspace = context.workspace
        self._kernels = workspace.kernels
        self._top_k = experts.top_k
        self._mixture = workspace.once(
            experts, lambda: Mixture(experts, workspace.hidden, workspace.kernels, workspace.ranks)
        )
        self._weights = self._mixture.read(context.weights, f"{context.prefix}.{module}")
        self._route_place: tuple[int, int, int] | None = None
        """Of its choices: their cache, counted from the end, their byte of a token's entry, and each one's bytes."""
        if workspace.routes:
            extra_layer, byte = workspace.routes.place(experts.layers.index(context.index))
            self._route_place = extra_layer - workspace.routes.layers, byte, workspace.routes.choice_bytes
        self.matrices = self._weights.gate_up, self._weights.down
        self.needs_all_rows = workspace.ranks.by_requests or workspace.routes is not None

    def __call__(self, x: Tensor, rows: Rows, out: Tensor, router_input: Tensor | None = None) -> None:
        choices = self._mixture(self._weights, x, rows.batch.positions if rows.batch else None, out, router_input)
        if self._route_place and rows.batch:
            layer, byte, width = self._route_place
            cache = rows.caches[layer]
            batch = rows.batch.for_group(cache.group)
            self._kernels.store_choices(choices, self._top_k, batch, cache.blocks, byte, width)

    def run(self, x: Tensor, positions: Tensor | None, out: Tensor) -> Tensor:
        """Gives each row's choices. Rows at a negative position use no expert."""
        return self._mixture(self._weights, x, positions, out)


class LoadedExpertsBesideMLP(LoadedFeedForward):
    def __init__(self, part: ExpertsBesideMLP, context: Context) -> None:
        workspace = context.workspace
        self._mlp = part.mlp.load(context)
        self._after_mlp = RMSNorm("after_mlp_norm", part.epsilon).load(context)
        self._before_router = RMSNorm("before_router_norm", part.epsilon).load(context, workspace.hidden**-0.5)
        self._before_experts = RMSNorm("before_experts_norm", part.epsilon).load(context)
        self._experts = LoadedExperts(part.experts, context, "mlp")
        self._after_experts = RMSNorm("after_experts_norm", part.epsilon).load(context)
        self._adder = NoNorm(workspace)
        self._buffers = [workspace.buffer(name, workspace.hidden) for name in ("router input", "expert input", "mixed")]
        self.matrices = self._mlp.matrices + self._experts.matrices
        self.needs_all_rows = self._mlp.needs_all_rows or self._experts.needs_all_rows

    def __call__(self, x: Tensor, rows: Rows, out: Tensor) -> None:
        router_input, expert_input, mixed = (rows.buffers[buffer] for buffer in self._buffers)
        self._mlp(x, rows, out)
        self._after_mlp.in_place(out)
        self._before_router.of_residual(rows, None, router_input)
        self._before_experts.of_residual(rows, None, expert_input)
        self._experts(expert_input, rows, mixed, router_input)
        self._adder.add(out, self._after_experts.of_update(mixed))


class LoadedExpertsWithSharedMLP(LoadedFeedForward):
    def __init__(self, part: ExpertsWithSharedMLP, context: Context) -> None:
        workspace = context.workspace
        self._mlp = part.mlp.load(context)
        self._experts = LoadedExperts(part.experts, context, "mlp")
        self._projections = [each.load(context) for each in part.projections(workspace.hidden, workspace.ranks.shard)]
        self._adder = NoNorm(workspace)
        self._routed = workspace.buffer("routed", workspace.hidden)
        width = part.experts.width(workspace.hidden)
        self._latents = [workspace.buffer(name, width) for name in ("latent", "routed latent") if self._projections]
        self.matrices = *self._mlp.matrices, *self._experts.matrices, *(each.matrix for each in self._projections)
        self.needs_all_rows = self._mlp.needs_all_rows or self._experts.needs_all_rows

    def __call__(self, x: Tensor, rows: Rows, out: Tensor) -> None:
        routed = rows.buffers[self._routed]
        self._mlp(x, rows, out)
        if self._projections:
            to_latent, from_latent = self._projections
            latent, routed_latent = (rows.buffers[buffer] for buffer in self._latents)
            to_latent(x, latent)
            self._experts(latent, rows, routed_latent, router_input=x)
            from_latent(routed_latent, routed)
        else:
            self._experts(x, rows, routed)
        self._adder.add(out, Update(routed, None))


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
