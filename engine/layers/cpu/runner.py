"""Runs steps on the native kernels."""

import ctypes
from array import array

import torch
from torch import Tensor

from ...models.runner import PackedBatch
from ...scheduler.sequence import Chunk
from ...scheduler.sizes import BLOCK_TOKENS
from ..program import Program, capped
from .compiled import CompiledProgram
from .memory import pages
from .packing import Packer

# Floats between blocks. Without them, one head's blocks would often compete for a few cache sets.
_BLOCK_GAP = 1024


class NativeRunner:
    overlap_tokens = 0

    def __init__(self, program: Program, packer: Packer) -> None:
        assert program.head is not None
        self._program, self._compiled = program, CompiledProgram(program, packer)
        self.name, self.windows = self._compiled.name, program.windows
        self.kv_bytes_per_token, self.state_bytes = 4 * program.kv_width, 4 * program.state_size
        self._block_floats = BLOCK_TOKENS * program.kv_width
        self._block_floats += _BLOCK_GAP * (self._block_floats % (2 * _BLOCK_GAP) == 0)
        # Reused between steps, since fresh pages would cost a fault each.
        self._logits = torch.empty(0, program.head.out_features)
        self.allocate(1)

    def allocate(self, blocks: int, slots: int = 0) -> None:
        self._cache = pages(4 * blocks * self._block_floats)
        self._slots = pages(slots * self.state_bytes)

    def warm_up(self) -> None:
        """Does nothing, since the kernels are ready as they are."""

    def forward(
        self, chunks: list[Chunk], interrupt: ctypes.c_int, awaited: Tensor | None = None
    ) -> Tensor | None:
        """Runs a step. Its logits are valid until the next call."""
        batch, program = PackedBatch(chunks), self._program
        if (samples := len(batch.logit_rows)) > len(self._logits):
            self._logits = torch.empty(2 * samples, self._logits.shape[1])
        ids = torch.tensor(batch.token_ids)
        state, step = batch.with_images(program.embed(ids)), _tables(chunks)
        if program.state_size:
            step |= _recurrent(chunks, batch)
        if program.layer_inputs:
            inputs = program.layer_inputs(ids, state).contiguous()
            step |= {"layer_inputs": inputs.data_ptr(), "layer_input_width": inputs[0].numel()}
        is_whole = self._compiled.run(
            state,
            None,
            positions=array("i", batch.positions),
            adapters=array("i", batch.adapters),
            sample_rows=array("i", batch.logit_rows),
            samples=samples,
            cache=self._cache.data_ptr(),
            block_floats=self._block_floats,
            slots=self._slots.data_ptr(),
            slot_floats=program.state_size,
            logits=self._logits.data_ptr(),
            interrupt=ctypes.addressof(interrupt),
            **step,
        )
        return capped(self._logits[:samples], program.logit_cap) if is_whole else None


def _tables(chunks: list[Chunk]) -> "dict[str, int | array[int]]":
    """Each of the block tables, with all sequences end to end, and where each row's begins."""
    tables, starts = [array("i") for _ in chunks[0].sequence.tables], array("i")
    for chunk in chunks:
        starts.extend([len(tables[0])] * chunk.tokens)
        for table, blocks in zip(tables, chunk.sequence.tables, strict=True):
            table.extend(blocks)
    joined = sum(tables[1:], tables[0])
    return {"tables": joined, "table_starts": starts, "table_length": len(tables[0])}


def _recurrent(chunks: list[Chunk], batch: PackedBatch) -> "dict[str, int | array[int]]":
    """step.h's `Chunk`s, and the slots that they list."""
    fields, targets = array("i"), array("i")
    for chunk, row in zip(chunks, batch.first_rows, strict=True):
        fields.extend((row, chunk.tokens, chunk.source, len(targets), len(chunk.targets)))
        targets.extend(chunk.targets)
    return {"chunks": fields, "chunk_count": len(chunks), "targets": targets}
