"""The forward pass of a Llama-shaped model: cuBLAS for the products, and Triton between them."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm

from ...attention.triton_kernels import attend, tile_tokens
from ...interface import Limits
from ...models import llama
from ...models.runner import Interrupted, LayerGate, PackedBatch
from ...scheduler.blocks import BLOCK_TOKENS, blocks_for
from ...scheduler.sequence import Chunk
from ...transfer import send
from . import graphs
from .layout import Indices, Layout
from .pointwise import rotate_and_store, swiglu


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def add_to(self, state: Tensor, inputs: Tensor) -> None:
        state.addmm_(inputs, self.weight.T)
        if self.bias is not None:
            state += self.bias


class _Layer(NamedTuple):
    attention_norm: Tensor
    qkv: _Linear
    head_norms: tuple[Tensor, Tensor] | None
    window: int | None
    out: _Linear
    mlp_norm: Tensor
    gate_up: _Linear
    down: _Linear


class FusedRunner:
    """Shares its weights with the transformers model, which goes on working."""

    def __init__(
        self, model: Any, limits: Limits, windows: dict[int, int | None], use_graphs: bool
    ) -> None:
        config, body = model.config, model.model
        self.name = f"fused Triton kernels{', CUDA graphs' * use_graphs}"
        self.overlap_tokens = graphs.BUCKETS[-1]
        self._use_graphs = use_graphs
        self._layers = [_layer(each, windows[index]) for index, each in enumerate(body.layers)]
        self._embeddings, self._head = body.embed_tokens.weight, model.lm_head.weight
        self._final_norm, self._epsilon = body.norm.weight, config.rms_norm_eps
        self._rotations = llama.rotations(model, limits.max_model_len)
        self._sharing = config.num_attention_heads // config.num_key_value_heads
        self._slot_shape = kv_heads, size = config.num_key_value_heads, llama.head_size(model)
        self.kv_bytes_per_token = 2 * len(self._layers) * kv_heads * size * model.dtype.itemsize
        sequences = min(limits.max_num_seqs, self.overlap_tokens)
        self._table_words = sequences * blocks_for(limits.max_model_len)
        self.allocate(1)

    def allocate(self, blocks: int) -> None:
        self._graphs, self._cache = None, self._head.new_empty(0)
        shape = (len(self._layers), 2, blocks * BLOCK_TOKENS, *self._slot_shape)
        self._cache = self._head.new_empty(shape)
        if self._use_graphs:
            tokens = tile_tokens(self._sharing, large_step=False)
            self._graphs = graphs.Graphs(self._body, self._final_norm, tokens, self._table_words)

    def warm_up(self) -> None:
        if self._graphs:
            self._graphs.capture_all()

    def forward(
        self, chunks: list[Chunk], interrupt: ctypes.c_int, awaited: Tensor | None = None
    ) -> Tensor | None:
        batch, device = PackedBatch(chunks), self._head.device
        is_large = len(batch.token_ids) > self.overlap_tokens
        if interrupt.value:
            return None
        if self._graphs and not is_large:
            indices, run = self._graphs.stage(chunks, batch)
        else:
            layout = Layout.exact(chunks, tile_tokens(self._sharing, is_large))
            indices = layout.view(send(layout.pack(chunks, batch), device))
            gate = LayerGate(interrupt, device) if is_large else None
            run = partial(self._body, indices, layout.tile_tokens, gate)
        if awaited is not None and len(awaited):
            ids = indices.token_ids
            ids.copy_(torch.where(ids < 0, awaited[(-1 - ids).clamp_(min=0)], ids))
        try:
            hidden = run()
        except Interrupted:
            return None
        wanted = hidden.index_select(0, indices.logit_rows[: len(batch.logit_rows)])
        return linear(wanted, self._head).float()

    def _body(
        self, indices: Indices, tokens: int, gate: Callable[[], None] | None = None
    ) -> Tensor:
        """Nothing here may depend on the host's knowing the indices' values."""
        state = self._embeddings.index_select(0, indices.token_ids)
        size = self._slot_shape[1]
        for layer, cache in zip(self._layers, self._cache, strict=True):
            if gate:
                gate()
            qkv = linear(self._normed(state, layer.attention_norm), *layer.qkv)
            queries = rotate_and_store(
                qkv.view(len(qkv), -1, size),
                cache,
                indices,
                self._rotations,
                layer.head_norms,
                self._epsilon,
            )
            attended = attend(queries, cache, indices, tokens, size**-0.5, layer.window)
            layer.out.add_to(state, attended.flatten(1))
            gate_up = linear(self._normed(state, layer.mlp_norm), *layer.gate_up)
            layer.down.add_to(state, swiglu(gate_up))
        return self._normed(state, self._final_norm)

    def _normed(self, state: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(state, [len(weight)], weight, self._epsilon)


def _layer(layer: Any, window: int | None) -> _Layer:
    attention, mlp = layer.self_attn, layer.mlp
    return _Layer(
        attention_norm=layer.input_layernorm.weight,
        qkv=_fused([attention.q_proj, attention.k_proj, attention.v_proj]),
        head_norms=llama.head_norms(attention),
        window=window,
        out=_Linear(attention.o_proj.weight, attention.o_proj.bias),
        mlp_norm=layer.post_attention_layernorm.weight,
        gate_up=_fused([mlp.gate_proj, mlp.up_proj]),
        down=_Linear(mlp.down_proj.weight, mlp.down_proj.bias),
    )


def _fused(linears: list[Any]) -> _Linear:
    """The layers are left as views of the whole, so that no weight is held twice."""
    weight = torch.cat([each.weight for each in linears])
    parts = weight.split([each.out_features for each in linears])
    for each, part in zip(linears, parts, strict=True):
        each.weight = nn.Parameter(part, requires_grad=False)
    has_bias = linears[0].bias is not None
    return _Linear(weight, torch.cat([each.bias for each in linears]) if has_bias else None)
