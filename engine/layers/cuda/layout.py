"""All that the device needs to know of a step, as one array of 32-bit integers."""

from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from ...models.runner import PackedBatch
from ...scheduler.sequence import Chunk
from ...weights.lora import NO_ADAPTER

# A tile is attention's unit of work: a few tokens of one sequence, over one split of its context.
# Its numbers are: first row, tokens (0 for padding), first position, where its sequence's tables
# begin, the length of each table, its split, and how many splits its context has.
TILE_WORDS = 8

# Contexts are split so that a step has about this many equal shares of work, however few or
# unequal its sequences are. No more tiles than this are splits, and they come first.
SPLIT_TILES = 128
MOST_SPLITS = 64
SHORTEST_SPLIT = 128


class Indices(NamedTuple):
    layout: "Layout"
    token_ids: Tensor
    positions: Tensor
    # For each row, one of its tiles; -1 for padding.
    row_tiles: Tensor
    logit_rows: Tensor
    adapters: Tensor
    # These two are as in `PackedBatch`, with `runs` [chunks, 3].
    targets: Tensor
    runs: Tensor
    tiles: Tensor
    tables: Tensor


_BY_ROW = 6


class Layout(NamedTuple):
    """The sizes that fix where each part lies. Steps of one layout can share a CUDA graph."""

    rows: int
    chunks: int
    # The most tokens in a tile.
    tile_tokens: int
    # It is too large for a graph, and limited by arithmetic rather than by reading the weights.
    is_large: bool = False
    has_adapters: bool = False

    @property
    def tiles(self) -> int:
        """The most tiles that a step of this layout has."""
        return self.chunks + (self.rows - self.chunks) // self.tile_tokens + SPLIT_TILES

    @property
    def tables_at(self) -> int:
        return self._tiles_at + TILE_WORDS * self.tiles

    def pack(self, chunks: list[Chunk], batch: PackedBatch) -> Tensor:
        tables = array("i")
        whole: list[tuple[int, ...]] = []
        for chunk, row in zip(chunks, batch.first_rows, strict=True):
            place = len(tables), len(chunk.sequence.tables[0])
            for done in range(0, chunk.tokens, self.tile_tokens):
                tokens = min(self.tile_tokens, chunk.tokens - done)
                whole.append((row + done, tokens, chunk.start + done, *place))
            for table in chunk.sequence.tables:
                tables.fromlist(table)
        tiles, row_tiles = _split(whole, len(batch.token_ids))
        words = array("i")
        for part, size, filler in (
            (batch.token_ids, self._stride, 0),
            (batch.positions, self._stride, 0),
            (row_tiles, self._stride, -1),
            (batch.logit_rows, self._stride, 0),
            (batch.adapters, self._stride, NO_ADAPTER),
            (batch.targets, self._stride, -1),
            (batch.runs, _aligned(3 * self.chunks), 0),
            (tiles, TILE_WORDS * self.tiles, 0),
        ):
            words.fromlist(part + [filler] * (size - len(part)))
        return torch.frombuffer(words + tables, dtype=torch.int32)

    def view(self, words: Tensor) -> Indices:
        runs_at = _BY_ROW * self._stride
        ids, positions, row_tiles, logit_rows, adapters, targets = (
            words[at : at + self.rows] for at in range(0, runs_at, self._stride)
        )
        return Indices(
            layout=self,
            token_ids=ids,
            positions=positions,
            row_tiles=row_tiles,
            logit_rows=logit_rows,
            adapters=adapters,
            targets=targets,
            runs=words[runs_at : runs_at + 3 * self.chunks].view(-1, 3),
            tiles=words[self._tiles_at : self.tables_at].view(-1, TILE_WORDS),
            tables=words[self.tables_at :],
        )

    @property
    def _stride(self) -> int:
        return _aligned(self.rows)

    @property
    def _tiles_at(self) -> int:
        return _BY_ROW * self._stride + _aligned(3 * self.chunks)


def _split(whole: list[tuple[int, ...]], rows: int) -> tuple[list[int], list[int]]:
    """The tiles' numbers once the long contexts are split, and a tile for each row."""
    whole.sort(key=lambda tile: -tile[2])
    share = max(SHORTEST_SPLIT, -(-sum(tile[2] for tile in whole) // SPLIT_TILES))
    words: list[int] = []
    row_tiles = [0] * rows
    for tile in whole:
        row, tokens, position = tile[:3]
        row_tiles[row : row + tokens] = [len(words) // TILE_WORDS] * tokens
        splits = min(MOST_SPLITS, position // share) or 1
        for split in range(splits):
            words += (*tile, split, splits, 0)
    return words, row_tiles


def _aligned(words: int) -> int:
    """Rounds words up to 16 bytes, or Triton would compile again for each alignment."""
    return -(-words // 4) * 4
