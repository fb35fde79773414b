"""Packs a transformers model for the native kernels, and runs steps on them."""

import contextlib
import ctypes
import math
import mmap
from array import array
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..blocks import BLOCK_TOKENS
from ..runner import PackedBatch
from ..sequence import Chunk
from . import library

_FAMILIES = ("llama", "mistral", "qwen2")
_HUGE_PAGE = 2 * 1024 * 1024


def obstacle(model: Any, windows: set[int | None]) -> str | None:
    """Why the kernels do not suit this model, if they do not."""
    config = model.config
    if config.model_type not in _FAMILIES or config.hidden_act != "silu":
        return f"they cover {', '.join(_FAMILIES)} models with SiLU"
    if windows != {None}:
        return "they have no sliding window"
    head_size = model.model.layers[0].self_attn.head_dim
    if any(size % 32 for size in (config.hidden_size, config.intermediate_size, head_size)):
        return "they need hidden, MLP and head sizes that are multiples of 32"
    return None


class NativeRunner:
    """Keeps no reference to the transformers model, so that its memory can be freed."""

    def __init__(self, model: Any, kernels: ctypes.CDLL, max_model_len: int) -> None:
        config, body = model.config, model.model
        head_size = body.layers[0].self_attn.head_dim
        self._kernels = kernels
        self._lanes: int = kernels.fairlane_lanes()
        self._kept: list[Tensor] = []
        self._arena = _Arena(sum(each.nbytes for each in model.parameters()))
        self.name = f"native kernels, {32 * self._lanes}-bit vectors"
        self.kv_bytes_per_token = 8 * len(body.layers) * config.num_key_value_heads * head_size

        self._vocabulary: int = model.lm_head.out_features
        self._embeddings = _narrowed(body.embed_tokens.weight).clone()
        self._layers = (library.Layer * len(body.layers))(*map(self._layer, body.layers))
        cos, sin = body.rotary_emb(torch.zeros(1), torch.arange(max_model_len).unsqueeze(0))
        self._model = library.Model(
            layers=ctypes.addressof(self._layers),
            final_norm=self._keep(body.norm.weight),
            cos=self._keep(cos[0, :, : head_size // 2]),
            sin=self._keep(sin[0, :, : head_size // 2]),
            head=self._matrix([model.lm_head]),
            layer_count=len(body.layers),
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=head_size,
            epsilon=config.rms_norm_eps,
        )
        self._widest = max(config.intermediate_size, config.num_attention_heads * head_size)
        first = self._layers[0]
        matrices = (self._model.head, first.qkv, first.gate_up, first.down)
        panels = max(matrix.outputs for matrix in matrices) // (2 * self._lanes)
        self._taken = torch.zeros(panels, dtype=torch.int32)
        self._scratch: dict[str, Tensor] = {}
        self.allocate(1)

    def allocate(self, blocks: int) -> None:
        size = blocks * BLOCK_TOKENS * self.kv_bytes_per_token
        self._cache = _Arena(size).take(size)
        self._blocks = blocks

    def forward(self, chunks: list[Chunk], interrupt: ctypes.c_int) -> Tensor | None:
        """The logits are valid until the next call."""
        batch, model = PackedBatch(chunks), self._model
        tables, table_starts = array("i"), array("i")
        for chunk in chunks:
            table_starts.extend([len(tables)] * chunk.tokens)
            tables.extend(chunk.sequence.blocks)
        positions, sample_rows = array("i", batch.positions), array("i", batch.logit_rows)

        state = self._embeddings.index_select(0, torch.tensor(batch.token_ids)).float()
        tile, threads = self._kernels.fairlane_tile(), torch.get_num_threads()
        rows = -(-len(positions) // tile) * tile
        scores_per_thread = self._kernels.fairlane_group() * (max(positions) // 32 + 1) * 32
        logits = self._buffer("logits", len(sample_rows), model.head.outputs)
        step = library.Step(
            state=state.data_ptr(),
            positions=positions.buffer_info()[0],
            table_starts=table_starts.buffer_info()[0],
            tables=tables.buffer_info()[0],
            sample_rows=sample_rows.buffer_info()[0],
            cache=self._cache.data_ptr(),
            logits=logits.data_ptr(),
            normed=self._buffer("normed", rows, model.hidden).data_ptr(),
            qkv=self._buffer("qkv", rows, self._layers[0].qkv.outputs).data_ptr(),
            wide=self._buffer("wide", rows, self._widest).data_ptr(),
            scores=self._buffer("scores", threads, scores_per_thread).data_ptr(),
            taken=self._taken.zero_().data_ptr(),
            interrupt=ctypes.addressof(interrupt),
            tokens=len(positions),
            samples=len(sample_rows),
            blocks=self._blocks,
            scores_per_thread=scores_per_thread,
            threads=threads,
        )
        finished = self._kernels.fairlane_forward(ctypes.byref(model), ctypes.byref(step))
        return logits[:, : self._vocabulary] if finished else None

    def _buffer(self, name: str, rows: int, width: int) -> Tensor:
        """Reused between steps, since fresh pages would cost a fault each."""
        if name not in self._scratch or self._scratch[name].numel() < rows * width:
            self._scratch[name] = torch.empty(2 * rows * width)
        return self._scratch[name][: rows * width].view(rows, width)

    def _layer(self, layer: Any) -> library.Layer:
        attention, mlp = layer.self_attn, layer.mlp
        return library.Layer(
            qkv=self._matrix([attention.q_proj, attention.k_proj, attention.v_proj]),
            out=self._matrix([attention.o_proj]),
            gate_up=self._matrix([mlp.gate_proj, mlp.up_proj], interleaved=True),
            down=self._matrix([mlp.down_proj]),
            attention_norm=self._keep(layer.input_layernorm.weight),
            mlp_norm=self._keep(layer.post_attention_layernorm.weight),
        )

    def _matrix(self, linears: list[Any], interleaved: bool = False) -> library.Matrix:
        """Several linear layers as one matrix, in the layout that matmul.h describes."""
        lanes = self._lanes

        def joined(parts: list[Tensor]) -> Tensor:
            if interleaved:
                return torch.stack([part.unflatten(0, (-1, lanes)) for part in parts], 1).flatten(
                    0, 2
                )
            whole = torch.cat(parts)
            return pad(whole, (0, 0, 0, -len(whole) % (2 * lanes)))

        weight = _narrowed(joined([linear.weight for linear in linears]))
        narrow = weight.dtype is torch.bfloat16
        panels = weight.unflatten(0, (-1, 2, lanes))
        panels = panels.permute(0, 3, 2, 1) if narrow else panels.permute(0, 3, 1, 2)
        packed = self._arena.take(weight.nbytes).view(weight.dtype).view(panels.shape)
        self._kept.append(packed.copy_(panels))
        bias = None
        if linears[0].bias is not None:
            bias = self._keep(joined([linear.bias.unsqueeze(1) for linear in linears]))
        return library.Matrix(packed.data_ptr(), bias, weight.shape[1], weight.shape[0], narrow)

    def _keep(self, tensor: Tensor) -> int:
        self._kept.append(tensor.detach().clone(memory_format=torch.contiguous_format))
        return self._kept[-1].data_ptr()


class _Arena:
    """Memory on huge pages where the system has them. Pages cost nothing until they are written."""

    def __init__(self, size: int) -> None:
        self._size = math.ceil(size / _HUGE_PAGE) * _HUGE_PAGE
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if len(self._free) < size:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            pages = mmap.mmap(-1, max(size, self._size), flags=flags)
            with contextlib.suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(pages, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size:]
        return taken


def _narrowed(weight: Tensor) -> Tensor:
    """The weights in bf16 if that loses nothing, as with a checkpoint that was saved in bf16."""
    narrow = weight.detach().bfloat16()
    return narrow if torch.equal(narrow.float(), weight) else weight.detach()
