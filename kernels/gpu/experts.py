"""The Triton kernels of a mixture-of-experts layer. Grids and buffers fit the worst case, so the host is not asked."""

import triton
import triton.language as tl

from batonserve.kernels import experts
from batonserve.kernels.gpu.launch import await_inputs, prefetch_rows
from batonserve.kernels.gpu.rowwise import gated_sums

_EMPTY = tl.constexpr(experts.EMPTY)


@triton.jit
def _in_best_groups(
    scores: tl.tensor, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, JUDGED_BY: tl.constexpr
) -> tl.tensor:
    """Whether each expert's group is kept. In a tie the lower group goes first."""
    expert, group = tl.arange(0, scores.shape[0])[None, :], tl.arange(0, triton.next_power_of_2(GROUPS))
    member = expert // (EXPERTS // GROUPS) == group[:, None]
    own = tl.where(member, scores[None, :], -float("inf"))
    merits = tl.max(own, 1)
    if JUDGED_BY == 2:
        merits += tl.max(tl.where(expert == tl.argmax(own, 1)[:, None], -float("inf"), own), 1)
    level = (merits[None, :] == merits[:, None]) & (group[None, :] < group[:, None])
    ahead = tl.sum(((merits[None, :] > merits[:, None]) | level).to(tl.int32), 1)
    return tl.sum((member & (ahead < KEPT)[:, None]).to(tl.int32), 0) > 0


@triton.jit
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
    OURS: tl.constexpr,
    MOST: tl.constexpr,
    EXPERTS: tl.constexpr,
    TERMS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    FLOOR: tl.constexpr,
    GATED: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    JUDGED_BY: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    SLOT_TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """With `counts`, there is one row, and it is grouped as by `group`."""
    row, expert, slot = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERT_TILE), tl.arange(0, SLOT_TILE)
    real = expert < EXPERTS
    logits += row * (TERMS * EXPERTS + GATED)
    await_inputs(CHAINED)
    values = tl.where(real, 0.0, -float("inf"))
    for term in tl.static_range(TERMS):
        values += tl.load(logits + term * EXPERTS + expert, real, other=0.0)
    if SIGMOID:
        shares = tl.sigmoid(values)
    else:
        shares = tl.exp(values - tl.max(values))
        shares /= tl.sum(shares)
    scores = shares if bias is None else shares + tl.load(bias + expert, real, other=0.0)
    # Even with NaN no expert may be chosen twice, or its group would overflow.
    scores = tl.where(real, tl.where(scores > -1e30, scores, -1e30), -float("inf"))
    if GROUPS > 1:
        scores = tl.where(_in_best_groups(scores, EXPERTS, GROUPS, KEPT, JUDGED_BY), scores, -float("inf"))
    chosen, chosen_shares, mass = EXPERTS + slot - TOP_K, tl.full((SLOT_TILE,), 1.0, tl.float32), 0.0
    # A warp reduces integers in one instruction, and floats in five rounds. These have the order of the scores.
    ranks = (scores + 0.0).to(tl.int32, bitcast=True)
    ranks ^= ranks >> 31 & 0x7FFFFFFF
    for index in tl.static_range(TOP_K):
        best = tl.min(tl.where(ranks == tl.max(ranks), expert, EXPERT_TILE))
        share = tl.sum(tl.where(expert == best, shares.to(tl.int32, bitcast=True), 0)).to(tl.float32, bitcast=True)
        chosen = tl.where(slot == index, best, chosen)
        chosen_shares = tl.where(slot == index, share, chosen_shares)
        ranks = tl.where(expert == best, -(2**31), ranks)
        mass += share
    if FLOOR is not None:
        chosen_shares = tl.where(slot < TOP_K, chosen_shares / tl.maximum(mass, FLOOR), 1.0)
    if scales is not None:
        chosen_shares *= tl.load(scales + chosen, slot < TOP_K, other=1.0)
    if GATED:
        chosen_shares = tl.where(slot < TOP_K, chosen_shares, tl.sigmoid(tl.load(logits + EXPERTS)))
    if positions is not None:
        chosen = tl.where(tl.load(positions + row) < 0, _EMPTY, chosen)
    tl.store(choices + row * SLOTS + slot, chosen, slot < SLOTS)
    tl.store(weights + row * SLOTS + slot, chosen_shares, slot < SLOTS)
    if counts is not None:
        ours = tl.arange(0, triton.next_power_of_2(OURS))
        takes = (chosen[None, :] == FIRST + ours[:, None] * STRIDE) & (slot[None, :] < SLOTS)
        place = tl.max(tl.where(takes, slot[None, :], -1), 1)
        tl.store(counts + ours, (place >= 0).to(tl.int32), ours < OURS)
        tl.store(order + ours * MOST, place, (place >= 0) & (ours < OURS))


