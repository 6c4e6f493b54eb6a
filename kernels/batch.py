"""One step's inputs as one buffer of int32 words, so that a step costs one copy and a graph can hold its addresses.

    header | draws | picked rows | their positions | tokens | positions | partials | tables ... | lists ...

Up to `tokens` the offsets are fixed; the per-row arrays have the step's padded length, and there is one `tables` for
each cache group; the lists (block tables, query tiles, key segments) are as long as they need to be, and are found
through offsets.

A model with recurrent layers has two more lists. A *run* is all of one sequence's rows, its drafted ones included.
After the runs comes, for each chunk that a run reaches into, the index of that run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from batonserve.kernels.draws import DRAW_WORDS, IDLE_DRAW
from batonserve.kernels.state_table import state_table_words
from batonserve.kernels.tensor import Tensor

# The words of the header.
TILE_COUNT, TILES_AT, SEGMENT_COUNT, SEGMENTS_AT, DECODE_COUNT, RUN_COUNT, RUNS_AT, CHUNK_COUNT = range(8)
_HEADER_WORDS = 8

SEGMENT_BITS = 24
"""An item of the key segments is a row and a segment. The bits above these count the next rows that share it."""

# The words of a run. Its rows have the positions from START to before STOP, and those from SETTLED on are drafted.
RUN_WORDS = 5
FIRST_ROW, START, SETTLED, STOP, FIRST_CHUNK = range(RUN_WORDS)
CHUNK = 16
"""Tokens that a recurrence takes together. Chunks start at its multiples, wherever a step does."""


@dataclass(frozen=True)
class Batch:
    """The rows of a step, one per token. Padding rows have position -1."""

    words: Tensor
    tokens: Tensor
    """A token id, or `-1 - n` for the token that row `n` of the previous step's results holds."""
    positions: Tensor
    tables: Tensor
    """Where in `words` the block table of the row's sequence starts."""
    partials: Tensor
    """For a decoding row, the index of its first segment's partial result."""
    mixed: bool
    """Whether any sequence may have more than one row."""
    group_tables: tuple[Tensor, ...] = ()
    """The `tables` of each cache group."""
    horizons: Tensor | None = None
    """The last position that a row sees, if that is past its own, and else -1. It is in the row's chunk.

    Only a model with bidirectional images has them. A window still counts back from the row's own position.
    """

    def for_group(self, group: int) -> "Batch":
        """As that cache group's layers see it."""
        return replace(self, tables=self.group_tables[group]) if group else self


@dataclass(frozen=True)
class LayerCache:
    """One layer's part of the KV cache."""

    blocks: Tensor
    group: int = 0
    """Whose block tables lead to them."""


@dataclass(frozen=True)
class Turns:
    """For a RoPE in several dimensions."""

    places: Tensor
    """[axes, at least the step's rows]: where each row is along each axis."""
    axes: Tensor
    """For each pair of a head's elements, the axis that turns it."""


@dataclass(frozen=True)
class Draws:
    """The rows of a step that sample."""

    options: Tensor
    rows: Tensor
    positions: Tensor
    """The position that the drawn token will have."""


