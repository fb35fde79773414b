"""What the engine needs of a model: logits for a packed batch, over a paged KV cache."""

import ctypes
from typing import Protocol

import torch
from torch import Tensor

from ..scheduler.sequence import Chunk
from ..scheduler.sizes import Windows
from ..transfer import RunAheadLimit, upload


class Unavailable(Exception):
    """A fast path cannot be used here, for the reason given."""


class Logits(Protocol):
    """A step's fp32 logits, by row. A tensor will do, or a runner may compute rows on demand."""

    @property
    def device(self) -> torch.device: ...

    def __getitem__(self, rows: slice | Tensor, /) -> Tensor: ...


class Runner(Protocol):
    name: str
    # A step of up to this many tokens may be queued while the one before it still runs.
    overlap_tokens: int

    @property
    def windows(self) -> Windows:
        """For each of a sequence's block tables, the window of the layers that use it."""
        ...

    @property
    def kv_bytes_per_token(self) -> int:
        """The bytes of a token in one block, and so in one table."""
        ...

    @property
    def state_bytes(self) -> int:
        """The bytes of a slot of recurrent state. Each chunk names the slots to read and write."""
        ...

    def allocate(self, blocks: int, slots: int = 0) -> None:
        """Replace the KV cache and the recurrent state with empty ones of these sizes."""
        ...

    def warm_up(self) -> None:
        """Do now what would otherwise slow the first steps on this cache."""
        ...

    def forward(
        self, chunks: list[Chunk], interrupt: ctypes.c_int, awaited: Tensor | None = None
    ) -> Logits | None:
        """The logits of each chunk's scored positions and, if it samples, last token and drafts.

        Gives up and returns None if another thread sets `interrupt`, which is read between layers.
        `awaited` holds the tokens of the step that still runs, to which negative token ids refer.
        """
        ...


class Interrupted(Exception):
    pass


class LayerGate:
    """Called before each layer, to stop the step if it has been interrupted."""

    def __init__(self, interrupt: ctypes.c_int, device: torch.device) -> None:
        self._interrupt = interrupt
        self._run_ahead = RunAheadLimit(device)

    def __call__(self) -> None:
        self._run_ahead()
        if self._interrupt.value:
            raise Interrupted


class PackedBatch:
    """The chunks' tokens end to end, without padding."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.adapters: list[int] = []
        self.first_rows: list[int] = []
        self.logit_rows: list[int] = []
        self._chunks = chunks
        self._images: list[tuple[list[int], Tensor]] = []
        for chunk in chunks:
            self.first_rows.append(first := len(self.token_ids))
            self.logit_rows += (first + at - chunk.start for at in chunk.scored_positions)
            self.token_ids += chunk.sequence.token_ids[chunk.start : chunk.end]
            self.positions += range(chunk.start, chunk.end)
            self.adapters += [chunk.sequence.adapter] * chunk.tokens
            if chunk.samples:
                self.logit_rows.append(len(self.token_ids) - 1)
            if chunk.sequence.images:
                self._note_images(chunk, first)
            for draft in chunk.drafts:
                self.logit_rows.append(len(self.token_ids))
                self.token_ids.append(draft)

    @property
    def runs(self) -> list[int]:
        """Three numbers for each chunk: its first row, its tokens, and its recurrent `source`."""
        pairs = zip(self._chunks, self.first_rows, strict=True)
        return [each for chunk, row in pairs for each in (row, chunk.tokens, chunk.source)]

    @property
    def targets(self) -> list[int]:
        """For each row, the slot that takes the recurrent state after it, or -1."""
        slots: list[int] = []
        for chunk in self._chunks:
            slots += [-1] * (chunk.tokens - len(chunk.targets))
            slots += chunk.targets
        return slots

    @property
    def has_images(self) -> bool:
        return bool(self._images)

    def with_images(self, embeddings: Tensor) -> Tensor:
        """Puts the images' vectors in place of their placeholders' embeddings."""
        for rows, vectors in self._images:
            embeddings[upload(rows, torch.long, embeddings.device)] = vectors
        return embeddings

    def _note_images(self, chunk: Chunk, first_row: int) -> None:
        tokens = chunk.sequence.token_ids
        for image, encoding in chunk.sequence.images:
            start, end = max(chunk.start, image.offset), min(chunk.end, image.offset + image.length)
            placeholder = tokens[image.offset]
            places = [at for at in range(start, end) if tokens[at] == placeholder]
            if places:
                before = tokens[image.offset : start].count(placeholder)
                rows = [first_row + at - chunk.start for at in places]
                self._images.append((rows, encoding.vectors[before : before + len(rows)]))
