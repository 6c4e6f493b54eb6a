"""The operations that a model is made of. The CPU set and the Triton set both implement them.

The contract is exactness: the bits of a row's output depend on that row's inputs, its position and the model's shape,
and never on the other rows, on how many there are, or on how a sequence was cut into steps. Arithmetic is float32,
rounded to the tensors' type once, where each operation ends.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batonserve.kernels.backend import Backend
from batonserve.kernels.batch import Batch, BatchLayout, Draws, Turns
from batonserve.kernels.edits import Edits
from batonserve.kernels.experts import SWIGLU, Gating, Groups, Routing
from batonserve.kernels.low_rank import LowRank
from batonserve.kernels.packing import Packed, Packing
from batonserve.kernels.tensor import DType, Tensor

Upload = Callable[[np.ndarray], Tensor]


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weight, laid out as the kernel set likes it."""

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None
    packing: Packing | None = None
    """With it, `data` has codes."""
    parts: tuple[str, ...] = ()
    """The names of its tensors, if it is of a kind that can be quantised."""
    later: "LaterExperts | None" = None
    """The rest of a stack of experts, if it is in another format."""

    @property
    def nbytes(self) -> int:
        packing = self.packing
        scales = (packing.scales, packing.zeros, packing.lines, packing.global_scales) if packing else ()
        later = self.later.matrix if self.later else None
        return sum(part.nbytes for part in (self.data, self.bias, *scales, later) if part is not None)


class LaterExperts(NamedTuple):
    """As when the shared experts were left unquantised."""

    first: int
    matrix: Matrix


class UpdateNorm(NamedTuple):
    gain: Tensor
    epsilon: float
    centred: bool = False
    sum_scale: Tensor | None = None
    """One float32, which multiplies the residual once the update is in it."""


