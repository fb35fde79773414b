"""Small steps, padded to a few sizes and replayed from CUDA graphs over fixed buffers."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from ...models.runner import PackedBatch
from ...scheduler.sequence import Chunk
from ...transfer import send
from .layout import Indices, Layout

# By tokens, not sequences, so that a prompt's chunk can ride in a graph beside the decodes.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)


class Graphs:
    """A CUDA graph for each bucket. They hold the KV cache's addresses, and last as long as it.

    On the CPU there is nothing to capture, and a replay is a call on the same fixed buffers.
    """

    def __init__(
        self,
        body: Callable[[Indices], Tensor],
        like: Tensor,
        tile_tokens: int,
        table_words: int,
    ) -> None:
        """`body` maps a step to its hidden states, whose rows are `like`."""
        self._body = body
        self._layouts = [Layout(rows, rows, tile_tokens) for rows in BUCKETS]
        words = self._layouts[-1].tables_at + table_words
        self._inputs = torch.zeros(words, dtype=torch.int32, device=like.device)
        self._output = like.new_empty((BUCKETS[-1], len(like)))
        self._replays: dict[Layout, Callable[[], object]] = {}
        if like.is_cuda:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), _capture_stream()

    def capture_all(self, with_adapters: bool) -> None:
        """Captures every bucket. Steps without adapters get graphs without those launches."""
        # The largest first, so that the others fit in the memory that it leaves in the pool.
        for layout in reversed(self._layouts):
            for has_adapters in {False, with_adapters}:
                self._stage(layout._replace(has_adapters=has_adapters), [], PackedBatch([]))

    def stage(
        self, chunks: list[Chunk], batch: PackedBatch, has_adapters: bool
    ) -> tuple[Indices, Callable[[], Tensor]]:
        """The step's indices, which may still be changed, and a function that runs it."""
        layout = self._layouts[bisect_left(BUCKETS, len(batch.token_ids))]
        layout = layout._replace(has_adapters=has_adapters)

        def run() -> Tensor:
            self._replays[layout]()
            return self._output

        return self._stage(layout, chunks, batch), run

    def _stage(self, layout: Layout, chunks: list[Chunk], batch: PackedBatch) -> Indices:
        if layout not in self._replays:
            # Captured on padding alone, which writes nothing to the cache.
            self._fill(layout.pack([], PackedBatch([])))
            self._replays[layout] = self._capture(layout)
        self._fill(layout.pack(chunks, batch))
        return layout.view(self._inputs)

    def _fill(self, words: Tensor) -> None:
        self._inputs[: len(words)].copy_(send(words, self._inputs.device))

    def _capture(self, layout: Layout) -> Callable[[], object]:
        body, indices, output = self._body, layout.view(self._inputs), self._output[: layout.rows]

        def work() -> None:
            output.copy_(body(indices))

        if not output.is_cuda:
            return work
        # A first run compiles the kernels and sets cuBLAS up, neither of which can be captured.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            work()
        graph = torch.cuda.CUDAGraph()
        with _no_collection(), torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            work()
        return graph.replay


@cache
def _capture_stream() -> torch.cuda.Stream:
    """One for the process, since cuBLAS keeps a workspace for every stream that it has met."""
    return torch.cuda.Stream()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old graph is a call to the driver that would ruin a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
