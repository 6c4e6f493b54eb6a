"""Runs a mixture of experts. Shared experts are experts that every row uses, so the same kernels run them."""

from dataclasses import dataclass

import numpy as np

from batonserve.kernels.experts import Groups
from batonserve.kernels.interface import Kernels, Matrix
from batonserve.kernels.tensor import Tensor
from batonserve.models.loading.weights import Parts, Weights
from batonserve.models.shard import Ranks, Shard
from batonserve.models.traits import Experts, SquaredReLUExperts


@dataclass(frozen=True)
class ExpertLayer:
    router: Matrix
    bias: Tensor | None
    scales: Tensor | None
    gate_up: Matrix
    down: Matrix


class Mixture:
    """The buffers that all of a model's expert layers use."""

    def __init__(self, experts: Experts, hidden: int, kernels: Kernels, ranks: Ranks) -> None:
        self._experts = experts
        self._hidden = hidden
        self._width = experts.width(hidden)
        self._kernels = kernels
        self._ranks = ranks
        self._rule = experts.routing
        zeros = kernels.backend.zeros
        self._owners = owners = ranks.owners.size
        self._ours = range(ranks.owners.rank, experts.count + experts.shared, owners)
        rows = self._share(kernels.dimensions.max_rows) * owners
        slots = self._rule.slots
        dtype = kernels.dimensions.dtype
        if ranks.by_requests:
            self._rows = zeros((rows, self._width), dtype)
            self._positions = zeros((rows,), "int32")
        self._scales = None
        if experts.scale != 1:
            self._scales = kernels.backend.upload(np.full(experts.count, experts.scale, np.float32))
        self._logits = zeros((rows, experts.count * (1 + experts.wide_router) + experts.gated), "float32")
        self._choices = zeros((rows, slots), "int32")
        self._weights = zeros((rows, slots), "float32")
        counts = zeros((len(self._ours),), "int32")
        order = zeros((len(self._ours), rows), "int32")
        self._groups = Groups(counts, order, self._ours.start, owners)
        self._gated = zeros((rows, slots, experts.intermediate), dtype)
        room = zeros((rows, max(slots * self._width, hidden)), dtype)
        self._router_rows = room.view((rows, hidden))  # read before any result is written
        self._results = room.view((rows, slots, self._width))
        if owners > 1:
            self._received = zeros(self._results.shape, dtype)
            self._combined = zeros((rows // owners, self._width), dtype)
        else:
            ranks.reserve(self._gated, self._results)

    def read(self, weights: Weights, prefix: str) -> ExpertLayer:
        experts = self._experts
        count = len(self._ours)
        cut = self._ranks.shard if self._owners == 1 else Shard()

        def stack(names: tuple[str, ...], outputs: int, inputs: int) -> Matrix:
            everyone = range(experts.count + experts.shared)
            parts: Parts = {f"{prefix}.experts.{e}.{n}.weight": (outputs, inputs) for e in everyone for n in names}
            rows = cut.rows(outputs, len(parts)).reshape(len(everyone), -1)[self._ours].ravel()
            return weights.read_matrix(parts, rows, experts.linear_bias, experts=count)

        def by_expert(name: str) -> Tensor:
            return weights.read_float32(f"{prefix}.gate.{name}", (experts.count,))

        return ExpertLayer(
            self._read_router(weights, prefix),
            by_expert("e_score_correction_bias") if experts.biased else None,
            by_expert("per_expert_scale") if experts.learned_scales else self._scales,
            stack(experts.first_matrices, experts.intermediate, self._width),
            stack(("down_proj",), self._width, experts.intermediate),
        )

    def __call__(
        self, layer: ExpertLayer, x: Tensor, positions: Tensor | None, out: Tensor, router_input: Tensor | None = None
    ) -> Tensor:
        """Gives each row's choices. Rows at a negative position are padding, and use no expert.

        The router reads `x` too, unless it has a `router_input`.
        """
        kernels = self._kernels
        ranks = self._ranks
        share = self._share(len(x))
        if ranks.by_requests and positions:
            x = self._of_all_ranks(x, self._rows)
            positions = self._of_all_ranks(positions, self._positions)
            if router_input is not None:
                router_input = self._of_all_ranks(router_input, self._router_rows)
        rows = len(x)
        logits = self._logits[:rows]
        choices = self._choices[:rows]
        weights = self._weights[:rows]
        gated = self._gated[:rows]
        results = self._results[:rows]
        kernels.linear(x if router_input is None else router_input, layer.router, logits)
        kernels.route(logits, layer.bias, positions, self._rule, choices, weights, layer.scales, self._groups)
        if self._owners > 1:
            self._first_product(layer, x, gated)
            kernels.grouped_linear(gated, layer.down, self._groups, results)
            self._combine_across(share, out)
        else:
            self._first_product(layer, x, ranks.part(gated))
            ranks.join(gated)
            results = results.view((rows, self._rule.slots, ranks.shard.width(self._width)))
            kernels.grouped_linear(gated, layer.down, self._groups, results)
            kernels.combine(results.view((1, *results.shape)), choices, weights, ranks.part(out))
            ranks.join(out)
        return choices[self._ours.start * share :][:share] if ranks.by_requests else choices

    def _first_product(self, layer: ExpertLayer, x: Tensor, out: Tensor) -> None:
        """With its activation."""
        self._kernels.grouped_linear(x, layer.gate_up, self._groups, out, self._experts.gating)
        if isinstance(self._experts, SquaredReLUExperts):
            self._kernels.squared_relu(out.view((len(out), out.size // len(out))))

    def _read_router(self, weights: Weights, prefix: str) -> Matrix:
        experts = self._experts
        name = f"{prefix}.gate.weight"
        shape = experts.count, self._hidden
        if experts.wide_router:
            return self._kernels.matrix(weights.read_wide(name, shape))
        gate: Parts = {f"{prefix}.shared_expert_gate.weight": (1, self._hidden)} if experts.gated else {}
        weight = weights.read({name: shape} | gate)
        bias = weights.read({f"{prefix}.gate.bias": (experts.count,)}) if experts.linear_bias else None
        return self._kernels.matrix(weight, bias)

    def _of_all_ranks(self, own: Tensor, room: Tensor) -> Tensor:
        assert self._ranks.group, "ranks with requests of their own have a group"
        everyone = room[: self._owners * len(own)]
        self._ranks.group.all_gather(everyone, own)
        return everyone

    def _share(self, rows: int) -> int:
        """The rows that each owner of experts combines, when each has so many."""
        return rows if self._ranks.by_requests else -(-rows // self._owners)

    def _combine_across(self, share: int, out: Tensor) -> None:
        """Each rank is sent all slots of its share of the rows, and sums them as one rank would."""
        group = self._ranks.group
        assert group, "several owners have a group"
        shape = (self._owners, share, self._rule.slots, self._width)
        ours = self._ours.start * share
        group.all_to_all(received := self._received.view(shape), self._results.view(shape))
        choices = self._choices[ours : ours + share]
        weights = self._weights[ours : ours + share]
        self._kernels.combine(received, choices, weights, out if self._ranks.by_requests else self._combined[:share])
        if not self._ranks.by_requests:  # the last share may reach into the rows that the decoder has to spare
            rounded_up = Tensor(out.address, (self._owners * share, self._width), out.dtype, out.owner)
            group.all_gather(rounded_up, self._combined[:share])
