"""Launches the mixture-of-experts kernels. The choice of tiles changes no bits."""

from functools import partial

from triton import cdiv, next_power_of_2

from batonserve.kernels.batch import Batch
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.experts import SWIGLU, Gating, Groups, Routing
from batonserve.kernels.gpu import experts
from batonserve.kernels.gpu.fitting import is_roomy, launch_fitted
from batonserve.kernels.gpu.launch import Launcher
from batonserve.kernels.gpu.tiles import Tile, Tiles, product_name
from batonserve.kernels.interface import Matrix
from batonserve.kernels.tensor import Tensor


class Mixture:
    def __init__(self, launch: Launcher, card: Card, tiles: Tiles) -> None:
        self._tiles = tiles
        self._launch = launch
        self._roomy = is_roomy(card)

    def route(
        self,
        logits: Tensor,
        bias: Tensor | None,
        scales: Tensor | None,
        positions: Tensor | None,
        rule: Routing,
        choices: Tensor,
        weights: Tensor,
        groups: Groups | None,
    ) -> None:
        """One row's program lists its slots itself, which saves a kernel."""
        rows, width = logits.shape
        lists: tuple[object, ...] = None, None, 0, 0, 0, 0
        if groups and rows == 1:
            lists = groups.counts, groups.order, groups.first, groups.stride, *groups.order.shape
        shape = rule.experts, (width - rule.gated) // rule.experts, rule.top_k, rule.slots, rule.floor, int(rule.gated)
        tiles = next_power_of_2(rule.experts), next_power_of_2(rule.slots)
        arguments = logits, bias, scales, positions, choices, weights, *lists, *shape, rule.sigmoid, *rule.limit, *tiles
        self._launch.for_rows(rows)(experts.route, (rows,), *arguments, num_warps=1)
        if groups and rows > 1:
            self.group(choices, groups)

    def group(self, choices: Tensor, groups: Groups) -> None:
        count, most = groups.order.shape
        tile = next((size for size in (128, 2048) if choices.size <= size), 8192)
        arguments = choices, groups.counts, groups.order, choices.size, groups.first, groups.stride, most, tile
        self._launch.for_rows(len(choices))(experts.group, (count,), *arguments, num_warps=min(max(tile // 256, 1), 8))

    def linear(self, x: Tensor, weight: Matrix, groups: Groups, out: Tensor, gating: Gating = SWIGLU) -> None:
        outputs = out.shape[-1]
        tuned = self._tiles.find(product_name(outputs, weight.inputs, outputs != weight.outputs, groups), len(out))
        tile = tuned.tile if tuned else self.plain(weight, groups, out)
        launch_fitted(tile, partial(self.run, x, weight, groups, out, gating=gating))

    def run(self, x: Tensor, weight: Matrix, groups: Groups, out: Tensor, tile: Tile, gating: Gating = SWIGLU) -> None:
        (count, most), (rows, slots_a_row, outputs) = groups.order.shape, out.shape
        launch = self._launch.for_rows(rows)
        slots, gated = rows * slots_a_row, outputs != weight.outputs
        programs = groups.most_tiles(slots, tile.m) * cdiv(outputs, tile.n)
        shape = count, most, slots_a_row if len(x.shape) == 2 else 1, outputs, weight.inputs, gated
        arguments = x, weight.data, weight.bias, groups.counts, groups.order, out, *shape, *gating
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        ahead = tile.ahead if launch.eager and len(x.shape) == 3 else 0
        launch(experts.grouped_linear, (programs,), *arguments, tile.m, tile.n, tile.k, ahead, **options)

    def combine(self, parts: Tensor, choices: Tensor, weights: Tensor, out: Tensor) -> None:
        owners, rows, slots, width = parts.shape
        grid = rows, cdiv(width, 512)
        self._launch.for_rows(rows)(experts.combine, grid, parts, choices, weights, out, owners, slots, width, TILE=512)

    def store_choices(
        self, choices: Tensor, top_k: int, batch: Batch, cache: Tensor, at: int, width: int, block: int
    ) -> None:
        rows, slots = choices.shape
        _, planes, kv_heads, height, size = cache.shape
        arguments = choices, batch.positions, batch.tables, batch.words, cache, at, top_k, slots, kv_heads, block
        launch = self._launch.for_rows(rows)
        launch(
            experts.store_choices,
            (rows, kv_heads),
            *arguments,
            height,
            size,
            planes,
            width,
            next_power_of_2(top_k * width),
        )

    def plain(self, weight: Matrix, groups: Groups, out: Tensor) -> Tile:
        """With few slots, tiles are narrow so that every processor reads."""
        slots, halves = out.size // out.shape[-1], weight.outputs // out.shape[-1]
        stages = 4 if self._roomy else 3
        rows_an_expert = slots / groups.everyone
        if out.dtype == "float32":
            return Tile(16, 64, 32, 4, 2)
        if slots <= 32:
            return Tile(16, 32, 128, 4, stages) if halves == 2 else Tile(16, 64, 256, 4, stages - 1, ahead=256)
        if rows_an_expert <= 12:
            return Tile(16, 32, 256, 4, stages - 1) if halves == 2 else Tile(16, 64, 128, 4, stages)
        if rows_an_expert <= 96:
            return Tile(64, 128 // halves, 64, 4, 3)
        return Tile(128, (256 if self._roomy else 128) // halves, 64, 8, stages)
