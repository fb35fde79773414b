"""Runs transformers' own model code, with our attention plugged into its hook."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from ..attention.paged import PagedAttention
from ..scheduler.blocks import BLOCK_TOKENS
from ..scheduler.sequence import Chunk
from .runner import Interrupted, LayerGate, PackedBatch

_IMPLEMENTATION = "fairlane"


_Attention = Callable[[list[Chunk], PackedBatch, torch.device], Callable[..., Tensor]]


class TorchRunner:
    overlap_tokens = 0

    def __init__(
        self, model: Any, attention: _Attention = PagedAttention, name: str = "torch"
    ) -> None:
        self.name = name
        self._attention = attention
        config = model.config
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        self._model = model
        self._slot_shape = (kv_heads, head_size)
        self._layers: int = config.num_hidden_layers
        self.kv_bytes_per_token = 2 * self._layers * kv_heads * head_size * model.dtype.itemsize
        # The sliding window that each layer has asked for.
        self.windows: dict[int, int | None] = {}
        AttentionInterface.register(_IMPLEMENTATION, _hook)
        model.set_attn_implementation(_IMPLEMENTATION)
        self.allocate(0)

    def allocate(self, blocks: int) -> None:
        shape = (self._layers, 2, blocks * BLOCK_TOKENS, *self._slot_shape)
        self._cache = torch.empty(shape, dtype=self._model.dtype, device=self._model.device)

    def warm_up(self) -> None:
        """The probes have done that."""

    def forward(
        self, chunks: list[Chunk], interrupt: ctypes.c_int, awaited: Tensor | None = None
    ) -> Tensor | None:
        batch, device = PackedBatch(chunks), self._model.device
        attention, gate = self._attention(chunks, batch, device), LayerGate(interrupt, device)

        def attend(layer: int, qkv: list[Tensor], scale: float | None, window: Any) -> Tensor:
            gate()
            self.windows[layer] = window
            query, key, value = qkv
            return attention(query, key, value, self._cache[layer], scale, window)

        try:
            output = self._model(
                input_ids=torch.tensor([batch.token_ids], device=device),
                position_ids=torch.tensor([batch.positions], device=device),
                logits_to_keep=torch.tensor(batch.logit_rows, dtype=torch.long, device=device),
                use_cache=False,
                fairlane_attend=attend,
            )
        except Interrupted:
            return None
        return output.logits[0].float()


def _hook(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    for option, feature in (("softcap", "attention soft-capping"), ("s_aux", "attention sinks")):
        if options.get(option) is not None:
            raise NotImplementedError(f"it uses {feature}")
    qkv = [each[0].transpose(0, 1) for each in (query, key, value)]
    result = options["fairlane_attend"](
        module.layer_idx, qkv, options.get("scaling"), options.get("sliding_window")
    )
    return result.unsqueeze(0), None
