"""Copies scattered blocks between two pools that the card can address, in one launch."""

import triton
import triton.language as tl

from batonserve.kernels.backend import Backend
from batonserve.kernels.gpu.launch import Launcher, await_inputs, card_of
from batonserve.kernels.tensor import Tensor, nbytes

_TILE = 4096


class BlockCopier:
    def __init__(self, backend: Backend) -> None:
        self._launch = Launcher(backend, card_of(backend))

    def copy(self, target: Tensor, source: Tensor, pairs: Tensor) -> None:
        """For each (to, from) in `pairs`, `target[:, to] = source[:, from]`. Pools are [layers, blocks, ...]."""
        words = nbytes(target.shape[2:], target.dtype) // 4
        pools = [pool.view((*pool.shape[:2], words), "int32") for pool in (target, source)]
        grid = len(pairs), len(target), triton.cdiv(words, _TILE)
        self._launch(copy_blocks, grid, *pools, pairs, target.shape[1], source.shape[1], words, TILE=_TILE)


@triton.jit(do_not_specialize=["target_blocks", "source_blocks"])
def copy_blocks(
    target: tl.tensor,
    source: tl.tensor,
    pairs: tl.tensor,
    target_blocks: tl.tensor,
    source_blocks: tl.tensor,
    WORDS: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    pair, layer = pairs + 2 * tl.program_id(0), tl.program_id(1).to(tl.int64)
    words = tl.program_id(2) * TILE + tl.arange(0, TILE)
    values = tl.load(source + (layer * source_blocks + tl.load(pair + 1)) * WORDS + words, words < WORDS)
    tl.store(target + (layer * target_blocks + tl.load(pair)) * WORDS + words, values, words < WORDS)
