"""Runs a matrix product by the fastest means that gives our bits: one of our kernels, or the vendor's."""

from functools import partial

from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from batonserve.kernels.backend import Backend
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.gpu import matmul, rowwise, sampling
from batonserve.kernels.gpu.fitting import launch_fitted
from batonserve.kernels.gpu.launch import Launcher, tiled
from batonserve.kernels.gpu.tiles import Tile, Tiles
from batonserve.kernels.interface import Matrix
from batonserve.kernels.tensor import DType, Tensor


def tiled_operands(x: Tensor, weight: Matrix, out: Tensor, m: int, n: int, k: int) -> tuple[TensorDescriptor, ...]:
    """For the copy engine. If the product is gated, a tile has `n` rows of each half of the weight."""
    gated = out.shape[1] != weight.outputs
    halves = weight.data.view((2, out.shape[1], x.shape[1])) if gated else weight.data
    return tiled(x, m, k), tiled(halves, *[2] * gated, n, k), tiled(out, m, n)


class Products:
    def __init__(self, backend: Backend, launch: Launcher, card: Card, dtype: DType) -> None:
        self.tiles = Tiles(card, dtype)
        self._backend = backend
        self._launch = launch
        self._processors = card.processors
        self._agreements: dict[tuple[int, int, int], bool] = {}

    def choose(self, x: Tensor, weight: Matrix, gated: bool) -> Tile | None:
        """None means the vendor."""
        choice = self.tiles.choose(len(x), weight.outputs // 2 if gated else weight.outputs, weight.inputs, gated)
        return None if choice.vendor and self.vendor_agrees(x, weight) else choice.tile

    def run_fitted(self, x: Tensor, weight: Matrix, out: Tensor, tile: Tile, gelu: bool = False) -> None:
        launch_fitted(tile, partial(self.run, x, weight, out, gelu=gelu))

    def run(self, x: Tensor, weight: Matrix, out: Tensor, tile: Tile, gelu: bool = False) -> None:
        """Gated if `out` is half as wide as the product."""
        (rows, outputs), inputs = out.shape, weight.inputs
        gated, programs = outputs != weight.outputs, cdiv(rows, tile.m) * cdiv(outputs, tile.n)
        launch = self._launch.for_rows(rows)
        shape = rows, outputs, inputs, gated, gelu, tile.m, tile.n, tile.k, tile.ahead if launch.eager else 0
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        if tile.style == "pointers":
            launch(matmul.linear, (programs,), x, weight.data, weight.bias, out, *shape, **options)
            return
        first = 1 << tile.n.bit_length() - 1
        more = tiled_operands(x, weight, out, tile.m, tile.n - first, tile.k)[1:] if tile.n > first else (None, None)
        tiles = *tiled_operands(x, weight, out, tile.m, first, tile.k), *more
        swapped, persistent = tile.style == "swapped", tile.style == "persistent"
        grid = (min(programs, self._processors) if persistent else programs,)
        launch(matmul.linear_tma, grid, *tiles, weight.data, weight.bias, *shape, swapped, persistent, **options)

    def vendor_agrees(self, like: Tensor, weight: Matrix) -> bool:
        """The vendor picks its kernel by shape, so each shape is tried once, on random rows, against our product."""
        if weight.bias is not None or self._backend.device != "cuda":
            return False
        shape = len(like), weight.outputs, weight.inputs
        if shape not in self._agreements:
            x = self._backend.empty(like.shape, like.dtype)
            sampling.fill_normal(self._launch, x, len(x), 1.0)
            ours, theirs = (self._backend.empty(shape[:2], x.dtype) for _ in range(2))
            self.run_fitted(x, weight, ours, self.tiles.plain(len(x), weight.outputs, gated=False))
            self._backend.matmul(x, weight.data, theirs)
            self._agreements[shape] = self.equal(ours, theirs)
        return self._agreements[shape]

    def equal(self, left: Tensor, right: Tensor) -> bool:
        count = self._backend.zeros((1,), "int32")
        self._launch(rowwise.count_differences, (cdiv(left.size, 2048),), left, right, count, left.size, TILE=2048)
        return not self._backend.download(count)[0]
