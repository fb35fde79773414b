"""Runs transformers' own model code, with our attention plugged into its hook."""

import ctypes
from collections.abc import Callable
from contextvars import ContextVar
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from ..attention.paged import PagedAttention
from ..scheduler.sequence import Chunk
from ..scheduler.sizes import BLOCK_TOKENS, Windows
from ..scheduler.tables import Tables, arrange
from ..transfer import upload
from ..weights.adapters import applying
from .recurrent import RecurrentLayers
from .runner import Interrupted, LayerGate, PackedBatch

_IMPLEMENTATION = "fairlane"

_Attention = Callable[[list[Chunk], PackedBatch, torch.device], Callable[..., Tensor]]

# For the step that is under way. Not every family passes a keyword down to its attention.
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


class TorchRunner:
    """Runs steps through transformers. It learns each layer's shape of KV cache in the first."""

    overlap_tokens = 0

    def __init__(self, model: Any) -> None:
        self.name = "torch"
        self.attention: _Attention = PagedAttention
        self.kv_dtype: torch.dtype = model.dtype
        self._model, body = model, model.get_decoder()
        self._device = model.device
        self.recurrent = RecurrentLayers(body)
        # For each call of attention in a pass: its window, and its KV heads and their size.
        self._layers: list[tuple[int | None, tuple[int, int]]] = []
        # For each call too: its table, and which of the caches it uses.
        self._places: list[tuple[int, int]] = []
        # Each is [2, slots, KV heads, size], and serves one layer of every table.
        self._caches: dict[int, Tensor] = {}
        self._slots = 0
        AttentionInterface.register(_IMPLEMENTATION, _hook)
        body.set_attn_implementation(_IMPLEMENTATION)

    @property
    def has_window(self) -> bool:
        return any(window for window, _ in self._layers)

    @property
    def windows(self) -> Windows:
        return self._tables().windows

    @property
    def kv_bytes_per_token(self) -> int:
        numbers = sum(2 * heads * size for heads, size in self._shapes().values())
        return numbers * self.kv_dtype.itemsize

    @property
    def state_bytes(self) -> int:
        return self.recurrent.state_bytes

    def allocate(self, blocks: int, slots: int = 0) -> None:
        self.recurrent.clear()
        self._slots = blocks * BLOCK_TOKENS
        self._places, self._caches = self._tables().places, {}
        self._caches = {at: self._cache(shape) for at, shape in self._shapes().items()}

    def warm_up(self) -> None:
        """Does nothing, since the probes have run the model."""

    def forward(
        self, chunks: list[Chunk], interrupt: ctypes.c_int, awaited: Tensor | None = None
    ) -> Tensor | None:
        batch, device, calls = PackedBatch(chunks), self._device, count()
        attention, gate = self.attention(chunks, batch, device), LayerGate(interrupt, device)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
            gate()
            # Latent attention has keys and values of different sizes.
            scale, width = options.get("scaling") or query.shape[-1] ** -0.5, value.shape[-1]
            size = max(key.shape[-1], width)
            qkv = [
                e if e.shape[-1] == size else pad(e, (0, size - e.shape[-1]))
                for e in (query, key, value)
            ]
            window, shape = options.get("sliding_window"), (key.shape[1], size)
            if (index := next(calls)) == len(self._layers):
                self._layers.append((window, shape))
                self._places.append((0, index))
                self._caches[index] = self._cache(shape)
            table, at = self._places[index]
            further = (window, options.get("softcap"), options.get("s_aux"), table)
            return attention(*qkv, self._caches[at], scale, *further)[..., :width]

        given = {"input_ids": upload([batch.token_ids], torch.long, device)}
        if batch.has_images:
            embeddings = self._model.get_input_embeddings()(given["input_ids"][0])
            given = {"inputs_embeds": batch.with_images(embeddings)[None]}
        outer = _attend.set(attend)
        self.recurrent.begin(chunks, gate)
        try:
            with applying(batch.adapters, device):
                output = self._model(
                    **given,
                    position_ids=upload([batch.positions], torch.long, device),
                    logits_to_keep=upload(batch.logit_rows, torch.long, device),
                    use_cache=False,
                )
        except Interrupted:
            return None
        finally:
            _attend.reset(outer)
        self.recurrent.end()
        return output.logits[0].float()

    def _tables(self) -> Tables:
        """The layers' block tables. Unless all layers are alike in shape, all keep every block."""
        are_alike = len({shape for _, shape in self._layers}) == 1
        return arrange([(window if are_alike else None, 1) for window, _ in self._layers])

    def _shapes(self) -> dict[int, tuple[int, int]]:
        pairs = zip(self._tables().places, self._layers, strict=True)
        return {at: shape for (_, at), (_, shape) in pairs}

    def _cache(self, shape: tuple[int, int]) -> Tensor:
        return torch.empty((2, self._slots, *shape), dtype=self.kv_dtype, device=self._device)


def _hook(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or options.get("position_bias") is not None:
        raise NotImplementedError("it adds a bias of its own to attention")
    qkv = (each[0].transpose(0, 1) for each in (query, key, value))
    return _attend.get()(*qkv, options).contiguous().unsqueeze(0), None
