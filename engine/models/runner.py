"""What the engine needs of a model: logits for a packed batch, over a paged KV cache."""

import ctypes
from collections import deque
from typing import Protocol

import torch
from torch import Tensor

from ..scheduler.sequence import Chunk
from ..transfer import mark


class Unavailable(Exception):
    """A fast path cannot be used here, for the reason given."""


class Runner(Protocol):
    name: str
    kv_bytes_per_token: int
    # A step of up to this many tokens may be queued while the one before it still runs.
    overlap_tokens: int

    def allocate(self, blocks: int) -> None:
        """Replace the KV cache with an empty one of this size."""
        ...

    def warm_up(self) -> None:
        """Do now what would otherwise slow the first steps on this cache."""
        ...

    def forward(
        self, chunks: list[Chunk], interrupt: ctypes.c_int, awaited: Tensor | None = None
    ) -> Tensor | None:
        """fp32 logits, for each chunk's scored positions and then, if it samples, its last.

        Gives up and returns None if another thread sets `interrupt`, which is read between layers.
        `awaited` holds the tokens of the step that still runs, to which negative token ids refer.
        """
        ...


class Interrupted(Exception):
    pass


class LayerGate:
    """Called before each layer. It keeps the host within two layers of the device, so that an
    interrupt finds little that is already queued."""

    def __init__(self, interrupt: ctypes.c_int, device: torch.device) -> None:
        self._interrupt = interrupt
        self._device = device
        self._marks: deque[torch.cuda.Event | None] = deque([None], maxlen=2)

    def __call__(self) -> None:
        self._marks.append(mark(self._device))
        if earlier := self._marks[0]:
            earlier.synchronize()
        if self._interrupt.value:
            raise Interrupted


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