@triton.jit(do_not_specialize=["slots"])
def group(
    choices: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    slots: tl.tensor,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
    MOST: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each program looks through all the slots for one expert, so there are no atomics and no offsets to agree on."""
    index, count = tl.program_id(0), 0
    await_inputs(CHAINED)
    for start in range(0, slots, TILE):
        slot = start + tl.arange(0, TILE)
        ours = (tl.load(choices + slot, slot < slots, other=_EMPTY) == FIRST + index * STRIDE).to(tl.int32)
        tl.store(order + index * MOST + count + tl.cumsum(ours, 0) - 1, slot, ours != 0)
        count += tl.sum(ours)
    tl.store(counts + index, count)


@triton.jit
def find_members(
    counts: tl.tensor,
    order: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    MOST: tl.constexpr,
    TILE_M: tl.constexpr,
) -> tl.tuple:
    """A tile's expert, its slots, and which of them there are. A spare tile has none."""
    each = tl.arange(0, triton.next_power_of_2(EXPERTS))
    sizes = tl.load(counts + each, each < EXPERTS, other=0, cache_modifier=".cg")
    tiles = tl.cdiv(sizes, TILE_M)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    member = (tile - tl.sum(tl.where(before, tiles, 0))) * TILE_M + tl.arange(0, TILE_M)
    present = member < tl.sum(tl.where(each == expert, sizes, 0))
    return expert, tl.load(order + expert * MOST + member, present, other=0, cache_modifier=".cg"), present


@triton.jit
def grouped_linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    MOST: tl.constexpr,
    SLOTS_A_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Like `matmul.linear`, it walks K upward into one float32 sum. Experts that have no rows are not read.

    With `AHEAD`, the kernel before has only read the lists, so the weights can start on their way while it ends.
    """
    across: tl.constexpr = (OUTPUTS + TILE_N - 1) // TILE_N
    tile, column = tl.program_id(0) // across, tl.program_id(0) % across * TILE_N + tl.arange(0, TILE_N)
    if not AHEAD:
        await_inputs(CHAINED)
    expert, listed, present = find_members(counts, order, tile, EXPERTS, MOST, TILE_M)
    weight_rows = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS) + tl.minimum(column, OUTPUTS - 1)
    if AHEAD:
        if expert < EXPERTS:
            prefetch_rows(weight + weight_rows * INPUTS, INPUTS, AHEAD)
        await_inputs(CHAINED)
    if expert < EXPERTS:
        slot, depth = listed.to(tl.int64), tl.arange(0, TILE_K)
        x_at = x + (slot // SLOTS_A_ROW)[:, None] * INPUTS + depth[None, :]
        weight_at = weight + weight_rows[None, :] * INPUTS + depth[:, None]
        sums, up_sums = tl.zeros((TILE_M, TILE_N), tl.float32), tl.zeros((TILE_M, TILE_N), tl.float32)
        for k in range(0, INPUTS, TILE_K):
            values = tl.load(x_at + k, present[:, None] & (depth[None, :] < INPUTS - k), other=0.0)
            weights = tl.load(weight_at + k, depth[:, None] < INPUTS - k, other=0.0)
            sums = tl.dot(values, weights, sums, input_precision="ieee")
            if GATED:
                weights = tl.load(weight_at + (OUTPUTS * INPUTS + k), depth[:, None] < INPUTS - k, other=0.0)
                up_sums = tl.dot(values, weights, up_sums, input_precision="ieee")
        if bias is not None:
            sums += tl.load(bias + weight_rows).to(tl.float32)[None, :]
            if GATED:
                up_sums += tl.load(bias + OUTPUTS + weight_rows).to(tl.float32)[None, :]
        if GATED:
            sums = gated_sums(sums, up_sums, out.dtype.element_ty, GELU, LIMIT, ALPHA)
        inside = present[:, None] & (column[None, :] < OUTPUTS)
        tl.store(out + slot[:, None] * OUTPUTS + column[None, :], sums, inside)


@triton.jit
def combine(
    parts: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    OWNERS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    sums = tl.zeros((TILE,), tl.float32)
    await_inputs(CHAINED)
    for slot in tl.static_range(SLOTS):
        expert = tl.load(choices + row * SLOTS + slot)
        at = ((tl.maximum(expert, 0) % OWNERS * tl.num_programs(0) + row) * SLOTS + slot) * WIDTH
        values = tl.load(parts + at + columns, columns < tl.where(expert != _EMPTY, WIDTH, 0), other=0.0).to(tl.float32)
        weight = tl.load(weights + row * SLOTS + slot, expert != _EMPTY, other=0.0)
        sums = tl.fma(tl.broadcast_to(weight, (TILE,)), values, sums)
    tl.store(out + row * WIDTH + columns, sums, columns < WIDTH)


@triton.jit(do_not_specialize=["at"])
def store_choices(
    choices: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    words: tl.tensor,
    cache: tl.tensor,
    at: tl.tensor,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    BYTES: tl.constexpr,
    PLANES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, head, byte = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, TILE)
    position = tl.load(positions + row)
    live = byte < tl.where(position >= 0, TOP_K * WIDTH, 0)
    position = tl.maximum(position, 0)
    block = tl.load(words + tl.load(tables + row) + position // BLOCK).to(tl.int64)
    await_inputs(CHAINED)
    token = ((block * PLANES + at // BYTES) * KV_HEADS + head) * HEIGHT + position % BLOCK
    choice = tl.load(choices + row * SLOTS + byte // WIDTH, live)
    tl.store(cache + token * BYTES + at % BYTES + byte, choice >> byte % WIDTH * 8, live)
