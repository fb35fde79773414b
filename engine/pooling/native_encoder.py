"""Runs a BERT-shaped encoder on the native kernels."""

import ctypes
from array import array
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..layers.cpu import structs
from ..layers.cpu.packing import Packer
from ..models.runner import Unavailable
from ..weights.linear import Linear
from .batch import Gate, PoolingBatch
from .torch_encoders import position_ids, token_types

# Where a family keeps its layers, and in each: query, key, value, output, norm, up, down, norm.
_BERT_MLP = ("intermediate.dense", "output.dense", "output.LayerNorm")
_BERT = (
    "encoder.layer",
    *(f"attention.self.{name}" for name in ("query", "key", "value")),
    *("attention.output.dense", "attention.output.LayerNorm", *_BERT_MLP),
)
FAMILIES = dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), _BERT) | {
    "mpnet": (
        "encoder.layer",
        *(f"attention.attn.{name}" for name in "qkvo"),
        *("attention.LayerNorm", *_BERT_MLP),
    ),
    "distilbert": (
        "transformer.layer",
        *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
        *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
    ),
}

# The kernels read scores in panels of up to this many positions.
_PANEL = 32


class NativeEncoder:
    """Runs an encoder. It keeps only the model's embeddings, so that the rest can be freed."""

    def __init__(self, model: Any, packer: Packer, longest: int) -> None:
        config, body = model.config, model.base_model
        where, *names = FAMILIES[config.model_type]
        layers = [attrgetter(*names)(layer) for layer in attrgetter(where)(body)]
        head_size: int = config.hidden_size // config.num_attention_heads
        if (getattr(config, "hidden_act", None) or config.activation) != "gelu":
            raise Unavailable("they cover encoders with GELU")
        if head_size % 32 or layers[0][5].out_features % 32:
            raise Unavailable("they need hidden, MLP and head sizes that are multiples of 32")
        self._packer = packer
        self._embeddings = body.embeddings
        self._projection = getattr(body, "embeddings_project", None)
        self._has_types = bool(token_types(model))

        bias, reach = None, longest + _PANEL
        if config.model_type == "mpnet":
            buckets = body.encoder.relative_position_bucket(torch.arange(-reach, reach))
            table = body.encoder.relative_attention_bias(buckets).T
            bias = packer.keep(table) + reach * table.itemsize
        heads = {"heads": config.num_attention_heads, "head_size": head_size}
        self._halves: list[structs.EncoderHalf] = []
        for *qkv, out, attention_norm, up, down, mlp_norm in layers:
            self._halves += [
                self._half(
                    qkv, out, attention_norm, distance_bias=bias, bias_stride=2 * reach, **heads
                ),
                self._half([up], down, mlp_norm),
            ]
        self._blocks = torch.arange(reach, dtype=torch.int32)
        self.name = packer.name

    def states(self, batch: PoolingBatch, gate: Gate) -> Tensor:
        state, starts = self._embed(batch), array("i", batch.starts)
        step = structs.EncoderStep(
            state=state.data_ptr(),
            starts=starts.buffer_info()[0],
            blocks=self._blocks.data_ptr(),
            tokens=len(state),
            inputs=len(batch.inputs),
            longest=max(batch.lengths),
        )
        for half in self._halves:
            gate()
            step.half = ctypes.addressof(half)
            self._packer.kernels.run("encode", step)
        return state

    def _embed(self, batch: PoolingBatch) -> Tensor:
        types = {"token_type_ids": batch.type_ids[None]} if self._has_types else {}
        positions = position_ids(self._embeddings, batch)[None]
        state = self._embeddings(input_ids=batch.token_ids[None], position_ids=positions, **types)
        return (self._projection(state) if self._projection else state)[0].contiguous()

    def _half(self, first: list[Any], last: Any, norm: Any, **fields: Any) -> structs.EncoderHalf:
        packer = self._packer
        return structs.EncoderHalf(
            packer.linear(list(map(Linear.of, first))),
            packer.linear([Linear.of(last)]),
            structs.LayerNorm(packer.keep(norm.weight), packer.keep(norm.bias), norm.eps),
            **fields,
        )
