"""All that the device needs to know of a step, as one array of 32-bit integers."""

from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from ...models.runner import PackedBatch
from ...scheduler.blocks import BLOCK_TOKENS
from ...scheduler.sequence import Chunk


class Indices(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    # Where each row's key and value go in the cache; -1 for padding.
    slots: Tensor
    logit_rows: Tensor
    # The units of attention's work, four numbers each: first row, tokens (0 for padding), first
    # position, and where its sequence's blocks begin in `tables`.
    tiles: Tensor
    tables: Tensor


class Layout(NamedTuple):
    """The sizes that fix where each part lies. Steps of one layout can share a CUDA graph."""

    rows: int
    tiles: int
    tile_tokens: int

    @classmethod
    def exact(cls, chunks: list[Chunk], tile_tokens: int) -> "Layout":
        tiles = sum(-(-chunk.tokens // tile_tokens) for chunk in chunks)
        return cls(sum(chunk.tokens for chunk in chunks), tiles, tile_tokens)

    @property
    def tables_at(self) -> int:
        return 4 * self._stride + 4 * self.tiles

    def pack(self, chunks: list[Chunk], batch: PackedBatch) -> Tensor:
        slots: list[int] = []
        tiles: list[int] = []
        tables = array("i")
        for chunk, row in zip(chunks, batch.first_rows, strict=True):
            blocks = chunk.sequence.blocks
            for at in range(chunk.start, chunk.end):
                slots.append(blocks[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS)
            for done in range(0, chunk.tokens, self.tile_tokens):
                tokens = min(self.tile_tokens, chunk.tokens - done)
                tiles += (row + done, tokens, chunk.start + done, len(tables))
            tables.fromlist(blocks)
        words = array("i")
        parts = ((batch.token_ids, 0), (batch.positions, 0), (slots, -1), (batch.logit_rows, 0))
        for part, filler in parts:
            words.fromlist(part + [filler] * (self._stride - len(part)))
        words.fromlist(tiles + [0] * (4 * self.tiles - len(tiles)))
        return torch.frombuffer(words + tables, dtype=torch.int32)

    def view(self, words: Tensor) -> Indices:
        by_row = words[: 4 * self._stride].view(4, -1)[:, : self.rows]
        token_ids, positions, slots, logit_rows = by_row.unbind()
        tiles = words[4 * self._stride : self.tables_at].view(-1, 4)
        return Indices(token_ids, positions, slots, logit_rows, tiles, words[self.tables_at :])

    @property
    def _stride(self) -> int:
        """Keeps each part on 16 bytes, or Triton would compile again for each alignment."""
        return -(-self.rows // 4) * 4
