"""Runs transformers' own model code, on the CPU or on CUDA. It has never run on a GPU."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ..transfer import RunAheadLimit
from .batch import Gate, PoolingBatch

_IMPLEMENTATION = "fairlane_packed"

# Inputs are padded to a longer one by at most this part of their length.
_SLACK = 0.25

# These belong to the step that runs, and a step may run inside another's pause.
_gate: ContextVar[Gate | None] = ContextVar("gate", default=None)
_attention: ContextVar[Callable[..., Tensor]] = ContextVar("attention")


class PaddedEncoder:
    """Runs any model as it stands, on groups of inputs of about one length."""

    name = "torch, padded"

    def __init__(self, model: Any) -> None:
        self._model = model
        self._pad_id: int | None = getattr(model.config, "pad_token_id", None)
        self._options = _options(model.base_model)
        for layers in model.modules():
            for layer in layers if isinstance(layers, nn.ModuleList) else ():
                layer.register_forward_pre_hook(_before_layer)

    def states(self, batch: PoolingBatch, gate: Gate) -> Tensor:
        outputs = self._run(self._model.base_model, batch, gate)
        return torch.cat([rows[:n] for rows, n in zip(outputs, batch.lengths, strict=True)])

    def logits(self, batch: PoolingBatch, gate: Gate) -> Tensor:
        return torch.stack(self._run(self._model, batch, gate)).float()

    def _run(self, model: Any, batch: PoolingBatch, gate: Gate) -> list[Tensor]:
        outputs: dict[int, Tensor] = {}
        # Without a padding token, a classifier cannot tell where an input ends in a batch.
        can_pad = self._pad_id is not None and self._pad_id >= 0
        for members, rows, real in batch.groups(_SLACK if can_pad else 0):
            for part in [slice(None)] if can_pad else [slice(n, n + 1) for n in range(len(rows))]:
                padding = ~real[part]
                arguments = self._options | {
                    "input_ids": batch.token_ids[rows[part]].masked_fill(
                        padding, self._pad_id or 0
                    ),
                    "attention_mask": real[part].long(),
                }
                if token_types(self._model):
                    arguments["token_type_ids"] = batch.type_ids[rows[part]]
                with _gated(gate, batch.device):
                    outputs.update(zip(members[part], model(**arguments)[0], strict=True))
        return [outputs[index] for index in range(len(outputs))]


class PackedEncoder:
    """Runs all inputs as one sequence, with an attention in transformers' hook that parts them.

    The model must have been given to a `PaddedEncoder`, which puts the gate before its layers.
    """

    name = "torch, packed"

    def __init__(self, model: Any) -> None:
        self._body = model.base_model
        self._has_types = bool(token_types(model))
        self._options = _options(self._body)
        # The sliding windows that its layers have asked for.
        self.windows: set[int] = set()
        AttentionInterface.register(_IMPLEMENTATION, _hook)
        model.set_attn_implementation(_IMPLEMENTATION)
        if model.config._attn_implementation != _IMPLEMENTATION:
            raise NotImplementedError("it does not use transformers' attention hook")

    def states(self, batch: PoolingBatch, gate: Gate) -> Tensor:
        arguments = self._options | {
            "input_ids": batch.token_ids[None],
            "position_ids": position_ids(getattr(self._body, "embeddings", None), batch)[None],
        }
        if self._has_types:
            arguments["token_type_ids"] = batch.type_ids[None]
        outer = _attention.set(_PartedAttention(batch, self.windows))
        try:
            with _gated(gate, batch.device):
                return self._body(**arguments)[0][0]
        finally:
            _attention.reset(outer)


class _PartedAttention:
    """Attention within each input. Only here are inputs padded, to share a call with their like."""

    def __init__(self, batch: PoolingBatch, windows: set[int]) -> None:
        self._groups = [(rows, real) for _, rows, real in batch.groups(_SLACK)]
        self._windows = windows
        self._masks = cache(self._mask)
        self._is_padded = [not bool(real.all()) for _, real in self._groups]
        # For each token, its place among the groups' padded rows.
        rows, real = (torch.cat([group[n].flatten() for group in self._groups]) for n in (0, 1))
        self._places = real.nonzero()[:, 0][rows[real].argsort()]

    def __call__(
        self, qkv: list[Tensor], scale: float | None, is_causal: bool, window: int | None
    ) -> Tensor:
        """Takes and gives [tokens, heads, head size]."""
        self._windows.update([window] if window else ())
        results = []
        for index, (rows, _) in enumerate(self._groups):
            query, key, value = (each[rows].transpose(1, 2) for each in qkv)
            mask = self._masks(index, is_causal, window)
            result = scaled_dot_product_attention(
                *(query, key, value, mask),
                is_causal=is_causal and mask is None,
                scale=scale,
                enable_gqa=query.shape[1] != key.shape[1],
            )
            results.append(result.transpose(1, 2).flatten(0, 1))
        return torch.cat(results)[self._places]

    def _mask(self, index: int, is_causal: bool, window: int | None) -> Tensor | None:
        real = self._groups[index][1]
        length = real.shape[1]
        # Padding is on the right, where a causal model does not look.
        mask = real[:, None, None] if self._is_padded[index] and not is_causal else None
        if not window or window >= length:
            return mask
        near = torch.ones(length, length, dtype=torch.bool, device=real.device)
        near = near.triu_(1 - window).tril_(0 if is_causal else window - 1)
        return near if mask is None else near & mask


def token_types(model: Any) -> int | None:
    """How many kinds of token the model tells apart, if it does."""
    return getattr(model.config, "type_vocab_size", None) or None


def position_ids(embeddings: Any, batch: PoolingBatch) -> Tensor:
    pad_id = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return batch.positions if pad_id is None else batch.positions_after(pad_id)


def _options(body: Any) -> dict[str, Any]:
    return {"use_cache": False} if "use_cache" in inspect.signature(body.forward).parameters else {}


@contextmanager
def _gated(gate: Gate, device: torch.device) -> Iterator[None]:
    run_ahead = RunAheadLimit(device)

    def paced() -> None:
        run_ahead()
        gate()

    outer = _gate.set(paced)
    try:
        yield
    finally:
        _gate.reset(outer)


def _before_layer(module: nn.Module, arguments: Any) -> None:
    if gate := _gate.get():
        gate()


def _hook(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if any(options.get(each) is not None for each in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("its attention is not the plain one")
    is_causal = options.get("is_causal")
    result = _attention.get()(
        [each[0].transpose(0, 1) for each in (query, key, value)],
        options.get("scaling"),
        getattr(module, "is_causal", False) if is_causal is None else is_causal,
        options.get("sliding_window"),
    )
    return result[None], None
