"""Runs a program's steps on a GPU: small ones from CUDA graphs, and large ones launch by launch."""

import ctypes
from functools import partial

import torch
from torch import Tensor

from ...attention.triton_kernels import tile_tokens
from ...interface import Limits
from ...models.runner import Interrupted, LayerGate, Logits, PackedBatch
from ...scheduler.sequence import Chunk
from ...scheduler.sizes import blocks_for
from ...transfer import send
from ...weights.lora import NO_ADAPTER
from ..program import Program
from . import graphs
from .decoder import Decoder
from .layout import Layout
from .linear import row_counts


class _Logits:
    """Computes the rows that are asked for, so that a scored prompt's are never all in memory."""

    def __init__(self, decoder: Decoder, states: Tensor) -> None:
        self.device = states.device
        self._decoder, self._states = decoder, states

    def __getitem__(self, rows: slice | Tensor, /) -> Tensor:
        return self._decoder.logits(self._states[rows])


class FusedRunner:
    """Runs steps on the Triton kernels, with weights that the transformers model still shares."""

    def __init__(self, program: Program, limits: Limits, use_graphs: bool) -> None:
        self.name = f"fused Triton kernels{', CUDA graphs' * use_graphs}"
        self.overlap_tokens = graphs.BUCKETS[-1]
        self.windows = program.windows
        self.state_bytes = 4 * program.state_size
        self._use_graphs = use_graphs
        self._program, self._decoder = program, Decoder(program)
        self.kv_dtype = self._decoder.dtype
        sequences = min(limits.max_num_seqs, self.overlap_tokens)
        self._table_words = sequences * len(self.windows) * blocks_for(limits.max_model_len)
        self.allocate(1)

    @property
    def kv_bytes_per_token(self) -> int:
        return self._program.kv_width * self.kv_dtype.itemsize

    def allocate(self, blocks: int, slots: int = 0) -> None:
        self._graphs, decoder = None, self._decoder
        decoder.allocate(blocks, slots, self.kv_dtype)
        if self._use_graphs:
            like = torch.empty(self._program.hidden, dtype=decoder.dtype, device=decoder.device)
            tokens = tile_tokens(decoder.sharing, is_large=False)
            self._graphs = graphs.Graphs(decoder.states, like, tokens, self._table_words)

    def warm_up(self) -> None:
        decoder = self._decoder
        for rows in row_counts():
            shape = (rows, self._program.hidden)
            decoder.logits(torch.zeros(shape, dtype=decoder.dtype, device=decoder.device))
        if self._graphs:
            self._graphs.capture_all(with_adapters=bool(decoder.adapters))

    def forward(
        self, chunks: list[Chunk], interrupt: ctypes.c_int, awaited: Tensor | None = None
    ) -> Logits | None:
        batch, decoder = PackedBatch(chunks), self._decoder
        rows = len(batch.token_ids)
        is_large = rows > self.overlap_tokens
        has_adapters = any(each.sequence.adapter != NO_ADAPTER for each in chunks)
        if interrupt.value:
            return None
        if self._graphs and not (is_large or batch.has_images):
            indices, run = self._graphs.stage(chunks, batch, has_adapters)
        else:
            tokens = tile_tokens(decoder.sharing, is_large)
            layout = Layout(rows, len(chunks), tokens, is_large, has_adapters)
            indices = layout.view(send(layout.pack(chunks, batch), decoder.device))
            gate = LayerGate(interrupt, decoder.device) if is_large else None
            run = partial(decoder.states, indices, gate, batch)
        if awaited is not None and len(awaited):
            ids = indices.token_ids
            ids.copy_(torch.where(ids < 0, awaited[(-1 - ids).clamp_(min=0)], ids))
        try:
            states = run()
        except Interrupted:
            return None
        return _Logits(decoder, states.index_select(0, indices.logit_rows[: len(batch.logit_rows)]))
