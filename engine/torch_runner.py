"""Runs transformers' own model code, with our attention plugged into its hook."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from .attention import PagedAttention
from .blocks import BLOCK_TOKENS
from .runner import PackedBatch
from .sequence import Chunk

_IMPLEMENTATION = "fairlane"


class _Interrupted(Exception):
    pass


class TorchRunner:
    name = "torch"

    def __init__(self, model: Any) -> None:
        config = model.config
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        self._model = model
        self._slot_shape = (kv_heads, head_size)
        self._layers: int = config.num_hidden_layers
        self.kv_bytes_per_token = 2 * self._layers * kv_heads * head_size * model.dtype.itemsize
        # The sliding windows that the layers have asked for.
        self.windows: set[int | None] = set()
        AttentionInterface.register(_IMPLEMENTATION, _hook)
        model.set_attn_implementation(_IMPLEMENTATION)
        self.allocate(0)

    def allocate(self, blocks: int) -> None:
        shape = (self._layers, 2, blocks * BLOCK_TOKENS, *self._slot_shape)
        self._cache = torch.empty(shape, dtype=self._model.dtype, device=self._model.device)

    def forward(self, chunks: list[Chunk], interrupt: ctypes.c_int) -> Tensor | None:
        batch, device = PackedBatch(chunks), self._model.device
        attention = PagedAttention(chunks, batch, device)

        def attend(layer: int, qkv: list[Tensor], scale: float | None, window: Any) -> Tensor:
            if interrupt.value:
                raise _Interrupted
            self.windows.add(window)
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
        except _Interrupted:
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