@dataclass(frozen=True)
class Dimensions:
    """What a kernel set must know to size its tiles and its scratch memory."""

    dtype: DType
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    block_size: int
    max_rows: int
    max_seqs: int
    max_length: int
    kv_codes: DType | None = None
    """int8 or float8, if the cache is quantised."""
    cache_groups: int = 1
    latent: int = 0
    """With latent attention there is one KV head and no V: so many leading values of a key are also its value."""
    index_size: int = 0
    """With sparse attention, a token has a second key of this size, by which the indexer chooses."""
    state_blocks: int = 0
    """The most that a recurrent layer's state takes, if the model has such layers."""
    shares_keys: bool = False
    """Whether attention may read a sequence's keys once for several drafted rows. All heads must have one size."""

    @property
    def kv_dtype(self) -> DType:
        return self.kv_codes or self.dtype

    @property
    def block_shape(self) -> tuple[int, int, int, int]:
        """Of one layer. A quantised head has further rows, which hold a float32 scale for each of its tokens.

        A latent one has two such lists: for the latents, and then for the rotated parts. An indexer's keys have a
        third, and come last themselves.
        """
        planes = 1 if self.latent else 2
        height = -(-(self.index_keys_at + self.block_size * self.index_size) // self.head_size)
        return planes, self.kv_heads, height, self.head_size

    @property
    def index_keys_at(self) -> int:
        """The elements of a head's block that its keys and all the scales take."""
        scales = 1 + bool(self.latent) + bool(self.index_size) if self.kv_codes else 0
        return self.block_size * (self.head_size + 4 * scales)

    def layout(self, tile_tokens: int, segment: int) -> BatchLayout:
        limits = self.max_rows, self.max_seqs, self.max_length
        return BatchLayout(*limits, self.block_size, tile_tokens, segment, self.cache_groups, self.state_blocks)


class Kernels(ABC):
    """A layer's cache has the shape [blocks, 2 (K and V), kv_heads, block_size, head_size], but see `block_shape`.

    A layer may view the same bytes as fewer and larger heads. It then has no window, no cap and no sinks.
    """

    name: str
    layout: BatchLayout
    keeps_weights: bool
    """Whether a `Matrix` is the tensor that it was made from, and not a copy."""
    threads = 1
    """Of the host, on which it computes."""

    def __init__(self, backend: Backend, dimensions: Dimensions) -> None:
        self.backend = backend
        self.dimensions = dimensions

    @abstractmethod
    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """Prepare a weight of shape [outputs, inputs], or a stack of them, one for each expert."""

    @abstractmethod
    def packed_matrix(self, weight: Packed, experts: int, upload: Upload) -> Matrix:
        """Prepare a quantised weight, whose rows are those of so many experts in turn."""

    @abstractmethod
    def normal(self, shape: tuple[int, ...], key: int, deviation: float) -> Tensor:
        """Normally distributed values that depend on the 32-bit `key` alone."""

    @abstractmethod
    def embed(self, batch: Batch, results: Tensor, table: Matrix, out: Tensor) -> None:
        """Look up each row's token, which may be in the previous step's `results`."""

    @abstractmethod
    def gather(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        """`out = x[rows]`."""

    @abstractmethod
    def overlay(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        """`gather`, but for the rows whose index is negative, which are left alone."""

    @abstractmethod
    def join_columns(self, parts: Tensor, out: Tensor) -> None:
        """Put [parts, rows, columns] side by side, and drop what is beyond the width of `out`."""

    @abstractmethod
    def add_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        gain: Tensor,
        epsilon: float,
        out: Tensor,
        share: float = 1.0,
        centred: bool = False,
        update_norm: UpdateNorm | None = None,
        bias: Tensor | None = None,
    ) -> None:
        """`residual += share * update`, then `out = RMSNorm(residual) + bias`, if `centred` less its mean first.

        `out` may be `residual` or `update`, and `gain` may be float32.
        With `update_norm`, the update is normalised and rounded first, perhaps in place.
        """

    @abstractmethod
    def norm_leading(self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor) -> None:
        """`out = RMSNorm(x[:, :len(gain)])`."""

    @abstractmethod
    def norm_heads(self, x: Tensor, gains: Tensor, epsilon: float, centred: bool) -> None:
        """Normalise each row's first heads in place, as many as `gains` ([heads, head_size]) has, each with its own."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        """`out = x @ weight.T + bias`. `out` may be float32 whatever the others are."""

    @abstractmethod
    def linear_by_head(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        """`out[:, h] = x[:, h] @ weight[h].T`. Both are [rows, heads, size], and only a head's leading values count."""

    @abstractmethod
    def swiglu(self, gate_up: Tensor, out: Tensor, gelu: bool = False) -> None:
        """`out = silu(gate) * up`, where each row is [gate | up]. With `gelu`, GELU's tanh form instead of SiLU."""

    @abstractmethod
    def cap(self, x: Tensor, limit: float) -> None:
        """`x = limit * tanh(x / limit)`."""

    @abstractmethod
    def clip(self, x: Tensor, limit: float) -> None:
        """`x = min(max(x, -limit), limit)`. NaN stays."""

    @abstractmethod
    def gelu(self, x: Tensor) -> None:
        """The exact form, in place."""

    @abstractmethod
    def squared_relu(self, x: Tensor) -> None:
        """`x = max(x, 0) ** 2`. NaN stays."""

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gates: Tensor, first: int) -> None:
        """`x *= sigmoid(gates[:, first:])`, of as many columns as `x` has."""

    @abstractmethod
    def scale_by_position(self, x: Tensor, columns: int, scales: Tensor, positions: Tensor) -> None:
        """`x[:, :columns] *= scales[positions]`, where those are float32. Padding rows are left alone."""

    @abstractmethod
    def add_low_rank(self, x: Tensor, weights: LowRank, groups: Groups, out: Tensor) -> None:
        """`out += x @ down.T @ up.T` for the rows in each slot's group, with its factors. Others are left alone."""

    def gated_linear(self, x: Tensor, weight: Matrix, scratch: Tensor, out: Tensor, gelu: bool = False) -> None:
        """`linear`, then `swiglu`. A set may fuse them, if the bits stay the same."""
        self.linear(x, weight, scratch)
        self.swiglu(scratch, out, gelu)

    @abstractmethod
    def route(
        self,
        logits: Tensor,
        bias: Tensor | None,
        positions: Tensor | None,
        rule: Routing,
        choices: Tensor,
        weights: Tensor,
        scales: Tensor | None = None,
        groups: Groups | None = None,
    ) -> None:
        """Fill each row's slots with the experts whose probability plus `bias` is greatest, the lowest first in a tie.

        A row of `logits` may have several terms for each expert, which are added. Padding rows get empty slots.
        If the `rule` is gated, it has one term each, and then the gate's. Last, a chosen expert's weight is
        multiplied by its entry in `scales`. With `groups`, `group` follows.
        """

    @abstractmethod
    def group(self, choices: Tensor, groups: Groups) -> None:
        """List each expert's slots."""

    @abstractmethod
    def grouped_linear(self, x: Tensor, weight: Matrix, groups: Groups, out: Tensor, gating: Gating = SWIGLU) -> None:
        """For each slot that is listed, `linear` with its expert's matrix. Others in `out` are left as they are.

        `out` is [rows, slots, outputs], and gated if half as wide as the product. `x` is [rows, inputs], or like
        `out` if another such product has run since the slots were listed.
        """

    @abstractmethod
    def combine(self, parts: Tensor, choices: Tensor, weights: Tensor, out: Tensor) -> None:
        """Sum each row's slots by weight, in their order, but for the empty.

        `parts` is [owners, rows, slots, width], and expert `e`'s results are in `parts[e % owners]`.
        """

    @abstractmethod
    def store_choices(self, choices: Tensor, top_k: int, batch: Batch, cache: Tensor, at: int, width: int = 1) -> None:
        """Write each row's first choices, of `width` bytes each, from byte `at` of its K and V, for every head."""

    @abstractmethod
    def rope_store(
        self,
        qkv: Tensor,
        gains: Tensor | None,
        epsilon: float,
        rotations: Tensor,
        batch: Batch,
        cache: Tensor,
        turns: Turns | None = None,
    ) -> None:
        """Rotate Q in place, and write rotated K and plain V to the cache. Heads between Q and K are left alone.

        `gains` ([2, head_size]) first normalises each head of Q and K. Element `i` of a head turns with element
        `i + head_size / 2`. A row of `rotations` is [cosines | sines], in float32. Position or `turns` picks it.
        A key or value that is not finite must spoil the attention of no row but those that see it.
        """

    @abstractmethod
    def attention(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: Batch,
        out: Tensor,
        window: int = 0,
        cap: float = 0.0,
        sinks: Tensor | None = None,
        copies: int = 1,
    ) -> None:
        """Causal attention of each row's Q over its sequence's cache. Later slots may hold anything, NaN included.

        With a `window`, a row sees only so many keys, its own included. With a `cap`, scores go through `cap`.
        `sinks` has a float32 for each head, which joins the softmax as one more score, of a key whose value is 0.
        KV heads come in runs of so many `copies`, of which a set need read only one.
        """

    @abstractmethod
    def latent_store(
        self,
        projected: Tensor,
        compressed: Tensor,
        gain: Tensor,
        epsilon: float,
        rotations: Tensor,
        absorber: Matrix,
        batch: Batch,
        cache: Tensor,
        queries: Tensor,
    ) -> None:
        """`rope_store` for latent attention, where a key is [latent | the part that turns].

        A row of `compressed` ends with such a key, which goes to the cache with its latent normalised and the rest
        rotated. A row of `projected`, which may be the same tensor, starts with its query heads. Each becomes one of
        `queries` ([rows, heads, size]): its start through `linear_by_head` with the `absorber`, and its end rotated.
        """

    @abstractmethod
    def latent_attention(self, queries: Tensor, cache: Tensor, batch: Batch, out: Tensor, scale: float) -> None:
        """`attention` of all heads over the one of the cache, with scores times `scale`. It sums the latents."""

    @abstractmethod
    def edit(self, logits: Tensor, edits: Edits, out: Tensor) -> None:
        """Copy the rows that `edits` names to `out`, in float32. Tokens that the mask forbids become -inf.

        Then, for each entry, the token's logit is divided by the penalty if it is positive and multiplied by it if
        not, and the shift is added. Last, the leading rows that have filters are changed as `filters.py` describes.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws, results: Tensor) -> None:
        """Draw a token for each row, as `draws.py` describes.

        Top-k cuts first, and top-p cuts what is left, renormalised. Tokens that tie with the last one kept are kept.
        Logprobs are those of the logits as they are, before temperature and filters.
        """

    @abstractmethod
    def score(self, logits: Tensor, draws: Draws, results: Tensor, requests: Tensor, out: Tensor) -> None:
        """Fill a row of `out` for each of the `requests`, as `scores.py` describes.

        The first three arguments are those of the latest call of `sample`, whose work it goes on from.
        """
