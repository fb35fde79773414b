"""What the engine needs of a model: logits for a packed batch, over a paged KV cache."""

import ctypes
from typing import Protocol

from torch import Tensor

from .sequence import Chunk


class Runner(Protocol):
    name: str
    kv_bytes_per_token: int

    def allocate(self, blocks: int) -> None:
        """Replace the KV cache with an empty one of this size."""
        ...

    def forward(self, chunks: list[Chunk], interrupt: ctypes.c_int) -> Tensor | None:
        """fp32 logits, for each chunk's scored positions and then, if it samples, its last.

        Gives up and returns None if another thread sets `interrupt`, which is read between layers.
        """
        ...


class PackedBatch:
    """The chunks' tokens end to end, without padding."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.first_rows: list[int] = []
        self.logit_rows: list[int] = []
        for chunk in chunks:
            self.first_rows.append(first := len(self.token_ids))
            self.logit_rows += (first + at - chunk.start for at in chunk.scored_positions)
            self.token_ids += chunk.sequence.token_ids[chunk.start : chunk.end]
            self.positions += range(chunk.start, chunk.end)
            if chunk.samples:
                self.logit_rows.append(len(self.token_ids) - 1)