@dataclass(frozen=True)
class BatchLayout:
    max_rows: int
    max_seqs: int
    max_length: int
    block_size: int
    tile_tokens: int
    """Tokens of one sequence that prefill attention takes together."""
    segment: int
    """Keys that decode attention takes together."""
    groups: int = 1
    state_blocks: int = 0
    """That a recurrent layer's state takes, if the model has such layers."""
    decode_tokens: int = 1
    """Rows of one sequence, a token and those drafted after it, that decode attention takes together."""

    @property
    def max_segments(self) -> int:
        return self.max_seqs * -(-self.max_length // self.segment)

    @property
    def words(self) -> int:
        table = -(-self.max_length // self.block_size)
        runs = 0
        if self.state_blocks:
            table = max(table, state_table_words(self.state_blocks))
            runs = RUN_WORDS * self.max_seqs + most_chunks(self.max_rows, self.max_seqs)
        tables = self.groups * self.max_seqs * table
        tiles = self.max_rows // self.tile_tokens + self.max_seqs
        return self._row_offsets(self.max_rows)[-1] + tables + runs + 2 * (tiles + self.max_segments)

    def tokens_an_item(self, rows: int) -> int:
        """In a step of so many rows. A full batch has no drafts, so it pays nothing for them."""
        return self.decode_tokens if rows < self.max_seqs else 1

    def batch(self, words: Tensor, rows: int, mixed: bool) -> Batch:
        tokens, positions, partials, *tables = (words[at : at + rows] for at in self._row_offsets(rows)[:-1])
        return Batch(words, tokens, positions, tables[0], partials, mixed, tuple(tables))

    def draws(self, words: Tensor, count: int) -> Draws:
        options, rows, positions, _ = self._draw_offsets()
        return Draws(words[options:].view((count, DRAW_WORDS)), words[rows:][:count], words[positions:][:count])

    def pack_rows(
        self,
        words: np.ndarray,
        rows: int,
        tokens: Sequence[int],
        starts: np.ndarray,
        counts: np.ndarray,
        tables: Sequence[bytes],
    ) -> int:
        """Write a step padded to `rows`, and return the words used.

        Sequence `i` has `counts[i]` tokens from position `starts[i]`. Sequences with one token come first.
        `tables` has each sequence's block tables in turn, one for each cache group.
        """
        tokens_at, positions_at, partials_at, *tables_at, end = self._row_offsets(rows)
        live = len(tokens)
        first_rows = np.cumsum(counts) - counts
        words[tokens_at:end] = 0
        words[tokens_at : tokens_at + live] = tokens
        words[positions_at : positions_at + live] = np.repeat(starts, counts) + _count_up(counts)
        words[positions_at + live : partials_at] = -1

        lengths = np.fromiter(map(len, tables), np.int64, len(tables)) // 4
        offsets = (end + np.cumsum(lengths) - lengths).reshape(-1, self.groups)
        for group, at in enumerate(tables_at):
            words[at : at + live] = np.repeat(offsets[:, group], counts)
        end = _append(words, end, np.frombuffer(b"".join(tables), np.int32))
        if self.state_blocks:
            end = self._pack_runs(words, end, starts, counts, tables)

        # Both lists put the longest work first, so that the GPU's last wave is made of short items.
        decodes = int(np.count_nonzero(counts == 1))
        spans = starts[:decodes] // self.segment + 1
        words[partials_at : partials_at + decodes] = np.cumsum(spans) - spans
        sharing = None
        if self.tokens_an_item(rows) > 1:
            sharing = self._sharing_rows(starts[:decodes], counts[:decodes], tables)
            spans[sharing < 0] = 0
        row, segment = np.repeat(np.arange(decodes), spans), _count_up(spans)
        order = np.argsort(-np.minimum(starts[row] + 1 - segment * self.segment, self.segment), kind="stable")
        if sharing is not None:
            segment |= sharing[row] << SEGMENT_BITS
        words[[DECODE_COUNT, SEGMENT_COUNT, SEGMENTS_AT]] = decodes, len(order), end
        end = _append(words, end, np.stack([row, segment], 1)[order])

        spans = -(-counts[decodes:] // self.tile_tokens)
        sequence, offset = np.repeat(np.arange(decodes, len(counts)), spans), _count_up(spans) * self.tile_tokens
        tiles = np.stack([first_rows[sequence] + offset, np.minimum(counts[sequence] - offset, self.tile_tokens)], 1)
        words[[TILE_COUNT, TILES_AT]] = len(tiles), end
        return _append(words, end, tiles[np.argsort(-(starts[sequence] + offset), kind="stable")])

    def pack_draws(
        self, words: np.ndarray, count: int, options: Sequence[bytes], rows: np.ndarray, positions: np.ndarray
    ) -> None:
        """Write the sampling rows, padded to `count`."""
        options_at, rows_at, positions_at, end = self._draw_offsets()
        _append(words, options_at, np.frombuffer(b"".join(options) + IDLE_DRAW * (count - len(options)), np.int32))
        words[rows_at:end] = 0
        _append(words, rows_at, rows)
        _append(words, positions_at, positions)

    def _pack_runs(
        self, words: np.ndarray, at: int, starts: np.ndarray, counts: np.ndarray, tables: Sequence[bytes]
    ) -> int:
        """The last sequence comes first, so that the GPU starts on the prompts."""
        firsts = np.flatnonzero(~self._are_drafted(starts, counts, tables))
        first_rows = (np.cumsum(counts) - counts)[firsts]

        runs = np.empty((len(firsts), RUN_WORDS), np.int32)
        runs[:, FIRST_ROW] = first_rows
        runs[:, START] = starts[firsts]
        runs[:, SETTLED] = starts[firsts] + counts[firsts]
        runs[:, STOP] = starts[firsts] + np.diff(first_rows, append=counts.sum())
        runs = runs[::-1]
        spans = -(-runs[:, STOP] // CHUNK) - runs[:, START] // CHUNK
        runs[:, FIRST_CHUNK] = np.cumsum(spans) - spans
        words[[RUN_COUNT, RUNS_AT, CHUNK_COUNT]] = len(runs), at, spans.sum()
        return _append(words, _append(words, at, runs), np.repeat(np.arange(len(runs)), spans))

    def _are_drafted(self, starts: np.ndarray, counts: np.ndarray, tables: Sequence[bytes]) -> np.ndarray:
        """Whether each is one row that follows the one before it, in the same blocks."""
        groups = self.groups
        drafted = np.zeros(len(counts), bool)
        drafted[1:] = (counts[1:] == 1) & (starts[1:] == starts[:-1] + 1)
        for index in np.flatnonzero(drafted).tolist():
            own = index * groups
            drafted[index] = tables[own : own + groups] == tables[own - groups : own]
        return drafted

    def _sharing_rows(self, starts: np.ndarray, counts: np.ndarray, tables: Sequence[bytes]) -> np.ndarray:
        """For each decoding row, how many after it share its items, or -1 if it shares another's."""
        joins = self._are_drafted(starts, counts, tables) & (starts % self.segment > 0)
        lengths = np.diff(np.flatnonzero(~joins), append=len(starts))
        before = _count_up(lengths)
        after = np.repeat(lengths, lengths) - before - 1
        return np.where(before % self.decode_tokens, -1, np.minimum(after, self.decode_tokens - 1))

    def _draw_offsets(self) -> tuple[int, int, int, int]:
        seqs = aligned(self.max_seqs)
        rows_at = _HEADER_WORDS + seqs * DRAW_WORDS
        return _HEADER_WORDS, rows_at, rows_at + seqs, rows_at + 2 * seqs

    def _row_offsets(self, rows: int) -> list[int]:
        first = self._draw_offsets()[-1]
        return [first + index * aligned(rows) for index in range(4 + self.groups)]


def most_chunks(rows: int, sequences: int) -> int:
    """That the runs of a step can reach into."""
    return min(rows, rows // CHUNK + 2 * sequences)


def aligned(words: int) -> int:
    """Round up to 16 bytes: Triton compiles a kernel anew for a pointer that is not."""
    return -(-words // 4) * 4


def _count_up(spans: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(spans.sum()) - np.repeat(np.cumsum(spans) - spans, spans)


def _append(words: np.ndarray, at: int, values: np.ndarray) -> int:
    words[at : at + values.size] = values.reshape(-1)
    return at + values.size
